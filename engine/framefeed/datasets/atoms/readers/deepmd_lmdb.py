"""DeePMD's LMDB: a folder with data.mdb, which holds one msgpack map for each frame."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.errors import DataError
from framefeed.base.optional import require
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.readers.lmdb_tree import Tree
from framefeed.datasets.atoms.readers.ranges import Ranges
from framefeed.datasets.atoms.readers.record_values import by_key, packed, table_of, unpacked
from framefeed.datasets.atoms.readers.records import blaming, gathered
from framefeed.datasets.atoms.table import Table
from framefeed.read import paths

_USUAL_NAMES = {"coords": "positions", "coord": "positions", "cells": "cell", "box": "cell"}
_USUAL_NAMES |= {"energies": "energy", "force": "forces", "virials": "virial"}
_USUAL_NAMES |= {"atype": "atom_types"}
_BOOKKEEPING = ("atom_numbs", "atom_names", "orig")
_SPINS = ("spin", "force_mag")
_SHAPES = {"energy": (), "cell": (3, 3), "virial": (3, 3), **dict.fromkeys(_SPINS, (-1, 3))}
_PERIODIC = packed([True] * 3)


def recognises(path: str) -> bool:
    if paths.is_folder(path):
        return paths.is_file(f"{path}/data.mdb")
    return os.path.basename(path) == "data.mdb"


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    unpack = require("msgpack").unpackb
    with Ranges(f"{path}/data.mdb" if os.path.isdir(path) else path) as file:
        with blaming(name, "its metadata"):
            tree = Tree(file)
            stored = tree.get(b"__metadata__")
        if stored is None:
            raise DataError(f"{name} is an LMDB, but not DeePMD's: it has no key __metadata__.")
        with blaming(name, "its metadata"):
            metadata = unpack(stored)
            frames, style = range(metadata["nframes"]), metadata.get("frame_idx_fmt", "012d")
            if not re.fullmatch(r"\d{0,3}d?", style):
                raise ValueError(f"frames cannot be numbered as {style!r}")
            names = [str(element) for element in metadata.get("type_map") or ()]
        del metadata, stored  # They may list every frame.
        numbers = _atomic_numbers(names, name)

        def read(frame: int) -> tuple[dict[str, Any], int]:
            stored = tree[format(frame, style).encode()]
            return _record(unpack(stored, object_hook=_restored), numbers), len(stored)

        yield from gathered(name, "frame", frames, len(frames), read, _table)


def _atomic_numbers(names: list[str], name: str) -> Ints:
    """The number of each type, and then 0, for virtual atoms."""
    unknown = [element for element in names if element.capitalize() not in SYMBOLS]
    if unknown or not names:
        found = f"has {', '.join(unknown[:8])} in its type_map" if names else "has no type_map"
        raise DataError(f"{name} {found}, so its atoms have no atomic numbers.")
    return np.array([SYMBOLS.index(element.capitalize()) for element in names] + [0])


def _restored(value: dict[Any, Any]) -> Any:
    if b"data" in value:
        value = {os.fsdecode(key): item for key, item in value.items()}
    if "data" in value and "type" in value:
        return value["type"], tuple(value.get("shape", [-1])), value["data"]
    return value


def _record(frame: dict[str, Any], numbers: Ints) -> dict[str, Any]:
    values = {_USUAL_NAMES.get(k, k): value for k, value in frame.items() if k not in _BOOKKEEPING}
    for flag in [key for key in values if key.startswith("find_")]:
        if not unpacked(values.pop(flag)):  # The label is a filler.
            label = flag.removeprefix("find_")
            values.pop(_USUAL_NAMES.get(label, label), None)
    types = unpacked(values.pop("atom_types")).reshape(-1)
    if types.size and types.max() >= len(numbers) - 1:
        raise ValueError(f"an atom has type {types.max()}, of {len(numbers) - 1} in the type_map")
    values["atomic_numbers"] = packed(numbers[np.maximum(types, -1, dtype=np.int64)])
    for key, shape in _SHAPES.items():
        if (value := values.get(key)) is not None:
            dtype, _, blob = value if type(value) is tuple else packed(value)
            values[key] = dtype, shape, blob
    if values.get("cell") and unpacked(values["cell"]).any():
        values["pbc"] = _PERIODIC
    return values


def _table(records: list[dict[str, Any]]) -> Table:
    return table_of(len(records), by_key(enumerate(records)), _SPINS)
