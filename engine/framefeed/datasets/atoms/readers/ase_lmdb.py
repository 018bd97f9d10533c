"""ASE's and fairchem's .aselmdb: an LMDB file with one compressed JSON text for each frame."""

import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.ase_json import PER_ATOM, decode, decoder, listed_array
from framefeed.datasets.atoms.readers.lmdb_tree import Tree
from framefeed.datasets.atoms.readers.ranges import Ranges
from framefeed.datasets.atoms.readers.record_values import Packed, by_key, table_of
from framefeed.datasets.atoms.readers.records import blaming, gathered
from framefeed.datasets.atoms.table import Table
from framefeed.formats.codecs import Codec, steps_of
from framefeed.jit.json_arrays import inflate_rows, lift_arrays

_BOOKKEEPING = ("unique_id", "ctime", "mtime", "user", "calculator", "calculator_parameters")
_SHARE_ROWS = 256
_USUAL_GROWTH = 8  # Rows inflate to about two and a half times their size.
_PADDING = 32
_PICKLE = b"\x80"


class _Share(NamedTuple):
    rows: int
    text: str
    """A JSON list of them."""
    arrays: list[Packed]
    """Those that were taken out of it."""


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    with Ranges(path) as file, ThreadPoolExecutor(threads, "framefeed") as pool:
        with blaming(name, "its list of rows"):
            tree = Tree(file)
            first = tree.get(b"0")
        if first and first.startswith(_PICKLE):
            raise DataError(
                f"{name} is an LMDB of pickles, as OC20's are, and those are never loaded. Use the "
                "data set's extended XYZ or aselmdb files, or convert it with fairchem."
            )
        with blaming(name, "its list of rows"):
            empty = tree.entries == (tree.get(b"metadata") is not None)
            ids = range(1, 1 if empty else _decoded(tree[b"nextid"]))
            deleted = set(_decoded(stored) if (stored := tree.get(b"deleted_ids")) else ())
            total = len(ids) - len(deleted)

        def read(number: int) -> tuple[bytes, int]:
            return (row := tree[b"%d" % number]), 2 * len(row)

        kept = (number for number in ids if number not in deleted)
        yield from gathered(name, "row", kept, total, read, _table, partial(_start, pool))


def _decoded(stored: bytes) -> Any:
    return decode(zlib.decompress(stored).decode())


def _start(pool: ThreadPoolExecutor, stored: list[bytes]) -> Iterator[_Share]:
    starts = range(0, len(stored), _SHARE_ROWS)
    return pool.map(_lifted, (stored[start : start + _SHARE_ROWS] for start in starts))


def _table(shares: Iterator[_Share]) -> Table:
    rows = [row for share in shares for row in _rows(share)]
    found = by_key(enumerate(rows))
    for key in _BOOKKEEPING:
        found.pop(key, None)
    found["atomic_numbers"] = found.pop("numbers")
    return table_of(len(rows), found, PER_ATOM)


def _lifted(stored: list[bytes]) -> _Share:
    """Little of this needs the GIL."""
    text = _inflated(stored)
    size = len(text) - _PADDING
    heads, numbers = np.empty(size, np.uint8), np.empty(size // 2)
    ends = np.zeros(size // 16 + 1, np.int64)
    size, noted, arrays = lift_arrays(text, size, heads, numbers, ends[1:])
    forms = map(_form, heads[:noted].tobytes().split(b"\0")[:-1])
    whole, bounds = numbers[: ends[arrays]].tobytes(), pairwise((8 * ends[: arrays + 1]).tolist())
    return _Share(
        len(stored),
        f"[{text[: size - 1].tobytes().decode()}]",
        [(*form, whole[start:stop]) for form, (start, stop) in zip(forms, bounds, strict=True)],
    )


@lru_cache(4096)
def _form(head: bytes) -> tuple[str, Shape]:
    shape, dtype, _ = json.loads(head + b"0]")
    return dtype, tuple(shape)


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


def _rows(share: _Share) -> list[dict[str, Any]]:
    lifted = iter(share.arrays)
    rows: list[dict[str, Any]] = decoder(listed_array, lifted)(share.text)
    if len(rows) != share.rows or next(lifted, None):
        raise ValueError("it is not one JSON object, as ASE writes them")
    return rows
