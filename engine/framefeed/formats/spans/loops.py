"""The compiled loops that find the spans of boxes, and copy their rows. See `layout.py`.

These arguments recur:

- `members` has a `MEMBER` record for each array, and `corners` its `CORNERS`.
- `corner` is scratch memory, with room for the longest corner.
- `pattern` is the address of a `PATTERN`.
"""

from typing import Any

from framefeed.base.dtypes import Ints
from framefeed.formats.boxes import find_corner
from framefeed.jit.compiling import compiled, compiled_brief, compiled_inner, inlined
from framefeed.jit.copying import AHEAD_BYTES, copy_piece, fence
from framefeed.jit.intrinsics import view
from framefeed.jit.records import PATTERN, PATTERN_AXIS, Records, int64_record

MEMBER = int64_record(
    "source",  # The id of what holds its bytes.
    "first",  # As in a `SpanLayout`, but from the start of that source.
    "corner_steps",  # With the next two, the addresses of the layout's arrays.
    "spans",
    "rows",
    "span_count",
    "span_bytes",
    "lead_bytes",
)
"""One of the arrays whose boxes are read together."""

_PATTERN_BYTES = PATTERN.itemsize


@compiled_inner
def _word(address: int, index: int) -> int:
    """Return one int64 of the table at an address."""
    word: int = view(address + 8 * index, 1, "int64")[0]
    return word


@compiled_inner
def _entry(pattern: int, axis: Any, index: int) -> int:
    """Return one entry of a pattern's axis."""
    return _word(pattern + axis.table, index) if axis.table else index * axis.step


@compiled_inner
def _place(pattern: int, axis_count: int, number: int, corner: int) -> tuple[int, int]:
    """Return the source's and the target's offset of a place along a pattern's first axes.

    Places are numbered in C order. `corner` is the address of the box's corner, if it is needed.
    """
    axes = view(pattern + _PATTERN_BYTES, axis_count, PATTERN_AXIS)
    source = target = 0
    for at in range(axis_count - 1, -1, -1):
        axis, index = axes[at], number
        if at:
            number, index = divmod(number, axis.count)
        entry = _entry(pattern, axis, index)
        if axis.picks:
            entry = _word(pattern + axis.picks, _word(corner, axis.corner_axis) + entry)
        source += entry
        target += index * axis.target_step
    return source, target


@compiled_inner
def _find_box(member: Any, corners: Any, number: int, corner: Ints) -> int:
    """Write a box's corner, and return the offset in its source from which its spans count."""
    find_corner(corners, number, corner.ctypes.data + 0)
    offset: int = member.first
    for axis in range(corners.rank):
        offset += corner[axis] * _word(member.corner_steps, axis)
    return offset


@compiled_brief
def resolve_boxes(
    member_by_source: Ints, members: Records, corners: Records, corner: Ints, extents: Records
) -> None:
    """Rewrite each extent that names a member's box, which is one span, to that span's start.

    `member_by_source` is -1 for the sources of other extents.
    """
    for i in range(len(extents)):
        extent = extents[i]
        own = member_by_source[extent.source]
        if own >= 0:
            member = members[own]
            offset = _find_box(member, corners[own], extent.offset, corner)
            offset += _place(member.spans, _word(member.spans, 0), 0, corner.ctypes.data + 0)[0]
            extent.source, extent.offset = member.source, offset


@compiled_brief
def list_spans(
    members: Records, corners: Records, corner: Ints, boxes: Ints, extents: Records, jobs: Records
) -> None:
    """Write an extent and a job of `copy_rows` for each span of some boxes.

    The three rows of `boxes` have each box's member, its number and its address. A job's
    `source` counts from its extent's start, its `count` is the bytes that it copies, and its `aux`
    the number of axes in its pattern.
    """
    at = 0
    for box in range(boxes.shape[1]):
        own, number, box_target = boxes[0, box], boxes[1, box], boxes[2, box]
        member = members[own]
        first = _find_box(member, corners[own], number, corner) - member.lead_bytes
        axis_count = _word(member.spans, 0)
        nbytes = _word(member.rows, 1) * _count_places(member.rows, _word(member.rows, 0))
        for span in range(member.span_count):
            source, target = _place(member.spans, axis_count, span, corner.ctypes.data + 0)
            extent, job = extents[at], jobs[at]
            extent.source, extent.offset = member.source, first + source
            extent.nbytes = member.span_bytes
            job.source, job.target = member.lead_bytes, box_target + target
            job.index_map, job.count, job.aux = member.rows, nbytes, _word(member.rows, 0)
            at += 1


@compiled_inner
def _count_places(pattern: int, axis_count: int) -> int:
    """Return the number of places along a pattern's first axes."""
    axes = view(pattern + _PATTERN_BYTES, axis_count, PATTERN_AXIS)
    count = 1
    for at in range(axis_count):
        count *= axes[at].count
    return count


@inlined
def _copy_values(target: int, source: int, pattern: int, axis: Any, dtype: str) -> None:
    """Copy the rows along one axis, each of which is one value of a type."""
    for index in range(axis.count):
        value = view(source + _entry(pattern, axis, index), 1, dtype)[0]
        view(target + index * axis.target_step, 1, dtype)[0] = value


@compiled_inner
def _copy_line(target: int, source: int, pattern: int, ahead: int, total: int) -> None:
    """Copy a *line*, the rows along a pattern's last axis, and prefetch the line at `ahead`."""
    axis_count, row_bytes = _word(pattern, 0), _word(pattern, 1)
    axis = view(pattern + _PATTERN_BYTES, axis_count, PATTERN_AXIS)[axis_count - 1]
    if row_bytes == 1:
        _copy_values(target, source, pattern, axis, "uint8")
    elif row_bytes == 2:
        _copy_values(target, source, pattern, axis, "uint16")
    elif row_bytes == 4:
        _copy_values(target, source, pattern, axis, "uint32")
    elif row_bytes == 8:
        _copy_values(target, source, pattern, axis, "uint64")
    else:
        ahead_bytes = min(row_bytes, AHEAD_BYTES // axis.count) + 63
        for index in range(axis.count):
            entry = _entry(pattern, axis, index)
            to = target + index * axis.target_step
            copy_piece(to, source + entry, row_bytes, total, ahead + entry, ahead_bytes)


@compiled_inner
def copy_rows(jobs: Records, total: int) -> None:
    """Copy each job's rows, which the `PATTERN` at its `index_map` places, to its target.

    `total` is the size of the whole output, which decides whether it is streamed.
    """
    for number in range(len(jobs)):
        job, following = jobs[number], jobs[min(number + 1, len(jobs) - 1)].source
        pattern = job.index_map
        axis_count, row_bytes = _word(pattern, 0), _word(pattern, 1)
        if axis_count:
            lines = _count_places(pattern, axis_count - 1)
            source = target = 0
            for line in range(1, lines + 1):
                next_source, next_target = following - job.source, 0
                if line < lines:
                    next_source, next_target = _place(pattern, axis_count - 1, line, 0)
                ahead = job.source + next_source
                _copy_line(job.target + target, job.source + source, pattern, ahead, total)
                source, target = next_source, next_target
        elif job.source != job.target:  # Or else it was read straight to its place.
            ahead_bytes = min(row_bytes, AHEAD_BYTES)
            copy_piece(job.target, job.source, row_bytes, total, following, ahead_bytes)
    fence()


@compiled
def copy_share(jobs: Records, total: int, start: int, stop: int) -> None:
    """Do as `copy_rows` for some of the jobs."""
    copy_rows(jobs[start:stop], total)
