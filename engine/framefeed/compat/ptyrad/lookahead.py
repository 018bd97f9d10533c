"""Batches for index tensors on a GPU that come again, as PtyRAD's do in every iteration."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

import framefeed as ff


@dataclass
class _Seen:
    version: int
    frames: list[int]
    following: list[int] | None = None
    """The frames that were asked for next, the last time."""


class Lookahead:
    """Reads each index tensor once, since that waits for all the work queued before it, and loads
    in the background the batch that followed it last time. Thread-safe."""

    def __init__(self, feed: ff.Feed) -> None:
        self._feed, self._lock = feed, threading.Lock()
        self._seen = WeakTensorKeyDictionary()
        self._latest: _Seen | None = None
        self._queued: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookahead, (self._feed,)

    def load(self, index: torch.Tensor) -> dict[str, torch.Tensor]:
        with self._lock:
            seen = self._seen.get(index)  # type: ignore[no-untyped-call]
            if seen is None or seen.version != index._version:
                seen = self._seen[index] = _Seen(index._version, index.tolist())
            queued, self._queued = self._queued, None
            if queued == seen.frames:
                (batch,) = self._feed.get_fused_batches()
            else:
                self._feed.cancel_prefetch()
                (batch,) = self._feed.load_batches([seen.frames])
            if self._latest is not None:
                self._latest.following = seen.frames
            self._latest = seen
            if seen.following is not None:
                self._feed.prefetch_fused_batches([seen.following])
                self._queued = seen.following
            return batch
