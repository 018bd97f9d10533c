"""The first pass over extended XYZ: about 25 atoms, shuffled, packed, batch 32.

framefeed starts with no cache, so its time is that of opening, parsing and one epoch. Its parser
is already compiled. A peer reads the whole file into memory, as training programs do, and joins the
same batches with NumPy. ASE reads a tenth of the file. libAtoms' C parser, `extxyz`, runs with its
quickest options. Peak memory is that of a new process which opens the file, imports included.
"""

import shutil
import subprocess
import sys
from functools import partial

import ase.io
import extxyz
import numpy as np
import torch
from ase.data import atomic_numbers

import framefeed as ff
from bench.atoms.ase_records import BATCH, crystals, with_framefeed
from bench.harness import Result, Rival, drained, main, race, same

DISTINCT, FRAMES = 2000, 20_000
PER_ATOM = "atomic_numbers", "positions", "forces"
PER_FRAME = "cell", "pbc", "energy", "stress"
PEAK_MEMORY = """
import pathlib, sys
import framefeed as ff
ff.open_atoms(sys.argv[1], cache=sys.argv[2])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def write_copies(sample, frames):
    """Write a file of this many frames, as copies of the sample, and return its path."""
    path, text = sample.with_stem(str(frames)), sample.read_bytes()
    with path.open("wb") as file:
        file.writelines([text] * (frames // DISTINCT))
    return path


def read_by_ase(path):
    """Yield each frame's values as ASE reads them, in the order of `PER_ATOM` and `PER_FRAME`."""
    for atoms in ase.io.iread(path):
        forces, energy, stress = (atoms.calc.results[k] for k in ("forces", "energy", "stress"))
        stress = stress[[0, 5, 4, 5, 1, 3, 4, 3, 2]].reshape(3, 3)
        yield atoms.numbers, atoms.positions, forces, atoms.cell.array, atoms.pbc, energy, stress


def c_frames(path):
    """Return the C parser's own iterator over a file's frames."""
    return extxyz.iread_dicts(path, use_regex=False, use_cleri=False)


def read_in_c(path):
    """Do as `read_by_ase`, with the C parser."""
    for frame in c_frames(path):
        arrays, info = frame.arrays, frame.info
        numbers = [atomic_numbers[symbol] for symbol in arrays["species"].tolist()]
        labels = info["energy"], info["stress"]
        yield numbers, arrays["pos"], arrays["forces"], frame.cell.T, frame.pbc, *labels


def with_peer(read, path, order):
    """Read a whole file with `read`, and yield the batches whose frames `order` lists."""
    frames = list(read(path))
    for indices in order:
        columns = zip(*(frames[index] for index in indices), strict=True)
        yield {
            key: torch.from_numpy((np.concatenate if key in PER_ATOM else np.array)(values))
            for key, values in zip(PER_ATOM + PER_FRAME, columns, strict=True)
        }


def peer_contender(read, path, cache):
    """Check that a peer's reader gives framefeed's batches, and return it as a contender."""
    batches = list(with_framefeed(path, cache))
    order = [batch["frame_index"].tolist() for batch in batches]
    for ours, theirs in zip(batches, with_peer(read, path, order), strict=True):
        for key, values in theirs.items():
            same(ours[key], values)
    return drained(partial(with_peer, read, path, order), sum(map(len, order)))


def compare(sample, path, cache):
    """Yield the results beside ASE, which reads `sample`, and beside the C parser."""
    contenders = {
        "ours": drained(partial(with_framefeed, path, cache), FRAMES),
        "ase": peer_contender(read_by_ase, sample, cache),
        "c": peer_contender(read_in_c, path, cache),
        "c alone": drained(partial(c_frames, path), FRAMES),
    }
    times = race(contenders, 5, partial(shutil.rmtree, cache, ignore_errors=True))
    label = f"extxyz, 25 atoms, batch {BATCH}: open, parse and one epoch"
    yield Result(label, "ASE", times["ours"], times["ase"], 20, rival=Rival.PEER)
    yield Result(label, "the extxyz C parser", times["ours"], times["c"], 1.5, rival=Rival.PEER)
    yield Result(label, "the same, making no batches", times["ours"], times["c alone"])


def growth(small, large, cache):
    """Yield how the time for a frame grows with the file, and the peak memory for the large one."""

    def parse(path):
        return len(ff.open_atoms(path, cache=cache))

    clear_cache = partial(shutil.rmtree, cache, ignore_errors=True)
    times = race({path: partial(parse, path) for path in (small, large)}, 5, clear_cache)
    label = f"Parsing {10 * FRAMES:,} frames of extxyz"
    yield Result(label, f"{FRAMES:,} of them", times[large], times[small], 1 / 1.2)
    clear_cache()
    kib = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, large, cache]))
    yield Result(f"{label}: peak memory", "the target", kib * 1024 / 1e6, 500, 1, unit="MB")


def run(folder):
    """Write the files in a folder, and yield the results."""
    sample, cache = folder / "sample.extxyz", folder / "cache"
    frames = list(crystals(DISTINCT))
    for number, atoms in enumerate(frames):
        atoms.info["config_type"] = f"set{number % 7}"
    ase.io.write(sample, frames)
    path = write_copies(sample, FRAMES)
    yield from compare(sample, path, cache)
    yield from growth(path, write_copies(sample, 10 * FRAMES), cache)


if __name__ == "__main__":
    main(run)
