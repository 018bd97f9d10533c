"""The npz files of MD17 and rMD17: one molecule, with a row of each array for each frame."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.conformers import Molecule, molecule_of
from framefeed.datasets.atoms.stored import Opened, Stored, with_nan_masked
from framefeed.datasets.atoms.table import Table
from framefeed.datasets.constants import constant_run
from framefeed.datasets.values import array_column, read_whole
from framefeed.formats import npz
from framefeed.formats.arrays import StoredArray
from framefeed.plan.column import column_of
from framefeed.read.stores import LOCAL, File

ALIASES = {"E": "energy", "F": "forces"}
_STRUCTURES = {"R": "z", "coords": "nuclear_charges"}
_UNITS = {"Ang": "Å", "Angstrom": "Å", "Bohr": "bohr", "Hartree": "hartree"}


def recognises(path: str) -> bool:
    members = npz.members(path)
    return any(members.get(r, ())[2:] == (3,) and z in members for r, z in _STRUCTURES.items())


def _molecule(path: str, name: str) -> Molecule:
    arrays = {key: npz.arrays(path, key)[0] for key in npz.members(path)}
    # np.savez stores None as one pickled object.
    arrays = {key: array for key, array in arrays.items() if array.shape or array.dtype != object}
    numeric = {key for key, array in arrays.items() if array.dtype.kind in "biuf"}
    r, z = next((keys for keys in _STRUCTURES.items() if numeric.issuperset(keys)), ("", ""))
    if not r:
        raise DataError(f"The positions and atomic numbers of {name} should be arrays of numbers.")
    arrays |= {"positions": arrays.pop(r), "atomic_numbers": arrays.pop(z)}
    box = {}
    if "lattice" in numeric and arrays["lattice"].shape == (3, 3):
        lattice = read_whole(arrays.pop("lattice"))
        if "cell" not in arrays and not np.array_equal(lattice, lattice.T):
            raise DataError(
                f"The vectors of {name}#lattice could be rows or columns, as sGDML has written "
                "both. Save them as the rows of an array called cell, with three flags called pbc."
            )
        box = {"cell": lattice, "pbc": np.ones(3, np.bool_)}
    molecule = molecule_of(name, arrays, ALIASES)
    molecule.shared.update({key: value for key, value in box.items() if key not in arrays})
    return molecule


def tables(path: str, name: str, threads: int) -> Iterator[Table]:
    return _molecule(path, name).tables({})


def opened(path: str, parsed: Callable[[], Opened]) -> Opened:
    """In place if its arrays lie flat."""
    _, own, shared = _molecule(path, path)
    if "atomic_numbers" in own or not all(map(_is_flat, own.values())):
        return replace(parsed(), units=_units(path))
    frames, atoms, _ = own["positions"].shape
    columns = {key: array_column(array) for key, array in own.items()}
    for key, value in shared.items():
        columns[key] = column_of([constant_run(frames, value, value.dtype.name)])
    keys = [
        with_nan_masked(Stored(key, column, "frame", column.shape[:1] == (atoms,), frames))
        for key, column in columns.items()
    ]
    return Opened(path, [(path, frames)], keys, units=_units(path))


def _units(path: str) -> str:
    with File.at(path).open() as stream, np.load(stream, allow_pickle=False) as archive:
        if "r_unit" not in archive or "e_unit" not in archive:
            return "Å, kcal/mol"
        return ", ".join(_unit(archive, key) for key in ("r_unit", "e_unit"))


def _unit(archive: Any, key: str) -> str:
    with suppress(ValueError):  # Pickled.
        said = str(archive[key].astype(str).item())
        return _UNITS.get(said, said)
    return "unknown"


def _is_flat(array: StoredArray) -> bool:
    return isinstance(array.holder, File) and array.holder.store is LOCAL and not array.fortran
