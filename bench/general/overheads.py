"""What surrounds the kernels: ordering, block shuffles on a cold file, waiting, starting, growing.

The frames are those of the 192-atom workload unless a row says otherwise. Start-up times are of new
processes, counted from after `import torch`, with Python's bytecode in place as pip leaves it. The
training step is a sleep that frees the cores, as a step on a GPU does.

Waiting is all the loop's time outside its steps, as a median over epochs from the third on. That
includes freeing the batch before, which `stats.wait_seconds` cannot see. The one small batch has 32
frames of 2.3 KB, and its epochs follow each other with no step.
"""

import compileall
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import framefeed as ff
from bench.deepmd import water
from bench.harness import Result, afresh, drained, evict, main, race, same
from framefeed.loading.chunking import ShareCutter
from framefeed.loading.placement import get_placement
from framefeed.order.share import Share

_START = """
import sys, time
import torch
began = time.perf_counter()
import framefeed as ff
from bench.harness import anonymous_bytes
before = anonymous_bytes()
dataset = {dataset}
batches = iter(ff.Loader(dataset, 32, shuffle=True, device="cpu"))
next(batches)
print(time.perf_counter() - began)
for _ in zip(range({steps}), batches):
    pass
print((anonymous_bytes() - before) / 1e6)
"""


def _fresh(dataset, steps=0, cache=None):
    """The seconds to the first batch in a new process, and its megabytes after `steps` more."""
    environment = {**os.environ, **({"NUMBA_CACHE_DIR": str(cache)} if cache else {})}
    command = [sys.executable, "-c", _START.format(dataset=dataset, steps=steps)]
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    return tuple(map(float, output.split()))


def _loader(system):
    return ff.Loader(ff.open_deepmd(system, fields=water.LABELS), 32, shuffle=True, device="cpu")


def ordering(system):
    loader = _loader(system)

    def order_alone():
        engine, schedule = get_placement(loader).engine, loader._schedule
        share = Share(schedule[0], loader._shard(), 0)
        cutter = ShareCutter(engine, schedule, 0, share, is_head_start=False)
        frames, steps = 0, range(0)
        while chunk := cutter.cut(steps):
            frames, steps = frames + len(chunk.make_request().frames), chunk.steps
        return frames

    whole = drained(afresh(loader), water.FRAMES)
    times = race({"all": whole, "order": order_alone})
    yield Result("Working out the order", "the whole load", times["order"], times["all"], 20)


def _waits(loader, step, epochs):
    """The percentage of the time spent waiting: timed around the loop's step, and by `stats`.

    The first includes freeing the batch before. Both are medians over epochs that follow each
    other, from the third on: the first two have no head start.
    """
    outside, counted = [], []
    for _ in range(2 + epochs):
        counted_before, waited, owed = loader.stats.wait_seconds, 0.0, 0.0
        began = asked = time.perf_counter()
        for _batch in loader:
            given = time.perf_counter()
            waited += given - asked
            # A step that is shorter than a sleep can be is slept in lumps.
            owed += step
            if owed > 1e-3:
                time.sleep(owed)
                owed -= time.perf_counter() - given
            asked = time.perf_counter()
        ended = time.perf_counter()
        outside.append(100 * (waited + ended - asked) / (ended - began))
        counted.append(100 * (loader.stats.wait_seconds - counted_before) / (ended - began))
    return statistics.median(outside[2:]), statistics.median(counted[2:])


def waiting_in_short_epochs(folder):
    rng = np.random.default_rng(0)
    np.save(path := folder / "patterns.npy", rng.random((20 * 32, 128, 128), np.float32))
    ops = ff.Pad((32,) * 4, rng.random((192, 192), np.float32)), ff.Resample(2, True)
    datasets = {
        "padded and resampled patterns": ff.open_frames(path).transform("frames", *ops),
        "192 atoms": ff.open_deepmd(water.write(folder / "short", 20 * 32), fields=water.LABELS),
    }
    for (name, dataset), step_ms in itertools.product(datasets.items(), (2, 8)):
        with ff.Loader(dataset, 32, shuffle=True, device="cpu") as loader:
            outside, counted = _waits(loader, step_ms / 1000, epochs=15)
        label = f"Waiting beside steps of {step_ms} ms, epochs of 20 batches of {name}"
        yield Result(label, "the limit", outside, 4, 1, "% of the time")
        yield Result("The same by stats.wait_seconds", "from outside", counted, outside, unit="%")
        yield Result("The difference", "the limit", abs(outside - counted), 1, 1, "points")


def waiting(system, frames):
    """Steps of microseconds, beside which even making a batch's tensors shows."""
    loader = _loader(system)
    step = 2 * 32 * race({"alone": drained(afresh(loader), frames)})["alone"] * 1e-6
    outside, counted = _waits(loader, step, epochs=7)
    label = f"Waiting beside a step twice as long as loading, epochs of {frames:,} frames"
    yield Result(label, "the limit", outside, 1, 1, "% of the time")
    yield Result("The same by stats.wait_seconds", "from outside", counted, outside, unit="%")


def one_batch(folder, epochs=200):
    values = np.random.default_rng(0).random((32, 576), np.float32)
    np.save(path := folder / "batch.npy", values)
    with ff.Loader(ff.open_frames(path), 32, shuffle=True, device="cpu") as loader:
        work = drained(lambda: itertools.chain.from_iterable([loader] * epochs), epochs)
        milliseconds = race({"ours": work})["ours"] / 1000
        (batch,) = loader
        same(batch["frames"][batch["frame_index"].argsort()], torch.from_numpy(values))
    yield Result("An epoch of one small batch", "the limit", milliseconds, 0.25, 1, "ms")


def starting(folder, system):
    compileall.compile_dir(Path(ff.__file__).parent, quiet=1)
    np.save(scan := folder / "scan.npy", np.ones((64, 128, 128), np.uint16))
    datasets = {
        "192 atoms": f"ff.open_deepmd({str(system)!r})",
        "pad and resample": f"ff.open({str(scan)!r}).transform('frames', ff.Cast('float32'), "
        "ff.Pad((32,) * 4), ff.Resample(2))",
    }
    for number, (label, dataset) in enumerate(datasets.items()):
        caches = [folder / f"cache{number}-{run}" for run in range(3)]
        first, later = (
            statistics.median(_fresh(dataset, cache=cache)[0] for cache in caches) for _ in range(2)
        )
        yield Result(f"First batch, {label}, kernels to compile", "the limit", first, 5, 1, "s")
        yield Result(f"First batch, {label}", "the limit", later, 1, 1, "s")
    small, large = (f"ff.synthetic({length}, {{'x': 3}})" for length in (10**3, 10**9))
    (_, _), (_, little), *runs = map(_fresh, [small, small, large, large, large])
    seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
    yield Result("First batch of a billion shuffled frames", "the limit", seconds, 1, 1, "s")
    yield Result(
        "Its memory, as it differs from that for a thousand",
        "the limit",
        abs(megabytes - little),
        50,
        1,
        "MB",
    )


def growing(folder, system):
    large = water.write(folder / "large", 10 * water.FRAMES)
    loaders = {1: _loader(system), 10: _loader(large)}
    times = race(
        {n: drained(afresh(loader), n * water.FRAMES) for n, loader in loaders.items()},
        5,
    )
    label = "192 atoms, ten times the frames"
    yield Result(label, f"{water.FRAMES:,} frames", times[10], times[1], 1 / 1.2)
    small, big = (_fresh(f"ff.open_deepmd({str(path)!r})", 10**6)[1] for path in (system, large))
    yield Result(f"{label}, anonymous memory", f"{water.FRAMES:,} frames", big, small, 0.9, "MB")
    yield from waiting(large, 10 * water.FRAMES)
    shutil.rmtree(large)


def blocks(folder, frames=400_000):
    values = np.random.default_rng(0).random((frames, 576), np.float32)
    np.save(path := folder / "small.npy", values)
    dataset, buffer = ff.open_frames(path), bytearray(4 << 20)

    def epoch(shuffle):
        with ff.Loader(dataset, 32, shuffle=shuffle, device="cpu") as loader:
            yield from loader

    def sequential():
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        return frames

    shuffle = ff.Blocks(256, 16)
    for batch in itertools.islice(epoch(shuffle), 0, None, 97):
        same(batch["frames"], torch.from_numpy(values[batch["frame_index"]]))
    contenders = {"blocks": drained(lambda: epoch(shuffle), frames), "read": sequential}
    times = race(contenders, 5, before=lambda: evict(path))
    label = "2.3 KB frames, cold, Blocks(256, 16)"
    yield Result(label, "a sequential read", times["blocks"], times["read"], 0.7)


def run(folder):
    system = water.write(folder / "water")
    yield from ordering(system)
    yield from waiting(system, water.FRAMES)
    yield from waiting_in_short_epochs(folder)
    yield from one_batch(folder)
    yield from starting(folder, system)
    yield from growing(folder, system)
    yield from blocks(folder)


if __name__ == "__main__":
    main(run)
