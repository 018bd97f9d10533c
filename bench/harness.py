"""Interleaved timing, and the results that benchmarks report."""

import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from operator import truediv
from pathlib import Path

import torch

CORES = len(os.sched_getaffinity(0))
TIE = 1.15
"""Runs differ by this factor, so times that are closer count as level."""
RESULTS_VARIABLE = "FRAMEFEED_BENCH_RESULTS"
"""Names a file to save a module's results in."""


class Rival(StrEnum):
    """What a time is set against, as the chart's legend calls it."""

    PEER = "peer at its best"
    GENERAL = "general-purpose loader"
    FLOOR = "floor"


class Median(float):
    """A median time that remembers its rounds."""

    rounds = ()

    @classmethod
    def of(cls, rounds):
        median = cls(statistics.median(rounds))
        median.rounds = rounds
        return median


@dataclass
class Result:
    """One comparison. `ours` and `theirs` are costs in `unit`, so smaller is better."""

    workload: str
    against: str
    ours: float
    theirs: float
    target: float | None = None
    """The least `ratio` that is aimed for."""
    unit: str = "µs/frame"
    rival: Rival | None = None
    """None keeps the result out of the chart, as where framefeed is compared with itself."""
    ratios: list[float] | None = None
    """Of each round, where both costs come from one `race`."""

    def __post_init__(self):
        if isinstance(self.ours, Median) and isinstance(self.theirs, Median):
            if len(self.ours.rounds) == len(self.theirs.rounds):
                self.ratios = list(map(truediv, self.theirs.rounds, self.ours.rounds))

    def range(self, digits=3):
        ends = (min(self.ratios), max(self.ratios)) if self.ratios else ()
        return " to ".join(figure(end, digits) for end in ends)

    @property
    def ratio(self):
        return self.theirs / self.ours if self.ours else float("inf")

    @property
    def verdict(self):
        return "" if self.target is None else "met" if self.ratio >= self.target else "missed"

    def __str__(self):
        goal = "" if self.target is None else f" (target {figure(self.target)}: {self.verdict})"
        spread = f" [{self.range()}]" if self.ratios else ""
        return (
            f"{self.workload}: {figure(self.ours)} {self.unit}; {self.against} "
            f"{figure(self.theirs)}; ratio {figure(self.ratio)}{spread}{goal}"
        )


def figure(number, digits=3):
    """Rounded to significant digits."""
    return f"{float(f'{number:.{digits}g}'):,.10g}"


def race(contenders, rounds=7, before=None):
    """The median microseconds per frame of each contender, over interleaved rounds.

    A contender is a function that does its work and returns how many frames that was. Each runs
    once untimed first. `before` is called ahead of every run, outside the timing.
    """

    def timed(work):
        if before:
            before()
        gc.collect()
        began = time.perf_counter()
        frames = work()
        return (time.perf_counter() - began) / frames * 1e6

    def one_round():
        return {name: timed(work) for name, work in contenders.items()}

    children = set(multiprocessing.active_children())
    one_round()
    if set(multiprocessing.active_children()) - children:
        one_round()  # A peer has forked its workers, so the next write to each page faults.
    times = [one_round() for _ in range(rounds)]
    return {name: Median.of([each[name] for each in times]) for name in contenders}


def drained(batches, frames):
    """A contender that takes every batch of `batches()`, keeping only the last, as a loop does."""

    def work():
        deque(batches(), maxlen=1)
        return frames

    return work


def afresh(loader):
    """A loader's batches, with no head start from the epoch before, which would go untimed."""

    def batches():
        loader.set_epoch(0)
        return iter(loader)

    return batches


def on_every_core(work):
    """A function that runs `work(core)` once for each core, at the same time."""
    pool = ThreadPoolExecutor(CORES)
    return lambda: sum(pool.map(work, range(CORES)))


def map_on_threads(function, items):
    """Yield `function` of each item in order, made a few at a time by a thread for each core."""
    with ThreadPoolExecutor(CORES) as pool:
        for start in range(0, len(items), 2 * CORES):
            yield from pool.map(function, items[start : start + 2 * CORES])


@contextmanager
def torch_threads(count):
    """Give torch this many threads, in a block or in a function that this decorates."""
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def same(ours, theirs, tolerance=0.0):
    """Raise unless two tensors are equal, or within `tolerance` of the largest value."""
    limit = tolerance * float(theirs.abs().max()) if tolerance else 0
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=limit)


def evict(*paths):
    """Drop files from the page cache. Pages that a process has mapped stay."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        with suppress(OSError):  # A read-only file system may refuse, and has nothing to write.
            os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def anonymous_bytes():
    """The memory of this process that no file backs."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024


def main(run):
    """Run one module's benchmarks. Data goes in a temporary folder, under the first argument if
    given."""
    results = []
    with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or [None])[0]) as folder:
        for result in run(Path(folder)):
            print(result, flush=True)
            results.append(asdict(result))
    if RESULTS_VARIABLE in os.environ:
        Path(os.environ[RESULTS_VARIABLE]).write_text(json.dumps(results, default=float))
