"""Sharing a sequence of positions between several sources."""

import numpy as np

from framefeed.base.dtypes import Array, Ints


def in_turn(positions: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Each position's source and its number there, when one source follows another.

    `ends` is a zero, then the running total of the sources' shares.
    """
    sources = np.searchsorted(ends, positions, side="right") - 1
    return sources, positions - ends[sources]


def interleaved(positions: Ints, ends: Ints, first: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """As `in_turn`, with the sources from `first` up to `stop` spread evenly among each other."""
    first, stop = np.broadcast_to(first, positions.shape), np.broadcast_to(stop, positions.shape)
    while (stop - first > 1).any():
        middle = (first + stop + 1) // 2
        left, total = ends[middle] - ends[first], ends[stop] - ends[first]
        before, rest = _divide_product(positions, left, total)
        goes_left = rest + left >= total
        positions = np.where(goes_left, before, positions - before)
        first, stop = np.where(goes_left, first, middle), np.where(goes_left, middle, stop)
    return first, positions


def given_before(positions: Ints, sources: Ints, ends: Ints, first: Ints, stop: Ints) -> Ints:
    """How many of the positions before each of these `interleaved` gives to a source."""
    while (stop - first > 1).any():
        middle = (first + stop + 1) // 2
        before, _ = _divide_product(positions, ends[middle] - ends[first], ends[stop] - ends[first])
        is_left = sources < middle
        positions = np.where(is_left, before, positions - before)
        first, stop = np.where(is_left, first, middle), np.where(is_left, middle, stop)
    return positions


def _divide_product(a: Ints, b: Ints, divisor: Ints) -> tuple[Ints, Ints]:
    """`divmod(a * b, divisor)` where the product may overflow: wrapping cancels in the
    remainder."""
    estimate = (a * (b / divisor)).astype(np.int64)
    correction, rest = np.divmod(a * b - estimate * divisor, divisor)
    return estimate + correction, rest


def quotas(weights: Array, total: int, offset: float) -> Ints:
    """Whole shares of `total`, each within one of its due. Over random offsets they average to
    it."""
    running = np.cumsum(weights)
    ends = np.minimum(np.floor(running / running[-1] * total + offset), total).astype(np.int64)
    shares: Ints = np.diff(ends, prepend=0)
    return shares
