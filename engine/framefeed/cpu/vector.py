"""Two vector operations that LLVM does not find by itself, written in its portable form."""

from typing import Any

from llvmlite import ir
from numba import types

from framefeed.jit import I64, intrinsic, widened
from framefeed.tables import TAP_LANES

_I32 = ir.IntType(32)
LINE_BYTES = 64


@intrinsic
def blend_lanes(_: Any, out: Any, line: Any, step: Any, index: Any, lower: Any, upper: Any) -> Any:
    """`out[k] = lower[k] * line[index[k]] + upper[k] * line[index[k] + step]` for eight float32.

    The arguments are addresses. `index` must rise by less than eight, so that two loads and two
    in-register permutations replace sixteen gathered loads.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, line, step, index, lower, upper = widened(context, builder, args, signature.args)
        floats, integers = ir.VectorType(ir.FloatType(), TAP_LANES), ir.VectorType(_I32, TAP_LANES)

        def load(address: Any, kind: Any) -> Any:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)

        indices = load(index, integers)
        first = builder.extract_element(indices, _I32(0))
        spread = builder.shuffle_vector(indices, indices, integers([0] * TAP_LANES))
        lanes = builder.sub(indices, spread)
        products = []
        for skip, weights in ((I64(0), lower), (step, upper)):
            start = builder.add(builder.sext(first, I64), skip)
            values = load(builder.add(line, builder.mul(start, I64(4))), floats)
            picked = floats(ir.Undefined)
            for k in range(TAP_LANES):
                value = builder.extract_element(values, builder.extract_element(lanes, _I32(k)))
                picked = builder.insert_element(picked, value, _I32(k))
            products.append(builder.fmul(load(weights, floats), picked))
        builder.store(builder.fadd(*products), builder.inttoptr(out, floats.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(out, line, step, index, lower, upper), generate


@intrinsic
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one cache line to an aligned address, past the cache: the old content is not fetched."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        line = ir.VectorType(I64, LINE_BYTES // 8).as_pointer()
        to, start = (
            builder.inttoptr(a, line) for a in widened(context, builder, args, signature.args)
        )
        store = builder.store(builder.load(start, align=1), to, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        return context.get_dummy_value()

    return types.void(target, source), generate


@intrinsic
def fence(_: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate
