"""What one opened path holds, under the file's own keys and in its own types."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Element, Shape, carrier, stored_element
from framefeed.datasets.runs import conversion, frame_runs
from framefeed.datasets.values import ValueReader
from framefeed.formats.arrays import StoredArray
from framefeed.ops.stages import Rows
from framefeed.plan.column import Column, Run, column_of, pieces

STRUCTURE = ("positions", "atomic_numbers", "cell", "pbc")


class Stored(NamedTuple):
    """One key."""

    key: str
    column: Column
    """Frames that lack the key hold zeros: none at all, in the layout `other`."""
    layout: str
    """`atom` with a row for each atom, `frame` with a value for every frame, or `other`."""
    follows: bool
    """Whether every value has a row for each atom. With a fixed shape, that may be chance."""
    having: int
    """The number of frames that have it."""
    mask: Column | None = None
    """Which they are, unless all do."""

    def present(self) -> Array:
        if self.mask is None:
            return np.ones(len(self.column), np.bool_)
        return np.concatenate([*map(ValueReader(self.mask).read, pieces(len(self.mask)))])


@dataclass(frozen=True)
class Opened:
    name: str
    parts: Sequence[tuple[str, int]]
    """The name and the number of frames of each."""
    keys: Sequence[Stored]
    texts: Mapping[str, Column] = field(default_factory=dict)
    units: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The label that a key stands for in this format."""

    @property
    def frames(self) -> int:
        return sum(frames for _, frames in self.parts)

    def zeros(self, shape: Shape, dtype: str) -> Column:
        return column_of([zero_run(self.frames, shape, dtype)])

    def zeros_for_atoms(self, tail: Shape, dtype: str) -> Column:
        """It shares the index of the positions."""
        atoms = next(s.column for s in self.keys if s.key == "positions" and s.follows)
        counts = replace(atoms, index=None).rows(atoms.starts[:-1]).tolist()
        lengths = np.diff(atoms.starts).tolist()
        runs = (zero_run(n, (rows, *tail), dtype) for n, rows in zip(lengths, counts, strict=True))
        return column_of(runs, index=atoms.index)


def zero_run(frames: int, shape: Shape, dtype: str) -> Run:
    recipe = (Rows(Element(dtype), dtype, 1, broadcast=True),)
    return Run(frames, np.zeros(1, carrier(dtype)), shape, recipe)


def rows_as_frames(array: StoredArray) -> Column:
    element = stored_element(array.dtype, array.name)
    recipe = conversion(element, element.name)
    return column_of(frame_runs(array, array.shape[:1], array.shape[1:], False, recipe))


def read_rows(array: StoredArray, start: int, stop: int) -> Array:
    shape = (stop - start, *array.shape[1:])
    if not math.prod(shape):
        return np.zeros(shape, array.dtype)
    return ValueReader(rows_as_frames(array)).read(np.arange(start, stop)).reshape(shape)
