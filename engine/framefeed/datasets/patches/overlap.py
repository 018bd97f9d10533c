"""Whether a dataset's patches overlap, so that a split by frames would leak.

Boxes are compared where they are stored. So two patches also overlap if one's target is the other's
input, as with two shifted selections of one array, or two views of it, or if they were opened apart
and then joined.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.errors import DataError
from framefeed.base.memory import require_memory
from framefeed.datasets.contents import Contents, Numbering
from framefeed.datasets.patches.files import FilePatches
from framefeed.datasets.patches.views import CommonAxes, View, groups_of_views
from framefeed.datasets.ragged import concatenated_ranges
from framefeed.formats.arrays import StoredArray
from framefeed.formats.boxes import Boxes, SequenceCorners
from framefeed.storage import paths

_FIRST_SAMPLE = 1 << 10  # Where billions of patches overlap, so do the first few.
_GROWTH = 16
_PATCH_BYTES = 256  # About what the search takes for each.
_MOST_PAIRS = 1 << 16  # That are compared at one time.


class _Bounds(NamedTuple):
    """Some boxes of one array, with a row for each."""

    lows: Ints
    """The least stored entry along each axis."""
    highs: Ints
    """The greatest."""
    frames: Ints
    """The frame of the dataset that each belongs to."""

    @classmethod
    def joined(cls, pieces: Sequence["_Bounds"]) -> "_Bounds":
        """Return the boxes of all pieces."""
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


def require_no_overlap(data: Contents) -> None:
    """Refuse a dataset in which two patches take values from the same place."""
    if not data.patches:
        return
    numbering = (data.numbering or Numbering.identity(len(data))).column
    ends = np.array([(file.first, file.first + len(file.corners)) for file in data.patches])
    count = 0
    while count < len(data):
        count = min(max(count * _GROWTH, _FIRST_SAMPLE), len(data))
        require_memory(count * _PATCH_BYTES, f"Comparing {count:,} patches")
        numbers = numbering.offsets(np.arange(count))
        order = np.argsort(numbers)
        by_array: dict[object, list[_Bounds]] = defaultdict(list)
        arrays = {}
        for file, (start, stop) in zip(
            data.patches, numbers[order].searchsorted(ends), strict=True
        ):
            if start < stop:
                frames = order[start:stop]
                for array, boxes in _moving_fields(file):
                    key = View.of(array, boxes) or _identity(array)
                    arrays[key] = array, boxes
                    bounds = _bounds(boxes, numbers[frames] - file.first)
                    by_array[key].append(_Bounds(*bounds, frames))
        joined = {key: _Bounds.joined(pieces) for key, pieces in by_array.items()}
        for key, own in joined.items():
            if pair := _overlapping_pair(own):
                raise _overlap_error(*arrays[key], own, *pair)
        for group in groups_of_views(key for key in joined if isinstance(key, View)):
            _require_views_apart({view: joined[view] for view in group}, data.description)


def _require_views_apart(views: Mapping[View, _Bounds], name: str) -> None:
    """Refuse two patches that take the same values through different views."""
    axes = CommonAxes(list(views))
    pieces = [
        _Bounds(*axes.bounds(view, own.lows, own.highs), own.frames) for view, own in views.items()
    ]
    joined = _Bounds.joined(pieces)
    owners = np.repeat(np.arange(len(pieces)), [len(own.frames) for own in pieces])
    if pair := _overlapping_pair(joined, owners):
        one, other = sorted(joined.frames[list(pair)].tolist())
        raise DataError(
            f"Patches {one:,} and {other:,} of {name} overlap, through two views of one array, so "
            "this split could put the same values on both sides. Open each side from its own "
            "stretch of that array, with select."
        )


def _moving_fields(file: FilePatches) -> list[tuple[StoredArray, Boxes]]:
    """Return the fields with no axis of length 1 that serves every patch, as a static map has."""
    cut = [sum(axis.follows_corner for axis in boxes.axes) for _, boxes in file.fields]
    return [field for field, axes in zip(file.fields, cut, strict=True) if axes == max(cut)]


def _identity(array: StoredArray) -> object:
    """Return what is the same for two descriptions of one array that needs decoding."""
    has_path = os.path.isabs(array.name) or paths.is_remote(array.name)
    return (array.name, array.offset, array.shape) if has_path else id(array.storage)


def _bounds(boxes: Boxes, numbers: Ints) -> tuple[Ints, Ints]:
    """Return the least and the greatest stored entry of these boxes along each axis."""
    lows = boxes.corners_of(numbers)
    highs = lows.copy()
    for axis, (picks, offsets, _) in enumerate(boxes.axes):
        if isinstance(picks, range):
            ends = np.array([offsets[0], offsets[-1]] if offsets else [0])
            entries = picks.start + (lows[:, axis, None] + ends) * picks.step
            lows[:, axis], highs[:, axis] = entries.min(axis=1), entries.max(axis=1)
        else:
            corners, places = np.unique(lows[:, axis], return_inverse=True)
            entries = np.array(picks)[corners[:, None] + offsets]
            lows[:, axis], highs[:, axis] = entries.min(axis=1)[places], entries.max(axis=1)[places]
    return lows, highs


def _overlapping_pair(boxes: _Bounds, owners: Ints | None = None) -> tuple[int, int] | None:
    """Return two boxes that overlap and belong to different frames, if there are any.

    If each box has a number in `owners`, the two must differ in that too.

    Space is cut into cells of the largest box's size, so a box can meet only those that start in
    its own cell or in one next to it.
    """
    lows, highs, frames = boxes
    cells = lows // ((highs - lows).max(axis=0) + 1)
    cells -= cells.min(axis=0)
    sides = cells.max(axis=0) + 1
    strides = np.append(np.cumprod(sides[:0:-1])[::-1], 1)
    order = np.argsort(cells @ strides, kind="stable")
    keys = (cells @ strides)[order]
    # A shift past an edge leads to some other cell, whose boxes are then compared in vain.
    shifts = product(*([0, 1, -1] if side > 1 else [0] for side in sides))
    for distance in sorted({abs(int(np.dot(shift, strides))) for shift in shifts}):
        firsts = keys.searchsorted(keys + distance)
        counts = keys.searchsorted(keys + distance, side="right") - firsts
        cuts = np.flatnonzero(np.diff(counts.cumsum() // _MOST_PAIRS)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(keys)]):
            ones = order[start:stop].repeat(counts[start:stop])
            others = order[concatenated_ranges(firsts[start:stop], counts[start:stop])]
            meets = ((lows[ones] <= highs[others]) & (lows[others] <= highs[ones])).all(axis=1)
            meets &= frames[ones] != frames[others]
            if owners is not None:
                meets &= owners[ones] != owners[others]
            if meets.any():
                return int(ones[meets.argmax()]), int(others[meets.argmax()])
    return None


def _overlap_error(
    array: StoredArray, boxes: Boxes, bounds: _Bounds, first: int, second: int
) -> DataError:
    """Return the refusal of a split, which shows how to divide the array itself."""
    axis = int(np.argmax(bounds.lows[first] != bounds.lows[second]))
    cut, before = array.shape[axis] * 4 // 5, ":, " * axis
    remedy = (
        f"Open each side from its own stretch of the array, as with select=np.s_[{before}:{cut}] "
        f"and select=np.s_[{before}{cut}:]"
    )
    if isinstance(boxes.corners, SequenceCorners):
        remedy = (
            "Since select does not divide sequences, give each side its own with subset, by where "
            "patch_start lies among the offsets"
        )
    one, other = sorted(bounds.frames[[first, second]].tolist())
    return DataError(
        f"Patches {one:,} and {other:,} overlap in {array.name}, so this split could put the same "
        f'values on both sides. {remedy}; or keep files whole with by="part".'
    )
