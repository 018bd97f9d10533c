"""What Feed and Loader share: an executor, the threads that drive it, and their statistics."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from framefeed.base.buffers import amount, require_memory
from framefeed.base.errors import whole_number
from framefeed.base.threads import Workers, temporary_workers, worker_pool
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.devices.cuda.executor import CudaExecutor
from framefeed.devices.executor import Batch, Executor
from framefeed.loading.footprint import MOST_BYTES, PLAN_BYTES, Footprint, require_countable
from framefeed.loading.options import Options, Settings, settle
from framefeed.loading.resident import make_resident
from framefeed.loading.transforms import Identities, Transform, Transforms, by_indices
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec
from framefeed.read.gds import POSIX
from framefeed.read.remote import Remote
from framefeed.read.sources import Source, is_remote
from framefeed.read.stores import File

_MOST_THREADS = 4096
_SURELY_FITS = 1 << 24


class Reach(NamedTuple):
    """How far a loader works ahead, where the buffer allows."""

    chunks: int
    chunk_seconds: float
    least_threads: int


_LOCAL = Reach(3, 0.25, 1)  # Closing and exiting wait for the chunks that are being loaded.
_REMOTE = Reach(6, 1, 6)  # A chunk that waits for its requests takes a thread, but no core.


def _reach_of(spec: BatchSpec) -> Reach:
    return _REMOTE if any(map(is_remote, spec.sources)) else _LOCAL


@dataclass(frozen=True)
class Stats:
    """What has been loaded so far, prefetched chunks included."""

    frames: int
    bytes_by_route: dict[str, int]
    """Those used of `mmap`, `pread`, `direct`, `remote`, `cache`, `memory`, `decoded` and
    `resident`."""
    gds: str
    """`POSIX`, `cuFile (unverified)` or `GDS (verified)`."""
    wait_seconds: float
    """How long the consumer was kept waiting."""
    transform_seconds: float = 0.0
    """How long batch transforms ran, or waited their turn, on all threads together."""


def _remote(settings: Settings) -> Remote:
    return Remote(settings.cache, settings.buffer_bytes // 16, keep=_REMOTE.chunks)


def _executor(spec: BatchSpec, settings: Settings, remote: Remote) -> Executor:
    backend, io = settings.backend, settings.io
    if settings.device.type == "cuda":
        return CudaExecutor(spec, settings.device.index, backend, io, remote=remote)
    # Beside the chunks ahead, the consumer holds the current one and a batch of the one before.
    return CpuExecutor(spec, backend, io, _reach_of(spec).chunks + 2, remote)


class _Tally:
    def __init__(self) -> None:
        self.frames, self.waited, self.transforming, self.gds = 0, 0.0, 0.0, POSIX
        self.quickest = self.timely_frames = math.inf
        self.routes: Counter[str] = Counter()
        self.lock = threading.Lock()

    def add_waiting(self, seconds: float) -> None:
        with self.lock:
            self.waited += seconds

    def add_transforming(self, seconds: float) -> None:
        with self.lock:
            self.transforming += seconds

    def add(
        self, frames: int, seconds: float, aim: float, routes: dict[str, int], gds: str
    ) -> None:
        with self.lock:
            self.frames += frames
            self.quickest = min(self.quickest, seconds)
            # Where even the smallest chunk is slow, smaller ones would only pay that more often.
            allowed = max(aim, 4 * self.quickest)
            self.timely_frames = frames * allowed / max(seconds, 1e-9)
            for route, nbytes in routes.items():
                if nbytes:
                    self.routes[route] += nbytes
            if gds != POSIX:
                self.gds = gds


class Wanted(NamedTuple):
    """A chunk that is asked for."""

    request: Callable[[], Request]
    """The thread that loads the chunk calls it to get the frames."""
    stream: Any = None
    identities: Identities = by_indices


class Uncounted(NamedTuple):
    """A chunk that is loaded, but not yet in the statistics."""

    batches: Iterator[Any]
    add_to_stats: Callable[[], None]


class _Running:
    """The part of an engine that a forked child has to make anew."""

    def __init__(
        self, spec: BatchSpec, settings: Settings, tally: _Tally, transforms: Sequence[Transform]
    ) -> None:
        self.pid, self.spec, self._tally = os.getpid(), spec, tally
        self.remote = _remote(settings)
        self.executor = _executor(spec, settings, self.remote)
        self.reach = _reach_of(spec)
        self.pool = worker_pool(max(settings.threads, self.reach.least_threads))
        self.workers = Workers(self.pool, settings.threads)
        shared = settings.device, tally.add_transforming, self.workers, tally.add_waiting
        self._transforms = Transforms(transforms, *shared) if transforms else None
        self._most_bytes = 0

    def load(self, wanted: Wanted) -> Iterator[Any]:
        batches, add_to_stats = self.load_uncounted(wanted)
        add_to_stats()
        return batches

    def load_uncounted(self, wanted: Wanted) -> Uncounted:
        began, plan = time.perf_counter(), Plan(self.spec, wanted.request())
        frames = len(plan.request.frames)
        # A GPU's allocator refuses by itself. The memory of earlier chunks is used again.
        if plan.output_bytes > self._most_bytes and isinstance(self.executor, CpuExecutor):
            require_memory(plan.output_bytes, f"Loading {frames:,} frames at once")
            self._most_bytes = plan.output_bytes
        batches, routes = self.executor.load(plan, self.workers, wanted.stream)
        if self._transforms is not None:
            identities = partial(wanted.identities, plan.request)
            batches = self._transforms.apply(batches, identities, wanted.stream)
        seconds, gds = time.perf_counter() - began, self.executor.gds
        aim = self.reach.chunk_seconds
        return Uncounted(batches, partial(self._tally.add, frames, seconds, aim, routes, gds))


class Engine:
    """Loads chunks, in the background or on the calling thread. Thread-safe."""

    def __init__(self, columns: Mapping[str, Column], options: Options) -> None:
        self.settings = settings = settle(options)
        whole_number("threads", settings.threads, 1, _MOST_THREADS)
        require_countable(columns)
        self.spec = spec = BatchSpec(columns, options.collate)
        """Of the dataset as it is stored, so that it holds on to no resident memory."""
        self.footprint = Footprint(spec)
        self._reads_extents = not options.resident and any(
            isinstance(source, File) or is_remote(source) for source in spec.sources
        )
        self._tally = _Tally()
        if options.resident:
            with temporary_workers(settings.threads) as workers:
                # Mapped pages would count twice against the memory of a CPU run.
                reading = (
                    settings._replace(io="pread")
                    if (settings.device.type, settings.io) == ("cpu", "auto")
                    else settings
                )
                executor_for = partial(_executor, settings=reading, remote=_remote(settings))
                columns, routes, self._tally.gds = make_resident(
                    columns, executor_for, workers, str(settings.device)
                )
            self._tally.routes.update(routes)
            spec = BatchSpec(columns, options.collate)
        self._transforms = options.batch_transforms
        self._running: _Running | None = _Running(spec, settings, self._tally, self._transforms)

    def _current(self) -> _Running:
        running = self._running
        if running is None:
            raise RuntimeError("This object has been closed.")
        if running.pid != os.getpid():
            if self.settings.device.type == "cuda":
                raise RuntimeError(
                    "CUDA cannot be used in a forked process. Make the Feed or Loader in the "
                    'process that uses it, or start that process with "spawn".'
                )
            # The parent's threads are not here, and may have left locks taken.
            self._tally = _Tally()
            running = self._running = _Running(
                running.spec, self.settings, self._tally, self._transforms
            )
        return running

    def require_open(self) -> None:
        self._current()

    def require_plannable(self, frames: int) -> None:
        """Refuse to load this many frames at once if even their plan is out of reach."""
        if frames * self.footprint.largest < _SURELY_FITS:
            return
        what = f"Loading {frames:,} frames at once"
        require_memory(frames * PLAN_BYTES * len(self.spec.columns), what)
        if (nbytes := frames * self.footprint.largest) >= MOST_BYTES:
            raise MemoryError(f"{what} needs up to {amount(nbytes)}, but the limit is 2**62 bytes.")

    def load(self, wanted: Wanted) -> Iterator[Batch]:
        """Load a chunk now, with every thread's help."""
        running = self._current()
        with self.waiting():
            try:
                return running.load(wanted)
            except CancelledError:
                self.require_open()
                raise

    def submit(self, wanted: Wanted) -> "Pending":
        """Start loading a chunk in the background, if a thread can."""
        running = self._current()
        return Pending(self, wanted, running.workers.submit(running.load, wanted))

    def submit_uncounted(self, wanted: Wanted) -> Future[Uncounted] | None:
        """As `submit`, for a chunk that may never be used. None if no thread can start."""
        running = self._current()
        return running.workers.submit(running.load_uncounted, wanted)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block's time as the consumer's waiting."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._tally.add_waiting(time.perf_counter() - began)

    def holds_window(self, frames: float) -> bool:
        """Whether this many frames can be one chunk, so that their reads merge."""
        return (
            self._reads_extents and frames * self.footprint.mean <= self.settings.buffer_bytes / 2
        )

    @property
    def chunks_ahead(self) -> int:
        return self._current().reach.chunks

    @property
    def sources(self) -> Sequence[Source | None]:
        """Those that chunks are read from, which for resident data are on the device."""
        return self._current().spec.sources

    @property
    def requested(self) -> tuple[int, int]:
        """The requests made so far, and their bytes."""
        remote = self._current().remote
        return remote.requests, remote.fetched_bytes

    @property
    def timely_frames(self) -> float:
        """How many frames a chunk may have without taking long, going by the latest one."""
        return self._tally.timely_frames

    @property
    def stats(self) -> Stats:
        tally = self._tally
        with tally.lock:
            return Stats(
                tally.frames, dict(+tally.routes), tally.gds, tally.waited, tally.transforming
            )

    def close(self) -> None:
        """Let go of threads, files and memory. This waits for running chunks, but no request."""
        running, self._running = self._running, None
        if running is not None and running.pid == os.getpid():
            running.remote.errands.close()
            running.pool.shutdown(cancel_futures=True)
            running.executor.close()


class Pending:
    """A chunk that was asked for. Without a future, it is loaded when it is needed."""

    def __init__(
        self,
        engine: Engine,
        wanted: Wanted,
        future: "Future[Iterator[Batch]] | None" = None,
    ) -> None:
        self._engine, self._wanted, self._future = engine, wanted, future
        self._pid = os.getpid()

    def result(self) -> Iterator[Batch]:
        """Its batches. An error in the background is raised here, with its own type."""
        self._engine.require_open()
        future, self._future = self._future, None
        if future is None or self._pid != os.getpid():
            return self._engine.load(self._wanted)
        try:
            with self._engine.waiting():
                return future.result()
        except CancelledError:
            pass  # By `close`, which `load` reports, or because the main thread has ended.
        finally:
            del future  # An error's traceback would otherwise hold itself through this frame.
        return self._engine.load(self._wanted)

    def cancel(self) -> None:
        if self._future is not None and self._pid == os.getpid():
            self._future.cancel()
