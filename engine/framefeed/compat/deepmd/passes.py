"""The batches of one pass through a system, and how ranks and workers share the passes."""

import itertools
import mmap
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch.utils.data import RandomSampler, get_worker_info

from framefeed.loading.internal import Ints, whole_number


def batch_sizes(rule: int | str | Sequence[int], atoms: Sequence[int]) -> list[int]:
    """The batch size of each system under DeePMD's `batch_size`; 0 where `filter` drops it."""
    if isinstance(rule, str):
        match = re.fullmatch(
            r"(auto|max|filter): *0*([1-9]\d*) *", "auto:32" if rule == "auto" else rule
        )
        if match is None:
            raise ValueError(
                'batch_size must be a number, a list, "auto", "auto:n", "max:n" or "filter:n", '
                f"with n at least 1, not {rule!r}."
            )
        kind, limit = match[1], int(match[2])
        if kind == "filter" and limit < min(atoms):
            raise ValueError(
                f"batch_size {rule!r} leaves no system: the smallest has {min(atoms):,} atoms."
            )
        if kind == "auto":
            return [-(-limit // count) for count in atoms]
        return [max(limit // count, int(kind == "max")) for count in atoms]
    sizes = rule if isinstance(rule, Sequence) else [rule] * len(atoms)
    if len(sizes) != len(atoms):
        raise ValueError(
            f"batch_size has {len(sizes):,} entries, but there are {len(atoms):,} systems."
        )
    return [whole_number("batch_size", size, 1) for size in sizes]


class Span(NamedTuple):
    """The frames of a set, and how often a pass takes each: once, without `copies`."""

    start: int
    stop: int
    copies: Ints | None = None

    @property
    def draws(self) -> int:
        return self.stop - self.start if self.copies is None else int(self.copies.sum())

    def frames(self) -> Ints:
        frames = np.arange(self.start, self.stop)
        return frames if self.copies is None else np.repeat(frames, self.copies)


class Ranks(NamedTuple):
    rank: int
    world_size: int
    seed: int
    """The same on every rank."""


class Passes:
    """A batch sampler over groups of sets. No batch takes frames from two groups.

    Alone, each iteration is a pass that torch's global generator shuffles exactly as it does for
    DeePMD. With `ranks`, pass `k` is a function of the seed, `key` and `k`, split between them.
    """

    def __init__(
        self, groups: Sequence[Sequence[Span]], size: int, ranks: Ranks | None, key: int
    ) -> None:
        self._spans = [span for group in groups for span in group]
        self._draws = [sum(span.draws for span in group) for group in groups]
        self._size, self._ranks, self._key = size, ranks, key
        self._rank, self._world_size = ranks[:2] if ranks else (0, 1)
        self._length = sum(-(-draws // (size * self._world_size)) for draws in self._draws)
        self._latest: tuple[int, Ints, Ints] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Ints]:
        if self._ranks is not None:
            yield from map(self.batch, range(len(self)))
        elif total := sum(self._draws):
            frames, bounds = self._cut(np.fromiter(RandomSampler(range(total)), np.int64))
            yield from (frames[start:stop] for start, stop in bounds)

    def batch(self, number: int) -> Ints:
        """This rank's batch, counted on through all passes."""
        assert self._ranks is not None
        turn, position = divmod(number, len(self))
        if self._latest is None or self._latest[0] != turn:
            random = np.random.default_rng([self._ranks.seed, self._key, turn])
            self._latest = turn, *self._cut(random.permutation(sum(self._draws)))
        _, frames, bounds = self._latest
        return frames[slice(*bounds[position])]

    def _cut(self, order: Ints) -> tuple[Ints, Ints]:
        """This rank's frames, and the start and stop of each batch, given the order of draws."""
        frames = np.concatenate([span.frames() for span in self._spans])[order]
        shares, bounds, turns, filled = [], [], [], 0
        for low, high in itertools.pairwise([0, *itertools.accumulate(self._draws)]):
            places = np.flatnonzero((low <= order) & (order < high))
            # Wrapping around gives every rank the same number of batches.
            places = np.resize(places, len(places) + -len(places) % self._world_size)
            places = places[self._rank :: self._world_size]
            starts = np.arange(0, len(places), self._size)
            stops = np.minimum(starts + self._size, len(places))
            shares.append(frames[places])
            bounds.append(filled + np.stack([starts, stops], axis=1))
            turns.append(places[starts])
            filled += len(places)
        by_turn = np.argsort(np.concatenate(turns), kind="stable")
        return np.concatenate(shares), np.concatenate(bounds)[by_turn]


class Turns:
    """Deals the numbers of each system's batches to a rank's workers, each number once.

    DeePMD forks its workers anew for every epoch, so the counts are in memory that they share.
    """

    def __init__(self, systems: int, workers: int) -> None:
        memory = mmap.mmap(-1, 8 * systems * max(workers, 1))
        self._counts = np.frombuffer(memory, np.int64).reshape(-1, systems)

    def take(self, system: int) -> int:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        count = int(self._counts[worker, system])
        self._counts[worker, system] = count + 1
        return count * workers + worker
