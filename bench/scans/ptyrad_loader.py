"""framefeed's MeasDataLoader beside PtyRAD's, called one shuffled batch of 32 at a time.

Both get the same arguments and the same int64 tensors of indices, as in PtyRAD's solver, so nothing
is prefetched. PtyRAD has its scan preloaded as float32. framefeed has either the same array or only
the path of a file in the page cache. Every batch is compared before the interleaved, timed rounds.
PtyRAD runs with torch on one thread and on all of them, and the faster counts.
"""

from functools import partial

import numpy as np
import torch

from bench.harness import Result, Rival, drained, main, race, same, torch_threads
from framefeed.compat.ptyrad import MeasDataLoader

BATCH = 32


def compare(folder, label, shape, dtype, target, margin=0, scale=None):
    from ptyrad.io import dataloader

    rng, (frames, side, _) = np.random.default_rng(0), shape
    scan = (rng.random(shape, np.float32) * 1000).astype(dtype)
    np.save(path := folder / "scan.npy", scan)
    options = {"device": "cpu", "meas_scale_factors": scale and (scale, scale)}
    if margin:
        options["meas_padded"] = rng.random((1, *[side + 2 * margin] * 2), np.float32)
        options["meas_padded_idx"] = (margin, margin + side) * 2
    loaders = {
        "peer": dataloader.MeasDataLoader(scan, **options),
        "from an array": MeasDataLoader(scan, **options),
        "from the file": MeasDataLoader(path, **options),
    }
    batches = torch.randperm(frames, generator=torch.Generator().manual_seed(0)).split(BATCH)
    with torch_threads(1):
        for indices in batches:
            expected, *results = (loader[indices] for loader in loaders.values())
            for result in results:
                same(result, expected, 1e-5 if scale else 0)
    contenders = {
        name: drained(partial(map, loader.__getitem__, batches), frames)
        for name, loader in loaders.items()
    }
    contenders["peer, one thread"] = torch_threads(1)(contenders["peer"])
    times = race(contenders, rounds=5)
    theirs = min(times.pop("peer"), times.pop("peer, one thread"))
    for name, ours in times.items():
        yield Result(
            f"MeasDataLoader {name}, {label}",
            "PtyRAD, preloaded",
            ours,
            theirs,
            target,
            rival=Rival.PEER,
        )
    path.unlink()


def run(folder):
    usual, odd = (512, 128, 128), (512, 120, 120)
    yield from compare(folder, "128² padded to 192², resampled 2x", usual, "float32", 3, 32, 2.0)
    yield from compare(
        folder, "uint16 120² padded to 174², resampled 1.3x", odd, "uint16", None, 27, 1.3
    )
    yield from compare(folder, "plain 128²", (4096, 128, 128), "float32", 1)
    yield from compare(folder, "plain uint16 120²", (4096, 120, 120), "uint16", None)


if __name__ == "__main__":
    main(run)
