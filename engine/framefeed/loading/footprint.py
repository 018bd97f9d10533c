"""The memory that frames take while they are loaded: stored, planned, converted and delivered."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Element, element_size
from framefeed.base.locks import cached_property
from framefeed.formats.blocks.box_source import BlockBoxSource
from framefeed.jit.records import CONSTANTS, PAD
from framefeed.ops.stages import Rows
from framefeed.order.request import Request
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec

PLAN_BYTES = 96  # What planning one field of one frame takes.
MOST_BYTES = 1 << 62  # Beyond this, planning's 64-bit sums could wrap around.
LEEWAY = 1.25  # An estimate may be this far out before it is worth correcting.
_SAMPLED_FRAMES = 10_000


def require_countable(columns: Mapping[str, Column]) -> None:
    """Raise `MemoryError` for frames whose size would wrap around in planning's 64-bit sums."""
    for name, column in columns.items():
        shape = max((shape or () for shape in column.shapes), key=math.prod)
        if math.prod(shape) * element_size(column.dtype) >= MOST_BYTES:
            raise MemoryError(
                f"Field {name!r} has frames of shape {shape}, but the limit is 2**62 bytes."
            )


class _FieldGroup(NamedTuple):
    """Fields whose frames fall into the same runs, so that one look-up serves them all."""

    column: Column
    """Any one of them."""
    is_padded: bool
    """Whether they are padded, which they then are along the same axis."""
    frame_bytes: Array
    """The bytes of a frame of each run, in these fields together."""


class Footprint:
    """Estimates the bytes that a spec's frames take. They are floats, which cannot overflow.

    Args:
        spec: What is loaded.
        on_cpu: Whether it is known that batches stay on the CPU.

    Attributes:
        largest: No frame takes more, padding included.
        mean: What a frame takes on average, before padding.
        is_even: Whether the mean frame can stand for any.
    """

    def __init__(self, spec: BatchSpec, on_cpu: bool = False) -> None:
        self._spec = spec
        self._frame_bytes = [
            _frame_bytes_by_run(column, on_cpu) for column in spec.columns.values()
        ]
        self.largest = sum(float(by_run.max()) for by_run in self._frame_bytes)
        self.mean = sum(map(_mean_frame_bytes, spec.columns.values(), self._frame_bytes))
        self.is_even = self.largest <= LEEWAY * self.mean

    @cached_property
    def _groups(self) -> list[_FieldGroup]:
        """The spec's fields, in as few groups as can be."""
        groups: dict[object, _FieldGroup] = {}
        columns = self._spec.columns.items()
        for (name, column), frame_bytes in zip(columns, self._frame_bytes, strict=True):
            is_padded = self._spec.modes[name] == PAD
            padded_axis = (column.axis or name) if is_padded else None
            key = id(column.index), column.starts.tobytes(), padded_axis
            if key in groups:
                frame_bytes = frame_bytes + groups[key].frame_bytes
            groups[key] = _FieldGroup(column, is_padded, frame_bytes)
        return list(groups.values())

    def bound_bytes(self, request: Request, harmless: float) -> float:
        """Return a bound on a chunk's bytes, which is coarse if it is within `harmless` bytes."""
        bound = len(request.frames) * self.largest
        return bound if bound <= harmless else float(self.batch_bytes(request).sum())

    def batch_bytes(self, request: Request) -> Array:
        """Return the bytes of each of a request's batches, padding included."""
        frames, bounds = request
        counts = np.diff(bounds)
        if self.is_even:
            return counts * self.mean
        total = np.zeros(len(counts))
        for column, is_padded, by_run in self._groups:
            largest = by_run.max()
            if largest <= LEEWAY * by_run.min():
                total += counts * largest
            elif is_padded:
                total += counts * np.maximum.reduceat(by_run[column.find_runs(frames)], bounds[:-1])
            else:
                total += np.add.reduceat(by_run[column.find_runs(frames)], bounds[:-1])
        return total


def _mean_frame_bytes(column: Column, by_run: Array) -> float:
    """Return the mean over a column's frames, or over a sample of them if it has an index."""
    if column.index is None or not len(column):
        # The small term keeps the weights of an empty column from adding up to zero.
        return float(np.average(by_run, weights=np.diff(column.starts) + 1e-9))
    sample = np.arange(0, len(column), 1 + len(column) // _SAMPLED_FRAMES)
    return float(by_run[column.find_runs(sample)].mean())


def _frame_bytes_by_run(column: Column, on_cpu: bool) -> Array:
    """Return what a frame of each run takes: as stored, in each stage's output, and in the plan."""
    runs = column.runs
    elements = np.array([0 if s is None else math.prod(s) for s in column.shapes], float)
    # Of each recipe: the bytes that its stages write for each element, and regardless of those.
    each = [sum(element_size(s.target) for s in r if s.count is None) for r in column.recipes]
    fixed = [sum(element_size(s.target) * (s.count or 0) for s in r) for r in column.recipes]
    written = elements[runs["shape"]] * np.array(each)[runs["recipe"]]
    stored = np.where(runs["source"] == CONSTANTS, 0, runs["nbytes"])
    if on_cpu:
        stored[_is_cut_in_place(column)] = 0
    total: Array = written + np.array(fixed, float)[runs["recipe"]] + stored + PLAN_BYTES
    return total


def _is_cut_in_place(column: Column) -> Array:
    """Return whether each run has boxes that the CPU copies from blocks straight into a batch."""
    in_blocks = [isinstance(source, BlockBoxSource) for source in column.sources]
    copies = [recipe == (Rows(Element(column.dtype), column.dtype),) for recipe in column.recipes]
    in_place: Array = np.take(in_blocks, column.runs["source"]) & np.take(
        copies, column.runs["recipe"]
    )
    return in_place
