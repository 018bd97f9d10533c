"""The batches of an epoch, numbered the same way whatever the number of ranks.

Frames that can share a batch form a *group*. Under weights, the frames of one part in a group form
a *pool*; otherwise a group is one pool. Each group has a stream of draws from its pools, which is
cut into batches, and the groups' batches are then merged.

Only `Blocks(per_rank=True)` makes the ranks matter: each then has one *stretch* of those batches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.order.budget import Budget, OpenBatch, fill_greedily
from framefeed.order.membership import Membership, crossed
from framefeed.order.mixing import given_before, in_turn, interleaved, quotas
from framefeed.order.ranks import in_stretches
from framefeed.order.request import Request
from framefeed.order.shuffle import Blocks, key_of, permute, permute_blocks, subkeys

_SIZING_STEP = 1 << 18


def _ends(counts: Array) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


@dataclass(frozen=True)
class Pools:
    """Pools, sorted by group, laid end to end on a line that maps back to frames by runs."""

    sizes: Ints
    ends: Ints
    first_of_group: Ints
    """Then the number of pools."""
    run_ends: Ints
    run_frames: Ints
    weights: Array | None

    @classmethod
    def of(cls, groups: Membership, parts: Membership, weights: Array | None) -> "Pools":
        starts, pools = crossed([groups] if weights is None else [groups, parts])
        firsts = starts[np.unique(pools, return_index=True)[1]]
        by_group = np.argsort(groups.of(firsts), kind="stable")
        firsts, pools = firsts[by_group], np.argsort(by_group)[pools]
        runs, lengths = np.argsort(pools, kind="stable"), np.diff(starts)
        sizes = np.zeros(len(firsts), np.int64)
        np.add.at(sizes, pools, lengths)
        if weights is not None:
            part = parts.of(firsts)
            weights = weights[part] * sizes / np.bincount(part, sizes)[part]
        first_of_group = _ends(np.unique(groups.of(firsts), return_counts=True)[1])
        return cls(sizes, _ends(sizes), first_of_group, _ends(lengths[runs]), starts[runs], weights)


@dataclass(frozen=True)
class Order:
    """What decides the order, apart from the epoch."""

    pools: Pools
    batch_size: int | Budget
    shuffle: bool | Blocks
    seed: int
    drop_last: bool
    sizes: Callable[[Ints], Ints]
    """The size of each frame, for a budget."""
    padded: bool
    steady: bool
    """Whether a budget's epochs have to be brought to one length."""


class Epoch:
    def __init__(self, order: Order, number: int, attempt: int = 0) -> None:
        """Each further `attempt` is another shuffle of the same epoch."""
        self._order, self._pools, self.number = order, order.pools, number
        self._name = f"{number}/{attempt}" if attempt else number
        self._draws = _ends(self._draws_by_pool())
        self._streams = self._draws[self._pools.first_of_group]
        """Where each group's draws begin among all of them."""

    def _key(self, purpose: str) -> Array:
        return key_of(purpose, self._order.seed, self._name)

    def _draws_by_pool(self) -> Ints:
        pools = self._pools
        if pools.weights is None or not len(pools.sizes):
            return pools.sizes
        # A group's total is the same in every epoch, so the number of batches is too.
        edges = pools.first_of_group.tolist()
        totals = quotas(np.add.reduceat(pools.weights, edges[:-1]), int(pools.ends[-1]), 0.5)
        offset = int(self._key("quota")[0] >> np.uint64(32)) / 2**32
        draws = np.zeros_like(pools.sizes)
        for first, stop, total in zip(edges, edges[1:], totals.tolist(), strict=False):
            if total:
                draws[first:stop] = quotas(pools.weights[first:stop], total, offset)
        return draws

    @cached_property
    def _cuts(self) -> tuple[Ints, Ints | None]:
        """Where each group's batches begin among all of them and, under a budget, each batch's
        draws."""
        order, lengths = self._order, np.diff(self._streams)
        if not isinstance(order.batch_size, Budget):
            size = order.batch_size
            return _ends(lengths // size if order.drop_last else -(-lengths // size)), None
        total, batch, starts = int(self._streams[-1]), OpenBatch(), []
        for first in range(0, total, _SIZING_STEP):
            draws = np.arange(first, min(first + _SIZING_STEP, total))
            groups, positions = in_turn(draws, self._streams)
            sizes, opens = (
                order.sizes(self._frames(groups, positions)),
                np.empty(len(draws), np.bool_),
            )
            batch = fill_greedily(sizes, groups, order.batch_size.n, order.padded, batch, opens)
            starts.append(draws[opens])
        edges = np.concatenate([*starts, [total]])
        return np.searchsorted(edges, self._streams), edges

    def split_into(self, batches: int) -> None:
        """Halve the budget's batches that have the most frames, until there are this many."""
        edges = self._cuts[1]
        assert edges is not None
        while (missing := min(batches, edges[-1]) - len(self)) > 0:
            counts = np.diff(edges)
            fullest = np.argsort(-counts, kind="stable")[:missing]
            edges = np.union1d(edges, edges[fullest] + counts[fullest] // 2)
            self._cuts = np.searchsorted(edges, self._streams), edges

    def __len__(self) -> int:
        return int(self._cuts[0][-1])

    def request(self, batches: Ints, ranks: int = 1) -> Request:
        """The frames of the batches with these numbers, if so many ranks have a stretch each."""
        order, (ends, edges) = self._order, self._cuts
        batches, limits = in_stretches(batches, len(self), ranks) if ranks > 1 else (batches, None)
        every = np.zeros(1, np.int64), np.array([len(ends) - 1])
        if len(ends) == 2:
            groups, numbers = np.zeros(1, np.int64), batches
        elif order.shuffle is True:
            groups, numbers = in_turn(permute(batches, ends[-1:], self._key("batches")), ends)
        elif order.shuffle or self._pools.weights is not None:
            groups, numbers = interleaved(batches, ends, *every)
        else:
            groups, numbers = in_turn(batches, ends)
        if isinstance(order.batch_size, Budget):
            assert edges is not None
            at = ends[groups] + numbers
            firsts, counts = edges[at] - self._streams[groups], edges[at + 1] - edges[at]
            limits = None  # The cuts follow from the windows, so the windows cannot follow them.
        else:
            firsts = numbers * order.batch_size
            lengths = self._streams[groups + 1] - self._streams[groups]
            counts = np.minimum(order.batch_size, lengths - firsts)
            if limits is not None:
                limits = given_before(limits, groups, ends, *every) * order.batch_size
                limits = np.minimum(limits, lengths).repeat(counts, axis=1)
        bounds = _ends(counts)
        positions = np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], counts)
        groups = groups if len(groups) == 1 else np.repeat(groups, counts)
        return Request(self._frames(groups, positions, limits), bounds)

    def _frames(self, groups: Ints, positions: Ints, limits: Ints | None = None) -> Ints:
        """The frame at each position of a group's stream. `groups` may have one entry for all.

        `limits` has the positions at which each one's stretch starts and stops.
        """
        order, pools, pool = self._order, self._pools, groups
        keys = self._key("frames")
        if pools.weights is not None:
            if order.shuffle is True:
                lengths = self._streams[groups + 1] - self._streams[groups]
                positions = permute(positions, lengths, subkeys(self._key("mix"), groups))
            among = self._draws, pools.first_of_group[groups], pools.first_of_group[groups + 1]
            pool, positions = interleaved(positions, *among)
            if not order.shuffle:
                # A part that an epoch does not exhaust goes on from about where it stopped.
                due = pools.weights[pool] / pools.weights.sum() * pools.ends[-1]
                positions = positions + (due * self.number).astype(np.int64)
            passes, positions = np.divmod(positions, pools.sizes[pool])
            keys = subkeys(keys, passes)
            if limits is not None:
                drawn, size = given_before(limits, pool, *among), pools.sizes[pool]
                limits = np.clip(drawn - passes * size, 0, size, out=drawn)
        if isinstance(order.shuffle, Blocks):
            positions = permute_blocks(
                positions, pools.sizes[pool], subkeys(keys, pool), order.shuffle, limits
            )
        elif order.shuffle:
            positions = permute(positions, pools.sizes[pool], subkeys(keys, pool))
        if len(pools.run_frames) == 1:
            return positions
        runs, within = in_turn(pools.ends[pool] + positions, pools.run_ends)
        return pools.run_frames[runs] + within


@dataclass(frozen=True)
class Dealt:
    """An epoch in which this many ranks have a stretch each."""

    epoch: Epoch
    ranks: int

    def __len__(self) -> int:
        return len(self.epoch)

    def request(self, batches: Ints) -> Request:
        return self.epoch.request(batches, self.ranks)
