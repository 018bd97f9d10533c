"""What a dataset remembers of how its patches were cut."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.formats.arrays import StoredArray
from framefeed.formats.boxes import Boxes, Corners


class FilePatches(NamedTuple):
    """The patches of one part, which has at least one."""

    first: int
    """The number that the first of them had before any subset."""
    fields: tuple[tuple[StoredArray, Boxes], ...]

    @property
    def corners(self) -> Corners:
        """The corners, which all fields share."""
        return self.fields[0][1].corners


def cutting_numbers(files: Sequence[FilePatches]) -> Iterator[Ints]:
    """Yield numbers that change with `shape`, `step`, `at` and `select`, for a fingerprint."""
    for file in files:
        arrays = file.corners.arrays()
        yield np.array([file.first, *(array.size for array in arrays)])
        yield from arrays
        for _, boxes in file.fields:
            numbers: list[int] = []
            for picks, offsets, follows_corner in boxes.axes:
                for entries in (picks, offsets):
                    is_even = isinstance(entries, range)
                    numbers += [len(entries), is_even, *(entries[:2] if is_even else entries)]
                numbers.append(follows_corner)
            yield np.array(numbers)
