"""The engine: it loads chunks on a pool of threads.

A *chunk* is several batches that are planned, read and converted together. `Feed` and `Loader`
describe one with a `ChunkRequest`. `Engine.load` gives its batches at once, and a
`PendingChunk` later. The *consumer* is the thread that takes the batches: the training loop.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from framefeed.base.errors import check_int
from framefeed.base.memory import format_bytes, require_memory
from framefeed.base.tasks import PerProcess, Task
from framefeed.base.threads import Workers, temporary_workers, worker_pool
from framefeed.datasets.atoms.batch_axes import axes_of_spec, note_axes
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.devices.executor import Batch, Executor
from framefeed.formats.decoders import BoxDecoder
from framefeed.loading.footprint import MOST_BYTES, PLAN_BYTES, Footprint, require_countable
from framefeed.loading.options import Options, Settings, resolve_options
from framefeed.loading.resident import make_resident
from framefeed.loading.stats import Counters, Pace, Stats, WaitTimer
from framefeed.loading.transforms import SeedKeys, Transform, TransformRunner, keys_from_indices
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import Source, real_sources

if TYPE_CHECKING:
    from framefeed.loading.throttle import Throttle

_MOST_THREADS = 4096
_SURELY_FITS_BYTES = 1 << 24  # A smaller chunk is not worth asking the system for its free memory.


class ChunkRequest(NamedTuple):
    """A chunk to load."""

    make_request: Callable[[], Request]
    """Returns the frames of its batches. The thread that loads the chunk calls it, so that the
    consumer need not work out the order."""
    stream: torch.cuda.Stream | None = None
    """A stream that may use the batches, beside the one that is current when they are taken."""
    seed_keys: SeedKeys = keys_from_indices
    """Gives what seeds each batch's generator in the batch transforms."""
    steps: range = range(0)
    """The steps that take its batches. Only a `Loader` fills in this field and the next."""
    nbytes: float = 0
    """About how much of `buffer_bytes` it takes."""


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


class _ProcessState:
    """The threads, open files and buffers of an engine, which a forked child has to make anew.

    Background work refers to this and not to the `Engine`, so it does not keep one alive.
    """

    def __init__(
        self,
        spec: BatchSpec,
        settings: Settings,
        counters: Counters,
        transforms: Sequence[Transform],
    ) -> None:
        self.spec = spec
        self._counters = counters
        self.remote = _new_remote_reader(settings)
        self._executor = _new_executor(spec, settings, self.remote)
        self.limits = _prefetch_limits(spec)
        self.pace = Pace(self.limits.chunk_seconds)
        # Users' code, and whatever may wait for long, stay on the workers.
        self.may_load_on_consumer = not (
            transforms
            or settings.device.type == "cuda"
            or any(s.is_remote or s.access == "decoded" for s in real_sources(spec.sources))
        )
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
            )
        self._largest_chunk_bytes = 0

    def load(self, chunk: ChunkRequest, stepwise: bool = True) -> Iterator[Batch]:
        """Load a chunk. If `stepwise`, the consumer may work on a batch before taking the next."""
        batches, add_to_stats = self._load_uncounted(chunk, stepwise)
        add_to_stats()
        return batches

    def load_early(self, chunk: ChunkRequest) -> Iterator[Batch]:
        """Load a chunk that may never be used. It enters the statistics only if it is.

        Any error becomes a `CancelledError`, so that the chunk is loaded again at its own time.
        """
        try:
            batches, add_to_stats = self._load_uncounted(chunk, stepwise=True)
        except Exception as error:
            raise CancelledError from error

        def counted() -> Iterator[Batch]:
            add_to_stats()
            yield from batches

        return counted()

    def _load_uncounted(
        self, chunk: ChunkRequest, stepwise: bool
    ) -> tuple[Iterator[Batch], Callable[[], None]]:
        """Return a chunk's batches, and a function that adds it to the statistics."""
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
        batches, by_route = self._executor.load(plan, self.workers, chunk.stream)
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
        self.pace.note_chunk(frames, time.perf_counter() - began)
        return batches, partial(self._counters.add_reads, frames, by_route, self._executor.gds)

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
        waits: The owner's timer, for the statistics.

    Attributes:
        settings: The options, with each "auto" decided.
        spec: That of the dataset as it is stored, so that it holds on to no resident memory.
        footprint: The memory that the frames take.
    """

    def __init__(self, columns: Mapping[str, Column], options: Options, waits: WaitTimer) -> None:
        self._waits = waits
        self.settings = settings = resolve_options(options)
        check_int("threads", settings.threads, 1, _MOST_THREADS)
        require_countable(columns)
        self.spec = spec = BatchSpec(columns, options.collate)
        self.footprint = Footprint(spec, on_cpu=settings.device.type == "cpu")
        self._reads_extents = not options.resident and any(
            source.access == "file" or source.is_remote or isinstance(source, BoxDecoder)
            for source in real_sources(spec.sources)
        )
        self._counters = Counters()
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
        self._counters.add_reads(0, bytes_by_route, gds)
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
            self._counters = Counters()
            self._waits.seconds = 0.0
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

    def load(self, chunk: ChunkRequest, *, stepwise: bool = False) -> Iterator[Batch]:
        """Load a chunk on the consumer's thread, with the workers' help.

        If `stepwise`, the consumer may work on a batch before taking the next.
        """
        state = self._state()
        if state.throttle is not None:
            state.throttle.mark()
        try:
            return state.load(chunk, stepwise)
        except CancelledError:
            self.require_open()  # If another thread's `close` was the cause, say so.
            raise

    def submit(self, chunk: ChunkRequest, *, early: bool) -> Task[Iterator[Batch]]:
        """Start loading a chunk in the background. An `early` one may never be used."""
        state = self._state()
        work = partial(state.load_early if early else state.load, chunk)
        # The pool gives no result in a forked child, once the main thread has ended, or after
        # `close`, which loading the chunk on the consumer's thread then reports.
        return Task(work, state.workers, fallback=partial(self.load, chunk, stepwise=True))

    def offer(self, work: Callable[[], object]) -> None:
        """Have a worker do something brief, if one can. Its result or error is dropped."""
        self._state().workers.offer(work)

    def is_brief(self, frames: float) -> bool:
        """Return whether a consumer that waits for so many frames had better load them itself."""
        state = self._state()
        return state.may_load_on_consumer and frames <= state.pace.brief_frames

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
    def pace(self) -> Pace:
        """How fast chunks have loaded."""
        return self._state().pace

    @property
    def step_seconds(self) -> float:
        """How long the consumer's latest step took."""
        return self._waits.step_seconds

    @property
    def stats(self) -> Stats:
        """What has been loaded so far. It can still be read after `close`."""
        return self._counters.snapshot(self._waits.seconds)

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
        chunk: What to load. Unless it is started, it is loaded when it is needed.

    Attributes:
        has_started: Whether it has been settled which thread loads it.
    """

    def __init__(self, engine: Engine, chunk: ChunkRequest) -> None:
        self.chunk = chunk
        self.has_started = False
        self._engine = engine
        self._task: Task[Iterator[Batch]] | None = None

    def start(self, *, early: bool = False) -> None:
        """Start loading it in the background. An `early` chunk may never be used."""
        self._task = self._engine.submit(self.chunk, early=early)
        self.has_started = True

    @property
    def is_loading(self) -> bool:
        """Whether `result` would wait for a worker."""
        return self._task is not None and self._task.is_under_way

    def result(self) -> Iterator[Batch]:
        """Return its batches. An error in the background is raised here, with its own type."""
        self._engine.require_open()
        task, self._task = self._task, None
        return self._engine.load(self.chunk, stepwise=True) if task is None else task.result()

    def cancel(self) -> None:
        """Drop the chunk and its batches. This does not wait for a thread that has begun on it."""
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
