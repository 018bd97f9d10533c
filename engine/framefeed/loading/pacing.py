"""Cutting an epoch into chunks. This decides speed and memory, and never the order."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TypeAlias

from framefeed.base.dtypes import Ints
from framefeed.loading.engine import CHUNKS_AHEAD, Engine
from framefeed.order.request import Request
from framefeed.read.stores import File

Requests: TypeAlias = Iterator[Callable[[], Request]]
"""For each chunk, a function that a background thread calls to get its frames."""

_CHUNK_BYTES = 48 << 20  # Large enough to hide the Python that each chunk costs.
_MOST_BATCHES = 512
_GROWTH = 2  # Chunks start at one batch, and grow no faster than they can be hidden.
_SLAB_FRAMES = 1 << 14


class Pace:
    """Fits chunks to an engine's buffer, for batches of about `batch_frames`.

    Chunks hold whole shuffle windows of `window_steps` batches if those fit, so that reads merge.
    """

    def __init__(self, engine: Engine, batch_frames: float, window_steps: float = 0) -> None:
        self._engine, self._batch_frames = engine, max(batch_frames, 1)
        self._buffer = engine.settings.buffer_bytes
        fits = 1 < window_steps <= self._buffer / 2 / self._batch_bytes()
        by_extent = any(isinstance(source, File) for source in engine.spec.sources)
        self._window = window_steps if fits and by_extent else 1

    def _batch_bytes(self) -> float:
        return self._batch_frames * self._engine.frame_bytes

    def _most_batches(self) -> float:
        room = min(self._buffer / (CHUNKS_AHEAD + 1), _CHUNK_BYTES)
        return max(min(room // self._batch_bytes(), _MOST_BATCHES), self._window)

    def ahead(self) -> int:
        """How many chunks may be loaded ahead of the one being consumed."""
        chunks = int(self._buffer / (self._most_batches() * self._batch_bytes()))
        return min(max(chunks - 1, 1), CHUNKS_AHEAD)

    def _after(self, batches: float) -> float:
        """The batches for the chunk after one of this many."""
        in_time = self._engine.timely_frames / self._batch_frames
        return max(1, min(_GROWTH * batches, self._most_batches(), in_time))

    def ordered(self, request: Callable[[int, int], Request], done: int, steps: int) -> Requests:
        """Chunks of `steps` batches that follow `done` others. `request` takes a range of steps."""
        first, slab_first, slab_stop = 0, 0, 0
        size: float = 1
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
            yield partial(_cut, slab, first - slab_first, stop - slab_first)
            first, size = stop, self._after(stop - first)

    def sampled(self, batches: Iterable[Ints]) -> Requests:
        """Chunks of batches that someone else has chosen."""
        chunk, frames = [], 0
        size: float = 1
        for batch in batches:
            chunk.append(batch)
            frames += len(batch)
            if frames >= size * self._batch_frames or len(chunk) >= _MOST_BATCHES:
                yield partial(Request.of, chunk)
                chunk, frames, size = [], 0, self._after(size)
        if chunk:
            yield partial(Request.of, chunk)


def _cut(slab: Callable[[], Request], first: int, stop: int) -> Request:
    frames, bounds = slab()
    return Request(frames[bounds[first] : bounds[stop]], bounds[first : stop + 1] - bounds[first])
