"""ASE's trajectories: a JSON text for each frame, which points to the frame's arrays."""

import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.ase_json import PER_ATOM, decode
from framefeed.datasets.atoms.readers.ranges import Ranges
from framefeed.datasets.atoms.readers.record_values import by_key, table_of
from framefeed.datasets.atoms.readers.records import blaming, gathered
from framefeed.datasets.atoms.table import Table

_HEADER = struct.Struct("<8s16sqqq")
_FROM_FIRST_FRAME = ("numbers", "pbc", "masses", "constraints")
# A frame's own moments and charges are what a calculation starts from, and not its results.
_NAMES = {"magmoms": "initial_magmoms", "charges": "initial_charges", "numbers": "atomic_numbers"}
_NAMES |= {key: key for key in ("positions", "cell", "pbc", "masses", "momenta", "tags")}
_NAMES |= {"constraints": "constraints", "info": "info"}


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    with Ranges(path) as file:
        count, index = _header(file, name)

        def frame(number: int) -> dict[str, Any]:
            start = file.integer(index + 8 * number)
            values = decode(file.at(start + 8, file.integer(start)).decode())
            return _with_arrays(file, values, "<" if values.get("_little_endian", True) else ">")

        with blaming(name, "frame 0"):
            first = frame(0) if count else {}
        shared = {key: first[key] for key in _FROM_FIRST_FRAME if key in first}

        def read(number: int) -> tuple[dict[str, Any], int]:
            before, values = file.bytes_read, frame(number)
            return values if "numbers" in values else values | shared, file.bytes_read - before

        yield from gathered(name, "frame", range(count), count, read, _table)


def _header(file: Ranges, name: str) -> tuple[int, int]:
    """The number of frames, and where the list of their positions in the file starts."""
    with blaming(name, "its header"):
        magic, tag, _, count, index = _HEADER.unpack(file.at(0, _HEADER.size))
        known = magic in (b"- of Ulm", b"AFFormat") and tag.rstrip() == b"ASE-Trajectory"
        if known and count < 0:
            raise ValueError(f"it counts {count:,} frames")
    if magic == b"PickleTr":
        raise DataError(
            f"{name} is a trajectory of pickles, which are never loaded. Convert it with the "
            "release of ASE that wrote it."
        )
    if not known:
        raise DataError(f"{name} is no ASE trajectory: it starts with {magic + tag!r}.")
    return count, index


def _with_arrays(file: Ranges, values: dict[str, Any], order: str) -> dict[str, Any]:
    """Read what the keys that end in a full stop point to: an array, or more such keys."""
    whole = {}
    for key, value in values.items():
        if key[-1:] != ".":
            whole[key] = value
        elif "ndarray" in value:
            shape, type_name, start = value["ndarray"]
            dtype, itemsize = _element(type_name, order)
            whole[key[:-1]] = dtype, tuple(shape), file.at(start, math.prod(shape) * itemsize)
        else:
            whole[key[:-1]] = _with_arrays(file, value, order)
    return whole


@lru_cache
def _element(name: str, order: Any) -> tuple[str, int]:
    dtype = np.dtype(name).newbyteorder(order)
    return dtype.str, dtype.itemsize


def _table(frames: list[dict[str, Any]]) -> Table:
    own = by_key(enumerate(frames))
    found = by_key(own.get("calculator", {}).items())
    for key in ("name", "parameters"):
        found.pop(key, None)
    found |= {new: own[key] for key, new in _NAMES.items() if key in own}
    for key in ("cell", "pbc"):
        if len(own[key]) < len(frames):
            raise KeyError(key)
    return table_of(len(frames), found, PER_ATOM)
