"""The npz files of MD17 and rMD17: one molecule, with a row of each array for each frame."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.labels import SPELLINGS
from framefeed.datasets.atoms.readers import conformers
from framefeed.datasets.atoms.stored import Opened, Stored, with_nan_masked
from framefeed.datasets.atoms.table import Table
from framefeed.datasets.constants import constant_run
from framefeed.datasets.values import array_column, read_rows
from framefeed.formats import npz
from framefeed.formats.arrays import StoredArray
from framefeed.formats.memory import in_memory
from framefeed.formats.registry import recognised
from framefeed.plan.column import column_of
from framefeed.read import paths
from framefeed.read.stores import LOCAL, File

ALIASES = {"E": "energy", "F": "forces"}
_STRUCTURES = {"R": "z", "coords": "nuclear_charges"}
_SPELLINGS = {"Ang": "Å", "Angstrom": "Å", "Bohr": "bohr", "Hartree": "hartree"}


def recognises(path: str) -> bool:
    members = npz.members(path) if paths.is_file(path) and recognised(path) == "npz" else {}
    return any(members.get(r, ())[2:] == (3,) and z in members for r, z in _STRUCTURES.items())


def _small(path: str, key: str) -> Array:
    with File.at(path).open() as stream:
        values: Array = np.load(stream, allow_pickle=False)[key]
    return values


def _arrays(path: str, name: str) -> tuple[dict[str, StoredArray], dict[str, Array]]:
    """Those with a row for each frame, and the parts of the structure that all frames share."""
    arrays = {key: npz.arrays(path, key)[0] for key in npz.members(path)}
    arrays = {key: array for key, array in arrays.items() if array.dtype.kind in "biuf"}
    r, z = next(((r, z) for r, z in _STRUCTURES.items() if r in arrays and z in arrays), ("", ""))
    if not r:
        raise DataError(f"The positions and atomic numbers of {name} should be arrays of numbers.")
    positions, species = arrays.pop(r), arrays.pop(z)
    conformers.require_structure(name, positions.shape, species.shape)
    own, shared = {"positions": positions}, {}
    if len(species.shape) == 1:
        shared["atomic_numbers"] = conformers.atomic_numbers(_small(path, z), name)
    else:
        own["atomic_numbers"] = species
    for key, array in arrays.items():
        if key == "lattice" and array.shape == (3, 3):
            shared |= {"cell": _lattice(path, name), "pbc": np.ones(3, np.bool_)}
        elif (key, array.shape) in (("cell", (3, 3)), ("pbc", (3,))):
            shared[key] = _small(path, key)
        elif array.shape[:1] == positions.shape[:1]:
            own[key] = array
        elif key in ALIASES or any(key.lower() in names for names in SPELLINGS.values()):
            raise DataError(
                f"{name}#{key} has shape {array.shape}, but {r} has {positions.shape[0]:,} frames."
            )
    return own, shared


def _lattice(path: str, name: str) -> Array:
    lattice = _small(path, "lattice")
    if not np.array_equal(lattice, lattice.T):
        raise DataError(
            f"The vectors of {name}#lattice could be rows or columns, as sGDML has written both. "
            "Save them as the rows of an array called cell, with three flags called pbc."
        )
    return lattice


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    own, shared = _arrays(path, name)
    frames = own["positions"].shape[0]
    for key, value in shared.items():
        own[key] = in_memory(np.broadcast_to(value, (frames, *value.shape)), key)
    return conformers.frames_of(name, own, read_rows, {})


def opened(path: str, parsed: Callable[[], Opened]) -> Opened:
    """In place if its arrays lie flat."""
    own, shared = _arrays(path, path)
    members = npz.members(path)
    said = [_unit(path, key) for key in ("r_unit", "e_unit") if key in members]
    units = ", ".join(said) if len(said) == 2 else "Å, kcal/mol"
    if "atomic_numbers" in own or not all(map(_is_flat, own.values())):
        return replace(parsed(), units=units)
    frames, atoms, _ = own["positions"].shape
    columns = {key: array_column(array) for key, array in own.items()}
    for key, value in shared.items():
        columns[key] = column_of([constant_run(frames, value, value.dtype.name)])
    keys = [
        with_nan_masked(Stored(key, column, "frame", column.shape[:1] == (atoms,), frames))
        for key, column in columns.items()
    ]
    return Opened(path, [(path, frames)], keys, units=units)


def _unit(path: str, key: str) -> str:
    with suppress(ValueError):  # Pickled.
        said = str(_small(path, key).astype(str).item())
        return _SPELLINGS.get(said, said)
    return "unknown"


def _is_flat(array: StoredArray) -> bool:
    return isinstance(array.holder, File) and array.holder.store is LOCAL and not array.fortran
