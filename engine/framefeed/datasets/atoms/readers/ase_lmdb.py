"""ASE's and fairchem's .aselmdb: an LMDB file with one compressed JSON text for each frame."""

import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.datasets.atoms.readers.ase_json import PER_ATOM, decode, decoder, listed_array
from framefeed.datasets.atoms.readers.lmdb_tree import Tree
from framefeed.datasets.atoms.readers.ranges import Ranges
from framefeed.datasets.atoms.readers.record_values import Packed, by_key, table_of
from framefeed.datasets.atoms.readers.records import blaming, gathered
from framefeed.datasets.atoms.table import Table
from framefeed.formats.codecs import Codec, steps_of
from framefeed.jit.json_arrays import inflate_rows, lift_arrays

UNITS: str | None = None  # As in ASE's other databases, the labels may be anyone's.

_BOOKKEEPING = ("unique_id", "ctime", "mtime", "user", "calculator", "calculator_parameters")
_SHARE_ROWS = 128
_USUAL_GROWTH = 8  # Rows inflate to about two and a half times their size.
_PADDING = 32


def recognises(path: str) -> bool:
    return path.lower().endswith(".aselmdb") and not os.path.isdir(path)


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    with Ranges(path) as file, ThreadPoolExecutor(threads, "framefeed") as pool:
        with blaming(name, "its list of rows"):
            tree = Tree(file)
            empty = tree.entries == (tree.get(b"metadata") is not None)
            ids = range(1, 1 if empty else _decoded(tree[b"nextid"]))
            deleted = set(_decoded(stored) if (stored := tree.get(b"deleted_ids")) else ())
            total = len(ids) - len(deleted)

        def read(number: int) -> tuple[bytes, int]:
            return (row := tree[b"%d" % number]), 2 * len(row)

        kept = (number for number in ids if number not in deleted)
        yield from gathered(name, "row", kept, total, read, partial(_table, pool))


def _decoded(stored: bytes) -> Any:
    return decode(zlib.decompress(stored).decode())


def _table(pool: ThreadPoolExecutor, stored: list[bytes]) -> Table:
    shares = [stored[start : start + _SHARE_ROWS] for start in range(0, len(stored), _SHARE_ROWS)]
    rows = [row for share in pool.map(_lifted, shares) for row in _rows(*share)]
    if len(rows) != len(stored):
        raise ValueError("it is not one JSON value")
    found = by_key(enumerate(rows))
    for key in _BOOKKEEPING:
        found.pop(key, None)
    found["atomic_numbers"] = found.pop("numbers")
    return table_of(len(rows), found, PER_ATOM)


def _lifted(stored: list[bytes]) -> tuple[str, list[bytes]]:
    """The rows as a JSON list, and the bytes of the arrays that were taken out of it. Little of
    this needs the GIL."""
    text = _inflated(stored)
    size = len(text) - _PADDING
    numbers, ends = np.empty(size // 2), np.empty(size // 16, np.int64)
    size, arrays = lift_arrays(text, size, numbers, ends)
    bounds = [0, *(ends[:arrays] * 8).tolist()]
    whole = numbers[: bounds[-1] // 8].tobytes()
    return f"[{text[: size - 1].tobytes().decode()}]", [whole[a:b] for a, b in pairwise(bounds)]


def _inflated(stored: list[bytes]) -> Array:
    """The rows' texts with a comma after each, and then the padding."""
    ends = np.cumsum(list(map(len, stored)))
    room = _USUAL_GROWTH * int(ends[-1])
    text, source = np.empty(room + _PADDING, np.uint8), np.frombuffer(b"".join(stored), np.uint8)
    size = inflate_rows(steps_of([Codec("zlib")]), source, ends, text, room)
    if size < 0:  # zlib finds the room itself, or says what is wrong.
        texts = [*map(zlib.decompress, stored), bytes(_PADDING)]
        return np.frombuffer(bytearray(b",").join(texts), np.uint8)
    text[size : size + _PADDING] = 0
    return text[: size + _PADDING]


def _rows(text: str, arrays: list[bytes]) -> list[dict[str, Any]]:
    lifted = iter(arrays)

    def array(shape: list[int], dtype: str, items: Any) -> Packed:
        if items == 0:
            return dtype, tuple(shape), next(lifted, b"")
        return listed_array(shape, dtype, items)

    rows: list[dict[str, Any]] = decoder(array)(text)
    if next(lifted, None) is not None:
        raise ValueError("an array is not closed as ASE closes them")
    return rows
