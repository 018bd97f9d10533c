"""Sums of windows in vector registers. LLVM does not vectorise a loop that prefetches, and with
prefetches in bursts between its loops, reading and adding take turns."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from framefeed.jit.copying import LINE_BYTES, prefetch_line
from framefeed.jit.intrinsics import I64, intrinsic, numba_type, widened

LANES = 32
"""The columns that are added at once."""

_I8, _I32 = ir.IntType(8), ir.IntType(32)


def _load(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    pointer = builder.inttoptr(address, ir.VectorType(element, lanes).as_pointer())
    return builder.load(pointer, align=1)


def _picked(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _add(builder: Any, one: Any, other: Any) -> Any:
    return (builder.add if isinstance(one.type.element, ir.IntType) else builder.fadd)(one, other)


def _load_numbers(context: Any, builder: Any, at: Any, kind: Any, swapped: bool) -> Any:
    size = kind.bitwidth // 8
    stored = _load(builder, at, _I8, LANES * size)
    if swapped:
        stored = _picked(builder, stored, [k ^ (size - 1) for k in range(LANES * size)])
    return builder.bitcast(stored, ir.VectorType(context.get_value_type(kind), LANES))


def _converted(builder: Any, values: Any, have: Any, want: Any, vector: Any) -> Any:
    """To a float, or to a wider integer."""
    if have == want:
        return values
    if isinstance(have, types.Float):
        return (builder.fpext if want.bitwidth > have.bitwidth else builder.fptrunc)(values, vector)
    if isinstance(want, types.Float):
        return (builder.sitofp if have.signed else builder.uitofp)(values, vector)
    return (builder.sext if have.signed else builder.zext)(values, vector)


def _add_across(builder: Any, columns: Any, across: int) -> Any:
    """Floats are added from left to right. Integers may go in pairs, which takes fewer shuffles."""
    lanes = range(columns.type.count)
    step = 2 if isinstance(columns.type.element, ir.IntType) and across % 2 == 0 else across
    sums = _picked(builder, columns, lanes[::step])
    for k in range(1, step):
        sums = _add(builder, sums, _picked(builder, columns, lanes[k::step]))
    return sums if step == across else _add_across(builder, sums, across // step)


def _prefetcher(builder: Any, start: Any, row_bytes: Any, stride: Any, nbytes: int) -> Any:
    """A function that emits a prefetch of the next `nbytes` of these rows. Memory is a quarter
    quicker when it is asked in the order of its addresses than in the order of the sums."""
    row, done = (
        cgutils.alloca_once_value(builder, start),
        cgutils.alloca_once_value(builder, I64(0)),
    )

    def advance() -> None:
        at, skip = builder.load(row), builder.load(done)
        for line in range(0, nbytes, LINE_BYTES):
            prefetch_line(builder, builder.add(builder.add(at, skip), I64(line)), 1)
        skip = builder.add(skip, I64(nbytes))
        ended = builder.icmp_signed(">=", skip, row_bytes)
        builder.store(builder.select(ended, builder.add(at, stride), at), row)
        builder.store(builder.select(ended, I64(0), skip), done)

    return advance


@intrinsic
def add_band(
    _: Any, band: Any, source: Any, swapped: Any, work: Any, across: Any, masks: Any
) -> Any:
    """Add up the rows of a band, and then every `across` columns, a number that divides `LANES`.

    `band` is `(out, at, ahead, width, rows, stride, bad, fill)`, and the rest is known at compile
    time. At least `LANES` pixels a row start at `at`, and as many are prefetched from `ahead`. If
    it `masks`, the value at `fill` stands in for each pixel whose byte from `bad` on is set.
    """
    if not all(isinstance(x, types.Literal) for x in (source, swapped, work, across, masks)):
        return None
    have, want = numba_type(source.literal_value), numba_type(work.literal_value)
    size = have.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = widened(context, builder, cgutils.unpack_tuple(builder, args[0]), band)
        out, at, ahead, width, rows, stride, bad, fill = given
        add, mul = builder.add, builder.mul
        vector = ir.VectorType(context.get_value_type(want), LANES)
        advance = _prefetcher(builder, ahead, mul(width, I64(size)), stride, LANES * size)
        if masks.literal_value:
            fills = _picked(builder, _load(builder, fill, vector.element, 1), [0] * LANES)

        def pixels(y: Any, x: Any) -> Any:
            address = add(add(at, mul(y, stride)), mul(x, I64(size)))
            values = _load_numbers(context, builder, address, have, swapped.literal_value)
            values = _converted(builder, values, have, want, vector)
            if not masks.literal_value:
                return values
            flags = _load(builder, add(add(bad, mul(y, width)), x), _I8, LANES)
            good = builder.icmp_unsigned("==", flags, flags.type(None))
            return builder.select(good, values, fills)

        last = builder.sub(width, I64(LANES))  # The last vector may overlap the one before it.
        with cgutils.for_range_slice(builder, I64(0), width, I64(LANES)) as (start, _):
            x = builder.select(builder.icmp_signed("<", start, last), start, last)
            columns = cgutils.alloca_once_value(builder, vector(None))
            with cgutils.for_range(builder, rows) as row:
                advance()
                builder.store(_add(builder, builder.load(columns), pixels(row.index, x)), columns)
            sums = _add_across(builder, builder.load(columns), across.literal_value)
            to = add(out, mul(builder.udiv(x, I64(across.literal_value)), I64(want.bitwidth // 8)))
            builder.store(sums, builder.inttoptr(to, sums.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(band, source, swapped, work, across, masks), generate
