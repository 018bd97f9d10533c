"""What a Feed or a Loader has loaded, how fast, and how long it has kept the consumer waiting."""

import math
import threading
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar

from framefeed.devices.executor import DECODED_ON_GPU
from framefeed.routes.gds import POSIX

_Item = TypeVar("_Item")
_BRIEF_SECONDS = 0.0005  # About what it takes to hand a chunk to a worker.


@dataclass(frozen=True)
class Stats:
    """What has been loaded so far, prefetched chunks included. `Loader.stats` says more."""

    frames: int
    bytes_by_route: dict[str, int]
    """The bytes that each route has fetched. A route that was not used has no key."""
    gds: str
    """Whether reads used GPUDirect Storage."""
    wait_seconds: float
    """All the time that the consumer has spent asking for batches."""
    transform_seconds: float = 0.0
    """How long batch transforms ran, or waited their turn, on all threads together."""
    bytes_by_decoder: dict[str, int] = field(default_factory=dict)
    """The bytes under the route `decoded`, by where they were decoded."""


class WaitTimer:
    """Adds up the consumer's time in a Feed or a Loader. Only their public methods use it.

    It is used for every batch, so it takes no lock. Each time is taken before it is added, since
    another thread could run during a call that stood between reading `seconds` and writing it.

    Attributes:
        seconds: The total.
        step_seconds: How long the consumer worked on the latest batch that it has finished.
    """

    def __init__(self) -> None:
        self.seconds = self.step_seconds = 0.0

    @contextmanager
    def call(self) -> Iterator[None]:
        """Count the block's time."""
        began = perf_counter()
        try:
            yield
        finally:
            waited = perf_counter() - began
            self.seconds += waited

    def each_next(self, items: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
        """Yield the items, and count the time of each `next`, even one that ends or fails."""
        began = perf_counter()
        taken = []  # So that this frame does not keep a batch that the consumer has dropped.
        try:
            for item in items:
                taken.append(item)
                del item
                given = perf_counter()
                self.seconds += given - began
                try:
                    yield taken.pop()
                finally:
                    began = perf_counter()
                    self.step_seconds = began - given
        finally:
            items.close()
            waited = perf_counter() - began
            self.seconds += waited


class Counters:
    """An engine's running totals. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frames = 0
        self._bytes_by_route: Counter[str] = Counter()
        self._gds = POSIX
        self._transform_seconds = 0.0

    def add_transform(self, seconds: float) -> None:
        """Count time that batch transforms have taken."""
        with self._lock:
            self._transform_seconds += seconds

    def add_reads(self, frames: int, bytes_by_route: Mapping[str, int], gds: str) -> None:
        """Count frames and bytes, and note what the executor knows of GPUDirect Storage."""
        with self._lock:
            self._frames += frames
            for route, nbytes in bytes_by_route.items():
                if nbytes:
                    self._bytes_by_route[route] += nbytes
            if gds != POSIX:
                self._gds = gds

    def snapshot(self, wait_seconds: float) -> Stats:
        """Return the totals so far."""
        with self._lock:
            by_route = dict(self._bytes_by_route)
            on_gpu = by_route.pop(DECODED_ON_GPU, 0)
            by_decoder = {"gpu": on_gpu, "host": by_route.get("decoded", 0) - on_gpu}
            return Stats(
                frames=self._frames,
                bytes_by_route=by_route,
                gds=self._gds,
                wait_seconds=wait_seconds,
                transform_seconds=self._transform_seconds,
                bytes_by_decoder={name: n for name, n in by_decoder.items() if n > 0},
            )


class Pace:
    """How many frames load in a given time, going by the latest chunks.

    Threads may race to note a chunk, since either's figures will do.

    Args:
        chunk_seconds: The time that a chunk should load in.

    Attributes:
        most_frames: The frames that a chunk may have without taking long.
        brief_frames: The frames that load in about the time that it takes to hand them to a worker.
    """

    def __init__(self, chunk_seconds: float) -> None:
        self.most_frames = math.inf
        self.brief_frames = 0.0
        self._chunk_seconds = chunk_seconds
        self._least_seconds = math.inf

    def note_chunk(self, frames: int, seconds: float) -> None:
        """Take the time of a chunk that has just been loaded."""
        self._least_seconds = min(self._least_seconds, seconds)
        frames_per_second = frames / max(seconds, 1e-9)
        # Where even the smallest chunk is slow, smaller ones would only pay that more often.
        self.most_frames = frames_per_second * max(self._chunk_seconds, 4 * self._least_seconds)
        # One chunk may only have been held up by another thread.
        self.brief_frames = max(frames_per_second * _BRIEF_SECONDS, self.brief_frames / 2)
