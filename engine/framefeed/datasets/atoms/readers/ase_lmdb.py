"""ASE's and fairchem's .aselmdb: an LMDB file with one compressed JSON text for each frame."""

import os
import zlib
from collections.abc import Iterator
from typing import Any

from framefeed.datasets.atoms.readers.ase_json import decode, split_results
from framefeed.datasets.atoms.readers.lmdb_tree import Tree
from framefeed.datasets.atoms.readers.ranges import Ranges
from framefeed.datasets.atoms.readers.records import Record, blaming, gathered
from framefeed.datasets.atoms.table import Table

UNITS: str | None = None  # As in ASE's other databases, the labels may be anyone's.

_BOOKKEEPING = ("unique_id", "ctime", "mtime", "user", "calculator", "calculator_parameters")


def recognises(path: str) -> bool:
    return path.lower().endswith(".aselmdb") and not os.path.isdir(path)


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    with Ranges(path) as file:
        with blaming(name, "its list of rows"):
            tree = Tree(file)
            empty = tree.entries == (tree.get(b"metadata") is not None)
            ids = range(1, 1 if empty else _decoded(tree[b"nextid"]))
            deleted = set(_decoded(stored) if (stored := tree.get(b"deleted_ids")) else ())
        kept = (number for number in ids if number not in deleted)
        total = len(ids) - len(deleted)
        yield from gathered(name, "row", kept, total, lambda i: _record(_decoded(tree[b"%d" % i])))


def _decoded(stored: bytes) -> Any:
    return decode(zlib.decompress(stored).decode())


def _record(row: dict[str, Any]) -> Record:
    for key in _BOOKKEEPING:
        row.pop(key, None)
    cell, pbc = row.pop("cell", None), row.pop("pbc", None)
    groups = {part: row.pop(part, None) for part in ("key_value_pairs", "data")}
    per_atom, others = split_results(row.pop("numbers"), row)
    return Record(per_atom, cell, pbc, {"row": others, **groups})
