"""Primitives for compiled code that move bytes at the speed of memory."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from framefeed.jit.compiling import compiled_inner
from framefeed.jit.intrinsics import I64, copy_bytes, intrinsic, widened

LINE_BYTES = 64
STREAM_FROM_BYTES = 1 << 22
"""Output this large leaves the cache before anyone reads it."""
_LEAST_STREAM_BYTES = 512
"""Of one piece. Shorter ones are mostly the partial lines at their ends."""

AHEAD = 4
"""How many frames ahead to prefetch. Short ones are done sooner than memory answers."""
AHEAD_BYTES = 1 << 16
"""The most of a frame to prefetch while streaming, so that `AHEAD` of them stay in the cache."""

_PREFETCH_BYTES = 2560  # The processor finds the rest of a long frame by itself.
_I32 = ir.IntType(32)


def _least(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.icmp_signed("<", one, other), one, other)


def prefetch_line(builder: Any, address: Any, level: int) -> None:
    """Prefetch one line into this level of cache."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    line = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(hint, [line, _I32(0), _I32(4 - level), _I32(1)])


@intrinsic
def stream_bytes(_: Any, target: Any, source: Any, count: Any, later: Any, later_count: Any) -> Any:
    """`memcpy` past the cache, so that the target's old content is not fetched. `fence` follows.

    Between the stores it prefetches from `later`, so that memory reads and writes at once.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start, length, ahead, wanted = widened(context, builder, args, signature.args)
        step = builder.udiv(builder.mul(wanted, I64(LINE_BYTES)), builder.or_(length, I64(1)))
        step = _least(builder, builder.add(step, I64(1)), I64(LINE_BYTES))

        def pointers(offset: Any, kind: Any) -> list[Any]:
            return [builder.inttoptr(builder.add(base, offset), kind) for base in (to, start)]

        head = _least(builder, builder.and_(builder.neg(to), I64(LINE_BYTES - 1)), length)
        tail = builder.add(head, builder.and_(builder.sub(length, head), I64(-LINE_BYTES)))
        # One page at a time. Several at once gain a tenth, and lose sixfold at some alignments.
        with cgutils.for_range_slice(builder, head, tail, I64(LINE_BYTES)) as (offset, line):
            prefetch_line(builder, builder.add(ahead, builder.mul(line, step)), 2)
            line_to, line_from = pointers(offset, ir.VectorType(I64, LINE_BYTES // 8).as_pointer())
            store = builder.store(builder.load(line_from, align=1), line_to, align=LINE_BYTES)
            store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        for offset, size in ((I64(0), head), (tail, builder.sub(length, tail))):
            with builder.if_then(builder.icmp_signed(">", size, I64(0))):
                cgutils.raw_memcpy(builder, *pointers(offset, cgutils.voidptr_t), size, 1)
        return context.get_dummy_value()

    return types.void(target, source, count, later, later_count), generate


@intrinsic
def fence(_: Any) -> Any:
    """Make streamed bytes visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def prefetch(_: Any, address: Any, count: Any) -> Any:
    """Ask for the first of these bytes, which will soon be read. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, length = widened(context, builder, args, signature.args)
        length = _least(builder, length, I64(_PREFETCH_BYTES))
        with cgutils.for_range_slice(builder, I64(0), length, I64(LINE_BYTES)) as (offset, _):
            prefetch_line(builder, builder.add(start, offset), 1)
        return context.get_dummy_value()

    return types.void(address, count), generate


@compiled_inner
def worth_streaming(nbytes: int, total: int) -> bool:
    """Whether a piece of `nbytes` should be written past the cache, in an output of `total`."""
    return nbytes >= _LEAST_STREAM_BYTES and total >= STREAM_FROM_BYTES


@compiled_inner
def copy_piece(target: int, source: int, nbytes: int, total: int, later: int, wanted: int) -> None:
    """Copy one piece of an output of `total` bytes, and prefetch `wanted` bytes from `later`."""
    if worth_streaming(nbytes, total):
        stream_bytes(target, source, nbytes, later, wanted)
    else:
        prefetch(later, wanted)
        copy_bytes(target, source, nbytes)
