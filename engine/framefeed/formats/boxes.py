"""Boxes in an array: where each patch's corner is, and which stored entries it takes.

Nothing is kept for each box, since one small volume has hundreds of millions. Along an axis, entry
`k` of a box is the stored entry `picks[corner + offsets[k]]`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from framefeed.base.dtypes import Ints, Shape


class Corners(Protocol):
    """The corners of an array's boxes, which are numbered from 0. All fields share one."""

    def __len__(self) -> int:
        """Return the number of boxes."""

    def at(self, numbers: Ints) -> Ints:
        """Return a row for each of these boxes, with its corner along each leading axis."""


@dataclass(frozen=True)
class CornerGrid:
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

    def at(self, numbers: Ints) -> Ints:
        places = np.stack(np.unravel_index(numbers, self.counts), axis=1)
        corners: Ints = np.minimum(places * self.steps, self.lasts)
        return corners


class BoxAxis(NamedTuple):
    """How boxes lie along one axis of a stored array."""

    picks: range | tuple[int, ...]
    """The stored entries that a selection has left, in its order. They may fall, or repeat."""
    offsets: range | tuple[int, ...]
    """Those of `picks` that a box takes, counted from its corner. They rise."""
    follows_corner: bool
    """If false, every box has its corner at 0: the axis is a later one, or has length 1."""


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
