"""Atomistic files that have been opened before: about 25 atoms, shuffled, packed, batch 32.

framefeed's time is that of opening the file and one epoch. A peer has the file open already, and is
timed on the first of the same batches. ASE reads records by number, as in the benchmark of the
first pass, and extxyz from start to end. DeePMD's reader decodes whole batches in the process, as
its iterator does with batches of this size. nvalchemi's reader gets all the frames in one call,
which is its quickest way.

The file of ten million frames has one to three atoms in each, a text value, and an energy that a
third of them lack. It is opened in a new process that has run a small file first, so that imported
and compiled code is not counted. Its figures are the medians of five such processes.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import ase.io
import numpy as np
import torch
from ase.data import chemical_symbols

import framefeed as ff
from bench.atoms.ase_records import BATCH, ase_reader, crystals, write
from bench.harness import Result, Rival, anonymous_bytes, drained, main, race, same
from support import lmdb_files

SAMPLE = 32
"""The batches that a peer is timed on."""
REPEATS = 5
"""Of the frames, in the formats that are quick to write."""
MANY = 10_000_000
KEYS = "atomic_numbers", "positions", "forces", "cell", "pbc", "energy"


def with_framefeed(path, fields=KEYS):
    """Open a file, and yield one shuffled epoch of packed batches."""
    atoms = ff.open_atoms(path, fields=fields, cache=path.parent / "cache")
    with ff.Loader(atoms, BATCH, shuffle=True, collate="pack", device="cpu") as loader:
        yield from loader


def collate(frames):
    """Return a packed batch, from each frame's values in the order of `KEYS`."""
    columns = dict(zip(KEYS, zip(*frames, strict=True), strict=True))
    return {key: (np.concatenate if key in KEYS[:3] else np.array)(columns[key]) for key in KEYS}


def frame_values(atoms):
    """Return the values of ASE's `Atoms`, in the order of `KEYS`."""
    forces, energy = (atoms.calc.results[key] for key in ("forces", "energy"))
    return atoms.numbers, atoms.positions, forces, atoms.cell.array, atoms.pbc, energy


def compare(path, peer, theirs):
    """Check a peer's batches, and return the times. `theirs(order)` gives those of these frames."""
    batches = list(islice(with_framefeed(path), SAMPLE))
    order = [batch["frame_index"].tolist() for batch in batches]
    for batch, expected in zip(batches, theirs(order), strict=True):
        for key, values in expected.items():
            same(batch[key], torch.as_tensor(values).to(batch[key].dtype).reshape(batch[key].shape))
    return time_both(path, peer, partial(theirs, order))


def time_both(path, peer, theirs, target=None):
    """Return the time of framefeed's epoch beside that of the `SAMPLE` batches of `theirs()`."""
    frames = len(ff.open_atoms(path, cache=path.parent / "cache"))
    ours = drained(partial(with_framefeed, path), frames)
    times = race({"ours": ours, "theirs": drained(theirs, SAMPLE * BATCH)}, 3)
    label = f"{path.suffix}, {frames:,} frames: opened again, one epoch"
    return Result(label, peer, times["ours"], times["theirs"], target, rival=Rival.PEER)


def extxyz(path, frames):
    """Compare with ASE on extended XYZ, which it reads in the file's order."""
    ase.io.write(path, frames)
    path.write_text(path.read_text() * REPEATS)

    def theirs():
        read = map(frame_values, ase.io.iread(path, f":{SAMPLE * BATCH}"))
        return (collate(islice(read, BATCH)) for _ in range(SAMPLE))

    with ff.Loader(
        ff.open_atoms(path, cache=path.parent / "cache"), BATCH, collate="pack", device="cpu"
    ) as ours:
        for expected, batch in zip(theirs(), ours, strict=False):
            for key, values in expected.items():
                same(batch[key], torch.from_numpy(values))
    return time_both(path, "ASE", theirs, 200)


def records(path):
    """Compare with ASE on the record format that the path's suffix names."""
    write(path)
    with ase_reader(path) as read:
        return compare(path, "ASE", lambda order: (collate(map(read, b)) for b in order))


def deepmd(path, frames):
    """Compare with DeePMD's reader on its LMDB."""
    from deepmd.dpmodel.utils.lmdb_data import LmdbDataReader

    names = "atom_types", "coords", "forces", "cells", "pbc", "energies"
    stored = (dict(zip(names, map(np.array, frame_values(a)), strict=True)) for a in frames)
    stored = [{key: value for key, value in frame.items() if key != "pbc"} for frame in stored]
    sizes = list(map(len, frames)) * REPEATS
    lmdb_files.deepmd(path, stored * REPEATS, type_map=chemical_symbols, frame_nlocs=sizes)
    reader = LmdbDataReader(str(path), list(chemical_symbols), f"mix:{BATCH * 25}")
    keys = {"atype": "atomic_numbers", "coord": "positions", "force": "forces", "box": "cell"}
    keys["energy"] = "energy"

    def theirs(order):
        batches = (reader.decode_batch(batch, ragged=True) for batch in order)
        return ({name: batch[key] for key, name in keys.items()} for batch in batches)

    return compare(path, "DeePMD's LMDB reader", theirs)


def nvalchemi(path, frames):
    """Compare with nvalchemi's reader on its Zarr store."""
    from nvalchemi.data import Batch
    from nvalchemi.data.datapipes.backends.zarr import AtomicDataZarrReader, AtomicDataZarrWriter

    def graph(atoms):
        *per_atom, cell, pbc, energy = map(torch.tensor, frame_values(atoms))
        return dict(zip(KEYS, (*per_atom, cell[None], pbc[None], energy.view(1, 1)), strict=True))

    AtomicDataZarrWriter(path).write(Batch.from_raw_dicts(list(map(graph, frames))))
    reader = AtomicDataZarrReader(path)

    def theirs(order):
        samples = iter(reader.read_many([frame for batch in order for frame in batch]))
        for batch in order:
            own = [values for values, _ in islice(samples, len(batch))]
            yield {key: torch.cat([values[key] for values in own]) for key in KEYS}

    return compare(path, "nvalchemi's Zarr reader", theirs)


def first_batch(small, large):
    """Return the milliseconds to the large file's first batch, and the anonymous bytes a frame."""
    for path in (small, large):
        before, began = anonymous_bytes(), time.perf_counter()
        batches = with_framefeed(path, None)
        next(batches)
        took = time.perf_counter() - began
        for _ in islice(batches, 1000):
            pass
        grown = anonymous_bytes() - before
        batches.close()
    return took * 1e3, grown / MANY


def ten_million(folder):
    """Yield the time to the first batch, and the memory, for a cached file of `MANY` frames."""
    comments = "kind=a", "energy=-1.5 kind=b", "energy=-2.5 kind=c"
    sizes = np.random.default_rng(0).integers(1, 4, 10_000).tolist()
    text = "".join(f"{n}\n{comments[n - 1]}\n" + "H 0 0 1\n" * n for n in sizes)
    small, large = folder / "small.xyz", folder / "large.xyz"
    small.write_text(text)
    with large.open("w") as stream:
        stream.writelines([text] * (MANY // len(sizes)))
    assert len(ff.open_atoms(large, cache=folder / "cache")) == MANY
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        took, nbytes = np.median(list(pool.map(first_batch, [small] * 5, [large] * 5)), axis=0)
    label = "Ten million frames, cached"
    yield Result(f"{label}: open and first batch", "the limit", took, 1000, 1, "ms")
    yield Result(f"{label}: anonymous memory", "the limit", nbytes, 24, 1, "bytes/frame")


def run(folder):
    """Write the files in a folder, and yield the results."""
    frames = list(crystals())
    yield extxyz(folder / "crystals.extxyz", frames)
    for suffix in (".aselmdb", ".db", ".traj"):
        yield records(folder / f"crystals{suffix}")
    yield deepmd(folder / "crystals.lmdb", frames)
    yield nvalchemi(folder / "crystals.zarr", frames)
    yield from ten_million(folder)


if __name__ == "__main__":
    main(run)
