"""Keys that hold words in some frames and numbers in others."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.labels import KNOWN
from framefeed.datasets.atoms.stored import Opened, Stored
from framefeed.datasets.ragged import flat_columns
from framefeed.datasets.texts import Texts, join_texts, strings_of
from framefeed.datasets.values import ValueReader
from framefeed.formats.memory import in_memory
from framefeed.plan.column import Column


def require_numbers(
    opened: Opened, supplied: Mapping[str, Sequence[Stored]], rename: Mapping[str, str]
) -> None:
    """A damaged label would otherwise pass as text, and its frame as one that lacks it."""
    labels = {stored.key: field for field, keys in supplied.items() for stored in keys}
    for key, label in (labels | dict(rename)).items():
        if label in KNOWN and key in opened.texts:
            words = strings_of(opened.texts[key])
            for frame in np.flatnonzero((words != "") & (words != "None"))[:1]:
                raise DataError(
                    f"{key!r} supplies {label}, but in frame {frame:,} of {opened.name} it is the "
                    f"text {words[frame]!r:.80}. Correct it, or write nan to mark it as absent."
                )


def texts_of(files: Sequence[Opened]) -> Texts:
    """Where a key is text in some frames, its single numbers count as text too."""
    keys = {key for opened in files for key in opened.texts}
    members = []
    for opened in files:
        makers = {key: partial(opened.texts.__getitem__, key) for key in opened.texts}
        for stored in opened.keys:
            if stored.key in keys and stored.column.shape == ():
                makers[stored.key] = partial(_with_numbers, opened.texts, stored)
        members.append((Texts(makers), opened.frames))
    return join_texts(members)


def _with_numbers(texts: Mapping[str, Column], stored: Stored) -> Column:
    key, present = stored.key, stored.present()
    words = strings_of(texts[key]) if key in texts else np.full(len(present), "", object)
    numbers = ValueReader(stored.column).read(np.arange(len(present)))[present]
    words[present] = [str(number).removesuffix(".0") for number in numbers.tolist()]
    encoded = [word.encode() for word in words]
    values = in_memory(np.frombuffer(b"".join(encoded), np.uint8), f"the text {key}")
    return flat_columns({key: values}, np.cumsum([0, *map(len, encoded)]))[key]
