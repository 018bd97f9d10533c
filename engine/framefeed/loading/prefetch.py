"""Loading a Loader's chunks ahead of the consumer.

The consumer's thread does little at a chunk's start: it takes the chunk, and wakes a worker to
*fill* the queue, which is to cut further chunks and start loading them.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeAlias

from framefeed.base.tasks import PerProcess
from framefeed.devices.executor import Batch
from framefeed.loading.engine import ChunkRequest, Engine, PendingChunk
from framefeed.order.request import Request

CutChunk: TypeAlias = Callable[[range], ChunkRequest | None]
"""Gives the chunk after the one with these steps, or None after the last."""

_STEP_START_SECONDS = 0.0005  # By then the consumer has freed its last batch, and begun its step.
_BEFORE_THE_FIRST = ChunkRequest(lambda: Request.from_batches([]))


class ChunkQueue:
    """The chunks of one iterator, of which a few are loaded ahead, as the buffer allows.

    Args:
        engine: What loads them.
        cut: Each chunk is cut late, so that it is sized by the latest times.
        cuts_anywhere: Whether `cut` may be called on any thread, and again after an error or a
            fork. If not, only the consumer's thread fills the queue.

    Attributes:
        on_idle: If set, it is called with the bytes and the number of chunks that there is room
            for, whenever nothing is left to load.
    """

    def __init__(self, engine: Engine, cut: CutChunk, *, cuts_anywhere: bool) -> None:
        self.on_idle: Callable[[float, int], None] | None = None
        self._engine = engine
        self._cut = cut
        self._cuts_anywhere = cuts_anywhere
        self._chunks = deque([PendingChunk(engine, _BEFORE_THE_FIRST)])
        """The chunk in use, and then those ahead. The last may not have started.

        Each change is one operation, so the consumer takes a chunk without the lock, and a forked
        child finds no change half made.
        """
        self._locks: PerProcess[threading.Lock] = PerProcess()
        """Held while a chunk is cut or started."""
        self._is_all_cut = False
        self._is_cancelled = False

    def batches(self, on_chunk: Callable[[], None]) -> Generator[tuple[Batch, bool], None, None]:
        """Yield each batch, and whether it is the last. Call `on_chunk` as each chunk comes."""
        try:
            while self._has_next():
                batches, needs_worker = self._take_next()
                on_chunk()
                count = len(self._chunks[0].chunk.steps)
                for number, batch in enumerate(batches, 1):
                    if needs_worker:
                        # It is woken last, or it would take the GIL from this thread. An error is
                        # dropped there, and the consumer meets it when it needs that chunk.
                        self._engine.offer(self._fill)
                        needs_worker = False
                    yield batch, number == count and not self._has_next()
                del batches  # Its memory is free while the next chunk is waited for.
        finally:
            self.cancel()

    def _has_next(self) -> bool:
        """Return whether a chunk follows the one in use."""
        if len(self._chunks) == 1 and not self._is_all_cut:
            with self._locks.get_or_make(threading.Lock):
                if len(self._chunks) == 1:
                    self._cut_one()
        return len(self._chunks) > 1

    def _take_next(self) -> tuple[Iterator[Batch], bool]:
        """Move on to the next chunk, and return its batches and whether a worker is to `_fill`."""
        pending = self._chunks[1]
        if not pending.has_started:
            self._start_needed(pending)
        is_late = pending.is_loading
        batches = pending.result()
        self._chunks.popleft()
        if is_late or not self._cuts_anywhere:  # Workers that are late have no time for it.
            return batches, self._start_ahead() is not None and self.on_idle is not None
        return batches, self.on_idle is not None or self._has_next()

    def _start_needed(self, pending: PendingChunk) -> None:
        """Start the chunk that the consumer needs now, or else leave a brief one to its thread."""
        if self._engine.is_brief(pending.chunk.nbytes / self._engine.footprint.mean):
            with self._locks.get_or_make(threading.Lock):  # A worker may be starting it.
                pending.has_started = True
        else:
            self._start_ahead()

    def _fill(self) -> None:
        """Start the chunks that fit, and pass on what room is left after the last."""
        is_behind = any(pending.is_loading for pending in list(self._chunks)[1:2])
        if not is_behind and self._engine.step_seconds > _STEP_START_SECONDS:
            # The consumer gives up the GIL for each tensor that it frees, and would get it back
            # only after most of this work.
            time.sleep(_STEP_START_SECONDS)
        spare = self._start_ahead()
        if spare is not None and self.on_idle is not None:
            self.on_idle(*spare)

    def _start_ahead(self) -> tuple[float, int] | None:
        """Do as `start_chunks`, with the whole buffer."""
        return self.start_chunks(self._engine.settings.buffer_bytes, self._engine.chunks_ahead)

    def start_chunks(
        self, room: float, slots: int, *, early: bool = False
    ) -> tuple[float, int] | None:
        """Cut and start chunks while they fit.

        Args:
            room: The bytes for the chunk in use and those ahead.
            slots: The most chunks ahead.
            early: Whether they are for an epoch that has not begun. If not, one chunk is always
                loaded ahead, whatever its size.

        Returns:
            The room and the slots that are left if every chunk has started, and else None.
        """
        with self._locks.get_or_make(threading.Lock):
            in_use, *ahead = list(self._chunks)
            room -= in_use.chunk.nbytes
            for slot in range(slots):
                pending = ahead[slot] if slot < len(ahead) else self._cut_one()
                if pending is None:
                    return room, slots - slot
                room -= pending.chunk.nbytes
                if not pending.has_started:
                    if self._is_cancelled or (room < 0 and (slot or early)):
                        break
                    pending.start(early=early)
        return None

    def _cut_one(self) -> PendingChunk | None:
        """Append the next chunk and return it, if there is one. The caller holds the lock."""
        chunk = None if self._is_all_cut else self._cut(self._chunks[-1].chunk.steps)
        if chunk is None:
            self._is_all_cut = True
            return None
        self._chunks.append(pending := PendingChunk(self._engine, chunk))
        return pending

    def cancel(self) -> None:
        """Drop the chunks that no thread has begun on, and start no more. This does not wait."""
        self._is_cancelled = True
        for pending in list(self._chunks):
            pending.cancel()
