"""Permutations that need no table: any position's value is computed from a key."""

import hashlib
from dataclasses import dataclass

import numpy as np

from framefeed.base.descriptions import opaque
from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import check_bool, check_int
from framefeed.jit.compiling import compiled_brief

# SplitMix64's increment, and its two multipliers.
_GAMMA, _MIX_1, _MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MOST_FRAMES = 1 << 61  # In a run or a window, so that positions cannot overflow.


@opaque
@dataclass(frozen=True)
class Blocks:
    """A `shuffle` that keeps neighbouring frames together, so that reads are longer.

    It shuffles runs of `size` neighbouring frames, and then mixes the frames of `window` runs at a
    time. Reads then merge into extents of `size` frames. See docs/tuning.md#shuffle-in-runs.

    On patches, a run is a random sample of one region of neighbouring blocks, so that its patches
    share their reads and their decoding. Every patch still comes once.

    Args:
        size: The frames in a run.
        window: The runs that are mixed at one time.
        per_rank: Whether each rank has windows of its own, so that no two fetch the same bytes. The
            order then depends on the number of ranks.

    Example:
        >>> loader = ff.Loader(ff.synthetic(64, {"x": ()}), 16, shuffle=ff.Blocks(8, 2))
        >>> order = torch.cat([batch["frame_index"] for batch in loader])
        >>> sorted(order.tolist()) == list(range(64))
        True
    """

    size: int
    window: int
    per_rank: bool = False

    def __post_init__(self) -> None:
        for name in ("size", "window"):
            object.__setattr__(self, name, check_int(f"Blocks' {name}", getattr(self, name), 1))
        object.__setattr__(self, "per_rank", check_bool("Blocks' per_rank", self.per_rank))


def rng_key(*parts: object) -> Array:
    """Return a key for these parts, as an array of one uint64.

    It is a hash, so neighbouring seeds and epochs share nothing.
    """
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u8").astype(np.uint64)


def subkeys(keys: Array, numbers: Ints | int) -> Array:
    """Derive an independent key for each number, by SplitMix64."""
    steps = np.asarray(numbers).astype(np.uint64).reshape(-1) + np.uint64(1)
    x = keys + steps * np.uint64(_GAMMA)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(_MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(_MIX_2)
    mixed: Array = x ^ (x >> np.uint64(31))
    return mixed


def permute(positions: Ints, lengths: Ints, keys: Array) -> Ints:
    """Return each position's value in the permutation of `range(length)` that its key picks.

    `lengths` and `keys` have one entry, or one for each position.
    """
    values = positions.copy()
    _permute(values, lengths, keys, np.empty_like(values))
    return values


@compiled_brief
def _permute(values: Ints, lengths: Ints, keys: Array, pending: Ints) -> None:
    """Replace each position in `values` with its value. `pending` is scratch of the same length.

    A Feistel network permutes the next power of two, and values past the end go round again. Each
    pass takes every pending value once, so the processor can overlap them.
    """
    one = np.uint64(1)
    length = bits = 0
    count = len(values)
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
                h = (low + key) * np.uint64(_MIX_1)
                h = (h ^ (h >> np.uint64(32))) * np.uint64(_MIX_2)
                high ^= h >> (np.uint64(64) - high_bits)
                key += np.uint64(_GAMMA)
                h = (high + key) * np.uint64(_MIX_1)
                h = (h ^ (h >> np.uint64(32))) * np.uint64(_MIX_2)
                low ^= h >> (np.uint64(64) - low_bits)
                key += np.uint64(_GAMMA)
            values[i] = np.int64((high << low_bits) | low) if length > 1 else 0
            pending[count] = i
            count += int(values[i] >= max(length, 1))  # A branch here would be mispredicted.


def permute_blocks(
    positions: Ints, lengths: Ints, keys: Array, blocks: Blocks, limits: Ints | None = None
) -> Ints:
    """Return what `permute` does, for a permutation that keeps runs together as `blocks` says.

    `limits` has the start and the stop of each position's stretch, which no window reaches out of.
    """
    run, offset, run_size = _shuffle_runs(positions, lengths, keys, blocks, limits)
    # Rotate all frames, which changes those that the short run holds.
    rotation = (subkeys(keys, 2) % lengths.astype(np.uint64)).astype(np.int64)
    values: Ints = (run * run_size + offset + rotation) % lengths
    return values


def permute_aligned_blocks(
    positions: Ints, lengths: Ints, keys: Array, blocks: Blocks, limits: Ints | None = None
) -> Ints:
    """Do as `permute_blocks`, but with no rotation, so that runs can start where regions do.

    The short run is taken from between two whole ones, at a place that depends on the key.
    """
    run, offset, run_size = _shuffle_runs(positions, lengths, keys, blocks, limits)
    whole_runs, rest = np.divmod(lengths, run_size)
    place = (subkeys(keys, 2) % (whole_runs + 1).astype(np.uint64)).astype(np.int64)
    whole_starts = run * run_size + np.where(run >= place, rest, 0)
    starts = np.where(run < whole_runs, whole_starts, place * run_size)
    values: Ints = starts + offset
    return values


def _shuffle_runs(
    positions: Ints, lengths: Ints, keys: Array, blocks: Blocks, limits: Ints | None
) -> tuple[Ints, Ints, int]:
    """Return the run that each position draws from, its offset there, and the size of a run."""
    run_size = min(blocks.size, _MOST_FRAMES)
    window_size = min(blocks.size * blocks.window, _MOST_FRAMES)
    start, stop = (0, lengths) if limits is None else limits

    # Mix the positions within each window.
    within = (positions - start) % window_size
    first = positions - within
    window_keys = subkeys(subkeys(keys, 0), first // window_size)
    mixed = first + permute(within, np.minimum(window_size, stop - first), window_keys)

    # Shuffle the whole runs. The short one stays last.
    run, offset = np.divmod(mixed, run_size)
    whole_runs = lengths // run_size
    is_whole = run < whole_runs
    moved = permute(np.where(is_whole, run, 0), np.maximum(whole_runs, 1), subkeys(keys, 1))
    return np.where(is_whole, moved, run), offset, run_size
