"""`Feed`: batches by lists of indices, now or from a short queue. Its methods are nvalchemi's."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any, Self

import torch

from framefeed.base.errors import check_bool
from framefeed.base.indices import batch_frames, frame_numbers
from framefeed.base.tasks import PerProcess
from framefeed.datasets.dataset import Dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading.engine import ChunkRequest, Engine, PendingChunk
from framefeed.loading.options import Options
from framefeed.loading.placement import Placement
from framefeed.loading.stats import Stats
from framefeed.loading.transforms import Transform, validate_transforms
from framefeed.order.request import Request
from framefeed.plan.spec import Collate

QUEUE_DEPTH = 2


class Feed:
    """Load the batches that you name by lists of indices, several at a time.

    Use it where you know the next batch only as you go, and a `Loader` for epochs. Batches are as a
    `Loader`'s: dicts of tensors on `device`, with `frame_index`, that belong to you. A feed is
    thread-safe, and its methods follow nvalchemi's. `len(feed)` is the dataset's length. See
    docs/training.md#choose-the-batches-yourself.

    An index list is a list, range, array or tensor. Negative indices wrap, an index out of range is
    an `IndexError`, and an empty list is a `ValueError`.

    The options are those of `Loader`, which says more of each.

    Args:
        dataset: What `ff.open` or another opener returned.
        device: Where the batches go. `"auto"` is this rank's GPU if there is one, else the CPU.
        backend: What uploads to a GPU: `"dali"`, `"native"` or `"auto"`.
        io: How local files are read: `"mmap"`, `"pread"`, `"direct"` or `"auto"`.
        collate: `"stack"`, `"pad"` or `"pack"`, or a dict of these by field.
        resident: Whether to load the stored bytes onto the device once, and gather batches there.
        threads: The threads that load. By default, this process's share of the cores.
        buffer_bytes: The memory for queued chunks, 256 MiB by default. A second chunk that would
            pass it is loaded only when you ask for it.
        batch_transforms: Functions to run in turn on each batch. A parameter named `generator` gets
            a `torch.Generator` that is seeded by the batch's indices.
        cache: A local folder in which to keep what is fetched from a bucket.
        cache_bytes: The most that this folder may hold.

    Example:
        >>> dataset = ff.open_frames({"x": np.arange(10, 20)})
        >>> feed = ff.Feed(dataset, device="cpu")
        >>> [batch["x"].tolist() for batch in feed.load_batches([[0, 1], [-1]])]
        [[10, 11], [19]]
        >>> feed.prefetch_fused_batches([range(3), range(3, 5)])
        >>> feed.has_pending_fused_batches()
        True
        >>> [batch["x"].tolist() for batch in feed.get_fused_batches()]
        [[10, 11, 12], [13, 14]]
        >>> feed.prefetch_fused_batches([[5]])
        >>> feed.cancel_prefetch()
        >>> feed.prefetch_count
        0
        >>> feed.close()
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
        options = Options(
            device=device,
            backend=backend,
            io=io,
            collate=collate,
            resident=check_bool("resident", resident),
            threads=threads,
            buffer_bytes=buffer_bytes,
            batch_transforms=validate_transforms(batch_transforms),
            cache=cache,
            cache_bytes=cache_bytes,
        )
        self._set_up(dataset, options, unpickled=False)

    def __getstate__(self) -> tuple[Dataset, Options]:
        return self._dataset, self._options

    def __setstate__(self, state: tuple[Dataset, Options]) -> None:
        dataset, options = state
        self._set_up(dataset, options, unpickled=True)

    def _set_up(self, dataset: Dataset, options: Options, *, unpickled: bool) -> None:
        """Make what a new feed and an unpickled one both need. The queue starts empty."""
        self._dataset = dataset
        self._options = options
        self._placement = Placement(contents(dataset).columns, options, unpickled=unpickled)
        self._queue: deque[tuple[PendingChunk, float]] = deque()
        """Each chunk with its bytes, which are 0 for one that is loaded only when it is needed."""
        self._locks: PerProcess[threading.Lock] = PerProcess()

    @property
    def _lock(self) -> threading.Lock:
        """The queue's lock. Each process has its own, since a fork may copy it while it is held."""
        return self._locks.get_or_make(threading.Lock)

    def __len__(self) -> int:
        return len(self._dataset)

    def __repr__(self) -> str:
        return f"Feed({len(self):,} frames, {self._placement.describe()})"

    @property
    def field_names(self) -> list[str]:
        """The names of the dataset's fields."""
        return list(self._placement.spec.columns)

    @property
    def stats(self) -> Stats:
        """What has been loaded so far, and how. It has the members of `Loader.stats`."""
        return self._placement.stats

    def load_batches(self, index_lists: Iterable[Any], stream: Any = None) -> list[Batch]:
        """Load a batch for each list of indices now, and leave the queue alone.

        Args:
            index_lists: The frames of each batch.
            stream: A `torch.cuda.Stream` on which the batches may be used, beside the current one.

        Returns:
            The batches, which are complete, so no stream has to wait for them.
        """
        with self._placement.waits.call():
            request = validate_index_lists(index_lists, len(self))
            if request is None:
                return []
            engine = self._placement.follow_and_settle()
            engine.require_plannable(len(request.frames))
            return list(engine.load(ChunkRequest(lambda: request, stream)))

    def prefetch_fused_batches(self, index_lists: Iterable[Any], stream: Any = None) -> None:
        """Queue these batches as one chunk, and start loading it in the background.

        Args:
            index_lists: The frames of each batch. There must be at least one list.
            stream: A `torch.cuda.Stream` on which the batches may be used, beside the one that is
                current when they are taken.

        Raises:
            RuntimeError: Two chunks are queued already.
        """
        with self._placement.waits.call():
            request = validate_index_lists(index_lists, len(self))
            if request is None:
                raise ValueError("prefetch_fused_batches needs at least one list of indices.")
            self._enqueue(self._placement.follow_and_settle(), request, stream)

    def _enqueue(self, engine: Engine, request: Request, stream: Any) -> None:
        """Queue a chunk, and start it unless it would pass the buffer beside the one ahead."""
        engine.require_plannable(len(request.frames))
        buffer_bytes = engine.settings.buffer_bytes
        nbytes = engine.footprint.bound_bytes(request, harmless=buffer_bytes / QUEUE_DEPTH)
        pending = PendingChunk(engine, ChunkRequest(lambda: request, stream))
        with self._lock:
            if len(self._queue) >= QUEUE_DEPTH:
                raise RuntimeError(
                    f"The prefetch queue is full: {QUEUE_DEPTH} chunks are waiting. Take one with "
                    "get_fused_batches, or call cancel_prefetch."
                )
            bytes_ahead = sum(size for _, size in self._queue)
            if bytes_ahead and bytes_ahead + nbytes > buffer_bytes:
                self._queue.append((pending, 0))
            else:
                pending.start()
                self._queue.append((pending, nbytes))

    def get_fused_batches(self) -> Iterator[Batch]:
        """Yield the batches of the oldest chunk, which leaves the queue when iteration begins.

        An error in loading the chunk is raised here, with its own type.

        Raises:
            RuntimeError: No chunk is queued.
        """
        return self._placement.waits.each_next(self._oldest_batches())

    def _oldest_batches(self) -> Generator[Batch, None, None]:
        """Take the oldest chunk out of the queue, and yield its batches."""
        with self._lock:
            if not self._queue:
                raise RuntimeError("No chunk is pending. Call prefetch_fused_batches first.")
            pending, _ = self._queue.popleft()
        yield from pending.result()

    def has_pending_fused_batches(self) -> bool:
        """Return whether any chunk is queued, whether or not it has finished loading."""
        return bool(self._queue)

    @property
    def prefetch_count(self) -> int:
        """The number of queued chunks."""
        return len(self._queue)

    def cancel_prefetch(self, index: int | None = None) -> None:
        """Drop every queued chunk.

        Args:
            index: It is accepted for nvalchemi's sake, and changes nothing.
        """
        with self._lock:
            while self._queue:
                pending, _ = self._queue.pop()
                pending.cancel()

    def close(self) -> None:
        """Stop the threads, and free files, buffers and resident data.

        Leaving a `with` block or dropping the feed does so too. Batches already taken stay valid.
        """
        self.cancel_prefetch()
        self._placement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def validate_index_lists(index_lists: Iterable[Any], length: int) -> Request | None:
    """Check and copy a user's indices into `length` frames. Return None if there are no lists."""
    lists = list(index_lists)
    if not lists:
        return None
    if all(type(indices) is list and indices and type(indices[0]) is int for indices in lists):
        # What torch's samplers give. One conversion for the chunk costs less than one for each.
        return Request.from_batches(lists, frame_numbers(list(chain.from_iterable(lists)), length))
    return Request.from_batches([batch_frames(indices, length) for indices in lists])
