"""Boxes in an array: where each patch's corner is, and which stored entries it takes.

Nothing is kept for each box, since one small volume has hundreds of millions. Along an axis, entry
`k` of a box is the stored entry `picks[corner + offsets[k]]`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints, Shape, address_of
from framefeed.jit.compiling import compiled_brief, compiled_inner
from framefeed.jit.intrinsics import view
from framefeed.jit.records import Records, int64_record

_NONE: Ints = np.empty(0, np.int64)


class CornerArrays(NamedTuple):
    """What compiled code finds corners from. Those that a kind does not need are empty."""

    grid: Ints = _NONE
    """A row for each axis: the number of corners, their step, and how far the last is from the
    first. Within sequences, that is how far it is from the sequence's end, negated."""
    listed: Ints = _NONE
    """A row for each box."""
    starts: Ints = _NONE
    """The first row of each sequence, then the total."""
    before: Ints = _NONE
    """The corners along the first axis that come before each sequence, then the total."""


CORNERS = int64_record("rank", "sequences", *CornerArrays._fields)
"""The axes of a corner, the number of sequences, and the address of each array, or 0."""


class Corners(ABC):
    """The corners of an array's boxes, which are numbered from 0. All fields share one."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of boxes."""

    @property
    @abstractmethod
    def rank(self) -> int:
        """The number of leading axes along which a corner is given."""

    @abstractmethod
    def arrays(self) -> CornerArrays:
        """Return the arrays that say where every corner is."""

    def at(self, numbers: Ints) -> Ints:
        """Return a row for each of these boxes, with its corner along each leading axis."""
        return CornerTable([self]).at(np.zeros(len(numbers), np.int64), numbers)


@dataclass(frozen=True)
class CornerGrid(Corners):
    """Corners at even steps, in C order. Where the steps miss the last one, that is added."""

    lasts: Shape
    """The last corner along each axis."""
    steps: Shape

    @property
    def counts(self) -> Shape:
        """The number of corners along each axis."""
        return tuple(
            -(-last // step) + 1 for last, step in zip(self.lasts, self.steps, strict=True)
        )

    def __len__(self) -> int:
        return math.prod(self.counts)

    @property
    def rank(self) -> int:
        return len(self.lasts)

    def arrays(self) -> CornerArrays:
        return CornerArrays(grid=np.column_stack([self.counts, self.steps, self.lasts]))


@dataclass(frozen=True, eq=False)
class CornerList(Corners):
    """Corners that are given one by one."""

    listed: Ints
    """A row for each box, in C order."""

    def __len__(self) -> int:
        return len(self.listed)

    @property
    def rank(self) -> int:
        return int(self.listed.shape[1])

    def arrays(self) -> CornerArrays:
        return CornerArrays(listed=self.listed)


class SequenceCorners(Corners):
    """Corners at even steps within each sequence of a ragged array's rows.

    Args:
        grid: The corners that the array would have if it were one sequence.
        starts: The first row of each sequence, then the total.
    """

    def __init__(self, grid: CornerGrid, starts: Ints) -> None:
        rows = grid.arrays().grid
        rows[0, 2] -= starts[-1]
        lasts = np.diff(starts) + rows[0, 2]
        before = np.append(0, np.where(lasts < 0, 0, -(-lasts // grid.steps[0]) + 1).cumsum())
        rows[0, 0] = before[-1]
        self._arrays = CornerArrays(grid=rows, starts=starts, before=before)

    def __len__(self) -> int:
        return math.prod(self._arrays.grid[:, 0].tolist())

    @property
    def rank(self) -> int:
        return len(self._arrays.grid)

    def arrays(self) -> CornerArrays:
        return self._arrays


class CornerTable:
    """The corners of several arrays, which are its *members*, for compiled code.

    Args:
        members: The corners of each.

    Attributes:
        records: A `CORNERS` for each. They point into memory that this object owns.
    """

    def __init__(self, members: Sequence[Corners]) -> None:
        self._arrays = {corners: corners.arrays() for corners in set(members)}
        distinct = {
            corners: (
                corners.rank,
                max(len(arrays.starts) - 1, 0),
                *(address_of(array) if array.size else 0 for array in arrays),
            )
            for corners, arrays in self._arrays.items()
        }
        self.records: Records = np.array([distinct[corners] for corners in members], CORNERS)
        self._rank = max(corners.rank for corners in distinct)

    def at(self, members: Ints, numbers: Ints) -> Ints:
        """Return a row with the corner of each of these members' boxes."""
        corners = np.zeros((len(numbers), self._rank), np.int64)
        targets = address_of(corners) + np.arange(len(numbers)) * (self._rank * corners.itemsize)
        self.write(members, numbers, targets)
        return corners

    def write(self, members: Ints, numbers: Ints, targets: Ints) -> None:
        """Write the corner of each of these members' boxes to its address."""
        members, numbers = (np.ascontiguousarray(each, np.int64) for each in (members, numbers))
        _write_corners(self.records, members, numbers, targets)


@compiled_inner
def find_corner(corners: Any, number: int, target: int) -> None:
    """Write the corner of one box to the address `target`. `corners` is a `CORNERS` record."""
    rank = corners.rank
    corner = view(target, rank, "int64")
    if corners.listed:
        listed = view(corners.listed + 8 * rank * number, rank, "int64")
        for axis in range(rank):
            corner[axis] = listed[axis]
        return
    grid = view(corners.grid, 3 * rank, "int64")
    for axis in range(rank - 1, 0, -1):
        number, place = divmod(number, grid[3 * axis])
        corner[axis] = min(place * grid[3 * axis + 1], grid[3 * axis + 2])
    first, last = 0, grid[2]
    if corners.sequences:
        starts = view(corners.starts, corners.sequences + 1, "int64")
        before = view(corners.before, corners.sequences + 1, "int64")
        sequence, among = 0, corners.sequences
        while among > 1:
            half = among >> 1
            sequence += half if before[sequence + half] <= number else 0
            among -= half
        first, number = starts[sequence], number - before[sequence]
        last += starts[sequence + 1]
    corner[0] = min(first + number * grid[1], last)


@compiled_brief
def _write_corners(records: Records, members: Ints, numbers: Ints, targets: Ints) -> None:
    """Do the work of `CornerTable.write`."""
    for i in range(len(numbers)):
        find_corner(records[members[i]], numbers[i], targets[i])


class BoxAxis(NamedTuple):
    """How boxes lie along one axis of a stored array."""

    picks: range | tuple[int, ...]
    """The stored entries that a selection has left, in its order. They may fall, or repeat."""
    offsets: range | tuple[int, ...]
    """Those of `picks` that a box takes, counted from its corner. They rise."""
    follows_corner: bool
    """If false, every box has its corner at 0: the axis stays whole, or has length 1."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The boxes of one stored array, all of which lie inside it."""

    corners: Corners
    axes: tuple[BoxAxis, ...]
    """One for every axis of the array."""

    @property
    def shape(self) -> Shape:
        """The shape of a box."""
        return tuple(len(axis.offsets) for axis in self.axes)

    def corners_of(self, numbers: Ints) -> Ints:
        """Return a row for each of these boxes, with its corner along every axis of the array."""
        leading = self.corners.at(numbers)
        corners = np.zeros((len(numbers), len(self.axes)), np.int64)
        for number, axis in enumerate(self.axes):
            if axis.follows_corner:
                corners[:, number] = leading[:, number]
        return corners


def frames_as_boxes(shape: Shape, counting_axes: int) -> Boxes:
    """Return the frames of an array as boxes. Its first axes count them, in C order."""
    counts = shape[:counting_axes] or (1,)
    corners = CornerGrid(tuple(count - 1 for count in counts), steps=(1,) * len(counts))
    counting = (BoxAxis(range(side), range(1), True) for side in shape[:counting_axes])
    whole = (BoxAxis(range(side), range(side), False) for side in shape[counting_axes:])
    return Boxes(corners, (*counting, *whole))
