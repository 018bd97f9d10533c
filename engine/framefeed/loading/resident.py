"""`resident=True`: loading a dataset's stored bytes onto the device once, to gather batches there.

Each field gets one buffer, in which the frames that the dataset uses lie end to end. The field's
column is then rewritten to read from that buffer. Its recipes stay, so ops run for each batch.
Patches overlap, so resident_boxes.py has their arrays loaded instead, into one more buffer.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Element, Ints
from framefeed.base.indices import as_array
from framefeed.base.memory import format_bytes
from framefeed.base.threads import Workers
from framefeed.datasets.patches.starts import CornerSource
from framefeed.devices.executor import Executor
from framefeed.formats.decoders import BoxDecoder
from framefeed.jit.records import ALIGNMENT, CONSTANTS
from framefeed.loading.footprint import PLAN_BYTES
from framefeed.loading.resident_boxes import HeldArrays
from framefeed.ops.stages import Rows
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import FRAME_INDEX, BatchSpec
from framefeed.routes.gds import POSIX
from framefeed.routes.sources import Resident, Source

_PLAN_STEP_BYTES = 32 << 20  # About what one plan reads, which bounds the memory on the way.


class _UsedFrames(NamedTuple):
    """The stored frames of a column that a dataset uses, each once and in stored order."""

    column: Column
    """Those frames, as their stored bytes."""
    frames_before: Ints
    """How many of them come before each run, then the total."""
    bytes_before: Ints
    """Their bytes before each run, then the total."""
    nbytes: float
    """That total again, in a form that cannot have overflowed."""


def make_resident(
    columns: Mapping[str, Column],
    new_executor: Callable[[BatchSpec], Executor],
    workers: Workers,
    device: str,
) -> tuple[dict[str, Column], Counter[str], str]:
    """Load the columns' stored bytes onto a device.

    Args:
        columns: The dataset's fields.
        new_executor: Makes an executor on that device.
        workers: They help to read.
        device: Its name, for an error's message.

    Returns:
        Columns whose sources own the memory on the device, the bytes read by each route, and what
        the reads showed of GPUDirect Storage.

    Raises:
        MemoryError: The data does not fit. Nothing has been read then.
    """
    used = {name: _used_frames(_without_patches(column)) for name, column in columns.items()}
    arrays = HeldArrays(columns.values())
    if arrays.slices is not None:
        used[FRAME_INDEX] = _used_frames(arrays.slices)  # No field has this name.
    used = {name: frames for name, frames in used.items() if frames.nbytes}
    buffers: dict[str, tuple[object, int]] = {}
    bytes_by_route: Counter[str] = Counter()
    gds = POSIX
    total_bytes = sum(frames.nbytes for frames in used.values())
    for number, group in enumerate(_group_by_frames(used)):
        # Fields are numbered, so that no name can clash with those that packing adds.
        spec = BatchSpec({str(i): each.column for i, each in enumerate(group.values())}, "pack")
        with closing(new_executor(spec)) as executor:
            if number == 0:
                _require_room(total_bytes, executor.free_bytes(), device)
            addresses = np.empty((len(group), 1), np.int64)
            for row, (name, frames) in enumerate(group.items()):
                owner, address = executor.reserve(int(frames.bytes_before[-1]) + ALIGNMENT)
                address += -address % ALIGNMENT
                addresses[row] = address
                buffers[name] = owner, address
            plans = _plans(spec, _plan_bounds(list(group.values())), addresses)
            bytes_by_route.update(executor.fill(plans, workers))
        if gds == POSIX:
            gds = executor.gds
    resident = {}
    for name, column in columns.items():
        if name in buffers:
            column = _point_at_buffer(column, used[name], *buffers[name])
        if FRAME_INDEX in buffers:
            column = arrays.gathering(column, *buffers[FRAME_INDEX])
        resident[name] = column
    return resident, bytes_by_route, gds


def _is_of_patches(source: Source | None) -> bool:
    """Return whether a source has boxes or their corners, which are not held one by one."""
    return isinstance(source, BoxDecoder | CornerSource)


def _without_patches(column: Column) -> Column:
    """Return a column in which boxes and their corners have no bytes."""
    is_of_patches = np.array([_is_of_patches(source) for source in column.sources])
    runs = column.runs.copy()
    runs["nbytes"][is_of_patches[runs["source"]]] = 0
    return replace(column, runs=runs)


def as_stored_bytes(column: Column) -> Column:
    """Return a column whose frames are this one's stored bytes. A constant frame has none."""
    runs = column.runs.copy()
    runs["nbytes"][runs["source"] == CONSTANTS] = 0
    sizes, runs["shape"] = np.unique(runs["nbytes"], return_inverse=True)
    runs["recipe"] = runs["index_map"] = runs["aux"] = 0
    copy_bytes = (Rows(Element("uint8"), "uint8"),)
    return Column(
        dtype="uint8",
        starts=column.starts,
        runs=runs,
        sources=column.sources,
        shapes=tuple((size,) for size in sizes.tolist()),
        recipes=(copy_bytes,),
        constants=column.constants,
        index=column.index,
    )


def _used_frames(column: Column) -> _UsedFrames:
    """Return the stored frames that a column picks, and the room that they need."""
    frames = None if column.index is None else np.unique(column.index)
    frames_before = column.starts if frames is None else np.searchsorted(frames, column.starts)
    stored = as_stored_bytes(replace(column, index=frames))
    counts, frame_bytes = np.diff(frames_before), stored.runs["nbytes"]
    return _UsedFrames(
        column=stored,
        frames_before=frames_before,
        bytes_before=np.concatenate([[0], np.cumsum(counts * frame_bytes)]),
        nbytes=counts.astype(float) @ frame_bytes,
    )


def _require_room(nbytes: float, free_bytes: int, device: str) -> None:
    """Raise `MemoryError` if the data needs more than the device has free."""
    if nbytes > free_bytes:
        raise MemoryError(
            f"resident=True needs {format_bytes(nbytes)} on {device}, but only "
            f"{format_bytes(free_bytes)} is free. Stream the data with resident=False, or take a "
            "subset; of patches, which hold their whole arrays, narrow those with select."
        )


def _group_by_frames(used: Mapping[str, _UsedFrames]) -> Iterable[dict[str, _UsedFrames]]:
    """Group the fields that use the same frames, since a reader gives a frame's fields at once."""
    groups: dict[object, dict[str, _UsedFrames]] = {}
    for name, frames in used.items():
        index = frames.column.index
        key = len(frames.column) if index is None else as_array(index).tobytes()
        groups.setdefault(key, {})[name] = frames
    return groups.values()


def _plan_bounds(group: Sequence[_UsedFrames]) -> list[int]:
    """Return the first frame of each plan that reads a group, then the number of frames."""
    frames = np.unique(np.concatenate([field.frames_before for field in group]))
    bytes_before = sum(
        np.interp(frames, field.frames_before, field.bytes_before) + PLAN_BYTES * frames
        for field in group
    )
    firsts = np.interp(np.arange(0, np.max(bytes_before), _PLAN_STEP_BYTES), bytes_before, frames)
    return [*np.unique(firsts.astype(np.int64)).tolist(), int(frames[-1])]


def _plans(spec: BatchSpec, bounds: list[int], addresses: Ints) -> Iterator[tuple[Plan, Ints]]:
    """Yield a plan for the frames between each two bounds, and where each field's are to go.

    They are laid end to end from `addresses`, which has a row for each field.
    """
    for first, stop in pairwise(bounds):
        plan = Plan(spec, Request.from_batches([np.arange(first, stop)]))
        yield plan, addresses
        addresses = addresses + plan.before[:, -1:]  # Its elements are bytes.


def _point_at_buffer(column: Column, used: _UsedFrames, owner: object, address: int) -> Column:
    """Return a column that reads its frames from the buffer at `address`, which `owner` keeps."""
    runs = column.runs.copy()
    has_bytes = used.column.runs["nbytes"] > 0
    runs["offset"][has_bytes] = used.bytes_before[:-1][has_bytes]
    runs["stride"][has_bytes] = runs["nbytes"][has_bytes]
    sources = tuple(
        source
        if source is None or source.access in ("resident", "none") or _is_of_patches(source)
        else Resident(source.name, owner, address)  # It keeps its name, for error messages.
        for source in column.sources
    )
    return replace(_drop_unused_frames(column, used), runs=runs, sources=sources)


def _drop_unused_frames(column: Column, used: _UsedFrames) -> Column:
    """Return the column renumbered, so that each run has only the frames that are used.

    Generated frames and patches are made from their numbers, so their runs stay whole.
    """
    if column.index is None or used.column.index is None:
        return column
    is_generated = (used.column.runs["nbytes"] == 0) & (column.runs["stride"] != 0)
    counts = np.where(is_generated, np.diff(column.starts), np.diff(used.frames_before))
    starts = np.append(0, counts.cumsum())
    run = column.find_runs(np.arange(len(column)))
    among_used = np.searchsorted(used.column.index, column.index) - used.frames_before[run]
    within_run = np.where(is_generated[run], column.index - column.starts[run], among_used)
    return replace(column, starts=starts, index=starts[run] + within_run)
