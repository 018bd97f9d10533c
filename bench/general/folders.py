"""Feature-folder samples of three small files, shuffled, batch 32, warm cache.

A sample has `video` (16, 64), `audio` (32, 16) and a scalar `label`. omniloader's dataset runs in
torch's DataLoader with its default collate, with no workers and with half, once and twice as many
as cores; it is timed on a part of the order, with workers that are already running. The first-epoch
row times everything for both: opening the folder, framefeed's scan of every header, and one epoch.
"""

import warnings

import numpy as np
import torch
from omniloader import NpyFolderDataset
from torch.utils.data import DataLoader, default_collate

import framefeed as ff
from bench.harness import CORES, Result, Rival, afresh, drained, main, race, same
from framefeed.compat import omniloader as compat

SAMPLES, FEW, BATCH = 5120, 768, 32
LABEL = f"Feature folder, batch {BATCH}"


def write(root):
    rng = np.random.default_rng(0)
    for number in range(SAMPLES):
        sample = root / f"clip_{number:06}"
        sample.mkdir(parents=True)
        np.save(sample / "video.npy", rng.random((16, 64), np.float32))
        np.save(sample / "audio.npy", rng.random((32, 16), np.float32))
        np.save(sample / "label.npy", rng.integers(10))
    return root


def our_loader(root):
    return ff.Loader(ff.open_folder(root), BATCH, shuffle=True, device="cpu")


def check(loader, peer, stand_in):
    for number, batch in enumerate(loader):
        if number % 10 == 0:
            indices = batch["frame_index"].tolist()
            theirs = default_collate([peer[i] for i in indices])
            items = default_collate([stand_in[i] for i in indices])
            assert items.pop("key") == theirs.pop("key")
            assert batch.keys() - {"frame_index"} == items.keys() == theirs.keys()
            for key in theirs:
                same(batch[key], theirs[key])
                same(items[key], theirs[key])


def run(folder):
    root = write(folder / "clips")
    loader, peer, stand_in = our_loader(root), NpyFolderDataset(root), compat.NpyFolderDataset(root)
    check(loader, peer, stand_in)

    warnings.filterwarnings("ignore", "This DataLoader will create")
    few = torch.randperm(SAMPLES)[:FEW].tolist()
    peers = {
        count: DataLoader(peer, BATCH, sampler=few, num_workers=count, persistent_workers=count > 0)
        for count in sorted({0, max(1, CORES // 2), CORES, 2 * CORES})
    }
    times = race(
        {
            "ours": drained(afresh(loader), SAMPLES),
            "stand-in": drained(lambda: DataLoader(stand_in, BATCH, sampler=few), FEW),
            **{count: drained(batches.__iter__, FEW) for count, batches in peers.items()},
        },
        rounds=5,
    )
    best = min(peers.keys() - {0}, key=times.get)
    del peers
    against = "omniloader, torch's collate"
    yield Result(LABEL, against, times["ours"], times[0], 30, rival=Rival.PEER)
    yield Result(
        LABEL,
        f"omniloader with its best workers, {best}",
        times["ours"],
        times[best],
        10,
        rival=Rival.PEER,
    )
    yield Result(
        f"{LABEL}, compat class in a DataLoader",
        against,
        times["stand-in"],
        times[0],
        rival=Rival.PEER,
    )

    first = race(
        {
            "ours": drained(lambda: our_loader(root), SAMPLES),
            "theirs": drained(lambda: DataLoader(NpyFolderDataset(root), BATCH, True), SAMPLES),
        },
        rounds=3,
    )
    yield Result(
        f"{LABEL}, first epoch with the header scan", against, *first.values(), rival=Rival.PEER
    )


if __name__ == "__main__":
    main(run)
