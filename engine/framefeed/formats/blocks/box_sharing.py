"""How many blocks boxes touch, alone and with their neighbours. These are estimates, for speed.

They decide which blocks are cached, how large the regions of `ff.Blocks` are, and what is advised.
Since a saved position depends on the regions, the arithmetic may not change.
"""

import math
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

    @classmethod
    def of(cls, axis: BoxAxis, block: int) -> "AxisScale":
        """Return the scale of an axis whose blocks have `block` stored entries."""
        picks, offsets, _ = axis
        if not isinstance(picks, range):  # As if they were spread evenly over their blocks.
            stretches = 1 + int(np.count_nonzero(np.diff(np.array(picks) // block)))
            return cls(0, stretches, len(picks), offsets)
        first = picks[offsets[0]]
        origin = first if picks.step > 0 else -1 - first  # Falling picks are seen in a mirror.
        return cls(origin % block, abs(picks.step), block, offsets)

    def blocks_touched(self, corners: int = 1, step: int = 1) -> float:
        """Return how many blocks the boxes at so many corners, `step` apart, touch on average."""
        spread = (corners - 1) * step * self.unit
        # A gap of more than this only skips blocks.
        widest = self.block + spread
        if isinstance(self.offsets, range):
            gaps = (len(self.offsets) - 1) * min(self.offsets.step * self.unit, widest)
        else:
            gaps = sum(min((b - a) * self.unit, widest) for a, b in pairwise(self.offsets))
        # The first corner can only be at multiples of `grain` from the origin.
        grain = math.gcd(corners * step * self.unit, self.block)
        touched = 1 + (self.origin % grain + spread + gaps) // grain * grain / self.block
        return touched if corners == 1 else min(touched, corners * self.blocks_touched(1, step))


def boxes_per_block(boxes: Boxes, block: Shape) -> float:
    """Return about how many boxes touch a block; infinity unless their corners are on a grid."""
    grid = boxes.corners
    if not isinstance(grid, CornerGrid):
        return math.inf
    total = 1
    for axis, side, count, step in zip(boxes.axes, block, grid.counts, grid.steps, strict=False):
        if axis.follows_corner:
            scale = AxisScale.of(axis, side)
            along = scale.blocks_touched(1, step) * scale.block / (step * scale.unit)
            count = min(count, math.ceil(along))
        total *= count
    return total
