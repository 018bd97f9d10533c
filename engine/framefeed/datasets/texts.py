"""Text values of frames, such as `config_type`. They cost no memory until they are asked for."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Ints

TextReader: TypeAlias = Callable[[Ints], Array]
"""A picklable function that gives a str object for each of some frames, which is empty if the
frame has none."""


class Text(NamedTuple):
    """One key's texts in one file."""

    key: str
    first: int
    """The number that the file's first frame has before any subset."""
    frames: int
    read: TextReader


def strings_at(texts: Iterable[Text], numbers: Ints) -> Array:
    """The text of the frames that had these numbers before any subset."""
    strings, order = np.full(len(numbers), "", object), np.argsort(numbers, kind="stable")
    numbers = numbers[order]
    for text in texts:
        start, stop = np.searchsorted(numbers, [text.first, text.first + text.frames])
        if start < stop:
            strings[order[start:stop]] = text.read(numbers[start:stop] - text.first)
    return strings
