"""Which bytes a box takes, given its array's strides.

A *row* is as much of a box as lies together both in the array and in the finished box. Rows with
little between them are fetched as one *span*. All the spans of an array's boxes are alike, so one
*pattern* says where the rows are in any span, and a second where the spans are in any box.

Take a cube of 64 x 64 x 64 from a volume of uint16 whose slices are 1024 x 1024. A row has 128
bytes. The next is 2 KiB on, in the same page of the disk, so a span has the 64 rows of one slice,
and the box has 64 spans. A window of whole frames is a single row, and so one extent.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints, Shape
from framefeed.formats.boxes import BoxAxis
from framefeed.jit.records import PATTERN, PATTERN_AXIS

_MOST_SPAN_BYTES = 4 << 20  # Unless it is one row. This bounds the unwanted bytes that are held.
_UNWANTED_SHARE = 1 / 16  # Any read may be this much longer than what is wanted of it.


class Bridging(NamedTuple):
    """Which rows share a span: those shorter than `short_bytes`, across gaps up to `gap_bytes`."""

    short_bytes: float
    gap_bytes: float
    most_bytes: float = _MOST_SPAN_BYTES


NEARBY = Bridging(short_bytes=1 << 10, gap_bytes=1 << 12)
"""For a disk, which gives whole pages in any case."""
DISTANT = Bridging(short_bytes=1 << 14, gap_bytes=1 << 16)
"""For a bucket or a stream, where each read costs as much as many bytes."""
WHOLE = Bridging(math.inf, math.inf, math.inf)
"""For an array that is on the device already, where a box is one span."""


class SpanLayout(NamedTuple):
    """Where the bytes of any box of an array are. Nothing may write to its arrays."""

    first: int
    """From the array's first value to the first row of the box whose corner is 0."""
    corner_steps: Ints
    """How far the box moves for a step of its corner along each axis."""
    spans: Ints
    """A `PATTERN` of the first row of each span, from that of the box."""
    rows: Ints
    """A `PATTERN` of the rows of a span, from its first."""
    span_count: int
    span_bytes: int
    lead_bytes: int
    """The part of a span that lies before its first row, as where an axis is reversed."""
    box_bytes: int

    @property
    def is_one_extent(self) -> bool:
        """Whether a box is stored just as it is delivered."""
        return self.span_count == 1 and not self.rows[0]


class _Axis(NamedTuple):
    """An axis along which a box has several rows, or a row that its corner looks up."""

    entries: range | Ints
    """The bytes from the first entry to each; with `picks`, the box's offsets."""
    target_step: int
    picks: Ints | None = None
    """The bytes to each entry that a selection has left, if their places follow no rule."""
    corner_axis: int = 0

    def extremes(self) -> tuple[int, int, int]:
        """Return the least and the greatest entry, and the widest step between neighbours."""
        entries = self.entries
        if isinstance(entries, range):
            return min(0, entries[-1]), max(0, entries[-1]), abs(entries.step)
        rising = np.sort(entries)
        return int(rising[0]), int(rising[-1]), int(np.diff(rising).max())


@lru_cache(64)  # Most of a dataset's files are alike.
def span_layout(
    axes: tuple[BoxAxis, ...], strides: Shape, itemsize: int, bridging: Bridging
) -> SpanLayout:
    """Return the layout of boxes, none of whose axes is empty, in an array with these strides."""
    first, box_bytes = 0, itemsize
    corner_steps = np.zeros(len(axes), np.int64)
    with_strides = []
    for number in reversed(range(len(axes))):
        (picks, offsets, follows_corner), stride = axes[number], strides[number]
        if follows_corner and not isinstance(picks, range):
            axis = _Axis(_as_entries(offsets), box_bytes, np.array(picks) * stride, number)
            with_strides.append((abs(stride), axis))
        else:
            first += picks[offsets[0]] * stride
            if follows_corner and isinstance(picks, range):
                corner_steps[number] = picks.step * stride
            if len(offsets) > 1:
                axis = _Axis(_distances(picks, offsets, stride), box_bytes)
                with_strides.append((abs(stride), axis))
        box_bytes *= len(offsets)

    # From the fastest axis in storage on, each lengthens the row, or else the span, if it can.
    row_bytes = span_bytes = itemsize
    lead_bytes = 0
    in_span: list[_Axis] = []
    in_box: list[_Axis] = []
    for _, axis in sorted(with_strides, key=lambda pair: pair[0]):
        if axis.picks is not None:
            in_box.append(axis)
            continue
        least, greatest, widest = axis.extremes()
        is_even = isinstance(axis.entries, range)
        if is_even and not in_span and axis.entries[1] == axis.target_step == row_bytes:
            row_bytes = span_bytes = row_bytes * len(axis.entries)
        elif _is_bridged(span_bytes, widest - span_bytes, greatest - least, bridging):
            in_span.append(axis)
            span_bytes += greatest - least
            lead_bytes -= least
        else:
            in_box.append(axis)
    return SpanLayout(
        first=first,
        corner_steps=corner_steps,
        spans=_pattern(in_box[::-1], span_bytes),
        # In the box's own order, so that it is written from its start to its end.
        rows=_pattern(sorted(in_span, key=lambda axis: -axis.target_step), row_bytes),
        span_count=math.prod(len(axis.entries) for axis in in_box),
        span_bytes=span_bytes,
        lead_bytes=lead_bytes,
        box_bytes=box_bytes,
    )


def _is_bridged(span_bytes: int, gap_bytes: int, growth: int, bridging: Bridging) -> bool:
    """Return whether a span is to grow by `growth` bytes, across gaps of up to `gap_bytes`."""
    if span_bytes + growth > bridging.most_bytes:
        return False
    if span_bytes < bridging.short_bytes:
        return gap_bytes <= bridging.gap_bytes
    return gap_bytes <= span_bytes * _UNWANTED_SHARE


def _as_entries(offsets: range | tuple[int, ...]) -> range | Ints:
    """Return a box's offsets as the entries of an axis, which are a range only from 0."""
    return offsets if isinstance(offsets, range) and not offsets[0] else np.array(offsets)


def _distances(
    picks: range | tuple[int, ...], offsets: range | tuple[int, ...], stride: int
) -> range | Ints:
    """Return the bytes from the first entry that a box takes along an axis to each."""
    if isinstance(picks, range) and isinstance(offsets, range) and stride:
        step = picks.step * offsets.step * stride
        return range(0, len(offsets) * step, step)
    stored = np.array([picks[offset] for offset in offsets])
    distances: Ints = (stored - stored[0]) * stride
    return distances


def _pattern(axes: Sequence[_Axis], row_bytes: int) -> Ints:
    """Return a `PATTERN` record, followed by the records of these axes and by their tables."""
    tables: list[Ints] = []

    def place(table: Ints | None) -> int:
        if table is None:
            return 0
        before = sum(each.nbytes for each in tables)
        tables.append(table)
        return PATTERN.itemsize + len(axes) * PATTERN_AXIS.itemsize + before

    words = [len(axes), row_bytes]
    for entries, target_step, picks, corner_axis in axes:
        step, table = (entries.step, None) if isinstance(entries, range) else (0, entries)
        words += [len(entries), step, place(table), target_step, place(picks), corner_axis]
    return np.concatenate([words, *tables], dtype=np.int64)
