"""Arrays that show the same bytes, as `values[:-1]` and `values[1:]` do.

Their boxes are compared on *common axes*, which are the strides of all of them and then one byte.
A place on those is one byte, so boxes that have a place in common share a value.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints, Shape, address_of
from framefeed.formats.arrays import StoredArray, Strided
from framefeed.formats.boxes import Boxes
from framefeed.formats.spans.source import SpanSource
from framefeed.routes.sources import Memory
from framefeed.storage.file import File


class View(NamedTuple):
    """Where the values of an array of plain bytes are."""

    file: str
    """Empty for memory, in which a byte is given by its address."""
    first: int
    """The byte of its first value."""
    strides: Shape
    shape: Shape
    origin: int
    """A byte at which a row of the underlying array starts, as far as that can be told."""

    @classmethod
    def of(cls, array: StoredArray, boxes: Boxes) -> "View | None":
        """Return where an array's values are, or None if they need decoding."""
        if not isinstance(array.storage, File | Memory | Strided):
            return None
        source, offset, strides = SpanSource(array, boxes).plain_bytes()
        if isinstance(source, File):  # It may start with a header, but ends with a whole row.
            return cls(source.name, offset, strides, array.shape, source.size)
        assert isinstance(source, Memory)
        whole = source.array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        return cls("", source.address + offset, strides, array.shape, address_of(whole))

    @property
    def reaches(self) -> list[tuple[int, int]]:
        """For each axis with several entries, its stride and the bytes from first entry to last."""
        pairs = zip(self.strides, self.shape, strict=True)
        return [(stride, stride * (side - 1)) for stride, side in pairs if side > 1]

    @property
    def ends(self) -> tuple[tuple[str, int], tuple[str, int]]:
        """The file and the byte of its lowest value, and of its highest."""
        low = self.first + sum(min(reach, 0) for _, reach in self.reaches)
        high = self.first + sum(max(reach, 0) for _, reach in self.reaches)
        return (self.file, low), (self.file, high)


def groups_of_views(views: Iterable[View]) -> list[list[View]]:
    """Return the groups of views whose ranges of bytes meet.

    A broadcast array is in none, since its values serve every patch, as a static map's do.
    """
    groups: list[list[View]] = []
    end = "", -1
    for view in sorted(views, key=lambda view: view.ends):
        if all(stride for stride, _ in view.reaches):
            low, high = view.ends
            if low > end:
                groups.append([])
            groups[-1].append(view)
            end = max(end, high)
    return [group for group in groups if len(group) > 1]


class CommonAxes:
    """The axes on which the boxes of these views are compared."""

    def __init__(self, views: Sequence[View]) -> None:
        reaches = {(abs(stride), abs(reach)) for view in views for stride, reach in view.reaches}
        # The stride of `values[::2]` is a step along an axis of `values`, and no axis itself.
        strides = {
            stride
            for stride, _ in reaches
            if not any(smaller < stride <= reach for smaller, reach in reaches)
        }
        self._strides = sorted(strides | {1}, reverse=True)
        self._origin = min(view.origin for view in views)

    def bounds(self, view: View, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        """Return the least and the greatest entries of a view's boxes, given those on its axes."""
        first = self._place(view.first - self._origin)
        steps = np.array([np.sign(stride) * self._place(abs(stride)) for stride in view.strides])
        rising, falling = steps.clip(min=0), steps.clip(max=0)
        return first + lows @ rising + highs @ falling, first + highs @ rising + lows @ falling

    def _place(self, nbytes: int) -> Ints:
        """Return the entry along each axis that is so many bytes from the origin."""
        place = []
        for stride in self._strides:
            entry, nbytes = divmod(nbytes, stride)
            place.append(entry)
        return np.array(place)
