"""`ff.Blocks` for patches, whose runs are samples of a *region*: corners that lie near each other.

Patches are numbered in C order, in which neighbours differ by one voxel and the patches of one
block lie far apart. So they get a second numbering, region by region, and that is what is cut into
runs. For 4 x 4 corners in regions of 2 x 2:

    frames            positions
     0  1  2  3        0  1 |  4  5
     4  5  6  7        2  3 |  6  7
                      ------+------
     8  9 10 11       15 14 | 11 10
    12 13 14 15       13 12 |  9  8

Every other row of regions goes backwards, so a run that reaches past its region goes on in a
neighbour. Within a region the positions are permuted, unless a run takes most of it anyway.

The regions of a grid follow from arithmetic. Only corners that were listed have a table.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.order.mixing import locate_in_turn
from framefeed.order.shuffle import Blocks, permute, permute_aligned_blocks, subkeys

_LEAST_RUNS = 2  # A region with fewer keeps its order, so that a run across two stays compact.


class RegionAxis(NamedTuple):
    """Corners along one axis. Number `i` is in the region `(origin + i * unit) // side`."""

    corners: int
    origin: int = 0
    unit: int = 1
    side: int = 1


class GridSection(NamedTuple):
    """Patches with corners on a grid, in C order. Their frames are their positions on the line."""

    axes: tuple[RegionAxis, ...]
    is_reversed: bool = False
    """Whether the frames go through the grid backwards."""

    @property
    def size(self) -> int:
        """The number of patches."""
        return math.prod(axis.corners for axis in self.axes)


class ListedSection(NamedTuple):
    """Patches that have been sorted by region."""

    frames: Ints
    region_starts: Ints
    """Where each region starts in `frames`."""

    @property
    def size(self) -> int:
        """The number of patches."""
        return len(self.frames)


class Regions:
    """The regions of all of a dataset's patches.

    Args:
        sections: They cover the line of `Pools` from end to end, and no region lies in two pools.
    """

    def __init__(self, sections: Sequence[GridSection | ListedSection]) -> None:
        self._starts = np.cumsum([0, *(section.size for section in sections)])
        grids = [own if isinstance(own, GridSection) else GridSection(()) for own in sections]
        rank = max(len(grid.axes) for grid in grids)
        padded = [(RegionAxis(1),) * (rank - len(grid.axes)) + grid.axes for grid in grids]
        self._axes = np.array(padded, np.int64).reshape(len(grids), rank, 4).transpose(1, 2, 0)
        """For each axis, the four fields of `RegionAxis`, each with an entry for each section."""
        self._is_reversed = np.array([grid.is_reversed for grid in grids])

        self._is_listed = np.array([isinstance(own, ListedSection) for own in sections])
        listed = [own for own in sections if isinstance(own, ListedSection)]
        sizes = np.where(self._is_listed, np.diff(self._starts), 0)
        self._listed_before = sizes.cumsum() - sizes
        """For each section, the listed patches in those before it."""
        firsts = self._listed_before[self._is_listed]
        starts = (first + own.region_starts for first, own in zip(firsts, listed, strict=True))
        self._listed_frames = np.concatenate([np.empty(0, np.int64), *(s.frames for s in listed)])
        self._listed_ends = np.concatenate([*starts, [len(self._listed_frames)]])
        """Where each region starts in `_listed_frames`, then the total."""

    def tables(self) -> tuple[Array, ...]:
        """Return all that decides the order, for a digest."""
        return self._starts, self._axes, self._is_reversed, self._listed_frames, self._listed_ends

    def permute(
        self,
        positions: Ints,
        pool_starts: Ints,
        lengths: Ints,
        keys: Array,
        blocks: Blocks,
        limits: Ints | None,
    ) -> Ints:
        """Return the frame at each position of a pool, which is at `pool_starts` on the line.

        The other arguments are those of `permute_blocks`.
        """
        line = pool_starts + permute_aligned_blocks(positions, lengths, keys, blocks, limits)
        keys = np.broadcast_to(subkeys(keys, 3), line.shape)
        sections, within = locate_in_turn(line, self._starts)
        is_listed = self._is_listed[sections]
        frames = np.empty_like(line)
        for chosen, find_frames in (is_listed, self._in_lists), (~is_listed, self._in_grids):
            if chosen.any():
                frames[chosen] = find_frames(
                    sections[chosen], within[chosen], keys[chosen], blocks.size
                )
        return frames

    def _in_lists(self, sections: Ints, within: Ints, keys: Array, run_size: int) -> Ints:
        """Return the frames at positions within listed sections."""
        ends = self._listed_ends
        regions, within = locate_in_turn(self._listed_before[sections] + within, ends)
        sizes = ends[regions + 1] - ends[regions]
        within = _permute_within(within, sizes, subkeys(keys, regions), run_size)
        frames: Ints = self._listed_frames[ends[regions] + within]
        return frames

    def _in_grids(self, sections: Ints, within: Ints, keys: Array, run_size: int) -> Ints:
        """Return the frames at positions within grids.

        Each axis in turn narrows a position down to a slab that is one region thick.
        """
        if len(self._starts) == 2:
            sections = sections[:1]  # Its entries then serve all positions.
        axes = self._axes[:, :, sections]
        is_cut = axes[:, 1] + (axes[:, 0] - 1) * axes[:, 2] >= axes[:, 3]
        first, stop = self._starts[sections], self._starts[sections + 1]
        later = stop - first  # The patches of the grid for each corner on the axes so far.
        sizes = later  # The patches of the slab.
        numbers = np.zeros_like(within)  # Of its first patch, in the grid.
        spans = []
        for axis, (corners, origin, unit, side) in enumerate(axes):
            later = later // corners
            each = sizes // corners
            region = (origin + within // each * unit) // side
            low = np.maximum(-((origin - region * side) // unit), 0)
            width = np.minimum(-((origin - (region + 1) * side) // unit), corners) - low
            sizes = width * each
            within = within - low * each
            turns = (region % 2 == 1) & is_cut[axis + 1 :].any(axis=0)
            within = np.where(turns, sizes - 1 - within, within)
            numbers += low * later
            spans.append((width, later))

        within = _permute_within(within, sizes, subkeys(keys, first + numbers), run_size)
        for width, later in reversed(spans):
            within, index = np.divmod(within, width)
            numbers += index * later
        frames: Ints = np.where(self._is_reversed[sections], stop - 1 - numbers, first + numbers)
        return frames


def _permute_within(positions: Ints, sizes: Ints, keys: Array, run_size: int) -> Ints:
    """Permute positions in their regions, where those have room for several runs."""
    return np.where(sizes // _LEAST_RUNS >= run_size, permute(positions, sizes, keys), positions)
