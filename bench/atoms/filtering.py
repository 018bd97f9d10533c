"""`filter` on a million frames of 5 to 25 atoms with forces, beside one plain epoch of them.

The file has been parsed before. The epoch is in file order and packed, does nothing with its
batches, and has whichever batch size is quickest. Each time includes making the loader, or the
subset. One test looks at the energy; the other finds each frame's largest force, so its time is
mostly torch's.
"""

from functools import partial

import numpy as np
import torch

import framefeed as ff
from bench.harness import Result, Rival, drained, main, race

FRAMES, DISTINCT = 1_000_000, 1000
BATCHES = 32, 256, 1024, 4096


def write(path, frames):
    """Write frames that repeat, and return each one's energy and largest force component."""
    random = np.random.default_rng(0)
    energies, largest, texts = random.normal(size=DISTINCT).round(3), [], []
    for energy in energies:
        rows = random.integers(-99, 100, (random.integers(5, 26), 6))
        largest.append(np.abs(rows[:, 3:]).max())
        texts.append(f"{len(rows)}\nProperties=species:S:1:pos:R:3:forces:R:3 energy={energy}\n")
        texts += [f"H {' '.join(map(str, row))}\n" for row in rows]
    with path.open("w") as file:
        file.writelines(["".join(texts)] * (frames // DISTINCT))
    return np.resize(energies, frames), np.resize(largest, frames)


def has_low_energy(batch):
    return batch["energy"] < 1


def has_small_forces(batch):
    sizes = batch["forces"].abs().view(-1)
    return torch.segment_reduce(sizes, "max", offsets=3 * batch["atom_ptr"]) < 99


def epoch(atoms, batch_size):
    with ff.Loader(atoms, batch_size, collate="pack", device="cpu") as loader:
        yield from loader


def filtered(atoms, keep):
    atoms.filter(keep)
    return len(atoms)


def run(folder, frames=FRAMES):
    """Check which frames are kept, and yield the time of each test."""
    energies, largest = write(folder / "many.xyz", frames)
    atoms = ff.open_atoms(folder / "many.xyz", cache=folder / "cache")
    tests = {"energy": has_low_energy, "largest force": has_small_forces}
    for keep, wanted in zip(tests.values(), (energies < 1, largest < 99), strict=True):
        assert np.array_equal(atoms.filter(keep).source_index(slice(None)), np.flatnonzero(wanted))
    contenders = {size: drained(partial(epoch, atoms, size), frames) for size in BATCHES}
    times = race(contenders | {name: partial(filtered, atoms, t) for name, t in tests.items()}, 5)
    best = min(BATCHES, key=times.get)
    for name in tests:
        label = f"Filtering {frames:,} frames by their {name}"
        against = f"one plain epoch, batch {best}"
        yield Result(label, against, times[name], times[best], 1 / 1.5, rival=Rival.FLOOR)


if __name__ == "__main__":
    main(run)
