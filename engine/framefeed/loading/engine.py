"""The engine: it loads chunks on a pool of threads, and counts what it has loaded.

A *chunk* is several batches that are planned, read and converted together. `Feed` and `Loader`
describe one with a `ChunkRequest`. `Engine.load` gives its batches at once, and `Engine.submit`
gives a `PendingChunk`. The *consumer* is the thread that takes the batches: the training loop.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

from framefeed.base.errors import check_int
from framefeed.base.memory import format_bytes, require_memory
from framefeed.base.tasks import PerProcess, Task
from framefeed.base.threads import Workers, temporary_workers, worker_pool
from framefeed.datasets.atoms.batch_axes import axes_of_spec, note_axes
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.devices.executor import DECODED_ON_GPU, Batch, Executor
from framefeed.loading.footprint import MOST_BYTES, PLAN_BYTES, Footprint, require_countable
from framefeed.loading.options import Options, Settings, resolve_options
from framefeed.loading.resident import make_resident
from framefeed.loading.transforms import SeedKeys, Transform, TransformRunner, keys_from_indices
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec
from framefeed.routes.gds import POSIX
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import Source, real_sources

if TYPE_CHECKING:
    from framefeed.loading.throttle import Throttle

_MOST_THREADS = 4096
_SURELY_FITS_BYTES = 1 << 24  # A smaller chunk is not worth asking the system for its free memory.

BatchesAndCounter: TypeAlias = tuple[Iterator[Batch], Callable[[], None]]
"""A loaded chunk's batches, and a function that adds the chunk to the statistics."""


class ChunkRequest(NamedTuple):
    """A chunk to load."""

    make_request: Callable[[], Request]
    """Returns the frames of its batches. The thread that loads the chunk calls it, so that the
    consumer need not work out the order."""
    stream: torch.cuda.Stream | None = None
    """A stream that may use the batches, beside the one that is current when they are taken."""
    seed_keys: SeedKeys = keys_from_indices
    """Gives what seeds each batch's generator in the batch transforms."""
    n_batches: int = 0
    """How many batches it has. Only a `Loader` fills in this field and those after it."""
    nbytes: float = 0
    """About how much of `buffer_bytes` it takes."""
    loaded: Iterator[Batch] | None = None
    """Its batches, if they were loaded while the epoch before ended."""


@dataclass(frozen=True)
class Stats:
    """What has been loaded so far, prefetched chunks included. `Loader.stats` says more."""

    frames: int
    bytes_by_route: dict[str, int]
    """The bytes that each route has fetched. A route that was not used has no key."""
    gds: str
    """Whether reads used GPUDirect Storage."""
    wait_seconds: float
    """How long the consumer was kept waiting."""
    transform_seconds: float = 0.0
    """How long batch transforms ran, or waited their turn, on all threads together."""
    bytes_by_decoder: dict[str, int] = field(default_factory=dict)
    """The bytes under the route `decoded`, by where they were decoded."""


class _PrefetchLimits(NamedTuple):
    """How far a loader works ahead, where the buffer allows."""

    chunks: int
    """The most chunks that are loaded ahead of the one in use."""
    chunk_seconds: float
    """Chunks are sized to load in about this time, or less."""
    least_threads: int
    """The pool has at least so many threads, whatever `threads` is."""


# Closing and exiting wait for the chunks that are being loaded, so those are brief.
_LOCAL = _PrefetchLimits(chunks=3, chunk_seconds=0.25, least_threads=1)
# A chunk that waits for its requests takes a thread, but no core.
_REMOTE = _PrefetchLimits(chunks=6, chunk_seconds=1, least_threads=6)


def _prefetch_limits(spec: BatchSpec) -> _PrefetchLimits:
    """Return the limits for a bucket if any source is remote, and else those for local data."""
    return _REMOTE if any(source.is_remote for source in real_sources(spec.sources)) else _LOCAL


def _new_remote_reader(settings: Settings) -> RemoteReader:
    """Return a reader for buckets, which may fetch a sixteenth of the buffer in unwanted bytes."""
    return RemoteReader(settings.cache, settings.buffer_bytes // 16, keep=_REMOTE.chunks)


def _new_executor(spec: BatchSpec, settings: Settings, remote: RemoteReader) -> Executor:
    """Return an executor for the settings' device."""
    backend, io = settings.backend, settings.io
    if settings.device.type == "cuda":
        from framefeed.devices.cuda.executor import CudaExecutor

        index, wave_bytes = settings.device.index, settings.buffer_bytes // 8
        return CudaExecutor(spec, index, backend, io, remote=remote, wave_bytes=wave_bytes)
    # Beside the chunks ahead, the consumer holds the current one and a batch of the one before.
    return CpuExecutor(spec, backend, io, keep=_prefetch_limits(spec).chunks + 2, remote=remote)


class _Counters:
    """The running totals behind `Stats`, and how fast chunks load. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frames = 0
        self._bytes_by_route: Counter[str] = Counter()
        self._gds = POSIX
        self._wait_seconds = 0.0
        self._transform_seconds = 0.0
        self._least_chunk_seconds = math.inf
        self.frames_per_chunk_hint = math.inf

    def add_wait(self, seconds: float) -> None:
        """Count time that the consumer has waited."""
        with self._lock:
            self._wait_seconds += seconds

    def add_transform(self, seconds: float) -> None:
        """Count time that batch transforms have taken."""
        with self._lock:
            self._transform_seconds += seconds

    def add_reads(self, bytes_by_route: Mapping[str, int], gds: str) -> None:
        """Count bytes that were read, and note what the executor knows of GPUDirect Storage."""
        with self._lock:
            for route, nbytes in bytes_by_route.items():
                if nbytes:
                    self._bytes_by_route[route] += nbytes
            if gds != POSIX:
                self._gds = gds

    def add_chunk(self, frames: int, seconds: float, aim_seconds: float) -> None:
        """Count a chunk's frames, and work out how many would load in `aim_seconds`."""
        with self._lock:
            self._frames += frames
            self._least_chunk_seconds = min(self._least_chunk_seconds, seconds)
            # Where even the smallest chunk is slow, smaller ones would only pay that more often.
            allowed_seconds = max(aim_seconds, 4 * self._least_chunk_seconds)
            self.frames_per_chunk_hint = frames * allowed_seconds / max(seconds, 1e-9)

    def snapshot(self) -> Stats:
        """Return the totals so far."""
        with self._lock:
            by_route = dict(self._bytes_by_route)
            on_gpu = by_route.pop(DECODED_ON_GPU, 0)
            by_decoder = {"gpu": on_gpu, "host": by_route.get("decoded", 0) - on_gpu}
            return Stats(
                frames=self._frames,
                bytes_by_route=by_route,
                gds=self._gds,
                wait_seconds=self._wait_seconds,
                transform_seconds=self._transform_seconds,
                bytes_by_decoder={name: n for name, n in by_decoder.items() if n > 0},
            )


class _ProcessState:
    """The threads, open files and buffers of an engine, which a forked child has to make anew.

    Background work refers to this and not to the `Engine`, so it does not keep one alive.
    """

    def __init__(
        self,
        spec: BatchSpec,
        settings: Settings,
        counters: _Counters,
        transforms: Sequence[Transform],
    ) -> None:
        self.spec = spec
        self._counters = counters
        self.remote = _new_remote_reader(settings)
        self._executor = _new_executor(spec, settings, self.remote)
        self.limits = _prefetch_limits(spec)
        self._pool = worker_pool(max(settings.threads, self.limits.least_threads))
        self.workers = Workers(self._pool, settings.threads)
        self.throttle: Throttle | None = None
        gpu = None
        if settings.device.type == "cuda":
            from framefeed.devices.cuda.device import Device
            from framefeed.loading import throttle

            gpu = Device(settings.device.index)
            self.throttle = throttle.Throttle(gpu, settings.buffer_bytes)
        self._axes = axes_of_spec(spec)
        self._transforms: TransformRunner | None = None
        if transforms:
            self._transforms = TransformRunner(
                transforms,
                axes=self._axes,
                gpu=gpu,
                buffer_bytes=settings.buffer_bytes,
                workers=self.workers,
                throttle=self.throttle,
                count_time=counters.add_transform,
                count_wait=counters.add_wait,
            )
        self._largest_chunk_bytes = 0

    def load(self, chunk: ChunkRequest, stepwise: bool = True) -> Iterator[Batch]:
        """Load a chunk, and add it to the statistics."""
        batches, add_to_stats = self.load_uncounted(chunk, stepwise)
        add_to_stats()
        return batches

    def load_uncounted(self, chunk: ChunkRequest, stepwise: bool = True) -> BatchesAndCounter:
        """Load a chunk. If `stepwise`, the consumer may work on a batch before taking the next."""
        if self.throttle is not None:
            self.throttle.wait()  # Not timed, or a slow consumer would make the chunks smaller.
        began = time.perf_counter()
        plan = Plan(self.spec, chunk.make_request())
        frames = len(plan.request.frames)
        # A GPU's allocator refuses by itself. The memory of earlier chunks is used again.
        is_largest = plan.output_bytes > self._largest_chunk_bytes
        if is_largest and isinstance(self._executor, CpuExecutor):
            require_memory(plan.output_bytes, f"Loading {frames:,} frames at once")
            self._largest_chunk_bytes = plan.output_bytes
        batches, bytes_by_route = self._executor.load(plan, self.workers, chunk.stream)
        if self._axes is not None:
            batches = map(partial(note_axes, self._axes), batches)
        if self._transforms is not None:
            seed_keys = partial(chunk.seed_keys, plan.request)
            batches = self._transforms.apply(batches, seed_keys, chunk.stream)
        if self.throttle is not None:
            nbytes = plan.output_bytes + plan.request.frames.nbytes
            batches = self.throttle.hand_over(
                batches, nbytes=nbytes, stream=chunk.stream, stepwise=stepwise
            )
        seconds = time.perf_counter() - began
        counters, gds, aim_seconds = self._counters, self._executor.gds, self.limits.chunk_seconds

        def add_to_stats() -> None:
            counters.add_reads(bytes_by_route, gds)
            counters.add_chunk(frames, seconds, aim_seconds)

        return batches, add_to_stats

    def close(self) -> None:
        """Drop the chunks that have not begun, wait for the others, and close the executor."""
        # First end the waits that have no bound: for a server, and for the consumer's streams.
        self.remote.pool.close()
        if self.throttle is not None:
            self.throttle.close()
        self._pool.shutdown(cancel_futures=True)
        self._executor.close()


class Engine:
    """Loads chunks on one device, in the background or on the calling thread. Thread-safe.

    On the CPU a forked child may go on using it, with new threads and statistics from zero.

    Args:
        columns: The dataset's fields.
        options: As the user gave them. With `resident`, the data is loaded here.

    Attributes:
        settings: The options, with each "auto" decided.
        spec: That of the dataset as it is stored, so that it holds on to no resident memory.
        footprint: The memory that the frames take.
    """

    def __init__(self, columns: Mapping[str, Column], options: Options) -> None:
        self.settings = settings = resolve_options(options)
        check_int("threads", settings.threads, 1, _MOST_THREADS)
        require_countable(columns)
        self.spec = spec = BatchSpec(columns, options.collate)
        self.footprint = Footprint(spec)
        self._reads_extents = not options.resident and any(
            source.access == "file" or source.is_remote for source in real_sources(spec.sources)
        )
        self._counters = _Counters()
        if options.resident:
            spec = BatchSpec(self._make_resident(columns), options.collate)
        self._transforms = options.batch_transforms
        self._spec_to_plan: BatchSpec | None = spec
        """What chunks are planned from. Its sources own any resident memory. None once closed."""
        self._states = PerProcess(_ProcessState(spec, settings, self._counters, self._transforms))

    def _make_resident(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """Load the columns' stored bytes onto the device, and return columns that refer to them."""
        settings = self.settings
        if settings.device.type == "cpu" and settings.io == "auto":
            # Mapped pages would count twice against the memory of a CPU run.
            settings = settings._replace(io="pread")
        with temporary_workers(settings.threads) as workers:
            remote = _new_remote_reader(settings)
            new_executor = partial(_new_executor, settings=settings, remote=remote)
            resident, bytes_by_route, gds = make_resident(
                columns, new_executor, workers, str(settings.device)
            )
        self._counters.add_reads(bytes_by_route, gds)
        return resident

    def _state(self) -> _ProcessState:
        """Return this process's state, which in a forked child is made on first use."""
        # In the opposite order to `close`, so that a closed engine is never taken for a forked one.
        state = self._states.get()
        spec = self._spec_to_plan
        if spec is None:
            raise RuntimeError("This object has been closed.")
        if state is None:
            if self.settings.device.type == "cuda":
                raise RuntimeError(
                    "CUDA cannot be used in a forked process. Make the Feed or Loader in the "
                    'process that uses it, or start that process with "spawn".'
                )
            # The parent's threads are not here, and may have left locks taken.
            self._counters = _Counters()
            state = _ProcessState(spec, self.settings, self._counters, self._transforms)
            self._states.set(state)
        return state

    def require_open(self) -> None:
        """Raise `RuntimeError` if the engine is closed, or is on a GPU in a forked child."""
        self._state()

    def require_plannable(self, frames: int) -> None:
        """Raise `MemoryError` if even the plan for this many frames at once is out of reach."""
        nbytes = frames * self.footprint.largest
        if nbytes < _SURELY_FITS_BYTES:
            return
        what = f"Loading {frames:,} frames at once"
        require_memory(frames * PLAN_BYTES * len(self.spec.columns), what)
        if nbytes >= MOST_BYTES:
            raise MemoryError(
                f"{what} needs up to {format_bytes(nbytes)}, but the limit is 2**62 bytes."
            )

    def load(self, chunk: ChunkRequest) -> Iterator[Batch]:
        """Load a chunk now, with every thread's help, for a consumer that takes it whole."""
        self.require_open()
        with self.waiting():
            return self._load_on_this_thread(chunk, stepwise=False)

    def _load_on_this_thread(self, chunk: ChunkRequest, *, stepwise: bool) -> Iterator[Batch]:
        """Load a chunk on the consumer's thread. The caller counts the time as waiting."""
        state = self._state()
        if state.throttle is not None:
            state.throttle.mark()
        try:
            return state.load(chunk, stepwise)
        except CancelledError:
            self.require_open()  # If another thread's `close` was the cause, say so.
            raise

    def submit(self, chunk: ChunkRequest) -> "PendingChunk":
        """Start loading a chunk in the background, if it is not loaded and a thread can."""
        if chunk.loaded is not None:
            return PendingChunk(self, chunk)
        state = self._state()
        # The pool gives no result in a forked child, once the main thread has ended, or after
        # `close`, which loading the chunk on the consumer's thread then reports.
        fallback = partial(self._load_on_this_thread, chunk, stepwise=True)
        return PendingChunk(self, chunk, Task(partial(state.load, chunk), state.workers, fallback))

    def submit_uncounted(self, chunk: ChunkRequest) -> Task[BatchesAndCounter | None]:
        """Start loading a chunk that may never be used. The result is None if the pool cannot."""
        state = self._state()
        return Task(partial(state.load_uncounted, chunk), state.workers, fallback=lambda: None)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block's time as the consumer's waiting."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._counters.add_wait(time.perf_counter() - began)

    @property
    def most_window_frames(self) -> float:
        """The frames of the largest `Blocks` window that is loaded as one chunk, so that its reads
        merge. It is 0 where no file is read."""
        return self.settings.buffer_bytes / 2 / self.footprint.mean if self._reads_extents else 0

    @property
    def chunks_ahead(self) -> int:
        """The most chunks that a `Loader` should load ahead of the one in use."""
        return self._state().limits.chunks

    @property
    def throttle(self) -> "Throttle | None":
        """What bounds the memory that waits for the consumer's streams. None on the CPU."""
        return self._state().throttle

    @property
    def sources(self) -> Sequence[Source | None]:
        """The sources that chunks are read from, which for resident data are on the device."""
        return self._state().spec.sources

    @property
    def remote_totals(self) -> tuple[int, int]:
        """The number of requests made to buckets so far, and their bytes."""
        remote = self._state().remote
        return remote.requests, remote.fetched_bytes

    @property
    def frames_per_chunk_hint(self) -> float:
        """How many frames a chunk may have without taking long, going by the latest one."""
        return self._counters.frames_per_chunk_hint

    @property
    def stats(self) -> Stats:
        """What has been loaded so far. It can still be read after `close`."""
        return self._counters.snapshot()

    def close(self) -> None:
        """Let go of threads, files and memory. This waits for running chunks, but no request."""
        state = self._states.get()  # A forked child leaves its parent's alone.
        self._spec_to_plan = None
        self._states.set(None)
        if state is not None:
            state.close()


class PendingChunk:
    """A chunk whose batches the consumer has yet to ask for.

    Args:
        engine: What loads it.
        chunk: What to load.
        task: Its loading in the background. Without one, it is loaded when it is needed.
    """

    def __init__(
        self, engine: Engine, chunk: ChunkRequest, task: Task[Iterator[Batch]] | None = None
    ) -> None:
        self.chunk = chunk
        self._engine = engine
        self._task = task

    def result(self) -> Iterator[Batch]:
        """Return its batches. An error in the background is raised here, with its own type."""
        if self.chunk.loaded is not None:
            return self.chunk.loaded
        self._engine.require_open()
        task, self._task = self._task, None
        with self._engine.waiting():
            if task is None:
                return self._engine._load_on_this_thread(self.chunk, stepwise=True)
            return task.result()

    def cancel(self) -> None:
        """Drop the chunk, unless a thread has begun on it. This does not wait."""
        if self._task is not None:
            self._task.cancel()
