"""Keys that hold numbers in some frames, and text or a bare word in others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.datasets.atoms.labels import KNOWN, label_spelt
from framefeed.datasets.atoms.stored import Opened, Stored
from framefeed.datasets.texts import Text, TextReader
from framefeed.datasets.values import ValueReader


def hides_flags(dtype: str, shape: Sequence[int | None]) -> bool:
    """Whether, beside such values, a key's single booleans mean that frames lack it.

    ASE writes None as a bare key, which reads as true and would pass for the number 1.
    """
    return bool(shape) or np.dtype(dtype).kind == "f"


def without_hidden_flags(files: Sequence[Opened], rename: Mapping[str, str]) -> list[Opened]:
    """For keys that are bare throughout a file. The cache has seen to the others."""
    hiding = [
        {s.key for s in opened.keys if s.having and hides_flags(s.column.dtype, s.column.shape)}
        for opened in files
    ]
    labels = {key for key, name in rename.items() if name in KNOWN and name != "pbc"}.union(*hiding)
    kept = []
    for opened, own in zip(files, hiding, strict=True):
        # A file that has both under one key has a column of atoms, and a flag of frames.
        keys = [s for s in opened.keys if s.key in own or s.key not in labels or not _is_flag(s)]
        kept.append(replace(opened, keys=keys))
    return kept


def _is_flag(stored: Stored) -> bool:
    return stored.column.dtype == "bool" and not stored.column.shape


def require_numbers(
    opened: Opened, supplied: Mapping[str, Sequence[Stored]], rename: Mapping[str, str]
) -> None:
    """A damaged label would otherwise pass as text, and its frame as one that lacks it."""
    labels = {stored.key: field for field, keys in supplied.items() for stored in keys}
    for key, read in opened.texts.items():
        label = rename.get(key, labels.get(key))
        spelt = None if label else label_spelt(key)
        if label not in KNOWN and (spelt is None or spelt in supplied):
            continue
        words = read(np.arange(opened.frames))
        for frame in np.flatnonzero((words != "") & (words != "None"))[:1]:
            found = f"in frame {frame:,} of {opened.name} it is the text {words[frame]!r:.80}"
            if label in KNOWN:
                raise DataError(
                    f"{key!r} supplies {label}, but {found}. Correct it, or write nan to mark it "
                    "as absent."
                )
            warn(f"{key!r} does not supply {spelt}, because {found}.")


def texts_of(files: Sequence[Opened]) -> tuple[Text, ...]:
    """Where a key is text in some frames, its single numbers count as text too."""
    keys = {key for opened in files for key in opened.texts}
    texts, first = [], 0
    for opened in files:
        readers = dict(opened.texts)
        for stored in opened.keys:
            if stored.key in keys and stored.column.shape == ():
                readers[stored.key] = partial(_with_numbers, opened.texts.get(stored.key), stored)
        texts += [Text(key, first, opened.frames, read) for key, read in readers.items()]
        first += opened.frames
    return tuple(texts)


def _with_numbers(read: TextReader | None, stored: Stored, frames: Ints) -> Array:
    words = read(frames) if read else np.full(len(frames), "", object)
    present = stored.present()[frames]
    numbers = ValueReader(stored.column).read(frames)[present]
    words[present] = [str(number).removesuffix(".0") for number in numbers.tolist()]
    return words
