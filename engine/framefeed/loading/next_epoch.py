"""Beginning a Loader's epochs, and the *head start*: loading the next one's first chunks early.

It is taken only where nobody could tell: no batch, saved state or error changes.
"""

import copy
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from framefeed.base.locks import cached_property
from framefeed.base.tasks import PerProcess
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.atoms.pad_graphs import PadGraphs
from framefeed.loading.chunking import ShareCutter
from framefeed.loading.engine import Engine
from framefeed.loading.prefetch import ChunkQueue
from framefeed.loading.schedule import Schedule
from framefeed.loading.transforms import Transform
from framefeed.order.ranks import Shard
from framefeed.order.share import Share
from framefeed.routes.local import LocalFiles
from framefeed.routes.sources import real_sources
from framefeed.storage.file import File

_MOST_FILES = 256  # Confirming more takes longer than starting an epoch afresh.


class EpochStarter:
    """Begins each epoch, with the chunks that were loaded early if loading now would give the same.

    Epochs get a head start once one has followed another, so a single pass does no more work.

    Args:
        engine: What loads the chunks.
        transforms: The loader's batch transforms.
    """

    def __init__(self, engine: Engine, transforms: Sequence[Transform]) -> None:
        self._engine = engine
        # A user's function may count its calls, or depend on what the loop does between epochs.
        self._is_pure = all(type(transform) in (Neighbors, PadGraphs) for transform in transforms)
        self._expected: object = None
        """All that decides the batches of the epoch that should come next."""
        self._head_start: PerProcess[_HeadStart] = PerProcess()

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

    def begin(
        self, schedule: Schedule, shard: Shard, number: int, position: float
    ) -> tuple[Share, ChunkQueue]:
        """Return this rank's share of an epoch from a position on, and the queue of its chunks."""
        engine = self._engine
        is_expected = self._expected == (number, position, schedule.ordering, shard)
        self._expected = (number + 1, 0, schedule.ordering, shard)
        head_start = self._head_start.get()
        self._head_start.set(None)
        begun = None if head_start is None else head_start.end(is_wanted=is_expected)
        epoch = schedule[number]  # In any case, since a schedule remembers the one it gave last.
        if begun is None:
            share = Share(epoch, shard, position)
            cutter = ShareCutter(engine, schedule, number, share, is_head_start=False)
            queue = ChunkQueue(engine, cutter.cut, cuts_anywhere=True)
        else:
            share, queue = begun
        # One batch that loads in a moment would take longer to hand to a worker and back.
        is_brief = share.steps == 1 and engine.is_brief(share.epoch.frames / shard.world_size)
        if is_expected and self._is_pure and not is_brief:
            with suppress(Exception):  # An epoch that reads those files raises it.
                if self._files is not None:
                    # A copy, for the same reason.
                    upcoming = _HeadStart(
                        engine, self._files, copy.copy(schedule), shard, number + 1
                    )
                    self._head_start.set(upcoming)
                    queue.on_idle = upcoming.load
        return share, queue

    def drop(self) -> None:
        """Let go of any chunks that were loaded early."""
        if (head_start := self._head_start.get()) is not None:
            head_start.end(is_wanted=False)


class _HeadStart:
    """The first chunks of an epoch that has not begun. Thread-safe.

    Args:
        engine: What loads them.
        files: Those whose versions vouch for them.
        schedule: What the epoch comes from.
        shard: Which rank this is.
        number: Which epoch it is.
    """

    def __init__(
        self, engine: Engine, files: LocalFiles, schedule: Schedule, shard: Shard, number: int
    ) -> None:
        self._engine, self._files = engine, files
        self._schedule, self._shard, self._number = schedule, shard, number
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._begun: tuple[Share, ChunkQueue] | None = None
        self._has_ended = False

    def load(self, room: float, slots: int) -> None:
        """Start as many chunks as fit in `room` bytes, up to `slots` in all."""
        if os.getpid() != self._pid:  # A forked child may find the lock taken.
            return
        with self._lock, suppress(Exception):  # That epoch raises it, if it ever comes.
            if self._has_ended:
                return
            if self._begun is None:
                engine, schedule, number = self._engine, self._schedule, self._number
                share = Share(schedule[number], self._shard, 0)
                cutter = ShareCutter(engine, schedule, number, share, is_head_start=True)
                self._begun = share, ChunkQueue(engine, cutter.cut, cuts_anywhere=True)
            self._begun[1].start_chunks(room, slots, early=True)

    def end(self, is_wanted: bool) -> tuple[Share, ChunkQueue] | None:
        """Load no more, and return the epoch's share and queue if it is wanted and still right."""
        with self._lock:
            begun, self._begun, self._has_ended = self._begun, None, True
        if begun is None:
            return None
        if is_wanted:
            with suppress(Exception):  # The epoch then starts afresh, and meets it at its own time.
                self._files.check_unchanged(np.arange(len(self._files.sizes)))
                return begun
        begun[1].cancel()
        return None
