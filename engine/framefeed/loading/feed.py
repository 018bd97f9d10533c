"""Feed: the fused-prefetch batch API."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Self

import torch

from framefeed.base.indices import batch_frames, frame_numbers
from framefeed.datasets.dataset import Dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading.engine import Engine, Pending, Stats, Wanted
from framefeed.loading.options import Options
from framefeed.loading.transforms import Transform, checked_transforms
from framefeed.order.request import Request
from framefeed.plan.spec import Collate

_QUEUE_DEPTH = 2


class Feed:
    """Loads the batches that lists of indices name, several at a time. Thread-safe.

    Every batch is a dict of tensors on `device` that belong to the caller, with `frame_index`.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: str | int | torch.device = "auto",
        backend: str = "auto",
        io: str = "auto",
        collate: Collate = "stack",
        resident: bool = False,
        threads: int | None = None,
        buffer_bytes: int | None = None,
        batch_transforms: Iterable[Transform] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        transforms = checked_transforms(batch_transforms)
        reading = device, backend, io, collate, resident, threads, buffer_bytes
        options = Options(*reading, transforms, cache, cache_bytes)
        self.__setstate__((dataset, options))

    def __getstate__(self) -> tuple[Dataset, Options]:
        return self._dataset, self._options

    def __setstate__(self, state: tuple[Dataset, Options]) -> None:
        self._dataset, self._options = state
        self._engine = Engine(contents(self._dataset).columns, self._options)
        self._queue: deque[tuple[Pending, float]] = deque()
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _lock(self) -> threading.Lock:
        """One for each process, since a fork may copy it while it is taken."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __len__(self) -> int:
        return len(self._dataset)

    def __repr__(self) -> str:
        settings = self._engine.settings
        return (
            f"Feed({len(self):,} frames, device={settings.device}, backend={settings.backend}, "
            f"io={settings.io})"
        )

    @property
    def field_names(self) -> list[str]:
        """The dataset's fields."""
        return list(self._engine.spec.columns)

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def load_batches(self, index_lists: Iterable[Any], stream: Any = None) -> list[Batch]:
        """One batch for each list of indices, now. The queue is left alone.

        Batches are complete on return. They may be used on the current CUDA stream and on `stream`.
        """
        request = request_of(index_lists, len(self))
        if request is None:
            return []
        self._engine.require_plannable(len(request.frames))
        return list(self._engine.load(Wanted(lambda: request, stream)))

    def prefetch_fused_batches(self, index_lists: Iterable[Any], stream: Any = None) -> None:
        """Start loading these batches in the background, as one chunk. Two chunks may be queued."""
        request = request_of(index_lists, len(self))
        if request is None:
            raise ValueError("prefetch_fused_batches needs at least one list of indices.")
        self._engine.require_plannable(len(request.frames))
        nbytes = self._engine.footprint.at_most(request, self._engine.settings.buffer_bytes / 2)
        with self._lock:
            if len(self._queue) >= _QUEUE_DEPTH:
                raise RuntimeError(
                    f"The prefetch queue is full: {_QUEUE_DEPTH} chunks are waiting. Take one with "
                    "get_fused_batches, or call cancel_prefetch."
                )
            ahead = sum(size for _, size in self._queue)
            if ahead and ahead + nbytes > self._engine.settings.buffer_bytes:
                self._queue.append((Pending(self._engine, Wanted(lambda: request, stream)), 0))
            else:
                self._queue.append((self._engine.submit(Wanted(lambda: request, stream)), nbytes))

    def get_fused_batches(self) -> Iterator[Batch]:
        """The batches of the oldest queued chunk, which leaves the queue when iteration begins."""
        with self._lock:
            if not self._queue:
                raise RuntimeError("No chunk is pending. Call prefetch_fused_batches first.")
            pending, _ = self._queue.popleft()
        yield from pending.result()

    def has_pending_fused_batches(self) -> bool:
        return bool(self._queue)

    @property
    def prefetch_count(self) -> int:
        """The number of queued chunks."""
        return len(self._queue)

    def cancel_prefetch(self, index: int | None = None) -> None:
        """Drop every queued chunk. `index` is accepted for nvalchemi's sake, and changes
        nothing."""
        with self._lock:
            while self._queue:
                self._queue.pop()[0].cancel()

    def close(self) -> None:
        """Stop the threads and release files and buffers. Batches already taken stay valid."""
        self.cancel_prefetch()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def request_of(index_lists: Iterable[Any], length: int) -> Request | None:
    """Check and copy users' lists of indices. None if there are no lists."""
    lists = list(index_lists)
    if not lists:
        return None
    if all(type(indices) is list and indices and type(indices[0]) is int for indices in lists):
        # What torch's samplers give. One conversion for the chunk costs less than one for each.
        return Request.of(lists, frame_numbers(list(chain.from_iterable(lists)), length))
    return Request.of([batch_frames(indices, length) for indices in lists])
