"""Epochs of a given size, which take turns along one endless order.

Each pool is drawn in one *pass* after another, and every pass has a new shuffle. The pools are
interleaved in a pattern that repeats after a *period*. Without weights, that is one pass through
all of them. For five frames, unshuffled, in epochs of three:

    frames    0 1 2 3 4 0 1 2 3 4 0 1
    periods   --------- --------- ---
    epochs    ----- ----- ----- -----

So it follows from a draw's number how often each pool has been drawn before, and nothing is kept.

The batches of several groups do not come in the order of their draws. To keep a frame from coming
again before all have come, such an epoch is cut into *segments* where periods end. Each segment has
a stream for each group.
"""

import math

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.locks import cached_property
from framefeed.order.epoch import Epoch, Order, running_ends
from framefeed.order.mixing import apportion, count_before, locate_in_turn, locate_interleaved
from framefeed.order.shuffle import Blocks, permute, rng_key, subkeys

# Saved states depend on this. It has many divisors, so that simple ratios of weights are exact.
_WEIGHTED_PERIOD = math.lcm(*range(1, 17)) * 10**8
_MOST_DRAWS = 1 << 61  # After these the order begins again, so that positions cannot overflow.


def pool_shares(order: Order) -> Ints:
    """Return the draws that each pool has in a period."""
    weights = order.pools.weights
    return order.pools.sizes if weights is None else apportion(weights, _WEIGHTED_PERIOD, 0.5)


def has_segments(order: Order) -> bool:
    """Return whether epochs are cut where periods end. Under weights, no pass ends there."""
    return order.pools.groups > 1 and order.pools.weights is None


class EndlessEpoch(Epoch):
    """One epoch of an order that has an `epoch_size`. It takes an `Epoch`'s arguments."""

    @cached_property
    def _share_ends(self) -> Ints:
        """The running total of the pools' draws in a period."""
        return running_ends(pool_shares(self._order))

    @cached_property
    def _streams(self) -> tuple[Ints, Ints]:
        """Where each stream begins among all that its group ever draws, and its length."""
        order, pools = self._order, self._pools
        assert order.epoch_size is not None
        # Dropping each group's short batch would leave epochs of many lengths, and small ones
        # empty. So the groups then take turns by whole batches.
        size = order.batch_size
        unit = size if isinstance(size, int) and order.drop_last and pools.groups > 1 else 1
        shares, dropped = np.divmod(np.diff(self._share_ends[pools.first_of_group]), unit)
        period = int(shares.sum())
        if not period:
            return shares, shares
        turns = order.epoch_size // unit
        first = self._number * turns % (_MOST_DRAWS // unit)
        inner = range(first - first % period + period, first + turns, period)
        edges = np.array([first, *(inner if has_segments(order) else ()), first + turns])[:, None]

        groups = np.arange(pools.groups)
        drawn = _count_endlessly(edges, groups, running_ends(shares), *self._all_groups()) * unit
        firsts = drawn[:-1] + (edges[:-1] // period * dropped if has_segments(order) else 0)
        return firsts.ravel(), np.diff(drawn, axis=0).ravel()

    @cached_property
    def _stream_starts(self) -> Ints:
        """The first draw of each stream, then the total."""
        return running_ends(self._streams[1])

    @property
    def draws_before(self) -> int:
        """The draws of earlier epochs that come before this one's in its first pass.

        Several pools have no common pass, and the windows of a rank's own begin with its stretch.
        """
        if len(self._pools.sizes) > 1 or self._has_stretches(1):
            return 0
        return int(self._streams[0][0] % self._pools.sizes[0])

    def _has_stretches(self, ranks: int) -> bool:
        """Return whether windows keep to stretches, which under `per_rank` they do on one rank too.

        Otherwise the frames of an epoch would depend on the number of ranks.
        """
        return isinstance(self._order.shuffle, Blocks) and self._order.shuffle.per_rank

    def _count_batches_before(self, batches: Ints, streams: Ints) -> Ints:
        """Return how many of each stream's batches come before one of the epoch's."""
        first_batch, groups = self._starts.first_batch, self._pools.groups
        first = streams - streams % groups
        within = np.clip(batches, first_batch[first], first_batch[first + groups])
        return count_before(
            within - first_batch[first], streams, first_batch, first, first + groups
        )

    def _locate_batches(self, batches: Ints) -> tuple[Ints, Ints]:
        """Return each batch's stream, and its number there. A lone stream is listed once."""
        first_batch, groups = self._starts.first_batch, self._pools.groups
        if groups == 1:
            return np.zeros(1, np.int64), batches
        segments, batches = locate_in_turn(batches, first_batch[::groups])
        first, stop = segments * groups, (segments + 1) * groups
        if self._order.shuffle is True:
            keys = subkeys(self._key("batches"), segments)
            batches = permute(batches, first_batch[stop] - first_batch[first], keys)
        return locate_interleaved(batches, first_batch, first, stop)

    def _frames_at(self, streams: Ints, positions: Ints, limits: Ints | None = None) -> Ints:
        """Return the frame at each position of a stream. The arguments are as in `Epoch`."""
        pools, ends = self._pools, self._share_ends
        pool = groups = streams % pools.groups
        earlier = self._streams[0][streams]
        draws = earlier + positions
        limits = None if limits is None else earlier + limits
        if pools.weights is not None:  # Turn each draw from a group into one from a pool.
            first, stop = pools.first_of_group[groups], pools.first_of_group[groups + 1]
            periods, draws = np.divmod(draws, ends[stop] - ends[first])
            pool, draws = locate_interleaved(draws, ends, first, stop)
            draws = draws + periods * (ends[pool + 1] - ends[pool])
            if limits is not None:
                limits = _count_endlessly(limits, pool, ends, first, stop)
        if self._pool_offsets is not None:
            draws = draws + self._pool_offsets[pool]
        sizes = pools.sizes[pool]
        passes, positions = np.divmod(draws, sizes)
        if limits is not None:
            limits = np.clip(limits - passes * sizes, 0, sizes)
        return self._shuffled(pool, positions, self._pass_keys(passes), limits)

    def _pass_keys(self, passes: Ints) -> Array:
        """Return the key that shuffles each of these passes, or one key for all."""
        order = self._order
        if self._pools.weights is not None or not order.shuffle or not len(passes):
            return subkeys(rng_key("passes", order.seed), passes if order.shuffle else 0)
        # Pass `n` has the order that epoch `n` has without an `epoch_size`.
        numbers = passes[:1] if passes.min() == passes.max() else np.unique(passes)
        keys = np.concatenate([rng_key("frames", order.seed, n) for n in numbers.tolist()])
        return keys if len(keys) == 1 else keys[np.searchsorted(numbers, passes)]


def _count_endlessly(positions: Ints, sequences: Ints, ends: Ints, first: Ints, stop: Ints) -> Ints:
    """Return what `count_before` does, where the interleaved sequences repeat without end."""
    periods, within = np.divmod(positions, ends[stop] - ends[first])
    shares = ends[sequences + 1] - ends[sequences]
    counts: Ints = periods * shares + count_before(within, sequences, ends, first, stop)
    return counts
