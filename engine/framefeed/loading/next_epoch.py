"""The *head start*: loading the next epoch's first chunk while this epoch ends.

It is taken only where nobody could tell: no batch, saved state or error changes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from framefeed.base.locks import cached_property
from framefeed.base.tasks import PerProcess, Task
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.atoms.pad_graphs import PadGraphs
from framefeed.loading.engine import BatchesAndCounter, ChunkRequest, Engine
from framefeed.loading.transforms import Transform
from framefeed.routes.local import LocalFiles
from framefeed.routes.sources import real_sources
from framefeed.storage.file import File

_MOST_FILES = 256  # Confirming more takes longer than starting an epoch afresh.


@dataclass
class _ExpectedEpoch:
    """The epoch that should come next, and how far its head start has got."""

    key: tuple[int, float, object]
    """All that decides its batches: its number, the position that it starts at, and the order."""
    first_chunk: ChunkRequest | None = None
    later_chunks: Iterable[ChunkRequest] = ()
    task: Task[BatchesAndCounter | None] | None = None
    """The loading of the first chunk, once that has begun."""


class NextEpochPrefetch:
    """Holds at most one chunk, which is used only if loading it now would give the same.

    Epochs get a head start once one has followed another, so a single pass does no more work.

    Args:
        engine: What loads the chunk.
        transforms: The loader's batch transforms.
    """

    def __init__(self, engine: Engine, transforms: Sequence[Transform]) -> None:
        self._engine = engine
        # A user's function may count its calls, or depend on what the loop does between epochs.
        self._is_pure = all(type(transform) in (Neighbors, PadGraphs) for transform in transforms)
        self._expected: PerProcess[_ExpectedEpoch] = PerProcess()

    @cached_property
    def _files(self) -> LocalFiles | None:
        """The files whose versions vouch for all the data, or None if it gets no head start.

        Arrays and readers can change unnoticed. From a bucket, an unused chunk would cost money.
        """
        files: list[File] = []
        for source in real_sources(self._engine.sources):
            if source.is_remote or len(files) > _MOST_FILES or not source.is_versioned:
                return None
            files += source.backing_files()
        return LocalFiles(files) if len(files) <= _MOST_FILES else None

    def begin_epoch(
        self,
        *,
        epoch: int,
        position: float,
        order: object,
        chunks: Iterator[ChunkRequest],
        cut_next_epoch: Callable[[], Iterator[ChunkRequest]],
    ) -> tuple[Iterator[ChunkRequest], Callable[[float], None]]:
        """Take over this epoch's head start if it has one, and prepare for the next epoch's.

        Args:
            epoch: The number of the epoch that begins.
            position: The batches of it that are done.
            order: All else that decides its batches. It is only compared.
            chunks: Its chunks, in case it has no head start.
            cut_next_epoch: Gives the chunks of the epoch after it.

        Returns:
            This epoch's chunks, and a function that starts on the next epoch's. Call that with the
            buffer's free bytes whenever this epoch has nothing left to load.
        """
        this_epoch = self._expected.get()
        if this_epoch is not None and this_epoch.key != (epoch, position, order):
            this_epoch = None
        next_epoch = _ExpectedEpoch(key=(epoch + 1, 0, order))
        self._expected.set(next_epoch)
        may_start = this_epoch is not None and self._is_pure

        def on_idle(room: float) -> None:
            if may_start and self._expected.get() is next_epoch and next_epoch.task is None:
                with suppress(Exception):  # That epoch raises it, if it ever comes.
                    self._start(next_epoch, cut_next_epoch, room)

        if this_epoch is not None:
            chunks = self._take_over(this_epoch) or chunks
        return chunks, on_idle

    def _start(
        self, expected: _ExpectedEpoch, cut: Callable[[], Iterator[ChunkRequest]], room: float
    ) -> None:
        """Start loading an epoch's first chunk, if the data allows and it fits in `room` bytes."""
        if self._files is None:
            return
        if expected.first_chunk is None:
            expected.later_chunks = chunks = cut()
            expected.first_chunk = next(chunks)
        if expected.first_chunk.nbytes <= room:
            expected.task = self._engine.submit_uncounted(expected.first_chunk)

    def _take_over(self, expected: _ExpectedEpoch) -> Iterator[ChunkRequest] | None:
        """Return an epoch's chunks with the first one loaded, or None if it had no head start.

        It is None after any error too: the epoch then starts afresh, and meets it at its own time.
        """
        if expected.first_chunk is None or expected.task is None or self._files is None:
            return None
        with self._engine.waiting(), suppress(Exception):
            loaded = expected.task.result()
            if loaded is None:
                return None
            batches, add_to_stats = loaded
            self._files.check_unchanged(np.arange(len(self._files.sizes)))
            add_to_stats()
            return chain([expected.first_chunk._replace(loaded=batches)], expected.later_chunks)
        return None

    def drop(self) -> None:
        """Let go of any chunk that was loaded early."""
        self._expected.set(None)
