"""Merging several sequences into one, by arithmetic on positions and with no table.

The sequences are given by `ends`: a zero, then the running total of their lengths. With
`ends = [0, 4, 6]`, the sequence `a` has four items and `b` has two:

    position            0   1   2   3   4   5
    locate_in_turn      a0  a1  a2  a3  b0  b1
    locate_interleaved  b0  a0  a1  b1  a2  a3
"""

import numpy as np

from framefeed.base.dtypes import Array, Ints


def locate_in_turn(positions: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Return each position's sequence and its number there, if one sequence follows another."""
    sequences = np.searchsorted(ends, positions, side="right") - 1
    return sequences, positions - ends[sequences]


def locate_interleaved(positions: Ints, ends: Ints, first: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Return each position's sequence and its number there, if the sequences are spread evenly.

    Only those from `first` up to `stop` are merged. Each pass halves them, and follows the position
    into the half that it falls to.
    """
    first, stop = np.broadcast_to(first, positions.shape), np.broadcast_to(stop, positions.shape)
    while (stop - first > 1).any():
        middle = (first + stop + 1) // 2
        left, total = ends[middle] - ends[first], ends[stop] - ends[first]
        before, rest = _divide_product(positions, left, total)
        goes_left = rest + left >= total
        positions = np.where(goes_left, before, positions - before)
        first, stop = np.where(goes_left, first, middle), np.where(goes_left, middle, stop)
    return first, positions


def count_before(positions: Ints, sequences: Ints, ends: Ints, first: Ints, stop: Ints) -> Ints:
    """Count the earlier positions that `locate_interleaved` gives to each one's sequence."""
    while (stop - first > 1).any():
        middle = (first + stop + 1) // 2
        total = np.maximum(ends[stop] - ends[first], 1)  # An empty sequence may be asked about.
        before, _ = _divide_product(positions, ends[middle] - ends[first], total)
        is_left = sequences < middle
        positions = np.where(is_left, before, positions - before)
        first, stop = np.where(is_left, first, middle), np.where(is_left, middle, stop)
    return positions


def _divide_product(a: Ints, b: Ints, divisor: Ints) -> tuple[Ints, Ints]:
    """Return `divmod(a * b, divisor)`, even where the product overflows.

    Floats estimate the quotient. Both products in its correction wrap alike, so that cancels.
    """
    estimate = (a * (b / divisor)).astype(np.int64)
    correction, rest = np.divmod(a * b - estimate * divisor, divisor)
    return estimate + correction, rest


def apportion(weights: Array, total: int, offset: float) -> Ints:
    """Divide `total` into whole shares by weight, each within one of its exact value.

    `offset`, from 0 to 1, decides the rounding. Over random offsets, a share's mean is exact.
    """
    running = np.cumsum(weights)
    ends = np.minimum(np.floor(running / running[-1] * total + offset), total).astype(np.int64)
    shares: Ints = np.diff(ends, prepend=0)
    return shares
