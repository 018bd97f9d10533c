"""Tables: what the reader of an atomistic format gives to the parse cache.

A reader is a generator function, `tables(path, name, threads)`:

- `path` is always local, since a remote file or folder is fetched first.
- `name` is what the user called it. Use this one in messages.
- `threads` is how many threads it may use. Most readers ignore it.

It yields a `FrameTable` for each stretch of neighbouring frames, in the file's order. Each is
written to disk before the next is asked for, so a file of any size is parsed in bounded memory.
Keep a table to about `TABLE_BYTES`. If yours are tiny, pass them through `merge_small_tables`.

This table has a water molecule with an energy, and then a hydrogen atom with a note:

    both = np.array([0, 1])
    FrameTable(
        counts=np.array([3, 1]),
        values=[
            KeyValues("atomic_numbers", both, np.array([8, 1, 1, 1]), per_atom=True),
            KeyValues("positions", both, np.zeros((4, 3)), per_atom=True),
            KeyValues("energy", np.array([0]), np.array([-14.2]), per_atom=False),
        ],
        texts={"note": {1: "isolated"}},
        progress=1.0,
    )

A reader only reports what the file holds, in the file's own keys, types and units. It is told
nothing of `fields`, `rename` or `dtype`. Later steps choose the key for each label, convert types
and shapes, fill in the frames that lack a key, and treat a value that is all NaN as absent.

What is asked of a reader, and is not checked for it:

- Every frame has `positions` and `atomic_numbers`, and the latter are from 0 to 118.
- What cannot be read is refused. A reader skips no frame, and warns only through a table.
- `data` has exactly the rows that `frames` and `counts` imply.
- A damaged file raises a `DataError` with `name` and the place of the damage. `parse_errors` in
  `readers/records.py` makes one. So does `decode_text`, for a key that is not UTF-8.
- A text value is decoded with `errors="surrogateescape"`, so that only `metadata` refuses it.
- It writes nothing beside the file, and loads no pickle.

`registry.py` says how to make a reader known, and `readers/__init__.py` lists the shared parts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError

TABLE_BYTES = 8 << 20
"""A table is full at about this size."""
TABLE_FRAMES = 1024
"""It is also full when it was made from this many records, or this many smaller tables."""
MOST_FLAGS = 16
"""Where there are more distinct bare words than this, they are free text, and none is a key."""


class KeyValues(NamedTuple):
    """One key's numbers, for those frames of a table where they have the same type and shape.

    A key may have several of these in a table, such as one with 6 stress values and one with 9.
    No frame may be in two of them, unless one is `per_atom` and the other is not.
    """

    key: str
    """As the file spells it, except for the four keys of the structure."""
    frames: Ints
    """The frames that have a value: ascending, and counted from the table's first."""
    data: Array
    """A row for each of those frames, or for each of their atoms. Any real type, or bool."""
    per_atom: bool
    """Whether `data` has a row for each atom, with the frames end to end.

    Set it only if the format says so. For an array that is stored with a frame, leave it False even
    if its length is the number of atoms: that is judged later, from all the frames.
    """


class KeyTexts(NamedTuple):
    """One key's texts in some frames of a table, as bytes."""

    key: str
    frames: Ints
    """Ascending, and counted from the table's first."""
    lengths: Ints
    """The number of bytes for each of those frames."""
    data: Array
    """Their UTF-8, end to end."""

    @classmethod
    def encode(cls, key: str, texts: Mapping[int, str]) -> "KeyTexts":
        """Return the bytes of strings that are given by frame."""
        frames = sorted(texts)
        strings = list(map(texts.__getitem__, frames))
        # What was not UTF-8 in the file stays so, and is refused only if someone asks for it.
        encode = methodcaller("encode", errors="surrogatepass")
        data = encode("".join(strings))
        # In ASCII a letter is a byte, so the texts need not be encoded one by one.
        lengths = map(len, strings if data.isascii() else map(encode, strings))
        return cls(
            key,
            np.array(frames, np.int64),
            np.fromiter(lengths, np.int64, len(frames)),
            np.frombuffer(data, np.uint8),
        )


class FrameTable(NamedTuple):
    """All that a file holds for some neighbouring frames."""

    counts: Ints
    """The number of atoms in each frame."""
    values: list[KeyValues]
    """The numbers. Four keys are the structure, and must have these names and rows:

    - `positions`, `(3,)` for each atom, and `atomic_numbers`, an integer for each atom.
    - `cell`, `(3, 3)` with the vectors as rows, and `pbc`, three booleans. These two may be left
      out. A frame with a `cell` and no `pbc` is periodic along each vector that is not zero.
    """
    texts: Mapping[str, Mapping[int, str]]
    """The strings, by key and then by frame, for `Dataset.metadata`. Frames may lack any."""
    progress: float
    """The fraction of the file that has been read with this table, for the progress bar."""
    spellings: Sequence[KeyTexts] = ()
    """How a text format spells the values that it gives as numbers, since 007 may be a name.

    A key has at most one.
    """
    bare_words: Mapping[str, Ints] = {}
    """The frames in which each key stands with no value. That means true, or absent among numbers.

    There is no need to list more keys than one over `MOST_FLAGS`.
    """
    units: str | None = None
    """As in an `AtomFile`, if the file states them. All its tables must have the same."""
    key_units: Mapping[str, str] = {}
    """Likewise, for a file that states them key by key."""
    numbered_keys: Sequence[str] = ()
    """The keys of free text whose digits may be a counter; see `counters.py`."""
    warning: str | None = None
    """Why the file gives fewer frames than were planned, which each opening of it then says."""


TableReader: TypeAlias = Callable[[str, str, int], Iterator[FrameTable]]
"""A reader, `tables(path, name, threads)`. It is closed early if parsing fails."""


def decode_text(data: bytes, where: str) -> str:
    """Return bytes of a file as text, or raise a DataError that names `where` they are from."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise DataError(f"{where} has text that is not UTF-8. Save it as UTF-8.") from None


def merge_small_tables(tables: Iterable[FrameTable]) -> Iterator[FrameTable]:
    """Join neighbouring tables until they are full, as each costs the cache a write for every key.

    They must have no `spellings` or `bare_words`: only text has those, and it comes in full tables.
    Of the other optional members, only `units` is kept.
    """
    waiting: list[FrameTable] = []
    nbytes = 0
    for table in tables:
        waiting.append(table)
        nbytes += sum(values.data.nbytes for values in table.values)
        if nbytes >= TABLE_BYTES or len(waiting) == TABLE_FRAMES:
            yield _join_tables(waiting)
            waiting, nbytes = [], 0
    if waiting:
        yield _join_tables(waiting)


def _join_tables(tables: list[FrameTable]) -> FrameTable:
    """Return one table with the frames of all, in order."""
    alike = defaultdict(list)
    texts: dict[str, dict[int, str]] = defaultdict(dict)
    first = 0
    for table in tables:
        assert not table.spellings and not table.bare_words
        for key, frames, data, per_atom in table.values:
            alike[key, per_atom, data.dtype, data.shape[1:]].append((first + frames, data))
        for key, by_frame in table.texts.items():
            texts[key] |= {first + frame: text for frame, text in by_frame.items()}
        first += len(table.counts)
    values = []
    for (key, per_atom, _, _), members in alike.items():
        frames = np.concatenate([frames for frames, _ in members])
        data = np.concatenate([data for _, data in members])
        values.append(KeyValues(key, frames, data, per_atom))
    counts = np.concatenate([table.counts for table in tables])
    return FrameTable(counts, values, texts, tables[-1].progress, units=tables[0].units)
