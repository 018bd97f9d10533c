"""The reader of the output of Quantum ESPRESSO's pw.x. A frame is a structure with its results.

A run starts with a summary, which has the first structure. Each later one is an `ATOMIC_POSITIONS`,
perhaps after a `CELL_PARAMETERS`. ASE takes the first energy and magnetic moments that follow a
structure, which with a hybrid functional or much output are not the converged ones. So it is given
only the last of each.
"""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from io import TextIOWrapper
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.datasets.atoms.readers.ase_atoms import Atoms
from framefeed.datasets.atoms.readers.program_output import (
    output_tables,
    read_step,
    unfinished_step,
)
from framefeed.datasets.atoms.schema import FIXED
from framefeed.datasets.atoms.table import FrameTable

START = re.compile(rb"^\s*Program PWSCF", re.MULTILINE)

_FIRST_POSITIONS = "positions (alat units)"
_POSITIONS = "ATOMIC_POSITIONS"
_ENERGY, _HYBRID_ENERGY = "!    total energy", "!!   total energy"
_ENDS = "End of self-consistent calculation", "End of band structure calculation"


class _Step(NamedTuple):
    """The lines from one structure up to the next."""

    run: int
    """The number of its run's first line."""
    first: int
    """The number of its first line."""
    lines: list[str]

    @property
    def last(self) -> int:
        """The number of its last line."""
        return self.first + len(self.lines) - 1

    def last_with(self, text: str) -> int | None:
        """Return the place of the last line that has this text, if any has."""
        return next((n for n in range(len(self.lines))[::-1] if text in self.lines[n]), None)

    def has(self, *texts: str) -> bool:
        """Return whether some line has one of these texts."""
        return any(self.last_with(text) is not None for text in texts)

    def block(self, title: str, rows: int, having: str = "") -> list[str]:
        """Return the last line with a title, and the next `rows` of those `having` a text."""
        place = self.last_with(title)
        if place is None:
            return []
        later = [line for line in self.lines[place + 1 :] if having in line]
        return [self.lines[place], *later[:rows]]


def tables(path: str, name: str, threads: int) -> Iterator[FrameTable]:
    """Yield the tables of a run's output, or of several that were joined."""
    restarts: list[int] = []
    for table in output_tables(partial(_frames, name, restarts), path, name):
        warning = None
        if restarts:
            warning = (
                f"{name} restarts in line {restarts[0]} from a structure that it does not print, "
                "so the first step of each such run is left out."
            )
        yield table._replace(warning=warning)


def _frames(name: str, restarts: list[int], text: TextIOWrapper) -> Iterator[Atoms]:
    """Yield the frames of each run. `restarts` gets the line of each that lacks its first."""
    for _, steps in groupby(_steps(text), lambda step: step.run):
        yield from _run_frames(steps, name, restarts)


def _steps(text: Iterable[str]) -> Iterator[_Step]:
    """Cut the text into steps. What comes before the first run is left out."""
    step, has_summary = None, False
    for number, line in enumerate(text, 1):
        starts_run = line.lstrip().startswith("Program PWSCF")
        # A restart may print its structure before the summary as well.
        if starts_run or (has_summary and line.lstrip().startswith(_POSITIONS)):
            if step is not None:
                yield step
            step = _Step(number if starts_run or step is None else step.run, number, [])
        has_summary = not starts_run and (has_summary or _FIRST_POSITIONS in line)
        if step is not None:
            step.lines.append(line)
    if step is not None:
        yield step


def _run_frames(steps: Iterator[_Step], name: str, restarts: list[int]) -> Iterator[Atoms]:
    """Yield a frame for each of a run's steps in which a calculation has ended."""
    start = next(steps)
    summary, atom_count = _summary(start, name)
    is_hybrid = start.has("EXX-fraction")
    cell: list[str] = []
    held, labels = None, 0
    for step, following in pairwise(chain([start], steps, [None])):
        assert step is not None
        positions = [] if step is start else step.lines[: atom_count + 1]
        results = _results(step, atom_count)
        is_open = following is None and not step.has("JOB DONE")
        is_unsettled = is_hybrid and step.has(_ENERGY) and not step.has(_HYBRID_ENERGY)
        if is_unsettled or (is_open and _is_cut(step, results, labels, atom_count)):
            raise unfinished_step(name, step.first, step.last)
        # The summary has no flags, so those of the first structure are in the second.
        flagged = following if step is start else step
        if flagged is not None:
            held = _held(flagged.lines[1 : atom_count + 1])
        has_ended = bool(results) or step.has(*_ENDS)
        if has_ended and step is start and _was_replaced(start):
            restarts.append(start.first)
        elif has_ended:
            text = "".join(chain(summary, cell, "\n", positions, *results))
            where = f"lines {step.first} to {step.last}"
            atoms = read_step(text, "espresso-out", name, where, results_required=False)
            atoms.constraints = []
            if held is not None:
                atoms.arrays[FIXED] = held.all(axis=1)
            yield atoms
        cell = step.block("CELL_PARAMETERS", 3) or cell
        labels = len(results)


def _summary(start: _Step, name: str) -> tuple[list[str], int]:
    """Return the lines of a run's summary that give its structure, and the number of atoms."""
    count = start.block("number of atoms/cell", 0)
    place = next((n for n, line in enumerate(start.lines) if _FIRST_POSITIONS in line), None)
    if place is None or not count:
        raise unfinished_step(name, start.first, start.last)
    atom_count = int(count[0].split()[-1])
    lines = start.lines[: place + 1 + atom_count]
    return [line for line in lines if _POSITIONS not in line], atom_count


def _was_replaced(start: _Step) -> bool:
    """Return whether a restart has read another structure since it printed its summary."""
    read = start.last_with("from input discarded") or start.last_with("unit cell read from") or 0
    differs = start.has("from input discarded", "CELL_PARAMETERS")  # The cell may have moved.
    return differs and read > (start.last_with(_FIRST_POSITIONS) or 0)


def _results(step: _Step, atom_count: int) -> list[list[str]]:
    """Return the lines of each result that a step has. With no converged energy it has none."""
    energy = step.block(_HYBRID_ENERGY, 0) or step.block(_ENERGY, 0)
    if not energy:
        return []
    forces = step.block("Forces acting on atoms", atom_count, "force =")
    moments = step.block("Magnetic moment per site", atom_count)
    blocks = [
        [energy[0].replace(_HYBRID_ENERGY, _ENERGY)],
        [forces[0], "\n", *forces[1:]] if forces else [],
        step.block("total   stress", 3),
        # ASE takes a line's last number, which may be that of a constraint.
        [re.sub(r"constr.*", "", line) for line in moments],
    ]
    return [block for block in blocks if block]


def _is_cut(step: _Step, results: list[list[str]], labels: int, atom_count: int) -> bool:
    """Return whether the last step of a run that has not ended is only a part of one.

    `labels` is the number of results that the step before it has.
    """
    last = step.lines[-1]
    if (last.strip() and not last.endswith("\n")) or len(step.lines) <= atom_count:
        return True
    if not results:
        return step.first == step.run or step.has("Self-consistent Calculation", *_ENDS)
    forces = step.block("Forces acting on atoms", atom_count, "force =")
    stress = step.block("total   stress", 3)
    return len(results) < labels or 0 < len(forces) <= atom_count or 0 < len(stress) <= 3


def _held(rows: list[str]) -> Array | None:
    """Return along which axes `if_pos` holds each atom, or None if it holds none."""
    held = np.array([[*row.split()[4:], "1", "1", "1"][:3] for row in rows]) == "0"
    return held if held.any() else None
