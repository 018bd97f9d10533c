"""Vector operations that LLVM does not find by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from framefeed.jit.copying import LINE_BYTES
from framefeed.jit.intrinsics import I64, intrinsic, widened
from framefeed.jit.records import TAP_LANES

_I32 = ir.IntType(32)


@intrinsic
def blend_line(_: Any, addresses: Any, count: Any, step: Any, reach: Any) -> Any:
    """`out[k] = lower[k] * line[index[k]] + upper[k] * line[index[k] + step]`, in float32.

    `addresses` is `(out, line, index, lower, upper)`. Within each vector of eight, `index` must
    rise by less than `reach` vectors, so that whole loads and in-register permutations can
    replace gathered loads.
    """
    if not isinstance(reach, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = cgutils.unpack_tuple(builder, args[0])
        out, line, index, lower, upper = widened(context, builder, given, addresses)
        floats, integers = ir.VectorType(ir.FloatType(), TAP_LANES), ir.VectorType(_I32, TAP_LANES)

        def load(address: Any, kind: Any) -> Any:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)

        def permuted(start: Any, lanes: Any) -> Any:
            values = load(builder.add(line, builder.mul(start, I64(4))), floats)
            if "+avx2" in context.codegen().magic_tuple()[2]:
                kind = ir.FunctionType(floats, [floats, integers])
                permute = cgutils.get_or_insert_function(
                    builder.module, kind, "llvm.x86.avx2.permps"
                )
                return builder.call(permute, [values, lanes])
            picked = floats(ir.Undefined)
            for k in range(TAP_LANES):
                value = builder.extract_element(values, builder.extract_element(lanes, _I32(k)))
                picked = builder.insert_element(picked, value, _I32(k))
            return picked

        with cgutils.for_range_slice(builder, I64(0), builder.mul(args[1], I64(4)), I64(32)) as (
            at,
            _,
        ):
            indices = load(builder.add(index, at), integers)
            first = builder.sext(builder.extract_element(indices, _I32(0)), I64)
            lanes = builder.sub(
                indices, builder.shuffle_vector(indices, indices, integers([0] * 8))
            )
            within = builder.and_(lanes, integers([TAP_LANES - 1] * 8))
            products = []
            for start, weights in ((first, lower), (builder.add(first, args[2]), upper)):
                picked = permuted(start, within)
                for skip in range(TAP_LANES, reach.literal_value * TAP_LANES, TAP_LANES):
                    further = builder.icmp_signed(">=", lanes, integers([skip] * 8))
                    other = permuted(builder.add(start, I64(skip)), within)
                    picked = builder.select(further, other, picked)
                products.append(builder.fmul(load(builder.add(weights, at), floats), picked))
            builder.store(
                builder.fadd(*products),
                builder.inttoptr(builder.add(out, at), floats.as_pointer()),
                align=1,
            )
        return context.get_dummy_value()

    return types.void(addresses, types.int64, types.int64, reach), generate


@intrinsic
def stack_bytes(_: Any, count: Any) -> Any:
    """The address of scratch memory on the stack. `count` is known at compile time."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.IntType(8), size=count.literal_value)
        memory.align = LINE_BYTES
        return builder.ptrtoint(memory, I64)

    return types.int64(count), generate
