"""36 KB frames from an S3 server on loopback that adds 30 ms to each request; batches of 32.

The server is the tests' own, and shares the cores with its clients. The obstore loops only fetch,
and drop the bytes; the faster of 32 and 64 threads counts, and for large ranges the best of 16 and
32 threads and of 2.4 and 9.4 MB. Both they and framefeed have open connections, and only a row that
says "first epoch" includes making a loader. LitData reads its own converted copy, with an empty
cache, and with no workers or one for each core, whichever is faster. Its chunks are 8 MB, which did
better than the usual 64. Everything runs in a network namespace that has nothing but loopback.

The full shuffle is the share of one of two ranks, for which obstore makes a request for each frame.
"""

import itertools
import multiprocessing
import shutil
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

import framefeed as ff
from bench.buckets.isolation import isolate
from bench.harness import CORES, Result, Rival, drained, main, race, same
from support.servers import BUCKET, KEY, SECRET
from support.servers.faulty import Server

FRAMES, SHAPE, BATCH, DELAY, ROUNDS = 8192, (96, 96), 32, 0.03, 3
FRAME_BYTES, HEADER_BYTES = 96 * 96 * 4, 128
BLOCKS, RANKS = ff.Blocks(64, 8), 4
LABEL = "36 KB frames from a bucket"


def _values():
    return torch.from_numpy(np.random.default_rng(0).random((FRAMES, *SHAPE), np.float32))


def _epoch(dataset, shuffle, **options):
    with ff.Loader(dataset, BATCH, shuffle=shuffle, device="cpu", **options) as loader:
        yield from loader


def _checked(batches, values):
    """The frames' numbers."""
    numbers = []
    for batch in batches:
        same(batch["frames"], values[batch["frame_index"]])
        numbers += batch["frame_index"].tolist()
    return numbers


def _bare_loops(server, values, firsts, frames_each, thread_counts):
    """Contenders that fetch `frames_each` frames from each of `firsts`, and drop them."""
    from obstore.store import S3Store

    store = S3Store(BUCKET, config=server.options, client_options={"allow_http": True})

    def get(first):
        start = HEADER_BYTES + first * FRAME_BYTES
        return store.get(
            "a.npy", options={"range": (start, start + frames_each * FRAME_BYTES)}
        ).bytes()

    def loop(pool):
        return sum(pool.map(lambda first: len(get(first)), firsts)) // FRAME_BYTES

    assert bytes(get(firsts[0])) == values[firsts[0] :][:frames_each].numpy().tobytes()
    return {
        ("obstore", frames_each, count): partial(loop, ThreadPoolExecutor(count))
        for count in thread_counts
    }


def _best(times, name):
    return min(time for key, time in times.items() if key[0] == name)


def shuffled(server, dataset, values):
    loader = ff.Loader(dataset, BATCH, shuffle=True, device="cpu", rank=0, world_size=2)
    order = _checked(loader, values)
    contenders = _bare_loops(server, values, order, 1, (32, 64))
    times = race(
        {("ours",): drained(loader.__iter__, len(order)), **contenders},
        ROUNDS,
        before=partial(loader.set_epoch, 0),
    )
    label, bare = f"{LABEL}, fully shuffled", _best(times, "obstore")
    yield Result(label, "obstore, the same ranges", times["ours",], bare, 0.9, rival=Rival.FLOOR)


def _convert(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_bytes=8 << 20)
    for number, frame in enumerate(_values()):
        cache[number] = {"frames": frame, "frame_index": number}
    cache.done()
    cache.merge()


def _litdata_epoch(address, endpoint, cache, workers, check=False):
    import litdata

    # It has no option for a server without TLS, and would otherwise lose its faster client.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    keys = {"endpoint_url": endpoint, "aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    options = {"storage_options": keys, "shuffle": True, "max_pre_download": 8, "batch_decode": 0}
    dataset = litdata.StreamingDataset(address, tempfile.mkdtemp(dir=cache), **options)
    forked = {"multiprocessing_context": "fork"} if workers else {}
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers, **forked)
    if check:
        assert sorted(_checked(loader, _values())) == list(range(FRAMES))
        return FRAMES
    return drained(lambda: loader, FRAMES)()


def _litdata(server, cache, stack):
    """A process for each number of workers: one that has used obstore cannot fork."""
    context = multiprocessing.get_context("spawn")
    processes = {n: stack.enter_context(ProcessPoolExecutor(1, context)) for n in (0, CORES)}
    (copy := server.folder / "litdata").mkdir()
    processes[0].submit(_convert, copy).result()
    epoch = partial(_litdata_epoch, server.s3(copy.name), server.endpoint, cache)
    processes[0].submit(epoch, 0, check=True).result()
    return {("litdata", n): partial(_in_process, processes[n], epoch, n) for n in processes}


def _in_process(process, *work):
    return process.submit(*work).result()


def _emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def in_blocks(server, dataset, values, cache):
    epoch = partial(_epoch, dataset, BLOCKS)
    assert sorted(_checked(epoch(), values)) == list(range(FRAMES))
    later = ff.Loader(dataset, BATCH, shuffle=BLOCKS, device="cpu").__iter__
    contenders = {("first",): drained(epoch, FRAMES), ("later",): drained(later, FRAMES)}
    for size in (64, 256):
        contenders |= _bare_loops(server, values, range(0, FRAMES, size), size, (16, 32))
    _emptied(cache)
    with ExitStack() as stack:
        contenders |= _litdata(server, cache, stack)
        times = race(contenders, ROUNDS, before=partial(_emptied, cache))
    label, bare = f"{LABEL}, Blocks(64, 8)", _best(times, "obstore")
    yield Result(label, "obstore, large ranges", times["later",], bare, 0.85, rival=Rival.FLOOR)
    label, peer = f"{label}, first epoch", _best(times, "litdata")
    yield Result(label, "LitData", times["first",], peer, 1, rival=Rival.PEER)


def per_rank(server, dataset, values):
    shuffle = ff.Blocks(BLOCKS.size, BLOCKS.window, per_rank=True)
    server.requests()
    epochs = (_epoch(dataset, shuffle, rank=rank, world_size=RANKS) for rank in range(RANKS))
    assert sorted(_checked(itertools.chain(*epochs), values)) == list(range(FRAMES))
    fetched = sum(request.nbytes for request in server.requests())
    label = f"Bytes fetched by {RANKS} ranks with per_rank"
    yield Result(label, "the data", fetched / 1e6, FRAMES * FRAME_BYTES / 1e6, 1 / 1.1, "MB")


def cached(server, dataset, values, cache):
    _emptied(cache)
    _checked(_epoch(dataset, BLOCKS, cache=cache), values)
    datasets = {"cache": dataset, "local": ff.open_frames(server.folder / "a.npy")}
    loaders = {
        name: ff.Loader(data, BATCH, shuffle=True, device="cpu", cache=cache)
        for name, data in datasets.items()
    }
    server.requests()
    _checked(loaders["cache"], values)

    def restart():
        for loader in loaders.values():
            loader.set_epoch(0)  # Or else the local one would begin its epoch outside the timing.

    contenders = {name: drained(loader.__iter__, FRAMES) for name, loader in loaders.items()}
    times = race(contenders, before=restart)
    assert not server.requests()
    label = f"{LABEL}, shuffled, from the node's cache with no request"
    yield Result(label, "a warm local file", times["cache"], times["local"], 0.5)


def run(folder):
    warnings.filterwarnings("ignore", "This shuffle's requests")
    with Server(folder / "served", delay=DELAY) as server:
        np.save(server.folder / "a.npy", (values := _values()).numpy())
        dataset = ff.open_frames(server.s3("a.npy"), storage_options=server.options)
        yield from shuffled(server, dataset, values)
        yield from in_blocks(server, dataset, values, folder / "cache")
        yield from per_rank(server, dataset, values)
        yield from cached(server, dataset, values, folder / "cache")


if __name__ == "__main__":
    isolate(__spec__.name)
    main(run)
