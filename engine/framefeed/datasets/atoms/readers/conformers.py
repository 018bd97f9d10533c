"""Tables from arrays whose first axis counts the frames of one size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.table import Table, Values

TABLE_BYTES = 8 << 20
_MOST_MERGED = 1024
_NUMBERS = {symbol: number for number, symbol in enumerate(SYMBOLS)}


def atomic_numbers(species: Array, name: str) -> Ints:
    """From numbers or symbols."""
    distinct, inverse = np.unique(species, return_inverse=True)
    numbers = []
    for kind in distinct.tolist():
        kind = kind.decode(errors="replace") if isinstance(kind, bytes) else kind
        if (number := _NUMBERS.get(kind, kind)) not in range(len(SYMBOLS)):
            raise DataError(f"{name} has an atom of kind {kind!r}, which is not an element.")
        numbers.append(number)
    return np.array(numbers, np.int64)[inverse].reshape(species.shape)


def require_structure(name: str, positions: Shape, species: Shape) -> None:
    if len(positions) != 3 or positions[2] != 3 or species not in (positions[1:2], positions[:2]):
        raise DataError(
            f"{name} has positions of shape {positions} and species of shape {species}, but "
            "(frames, atoms, 3) and (atoms,) or (frames, atoms) were expected."
        )


def frames_of(
    name: str,
    arrays: Mapping[str, Any],
    read: Callable[[Any, int, int], Array],
    texts: Mapping[str, str],
    shares: tuple[float, float] = (0, 1),
) -> Iterator[Table]:
    """`arrays` have a row for each frame, which `read` fetches, and hold the structure.

    All frames have the `texts`. `shares` of the file are done before and after them.
    """
    frames, atoms, _ = arrays["positions"].shape
    nbytes = sum(array.size * array.dtype.itemsize for array in arrays.values())
    step = max(TABLE_BYTES * frames // max(nbytes, 1), 1)
    for start in range(0, frames, step):
        stop = min(start + step, frames)
        own, values = np.arange(stop - start), []
        for key, array in arrays.items():
            data = read(array, start, stop)
            if key == "atomic_numbers":
                data = atomic_numbers(data, name)
            if per_atom := key in ("positions", "atomic_numbers"):
                data = data.reshape(len(own) * atoms, *data.shape[2:])
            values.append(Values(key, own, data, per_atom))
        each = {key: dict.fromkeys(own.tolist(), text) for key, text in texts.items()}
        done = shares[0] + (shares[1] - shares[0]) * stop / frames
        yield Table(np.full(len(own), atoms), values, each, done)


def merged(tables: Iterable[Table]) -> Iterator[Table]:
    """Small tables joined, as each costs the cache a write for every key."""
    waiting, nbytes = [], 0
    for table in tables:
        waiting.append(table)
        nbytes += sum(values.data.nbytes for values in table.values)
        if nbytes >= TABLE_BYTES or len(waiting) == _MOST_MERGED:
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
