"""Conversion of one element, for compiled code. cuda/kernels/common.cuh has the same rules.

Narrow floats go through float32, as in torch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from framefeed.base.dtypes import NARROW_FLOATS
from framefeed.jit.intrinsics import intrinsic, numba_type


def _from_float16(half: Any) -> Any:
    magnitude = np.uint32(half & 0x7FFF)
    bits = np.uint32((magnitude << 13) + (0x70000000 if magnitude >= 0x7C00 else 0x38000000))
    if magnitude < 0x400:
        bits = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(np.uint32)
    return np.uint32(bits | (np.uint32(half & 0x8000) << 16)).view(np.float32)


def _to_float16(value: Any) -> Any:
    bits = np.float32(value).view(np.uint32)
    magnitude = np.int64(bits & 0x7FFFFFFF)
    half = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    if magnitude < 0x38800000:  # Adding 0.5 leaves a subnormal's rounded bits in the mantissa.
        half = np.int64(np.float32(abs(value) + np.float32(0.5)).view(np.uint32)) - 0x3F000000
    if magnitude >= 0x47800000:
        half = np.int64(0x7E00 if magnitude > 0x7F800000 else 0x7C00)
    return np.uint16(half | (np.int64(bits >> 16) & 0x8000))


def _from_bfloat16(brain: Any) -> Any:
    return np.uint32(np.uint32(brain) << 16).view(np.float32)


def _to_bfloat16(value: Any) -> Any:
    bits = np.int64(np.float32(value).view(np.uint32))
    return np.uint16(0x7FC0 if value != value else (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def _e4m3_as_float16(byte: Any) -> Any:
    """The float16 that is 256 times smaller."""
    magnitude = np.int64(byte & 0x7F)
    return np.uint16(
        (0x7E00 if magnitude == 0x7F else magnitude << 7) | (np.int64(byte & 0x80) << 8)
    )


def _decode(context: Any, builder: Any, value: Any, name: str) -> Any:
    """A narrow float as float32."""

    def apply(function: Any, result: Any, argument: Any, operand: Any) -> Any:
        return context.compile_internal(builder, function, result(argument), [operand])

    if name == "bfloat16":
        return apply(_from_bfloat16, types.float32, types.uint16, value)
    if name == "float8_e5m2":
        value = builder.shl(builder.zext(value, ir.IntType(16)), ir.IntType(16)(8))
    elif name == "float8_e4m3fn":
        value = apply(_e4m3_as_float16, types.uint16, types.uint8, value)
    value = apply(_from_float16, types.float32, types.uint16, value)
    return builder.fmul(value, value.type(256)) if name == "float8_e4m3fn" else value


def _swap(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.LiteralStructType):
        parts = [_swap(builder, part) for part in cgutils.unpack_tuple(builder, value, 2)]
        return cgutils.make_anonymous_struct(builder, parts)
    if isinstance(value.type, ir.IntType):
        return builder.bswap(value) if value.type.width > 8 else value
    bits = ir.IntType(32 if isinstance(value.type, ir.FloatType) else 64)
    return builder.bitcast(builder.bswap(builder.bitcast(value, bits)), value.type)


def _convert(context: Any, builder: Any, value: Any, source: str, target: str) -> Any:
    if source == target:
        return value
    have, want = numba_type(source), numba_type(target)
    if source in NARROW_FLOATS:
        value, have = _decode(context, builder, value, source), types.float32
    if "bool" in (source, target):
        value, have = context.is_true(builder, have, value), types.boolean
    if target in NARROW_FLOATS:
        value = context.cast(builder, value, have, types.float32)
        encode = _to_float16 if target == "float16" else _to_bfloat16
        return context.compile_internal(builder, encode, want(types.float32), [value])
    if isinstance(have, types.Float) and isinstance(want, types.Integer):
        name = f"llvm.fpto{'s' if want.signed else 'u'}i.sat.i{want.bitwidth}.f{have.bitwidth}"
        kind = ir.FunctionType(ir.IntType(want.bitwidth), [value.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])
    if isinstance(want, types.Complex) and not isinstance(have, types.Complex):
        value, have = (
            context.cast(builder, value, have, want.underlying_float),
            want.underlying_float,
        )
    return context.cast(builder, value, have, want)


@intrinsic
def convert(_: Any, value: Any, source: Any, swapped: Any, target: Any) -> Any:
    """`convert(x, "uint16", swapped, "float32")`; all but `x` are known at compile time."""
    if not all(isinstance(argument, types.Literal) for argument in (source, swapped, target)):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = context.cast(builder, args[0], value, numba_type(source.literal_value))
        stored = _swap(builder, stored) if swapped.literal_value else stored
        return _convert(context, builder, stored, source.literal_value, target.literal_value)

    return numba_type(target.literal_value)(value, source, swapped, target), generate
