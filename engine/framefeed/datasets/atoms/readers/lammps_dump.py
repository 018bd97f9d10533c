"""The reader of LAMMPS's text dumps, of the styles `atom` and `custom`.

ASE takes type 1 for hydrogen, any mass for the nearest element, and the units for `metal`, and it
makes up an energy of zero. So elements are settled here, values stay in the file's units, and a
frame has no energy.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from io import TextIOWrapper
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.errors import DataError
from framefeed.base.optional import require
from framefeed.base.redaction import quoted
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.readers.ase_atoms import Atoms
from framefeed.datasets.atoms.readers.program_output import (
    output_tables,
    read_step,
    text_head,
    unfinished_step,
)
from framefeed.datasets.atoms.table import FrameTable

FORMAT = "LAMMPS dump"
START = re.compile(rb"\A\s*(ITEM: (UNITS|TIME|TIMESTEP)\s+\S+\s+)+ITEM: NUMBER OF ATOMS")

_UNITS = {
    "metal": "Å, eV",
    "real": "Å, kcal/mol",
    "electron": "bohr, hartree",
    "si": "m, J",
    "cgs": "cm, erg",
    "micro": "µm, fJ",
    "nano": "nm, zJ",
    "lj": "sigma, epsilon",
}
"""The units of length and energy in each of LAMMPS's styles."""
_BOUNDARIES = re.compile(r"( +(pp|[fsm]{2})){3}\s*$")
_UNREAD = "typelabel", "c_q["
"""ASE cannot parse the one, and beside the other it puts atoms with scaled positions at 0."""
_MASS_LEEWAY = 0.007, 1e-4  # Tables differ by this much, and this share. CH2 is 0.02 from N.
_REMEDY = 'Give the element of each type, from 1 on, as in lammps_elements=["O", "H"].'


class _Snapshot(NamedTuple):
    """One step of a dump."""

    where: str
    """What messages call it."""
    header: list[str]
    """Its lines before `ITEM: ATOMS`."""
    columns: dict[str, list[str]]
    """The words of each column, in the file's order of atoms."""


def check_elements(elements: Any) -> tuple[str, ...]:
    """Return the argument `lammps_elements` as symbols. None gives none."""
    if elements is None:
        return ()
    if not isinstance(elements, list | tuple | np.ndarray):
        raise TypeError(f'lammps_elements must be like ["O", "H"], not {quoted(elements):.80}.')
    for symbol in elements:
        if symbol not in SYMBOLS:
            raise ValueError(f"lammps_elements has {quoted(symbol)}, which is no element's symbol.")
    return tuple(map(str, elements))


def tables(
    path: str, name: str, threads: int, elements: Sequence[str] = ()
) -> Iterator[FrameTable]:
    """Yield the tables of a dump. `elements` are those of its types, if the user has named them."""
    stated = re.match(rb"\s*ITEM: UNITS\s+(\w+)", text_head(path))
    style = stated[1].decode() if stated else None
    for table in output_tables(partial(_frames, name, style, elements), path, name):
        yield table._replace(units=_UNITS.get(style or ""))


def _frames(
    name: str, style: str | None, elements: Sequence[str], text: TextIOWrapper
) -> Iterator[Atoms]:
    """Yield each snapshot of a dump whose units have this `style`, with its atoms sorted by id."""
    convert = require("ase.calculators.lammps").convert
    for where, header, columns in _snapshots(text, name):
        _check_header(header, style, f"{name} in {where}")
        if not all(map(str.isdecimal, columns.get("type", ()))):  # `dump_modify types labels`
            columns["typelabel"] = columns.pop("type")
        columns["element"] = _symbols(columns, elements, name)
        columns = {key: words for key, words in columns.items() if not key.startswith(_UNREAD)}
        rows = map(" ".join, zip(*columns.values(), strict=True))
        step = "\n".join(["".join(header) + f"ITEM: ATOMS {' '.join(columns)}", *rows, ""])
        atoms = read_step(step, "lammps-dump-text", name, where)
        if atoms.calc is not None:
            del atoms.calc.results["energy"]
        if atoms.has("momenta"):  # Those rest on ASE's masses and units of time.
            atoms.arrays["velocities"] = convert(atoms.get_velocities(), "velocity", "ASE", "metal")
            del atoms.arrays["momenta"]
        yield atoms


def _snapshots(text: TextIOWrapper, name: str) -> Iterator[_Snapshot]:
    """Yield a dump's snapshots, and refuse one that is not whole."""
    header: list[str] = []
    first, count = 1, None
    for line in text:
        if not line.startswith("ITEM: ATOMS"):
            if not header and line.strip() and not line.startswith("ITEM: "):
                raise DataError(
                    f"{name} has {line.strip()!r:.80} in line {first}, where the ITEM: TIMESTEP of "
                    "a LAMMPS dump was expected."
                )
            if header and header[-1].startswith("ITEM: NUMBER OF ATOMS") and line.endswith("\n"):
                count = int(line)
            if header or line.strip():
                header.append(line)
            else:
                first += 1
            continue
        if count is None:
            raise DataError(f"{name} has no NUMBER OF ATOMS in the step from line {first}.")
        rows = list(islice(text, count))
        last = first + len(header) + len(rows)
        if len(rows) < count or (rows and _may_be_cut(rows)):
            raise unfinished_step(name, first, last)
        where, keys, words = f"lines {first} to {last}", line.split()[2:], "".join(rows).split()
        if len(words) != count * len(keys):
            raise DataError(
                f"{name} is damaged in {where}: {count:,} atoms with {len(keys)} columns need "
                f"{count * len(keys):,} values, but there are {len(words):,}."
            )
        yield _Snapshot(where, header, {key: words[n :: len(keys)] for n, key in enumerate(keys)})
        header, first, count = [], last + 1, None
    if header:
        raise unfinished_step(name, first, first + len(header) - 1)


def _may_be_cut(rows: list[str]) -> bool:
    """Return whether the last row lacks its line end, and no fixed decimals show it to be whole."""
    if rows[-1].endswith("\n"):
        return False
    decimals = {len(row.rstrip().rpartition(" ")[2].partition(".")[2]) for row in rows}
    return len(rows) < 2 or len(decimals) > 1 or decimals == {0}


def _check_header(header: list[str], style: str | None, where: str) -> None:
    """Refuse a snapshot that does not say which axes are periodic, or that changes the units."""
    if not any(line.startswith("ITEM: BOX") and _BOUNDARIES.search(line) for line in header):
        raise DataError(
            f"{where} does not say which axes are periodic. End each line of BOX BOUNDS with the "
            "boundaries, as in pp pp ff."
        )
    if style and header[0].startswith("ITEM: UNITS") and header[1].strip() != style:
        raise DataError(f"{where} changes from the units {style} to {header[1].strip()}. Cut it.")


def _symbols(columns: dict[str, list[str]], elements: Sequence[str], name: str) -> list[str]:
    """Return each atom's element: as the dump names it, else as the user does, else by its mass."""
    named = set(columns.get("element", ()))
    types = set(columns.get("type") or columns.get("typelabel", []))
    # Until it is told otherwise, LAMMPS names every type C.
    may_be_default = named == {"C"} and (len(types) > 1 or bool(elements and types))
    if "element" in columns and named <= set(SYMBOLS) and not may_be_default:
        return columns["element"]
    if elements and "type" in columns:
        by_type = {str(number): symbol for number, symbol in enumerate(elements, 1)}
        if unknown := types - by_type.keys():
            raise DataError(
                f"{name} has atoms of type {min(unknown)}, but lammps_elements names only the "
                f"types 1 to {len(elements)}."
            )
        return list(map(by_type.__getitem__, columns["type"]))
    if "mass" in columns:
        by_mass = {mass: _element_of_mass(mass, name) for mass in set(columns["mass"])}
        return list(map(by_mass.__getitem__, columns["mass"]))
    found = f"names its atoms {', '.join(sorted(named)):.80}" if named else "names no elements"
    if may_be_default:
        found = "names every type C, as LAMMPS does by default"
    remedy = _REMEDY if "type" in columns else "Dump the column element, or type as numbers."
    raise DataError(f"{name} {found}. {remedy}")


def _element_of_mass(mass: str, name: str) -> str:
    """Return the one element that has this standard mass."""
    masses = require("ase.data").atomic_masses[1:]
    absolute, relative = _MASS_LEEWAY
    near = np.flatnonzero(np.isclose(masses, float(mass), rtol=relative, atol=absolute))
    if len(near) != 1:
        raise DataError(f"{name} names no elements, and the mass {mass} tells none. {_REMEDY}")
    return SYMBOLS[int(near[0]) + 1]
