"""Telling whether the block cache pays for boxes.

With a fast codec, putting a block in the cache takes about as long as decoding it. So in a full
shuffle of an array that is far larger than the cache, it is quicker to keep nothing.
"""

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.formats.block_cache import CACHE_BYTES
from framefeed.formats.blocks.codecs import CodecName

FAST_CODECS: frozenset[CodecName] = frozenset(
    ["blosc", "lz4", "lz4 pieces", "bitshuffle", "bitshuffle+lz4", "shuffle"]
)
_LEAST_HIT_RATE = 0.5
_MOST_BLOCKS = 1 << 16
_SLOTS_PER_BLOCK = 8
_SPREAD = 1_000_003  # A prime, which keeps the blocks of different arrays apart.


class ReuseWatch:
    """Estimates the hit rate that the cache would have if it took every block.

    That does not depend on what the cache really holds. Threads may race, which only blurs it.

    Args:
        block_bytes: The size of a decoded block.
    """

    def __init__(self, block_bytes: int) -> None:
        self._room = min(max(CACHE_BYTES // block_bytes, 1), _MOST_BLOCKS)
        """The blocks that the cache holds."""
        self._keys = np.full(_SLOTS_PER_BLOCK * self._room + 1, -1)
        self._times = np.zeros_like(self._keys)
        """For the block in each slot of `_keys`, the `_clock` at which it was last wanted."""
        self._clock = 0
        """How many blocks have been wanted so far."""
        self._hit_rate = 1.0

    def cache_pays(self, members: Ints, numbers: Ints) -> bool:
        """Note that a chunk wants these blocks, and return whether it should use the cache."""
        keys = members * _SPREAD + numbers
        slots = keys % len(self._keys)
        hits = (self._keys[slots] == keys) & (self._clock - self._times[slots] < self._room)
        self._clock += len(keys)
        self._keys[slots], self._times[slots] = keys, self._clock
        weight = len(keys) / (len(keys) + self._room)
        self._hit_rate += weight * (float(hits.mean()) - self._hit_rate)
        return self._hit_rate >= _LEAST_HIT_RATE
