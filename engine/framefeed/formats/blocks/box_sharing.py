"""How many blocks boxes touch, alone and with their neighbours. These are estimates, for speed.

They decide which blocks are cached, how large the regions of `ff.Blocks` are, and what is advised.
A saved state is refused if its regions differ, so the arithmetic may not change.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.formats.boxes import BoxAxis, Boxes, CornerGrid


class AxisScale(NamedTuple):
    """Boxes along one axis, on a scale where the corner `c` is at `origin + c * unit`.

    A block starts at each multiple of `block`.
    """

    origin: int
    unit: int
    block: int
    offsets: range | tuple[int, ...]
    """As in `BoxAxis`."""
    corners: int = 1
    """The number of corners."""
    step: int = 1
    """From one corner to the next."""

    @classmethod
    def of(cls, axis: BoxAxis, block: int) -> "AxisScale":
        """Return the scale of an axis with one corner, in blocks of `block` stored entries."""
        picks, offsets, _ = axis
        if not isinstance(picks, range):  # As if they were spread evenly over their blocks.
            stretches = 1 + int(np.count_nonzero(np.diff(np.array(picks) // block)))
            return cls(0, stretches, len(picks), offsets)
        first = picks[offsets[0]]
        origin = first if picks.step > 0 else -1 - first  # Falling picks are seen in a mirror.
        return cls(origin % block, abs(picks.step), block, offsets)

    @property
    def least_side(self) -> int:
        """The side of the smallest region: as few blocks as always hold a corner."""
        return -(-self.step * self.unit // self.block) * self.block

    def corners_in(self, side: int) -> int:
        """Return the corners in a region of this side."""
        return min(side // (self.step * self.unit), self.corners)

    def blocks_touched(self, corners: int = 1) -> float:
        """Return how many blocks the boxes at so many neighbouring corners touch, on average."""
        spread = (corners - 1) * self.step * self.unit
        widest = self.block + spread  # A gap of more than this only skips blocks.
        if isinstance(self.offsets, range):
            gaps = (len(self.offsets) - 1) * min(self.offsets.step * self.unit, widest)
        else:
            gaps = sum(min((b - a) * self.unit, widest) for a, b in pairwise(self.offsets))
        # The first corner can only be at multiples of `grain` from the origin.
        grain = math.gcd(corners * self.step * self.unit, self.block)
        if corners == self.corners:
            grain = self.block
        touched = 1 + (self.origin % grain + spread + gaps) // grain * grain / self.block
        return touched if corners == 1 else min(touched, corners * self.blocks_touched())


def axis_scales(boxes: Boxes, block: Shape) -> list[AxisScale]:
    """Return the scale of each axis of an array, whose blocks have this shape.

    Listed corners count as all those that could have been listed, and those in sequences as if they
    were evenly spaced.
    """
    arrays = boxes.corners.arrays()
    scales = []
    for number, (axis, side) in enumerate(zip(boxes.axes, block, strict=True)):
        scale = AxisScale.of(axis, side)
        if axis.follows_corner:
            corners, step = len(axis.picks) - axis.offsets[-1], 1
            if arrays.grid.size:
                places = corners
                corners, step, _ = arrays.grid[number].tolist()
                step = max(step, places // corners) if corners > 1 else 1
            scale = scale._replace(corners=corners, step=step)
        scales.append(scale)
    return scales


def boxes_per_block(boxes: Boxes, block: Shape) -> float:
    """Return about how many boxes touch a block; infinity unless their corners are on a grid."""
    if not isinstance(boxes.corners, CornerGrid):
        return math.inf
    scales = axis_scales(boxes, block)
    # Along an axis that does not follow the corner, all boxes touch the same blocks.
    total = len(boxes.corners) // math.prod(scale.corners for scale in scales)
    for scale in scales:
        along = scale.blocks_touched() * scale.block / (scale.step * scale.unit)
        total *= min(math.ceil(along), scale.corners)
    return total


def doublings(scales: Sequence[AxisScale]) -> Iterator[int]:
    """Yield the axis along which the smallest region doubles next, until it holds every corner.

    That is the axis where it gains the fewest blocks, and among equals the last.
    """
    sides = [scale.least_side for scale in scales]

    def growth(axis: int) -> float:
        scale = scales[axis]
        before, after = scale.corners_in(sides[axis]), scale.corners_in(2 * sides[axis])
        return scale.blocks_touched(after) / scale.blocks_touched(before) * before / after

    while open_axes := [
        axis for axis, scale in enumerate(scales) if scale.corners_in(sides[axis]) < scale.corners
    ]:
        axis = min(reversed(open_axes), key=growth)
        sides[axis] *= 2
        yield axis


def region_sides(scales: Sequence[AxisScale], boxes: float) -> list[int]:
    """Return the sides of a region: one block's corners, grown until there are so many boxes."""
    sides = [scale.least_side for scale in scales]
    axes = doublings(scales)
    while math.prod(map(AxisScale.corners_in, scales, sides)) < boxes:
        if (axis := next(axes, None)) is None:
            break
        sides[axis] *= 2
    return sides
