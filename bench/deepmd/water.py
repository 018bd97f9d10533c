"""192-atom frames (coord, force, box, energy, virial), float32 to float64, shuffled, warm cache."""

from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

import framefeed as ff
from bench.harness import CORES, Result, Rival, afresh, drained, main, on_every_core, race, same

ATOMS, FRAMES = 192, 40_000
SHAPES = {"coord": (ATOMS, 3), "force": (ATOMS, 3), "box": (9,), "energy": (1,), "virial": (9,)}
LABELS = ["energy", "force", "virial"]


def write(system, frames=FRAMES, types=None):
    """Water, with the oxygen atoms first as in DeePMD's example unless `types` is given."""
    rng = np.random.default_rng(0)
    (system / "set.000").mkdir(parents=True)
    np.savetxt(system / "type.raw", np.arange(ATOMS) >= 64 if types is None else types, "%d")
    for key, shape in SHAPES.items():
        np.save(system / f"set.000/{key}.npy", rng.random((frames, np.prod(shape)), np.float32))
    return system


def by_hand(system, batch_size):
    """The loop that a careful user would write. Gives a function of an order of frames."""
    arrays = {
        key: np.asarray(np.load(system / f"set.000/{key}.npy", mmap_mode="r")).reshape(-1, *shape)
        for key, shape in SHAPES.items()
    }
    types = np.loadtxt(system / "type.raw", np.int32)
    by_type = np.argsort(types, kind="stable")
    unsorted = (np.diff(types) < 0).any()
    constants = {f"find_{key}": np.ones(batch_size, np.float32) for key in LABELS}
    constants |= {
        "atype": np.tile(types[by_type], (batch_size, 1)),
        "pbc": np.ones(batch_size, bool),
    }

    def batches(order):
        for first in range(0, len(order), batch_size):
            indices = order[first : first + batch_size]
            batch = {"frame_index": torch.from_numpy(indices)}
            for key, array in arrays.items():
                values = array.take(indices, axis=0)
                if unsorted and array.ndim == 3:
                    values = values.take(by_type, axis=1)
                batch[key] = torch.from_numpy(values.astype(np.float64))
            for key, constant in constants.items():
                batch[key] = torch.from_numpy(constant[: len(indices)].copy())
            yield batch

    return batches


class DeepmdFrames(torch.utils.data.Dataset):
    """DeePMD's frame reader, with only the keys that are compared."""

    def __init__(self, system):
        from deepmd.utils.data import DeepmdData

        self.data = DeepmdData(str(system))
        self.data.add("energy", 1, high_prec=True).add("force", 3, atomic=True).add("virial", 9)

    def __getitem__(self, index):
        frame = self.data.get_single_frame(index, 1)
        return {key: frame[key] for key in [*SHAPES, "atype", *(f"find_{k}" for k in LABELS)]}


def floor(order):
    """Copying the output's bytes between two buffers of a chunk's size, on every core."""
    frame_bytes = sum(8 * np.prod(shape) for shape in SHAPES.values()) + 4 * ATOMS
    buffers = np.ones((CORES, 2, 400 * frame_bytes), np.uint8)

    def work(core):
        for _ in range(len(order) // 400 // CORES):
            np.copyto(buffers[core, 0], buffers[core, 1])
        return len(order) // CORES

    return on_every_core(work)


def compare(system, label, batch_size, deepmd_target, hand_target):
    dataset = ff.open_deepmd(system, fields=LABELS)
    loader = ff.Loader(dataset, batch_size, shuffle=True, device="cpu")
    through_dali = ff.Loader(dataset, batch_size, shuffle=True, device="cpu", backend="dali")
    for ours, carried in zip(loader, islice(through_dali, 50), strict=False):
        for key in ours:
            same(carried[key], ours[key])
    loader.set_epoch(0)
    order = np.concatenate([batch["frame_index"] for batch in loader])
    loader.set_epoch(0)
    hand, peer = by_hand(system, batch_size), DeepmdFrames(system)
    for number, (ours, theirs) in enumerate(zip(loader, hand(order), strict=True)):
        assert ours.keys() == theirs.keys()
        if number % 50 == 0 or number * batch_size < 64:
            for key in theirs:
                same(ours[key], theirs[key])
        if number * batch_size < 64:
            for key, value in default_collate(
                [peer[i] for i in ours["frame_index"].tolist()]
            ).items():
                same(ours[key], value)

    few = order[:512].tolist()
    peers = {
        workers: DataLoader(
            peer, batch_size, sampler=few, num_workers=workers, persistent_workers=workers > 0
        )
        for workers in (0, CORES)
    }
    times = race(
        {
            "ours": drained(afresh(loader), FRAMES),
            "hand": drained(lambda: hand(np.random.default_rng().permutation(FRAMES)), FRAMES),
            **({"dali": drained(afresh(through_dali), FRAMES)} if batch_size > 1 else {}),
            "floor": floor(order),
            **{workers: drained(batches.__iter__, len(few)) for workers, batches in peers.items()},
        }
    )
    ours = times["ours"]
    yield Result(
        label,
        "DeePMD's frame reader, torch's collate",
        ours,
        times[0],
        deepmd_target,
        rival=Rival.PEER,
    )
    yield Result(
        label, f"DeePMD in a DataLoader, {CORES} workers", ours, times[CORES], rival=Rival.PEER
    )
    yield Result(
        label,
        "hand-written NumPy memmap loop",
        ours,
        times["hand"],
        hand_target,
        rival=Rival.GENERAL,
    )
    if batch_size > 1:
        yield Result(
            label, "floor: copying the output's bytes", ours, times["floor"], rival=Rival.FLOOR
        )
        yield Result(f'{label}, backend="dali"', "the native backend", times["dali"], ours)


def run(folder):
    system = write(folder / "water")
    yield from compare(system, "192 atoms, batch 32", 32, 1000, 1.3)
    yield from compare(system, "192 atoms, batch 1", 1, 80, 1)
    mixed_up = write(folder / "unsorted", types=np.arange(ATOMS) % 3 > 0)
    yield from compare(mixed_up, "192 atoms that need sorting, batch 32", 32, 1000, 1.3)


if __name__ == "__main__":
    main(run)
