"""The first pass over ASE's record formats: about 25 atoms, shuffled, packed, batch 32.

framefeed starts with no cache, so its time is that of opening, parsing and one epoch. ASE gets the
same batches and reads each frame by its number, as a torch dataset over it does, with the file kept
open; the frames are joined with NumPy. Databases give their rows, which is quicker than `Atoms`.
"""

import shutil
from contextlib import contextmanager
from functools import partial

import ase.db
import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import framefeed as ff
from bench.harness import Result, Rival, drained, main, race, same

FRAMES, BATCH = 8000, 32
PER_ATOM, PER_FRAME = ("atomic_numbers", "positions", "forces"), ("cell", "pbc", "energy")


def crystals(count=FRAMES):
    """Yield random periodic structures with an energy, forces and a stress."""
    random = np.random.default_rng(0)
    for size in random.integers(10, 41, count):
        cell = 7 * np.eye(3) + random.random((3, 3))
        atoms = Atoms(random.integers(1, 84, size), random.random((size, 3)) @ cell, cell=cell)
        atoms.pbc = True
        labels = {"energy": random.normal(), "stress": random.normal(size=6)}
        atoms.calc = SinglePointCalculator(atoms, forces=random.normal(size=(size, 3)), **labels)
        yield atoms


def write(path):
    """Write the crystals with ASE, in the format that the path's suffix names."""
    if path.suffix == ".traj":
        ase.io.write(path, list(crystals()))
        return
    with ase.db.connect(path) as database:
        for number, atoms in enumerate(crystals()):
            database.write(atoms, source=f"set{number % 7}")


@contextmanager
def ase_reader(path):
    """Give a function that reads a frame's values, in the order of `PER_ATOM` and `PER_FRAME`."""

    def from_trajectory(frame):
        atoms = source[frame]
        forces, energy = (atoms.calc.results[key] for key in ("forces", "energy"))
        return atoms.numbers, atoms.positions, forces, atoms.cell.array, atoms.pbc, energy

    def from_database(frame):
        row = source._get_row(frame + 1)  # `get` goes through a query, and is slower.
        return row.numbers, row.positions, row.forces, row.cell, row.pbc, row.energy

    if path.suffix == ".traj":
        with ase.io.Trajectory(path) as source:
            yield from_trajectory
    else:
        options = {"readonly": True} if path.suffix == ".aselmdb" else {}
        with ase.db.connect(path, use_lock_file=False, **options) as source:
            yield from_database


def with_ase(path, order):
    """Yield the batches whose frames `order` lists, as ASE reads them."""
    with ase_reader(path) as read:
        for frames in order:
            fields = zip(PER_ATOM + PER_FRAME, zip(*map(read, frames), strict=True), strict=True)
            yield {
                key: torch.from_numpy((np.concatenate if key in PER_ATOM else np.array)(values))
                for key, values in fields
            }


def with_framefeed(path, cache):
    """Open a file, and yield one shuffled epoch of packed batches."""
    atoms = ff.open_atoms(path, cache=cache)
    with ff.Loader(atoms, BATCH, shuffle=True, collate="pack", device="cpu") as loader:
        yield from loader


def compare(path, cache):
    """Write a file, check that both sides give the same batches, and return their times."""
    write(path)
    batches = list(with_framefeed(path, cache))
    order = [batch["frame_index"].tolist() for batch in batches]
    for ours, theirs in zip(batches, with_ase(path, order), strict=True):
        for key, values in theirs.items():
            same(ours[key], values.to(ours[key].dtype))
    contenders = {
        "ours": drained(partial(with_framefeed, path, cache), FRAMES),
        "ase": drained(partial(with_ase, path, order), FRAMES),
    }
    times = race(contenders, 5, partial(shutil.rmtree, cache, ignore_errors=True))
    label = f"{path.suffix}, 25 atoms, batch {BATCH}: open, parse and one epoch"
    return Result(label, "ASE", times["ours"], times["ase"], rival=Rival.PEER)


def run(folder):
    """Write the files in a folder, and yield the results."""
    for suffix in (".aselmdb", ".db", ".traj"):
        yield compare(folder / f"crystals{suffix}", folder / "cache")


if __name__ == "__main__":
    main(run)
