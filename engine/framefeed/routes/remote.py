"""The `remote` route: from a chunk's extents to few requests, many of them in flight."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.memory import BufferPool
from framefeed.jit.records import ALIGNMENT, Records
from framefeed.routes.extents import MergedReads, gaps_between, merge_extents
from framefeed.routes.node_cache import PAGE, FileRange, NodeCache
from framefeed.storage.request_pool import RequestPool, pause

_NEAR_BYTES = 64 << 10  # A request costs more than this many bytes that nobody wants.
_UNWANTED_SHARE = 1 / 32  # Any chunk may fetch this much more than it wants, to save requests.
_SPARE_BYTES = 16 << 20  # A chunk of scattered extents may fetch up to this much more.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 1 << 20, 8 << 20
_PIECES = 12  # One connection to a bucket is far slower than the machine's network.
_LEAST_STAGGERED_BYTES = 4 << 20  # A smaller download takes little of the link's time.
_STAGGER = 0.85  # Of an even spacing. Below 1, it cannot hold back downloads that keep their pace.
_MOST_GAP_SECONDS = 0.02  # So that one download that stalled does not delay the next ones.
_BYTES = np.dtype(np.uint8)


class _Stagger:
    """Spaces out the starts of downloads that overlap. Thread-safe.

    Those that start together share the link, and so end together. It then idles until the next
    ones' first bytes come.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = self._most_running = 0
        self._gap_seconds = self._next_start = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until a download may start, and take the next gap from how long it then takes."""
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next_start) if self._running else now
            self._next_start = start + self._gap_seconds
            self._running += 1
            self._most_running = max(self._most_running, self._running)
        try:
            pause(start - now)
            yield
        finally:
            with self._lock:
                self._running -= 1
                even_gap = (time.monotonic() - start) / self._most_running
                self._gap_seconds = min(_STAGGER * even_gap, _MOST_GAP_SECONDS)


class RemoteReader:
    """Makes the requests of one Feed, Loader or dataset, in one process. Thread-safe.

    Args:
        cache: The node cache to which all that is fetched is added.
        spare_bytes: The most bytes between scattered extents that a chunk may fetch as well.
        keep: How many chunks' buffers are used again.

    Attributes:
        pool: The pool for all of its owner's calls that may stall. Closing it abandons them.
        requests: How many requests `download` has made.
        fetched_bytes: How many bytes those have asked for, wanted or not.
    """

    def __init__(
        self, cache: NodeCache | None = None, spare_bytes: int = _SPARE_BYTES, keep: int = 0
    ) -> None:
        self.cache = cache
        self.pool = RequestPool()
        self.requests = 0
        self.fetched_bytes = 0
        self._spare_bytes = min(spare_bytes, _SPARE_BYTES)
        self._buffers = BufferPool(keep)
        self._stagger = _Stagger()
        self._counts_lock = threading.Lock()

    def download(self, files: Sequence[Any], extents: Records) -> tuple[Array, Ints]:
        """Request extents, and return an array that holds them, with the address of each.

        `files` has the sources by id. No extent may be empty. Requests never write to a batch or to
        pinned memory, since they may outlive the chunk.
        """
        reads = self._plan_reads(extents)
        memory, address = self._buffers.take(reads.nbytes, _BYTES)
        pieces = list(_split_into_requests(files, reads, memory.data))
        with self._stagger.turn() if reads.nbytes >= _LEAST_STAGGERED_BYTES else nullcontext():
            self.pool.run([partial(file.read_into, offset, part) for file, offset, part in pieces])
        with self._counts_lock:
            self.requests += len(pieces)
            self.fetched_bytes += reads.nbytes
        if self.cache is not None:
            self.pool.run_one(partial(self.cache.add, pieces))
        return memory, address + reads.extent_starts[: len(extents)]

    def _plan_reads(self, extents: Records) -> MergedReads:
        """Merge extents into reads, also across their smallest gaps.

        Where they come in runs already, the bytes between those are another window's or another
        rank's, so few are taken.
        """
        unit = 1 if self.cache is None else PAGE
        touching = merge_extents(extents, unit, ALIGNMENT)
        gaps = gaps_between(touching.extents, _NEAR_BYTES)
        unwanted = gaps["nbytes"].cumsum()
        n_bridged = unwanted.searchsorted(touching.nbytes * _UNWANTED_SHARE, side="right")
        is_scattered = 2 * (len(touching.extents) - n_bridged) > len(extents)
        if is_scattered:
            n_bridged = max(n_bridged, unwanted.searchsorted(self._spare_bytes, side="right"))
        # The gaps come last, so `extent_starts` begins with the wanted extents.
        return merge_extents(np.concatenate([extents, gaps[:n_bridged]]), unit, ALIGNMENT)


def _split_into_requests(
    files: Sequence[Any], reads: MergedReads, memory: memoryview
) -> Iterator[FileRange]:
    """Yield the piece of `memory` for each request. Large reads are cut evenly, at whole pages."""
    least = min(max(reads.nbytes // _PIECES, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
    for (source, offset, nbytes), at in zip(
        reads.extents.tolist(), reads.starts.tolist(), strict=True
    ):
        file = files[source]
        nbytes = min(nbytes, file.size - offset)  # The last page is short.
        count = max(nbytes // least, 1)
        edges = [(nbytes * number // count) & -PAGE for number in range(count)]
        for start, stop in pairwise([*edges, nbytes]):
            yield FileRange(file, offset + start, memory[at + start : at + stop])
