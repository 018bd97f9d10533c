"""Diffraction patterns through ff.Loader, beside PtyRAD's MeasDataLoader; shuffled, warm cache.

Batches have 32 frames, and each is compared with PtyRAD's: to 1e-5 of its largest value where it is
resampled, and otherwise exactly. Where it resamples, PtyRAD runs with torch on one thread and on
all of them, and the faster counts. So does the faster of the hand-written loop in the calling
thread and on a thread for each core. The floors run on every core and hand nothing over, and write
to the same few batches of memory again and again.
"""

import ctypes
import subprocess
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import framefeed as ff
from bench.harness import (
    CORES,
    Result,
    Rival,
    afresh,
    drained,
    main,
    map_on_threads,
    on_every_core,
    race,
    same,
    torch_threads,
)

BATCH = 32


def shuffled(frames):
    return torch.randperm(frames).split(BATCH)


def floor(frames, frame_bytes, source=None):
    """Writing the output into four batches' worth of memory, after reading any `source`."""
    buffers = np.ones((4, BATCH, frame_bytes), np.uint8)

    def work(core):
        numbers = range(core, frames // BATCH, CORES)
        for number in numbers:
            if source is not None:
                source[number * BATCH : (number + 1) * BATCH].view(np.uint64).max()
            buffers[number % 4].fill(number % 256)
        return len(numbers) * BATCH

    return on_every_core(work)


def bare_gather(folder, mapped):
    """A C loop on every core, which copies shuffled frames into one batch's worth of memory."""
    source, built = Path(__file__).with_name("gather.cpp"), folder / "gather.so"
    subprocess.run(["g++", "-O3", "-shared", "-fPIC", source, "-o", built], check=True)
    gather = ctypes.CDLL(built).gather
    gather.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2
    order = np.random.default_rng(0).permutation(len(mapped)).reshape(-1, BATCH)
    buffers = np.ones((CORES, BATCH, *mapped.shape[1:]), mapped.dtype)

    def work(core):
        out, frames = buffers[core].ctypes.data, mapped.ctypes.data
        for picks in order[core::CORES]:
            gather(out, frames, picks.ctypes.data, BATCH, mapped.strides[0])
        return order[core::CORES].size

    work(0)
    assert np.array_equal(buffers[0], mapped[order[::CORES][-1]])
    return on_every_core(work)


def transformed(folder, label, frames, side, dtype, margin, scale, targets=(None, None, None)):
    from ptyrad.io.dataloader import MeasDataLoader

    rng = np.random.default_rng(0)
    scan = (rng.random((frames, side, side), np.float32) * 1000).astype(dtype)
    np.save(path := folder / "scan.npy", scan)
    template = rng.random((side + 2 * margin,) * 2, np.float32)
    window = (margin, margin + side) * 2
    peer = MeasDataLoader(scan, True, "cpu", torch.float32, template, window, (scale, scale))
    ops = ff.Cast(torch.float32), ff.Pad((margin,) * 4, template), ff.Resample(scale, True)
    dataset = ff.open_frames(path).transform("frames", *ops)
    loader = ff.Loader(dataset, BATCH, shuffle=True, device="cpu")
    through_dali = ff.Loader(dataset, BATCH, shuffle=True, device="cpu", backend="dali")
    for batch in chain(loader, through_dali):
        same(batch["frames"], peer[batch["frame_index"]], 1e-5)
    theirs = drained(lambda: (peer[indices] for indices in shuffled(frames)), frames)
    times = race(
        {
            "ours": drained(afresh(loader), frames),
            "dali": drained(afresh(through_dali), frames),
            "peer": theirs,
            "peer, one thread": torch_threads(1)(theirs),
            "floor": floor(frames, batch["frames"][0].nbytes),
            "both": floor(frames, batch["frames"][0].nbytes, scan),
        }
    )
    best = min(times["peer"], times["peer, one thread"])
    yield Result(label, "PtyRAD, preloaded", times["ours"], best, targets[0], rival=Rival.PEER)
    yield Result(
        label,
        "floor: writing the output",
        times["ours"],
        times["floor"],
        targets[1],
        rival=Rival.FLOOR,
    )
    against = "floor: reading the input and writing the output"
    yield Result(label, against, times["ours"], times["both"], targets[2], rival=Rival.FLOOR)
    yield Result(f'{label}, backend="dali"', "the native backend", times["dali"], times["ours"])


class _Batches(torch.utils.data.Dataset):
    def __init__(self, array):
        self.array = array

    def __getitem__(self, indices):
        return torch.from_numpy(self.array[indices.numpy()])


def plain(folder, frames=16_384):
    from ptyrad.io.dataloader import MeasDataLoader

    label = "Plain 64 KB frames, warm"
    np.save(
        path := folder / "plain.npy",
        np.random.default_rng(0).random((frames, 128, 128), np.float32),
    )
    mapped, dataset = np.load(path, mmap_mode="r"), ff.open_frames(path)
    peer = MeasDataLoader(mapped, preload_data=False, device="cpu")
    loader = ff.Loader(dataset, BATCH, shuffle=True, device="cpu")
    through_dali = ff.Loader(dataset, BATCH, shuffle=True, device="cpu", backend="dali")
    workers = DataLoader(
        _Batches(mapped), None, sampler=shuffled(frames), num_workers=CORES, persistent_workers=True
    )
    for batches in (loader, through_dali):
        for batch in batches:
            same(batch["frames"], peer[batch["frame_index"]])
    same(next(iter(workers)), peer[workers.sampler[0]])
    by_hand = _Batches(mapped).__getitem__
    times = race(
        {
            "ours": drained(afresh(loader), frames),
            "dali": drained(afresh(through_dali), frames),
            "peer": drained(lambda: (peer[indices] for indices in shuffled(frames)), frames),
            "workers": drained(lambda: workers, frames),
            "floor": bare_gather(folder, mapped),
            "hand": drained(lambda: map(by_hand, shuffled(frames)), frames),
            "threads": drained(lambda: map_on_threads(by_hand, shuffled(frames)), frames),
        }
    )
    yield Result(label, "PtyRAD's memmap path", times["ours"], times["peer"], 1.3, rival=Rival.PEER)
    against, best = "hand-written NumPy memmap loop", min(times["hand"], times["threads"])
    yield Result(label, against, times["ours"], best, rival=Rival.GENERAL)
    yield Result(
        label,
        f"memmap in a DataLoader, {CORES} workers",
        times["ours"],
        times["workers"],
        rival=Rival.GENERAL,
    )
    yield Result(
        label,
        "floor: a C loop that gathers the frames",
        times["ours"],
        times["floor"],
        1 / 1.2,
        rival=Rival.FLOOR,
    )
    yield Result(f'{label}, backend="dali"', "the native backend", times["dali"], times["ours"])


def run(folder):
    yield from transformed(
        folder, "128² padded to 192², resampled 2x", 2048, 128, "float32", 32, 2.0, (5, 0.5, None)
    )
    yield from transformed(
        folder, "uint16 120² padded to 174², resampled 1.3x", 2048, 120, "uint16", 27, 1.3
    )
    yield from transformed(
        folder,
        "256² padded to 300², resampled 0.6x",
        1024,
        256,
        "float32",
        22,
        0.6,
        (None, None, 0.4),
    )
    yield from plain(folder)


if __name__ == "__main__":
    main(run)
