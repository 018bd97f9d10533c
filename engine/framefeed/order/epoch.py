"""The batches of an epoch, numbered the same way whatever the number of ranks.

Frames that can share a batch form a *group*, as atomistic frames of one size do when they are
stacked. Under weights, the frames of one part in a group form a *pool*; otherwise a group is one
pool. Each group has a *stream* of draws from its pools, which is cut into batches, and the groups'
batches are then merged.

No stream is ever listed. `Epoch.request` works backwards: from a batch's number to its group and
its positions in that group's stream, from each position to a pool and a draw, and from there
through the shuffle to a frame.

Only `Blocks(per_rank=True)` makes the ranks matter: each then has one *stretch* of the batches.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.locks import cached_property
from framefeed.order.budget import BatchFiller, Limit
from framefeed.order.mixing import apportion, count_before, locate_in_turn, locate_interleaved
from framefeed.order.ranks import renumber_by_stretch
from framefeed.order.regions import Regions
from framefeed.order.request import Request
from framefeed.order.run_labels import RunLabels, combine_labels
from framefeed.order.shuffle import Blocks, permute, permute_blocks, rng_key, subkeys

_SIZING_STEP = 1 << 18  # The draws whose sizes are held at one time, under a budget.


def running_ends(counts: Array) -> Ints:
    """Return a zero, then the running total of `counts`."""
    ends = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=ends[1:])
    return ends


@dataclass(frozen=True)
class Pools:
    """A dataset's pools, sorted by group and laid end to end on a line of positions.

    A pool's frames need not be neighbours, so the line maps back to frames by runs.
    """

    sizes: Ints
    """The frames in each pool."""
    ends: Ints
    """Where each pool starts on the line, then the total."""
    first_of_group: Ints
    """The first pool of each group, then the number of pools."""
    run_ends: Ints
    """Where each run starts on the line, then the total."""
    run_frames: Ints
    """The first frame of each run."""
    weights: Array | None
    """Each pool's share of its part's weight, in proportion to its frames."""

    @classmethod
    def from_labels(cls, groups: RunLabels, parts: RunLabels, weights: Array | None) -> "Pools":
        """Make the pools from each frame's group and part, and each part's weight."""
        starts, run_pools = combine_labels([groups] if weights is None else [groups, parts])
        first_frames = starts[np.unique(run_pools, return_index=True)[1]]
        by_group = np.argsort(groups.at(first_frames), kind="stable")
        first_frames = first_frames[by_group]
        run_pools = np.argsort(by_group)[run_pools]

        run_lengths = np.diff(starts)
        sizes = np.zeros(len(first_frames), np.int64)
        np.add.at(sizes, run_pools, run_lengths)
        if weights is not None:
            part = parts.at(first_frames)
            weights = weights[part] * sizes / np.bincount(part, sizes)[part]
        by_pool = np.argsort(run_pools, kind="stable")
        return cls(
            sizes=sizes,
            ends=running_ends(sizes),
            first_of_group=running_ends(np.unique(groups.at(first_frames), return_counts=True)[1]),
            run_ends=running_ends(run_lengths[by_pool]),
            run_frames=starts[by_pool],
            weights=weights,
        )

    @cached_property
    def due(self) -> Array:
        """Under weights, the draws that an epoch takes from each pool on average."""
        assert self.weights is not None
        due: Array = self.weights / self.weights.sum() * self.ends[-1]
        return due

    @cached_property
    def draws_by_group(self) -> Ints:
        """Under weights, each group's draws. They never vary, so the number of batches does not."""
        assert self.weights is not None
        weights = np.add.reduceat(self.weights, self.first_of_group[:-1])
        return apportion(weights, int(self.ends[-1]), 0.5)

    @property
    def groups(self) -> int:
        """The number of groups."""
        return len(self.first_of_group) - 1

    def frames_at(self, positions: Ints) -> Ints:
        """Return the frame at each position on the line."""
        runs, within = locate_in_turn(positions, self.run_ends)
        return self.run_frames[runs] + within


@dataclass(frozen=True)
class Order:
    """What decides the order, apart from the epoch."""

    pools: Pools
    batch_size: int | tuple[Limit, ...]
    """The frames in a batch, or the limits that it is filled up to."""
    shuffle: bool | Blocks
    seed: int
    drop_last: bool
    epoch_size: int | None
    """The draws of an epoch, if epochs take turns along an endless order."""
    steady: bool
    """Whether the epochs have to be brought to one length."""
    bounded: bool
    """Whether that length allows for the costliest stretches of parts that are drawn in order."""
    regions: Regions | None = None
    """Where the frames are patches, what `Blocks` takes its runs from."""

    @property
    def limits(self) -> tuple[Limit, ...]:
        """The limits that a batch is filled up to. A plain batch size has none."""
        return () if isinstance(self.batch_size, int) else self.batch_size


class _BatchStarts(NamedTuple):
    """Where an epoch's streams are cut into batches, which here are numbered stream by stream."""

    first_batch: Ints
    """The first batch of each stream, then the total."""
    first_draw: Ints | None
    """The first draw of each batch, then the total. None where the batch size gives them."""


class Epoch:
    """One epoch of an order, whose length is its number of batches.

    Args:
        order: What decides the order.
        number: Which epoch this is, from 0.
        attempt: Each further attempt is another shuffle of the same epoch. Without a shuffle, it
            begins elsewhere among each pool's draws, and comes round to the first ones last.
        pool_offsets: Under weights and no shuffle, where each pool's draws start, in place of
            where this epoch's would.
    """

    def __init__(
        self, order: Order, number: int, attempt: int = 0, pool_offsets: Ints | None = None
    ) -> None:
        self._number = number
        self._attempt = attempt
        self._pool_offsets = pool_offsets
        self._order = order
        self._pools = order.pools
        self._name = f"{number}/{attempt}" if attempt else number

    def __len__(self) -> int:
        return int(self._starts.first_batch[-1])

    @property
    def frames(self) -> int:
        """The number of draws, with those of any short batches that are dropped."""
        return int(self._stream_starts[-1])

    @cached_property
    def _pool_starts(self) -> Ints:
        """The first draw of each pool, then the total."""
        return running_ends(self._count_draws())

    @cached_property
    def _stream_starts(self) -> Ints:
        """The first draw of each stream, then the total."""
        return self._pool_starts[self._pools.first_of_group]

    @property
    def draws_before(self) -> int:
        """The draws of earlier epochs that come before this one's in its first pass."""
        return 0

    def _key(self, purpose: str) -> Array:
        """Return the random key that this epoch has for one purpose."""
        return rng_key(purpose, self._order.seed, self._name)

    def _count_draws(self) -> Ints:
        """Return how many frames are drawn from each pool. Without weights, each is drawn once."""
        pools = self._pools
        if pools.weights is None or not len(pools.sizes):
            return pools.sizes
        edges, totals = pools.first_of_group.tolist(), pools.draws_by_group
        offset = int(self._key("quota")[0] >> np.uint64(32)) / 2**32
        draws = np.zeros_like(pools.sizes)
        for first, stop, total in zip(edges, edges[1:], totals.tolist(), strict=False):
            if total:
                draws[first:stop] = apportion(pools.weights[first:stop], total, offset)
        return draws

    @cached_property
    def _starts(self) -> _BatchStarts:
        """Where the batches start. Under a budget, this takes a pass over every draw's size."""
        order = self._order
        if isinstance(order.batch_size, int):
            lengths, size = np.diff(self._stream_starts), order.batch_size
            batches = lengths // size if order.drop_last else -(-lengths // size)
            return _BatchStarts(running_ends(batches), None)
        total = int(self._stream_starts[-1])
        filler = BatchFiller(order.batch_size)
        starts = []
        for first in range(0, total, _SIZING_STEP):
            draws = np.arange(first, min(first + _SIZING_STEP, total))
            streams, positions = locate_in_turn(draws, self._stream_starts)
            starts.append(draws[filler.opens(self._frames_at(streams, positions), streams)])
        return self._starting_at(np.concatenate([*starts, [total]]))

    def _starting_at(self, first_draw: Ints) -> _BatchStarts:
        """Return the starts of the batches, given the first draw of each."""
        return _BatchStarts(np.searchsorted(first_draw, self._stream_starts), first_draw)

    def split_into(self, batches: int) -> None:
        """Halve the batches that have the most frames, until there are this many."""
        first_batch, first_draw = self._starts
        if len(self) >= batches:
            return
        if first_draw is None:
            streams, numbers = locate_in_turn(np.arange(len(self)), first_batch)
            firsts, _ = self._find_in_streams(streams, numbers)
            first_draw = np.append(self._stream_starts[streams] + firsts, self.frames)
        wanted = min(batches, first_draw[-1])
        while len(self) < wanted:
            counts = np.diff(first_draw)
            fullest = np.argsort(-counts, kind="stable")[: wanted - len(self)]
            first_draw = np.union1d(first_draw, first_draw[fullest] + counts[fullest] // 2)
            self._starts = self._starting_at(first_draw)

    def counts(self, batches: Ints, ranks: int = 1) -> Ints:
        """Return how many frames `request` gives for each of these batches."""
        if ranks > 1:
            batches, _ = renumber_by_stretch(batches, len(self), ranks)
        return self._find_in_streams(*self._locate_batches(batches))[1]

    def _find_in_streams(self, streams: Ints, numbers: Ints) -> tuple[Ints, Ints]:
        """Return where each batch starts in its stream, and how many frames it has."""
        size, starts = self._order.batch_size, self._stream_starts
        first_batch, first_draw = self._starts
        if first_draw is not None:
            at = first_batch[streams] + numbers
            return first_draw[at] - starts[streams], first_draw[at + 1] - first_draw[at]
        assert isinstance(size, int)
        firsts = numbers * size
        return firsts, np.minimum(size, starts[streams + 1] - starts[streams] - firsts)

    def request(self, batches: Ints, ranks: int = 1) -> Request:
        """Return the frames of the batches with these numbers, if `ranks` have a stretch each."""
        size, stream_starts = self._order.batch_size, self._stream_starts
        stretches = limits = None
        if self._has_stretches(ranks):
            batches, stretches = renumber_by_stretch(batches, len(self), ranks)
        streams, numbers = self._locate_batches(batches)
        firsts, counts = self._find_in_streams(streams, numbers)
        # A budget's batches depend on the windows, so windows cannot end where a stretch does. Nor
        # can they among halved batches, which the batch size does not locate.
        if stretches is not None and isinstance(size, int) and not self._order.steady:
            lengths = stream_starts[streams + 1] - stream_starts[streams]
            limits = np.minimum(self._count_batches_before(stretches, streams) * size, lengths)
            limits = limits.repeat(counts, axis=1)

        bounds = running_ends(counts)
        positions = np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], counts)
        if len(streams) != 1:
            streams = np.repeat(streams, counts)
        return Request(self._frames_at(streams, positions, limits), bounds)

    def _has_stretches(self, ranks: int) -> bool:
        """Return whether windows have to keep to the stretches of so many ranks."""
        return ranks > 1

    def _count_batches_before(self, batches: Ints, streams: Ints) -> Ints:
        """Return how many of each stream's batches come before one of the epoch's."""
        return count_before(batches, streams, self._starts.first_batch, *self._all_groups())

    def _all_groups(self) -> tuple[Ints, Ints]:
        """Return the range of all groups, as the `first` and `stop` that mixing.py takes."""
        return np.zeros(1, np.int64), np.array([self._pools.groups])

    def _locate_batches(self, batches: Ints) -> tuple[Ints, Ints]:
        """Return each batch's stream, and its number there. A lone stream is listed once."""
        first_batch, shuffle = self._starts.first_batch, self._order.shuffle
        if len(first_batch) == 2:
            return np.zeros(1, np.int64), batches
        if shuffle is True:
            batches = permute(batches, first_batch[-1:], self._key("batches"))
        elif shuffle or self._pools.weights is not None:
            first, stop = self._all_groups()
            return locate_interleaved(batches, first_batch, first, stop)
        return locate_in_turn(batches, first_batch)

    def _frames_at(self, groups: Ints, positions: Ints, limits: Ints | None = None) -> Ints:
        """Return the frame at each position of a group's stream.

        `groups` has an entry for each position, or one for all. `limits` has the positions at which
        each one's stretch starts and stops, as two rows.
        """
        order, pools = self._order, self._pools
        pool, keys = groups, self._key("frames")
        if pools.weights is not None:
            # Turn each position in the stream into a pool, and a position in that.
            if order.shuffle is True:
                lengths = self._stream_starts[groups + 1] - self._stream_starts[groups]
                positions = permute(positions, lengths, subkeys(self._key("mix"), groups))
            first, stop = pools.first_of_group[groups], pools.first_of_group[groups + 1]
            pool, positions = locate_interleaved(positions, self._pool_starts, first, stop)
            if not order.shuffle:
                positions = self._in_stored_order(pool, positions)
            # A pool with more draws than frames is shuffled anew for each pass through it.
            passes, positions = np.divmod(positions, pools.sizes[pool])
            keys = subkeys(keys, passes)
            if limits is not None:
                drawn = count_before(limits, pool, self._pool_starts, first, stop)
                size = pools.sizes[pool]
                limits = np.clip(drawn - passes * size, 0, size, out=drawn)
        return self._shuffled(pool, positions, keys, limits)

    def _shuffled(self, pool: Ints, positions: Ints, keys: Array, limits: Ints | None) -> Ints:
        """Return the frame at each position of a pass through a pool. A pass has one of `keys`."""
        order, pools = self._order, self._pools
        if isinstance(order.shuffle, Blocks):
            arguments = pools.sizes[pool], subkeys(keys, pool), order.shuffle, limits
            if order.regions is not None:
                return order.regions.permute(positions, pools.ends[pool], *arguments)
            positions = permute_blocks(positions, *arguments)
        elif order.shuffle:
            positions = permute(positions, pools.sizes[pool], subkeys(keys, pool))
        if len(pools.run_frames) == 1:
            return positions
        return pools.frames_at(pools.ends[pool] + positions)

    def _in_stored_order(self, pool: Ints, draws: Ints) -> Ints:
        """Return the position in its pool of each of the epoch's draws, if nothing is shuffled."""
        if self._attempt:
            counts = self._pool_starts[pool + 1] - self._pool_starts[pool]
            turns = (subkeys(self._key("turn"), pool) >> np.uint64(2)).astype(np.int64)
            draws = (draws + turns) % counts
        if self._pool_offsets is not None:
            return draws + self._pool_offsets[pool]
        # A part that an epoch does not exhaust goes on from about where it stopped.
        return draws + (self._pools.due[pool] * self._number).astype(np.int64)


@dataclass(frozen=True)
class RankedEpoch:
    """An epoch in which this many ranks have a stretch each."""

    epoch: Epoch
    ranks: int

    def __len__(self) -> int:
        return len(self.epoch)

    @property
    def frames(self) -> int:
        """The number of draws."""
        return self.epoch.frames

    @property
    def draws_before(self) -> int:
        """The draws of earlier epochs that come before this one's in its first pass."""
        return self.epoch.draws_before

    def counts(self, batches: Ints) -> Ints:
        """Return how many frames the batches with these numbers have."""
        return self.epoch.counts(batches, self.ranks)

    def request(self, batches: Ints) -> Request:
        """Return the frames of the batches with these numbers."""
        return self.epoch.request(batches, self.ranks)
