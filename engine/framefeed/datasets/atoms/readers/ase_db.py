"""ASE's SQLite databases: a row of the table `systems` is a frame."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.ase_json import PER_ATOM, decode, decode_binary
from framefeed.datasets.atoms.readers.record_values import ByKey, packed, table_of
from framefeed.datasets.atoms.readers.records import gathered
from framefeed.datasets.atoms.table import Table

_BLOBS = {
    "numbers": ("<i4", (-1,)),
    **dict.fromkeys(["positions", "forces", "momenta", "cell"], ("<f8", (-1, 3))),
    **dict.fromkeys(["stress", "dipole", "masses", "magmoms", "charges"], ("<f8", (-1,))),
    **dict.fromkeys(["initial_magmoms", "initial_charges"], ("<f8", (-1,))),
    "tags": ("<i4", (-1,)),
}
_COLUMNS = (*_BLOBS, "pbc", "energy", "free_energy", "magmom", "constraints", "key_value_pairs")
_COLUMNS += ("data",)
_ROWS = (
    f"SELECT {', '.join(_COLUMNS)}, 20 * length(numbers) + ifnull(length(data), 0), id "
    "FROM systems ORDER BY id"
)
_PBC = [packed([bits & 1, bits & 2, bits & 4], bool) for bits in range(8)]
_EMPTY = ("{}", "null", (8).to_bytes(8, "little") + b"{}")


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    _check_at_rest(path, name)
    row: Any = (0,)

    def ids(database: sqlite3.Connection) -> Iterator[int]:
        nonlocal row
        for row in database.execute(_ROWS):
            yield row[-1]

    def read(_: int) -> tuple[Any, int]:
        return row, row[-2] or 0

    # Only an immutable database is read without locks, and with no file made beside it.
    address = f"{Path(path).absolute().as_uri()}?immutable=1"
    try:
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
            total = _count_rows(database, os.path.getsize(path))
            yield from gathered(name, "row", ids(database), total, read, _table)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        where = f"after row {row[-1]}" if row[-1] else "at its first row"
        raise DataError(
            f"{name} is cut short, damaged or no ASE database. Reading stops {where}: {error}."
        ) from error


def _check_at_rest(path: str, name: str) -> None:
    """An immutable database is read as it lies, so what its writer has left undone would be lost.
    SQLite empties a finished journal, or zeroes its start."""
    for suffix in ("-wal", "-journal"):
        with suppress(FileNotFoundError), open(os.path.realpath(path) + suffix, "rb") as journal:
            if any(journal.read(1)):
                raise DataError(
                    f"{name} has unfinished changes in its {suffix} file. Close the program that "
                    "writes it; if that was killed, open the database once with ASE."
                )


def _count_rows(database: sqlite3.Connection, size: int) -> int:
    # SQLite notices missing pages, but fills the rest of a cut page with zeros.
    if size % database.execute("PRAGMA page_size").fetchone()[0]:
        raise sqlite3.DatabaseError("the file ends inside a page")
    return int(database.execute("SELECT count(*) FROM systems").fetchone()[0])


def _table(rows: list[Any]) -> Table:
    found: ByKey = {}
    for key, values in zip(_COLUMNS, zip(*rows, strict=True), strict=False):
        if key in _BLOBS:
            dtype, shape = _BLOBS[key]
            own = {i: (dtype, shape, blob) for i, blob in enumerate(values) if blob is not None}
        elif key in ("key_value_pairs", "data"):
            own = {i: _decoded(v) for i, v in enumerate(values) if v and v not in _EMPTY}
        else:
            own = {i: value for i, value in enumerate(values) if value is not None}
        if own:
            found[key] = own
    found["atomic_numbers"] = found.pop("numbers")
    found["pbc"] = {i: _PBC[bits] for i, bits in found.get("pbc", {}).items()}
    _restore_shapes(found)
    return table_of(len(rows), found, PER_ATOM)


def _restore_shapes(found: ByKey) -> None:
    """A blob keeps no shape. A stress may be a matrix, and an atom's magnetic moment a vector."""
    for key in found.keys() & {"stress", "magmoms", "initial_magmoms"}:
        for frame, (dtype, _, blob) in found[key].items():
            rows = 3 if key == "stress" else len(found["atomic_numbers"][frame][2]) // 4
            if len(blob) == rows * 3 * 8 > 0:
                found[key][frame] = dtype, (rows, 3), blob


def _decoded(value: str | bytes) -> Any:
    return decode(value) if isinstance(value, str) else decode_binary(value)
