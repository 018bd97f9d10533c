"""The memory that frames take while they are loaded: stored, planned, converted and delivered."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from framefeed.base.dtypes import Array, size_of
from framefeed.jit.records import CONSTANTS, PAD
from framefeed.order.request import Request
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec

PLAN_BYTES = 96  # What planning one field of one frame takes.
MOST_BYTES = 1 << 62
LEEWAY = 1.25  # An estimate may be this far out before it is worth correcting.


def require_countable(columns: Mapping[str, Column]) -> None:
    """Refuse frames whose size would wrap around in planning's 64-bit sums."""
    for name, column in columns.items():
        shape = max((shape or () for shape in column.shapes), key=math.prod)
        if math.prod(shape) * size_of(column.dtype) >= MOST_BYTES:
            raise MemoryError(
                f"Field {name!r} has frames of shape {shape}, but the limit is 2**62 bytes."
            )


class Footprint:
    """Sizes are floats, which cannot overflow."""

    def __init__(self, spec: BatchSpec) -> None:
        self._spec = spec
        self._by_run = [_run_bytes(column) for column in spec.columns.values()]
        self.largest = sum(float(sizes.max()) for sizes in self._by_run)
        """No frame takes more, padding included."""
        self.mean = sum(map(_mean, spec.columns.values(), self._by_run))
        self.is_even = self.largest <= LEEWAY * self.mean
        """Whether the mean frame can stand for any."""

    @cached_property
    def _tables(self) -> list[tuple[Column, bool, Array]]:
        """A column, whether it is padded, and the bytes by run of all that can be found with it."""
        tables: dict[object, tuple[Column, bool, Array]] = {}
        for (name, column), sizes in zip(self._spec.columns.items(), self._by_run, strict=True):
            padded = self._spec.modes[name] == PAD
            key = id(column.index), column.starts.tobytes(), padded and (column.axis or name)
            tables[key] = column, padded, sizes + (tables[key][2] if key in tables else 0)
        return list(tables.values())

    def at_most(self, request: Request, harmless: float) -> float:
        """A bound on a chunk's bytes. Its frames are looked up only if it is over `harmless`."""
        bound = len(request.frames) * self.largest
        return bound if bound <= harmless else float(self.of_batches(request).sum())

    def of_batches(self, request: Request) -> Array:
        """The bytes of each batch."""
        frames, bounds = request
        counts = np.diff(bounds)
        if self.is_even:
            return counts * self.mean
        total = np.zeros(len(counts))
        for column, padded, sizes in self._tables:
            if (most := sizes.max()) <= LEEWAY * sizes.min():
                total += counts * most
            elif padded:
                total += counts * np.maximum.reduceat(sizes[column.run_of(frames)], bounds[:-1])
            else:
                total += np.add.reduceat(sizes[column.run_of(frames)], bounds[:-1])
        return total


def _mean(column: Column, by_run: Array) -> float:
    if column.index is None or not len(column):
        return float(np.average(by_run, weights=np.diff(column.starts) + 1e-9))
    sample = np.arange(0, len(column), 1 + len(column) // 10_000)
    return float(by_run[column.run_of(sample)].mean())


def _run_bytes(column: Column) -> Array:
    runs = column.runs
    elements = np.array([0 if s is None else math.prod(s) for s in column.shapes], float)
    # Of each recipe: the bytes that its stages write for each element, and regardless of those.
    each = [sum(size_of(s.target) for s in r if s.count is None) for r in column.recipes]
    fixed = [sum(size_of(s.target) * (s.count or 0) for s in r) for r in column.recipes]
    written = elements[runs["shape"]] * np.array(each)[runs["recipe"]]
    stored = np.where(runs["source"] == CONSTANTS, 0, runs["nbytes"])
    sizes: Array = written + np.array(fixed, float)[runs["recipe"]] + stored + PLAN_BYTES
    return sizes
