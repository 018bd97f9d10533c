"""ASE's SQLite databases: a row of the table `systems` is a frame."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.ase_json import decode, decode_binary, split_results
from framefeed.datasets.atoms.readers.records import Record, gathered
from framefeed.datasets.atoms.table import Table

UNITS: str | None = None  # ASE computes in eV, but SchNetPack stores any unit in these files.

_BLOBS = dict.fromkeys(["positions", "forces", "stress", "dipole", "magmoms", "charges"], "<f8")
_BLOBS |= dict.fromkeys(["masses", "momenta", "initial_magmoms", "initial_charges"], "<f8")
_BLOBS["tags"] = "<i4"
_RESULTS = (*_BLOBS, "energy", "free_energy", "magmom", "constraints")
_ROWS = (
    f"SELECT id, numbers, cell, pbc, key_value_pairs, data, {', '.join(_RESULTS)} "
    "FROM systems ORDER BY id"
)
_PBC = [np.array([bits & 1, bits & 2, bits & 4], bool) for bits in range(8)]


def recognises(path: str) -> bool:
    return path.lower().endswith(".db") and not os.path.isdir(path)


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    _check_at_rest(path, name)
    row: Any = (0,)

    def ids(database: sqlite3.Connection) -> Iterator[int]:
        nonlocal row
        for row in database.execute(_ROWS):
            yield row[0]

    # Only an immutable database is read without locks, and with no file made beside it.
    address = f"{Path(path).absolute().as_uri()}?immutable=1"
    try:
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
            total = _count_rows(database, os.path.getsize(path))
            yield from gathered(name, "row", ids(database), total, lambda _: _record(*row[1:]))
    except (sqlite3.Error, UnicodeDecodeError) as error:
        where = f"after row {row[0]}" if row[0] else "at its first row"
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


def _record(
    numbers: bytes, cell: bytes | None, pbc: int | None, pairs: str, data: Any, *results: Any
) -> Record:
    values = {
        key: np.frombuffer(value, _BLOBS[key]) if key in _BLOBS else value
        for key, value in zip(_RESULTS, results, strict=True)
        if value is not None
    }
    if len(values.get("stress", ())) == 9:
        values["stress"] = values["stress"].reshape(3, 3)
    per_atom, others = split_results(np.frombuffer(numbers, "<i4"), values)
    return Record(
        per_atom,
        None if cell is None else np.frombuffer(cell, "<f8").reshape(3, 3),
        _PBC[pbc or 0],
        {"row": others, "key_value_pairs": _decoded(pairs), "data": _decoded(data)},
    )


def _decoded(value: str | bytes | None) -> Any:
    if value is None or value == "{}":
        return None
    return decode(value) if isinstance(value, str) else decode_binary(value)
