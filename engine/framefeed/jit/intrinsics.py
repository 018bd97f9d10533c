"""The primitives with which compiled code works on raw addresses."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from framefeed.base.dtypes import NARROW_FLOATS, bits_of

I64 = ir.IntType(64)


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Define a primitive for compiled code. String arguments reach it as literals."""
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(function))


def numba_type(name: str) -> Any:
    """The type that holds elements of `name`. Those that Numba lacks travel as their bits."""
    return numba.from_dtype(np.dtype(bits_of(name) if name in ("bool", *NARROW_FLOATS) else name))


def widened(context: Any, builder: Any, values: Any, kinds: Any) -> list[Any]:
    """Integer arguments of a primitive, each as an int64."""
    return [context.cast(builder, v, k, types.int64) for v, k in zip(values, kinds, strict=False)]


@intrinsic
def view(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """An array over memory, which need not be aligned. `dtype` is a type's name, or a record."""
    if not isinstance(dtype, types.StringLiteral | types.DType):
        return None
    element = dtype.dtype if isinstance(dtype, types.DType) else numba_type(dtype.literal_value)
    result = types.Array(element, 1, "C", aligned=False)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, length = widened(context, builder, args[:2], signature.args)
        data = context.get_data_type(element)
        size = I64(context.get_abi_sizeof(data))
        array = context.make_array(result)(context, builder)
        context.populate_array(
            array,
            data=builder.inttoptr(start, data.as_pointer()),
            shape=[length],
            strides=[size],
            itemsize=size,
            meminfo=None,
        )
        return array._getvalue()

    return result(address, count, dtype), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """`memcpy` on addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start, length = widened(context, builder, args, signature.args)
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in (to, start)]
        cgutils.raw_memcpy(builder, *pointers, length, 1)
        return context.get_dummy_value()

    return types.void(target, source, count), generate


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers, and return its int64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = widened(context, builder, cgutils.unpack_tuple(builder, args[1]), arguments)
        kind = ir.FunctionType(I64, [I64] * len(values))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(function, arguments), generate
