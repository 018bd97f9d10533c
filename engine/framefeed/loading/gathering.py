"""A Feed for graphs that are already in the memory of a CPU run.

nvalchemi's DataLoader asks for chunks of two batches. Gathering those takes less time than handing
them to a thread, and less than planning them. So they wait in the queue, and when the first is
needed both are loaded with one plan. Only `compat.nvalchemi.InMemoryDataset` uses this.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from framefeed.devices.executor import Batch
from framefeed.loading.engine import ChunkRequest, Engine, PendingChunk
from framefeed.loading.feed import QUEUE_DEPTH, Feed
from framefeed.order.request import Request

_MOST_BYTES = 8 << 20  # A larger chunk is worth a thread.


class _DeferredChunk(PendingChunk):
    """A queued chunk that is loaded only when it is taken, together with the one behind it."""

    def __init__(self, engine: Engine, request: Request) -> None:
        super().__init__(engine, ChunkRequest(lambda: request))
        self.request = request
        self.follower: _DeferredChunk | None = None
        """The chunk that was queued behind this one."""
        self.batches: Iterator[Batch] | None = None
        """This chunk's batches, if the chunk before it has loaded them."""

    def result(self) -> Iterator[Batch]:
        """Return this chunk's batches, and leave the follower's with the follower."""
        if self.batches is not None:
            return self.batches
        if self.follower is None:
            return super().result()
        first, second = self.request, self.follower.request
        both = Request(
            frames=np.concatenate([first.frames, second.frames]),
            bounds=np.concatenate([first.bounds, second.bounds[1:] + len(first.frames)]),
        )
        batches = self._engine.load(ChunkRequest(lambda: both))
        own = list(islice(batches, len(first.bounds) - 1))
        self.follower.batches = batches
        return iter(own)


class GatheringFeed(Feed):
    """A Feed that, on the CPU, loads small queued chunks in pairs on the thread that takes them."""

    def _enqueue(self, engine: Engine, request: Request, stream: Any) -> None:
        """Queue a chunk. Only a large one, or one for a GPU, starts to load."""
        on_cpu = engine.settings.device.type == "cpu"
        if on_cpu and engine.footprint.bound_bytes(request, _MOST_BYTES) <= _MOST_BYTES:
            with self._lock:
                if len(self._queue) < QUEUE_DEPTH:
                    chunk = _DeferredChunk(engine, request)
                    ahead = self._queue[0][0] if self._queue else None
                    if isinstance(ahead, _DeferredChunk):
                        ahead.follower = chunk
                    self._queue.append((chunk, 0))  # It takes no memory while it waits.
                    return
        super()._enqueue(engine, request, stream)  # This also refuses a full queue.
