"""Finding the regions of a dataset's patches, from how their arrays are stored.

`order/regions.py` explains regions, and draws from them. The smallest has the corners of one block.
In a plain file, a "block" is as long as a patch, and at least a page.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from framefeed.base.dtypes import Ints, Shape
from framefeed.datasets.contents import Contents, Numbering
from framefeed.datasets.patches.files import FilePatches
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.box_sharing import AxisScale, axis_scales, doublings, region_sides
from framefeed.formats.box_sources import compiled_blocks, decoded_block
from framefeed.formats.boxes import Boxes
from framefeed.order.epoch import Pools
from framefeed.order.regions import GridSection, ListedSection, RegionAxis, Regions
from framefeed.plan.selection import sliced_starts

# Saved states depend on these numbers.
_PAGE_BYTES = 4096
_MOST_LISTED = 1 << 22  # Of the evenly spaced patches that a subset takes from one file.


def find_regions(data: Contents, pools: Pools, run_size: int) -> Regions | None:
    """Return the regions for runs of this size, or None if the dataset has no patches."""
    if not data.patches or not len(data):
        return None
    files = data.patches
    edges = np.array([(file.first, file.first + len(file.corners)) for file in files]).ravel()
    numbers, total = data.numbering or Numbering.identity(len(data))
    edges = np.concatenate([[0], edges, [total]])
    # What has the numbers between each two edges. Other frames may have been joined to patches.
    owners = [None, *(owner for file in files for owner in (file, None))]

    sections: list[GridSection | ListedSection] = []
    if numbers.index is not None or not np.array_equal(pools.run_frames, pools.run_ends[:-1]):
        for start, stop in pairwise(pools.ends.tolist()):
            frames = pools.frames_at(np.arange(start, stop))
            sections += _chosen_sections(frames, numbers.offsets(frames), edges, owners)
        return Regions(sections)

    for (start, stop), run in zip(pairwise(numbers.starts.tolist()), numbers.runs, strict=True):
        offset, stride = int(run["offset"]), int(run["stride"]) or 1
        span = range(offset, offset + (stop - start) * stride, stride)
        cuts = sliced_starts(edges, span)
        for piece in np.flatnonzero(np.diff(cuts)).tolist():
            low, high = cuts[piece : piece + 2].tolist()
            file = owners[piece if stride > 0 else -1 - piece]
            sections += _even_sections(file, span[low:high], start + low, run_size)
    return Regions(sections)


def _even_sections(
    file: FilePatches | None, numbers: range, first_frame: int, run_size: int
) -> Sequence[GridSection | ListedSection]:
    """Return the sections of evenly spaced patches of one file, which are neighbouring frames."""
    if file is None:
        return [GridSection((RegionAxis(len(numbers)),))]
    grid = file.corners.arrays().grid
    is_dense = abs(numbers.step) == 1
    if not grid.size or (not is_dense and len(numbers) <= _MOST_LISTED):
        frames = np.arange(first_frame, first_frame + len(numbers))
        return [_listed_section(file, frames, np.arange(numbers.start, numbers.stop, numbers.step))]
    scales = _region_scales(file)
    if not is_dense:  # They are taken for one long row of corners.
        last = next(scale for scale in reversed(scales) if scale.corners > 1)
        row = last._replace(corners=len(numbers), step=last.step * abs(numbers.step))
        return [GridSection(_region_axes([row], run_size))]

    low = min(numbers[0], numbers[-1]) - file.first
    sections = []
    for firsts, counts in _whole_boxes(low, low + len(numbers), tuple(grid[:, 0].tolist())):
        part = [
            scale._replace(corners=count, origin=scale.origin + first * scale.step * scale.unit)
            for scale, first, count in zip(scales, firsts, counts, strict=True)
        ]
        sections.append(GridSection(_region_axes(part, run_size), is_reversed=numbers.step < 0))
    return sections[:: numbers.step]


def _region_axes(scales: Sequence[AxisScale], run_size: int) -> tuple[RegionAxis, ...]:
    """Return the axes of a grid whose regions have room for a run."""
    axes = []
    for scale, side in zip(scales, region_sides(scales, run_size), strict=True):
        unit = scale.step * scale.unit
        if scale.corners * unit <= side:  # One region, even where the corners are in two blocks.
            axes.append(RegionAxis(scale.corners, side=scale.corners))
        else:
            axes.append(RegionAxis(scale.corners, scale.origin % scale.block, unit, side))
    return tuple(axes)


def _whole_boxes(start: int, stop: int, counts: Shape) -> Iterator[tuple[list[int], Shape]]:
    """Cut a range of a grid in C order into few smaller grids. Yield their origins and shapes."""
    strides = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
    while start < stop:
        index = [start // stride % count for stride, count in zip(strides, counts, strict=True)]
        axis = next(a for a, n in enumerate(strides) if start % n == 0 and start + n <= stop)
        length = min((stop - start) // strides[axis], counts[axis] - index[axis])
        yield index, (*[1] * axis, length, *counts[axis + 1 :])
        start += length * strides[axis]


def _chosen_sections(
    frames: Ints, numbers: Ints, edges: Ints, owners: Sequence[FilePatches | None]
) -> Iterator[ListedSection]:
    """Yield a section for each file, of frames that had these numbers before any subset."""
    pieces = np.searchsorted(edges, numbers, side="right") - 1
    order = np.argsort(pieces, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(pieces[order])) + 1):
        if file := owners[pieces[own[0]]]:
            yield _listed_section(file, frames[own], numbers[own])
        else:
            yield ListedSection(frames[own], np.arange(len(own)))


def _listed_section(file: FilePatches, frames: Ints, numbers: Ints) -> ListedSection:
    """Sort patches of one file into the smallest regions.

    Those are in the order in which a region grows. So however sparse the corners are in one place,
    and however dense in another, neighbours in the list are neighbours in the array.
    """
    scales = _region_scales(file)
    corners = file.corners.at(numbers - file.first)
    regions = [
        (scale.origin + along * scale.unit) // scale.least_side
        for scale, along in zip(scales, corners.T, strict=True)
    ]
    keys = np.zeros(len(frames), np.int64)
    for bit, axis in enumerate(doublings(scales)):
        keys |= (regions[axis] & 1) << bit
        regions[axis] >>= 1
    # A region that starts before the first corner may have a number left over.
    order = np.lexsort((numbers, keys, *regions))
    changes = np.any([np.diff(key[order]) != 0 for key in (keys, *regions)], axis=0)
    return ListedSection(frames[order], np.append(0, np.flatnonzero(changes) + 1))


def _region_scales(file: FilePatches) -> list[AxisScale]:
    """Return a scale for each axis of a corner: that of the field with the shortest blocks there.

    A smaller region costs no field more. Fields that have to be decoded come first.
    """
    grid = file.corners.arrays().grid
    fields = []
    for array, boxes in file.fields:
        block = decoded_block(array)
        fields.append((block is None, axis_scales(boxes, block or _plain_block(array, boxes))))
    chosen = []
    for axis in range(file.corners.rank):
        *_, scale = min(
            ((-own[axis].corners, is_plain, own[axis]) for is_plain, own in fields),
            key=lambda each: (*each[:2], each[2].block / each[2].unit),
        )
        chosen.append(scale._replace(corners=int(grid[axis, 0])) if grid.size else scale)
    return chosen


def _plain_block(array: StoredArray, boxes: Boxes) -> Shape:
    """Return the shape within which patches of an array share pages, if it needs no decoding."""
    sides = []
    for number, (picks, offsets, _) in enumerate(boxes.axes):
        faster = array.shape[:number] if array.fortran else array.shape[number + 1 :]
        page = _PAGE_BYTES // max(math.prod(faster) * array.dtype.itemsize, 1)
        length = len(offsets) * (abs(picks.step) if isinstance(picks, range) else 1)
        sides.append(max(page, length, 1))
    blocks = compiled_blocks(array)
    return tuple(map(min, sides, blocks.block) if blocks else sides)
