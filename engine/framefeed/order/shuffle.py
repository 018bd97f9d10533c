"""Permutations that need no table: any position's value is computed from a key."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import whole_number
from framefeed.jit.compiling import compiled_brief

_ODD = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@dataclass(frozen=True)
class Blocks:
    """Shuffle runs of `size` neighbouring frames, then mix the frames of `window` runs at a time.

    Reads then merge into extents of `size` frames. With `per_rank`, each rank has windows of its
    own, so that no two fetch the same bytes; the order then depends on the number of ranks.
    """

    size: int
    window: int
    per_rank: bool = False

    def __post_init__(self) -> None:
        for name in ("size", "window"):
            object.__setattr__(self, name, whole_number(f"Blocks' {name}", getattr(self, name), 1))
        if self.per_rank not in (True, False):
            raise TypeError(f"Blocks' per_rank must be True or False, not {self.per_rank!r}.")
        object.__setattr__(self, "per_rank", bool(self.per_rank))


def key_of(*parts: object) -> Array:
    """A key as an array of one. It is a hash, so neighbouring seeds and epochs share nothing."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u8").astype(np.uint64)


def subkeys(keys: Array, numbers: Any) -> Array:
    """An independent key for each number."""
    x = keys + (np.asarray(numbers).astype(np.uint64).reshape(-1) + np.uint64(1)) * np.uint64(
        _ODD[0]
    )
    x = (x ^ (x >> np.uint64(30))) * np.uint64(_ODD[1])
    x = (x ^ (x >> np.uint64(27))) * np.uint64(_ODD[2])
    mixed: Array = x ^ (x >> np.uint64(31))
    return mixed


def permute(positions: Ints, lengths: Ints, keys: Array) -> Ints:
    """Each position's value in the permutation of `range(length)` that its key picks.

    `lengths` and `keys` have one entry, or one for each position.
    """
    values = positions.copy()
    _permute(values, lengths, keys, np.empty_like(values))
    return values


@compiled_brief
def _permute(values: Ints, lengths: Ints, keys: Array, pending: Ints) -> None:
    """A Feistel network permutes the next power of two; values past the end go round again.

    Each pass takes every pending value once, so the processor can overlap them.
    """
    one, length, bits, count = np.uint64(1), 0, 0, len(values)
    for i in range(count):
        pending[i] = i
    while count:
        passing, count = count, 0
        for number in range(passing):
            i = pending[number]
            if lengths[min(i, len(lengths) - 1)] != length:
                length, bits = lengths[min(i, len(lengths) - 1)], 6
                while 1 << bits < length:
                    bits += 1
            key, x = keys[min(i, len(keys) - 1)], np.uint64(values[i])
            low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
            high, low = x >> low_bits, x & ((one << low_bits) - one)
            # Narrow halves need more rounds to mix well.
            for _ in range(3 if bits >= 16 else 6):
                h = (low + key) * np.uint64(_ODD[1])
                h = (h ^ (h >> np.uint64(32))) * np.uint64(_ODD[2])
                high ^= h >> (np.uint64(64) - high_bits)
                key += np.uint64(_ODD[0])
                h = (high + key) * np.uint64(_ODD[1])
                h = (h ^ (h >> np.uint64(32))) * np.uint64(_ODD[2])
                low ^= h >> (np.uint64(64) - low_bits)
                key += np.uint64(_ODD[0])
            values[i] = np.int64((high << low_bits) | low) if length > 1 else 0
            pending[count] = i
            count += values[i] >= max(length, 1)


def permute_blocks(
    positions: Ints, lengths: Ints, keys: Array, blocks: Blocks, limits: Ints | None = None
) -> Ints:
    """As `permute`, in the manner of `blocks`.

    `limits` has the start and the stop of each position's stretch, which no window reaches out of.
    """
    size, span = min(blocks.size, 1 << 61), min(blocks.size * blocks.window, 1 << 61)
    start, stop = (0, lengths) if limits is None else limits
    within = (positions - start) % span
    first = positions - within
    mixed = first + permute(
        within, np.minimum(span, stop - first), subkeys(subkeys(keys, 0), first // span)
    )
    block, offset = np.divmod(mixed, size)
    whole = lengths // size
    # The short run stays last. Turning the whole circle changes which frames it holds.
    moved = permute(np.where(block < whole, block, 0), np.maximum(whole, 1), subkeys(keys, 1))
    turn = (subkeys(keys, 2) % lengths.astype(np.uint64)).astype(np.int64)
    values: Ints = (np.where(block < whole, moved, block) * size + offset + turn) % lengths
    return values
