"""Gathering the records of a database or trajectory, one for each frame, into tables."""

import json
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from framefeed.base.dtypes import Array, Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.table import Table, Values

_Key = TypeVar("_Key")

_TABLE_FRAMES = 1024
_TABLE_BYTES = 16 << 20
_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64, "b": np.bool_}
_PYTHON_KINDS = {float: "f", bool: "b"}
_NO_CELL, _OPEN = np.zeros((3, 3)), np.zeros(3, bool)
# What parsing raises when bytes are missing, or when a value is not of the type that was expected.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
    *(SyntaxError, struct.error, zlib.error),
)


class Record(NamedTuple):
    per_atom: dict[str, Array]
    """A row for each atom. It has `atomic_numbers` and `positions`."""
    cell: Any
    pbc: Any
    """Like `cell`, None if the record has none."""
    groups: Mapping[str, Mapping[str, Any] | None]
    """Other values, by the part of the record that holds them. A key that an earlier part has
    taken becomes `part.key`, and one inside another becomes `outer.inner`."""


@contextmanager
def blaming(name: str, part: str) -> Iterator[None]:
    """Turn a failure to parse into an error that names the file and this part of it."""
    try:
        yield
    except _DAMAGE as error:
        raise _damaged(name, part, error) from error


def _damaged(name: str, part: str, error: Exception) -> DataError:
    cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return DataError(f"{name} is cut short or damaged in {part}: {cause}.")


def gathered(
    name: str, noun: str, keys: Iterable[_Key], total: int, read: Callable[[_Key], Record]
) -> Iterator[Table]:
    """Tables of `read(key)` for about `total` keys. Messages call a record `noun key`."""
    table = _Gatherer()
    for done, key in enumerate(keys, 1):
        try:
            table.add(read(key))
        except _DAMAGE as error:
            raise _damaged(name, f"{noun} {key}", error) from error
        if len(table.counts) == _TABLE_FRAMES or table.nbytes > _TABLE_BYTES:
            yield table.finish(name, done / max(total, done))
            table = _Gatherer()
    if table.counts:
        yield table.finish(name, 1.0)


class _Gatherer:
    """The values of neighbouring records, by key and form, and then by frame."""

    def __init__(self) -> None:
        self.counts: list[int] = []
        self.nbytes = 0
        # A form is a key, whether it is per atom, the shape of a row and the kind of number.
        self._numbers: dict[tuple[str, bool, Shape, str], dict[int, Any]] = defaultdict(dict)
        self._texts: dict[str, dict[int, str]] = defaultdict(dict)

    def add(self, record: Record) -> None:
        frame, count = len(self.counts), _checked_count(record.per_atom)
        for key, rows in record.per_atom.items():
            if len(rows) != count or rows.dtype.kind not in _WIDEST:
                raise ValueError(f"{key} is {rows.dtype} {rows.shape}, for {count} atoms")
            self._numbers[key, True, rows.shape[1:], rows.dtype.kind][frame] = rows
            self.nbytes += rows.nbytes
        cell = _NO_CELL if record.cell is None else np.asarray(record.cell, np.float64)
        pbc = _OPEN if record.pbc is None else np.asarray(record.pbc, bool)
        if cell.shape != (3, 3) or pbc.shape != (3,):
            raise ValueError(f"the cell has the shape {cell.shape}, and pbc {pbc.shape}")
        self._numbers["cell", False, (3, 3), "f"][frame] = cell
        self._numbers["pbc", False, (3,), "b"][frame] = pbc
        taken = {"cell", "pbc", *record.per_atom}
        for part, values in record.groups.items():
            for key, value in values.items() if values else ():
                if value is not None:
                    self._add_value(f"{part}.{key}" if key in taken else key, value, frame)
                    taken.add(key)
        self.counts.append(count)

    def _add_value(self, key: str, value: Any, frame: int) -> None:
        if kind := _PYTHON_KINDS.get(type(value)):
            self._numbers[key, False, (), kind][frame] = value
        elif isinstance(value, dict):
            for inner, item in value.items():
                if item is not None and inner != "__ase_objtype__":
                    self._add_value(f"{key}.{inner}", item, frame)
        elif not isinstance(value, str) and (array := _numeric(value)) is not None:
            self._numbers[key, False, array.shape, array.dtype.kind][frame] = array
            self.nbytes += array.nbytes
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=_plain)
            self._texts[key][frame] = text
            self.nbytes += len(text)

    def finish(self, name: str, done: float) -> Table:
        values = []
        for (key, per_atom, _, kind), found in self._numbers.items():
            rows = list(found.values())
            data = (np.concatenate if per_atom else np.array)(rows, dtype=_WIDEST[kind])
            if key == "atomic_numbers" and np.any(wrong := (data < 0) | (data >= len(SYMBOLS))):
                raise DataError(f"{name} has the atomic number {data[wrong][0]}: no such element.")
            values.append(Values(key, np.fromiter(found, np.int64, len(found)), data, per_atom))
        return Table(np.array(self.counts, np.int64), values, dict(self._texts), done)


def _checked_count(per_atom: Mapping[str, Array]) -> int:
    numbers, positions = per_atom["atomic_numbers"], per_atom["positions"]
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise ValueError(f"the atomic numbers are {numbers.dtype} {numbers.shape}")
    if positions.shape != (len(numbers), 3) or positions.dtype.kind != "f":
        raise ValueError(
            f"the positions are {positions.dtype} {positions.shape}, for {len(numbers)} atoms"
        )
    return len(numbers)


def _numeric(value: Any) -> Array | None:
    """A value as a real array, if it is one. A complex number becomes its two parts."""
    with suppress(ValueError):  # Lists of unequal lengths.
        array = np.asarray(value)
        if array.dtype.kind == "c":
            return np.stack([array.real, array.imag], axis=-1)
        if array.dtype.kind in "fib" or (array.dtype.kind == "u" and np.all(array < 2**63)):
            return array
    return None


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)
