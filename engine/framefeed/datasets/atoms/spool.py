"""From tables to one flat .npy file for each key, in bounded memory.

Values are appended as they come. Most keys have one form in every frame, and are then complete.
The others are written again at the end, in frame order and with zeros where frames lack them.
"""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.growing import Counts, Npy, Text, read_values
from framefeed.datasets.atoms.stored import STRUCTURE, all_nan
from framefeed.datasets.atoms.table import Table, Values
from framefeed.datasets.atoms.words import hides_flags
from framefeed.datasets.windows import counted_from

MOST_KEYS = 4096


def _without_nan_frames(values: Values, counts: Ints) -> Values:
    data = values.data
    if data.dtype.kind != "f" or values.key in STRUCTURE or not np.isnan(data).any():
        return values
    rows = counts[values.frames] if values.per_atom else np.ones(len(values.frames), np.int64)
    kept = ~all_nan(data, rows * math.prod(data.shape[1:]))
    return values._replace(frames=values.frames[kept], data=data[np.repeat(kept, rows)])


class _Form(NamedTuple):
    dtype: str
    row: Shape


_FLAG = _Form("|b1", ())


class _Key:
    """One key's values as they came, and notes on whose they are."""

    def __init__(self, stem: Path, key: str, per_atom: bool) -> None:
        self._stem, self._key, self._per_atom = stem, key, per_atom
        self._values, self._notes = self._file("values"), self._file("notes")
        self._forms: dict[_Form, int] = {}
        self._pieces: Counter[int] = Counter()
        """How many each table gave."""
        self._frames: Counter[_Form] = Counter()
        """How many have each form that counts."""
        self._not_of_atoms: set[_Form] = set()
        """The forms that did not always have a row for each atom. A number is one row."""

    def _file(self, role: str) -> Npy:
        return Npy(self._stem.with_suffix(f".{role}.npy"))

    def add(self, table: int, counts: Ints, values: Values) -> None:
        _, frames, data, _ = _without_nan_frames(values, counts)
        data = np.ascontiguousarray(data, data.dtype.newbyteorder("="))
        row = data.shape[1:]
        form = _Form(data.dtype.str, row)
        number = self._forms.setdefault(form, len(self._forms))
        self._values.append(data)
        self._notes.append(np.concatenate([[number, len(frames)], frames], dtype=np.int64))
        self._pieces[table] += 1
        self._frames[form] += len(frames)
        if not self._per_atom and (counts[values.frames] != (row or (1,))[0]).any():
            self._not_of_atoms.add(form)

    def finish(self, tables: Counts) -> dict[str, Any]:
        """The key's line of the manifest."""
        self._frames = +self._frames or self._frames  # A lone NaN may stand for any shape.
        if not self._per_atom and any(hides_flags(*form) for form in self._frames):
            del self._frames[_FLAG]
        shapes = list(dict.fromkeys(form.row for form in self._frames))
        dtype = np.result_type(*(form.dtype for form in self._frames))
        follows, having = self._not_of_atoms.isdisjoint(self._frames), self._frames.total()
        tails = {shape if self._per_atom else shape[1:] for shape in shapes}
        lengths = {shape[:1] or (1,) for shape in shapes}
        if follows and len(tails) == 1 and (self._per_atom or len(lengths) > 1):
            layout, shape = "atom", (tables.atoms, *tails.pop())
        elif len(shapes) == 1:
            layout, shape = "frame", (tables.frames, *shapes[0])
        else:
            layout, shape = "other", ()
        line = {"key": self._key, "layout": layout, "follows": follows, "having": having}
        in_order = len(self._forms) == 1 and max(self._pieces.values()) == 1
        if in_order and having == tables.frames:
            line["values"] = self._values.finish(dtype, shape)
        else:
            line |= self._rewritten(tables, dtype, layout, shape)
            self._values.path.unlink()
        self._notes.path.unlink()
        return line

    def _rewritten(
        self, tables: Counts, dtype: np.dtype[Any], layout: str, shape: Shape
    ) -> dict[str, Any]:
        values, mask = self._file("filled"), self._file("mask")
        kinds = self._file("kinds") if layout == "other" else None
        shapes: dict[Shape, int] = {}
        total = 0
        for counts, pieces in self._replayed(tables):
            present, kind = np.zeros(len(counts), np.bool_), np.zeros(len(counts), np.int32)
            rows = counts if layout == "atom" else np.full(len(counts), layout == "frame")
            sizes = rows * math.prod(shape[1:])
            for row, frames, _ in pieces:
                present[frames] = True
                if kinds:
                    sizes[frames], kind[frames] = self._kinds(row, counts[frames], shapes)
            flat, starts = np.zeros(sizes.sum(), dtype), np.cumsum(sizes) - sizes
            for _, frames, data in pieces:
                flat[counted_from(starts[frames], sizes[frames])] = data
            values.append(flat)
            mask.append(present)
            if kinds:
                kinds.append(kind)
            total += len(flat)
        line = {"values": values.finish(dtype, shape or (total,))}
        line["mask"] = mask.finish(np.bool_, (tables.frames,))
        if not kinds:
            return line
        return line | {"kinds": kinds.finish(np.int32, (tables.frames,)), "shapes": list(shapes)}

    def _kinds(self, row: Shape, counts: Ints, shapes: dict[Shape, int]) -> tuple[Ints, Ints]:
        """Each value's size, and the number of its shape in `shapes`. They count from 1."""
        distinct, inverse = np.unique(counts, return_inverse=True)
        own = [(count, *row) if self._per_atom else row for count in distinct.tolist()]
        pairs = [(math.prod(shape), shapes.setdefault(shape, len(shapes) + 1)) for shape in own]
        sizes, kinds = np.array(pairs, np.int64).reshape(-1, 2)[inverse].T
        return sizes, kinds

    def _replayed(self, tables: Counts) -> Iterator[tuple[Ints, list[tuple[Shape, Ints, Array]]]]:
        """Each table's counts, and the row shape, frames and flat values of each of its pieces."""
        forms = list(self._forms)
        with self._values.reading() as values, self._notes.reading() as notes:
            for table, counts in enumerate(tables):
                pieces = []
                for _ in range(self._pieces[table]):
                    number, length = read_values(notes, np.int64, 2).tolist()
                    frames, form = read_values(notes, np.int64, length), forms[number]
                    rows = int(counts[frames].sum()) if self._per_atom else length
                    data = read_values(values, form.dtype, rows * math.prod(form.row))
                    if form in self._frames:
                        pieces.append((form.row, frames, data))
                yield counts, pieces


class Spool:
    """Writes the tables of the file `name` into `folder`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._counts = Counts(folder / "starts.npy")
        self._keys: dict[tuple[str, bool], _Key] = {}
        self._texts: dict[str, Text] = {}
        self._warning = ""

    def add(self, table: Table) -> None:
        for values in table.values:
            if (known := (values.key, values.per_atom)) not in self._keys:
                self._keys[known] = _Key(self._stem(), *known)
            self._keys[known].add(len(self._counts.bounds) - 1, table.counts, values)
        for key, texts in table.texts.items():
            if key not in self._texts:
                self._texts[key] = Text(self._stem())
            self._texts[key].add(self._counts.frames, texts)
        self._counts.add(table.counts)
        self._warning = self._warning or table.warning

    def _stem(self) -> Path:
        if (number := len(self._keys) + len(self._texts)) == MOST_KEYS:
            raise DataError(f"{self._name} has more keys than the limit, which is {MOST_KEYS:,}.")
        return self._folder / str(number)

    def finish(self) -> dict[str, Any]:
        """Complete the files, and describe them as JSON."""
        counts = self._counts
        return {
            "frames": counts.frames,
            "warning": self._warning,
            "keys": [self._keys[known].finish(counts) for known in sorted(self._keys)],
            "texts": {key: self._texts[key].finish(counts.frames) for key in sorted(self._texts)},
            "starts": counts.file.finish(np.int64, (counts.frames + 1,)),
        }
