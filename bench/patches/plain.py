"""Shuffled patches of uncompressed files, beside the loops that people write for them.

Every contender makes the same batches, from a warm page cache unless a row says cold, and the first
is compared. A peer's loop runs in the calling process, on a thread for each core, and for the first
128 batches in a DataLoader with a worker for each; the fastest counts. h5py reads straight into the
batch by its low-level API. DALI's reader maps the file, is given the corners, and casts on its own
threads.

Windows are 5 steps of 256 x 256 float32. The 4 channels of 20 are taken at two steps of 128 x 256.
Cubes come from 384 x 1024 x 1024 uint16, and tokens from 512 MiB of uint16. Batches have 8 patches,
or 64 of tokens. Bytes read are the kernel's count under `io="pread"`, and are fewer than those
wanted where windows overlap. In the cold rows the file is dropped from the page cache, each
contender opens it anew and reads one batch, and the bytes are those that the process has had from
the disk. With 16 cubes, a memmap's read-ahead has covered most of this small volume, so later cubes
cost it less than in a large one.

Ten billion patches are the windows of a sparse file, in a new process whose kernels are compiled;
memory is its anonymous memory after 100 batches.
"""

import multiprocessing
import resource
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import DataLoader

import framefeed as ff
from bench.harness import (
    CORES,
    TIE,
    Result,
    Rival,
    afresh,
    anonymous_bytes,
    drained,
    evict,
    main,
    on_every_core,
    race,
    same,
)

CUBE, CHANNELS, TOKENS = 64, [0, 3, 5, 7], 1025
WORKER_BATCHES = 128  # Handing each over takes workers so long that more would only cost time.


class Batches:
    """A peer's batches as a torch dataset. `opened()` gives a function from corners to a batch."""

    def __init__(self, opened, corners):
        self._opened, self._corners, self._read = opened, corners, None

    def __len__(self):
        return len(self._corners)

    def __getitem__(self, number):
        self._read = self._read or self._opened()  # Each worker opens the file for itself.
        return torch.from_numpy(self._read(self._corners[number]))


def peer_contenders(opened, corners):
    """The three ways to run a peer's loop."""
    count, own = sum(map(len, corners)), Batches(opened, corners)
    some = corners[:WORKER_BATCHES]
    workers = DataLoader(Batches(opened, some), None, num_workers=CORES, persistent_workers=True)

    def share(core):
        deque(map(own.__getitem__, range(core, len(own), CORES)), maxlen=1)
        return sum(map(len, corners[core::CORES]))

    return {
        "alone": drained(lambda: map(own.__getitem__, range(len(own))), count),
        "threads": on_every_core(share),
        "workers": drained(workers.__iter__, sum(map(len, some))),
    }


def compared(label, dataset, batch_size, patches, peers, others=()):
    """Race the first `patches` of a shuffle against `peers`, a dict of name to loop and target.

    Each of `others` takes the corners and the first batch, and gives a name, a contender and a
    target.
    """
    options = {"shuffle": True, "epoch_size": patches, "device": "cpu"}
    with ff.Loader(dataset, batch_size, **options) as loader:
        first = next(afresh(loader)())["frames"]
        corners = [batch["patch_start"].numpy().copy() for batch in afresh(loader)()]
        contenders, targets = {"ours": drained(afresh(loader), patches)}, {}
        for name, (opened, targets[name]) in peers.items():
            same(first, Batches(opened, corners)[0])
            contenders |= {(name, way): w for way, w in peer_contenders(opened, corners).items()}
        for other in others:
            name, contenders[name, ""], targets[name] = other(corners, first)
        times = race(contenders, 5)
    for name, target in targets.items():
        best = min(time for key, time in times.items() if key[0] == name)
        yield Result(label, name, times["ours"], best, target, "µs/patch", Rival.PEER)


def bytes_fetched():
    """Return what this process has had from all its calls to read, as the kernel counts it."""
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])


def bytes_read(label, dataset, patches):
    options = {"shuffle": True, "epoch_size": patches, "io": "pread", "device": "cpu"}
    with ff.Loader(dataset, 4, **options) as loader:
        *_, last = loader  # The first epoch also reads compiled code.
        wanted = last["frames"][0].nbytes
        before = bytes_fetched()
        deque(afresh(loader)(), maxlen=0)
        read = (bytes_fetched() - before) / patches
    return Result(f"{label}, bytes read", "those wanted", read / 1e3, wanted / 1e3, 1 / 1.1, "kB")


def h5py_loop(path, steps, channels):
    """Read each patch with one call of h5py's low-level API, which beats its `read_direct`."""
    array = h5py.File(path)["x"]
    shape = array.shape[1:] if channels is None else (len(channels), *array.shape[2:])
    in_memory = h5py.h5s.create_simple((steps, *shape))

    def read(corners):
        batch, in_file = np.empty((len(corners), steps, *shape), np.float32), array.id.get_space()
        for patch, (start,) in zip(batch, corners.tolist(), strict=True):
            if channels is None:
                in_file.select_hyperslab((start, 0, 0), patch.shape)
            else:
                in_file.select_none()
                for channel in channels:
                    slab = (start, channel, 0, 0), (steps, 1, *shape[1:])
                    in_file.select_hyperslab(*slab, op=h5py.h5s.SELECT_OR)
            array.id.read(in_memory, in_file, patch)
        return batch

    return read


def windows(folder, label, shape, steps, channels, target):
    with h5py.File(path := folder / f"{steps}.h5", "w") as file:
        file["x"] = np.random.default_rng(0).random(shape, np.float32)
    select = channels and np.s_[:, channels]
    dataset = ff.open_patches(path, (steps,), select=select)
    peers = {"h5py": (partial(h5py_loop, path, steps, channels), target)}
    yield from compared(label, dataset, 8, 1024, peers)
    yield bytes_read(label, dataset, 64)
    path.unlink()


def memmap_cubes(path):
    volume = np.asarray(np.load(path, mmap_mode="r"))

    def read(corners):
        batch = np.empty((len(corners), CUBE, CUBE, CUBE), np.float32)
        for patch, (z, y, x) in zip(batch, corners.tolist(), strict=True):
            patch[...] = volume[z : z + CUBE, y : y + CUBE, x : x + CUBE]
        return batch

    return read


def dali_cubes(path, corners, first):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=len(corners[0]), num_threads=CORES, device_id=None)
    def cubes():
        start = fn.external_source([list(batch.astype("i4")) for batch in corners], cycle=True)
        region = fn.readers.numpy(
            files=[str(path)], roi_start=start, roi_shape=[CUBE] * 3, cache_header_information=True
        )
        return fn.cast(region, dtype=types.FLOAT)

    pipeline = cubes()
    same(first, torch.from_numpy(np.array(pipeline.run()[0].as_tensor())))
    count = sum(map(len, corners))
    return "DALI's NumPy reader", drained(lambda: (pipeline.run() for _ in corners), count), 4


def as_float_cubes(path):
    return ff.open_patches(path, (CUBE,) * 3).transform("frames", ff.Cast("float32"))


def cold_cubes(path, count):
    whole = ff.open_patches(path, (CUBE,) * 3)
    picks = np.random.default_rng(0).integers(len(whole), size=count)
    corners = whole.subset(picks).read("patch_start").numpy()
    from_disk, batches = {}, {}

    def ours():
        with ff.Feed(as_float_cubes(path), device="cpu") as feed:
            return feed.load_batches([picks])[0]["frames"]

    def counted(name, work):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        batches[name] = work()
        from_disk[name] = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
        return count

    ways = {"ours": ours, "memmap": lambda: torch.from_numpy(memmap_cubes(path)(corners))}
    contenders = {name: partial(counted, name, work) for name, work in ways.items()}
    times = race(contenders, 3, partial(evict, path))
    same(batches["ours"], batches["memmap"])
    label = f"64³ of uint16, {count} cold ones"
    ours_mb, theirs_mb = (nbytes / count / 1e6 for nbytes in from_disk.values())
    yield Result(f"{label}, from disk", "a memmap loop", ours_mb, theirs_mb, 5, "MB/patch")
    yield Result(label, "a memmap loop", times["ours"], times["memmap"], None, "µs/patch")


def cubes(folder):
    block = np.random.default_rng(0).integers(0, 1 << 15, (32, 1024, 1024), np.uint16)
    with open(path := folder / "volume.npy", "wb") as stream:
        header = {"descr": "<u2", "fortran_order": False, "shape": (384, 1024, 1024)}
        np.lib.format.write_array_header_1_0(stream, header)
        for number in range(384 // len(block)):
            stream.write((block + number).data)
    for count in (4, 16):  # First, since pages that are mapped cannot be dropped.
        yield from cold_cubes(path, count)
    peers = {"a memmap loop": (partial(memmap_cubes, path), 2)}
    label = "64³ of uint16, to float32"
    yield from compared(label, as_float_cubes(path), 8, 1024, peers, [partial(dali_cubes, path)])
    path.unlink()


def token_loop(path):
    data = np.asarray(np.memmap(path, np.uint16, "r"))

    def read(corners):
        batch = np.empty((len(corners), TOKENS), np.int64)
        for row, start in enumerate(corners[:, 0].tolist()):
            batch[row] = data[start : start + TOKENS]
        return batch

    return read


def nanogpt_loop(path):
    data = np.memmap(path, np.uint16, "r")

    def read(corners):
        crops = (data[start : start + TOKENS].astype(np.int64) for start in corners[:, 0].tolist())
        return torch.stack(list(map(torch.from_numpy, crops))).numpy()

    return read


def token_index(path):
    crops = sliding_window_view(np.asarray(np.memmap(path, np.uint16, "r")), TOKENS)
    return lambda corners: crops[corners[:, 0]].astype(np.int64)


def tokens(folder):
    np.random.default_rng(0).integers(0, 50_000, 1 << 28, np.uint16).tofile(
        path := folder / "t.bin"
    )
    dataset = ff.open_patches(ff.Raw(path, "uint16", ()), (TOKENS,))
    peers = {
        "a memmap loop, as in nanoGPT": (partial(nanogpt_loop, path), 5),
        "a memmap loop that fills its batch": (partial(token_loop, path), 5),
        "vectorised NumPy": (partial(token_index, path), 1 / TIE),
    }
    label = "1,025 tokens, to int64"
    yield from compared(label, dataset.transform("frames", ff.Cast("int64")), 64, 1 << 17, peers)
    path.unlink()


def start_up(path):
    """The seconds from opening to the first batch, and the MB in use after some more."""
    began = time.perf_counter()
    dataset = ff.open_patches(ff.Raw(path, "uint8", ()), (64,))
    with ff.Loader(dataset, 8, shuffle=True, device="cpu") as loader:
        batches = iter(loader)
        next(batches)
        seconds = time.perf_counter() - began
        deque(islice(batches, 100), maxlen=0)
        return seconds, anonymous_bytes() / 1e6


def ten_billion(folder):
    few, many = folder / "few.bin", folder / "many.bin"
    for path, patches in ((few, 1000), (many, 10**10)):
        with open(path, "wb") as stream:
            stream.truncate(patches + 63)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        _, (_, small), (seconds, large) = pool.map(start_up, (few, few, many))
    yield Result("Ten billion patches, first batch", "the limit", seconds, 1, 1, "s")
    yield Result("Ten billion patches, memory", "a thousand", large, small, 1 / TIE, "MB")


def run(folder):
    torch.set_num_threads(1)
    yield from windows(folder, "Windows of 5 steps", (2048, 256, 256), 5, None, 2.5)
    yield from windows(folder, "4 channels of 20", (256, 20, 128, 256), 2, CHANNELS, 2)
    yield from cubes(folder)
    yield from tokens(folder)
    yield from ten_billion(folder)


if __name__ == "__main__":
    main(run)
