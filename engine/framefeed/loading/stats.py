"""What a Feed or a Loader has loaded, and how long it has kept the consumer waiting."""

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
    """

    def __init__(self) -> None:
        self.seconds = 0.0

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
                waited = perf_counter() - began
                self.seconds += waited
                try:
                    yield taken.pop()
                finally:
                    began = perf_counter()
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
