"""The one cache of decoded blocks, bounded for the whole process."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from framefeed.base.dtypes import Array

CACHE_BYTES = 256 << 20
BLOCK_BYTES = CACHE_BYTES // 4
"""No larger block is kept."""
_ENTRY_BYTES = 512


class _Cache:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._blocks: OrderedDict[Hashable, Array] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[], Array]) -> Array:
        """The block stored under `key`, decoded now if it is not there."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key]
        block = decode()
        with self._lock:
            if block.nbytes <= BLOCK_BYTES and key not in self._blocks:
                self._blocks[key] = block
                self._nbytes += block.nbytes + _ENTRY_BYTES
                while self._nbytes > CACHE_BYTES:
                    self._nbytes -= self._blocks.popitem(last=False)[1].nbytes + _ENTRY_BYTES
        return block


blocks = _Cache()
os.register_at_fork(after_in_child=blocks.reset)  # Another thread may have held the lock.
