"""An opened atomistic file: a column for each of its keys, in the file's own names and types.

A cache entry is opened as this, and so is a file that is read in place. `labels.py` and
`field_columns.py` then turn the keys into fields.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.datasets.host_read import ValueReader, array_column
from framefeed.datasets.texts import TextReader
from framefeed.formats.user_arrays import describe_user_array
from framefeed.plan.column import Column, frame_slices

STRUCTURE = ATOMS.structure
"""The keys that are no labels: `positions`, `atomic_numbers`, `cell` and `pbc`, in that order."""
_VALUES_AT_ONCE = 1 << 20  # Each step waits for a round of requests, if the store is remote.


class FileKey(NamedTuple):
    """One key of numbers in an opened file."""

    key: str
    column: Column
    """Its values. A frame that lacks the key has zeros, or no rows in the layout `other`."""
    layout: str
    """`atom` if it has a row for each atom, `frame` if all values have one shape, or `other`."""
    matches_atom_count: bool
    """Whether every value has a row for each atom. In the layout `frame`, that may be chance."""
    n_present: int
    """The number of frames that have it."""
    mask: Column | None = None
    """Which frames those are. None if all have it."""
    has_nan: bool = False
    """Whether the frames that lack it may hold NaN in place of zeros."""
    is_bare: bool = False
    """Whether it never has a value, but is a word on its own. Its column is then true."""

    def present(self) -> Array:
        """Return for each frame whether it has the key. This reads the mask."""
        if self.mask is None:
            return np.ones(len(self.column), np.bool_)
        reader = ValueReader(self.mask)
        return np.concatenate([reader.read(frames) for frames in frame_slices(len(self.mask))])


@dataclass(frozen=True)
class AtomFile:
    """An opened file, or several DeePMD systems that were opened together."""

    name: str
    """What messages call it."""
    parts: Sequence[tuple[str, int]]
    """The name and the number of frames of the file, or of each system."""
    keys: Sequence[FileKey]
    """Its numbers. A name comes twice if the file has it both for atoms and for frames."""
    texts: Mapping[str, TextReader] = field(default_factory=dict)
    """The function that reads each key of text."""
    units: str | None = None
    """Of length and energy, as in "Å, eV", if they are known. That of forces may follow."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The label that a key stands for in this format."""
    spellings: Mapping[str, TextReader] = field(default_factory=dict)
    """The function that reads how the file spells a key's numbers, where they do not show it."""
    key_units: Mapping[str, str] = field(default_factory=dict)
    """The unit that the file states for a key. It means `data.key`, if there is one."""
    numbered_keys: Sequence[str] = ()
    """The keys of free text whose digits may be a counter; see `counters.py`."""
    warning: str | None = None
    """Why it has fewer frames than were planned, if it has."""

    @property
    def frames(self) -> int:
        """The number of frames in all its parts."""
        return sum(frames for _, frames in self.parts)


def booleans_mean_absent(dtype: str, shape: Sequence[int | None]) -> bool:
    """Return whether a key with such values in some frames is absent where it is a single boolean.

    That is so for floats and arrays, for which a boolean can only be a placeholder.
    """
    return bool(shape) or np.dtype(dtype).kind == "f"


def mask_column(present: Array) -> Column:
    """Return a column of booleans in memory, one for each frame."""
    return array_column(describe_user_array(present, "a label's mask"))


def mask_nan_frames(stored: FileKey) -> FileKey:
    """Return a key in which the frames that hold only NaN are marked as lacking it.

    This is for keys that are read in place, and reads every value of a label of floats. In a cache
    entry, the writer has done it.
    """
    column = stored.column
    if stored.key in STRUCTURE or not column.dtype.startswith("float"):
        return stored
    run_sizes = np.array([math.prod(shape or ()) for shape in column.shapes])[column.runs["shape"]]
    step = max(_VALUES_AT_ONCE // max(run_sizes.max(), 1), 1)
    reader = ValueReader(column)
    present = stored.present()
    for start in range(0, len(column), step):
        frames = np.arange(start, min(start + step, len(column)))
        present[frames] &= ~all_nan(reader.read(frames), run_sizes[column.find_runs(frames)])
    count = int(present.sum())
    if count == stored.n_present:
        return stored
    return stored._replace(n_present=count, mask=mask_column(present), has_nan=True)


def all_nan(values: Array, sizes: Ints) -> Array:
    """Return for each frame whether it has values, and all of them are NaN.

    The frames lie end to end in `values`, and `sizes` gives the number of elements in each.
    """
    nans_so_far = np.searchsorted(np.flatnonzero(np.isnan(values)), np.cumsum(sizes))
    found: Array = (np.diff(nans_so_far, prepend=0) == sizes) & (sizes > 0)
    return found
