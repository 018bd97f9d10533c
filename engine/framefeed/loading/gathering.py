"""A Feed for graphs that are already in the memory of a CPU run.

nvalchemi's DataLoader asks for chunks of two batches. Gathering those takes less time than handing
them to a thread, and less than planning them. So they wait in the queue, and when the first is
needed both are loaded with one plan.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from framefeed.devices.executor import Batch
from framefeed.loading.engine import Engine, Pending, Wanted
from framefeed.loading.feed import Feed, request_of
from framefeed.order.request import Request

_MOST_BYTES = 8 << 20


class _Waiting(Pending):
    def __init__(self, engine: Engine, request: Request) -> None:
        super().__init__(engine, Wanted(lambda: request))
        self.request = request
        self.follower: _Waiting | None = None
        self.batches: Iterator[Batch] | None = None

    def result(self) -> Iterator[Batch]:
        if self.batches is not None:
            return self.batches
        if self.follower is None:
            return super().result()
        (frames, bounds), (more, edges) = self.request, self.follower.request
        both = Request(
            np.concatenate([frames, more]), np.concatenate([bounds, edges[1:] + len(frames)])
        )
        batches = self._engine.load(Wanted(lambda: both))
        own = list(islice(batches, len(bounds) - 1))
        self.follower.batches = batches
        return iter(own)


class GatheringFeed(Feed):
    def prefetch_fused_batches(self, index_lists: Iterable[Any], stream: Any = None) -> None:
        engine, index_lists = self._engine, list(index_lists)
        if engine.settings.device.type == "cpu" and (request := request_of(index_lists, len(self))):
            small = engine.footprint.at_most(request, _MOST_BYTES) <= _MOST_BYTES
            with self._lock:
                if small and len(self._queue) < 2:
                    waiting = _Waiting(engine, request)
                    if self._queue and isinstance(leader := self._queue[0][0], _Waiting):
                        leader.follower = waiting
                    self._queue.append((waiting, 0))
                    return
        super().prefetch_fused_batches(index_lists, stream)
