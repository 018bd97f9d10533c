"""Tables of ASE's `Atoms`: those of a user's list, and those that ASE reads from a file.

A frame gives what ASE would write of it to a trajectory, and its other `arrays` as well. Nothing
here starts a calculation, or changes an `Atoms` or its calculator.
"""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.optional import require
from framefeed.datasets.atoms.atom_file import STRUCTURE
from framefeed.datasets.atoms.labels import RESULTS
from framefeed.datasets.atoms.readers.ase_json import PER_ATOM
from framefeed.datasets.atoms.readers.record_values import (
    build_table,
    group_by_key,
    per_atom_values,
    to_array_bytes,
)
from framefeed.datasets.atoms.readers.records import read_tables
from framefeed.datasets.atoms.table import FrameTable

Atoms: TypeAlias = Any
"""An `ase.Atoms`. ASE is optional."""
_Record: TypeAlias = tuple[dict[str, Any], dict[str, Any]]
"""A frame's values as in a trajectory, and its further arrays."""

_PER_ATOM = PER_ATOM | {"energies", "forces"}
_RESULTS = (*RESULTS, "energies", "stresses")
_ATOM_BYTES = 100


def is_atoms(thing: object) -> bool:
    """Return whether something is an `ase.Atoms`. If so, ASE has been imported already."""
    return isinstance(thing, getattr(sys.modules.get("ase.atoms"), "Atoms", ()))


def atoms_tables(frames: Iterable[Atoms], name: str) -> Iterator[FrameTable]:
    """Yield the tables of some frames. Their progress means nothing."""
    # `read_tables` asks for records by number, but a program's output can be read only in turn.
    waiting: dict[int, Atoms] = {}

    def numbers() -> Iterator[int]:
        for number, atoms in enumerate(frames):
            waiting[number] = atoms
            yield number

    def read(number: int) -> tuple[_Record, int]:
        atoms = waiting.pop(number)
        return _record(atoms), _ATOM_BYTES * len(atoms)

    return read_tables(name, "frame", numbers(), 0, read, _build_table)


def content_digest(tables: Iterable[FrameTable]) -> str:
    """Return a digest of all that these tables hold."""
    digest = hashlib.sha256()
    for table in tables:
        for key, frames, data, per_atom in table.values:
            digest.update(ascii((key, len(frames), data.dtype.str, data.shape, per_atom)).encode())
            digest.update(frames.tobytes() + data.tobytes())
        digest.update(ascii((table.counts.tolist(), table.texts)).encode())
    return digest.hexdigest()


def _record(atoms: Atoms) -> _Record:
    """Return a copy of a frame's values."""
    results = _results(atoms)
    record = {key: _plain(results[key]) for key in _RESULTS if key in results}
    arrays = {}
    for key, array in atoms.arrays.items():
        if key in ("numbers", "positions") or array.dtype.kind not in "biufc":
            continue
        if key in _PER_ATOM and (key in RESULTS or key in record):
            key = f"arrays.{key}"  # It is a rival of the calculator's.
        elif key in STRUCTURE:
            key = f"file_{key}"
        arrays[key] = to_array_bytes(_real(array))
    record |= {
        "atomic_numbers": to_array_bytes(atoms.numbers),
        "positions": to_array_bytes(atoms.positions),
        "cell": to_array_bytes(atoms.cell.array),
        "pbc": to_array_bytes(atoms.pbc),
        "info": _plain(atoms.info) or None,
    }
    if constraints := _described_constraints(atoms):
        record["constraints"] = require("ase.io.jsonio").encode(constraints)
    return record, arrays


def _results(atoms: Atoms) -> Mapping[str, Any]:
    """Return the calculator's results, if they are for these atoms as they are now.

    A calculator that many frames share has only the last one's. Asking it for a property would
    make it forget those.
    """
    results = getattr(atoms.calc, "results", None)
    if not results:
        return {}
    calculated = getattr(atoms.calc, "atoms", None)
    # ASE's own comparison allows for rounding, and takes longer than all else that is done here.
    is_same = calculated is not None and _state(calculated) == _state(atoms)
    return results if is_same or not atoms.calc.check_state(atoms) else {}


def _state(atoms: Atoms) -> list[bytes | None]:
    """Return the bytes of all that a calculation depends on."""
    keys = "numbers", "positions", "initial_charges", "initial_magmoms"
    arrays = atoms.cell.array, atoms.pbc, *map(atoms.arrays.get, keys)
    return [None if array is None else array.tobytes() for array in arrays]


def _described_constraints(atoms: Atoms) -> list[dict[str, Any]]:
    """Return the constraints as dicts, but for those of a user's class that cannot be one."""
    described = []
    for constraint in atoms.constraints:
        with suppress(AttributeError, NotImplementedError):
            described.append(constraint.todict())
    return described


def _real(array: Array) -> Array:
    """Return an array with a last axis for the two parts of complex numbers."""
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def _plain(value: Any) -> Any:
    """Return a value as if it had been decoded from ASE's JSON, or None if it cannot be written."""
    if value is None or type(value) in (float, int, str, bool, complex, bytes):
        return value
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
        return to_array_bytes(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.floating):  # A long double has no Python type.
        return float(value)
    for method in ("tolist", "todict", "isoformat"):  # Arrays and tensors, ASE's objects, dates.
        if hasattr(value, method):
            return _plain(getattr(value, method)())
    return next((kind(value) for kind in (str, int, float) if isinstance(value, kind)), None)


def _build_table(records: list[_Record]) -> FrameTable:
    """Return the table of some frames."""
    own, arrays = zip(*records, strict=True)
    table = build_table(len(records), group_by_key(enumerate(own)), _PER_ATOM)
    for key, by_frame in group_by_key(enumerate(arrays)).items():
        table.values.extend(per_atom_values(key, by_frame, table.counts))
    return table
