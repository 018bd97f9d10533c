"""Cutting a Loader's epoch into chunks, and loading those ahead of the consumer.

This decides speed and memory, and never the order. A *step* is one of this rank's batches. Steps
are counted from where the iterator begins, which is not the epoch's start after a resume.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cache, partial
from itertools import chain

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.devices.executor import Batch
from framefeed.loading.engine import ChunkRequest, Engine, PendingChunk
from framefeed.loading.footprint import LEEWAY
from framefeed.loading.schedule import Schedule
from framefeed.order.request import Request
from framefeed.order.share import Share
from framefeed.order.shuffle import Blocks

_CHUNK_BYTES = 48 << 20  # Large enough to hide the Python that each chunk costs.
_MOST_BATCHES = 512
_GROWTH = 2  # Chunks start at one batch, and grow no faster than they can be hidden.
_RESTART_DIVISOR = 8  # After a head start, chunks grow again from this fraction of the first.
_BULK_FRAMES = 1 << 14  # About the most frames whose order is worked out in one call.
_ROUNDING = 1e-9  # A window need not be a whole number of batches, so its ends are floats.


def scheduled_chunks(
    engine: Engine, schedule: Schedule, share: Share, *, is_head_start: bool = False
) -> Iterator[ChunkRequest]:
    """Return the chunks of this rank's share of one of a schedule's epochs."""
    batch_size, shuffle = schedule.ordering.batch_size, schedule.ordering.shuffle
    ranks = share.shard.world_size
    mean_frames: float
    if isinstance(batch_size, int):
        mean_frames = min(batch_size, share.epoch.frames)
    else:
        mean_frames = share.epoch.frames / max(len(share.epoch), 1)
    window_frames = 0.0  # Those that this rank takes.
    if isinstance(shuffle, Blocks):
        window_frames = shuffle.size * shuffle.window / (1 if shuffle.per_rank else ranks)
    sizer = ChunkSizer(engine, mean_frames, window_batches=window_frames / max(mean_frames, 1))
    # Under an `epoch_size`, an epoch may begin in the middle of a window.
    earlier_epochs = share.epoch.draws_before / max(mean_frames, 1) / ranks if window_frames else 0
    return sizer.cut_epoch(
        share.request,
        steps=share.steps,
        batches_before=earlier_epochs + int(share.start) // ranks,
        is_head_start=is_head_start,
    )


def sampler_chunks(engine: Engine, batches: Iterator[Ints]) -> Iterator[ChunkRequest]:
    """Return chunks of the batches that a `batch_sampler` gives."""
    first = next(batches, None)
    if first is None:
        return iter(())
    return ChunkSizer(engine, len(first)).group_batches(chain([first], batches))


class ChunkSizer:
    """Fits chunks to an engine's buffer, and to the time that they take to load.

    Args:
        engine: What will load the chunks.
        batch_frames: About how many frames a batch has.
        window_batches: This rank's batches in a window of `ff.Blocks`, or 0 with another shuffle.
            Chunks hold whole windows if those fit, so that their reads merge.
    """

    def __init__(self, engine: Engine, batch_frames: float, window_batches: float = 0) -> None:
        self._engine = engine
        self._batch_frames = max(batch_frames, 1)
        self._batch_bytes = self._batch_frames * engine.footprint.mean
        window_fits = window_batches * self._batch_frames <= engine.most_window_frames
        self._window_batches = window_batches if window_batches > 1 and window_fits else 1
        room = min(engine.settings.buffer_bytes / (engine.chunks_ahead + 1), _CHUNK_BYTES)
        fitting_batches = min(room // self._batch_bytes, _MOST_BATCHES)
        self._most_batches = max(fitting_batches, self._window_batches)
        self._most_bytes = LEEWAY * max(room, self._window_batches * self._batch_bytes)

    def cut_epoch(
        self,
        request_steps: Callable[[int, int], Request],
        *,
        steps: int,
        batches_before: float,
        is_head_start: bool,
    ) -> Iterator[ChunkRequest]:
        """Yield the chunks of an epoch whose order can be computed.

        Args:
            request_steps: Gives the frames of the steps from a first one up to a stop.
            steps: How many there are.
            batches_before: This rank's batches before step 0, which say where the windows end.
            is_head_start: Whether the first chunk is loaded early. It is then of full size, and
                hides the next ones' growth.
        """
        if steps:
            self._engine.require_plannable(int(self._batch_frames))
        size = self._next_size(math.inf) if is_head_start else 1
        first = bulk_first = bulk_stop = 0
        while first < steps:
            stop = min(self._chunk_stop(first, size, batches_before), steps)
            if stop > bulk_stop:
                # The order of many chunks in bulk costs little more than that of one.
                many = min(int(_BULK_FRAMES / self._batch_frames), 4 * first)
                bulk_first, bulk_stop = first, min(max(stop, first + many), steps)
                bulk = cache(partial(request_steps, bulk_first, bulk_stop))
            make_request = partial(_slice, bulk, first - bulk_first, stop - bulk_first)
            n_batches = stop - first
            if self._engine.footprint.is_even:
                nbytes = n_batches * self._batch_bytes
                yield ChunkRequest(make_request, n_batches=n_batches, nbytes=nbytes)
            else:
                yield from self._split_to_fit(make_request())
            if is_head_start and first == 0:
                size = self._next_size(n_batches / _RESTART_DIVISOR)
            else:
                size = self._next_size(n_batches)
            first = stop

    def group_batches(self, batches: Iterable[Ints]) -> Iterator[ChunkRequest]:
        """Yield chunks of the batches that a `batch_sampler` has chosen."""
        group: list[Ints] = []
        frames = 0
        size = 1.0
        for batch in batches:
            group.append(batch)
            frames += len(batch)
            if frames >= size * self._batch_frames or len(group) >= _MOST_BATCHES:
                yield from self._split_to_fit(Request.from_batches(group))
                group = []
                frames = 0
                size = self._next_size(size)
        if group:
            yield from self._split_to_fit(Request.from_batches(group))

    def _next_size(self, n_batches: float) -> float:
        """Return how many batches the chunk after one of `n_batches` should have."""
        in_time = self._engine.frames_per_chunk_hint / self._batch_frames
        return max(1, min(_GROWTH * n_batches, self._most_batches, in_time))

    def _chunk_stop(self, first: int, size: float, batches_before: float) -> int:
        """Return the stop of a chunk of about `size` batches, which is the end of a window.

        Both it and `first` are steps, before which this rank's windows have `batches_before`.
        """
        windows_before = math.floor((batches_before + first) / self._window_batches + _ROUNDING)
        windows = windows_before + max(1, size // self._window_batches)
        stop = math.ceil(windows * self._window_batches - batches_before - _ROUNDING)
        return max(stop, first + 1)

    def _split_to_fit(self, request: Request) -> Iterator[ChunkRequest]:
        """Yield a chunk that was sized for mean frames, in pieces if its own are larger."""
        self._engine.require_plannable(len(request.frames))
        bytes_before = np.append(0, self._engine.footprint.batch_bytes(request).cumsum())
        first = 0
        while first < len(bytes_before) - 1:
            limit = bytes_before[first] + self._most_bytes
            stop = max(int(bytes_before.searchsorted(limit, side="right")) - 1, first + 1)
            yield ChunkRequest(
                partial(_slice, lambda: request, first, stop),
                n_batches=stop - first,
                nbytes=bytes_before[stop] - bytes_before[first],
            )
            first = stop


def _slice(make_request: Callable[[], Request], first: int, stop: int) -> Request:
    """Return the batches from `first` up to `stop` of a larger request."""
    frames, bounds = make_request()
    return Request(frames[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first])


def _keys_from_steps(
    seed_key: Callable[[int], object], steps: range, _: Request
) -> Iterable[object]:
    """Return the seed keys of a chunk's batches, which depend on their steps and not on frames."""
    return map(seed_key, steps)


def prefetch_batches(
    engine: Engine,
    chunks: Iterator[ChunkRequest],
    *,
    seed_key: Callable[[int], object],
    on_chunk: Callable[[], None],
    on_idle: Callable[[float], None] | None,
) -> Generator[tuple[Batch, bool], None, None]:
    """Yield each batch, and whether it is the last. Chunks are loaded ahead as the buffer allows.

    Args:
        engine: What loads the chunks.
        chunks: Those of the epoch. Each is asked for late, so that it is sized by the latest times.
        seed_key: Gives what seeds the transforms of the batch at a step.
        on_chunk: Called as each chunk arrives.
        on_idle: Called with the buffer's free bytes when there is nothing left to load.
    """
    queue: deque[PendingChunk] = deque()
    upcoming = next(chunks, None)
    upcoming_step = 0
    most_ahead = engine.chunks_ahead

    def load_ahead(bytes_in_use: float) -> None:
        """Submit chunks while they fit beside the one that the consumer is taking."""
        nonlocal upcoming, upcoming_step
        room = engine.settings.buffer_bytes - bytes_in_use - sum(p.chunk.nbytes for p in queue)
        # One chunk is always loaded ahead, whatever its size.
        while upcoming and len(queue) < most_ahead and (not queue or upcoming.nbytes <= room):
            steps = range(upcoming_step, upcoming_step + upcoming.n_batches)
            seed_keys = partial(_keys_from_steps, seed_key, steps)
            queue.append(engine.submit(upcoming._replace(seed_keys=seed_keys)))
            room -= upcoming.nbytes
            upcoming_step = steps.stop
            upcoming = next(chunks, None)
        if on_idle and not upcoming and len(queue) < most_ahead:
            on_idle(room)

    try:
        load_ahead(0)
        while queue:
            pending = queue.popleft()
            batches = pending.result()
            on_chunk()
            load_ahead(pending.chunk.nbytes)
            last_number = 0 if queue else pending.chunk.n_batches
            for number, batch in enumerate(batches, 1):
                yield batch, number == last_number
            del batches  # Its memory is free while the next chunk is waited for.
    finally:
        for pending in queue:
            pending.cancel()
