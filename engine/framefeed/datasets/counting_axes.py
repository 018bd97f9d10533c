"""Whether two sets of arrays count their frames along the same axes.

Frames are paired by their numbers in C order. So labels of shape `(x, y)` would go with a scan of
`(y, x)` as far as their number tells, and nearly every frame would get another's label.
"""

import math
from collections.abc import Iterable
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError


class CountingAxes(NamedTuple):
    """The axes that count a dataset's frames."""

    shapes: tuple[Shape, ...] = ()
    """Those of each array, end to end. Empty if none has two axes, or they are not known."""

    @classmethod
    def of(cls, shapes: Iterable[Shape]) -> "CountingAxes":
        """Return the axes of arrays that are joined end to end, given the counting axes of each."""
        filled = tuple(shape for shape in shapes if 0 not in shape)
        return cls(filled if any(len(_without_ones(shape)) > 1 for shape in filled) else ())

    @classmethod
    def end_to_end(cls, members: Iterable[tuple["CountingAxes", int]]) -> "CountingAxes":
        """Return the axes of datasets that are joined, given the axes and the length of each."""
        return cls.of(shape for axes, frames in members for shape in axes.shapes or [(frames,)])

    def conflict(self, other: "CountingAxes") -> tuple[Shape, Shape] | None:
        """Return axes of this and of `other` that disagree, if any do.

        Both count the same number of frames. Axes agree if those of one side only merge neighbours
        of the other, as `(24,)` and `(4, 6)` do for `(2, 2, 6)`.
        """
        if not self.shapes or not other.shapes:
            return None
        if list(map(math.prod, self.shapes)) == list(map(math.prod, other.shapes)):
            pairs = list(dict.fromkeys(zip(self.shapes, other.shapes, strict=True)))
        else:
            pairs = [(self._as_one_array(), other._as_one_array())]
        for own, others in pairs:
            first, second = (set(accumulate(shape, mul, initial=1)) for shape in (own, others))
            if not (first <= second or second <= first):
                return own, others
        return None

    def require_same(self, name: str, shape: Shape, owner: str) -> None:
        """Refuse an array with an entry for each frame of `owner`, unless its axes agree."""
        conflict = CountingAxes.of([shape]).conflict(self)
        if conflict is not None:
            raise DataError(
                f"{name} has the axes {conflict[0]}, but {owner} counts its frames along "
                f"{conflict[1]}. {reordering_advice(*conflict)}"
            )

    def _as_one_array(self) -> Shape:
        """Return the axes that the arrays would have if they were stacked, or else joined."""
        shapes = [_without_ones(shape) for shape in self.shapes]
        if len(set(shapes)) == 1:
            return _without_ones((len(shapes), *shapes[0]))
        frames = sum(map(math.prod, shapes))
        tail, *others = {shape[1:] for shape in self.shapes}
        return (frames,) if others else (frames // math.prod(tail), *tail)


def _without_ones(shape: Shape) -> Shape:
    """Return a shape without its axes of length 1, which make no difference to the order."""
    return tuple(side for side in shape if side != 1)


def reordering_advice(found: Shape, expected: Shape) -> str:
    """Return how to bring an array whose frames lie along `found` to the axes `expected`."""
    if sorted(_without_ones(found)) == sorted(_without_ones(expected)):
        return (
            f"Transpose those axes to {expected}, or reshape them if the order is right as it is."
        )
    return f"If the order is right as it is, reshape those axes to {expected}."
