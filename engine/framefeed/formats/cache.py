"""The one cache of decoded blocks, bounded for the whole process."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping

import cachetools

from framefeed.base.dtypes import Array

CACHE_BYTES = 256 << 20
BLOCK_BYTES = CACHE_BYTES // 4
"""Larger blocks are not given to the cache."""
_ENTRY_BYTES = 512

_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


_blocks: cachetools.LRUCache[Hashable, Array] = cachetools.LRUCache(
    CACHE_BYTES, lambda block: block.nbytes + _ENTRY_BYTES
)


@cachetools.cached(_blocks, key=lambda key, _: key, lock=_lock)
def kept(key: Hashable, decode: Callable[[], Array]) -> Array:
    """The block stored under `key`, decoded now if it is not there."""
    return decode()


def find(keys: Iterable[Hashable]) -> list[Array | None]:
    with _lock:
        return list(map(_blocks.get, keys))


def keep(blocks: Mapping[Hashable, Array]) -> None:
    with _lock:
        _blocks.update(blocks)
