"""The readers of VASP's OUTCAR and vasprun.xml. A frame is an ionic step."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice, takewhile
from typing import Any
from xml.etree import ElementTree

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.ase_atoms import Atoms
from framefeed.datasets.atoms.readers.program_output import (
    COMPRESSION,
    open_text,
    output_tables,
    read_step,
    unfinished_step,
)
from framefeed.datasets.atoms.schema import FIXED
from framefeed.datasets.atoms.table import FrameTable
from framefeed.storage import paths
from framefeed.storage.file import File

OUTCAR, VASPRUN = "OUTCAR", "vasprun.xml"
"""The names of the two formats, which are also those that VASP gives the files."""
OUTCAR_START = re.compile(rb"\A\s*vasp\.\d(?s:.*?)(executed on|POTCAR:)")
VASPRUN_START = re.compile(rb"\A\s*(<\?xml[^>]*>\s*)?<modeling>")

_ENERGIES = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
_ENERGY_LINES = 4
_ELECTRONIC = "eigenvalues", "dos", "projected"
"""The large parts of a step in vasprun.xml, which give no label."""
_RUN_START = re.compile(r"\s*vasp\.\d")
_XML_DECLARATION = re.compile(r"<\?xml[^>]*>")
_XML_PIECE = 1 << 14  # Characters that are parsed at a time.


def run_name(path: str) -> tuple[str, str]:
    """Return what the OUTCAR and the vasprun.xml of one run share: a folder, and any affixes."""
    folder, name = os.path.split(path)
    return folder, re.sub(rf"OUTCAR|vasprun|\.xml|{COMPRESSION}$", "", name)


def poscar_beside(outcar: str) -> str | None:
    """Return the CONTCAR or POSCAR that says which atoms of an OUTCAR are fixed, if there is one.

    Those with the OUTCAR's own affixes come first, as CONTCAR.relax1 for OUTCAR.relax1.
    """
    name = os.path.basename(paths.without_query(outcar))
    stem = re.sub(f"{COMPRESSION}$", "", name)
    stems = [stem, OUTCAR] if OUTCAR in stem else [OUTCAR]
    candidates = [
        paths.sibling(outcar, each.replace(OUTCAR, kind) + suffix)
        for each in stems
        for kind in ("CONTCAR", "POSCAR")
        for suffix in (name[len(stem) :], "")
    ]
    found = filter(paths.is_readable, dict.fromkeys(candidates))
    return next((path for path in found if File.stat(path).size), None)


def outcar_tables(path: str, name: str, threads: int) -> Iterator[FrameTable]:
    """Yield the tables of an OUTCAR, or of several that were joined."""
    return output_tables(partial(_outcar_frames, name, poscar_beside(path)), path, name)


def _outcar_frames(name: str, poscar: str | None, text: TextIOWrapper) -> Iterator[Atoms]:
    """Yield each step of an OUTCAR, with the atoms that the file `poscar` fixes."""
    about = f"the {os.path.basename(poscar or '')} beside {name}"
    held = None if poscar is None else _selective_dynamics(poscar, about)
    for number, step in enumerate(_outcar_steps(text, name), 1):
        if "POSITION  " not in step:
            raise DataError(
                f"{name} has no positions and forces in step {number:,}, as under NWRITE=0. Open "
                "the run's vasprun.xml, which has them in every step."
            )
        stresses = re.findall(r"in kB (.*)", step)
        if stresses and not re.fullmatch(r"(\s*-?\d+\.\d+(?![.\d])){6}\s*", stresses[-1]):
            raise DataError(  # ASE would leave that label out.
                f"{name} has the stress {stresses[-1].strip()!r} in step {number:,}, which is not "
                "six numbers. Open the run's vasprun.xml, whose columns are wider."
            )
        atoms = read_step(step, "vasp-out", name, f"step {number:,}")
        if held is not None:
            if len(held) != len(atoms):
                raise DataError(
                    f"Fixed atoms are taken from {about}, but that has {len(held):,} atoms, and "
                    f"step {number:,} has {len(atoms):,}. Move it away if it is of another run."
                )
            atoms.arrays[FIXED] = held.all(axis=1)
        yield atoms


def _outcar_steps(text: Iterable[str], name: str) -> Iterator[str]:
    """Yield each ionic step as an OUTCAR of its own, with only the lines that name the atoms."""
    lines = enumerate(text, 1)
    header: list[str] = []
    step: list[str] = []
    is_in_header, has_begun = True, False
    first = number = 1
    for number, line in lines:
        if f"ML {_ENERGIES}" in line:
            raise DataError(
                f"{name} mixes in the predictions of a machine-learned force field, from line "
                f"{number}. Open the run's vasprun.xml, which gives only its ab initio steps."
            )
        if _RUN_START.match(line):
            if has_begun:
                raise unfinished_step(name, first, number - 1)
            header, step, is_in_header, first = [], [], True, number
        elif is_in_header:
            if "POTCAR:" in line or "ions per type" in line or "Iteration" in line:
                header.append(line)
            has_begun = "Iteration" in line
            is_in_header = not has_begun
        elif _ENERGIES in line:
            energies = [later for _, later in islice(lines, _ENERGY_LINES)]
            number += len(energies)
            if len(energies) < _ENERGY_LINES or not energies[-1].endswith("\n"):
                raise unfinished_step(name, first, number)
            yield "".join([*header, *step, line, *energies])
            step, has_begun, first = [], False, number + 1
        elif "General timing" in line:  # The run has ended, so what had begun was no ionic step.
            has_begun = False
        elif "spin component" not in line:  # Without those, ASE passes over the eigenvalues.
            step.append(line)
            has_begun = has_begun or "Iteration" in line or "POSITION  " in line
    if has_begun:
        raise unfinished_step(name, first, number)


def _selective_dynamics(path: str, name: str) -> Array | None:
    """Return along which cell vectors each atom of a POSCAR is held, or None if none is."""
    with open_text(path, name) as (text, _):
        lines = [line.split() for line in text]
        counts = 5 if lines[5][0].isdecimal() else 6  # VASP 4 has no line of elements.
        if lines[counts + 1][0][0] not in "Ss":
            return None
        atoms = sum(map(int, takewhile(str.isdecimal, lines[counts])))
        rows = lines[counts + 3 :][:atoms]
        flags = [word.lstrip(".")[:1].upper() for row in rows for word in row[3:6]]
        if len(flags) != 3 * atoms or set(flags) - {"T", "F"}:
            raise ValueError(f"it lacks three of T or F for some of its {atoms:,} atoms")
    return np.reshape(flags, (atoms, 3)) == "F" if "F" in flags else None


def vasprun_tables(path: str, name: str, threads: int) -> Iterator[FrameTable]:
    """Yield the tables of a vasprun.xml, or of several that were joined."""
    return output_tables(partial(_vasprun_frames, name), path, name)


def _vasprun_frames(name: str, text: TextIOWrapper) -> Iterator[Atoms]:
    """Yield each `calculation` of a vasprun.xml."""
    header: dict[str, str] = {}  # A later run's sections replace those of the one before.
    number = 0
    for section in _sections(text, name):
        if section.tag == "parameters":  # ASE takes the pressure's term out of the energy.
            section[:] = section.findall(".//i[@name='PSTRESS']")
        if section.tag in ("parameters", "atominfo") or section.get("name") == "initialpos":
            header[section.tag] = ElementTree.tostring(section, "unicode")
        elif section.tag == "calculation":
            number += 1
            section[:] = [part for part in section if part.tag not in _ELECTRONIC]
            parts = "".join([*header.values(), ElementTree.tostring(section, "unicode")])
            # With no k-points, ASE passes over the eigenvalues.
            step = f"<modeling><kpoints/>{parts}</modeling>"
            atoms = read_step(step, "vasp-xml", name, f"step {number:,}")
            _require_whole(section, atoms, f"Step {number:,} of {name}")
            yield atoms


def _sections(text: TextIOWrapper, name: str) -> Iterator[ElementTree.Element]:
    """Yield the children of each run's `modeling`, each of which is then forgotten."""
    parser: Any = ElementTree.XMLPullParser(("start", "end"))
    pieces = map("".join, iter(partial(text.readlines, _XML_PIECE), []))
    depth = 0
    try:
        # XML has only one root and one declaration, so joined runs need a root around them.
        for piece in chain(["<runs>"], pieces, ["</runs>"]):
            parser.feed(_XML_DECLARATION.sub("", piece))
            for event, element in parser.read_events():
                depth += 1 if event == "start" else -1
                if event == "end" and depth == 2:
                    yield element
                    element.clear()
        parser.close()
    except ElementTree.ParseError as error:
        raise DataError(
            f"{name} is cut short or damaged ({error}). If its job was killed, delete what "
            "follows the last </calculation>, and end it with </modeling>."
        ) from None


def _require_whole(step: ElementTree.Element, atoms: Atoms, where: str) -> None:
    """Refuse a step whose missing rows ASE has filled with zeros, or whose element is unknown."""
    rows = {"positions": len(atoms), "forces": len(atoms), "basis": 3, "stress": 3}
    for array in step.iter("varray"):
        key = array.get("name", "")
        if len(array) != rows.get(key, len(array)):
            raise DataError(f"{where} has {len(array):,} rows of {key}, but needs {rows[key]:,}.")
    if not atoms.numbers.all():
        raise DataError(f"{where} has the element X, as VASP may spell Xe. Open the run's OUTCAR.")
