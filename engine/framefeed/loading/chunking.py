"""Cutting a Loader's epoch into chunks.

This decides speed and memory, and never the order. A *step* is one of this rank's batches. Steps
are counted from where the iterator begins, which is not the epoch's start after a resume.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TypeAlias

from framefeed.base.dtypes import Ints
from framefeed.loading.engine import ChunkRequest, Engine
from framefeed.loading.footprint import LEEWAY
from framefeed.loading.schedule import Schedule
from framefeed.order.request import Request
from framefeed.order.share import Share
from framefeed.order.shuffle import Blocks

SeedKey: TypeAlias = Callable[[int], object]
"""Gives what seeds the transforms of the batch at a step."""

_CHUNK_BYTES = 48 << 20  # Large enough to hide the Python that each chunk costs.
_MOST_BATCHES = 512
_GROWTH = 2  # Chunks start small, and grow no faster than they can be hidden.
_BULK_FRAMES = 1 << 14  # About the most frames whose order is worked out in one call.
_ROUNDING = 1e-9  # A window need not be a whole number of batches, so its ends are floats.


class _ChunkSizer:
    """Fits chunks to an engine's buffer, and to the time that they take to load.

    Args:
        engine: What will load the chunks.
        batch_frames: About how many frames a batch has.
        window_batches: This rank's batches in a window of `ff.Blocks`, or 0 with another shuffle.
            Chunks hold whole windows if those fit, so that their reads merge.
    """

    def __init__(self, engine: Engine, batch_frames: float, window_batches: float = 0) -> None:
        self._engine = engine
        self.batch_frames = batch_frames
        self.batch_bytes = self.batch_frames * engine.footprint.mean
        window_fits = window_batches * self.batch_frames <= engine.most_window_frames
        self._window_batches = window_batches if window_batches > 1 and window_fits else 1
        room = min(engine.settings.buffer_bytes / (engine.chunks_ahead + 1), _CHUNK_BYTES)
        fitting_batches = min(room // self.batch_bytes, _MOST_BATCHES)
        self._most_batches = max(fitting_batches, self._window_batches)
        self._most_bytes = LEEWAY * max(room, self._window_batches * self.batch_bytes)

    def next_size(self, n_batches: float) -> float:
        """Return how many batches the chunk after one of `n_batches` should have.

        The consumer waits for an epoch's first chunk, so that has only what loads in a moment.
        """
        pace = self._engine.pace
        wanted = _GROWTH * n_batches if n_batches else pace.brief_frames / self.batch_frames
        return max(1, min(wanted, self._most_batches, pace.most_frames / self.batch_frames))

    def chunk_stop(self, first: int, size: float, batches_before: float) -> int:
        """Return the stop of a chunk of about `size` batches, which is the end of a window.

        Both it and `first` are steps, before which this rank's windows have `batches_before`.
        """
        windows_before = math.floor((batches_before + first) / self._window_batches + _ROUNDING)
        windows = windows_before + max(1, size // self._window_batches)
        stop = math.ceil(windows * self._window_batches - batches_before - _ROUNDING)
        return max(stop, first + 1)

    def measure(self, request: Request) -> tuple[int, float]:
        """Return how many of a request's batches fit in a chunk, and their bytes.

        That is fewer than all where its frames are larger than the mean ones that it was sized for.
        """
        self._engine.require_plannable(len(request.frames))
        ends = self._engine.footprint.batch_bytes(request).cumsum()
        count = max(int(ends.searchsorted(self._most_bytes, side="right")), 1)
        return count, float(ends[count - 1])


class _Bulk:
    """Some steps whose order is worked out in one call, which costs little more than a chunk's."""

    def __init__(self, share: Share, first: int, stop: int) -> None:
        self._share, self._first, self.stop = share, first, stop
        self._whole: Request | None = None

    def request(self, first: int, stop: int) -> Request:
        """Return the frames of some of these steps. Threads that race here get the same."""
        if self._whole is None:
            self._whole = self._share.request(self._first, self.stop)
        return _slice(self._whole, first - self._first, stop - self._first)


class ShareCutter:
    """Cuts this rank's share of one of a schedule's epochs into chunks.

    A chunk follows from the steps of the one before, so it can be cut on any thread, or again.

    Args:
        engine: What will load the chunks.
        schedule: What the epoch comes from.
        number: Which epoch it is.
        share: This rank's steps in it.
        is_head_start: Whether it is loaded early, so that even its first chunk is of full size.
    """

    def __init__(
        self, engine: Engine, schedule: Schedule, number: int, share: Share, *, is_head_start: bool
    ) -> None:
        self._engine, self._share, self._is_head_start = engine, share, is_head_start
        seed, shuffle = schedule.ordering.seed, schedule.ordering.shuffle
        rank, ranks = share.shard.rank, share.shard.world_size
        self._seed_key: SeedKey = lambda step: (seed, number, share.position(step, rank))
        batch_size, epoch = schedule.ordering.batch_size, share.epoch
        mean_frames: float
        if isinstance(batch_size, int):
            mean_frames = max(min(batch_size, epoch.frames), 1)
        else:
            mean_frames = max(epoch.frames / max(len(epoch), 1), 1)
        window_frames = 0.0  # Those that this rank takes.
        self._batches_before: float = int(share.start) // ranks
        if isinstance(shuffle, Blocks):
            window_frames = shuffle.size * shuffle.window / (1 if shuffle.per_rank else ranks)
            # Under an `epoch_size`, an epoch may begin in the middle of a window.
            self._batches_before += epoch.draws_before / mean_frames / ranks
        self._sizer = _ChunkSizer(engine, mean_frames, window_frames / mean_frames)
        self._bulk = _Bulk(share, 0, 0)

    def cut(self, previous: range) -> ChunkRequest | None:
        """Return the chunk after the one with these steps, or None if that was the last."""
        first, sizer = previous.stop, self._sizer
        if first == self._share.steps:
            return None
        if first == 0:
            self._engine.require_plannable(int(sizer.batch_frames))
        size = sizer.next_size(math.inf if self._is_head_start and not first else len(previous))
        stop = min(sizer.chunk_stop(first, size, self._batches_before), self._share.steps)
        nbytes = (stop - first) * sizer.batch_bytes
        if not self._engine.footprint.is_even:
            count, nbytes = sizer.measure(self._request_later(first, stop)())
            stop = first + count
        return _chunk(self._request_later(first, stop), range(first, stop), nbytes, self._seed_key)

    def _request_later(self, first: int, stop: int) -> Callable[[], Request]:
        """Return a function that gives the frames of the steps from `first` up to `stop`."""
        if stop > self._bulk.stop:
            many = int(_BULK_FRAMES / self._sizer.batch_frames)
            if not self._is_head_start:
                many = min(many, 4 * first)
            self._bulk = _Bulk(self._share, first, min(max(stop, first + many), self._share.steps))
        return partial(self._bulk.request, first, stop)


def sampler_chunks(
    engine: Engine, batches: Iterator[Ints], seed_key: SeedKey
) -> Iterator[ChunkRequest]:
    """Yield chunks of the batches that a `batch_sampler` gives."""
    first = next(batches, None)
    if first is None:
        return
    sizer = _ChunkSizer(engine, len(first))
    step = 0
    for group in _group_batches(sizer, chain([first], batches)):
        whole, done = Request.from_batches(group), 0
        while done < len(group):
            count, nbytes = sizer.measure(_slice(whole, done, len(group)))
            steps = range(step, step + count)
            yield _chunk(partial(_slice, whole, done, done + count), steps, nbytes, seed_key)
            step, done = step + count, done + count


def _group_batches(sizer: _ChunkSizer, batches: Iterator[Ints]) -> Iterator[list[Ints]]:
    """Yield the batches in groups that have about as many frames as each chunk should."""
    group: list[Ints] = []
    frames = 0
    size = 1.0
    for batch in batches:
        group.append(batch)
        frames += len(batch)
        if frames >= size * sizer.batch_frames or len(group) >= _MOST_BATCHES:
            yield group
            group = []
            frames = 0
            size = sizer.next_size(size)
    if group:
        yield group


def _chunk(
    make_request: Callable[[], Request], steps: range, nbytes: float, seed_key: SeedKey
) -> ChunkRequest:
    """Return a chunk whose batches' seeds depend on their steps, and not on their frames."""
    return ChunkRequest(
        make_request, seed_keys=lambda _: map(seed_key, steps), steps=steps, nbytes=nbytes
    )


def _slice(request: Request, first: int, stop: int) -> Request:
    """Return the batches from `first` up to `stop` of a larger request."""
    frames, bounds = request
    return Request(frames[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first])
