"""64³ patches of a 384 x 1024² uint16 Zarr 3 volume in Blosc blocks of 64³, from the page cache.

The volume is three times what framefeed keeps of decoded blocks. Each run opens it and takes 4,096
patches in batches of 16, whose corners may be at any voxel. TensorStore reads the patches of
framefeed's full shuffle straight into their batches. The best counts of 2 and 8 batches in flight,
and of no cache and one as large as framefeed's. The `ff.Blocks` is the one that framefeed advises.
All batches are compared with what was written.
"""

import warnings
from collections import deque
from functools import partial
from itertools import product

import numpy as np
import tensorstore

import framefeed as ff
from bench.harness import Result, Rival, drained, main, race

SHAPE, SIDE, BATCH, PATCHES, ROUNDS = (384, 1024, 1024), 64, 16, 4096, 3
BLOCKS = ff.Blocks(16, 32)
CACHE_BYTES = 256 << 20


def write(path):
    """Write counts that differ from slice to slice, and return them."""
    noise = np.random.default_rng(0).poisson(20, (11, *SHAPE[1:])).astype(np.uint16)
    values = noise[np.arange(SHAPE[0]) % len(noise)]
    values[:, ::16, ::16] = np.arange(SHAPE[0])[:, None, None]
    blosc = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [SIDE] * 3}},
        "codecs": [{"name": "blosc", "configuration": blosc}],
    }
    spec = _spec(path) | {"metadata": metadata, "context": {"file_io_sync": False}}
    tensorstore.open(spec, create=True, dtype="uint16", shape=SHAPE).result().write(values).result()
    return values


def _spec(path):
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}


def ours(path, shuffle):
    """Yield each batch's corners and patches."""
    cubes = ff.open_patches(path, (SIDE,) * 3)
    with ff.Loader(cubes, BATCH, shuffle=shuffle, epoch_size=PATCHES, device="cpu") as loader:
        for batch in loader:
            yield batch["patch_start"].tolist(), batch["frames"].numpy()


def _box(corner):
    return tuple(slice(first, first + SIDE) for first in corner)


def from_tensorstore(path, order, cache_bytes, ahead):
    """Do as `ours`, for the batches of corners in `order`."""
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    array = tensorstore.open(_spec(path) | {"recheck_cached_data": False}, context=context).result()
    reads = deque()
    for corners in order:
        boxes = [array[_box(corner)].translate_to[0] for corner in corners]
        reads.append((corners, tensorstore.stack(boxes).read()))
        if len(reads) >= ahead:
            corners, read = reads.popleft()
            yield corners, read.result()
    yield from ((corners, read.result()) for corners, read in reads)


def checked(batches, values):
    """The corners of each batch."""
    order = []
    for corners, patches in batches:
        assert np.array_equal(patches, [values[_box(corner)] for corner in corners])
        order.append(corners)
    assert len(order) * BATCH == PATCHES
    return order


def run(folder):
    warnings.filterwarnings("ignore", ".* is stored in blocks of shape")
    values = write(path := folder / "a.zarr")
    order = checked(ours(path, True), values)
    checked(ours(path, BLOCKS), values)
    checked(from_tensorstore(path, order, 0, 2), values)
    del values
    epochs = {"full": partial(ours, path, True), "blocks": partial(ours, path, BLOCKS)}
    for options in product((0, CACHE_BYTES), (2, 8)):
        epochs[options] = partial(from_tensorstore, path, order, *options)
    times = race({name: drained(epoch, PATCHES) for name, epoch in epochs.items()}, ROUNDS)
    full, in_blocks, peer = times.pop("full"), times.pop("blocks"), min(times.values())
    label = "64³ of Zarr with 64³ Blosc blocks"
    yield Result(f"{label}, fully shuffled", "TensorStore", full, peer, 1, rival=Rival.PEER)
    yield Result(f"{label}, Blocks(16, 32)", "TensorStore, fully shuffled", in_blocks, peer, 2)
    yield Result(f"{label}, Blocks(16, 32)", "framefeed, fully shuffled", in_blocks, full, 2)


if __name__ == "__main__":
    main(run)
