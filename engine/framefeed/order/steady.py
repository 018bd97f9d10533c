"""Epochs of one length, which trainers ask for only once.

How many batches a budget fills depends on the order in which frames of different sizes come. A
*steady* order fixes a length that most epochs stay within. An epoch that passes it is laid out
again, and one that falls short has a few batches split, so no frame is lost and no budget passed.

With weights and no shuffle, each epoch draws another stretch of a part, and a late stretch may be
far costlier than the first ones. A *bounded* order allows for the costliest.

An epoch of an endless order has its frames fixed, so it cannot be laid out again. Its length gets
a margin for the spread of the epochs' costs instead.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.locks import cached_property, lock_for
from framefeed.order.budget import Limit
from framefeed.order.endless import EndlessEpoch, has_segments, pool_shares
from framefeed.order.epoch import Epoch, Order

# Saved states depend on these numbers.
_SAMPLED_EPOCHS = 8
_ATTEMPTS = 32  # All of them pass the longest sampled epoch about once in 10**8 epochs.
_MANY_BATCHES = 10_000
_MOST_SAMPLED_EPOCHS = 64  # Of an endless order, as far as they fit in these draws:
_SAMPLED_DRAWS = 1 << 21
_SAMPLED_FRAMES = 1 << 20


class Epochs:
    """An order's epochs, by number. Several threads may ask for them.

    Cutting one by budget takes a pass, so two are kept: one under way, and one with a head start.
    """

    def __init__(self, order: Order) -> None:
        self.order = order
        self._kept = {0: _first_layout(order, 0)}
        """The one that was asked for last comes last."""

    def __getitem__(self, number: int) -> Epoch:
        with lock_for(self):
            epoch = self._kept.get(number)
            if epoch is None:
                epoch = self._make_epoch(number)
            if self.order.steady:
                epoch.split_into(self.length)
            others = [kept for kept in self._kept.items() if kept[0] != number]
            self._kept = dict([*others[-1:], (number, epoch)])
            return epoch

    def _make_epoch(self, number: int) -> Epoch:
        """Return an epoch. A steady one is laid out again until it is no longer than `length`."""
        order = self.order
        # Without a shuffle, the order of older states has no other layout, and may stay longer.
        if order.epoch_size or not (order.steady and (order.shuffle or order.bounded)):
            return _first_layout(order, number)
        for attempt in range(_ATTEMPTS):
            epoch = Epoch(order, number, attempt)
            if len(epoch) <= self.length:
                return epoch
        return Epoch(order, 0)  # `length` is never below this one's.

    @cached_property
    def length(self) -> int:
        """The number of batches that a steady order brings each epoch to."""
        order = self.order
        if order.epoch_size:
            return _endless_length(order, order.epoch_size)
        first = len(self._kept.get(0) or Epoch(order, 0))
        if first >= _MANY_BATCHES:
            # Lengths spread by less than their root: a margin of 2% at most spares the sampling.
            length = first + 2 * math.isqrt(first)
        else:
            length = max(first, *(len(Epoch(order, n)) for n in range(1, _SAMPLED_EPOCHS)))
        return _bounded_length(order, length) if order.bounded else length


def _first_layout(order: Order, number: int, pool_offsets: Ints | None = None) -> Epoch:
    """Return an epoch before it is brought to any length."""
    kind = EndlessEpoch if order.epoch_size else Epoch
    return kind(order, number, pool_offsets=pool_offsets)


def _endless_length(order: Order, size: int) -> int:
    """Return a length that at most about one in 100,000 epochs of `size` draws would pass."""
    pools = order.pools
    frames = int(pools.ends[-1])
    count = min(max(_SAMPLED_DRAWS // size, _SAMPLED_EPOCHS), _MOST_SAMPLED_EPOCHS)
    # Each sample is from a pass of its own, and from another place in it.
    stride = max(frames, size) * (count + 1) // count
    lengths = np.array([len(EndlessEpoch(order, n * stride // size)) for n in range(count)])
    if order.bounded:
        length = _bounded_length(order, int(lengths.max()))
    else:
        deviations = 4 + 48 / count  # As in Student's t: few samples say less of the spread.
        likely = math.ceil(lengths.mean() + deviations * lengths.std(ddof=1))
        length = max(likely, int(lengths.max())) + 1

    segments = 1
    if has_segments(order):
        segments = (frames - math.gcd(frames, size) + size - 1) // frames + 1  # At most.
        if frames % size and size % frames:
            # An epoch with one more segment than the samples had has more short batches.
            length += int(np.count_nonzero(_due(order) > 1))
    # Every batch but the last of a stream has at least so many frames.
    fewest = min((limit.n // max(limit.largest, 1) for limit in order.limits), default=0)
    fewest = order.batch_size if isinstance(order.batch_size, int) else fewest
    return min(length, size, (size + segments * pools.groups * (fewest - 1)) // fewest)


def _due(order: Order) -> Array:
    """Return the draws that an epoch takes from each pool on average."""
    if order.epoch_size is None:
        return order.pools.due
    shares = pool_shares(order)
    due: Array = shares / shares.sum() * order.epoch_size
    return due


def _bounded_length(order: Order, sampled: int) -> int:
    """Return a length for unshuffled epochs, given the longest of those that were sampled.

    It allows for an epoch that draws the costliest stretch of every pool.
    """
    # A batch's frames may be of any size under one limit, and still fill it under another.
    choices = dict.fromkeys([*((limit,) for limit in order.limits), order.limits])
    costs = [partial(_size, limit) for limit in order.limits]
    costs += [partial(_part_of_batch, limits) for limits in choices]
    epochs = (_first_layout(order, 0, _costliest_starts(order, cost)) for cost in costs)
    length = max(sampled, *map(len, epochs))
    return length + 1 + math.isqrt(length) // 2  # For luck in packing, and in rounding the draws.


def _size(limit: Limit, frames: Ints) -> Array:
    """Return the sizes of some frames, as floats."""
    return limit.sizes(frames).astype(np.float64)


def _part_of_batch(limits: tuple[Limit, ...], frames: Ints) -> Array:
    """Return how much of a batch each frame takes among its like: over half a limit, all of it."""
    fitting = [limit.n // limit.sizes(frames).clip(1, limit.n) for limit in limits]
    return np.asarray(1 / np.min(fitting, axis=0))


def _costliest_starts(order: Order, cost: Callable[[Ints], Array]) -> Ints:
    """Return the place in each pool from which one epoch's draws cost most."""
    pools = order.pools
    starts = np.zeros_like(pools.sizes)
    # Whole passes through a pool cost the same wherever they start.
    rests = np.ceil(_due(order)).astype(np.int64) % pools.sizes
    for pool, (first, stop) in enumerate(pairwise(pools.ends.tolist())):
        if rest := rests[pool]:
            # An endless order has no pass over all frames, so it judges a large pool by a sample.
            step = (stop - first) // _SAMPLED_FRAMES + 1 if order.epoch_size else 1
            costs, rest = cost(pools.frames_at(np.arange(first, stop, step))), -(-rest // step)
            totals = np.concatenate([[0], costs, costs[: rest - 1]]).cumsum()
            starts[pool] = step * np.argmax(totals[rest:] - totals[:-rest])
    return starts
