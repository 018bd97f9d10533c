"""Cutting an epoch into chunks. This decides speed and memory, and never the order."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.devices.executor import Batch
from framefeed.loading.engine import Engine, Pending, Wanted
from framefeed.loading.footprint import LEEWAY
from framefeed.order.request import Request

_CHUNK_BYTES = 48 << 20  # Large enough to hide the Python that each chunk costs.
_MOST_BATCHES = 512
_GROWTH = 2  # Chunks start at one batch, and grow no faster than they can be hidden.
_RESTART = 8
_SLAB_FRAMES = 1 << 14


class Cut(NamedTuple):
    """A chunk of an epoch."""

    request: Callable[[], Request]
    """A background thread calls it to get the frames."""
    batches: int
    nbytes: float
    loaded: Iterator[Batch] | None = None
    """Its batches, if it had a head start."""


class Pace:
    """Fits chunks to an engine's buffer, for batches of about `batch_frames`.

    Chunks hold whole shuffle windows of `window_steps` batches if those fit, so that reads merge.
    """

    def __init__(self, engine: Engine, batch_frames: float, window_steps: float = 0) -> None:
        self._engine, self._batch_frames = engine, max(batch_frames, 1)
        self._batch_bytes = self._batch_frames * engine.footprint.mean
        buffer = engine.settings.buffer_bytes
        fits = window_steps > 1 and engine.holds_window(window_steps * self._batch_frames)
        self._window = window_steps if fits else 1
        room = min(buffer / (engine.chunks_ahead + 1), _CHUNK_BYTES)
        self._most_batches = max(min(room // self._batch_bytes, _MOST_BATCHES), self._window)
        self._most_bytes = LEEWAY * max(room, self._window * self._batch_bytes)

    def _after(self, batches: float) -> float:
        """The batches for the chunk after one of this many."""
        in_time = self._engine.timely_frames / self._batch_frames
        return max(1, min(_GROWTH * batches, self._most_batches, in_time))

    def ordered(
        self, request: Callable[[int, int], Request], done: int, steps: int, early: bool
    ) -> Iterator[Cut]:
        """Chunks of `steps` batches that follow `done` others. `request` takes a range of steps.

        If the first chunk is loaded `early`, it is of full size, and hides the next ones' growth.
        """
        first, slab_first, slab_stop = 0, 0, 0
        if steps:
            self._engine.require_plannable(int(self._batch_frames))
        size = self._after(math.inf) if early else 1
        while first < steps:
            windows = math.floor((done + first) / self._window + 1e-9) + max(
                1, size // self._window
            )
            stop = min(max(math.ceil(windows * self._window - 1e-9) - done, first + 1), steps)
            if stop > slab_stop:
                # The order of many chunks costs little more than that of one.
                many = first + min(int(_SLAB_FRAMES / self._batch_frames), 4 * first)
                slab_first, slab_stop = first, min(max(stop, many), steps)
                slab = cache(partial(request, slab_first, slab_stop))
            chunk = partial(_part, slab, first - slab_first, stop - slab_first)
            if self._engine.footprint.is_even:
                yield Cut(chunk, stop - first, (stop - first) * self._batch_bytes)
            else:
                yield from self._fitted(chunk())
            size = self._after((stop - first) / (_RESTART if early and not first else 1))
            first = stop

    def sampled(self, batches: Iterable[Ints]) -> Iterator[Cut]:
        """Chunks of batches that someone else has chosen."""
        chunk, frames = [], 0
        size: float = 1
        for batch in batches:
            chunk.append(batch)
            frames += len(batch)
            if frames >= size * self._batch_frames or len(chunk) >= _MOST_BATCHES:
                yield from self._fitted(Request.of(chunk))
                chunk, frames, size = [], 0, self._after(size)
        if chunk:
            yield from self._fitted(Request.of(chunk))

    def _fitted(self, request: Request) -> Iterator[Cut]:
        """A chunk that was sized for mean frames, in pieces if its own are larger."""
        self._engine.require_plannable(len(request.frames))
        ends = np.append(0, self._engine.footprint.of_batches(request).cumsum())
        first = 0
        while first < len(ends) - 1:
            fitting = int(ends.searchsorted(ends[first] + self._most_bytes, side="right")) - 1
            stop = max(fitting, first + 1)
            piece = partial(_part, lambda: request, first, stop)
            yield Cut(piece, stop - first, ends[stop] - ends[first])
            first = stop


def _part(whole: Callable[[], Request], first: int, stop: int) -> Request:
    frames, bounds = whole()
    return Request(frames[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first])


def _identities(identity: Callable[[int], object], steps: range, _: Request) -> Iterable[object]:
    return map(identity, steps)


def prefetched(
    engine: Engine,
    cuts: Iterator[Cut],
    identity: Callable[[int], object],
    on_chunk: Callable[[], None],
    on_idle: Callable[[float], None] | None,
) -> Generator[tuple[Batch, bool], None, None]:
    """Each batch, and whether it is the last. Chunks are loaded ahead as the buffer allows.

    `identity` gives what seeds the transforms of the batch at a step. `on_chunk` is called as each
    chunk arrives, and `on_idle` with the free bytes when there is room but nothing left to load.
    """
    queue: deque[tuple[Pending | None, Cut]] = deque()
    coming, step, most = next(cuts, None), 0, engine.chunks_ahead

    def load_ahead(in_use: float) -> None:
        nonlocal coming, step
        room = engine.settings.buffer_bytes - in_use - sum(cut.nbytes for _, cut in queue)
        while coming and len(queue) < most and (not queue or coming.nbytes <= room):
            steps = range(step, step := step + coming.batches)
            wanted = Wanted(coming.request, identities=partial(_identities, identity, steps))
            queue.append((None if coming.loaded else engine.submit(wanted), coming))
            room, coming = room - coming.nbytes, next(cuts, None)
        if on_idle and not coming and len(queue) < most:
            on_idle(room)

    try:
        load_ahead(0)
        while queue:
            pending, cut = queue.popleft()
            batches = pending.result() if pending else cut.loaded or ()
            on_chunk()
            load_ahead(cut.nbytes)
            last = 0 if queue else cut.batches
            for number, batch in enumerate(batches, 1):
                yield batch, number == last
            del batches
    finally:
        for pending, _ in queue:
            if pending:
                pending.cancel()
