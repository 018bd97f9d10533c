"""Windows of 3 time steps from Zarr 3, on an S3 server on loopback that adds 30 ms to each request.

The array has 4,096 steps of 4 x 64 x 128 float32, in Blosc blocks of 8 steps. That is twice what
framefeed keeps of decoded blocks, whereas insitubatch keeps them all. It shuffles the blocks and
mixes the windows of 16 at a time, so framefeed has `ff.Blocks(8, 16)`. Each run opens the array and
takes one epoch in batches of 32. insitubatch gives each step as an array of its own, and is not
charged for stacking them; the best of 32, 64 and 128 requests in flight counts. Every window of
both is compared with what was written. The server is the tests' own, and shares the cores with its
clients. Everything runs in a network namespace that has nothing but loopback.
"""

from functools import partial

import numpy as np

import framefeed as ff
from bench.buckets.isolation import isolate
from bench.harness import Result, Rival, drained, main, race
from bench.hosts import hosts_python
from support.servers.faulty import Server

STEPS, FIELD, BLOCK_STEPS, WINDOW = 4096, (4, 64, 128), 8, 3
BATCH, MIXED_BLOCKS, DELAY, ROUNDS = 32, 16, 0.03, 3
WINDOWS = STEPS - WINDOW + 1


def write(path):
    """Write noisy fields with 12 significant bits, as packed weather has, and return them."""
    import zarr

    noise = np.random.default_rng(0).normal(0, 256, (251, *FIELD)).round().astype(np.float32)
    values = noise[np.arange(STEPS) % len(noise)]
    values[:, 0, 0, 0] = np.arange(STEPS)
    codec = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    group = zarr.open_group(path, mode="w")
    group.create_array("x", data=values, chunks=(BLOCK_STEPS, *FIELD), compressors=codec)
    return values


def ours(server):
    """Yield each batch's first steps, and its values at each step of the window."""
    windows = ff.open_patches(server.s3("a.zarr#x"), (WINDOW,), storage_options=server.options)
    shuffle = ff.Blocks(BLOCK_STEPS, MIXED_BLOCKS)
    with ff.Loader(windows, BATCH, shuffle=shuffle, device="cpu") as loader:
        for batch in loader:
            yield batch["patch_start"][:, 0].numpy(), batch["frames"].numpy().swapaxes(0, 1)


def theirs(server, in_flight):
    """Do as `ours`, with insitubatch."""
    from insitubatch import InSituDataset, obstore_store, open_geometries, split_by_chunk

    options = {"config": server.options, "client_options": {"allow_http": True}}
    store = obstore_store(server.s3("a.zarr"), **options)
    (geometry,) = open_geometries(store, variables=["x"]).values()
    steps = {str(step): geometry.shift(step) for step in range(WINDOW)}
    dataset = InSituDataset(
        store,
        split_by_chunk(geometry, fractions=(1, 0, 0)),
        steps,
        batch_size=BATCH,
        block_chunks=MIXED_BLOCKS,
        max_inflight=in_flight,
    )
    for batch in dataset.train:
        yield batch.sample_indices, [batch.arrays[step] for step in steps]
    dataset.close()


def check(batches, values):
    seen = []
    for starts, steps in batches:
        assert all(np.array_equal(steps[step], values[starts + step]) for step in range(WINDOW))
        seen += starts.tolist()
    assert sorted(seen) == list(range(WINDOWS))


def run(folder):
    with Server(folder / "served", delay=DELAY) as server:
        values = write(server.folder / "a.zarr")
        check(ours(server), values)
        check(theirs(server, 32), values)
        del values
        epochs = {count: partial(theirs, server, count) for count in (32, 64, 128)}
        epochs["ours"] = partial(ours, server)
        times = race({name: drained(epoch, WINDOWS) for name, epoch in epochs.items()}, ROUNDS)
    label = "Time windows of Zarr from a bucket, Blocks(8, 16), first epoch"
    yield Result(label, "insitubatch", times.pop("ours"), min(times.values()), 1, rival=Rival.PEER)


if __name__ == "__main__":
    isolate(__spec__.name, hosts_python())
    main(run)
