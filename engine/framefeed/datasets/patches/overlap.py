"""Whether a dataset's patches overlap, so that a split by frames would leak."""

from itertools import product

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.errors import DataError
from framefeed.base.memory import require_memory
from framefeed.datasets.contents import Contents, Numbering
from framefeed.datasets.patches.files import FilePatches
from framefeed.formats.boxes import SequenceCorners

_FIRST_SAMPLE = 1 << 10  # Where billions of patches overlap, so do the first few.
_GROWTH = 16
_PATCH_BYTES = 128  # About what the search takes for each.


def require_no_overlap(data: Contents) -> None:
    """Refuse a dataset in which any two patches of one file overlap."""
    if not data.patches:
        return
    numbering = (data.numbering or Numbering.identity(len(data))).column
    ends = [(file.first, file.first + len(file.corners)) for file in data.patches]
    count = 0
    while count < len(data):
        count = min(max(count * _GROWTH, _FIRST_SAMPLE), len(data))
        require_memory(count * _PATCH_BYTES, f"Comparing {count:,} patches")
        numbers = np.sort(numbering.offsets(np.arange(count)))
        for file, (start, stop) in zip(data.patches, numbers.searchsorted(ends), strict=True):
            if stop - start > 1:
                corners = file.corners.at(numbers[start:stop] - file.first)
                pair = _overlapping_pair(corners, _reaches(file))
                if pair is not None:
                    raise _overlap_error(file, *pair)


def _reaches(file: FilePatches) -> Ints:
    """Return how far a box reaches from its corner, along each leading axis."""
    by_field = [
        [axis.offsets[-1] - axis.offsets[0] + 1 if axis.follows_corner else 1 for axis in axes]
        for axes in (boxes.axes[: file.corners.rank] for _, boxes in file.fields)
    ]
    reaches: Ints = np.max(by_field, axis=0)
    return reaches


def _overlapping_pair(corners: Ints, reaches: Ints) -> tuple[Ints, Ints] | None:
    """Return the corners of two boxes that overlap, if any do.

    Space is cut into cells of a box's size. Boxes that start in one cell overlap. So once none do,
    each has to be compared only with the one box in each cell around its own.
    """
    cells = corners // reaches
    cells -= cells.min(axis=0)
    sides = cells.max(axis=0) + 1
    strides = np.append(np.cumprod(sides[:0:-1])[::-1], 1)
    order = np.argsort(cells @ strides, kind="stable")
    corners, keys = corners[order], (cells @ strides)[order]
    for shift in product(*([0, 1, -1] if side > 1 else [0] for side in sides)):
        distance = int(np.dot(shift, strides))
        if distance < 0:  # That pair is found from its other side.
            continue
        # A shift past an edge finds some other box, which is then compared in vain.
        others = keys.searchsorted(keys + distance, side="right") - 1
        meets = (np.abs(corners[others] - corners) < reaches).all(axis=1)
        meets &= others != np.arange(len(keys))
        if meets.any():
            return corners[meets.argmax()], corners[others[meets.argmax()]]
    return None


def _overlap_error(file: FilePatches, first: Ints, second: Ints) -> DataError:
    """Return the refusal of a split, which shows how to divide the array itself."""
    axis = int(np.argmax(first != second))
    array, boxes = max(file.fields, key=lambda field: field[1].axes[axis].follows_corner)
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
    return DataError(
        f"The patches at {tuple(first.tolist())} and {tuple(second.tolist())} of {array.name} "
        f"overlap, so this split would put the same values on both sides. {remedy}; or keep files "
        'whole with by="part".'
    )
