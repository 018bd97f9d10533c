"""What the reader of a text or record format gives: tables of neighbouring frames.

A reader is a function `tables(path, name, threads)` that yields them in order, each made from a
bounded piece of the file. `path` is a local path, and `name` is what messages call it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from framefeed.base.dtypes import Array, Ints

TABLE_BYTES, TABLE_FRAMES = 8 << 20, 1024
"""A table is full at about this size, or with this many records or smaller tables in it."""


class Values(NamedTuple):
    """One key's values, for the frames of a table that have it in this form."""

    key: str
    """As the file spells it. A key may come in several forms, such as 6 and 9 stress values."""
    frames: Ints
    """Ascending, and counted from the table's first frame."""
    data: Array
    """A row for each of those frames, or for each of their atoms, of any real type or bool."""
    per_atom: bool
    """Whether the format says so. An array on a frame is False, even if its length is the count."""


class Table(NamedTuple):
    counts: Ints
    """The atoms in each frame."""
    values: list[Values]
    """The structure is under `positions`, `atomic_numbers`, `cell` and `pbc`, in final shapes."""
    texts: Mapping[str, Mapping[int, str]]
    """By key, then by frame."""
    done: float
    """The share of the file that has been read, with this table."""
    warning: str = ""
    """Where values were passed over, and why. The first is given whenever the file is opened."""


Reader: TypeAlias = Callable[[str, str, int], Iterator[Table]]
