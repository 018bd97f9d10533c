"""Scans that are not in memory: shuffled 64 KB frames, in batches of 32.

Cold: before every run the 1 GB file is dropped from the page cache, and each contender opens it
anew and reads the same 2,048 frames. Reading only an eighth stands for a scan much larger than
memory, where the neighbours that the kernel reads ahead for a memmap are gone before their turn.
The read loops run on 1, 4 and 16 threads, and the fastest counts. So short a run also pays for
opening the file and for first touching the loader's buffers, so a second reads 16,384 frames of a
10 GB file.

Ten times the frames: a new process streams one epoch of a 1 GB or 10 GB scan, padded and resampled,
and notes its anonymous memory above the imports after every batch. Time per frame is measured on
equally many frames of each file: the start of an epoch whose frames are in the page cache, and
2,048 cold ones.
"""

import mmap
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice, product

import numpy as np
import torch

import framefeed as ff
from bench.harness import (
    Result,
    Rival,
    anonymous_bytes,
    drained,
    evict,
    main,
    race,
    same,
    torch_threads,
)
from framefeed.compat.ptyrad import MeasDataLoader

BATCH, SIDE, FRAMES, COLD_FRAMES = 32, 128, 16_384, 2048
WARM_FRAMES, BLOCK, THREADS = 4096, 1024, (1, 4, 16)
WAYS = {"buffered": 0, "O_DIRECT": os.O_DIRECT}
OPS = ff.Pad((32, 32, 32, 32)), ff.Resample(2, conserve_intensity=True)


def write_scan(path, frames):
    """Random frames, each with its own number in its first pixel."""
    block = np.random.default_rng(0).random((BLOCK, SIDE, SIDE), np.float32)
    with open(path, "wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (frames, SIDE, SIDE)}
        np.lib.format.write_array_header_1_0(stream, header)
        for first in range(0, frames, BLOCK):
            block[:, 0, 0] = np.arange(first, first + BLOCK)
            stream.write(block.data)
    return path


def some_of(frames, count=COLD_FRAMES):
    return torch.randperm(frames, generator=torch.Generator().manual_seed(0))[:count]


def batches(path, *ops, picks=None):
    """A shuffled epoch of the file, or else exactly these frames: prefetching adds no others."""
    dataset = ff.open_frames(path).transform("frames", *ops)
    dataset = dataset if picks is None else dataset.subset(picks)
    with ff.Loader(dataset, BATCH, shuffle=picks is None, device="cpu") as loader:
        yield from loader


def check_numbers(path, picks):
    numbers = [batch["frames"][:, 0, 0].long() for batch in batches(path, picks=picks)]
    same(torch.cat(numbers), picks)


def only_read(path, picks, threads, flags):
    """The same bytes into one buffer for each thread. Buffered reads announce each batch first."""
    size = SIDE * SIDE * 4
    offsets = path.stat().st_size % size + picks * size
    if flags:
        offsets, size = offsets & -mmap.PAGESIZE, size + mmap.PAGESIZE

    def read(share):
        buffer = mmap.mmap(-1, size)
        for batch in offsets.view(-1, BATCH)[share::threads].tolist():
            for offset in () if flags else batch:
                os.posix_fadvise(file, offset, size, os.POSIX_FADV_WILLNEED)
            for offset in batch:
                os.preadv(file, [buffer], offset)

    file = os.open(path, os.O_RDONLY | flags)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    os.close(file)
    return len(picks)


def read_loops(path, picks):
    return {
        (way, threads): partial(only_read, path, picks, threads, WAYS[way])
        for way, threads in product(WAYS, THREADS)
    }


def beside_read_loops(label, times):
    for way in WAYS:
        best = min(times[way, threads] for threads in THREADS)
        against = f"floor: the best {way} read loop"
        yield Result(label, against, times["Loader"], best, 0.9, rival=Rival.FLOOR)


def cold(path):
    from ptyrad.io import dataloader

    picks = some_of(FRAMES)

    def peer():
        loader = dataloader.MeasDataLoader(np.load(path, mmap_mode="r"), False, "cpu")
        return map(loader.__getitem__, picks.split(BATCH))

    def stand_in():
        return map(MeasDataLoader(path, False, "cpu").__getitem__, picks.split(BATCH))

    loader = partial(batches, path, picks=picks)
    with torch_threads(1):
        for theirs, ours, batch in zip(peer(), stand_in(), loader(), strict=True):
            same(ours, theirs)
            same(batch["frames"], theirs)
    contenders = {"peer": peer, "MeasDataLoader": stand_in, "Loader": loader}
    contenders = {name: drained(work, COLD_FRAMES) for name, work in contenders.items()}
    times = race(contenders | read_loops(path, picks), 5, partial(evict, path))
    label = "Plain 64 KB frames, cold"
    yield Result(label, "PtyRAD's memmap path", times["Loader"], times["peer"], 7, rival=Rival.PEER)
    yield from beside_read_loops(label, times)
    label = "MeasDataLoader, plain 64 KB frames, cold"
    yield Result(
        label, "PtyRAD's memmap path", times["MeasDataLoader"], times["peer"], 5, rival=Rival.PEER
    )


def cold_for_longer(large):
    picks = some_of(10 * FRAMES, FRAMES)
    check_numbers(large, picks)
    ours = {"Loader": drained(partial(batches, large, picks=picks), FRAMES)}
    times = race(ours | read_loops(large, picks), 3, partial(evict, large))
    yield from beside_read_loops(f"Plain 64 KB frames, cold, {FRAMES:,} of them", times)


def megabytes_to_stream(path, frames):
    before, most, seen = anonymous_bytes(), 0, torch.zeros(frames, dtype=torch.bool)
    for batch in batches(path, *OPS):
        most = max(most, anonymous_bytes())
        seen[batch["frame_index"]] = True
    assert seen.all()
    return (most - before) / 1e6


def ten_times(usual, large):
    picks = {usual: some_of(FRAMES), large: some_of(10 * FRAMES)}
    check_numbers(large, picks[large])

    def opening(path):
        return islice(batches(path, *OPS), WARM_FRAMES // BATCH)

    label = "A 10 GB scan, padded and resampled"
    times = race({path: drained(partial(opening, path), WARM_FRAMES) for path in picks}, 5)
    yield Result(f"{label}, warm", "a 1 GB scan", times[large], times[usual], 1 / 1.2)
    contenders = {
        path: drained(partial(batches, path, *OPS, picks=picks[path]), COLD_FRAMES)
        for path in picks
    }
    times = race(contenders, 5, partial(evict, usual, large))
    yield Result(f"{label}, cold", "a 1 GB scan", times[large], times[usual], 1 / 1.2)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        small, big = pool.map(megabytes_to_stream, (usual, large), (FRAMES, 10 * FRAMES))
    yield Result(f"{label}, anonymous memory", "a 1 GB scan", big, small, 1 / 1.2, "MB")
    yield Result(f"{label}, anonymous memory", "the limit", big, 500, 1, "MB")


def run(folder):
    usual, large = folder / "usual.npy", folder / "large.npy"
    try:
        yield from cold(write_scan(usual, FRAMES))
        yield from ten_times(usual, write_scan(large, 10 * FRAMES))
        yield from cold_for_longer(large)
    finally:
        usual.unlink(missing_ok=True)
        large.unlink(missing_ok=True)


if __name__ == "__main__":
    main(run)
