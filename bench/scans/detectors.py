"""Detector files as their instruments wrote them, in shuffled batches of 32 from the page cache.

Every timed run opens the file and takes one epoch; zarr-python, which is slow, only four batches.
It and TensorStore read a batch at once and frame by frame, and the faster way counts. TensorStore
reads ahead, and RosettaSciIO's array is indexed on every core. All batches are compared with the
frames that were written before the timed rounds.
"""

import logging
import shutil
from functools import partial

import mrcfile
import numpy as np
import tifffile
import torch

import framefeed as ff
from bench.harness import TIE, Result, Rival, drained, evict, main, map_on_threads, race
from support.detector_files import gatan_image, write_gatan, write_merlin

BATCH = 32
READS_AHEAD = 4


def patterns(frames, side):
    """Counted electrons: a bright disc on a faint background."""
    radius = np.hypot(*(np.indices((side, side)) - side / 2))
    mean = np.where(radius < side / 6, 20, 0.3)
    distinct = np.random.default_rng(0).poisson(mean, (128, side, side)).astype(np.uint16)
    scan = distinct[np.arange(frames) % len(distinct)]
    scan[:, 0, 0] = np.arange(frames)
    return scan


def epoch(path, key="frames"):
    with ff.Loader(ff.open(path), BATCH, shuffle=True, seed=0, device="cpu") as loader:
        yield from (batch[key] for batch in loader)


def order_of(path):
    """The loader's shuffle, which the peers follow."""
    return np.array([indices.tolist() for indices in epoch(path, "frame_index")])


def check(batches, scan, order):
    for batch, indices in zip(batches, order, strict=True):
        np.testing.assert_array_equal(batch.numpy(), scan[indices], strict=True)


def from_tensorstore(path, order, by_frame):
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    # This keeps the shards' indexes, and is far too small to keep frames.
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 1 << 20}})
    array = tensorstore.open(spec | {"recheck_cached_data": False}, context=context).result()
    reads = []
    for indices in order:
        view = (
            tensorstore.stack([array[i] for i in indices.tolist()]) if by_frame else array[indices]
        )
        reads.append(view.read())
        if len(reads) > READS_AHEAD:
            yield torch.from_numpy(reads.pop(0).result())
    yield from (torch.from_numpy(read.result()) for read in reads)


def from_zarr(path, order, by_frame):
    import zarr

    array = zarr.open_array(path, mode="r")
    for indices in order:
        frames = (
            np.stack([array[i] for i in indices.tolist()]) if by_frame else array.oindex[indices]
        )
        yield torch.from_numpy(frames)


def sharded_zarr(folder):
    import zarr

    scan, path = patterns(4096, 192), folder / "scan.zarr"
    zarr.create_array(
        path,
        data=scan,
        chunks=(1, 192, 192),
        shards=(256, 192, 192),
        compressors=zarr.codecs.ZstdCodec(level=3),
    )
    order = order_of(path)
    runs = {"ours": (lambda _: epoch(path), order)}
    for by_frame in (False, True):
        runs["TensorStore", by_frame] = partial(from_tensorstore, path, by_frame=by_frame), order
        runs["zarr-python", by_frame] = partial(from_zarr, path, by_frame=by_frame), order[:4]
    for read, part in runs.values():
        check(read(part), scan, part)
    times = race({k: drained(partial(read, part), part.size) for k, (read, part) in runs.items()})
    for peer, target, rival in (
        ("TensorStore", 1 / TIE, Rival.PEER),
        ("zarr-python", 5, Rival.GENERAL),
    ):
        best = min(times[peer, False], times[peer, True])
        label = "Sharded Zarr 3, Zstandard, 192² uint16"
        yield Result(label, peer, times["ours"], best, target, rival=rival)
    shutil.rmtree(path)


def rosetta_array(path):
    """RosettaSciIO's frames, mapped or else read whole. Its Dask arrays are far slower."""
    from rsciio import digitalmicrograph, mrc, quantumdetector, tiff

    if path.suffix == ".mib":
        return quantumdetector.load_mib_data(str(path), return_mmap=True)
    module = {".mrc": mrc, ".tif": tiff, ".dm4": digitalmicrograph}[path.suffix]
    return module.file_reader(str(path))[0]["data"]


def from_rosetta(path, order):
    array = rosetta_array(path)

    def batch(indices):
        return torch.from_numpy(np.ascontiguousarray(array[indices], np.uint16))

    return map_on_threads(batch, order)


def write_dm4(path, scan):
    write_gatan(path, gatan_image(scan, ["", "1/nm", "1/nm"]))


def uncompressed(folder):
    logging.getLogger("rsciio").setLevel(logging.ERROR)
    scan = patterns(2048, 256)
    writers = {
        "Merlin": ("scan.mib", write_merlin),
        "MRC": ("scan.mrc", mrcfile.write),
        "TIFF": ("scan.tif", tifffile.imwrite),
        "dm4": ("scan.dm4", write_dm4),
    }
    for kind, (name, write) in writers.items():
        write(path := folder / name, scan)
        np.save(npy := folder / "scan.npy", scan)
        # The size of a writer's writes decides that of the cache's pages, so both are read anew.
        evict(path, npy)
        for file in (path, npy):
            file.read_bytes()
        order = order_of(npy)
        runs = {
            ".npy": partial(epoch, npy),
            "ours": partial(epoch, path),
            "peer": partial(from_rosetta, path, order),
        }
        for run in runs.values():
            check(run(), scan, order)
        times = race({key: drained(run, len(scan)) for key, run in runs.items()})
        label = f"{kind}, 256² uint16"
        yield Result(label, "the same as .npy", times["ours"], times[".npy"], 0.9)
        yield Result(label, "RosettaSciIO", times["ours"], times["peer"], rival=Rival.PEER)
        path.unlink()


def run(folder):
    yield from sharded_zarr(folder)
    yield from uncompressed(folder)


if __name__ == "__main__":
    main(run)
