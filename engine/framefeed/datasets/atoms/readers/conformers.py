"""Tables from arrays whose first axis counts the frames of one size."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.labels import KNOWN, label_spelt
from framefeed.datasets.atoms.table import TABLE_BYTES, TABLE_FRAMES, Table, Values
from framefeed.datasets.values import read_rows
from framefeed.formats.arrays import StoredArray

_NUMBERS = {symbol: number for number, symbol in enumerate(SYMBOLS)}
_SHARED_SHAPES = {"cell": ((3, 3), (9,), (1, 3, 3), (1, 9)), "pbc": ((3,), (1, 3))}


class Molecule(NamedTuple):
    """Frames of one size. Arrays are a `StoredArray`, or anything that can be sliced."""

    name: str
    own: dict[str, Any]
    """The arrays with a row for each frame, which have not been read."""
    shared: dict[str, Array]
    """The values that all frames have."""

    def tables(
        self, texts: Mapping[str, str], shares: tuple[float, float] = (0, 1)
    ) -> Iterator[Table]:
        """All frames have the `texts`. `shares` of the file are done before and after them."""
        frames, atoms, _ = self.own["positions"].shape
        nbytes = sum(array.size * array.dtype.itemsize for array in self.own.values())
        step = max(TABLE_BYTES * frames // max(nbytes, 1), 1)
        for start in range(0, frames, step):
            stop = min(start + step, frames)
            numbers, values = np.arange(stop - start), []
            for key, data in self._read(start, stop).items():
                if per_atom := key in ("positions", "atomic_numbers"):
                    data = data.reshape(len(numbers) * atoms, *data.shape[2:])
                values.append(Values(key, numbers, data, per_atom))
            each = {key: dict.fromkeys(numbers.tolist(), text) for key, text in texts.items()}
            done = shares[0] + (shares[1] - shares[0]) * stop / frames
            yield Table(np.full(len(numbers), atoms), values, each, done)

    def _read(self, start: int, stop: int) -> dict[str, Array]:
        data = {key: _rows(array, start, stop) for key, array in self.own.items()}
        if "atomic_numbers" in data:
            data["atomic_numbers"] = _atomic_numbers(data["atomic_numbers"], self.name)
        return data | {
            key: value[None].repeat(stop - start, 0) for key, value in self.shared.items()
        }


def molecule_of(name: str, arrays: Mapping[str, Any], aliases: Collection[str] = ()) -> Molecule:
    """From `positions`, `atomic_numbers` and other arrays.

    Those that are not numbers for each frame are left out, unless they are named like a label.
    """
    positions, species = arrays["positions"].shape, arrays["atomic_numbers"].shape
    if len(positions) != 3 or positions[2] != 3 or species not in (positions[1:2], positions[:2]):
        raise DataError(
            f"{name} has positions of shape {positions} and species of shape {species}, but "
            "(frames, atoms, 3) and (atoms,) or (frames, atoms) were expected."
        )
    own, shared = {}, {}
    for key, array in arrays.items():
        is_numeric = array.dtype.kind in "biuf"
        if key == "atomic_numbers" and len(species) == 1:
            shared[key] = _atomic_numbers(_rows(array, 0, species[0]), name)
        elif is_numeric and array.shape in _SHARED_SHAPES.get(key, ()):
            shared[key] = _rows(array, 0, array.shape[0]).reshape(KNOWN[key].shape)
        elif key == "atomic_numbers" or (is_numeric and array.shape[:1] == positions[:1]):
            own[key] = array
        elif key in KNOWN or key in aliases or label_spelt(key):
            raise misfit(name, key, array, positions[0])
    return Molecule(name, own, shared)


def misfit(name: str, key: str, array: Any, frames: int) -> DataError:
    return DataError(
        f"{name} has {frames:,} frames, but its {key} is {array.dtype} of shape {array.shape}. "
        "Real numbers with a row for each frame were expected."
    )


def _rows(array: Any, start: int, stop: int) -> Array:
    return read_rows(array, start, stop) if isinstance(array, StoredArray) else array[start:stop]


def _atomic_numbers(species: Array, name: str) -> Ints:
    """From numbers or symbols."""
    distinct, inverse = np.unique(species, return_inverse=True)
    numbers = []
    for kind in distinct.tolist():
        kind = kind.decode(errors="replace") if isinstance(kind, bytes) else kind
        if (number := _NUMBERS.get(kind, kind)) not in range(len(SYMBOLS)):
            raise DataError(f"{name} has an atom of kind {kind!r}, which is not an element.")
        numbers.append(number)
    return np.array(numbers, np.int64)[inverse].reshape(species.shape)


def merged(tables: Iterable[Table]) -> Iterator[Table]:
    """Small tables joined, as each costs the cache a write for every key."""
    waiting, nbytes = [], 0
    for table in tables:
        waiting.append(table)
        nbytes += sum(values.data.nbytes for values in table.values)
        if nbytes >= TABLE_BYTES or len(waiting) == TABLE_FRAMES:
            yield _joined(waiting)
            waiting, nbytes = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(tables: list[Table]) -> Table:
    forms, texts, first = defaultdict(list), defaultdict[str, dict[int, str]](dict), 0
    for table in tables:
        for key, frames, data, per_atom in table.values:
            forms[key, per_atom, data.dtype, data.shape[1:]].append((first + frames, data))
        for key, own in table.texts.items():
            texts[key] |= {first + frame: text for frame, text in own.items()}
        first += len(table.counts)
    values = []
    for (key, per_atom, *_), pieces in forms.items():
        frames, data = map(np.concatenate, zip(*pieces, strict=True))
        values.append(Values(key, frames, data, per_atom))
    return Table(np.concatenate([t.counts for t in tables]), values, texts, tables[-1].done)
