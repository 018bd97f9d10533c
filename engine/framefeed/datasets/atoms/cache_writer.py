"""Writing a reader's tables as an entry of the parse cache, in bounded memory.

`entry.py` describes the result. Each key's numbers go to a `KeyWriter`, and its texts to a
`TextWriter`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.counters import without_surplus
from framefeed.datasets.atoms.entry_files import StartsWriter, TextWriter
from framefeed.datasets.atoms.key_writer import KeyWriter
from framefeed.datasets.atoms.table import MOST_FLAGS, FrameTable, KeyTexts, KeyValues
from framefeed.datasets.atoms.text_values import is_label_name
from framefeed.formats.arrays import MAX_AXES, require_frame

MOST_KEYS = 4096


class EntryWriter:
    """Writes the tables of one file: call `add` with each in order, and then `finish`.

    Args:
        folder: An empty folder, which becomes the entry.
        name: What messages call the file.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._starts = StartsWriter(folder / "starts.npy")
        self._keys: dict[tuple[str, bool], KeyWriter] = {}  # By key and `per_atom`.
        self._texts: dict[str, TextWriter] = {}
        self._spellings: dict[str, TextWriter] = {}
        self._bare_words: set[str] = set()
        self._units: str | None = None
        self._warning: str | None = None
        self._key_units: Mapping[str, str] = {}
        self._numbered_keys: list[str] = []

    def add(self, table: FrameTable) -> None:
        """Append a table's frames."""
        if table.numbered_keys:
            table = self._without_surplus_keys(table)
        for values in table.values:
            self._check_shape(values)
            writer = self._key_writer(values.key, values.per_atom)
            writer.add(self._starts.tables, table.counts, values)
        if len(self._bare_words) <= MOST_FLAGS:
            self._bare_words |= table.bare_words.keys()
            for key, frames in table.bare_words.items():
                values = KeyValues(key, frames, np.ones(len(frames), np.bool_), per_atom=False)
                writer = self._key_writer(key, per_atom=False)
                writer.add(self._starts.tables, table.counts, values, is_bare=True)
        for key, texts in table.texts.items():
            if key not in self._texts:
                self._check_key_count()
            self._add_texts(self._texts, self._starts.frames, KeyTexts.encode(key, texts))
        for spellings in table.spellings:
            self._add_texts(self._spellings, self._starts.frames, spellings)
        self._starts.add(table.counts)
        self._units, self._key_units = table.units, table.key_units
        self._warning = self._warning or table.warning

    def _without_surplus_keys(self, table: FrameTable) -> FrameTable:
        """Note a table's numbered keys, and return it without those of a known counter."""
        self._numbered_keys = without_surplus([*self._numbered_keys, *table.numbered_keys])
        surplus = set(table.numbered_keys).difference(self._numbered_keys)
        return table._replace(
            values=[values for values in table.values if values.key not in surplus],
            texts={key: texts for key, texts in table.texts.items() if key not in surplus},
            spellings=[texts for texts in table.spellings if texts.key not in surplus],
        )

    def _check_shape(self, values: KeyValues) -> None:
        """Refuse a value past the limits now, as the cache's own file would be blamed later."""
        where = f"{values.key!r} in {self._name}"
        if values.data.ndim > MAX_AXES:
            raise DataError(
                f"{where} has {values.data.ndim - 1} axes, and the limit is {MAX_AXES - 1}."
            )
        require_frame(where, values.data.shape[1:])

    def _key_writer(self, key: str, per_atom: bool) -> KeyWriter:
        """Return the writer of a key's numbers, which is made on first use."""
        if (key, per_atom) not in self._keys:
            self._check_key_count()
            self._keys[key, per_atom] = KeyWriter(self._next_stem(), key, per_atom)
        return self._keys[key, per_atom]

    def _add_texts(self, writers: dict[str, TextWriter], first: int, texts: KeyTexts) -> None:
        """Append texts to their key's writer, which is made on first use."""
        if texts.key not in writers:
            writers[texts.key] = TextWriter(self._next_stem())
        writers[texts.key].add(first, texts)

    def _next_stem(self) -> Path:
        """Return how a new writer's files start. They are numbered, as a key may be any text."""
        return self._folder / str(len(self._keys) + len(self._texts) + len(self._spellings))

    def _check_key_count(self) -> None:
        """Refuse the file if it has no room for one more key."""
        if len(self._keys) + len(self._texts) == MOST_KEYS:
            raise DataError(f"{self._name} has more keys than the limit, which is {MOST_KEYS:,}.")

    def finish(self) -> dict[str, Any]:
        """Complete the files, and return what the manifest says of them."""
        starts = self._starts
        for (key, _), writer in self._keys.items():
            if writer.mixes_types() and key not in self._spellings and not is_label_name(key):
                for first, spellings in writer.spell_scalars(starts):
                    self._add_texts(self._spellings, first, spellings)
        are_flags = len(self._bare_words) <= MOST_FLAGS
        lines = [self._keys[key].finish(starts, are_flags) for key in sorted(self._keys)]
        return {
            "frames": starts.frames,
            "keys": [line for line in lines if line],
            "texts": self._finish_texts(self._texts),
            "spellings": self._finish_texts(self._spellings),
            "starts": starts.finish(),
            "units": self._units,
            "warning": self._warning,
            "key_units": dict(self._key_units),
            "numbered_keys": self._numbered_keys,
        }

    def _finish_texts(self, writers: dict[str, TextWriter]) -> dict[str, dict[str, str]]:
        """Complete the files of these writers, and return their names by key."""
        return {key: writers[key].finish(self._starts.frames) for key in sorted(writers)}
