"""Text values of frames, such as `config_type`: ragged columns of UTF-8 bytes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints
from framefeed.datasets.runs import conversion, empty_run
from framefeed.datasets.values import ValueReader
from framefeed.plan.column import Column, column_of, join, pieces
from framefeed.plan.selection import select


@dataclass(frozen=True)
class Texts(Mapping[str, Column]):
    """Columns that picklable functions make when they are asked for. Until then they cost no
    memory, however many keys there are."""

    _makers: Mapping[str, Callable[[], Column]]

    def __getitem__(self, key: str) -> Column:
        return self._makers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def select_texts(texts: Mapping[str, Column], frames: range | Ints) -> Texts:
    return Texts({key: partial(_selected, texts, key, frames) for key in texts})


def _selected(texts: Mapping[str, Column], key: str, frames: range | Ints) -> Column:
    return select({key: texts[key]}, frames)[key]


def join_texts(members: Sequence[tuple[Mapping[str, Column], int]]) -> Texts:
    """Each member comes with its number of frames, which are empty under the keys that it lacks."""
    keys = dict.fromkeys(key for texts, _ in members for key in texts)
    return Texts({key: partial(_joined, members, key) for key in keys})


def _joined(members: Sequence[tuple[Mapping[str, Column], int]], key: str) -> Column:
    recipe = conversion(Element("uint8"), "uint8")
    return join(
        [
            texts[key] if key in texts else column_of([empty_run(frames, (0,), recipe)])
            for texts, frames in members
        ]
    )


def strings_of(column: Column) -> Array:
    """Each frame's text. As objects, equal texts are shared and a long one widens no other."""
    strings, reader = np.full(len(column), "", object), ValueReader(column)
    for frames in pieces(len(column)):
        lengths, content = column.rows(frames), reader.read(frames)
        firsts = np.cumsum(lengths) - lengths
        for length in np.unique(lengths[lengths > 0]).tolist():
            alike = np.flatnonzero(lengths == length)
            rows = np.lib.stride_tricks.sliding_window_view(content, length)[firsts[alike]]
            distinct, which = np.unique(rows.view(f"S{length}")[:, 0], return_inverse=True)
            decoded = [text.decode(errors="replace") for text in distinct.tolist()]
            strings[frames[alike]] = np.array(decoded, object)[which]
    return strings
