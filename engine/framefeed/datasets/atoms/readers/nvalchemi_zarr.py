"""nvalchemi's Zarr stores: arrays of all frames end to end, and pointers to each frame's rows."""

import json
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.table import TABLE_BYTES, Table, Values
from framefeed.datasets.values import read_rows, read_whole
from framefeed.formats import zarr
from framefeed.formats.arrays import StoredArray
from framefeed.read import paths
from framefeed.read.stores import File

_POINTERS = {"atom": "atoms_ptr", "atoms": "atoms_ptr", "edge": "edges_ptr", "edges": "edges_ptr"}
_ROW_BYTES = 128  # What it takes to plan the reading of one row.


def recognises(path: str) -> bool:
    return paths.is_folder(path) and paths.is_file(f"{path}/meta/atoms_ptr/zarr.json")


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    arrays = {key: zarr.arrays(path, key)[0] for key in zarr.members(path)}
    meta = {k[5:]: array for k, array in arrays.items() if k.startswith("meta/")}
    if "samples_mask" not in meta:
        raise DataError(f"{name} has no meta/samples_mask, which nvalchemi's stores have.")
    kept = read_whole(meta["samples_mask"]).astype(np.bool_)
    levels = _levels(path, name, [key for key in arrays if not key.startswith("meta/")])
    wanted = {key: _POINTERS.get(level, f"level_ptrs/{level}") for key, level in levels.items()}
    stored = {"atoms_ptr", *wanted.values()} & meta.keys()
    pointers = {key: read_whole(meta[key]) for key in stored}
    frames, atoms = np.arange(len(kept) + 1), pointers["atoms_ptr"]
    rows = {key: pointers.get(pointer, frames) for key, pointer in wanted.items()}
    for key, starts in rows.items():
        _require_pointers(f"{name}#{key}", arrays[key], starts, len(kept))
    cost = sum((starts for starts in rows.values()), frames) * _ROW_BYTES // (4 * TABLE_BYTES)
    for start, stop in pairwise([*np.flatnonzero(np.diff(cost[:-1], prepend=-1)), len(kept)]):
        own, counts, values = kept[start:stop], np.diff(atoms[start : stop + 1]), []
        for key, starts in rows.items():
            lengths, label = np.diff(starts[start : stop + 1]), key.rpartition("/")[2]
            data = read_rows(arrays[key], starts[start], starts[stop])
            if label == "neighbor_list":
                data = data - np.repeat(atoms[start:stop], lengths)[:, None]
            data = data[np.repeat(own, lengths)]
            if starts is atoms or starts is frames:
                values.append(Values(label, np.arange(own.sum()), data, starts is atoms))
            else:
                values += _by_length(label, data, lengths[own])
        yield Table(counts[own], values, {}, stop / len(kept))


def _levels(path: str, name: str, keys: list[str]) -> Mapping[str, str]:
    """What each array has a row for."""
    try:
        with File.at(f"{path}/zarr.json").open() as stream:
            fields = json.load(stream)["attributes"]["fields"]
        return {key: fields[key.partition("/")[0]][key.rpartition("/")[2]] for key in keys}
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"{name}/zarr.json should give each array's level in its attribute fields ({error!r})."
        ) from None


def _require_pointers(name: str, array: StoredArray, starts: Ints, frames: int) -> None:
    rising = starts.shape == (frames + 1,) and not starts[0] and (np.diff(starts) >= 0).all()
    if not rising or array.shape[:1] != (starts[-1],):
        raise DataError(
            f"{name} has shape {array.shape}, which does not fit the store's {frames:,} frames and "
            "their pointers. Is it still being written?"
        )


def _by_length(key: str, data: Array, lengths: Ints) -> Iterator[Values]:
    starts = np.cumsum(lengths) - lengths
    for length in np.unique(lengths).tolist():
        frames = np.flatnonzero(lengths == length)
        yield Values(key, frames, data[starts[frames, None] + np.arange(length)], False)
