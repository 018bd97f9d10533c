"""Loader: the torch iterable."""

import copy
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

import torch
from torch.utils.data import (
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from framefeed.base.indices import batch_frames
from framefeed.datasets.dataset import Dataset, as_dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading import checkpoint, lightning
from framefeed.loading.engine import Engine, Stats
from framefeed.loading.head_start import HeadStart
from framefeed.loading.options import Options
from framefeed.loading.pacing import Cut, Pace, prefetched
from framefeed.loading.place import Place
from framefeed.loading.repeats import warn_of_repeats
from framefeed.loading.schedule import Ordering, Schedule, checked, with_measured_field
from framefeed.loading.small_requests import SmallRequests
from framefeed.loading.transforms import Transform, checked_transforms
from framefeed.order.budget import Budget
from framefeed.order.ranks import Shard, find_rank
from framefeed.order.request import Request
from framefeed.order.shuffle import Blocks
from framefeed.plan.spec import Collate


class Loader(IterableDataset[Batch]):
    """Batches of a dataset, loaded ahead by background threads.

    The order is a pure function of `seed`, the epoch and the position. Iterating after a finished
    epoch gives the next one; iterating after an early exit starts the same epoch again.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | Budget = 1,
        *,
        shuffle: bool | Blocks = False,
        seed: int = 0,
        drop_last: bool = False,
        weights: Sequence[float] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        device: str | int | torch.device = "auto",
        backend: str = "auto",
        io: str = "auto",
        collate: Collate = "stack",
        resident: bool = False,
        threads: int | None = None,
        buffer_bytes: int | None = None,
        batch_transforms: Iterable[Transform] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        dataset = as_dataset(dataset)
        given = Ordering(batch_size, shuffle, seed, drop_last, weights, rank, world_size, even)
        ordering = checked(given, contents(dataset))
        if batch_sampler is None:
            find_rank(rank, world_size)
        elif clashes := [
            name for name, value in ordering._asdict().items() if value != getattr(Ordering(), name)
        ]:
            raise ValueError(
                "batch_sampler decides the order alone, so it cannot be combined with "
                f"{', '.join(clashes)}."
            )
        transforms = checked_transforms(batch_transforms)
        reading = device, backend, io, collate, resident, threads, buffer_bytes
        options = Options(*reading, transforms, cache, cache_bytes)
        self._set_up(dataset, options, batch_sampler)
        data, spec = contents(dataset), self._engine.spec
        self._schedule = Schedule(with_measured_field(ordering, data, spec), data, spec)
        warn_of_repeats(data.columns, ordering.shuffle, resident)

    def __getstate__(self) -> tuple[Any, ...]:
        given = self._dataset, self._options, self._batch_sampler
        return *given, self._ordering, self.epoch, self._place.start

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *given, ordering, epoch, start = state
        self._set_up(*given)
        self._schedule = Schedule(ordering, contents(self._dataset), self._engine.spec)
        self._place.move(epoch, start)

    def _set_up(self, dataset: Dataset, options: Options, batch_sampler: Any) -> None:
        self._dataset, self._options, self._batch_sampler = dataset, options, batch_sampler
        self._engine = Engine(contents(dataset).columns, options)
        self._fingerprint = checkpoint.Fingerprint(
            contents(dataset), self._engine.footprint.largest, self._engine.settings.cache
        )
        self._place = Place(batch_sampler)
        self._head_start = HeadStart(self._engine, options.batch_transforms)
        self._small_requests = SmallRequests(self._engine)
        self._has_warned = False

    @property
    def _ordering(self) -> Ordering:
        return self._schedule.ordering

    def __repr__(self) -> str:
        settings = self._engine.settings
        return (
            f"Loader({len(self._dataset):,} frames, batch_size={self._ordering.batch_size}, "
            f"epoch={self.epoch}, device={settings.device}, backend={settings.backend}, "
            f"io={settings.io})"
        )

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._place.epoch

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, where trainers look for it."""
        return self._place

    @property
    def batch_sampler(self) -> Iterable[Any] | None:
        """The one given. Lightning expects this wherever there is a `sampler`."""
        sampler: Iterable[Any] | None = self._batch_sampler
        return sampler

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current epoch changes nothing."""
        self._place.set_epoch(epoch)

    def _shard(self) -> Shard:
        # Asked each time, because trainers often start torch.distributed after the loader is made.
        ordering = self._ordering
        return Shard(
            *find_rank(ordering.rank, ordering.world_size), ordering.even, ordering.drop_last
        )

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if self._batch_sampler is not None:
            return len(self._batch_sampler)
        return self._shard().steps(len(self._schedule[self.epoch]), 0)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so nothing happens until the first `next`.
        if get_worker_info() is not None:
            raise RuntimeError(
                "A framefeed Loader has its own threads, and in DataLoader workers it would repeat "
                "every batch. Use it directly or with num_workers=0, or give the DataLoader the "
                "dataset."
            )
        self._engine.require_open()
        if self._place.is_stuck and self._ordering.shuffle and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This loader starts epoch {self.epoch} for the third time, with the same shuffled "
                "batches, because no loop has reached the epoch's end. For a new order after a "
                "break, call loader.set_epoch(loader.epoch + 1).",
                stacklevel=2,
            )
        shard, start, on_idle = self._shard(), self._place.start, None
        seed, epoch, schedule = self._ordering.seed, self.epoch, self._schedule
        if self._batch_sampler is None:
            if schedule.is_uneven(epoch):
                lightning.warn_of_uneven_epoch()
            cuts, stride = self._ordered(schedule, epoch, shard, start), shard.world_size
            # A copy, since a schedule remembers the epoch that it gave last.
            following = partial(self._ordered, copy.copy(schedule), epoch + 1, shard, early=True)
            order = schedule.ordering, shard
            cuts, on_idle = self._head_start.enter(epoch, start, order, cuts, following)
        else:
            cuts, stride = self._sampled(start), 1

        def identity(step: int) -> object:
            """The batch's number in the epoch. A sampler's positions are those of one rank."""
            return seed, epoch, (start + step * stride) * shard.world_size // stride + shard.rank

        on_chunk = partial(self._small_requests.check, self._ordering.shuffle, shard.world_size)
        with closing(prefetched(self._engine, cuts, identity, on_chunk, on_idle)) as steps:
            yield from self._place.walk(steps, stride)

    def _ordered(
        self, schedule: Schedule, number: int, shard: Shard, start: int = 0, early: bool = False
    ) -> Iterator[Cut]:
        epoch, shuffle = schedule[number], self._ordering.shuffle
        batches, size, length = len(epoch), self._ordering.batch_size, len(self._dataset)
        frames = length / max(batches, 1) if isinstance(size, Budget) else min(size, length)
        window = 0.0
        if isinstance(shuffle, Blocks):
            window = shuffle.size * shuffle.window / (1 if shuffle.per_rank else shard.world_size)
        pace = Pace(self._engine, frames, window / max(frames, 1))

        def request(first: int, stop: int) -> Request:
            return epoch.request(shard.batches(batches, start, first, stop))

        return pace.ordered(request, start // shard.world_size, shard.steps(batches, start), early)

    def _sampled(self, start: int) -> Iterator[Cut]:
        lists = itertools.islice(self._batch_sampler, start, None)
        # Each list is copied as it comes, because a sampler may reuse it.
        batches = (batch_frames(indices, len(self._dataset)) for indices in lists)
        first = list(itertools.islice(batches, 1))
        return Pace(self._engine, sum(map(len, first))).sampled(itertools.chain(first, batches))

    def _identity(self, schedule: Schedule) -> dict[str, Any]:
        known = checkpoint.identity(schedule, self._fingerprint.digest)
        return known if self._batch_sampler is None else {**known, "algorithm": "batch_sampler"}

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is: small, JSON-safe, and the same on all ranks."""
        known = self._identity(self._schedule)
        return checkpoint.save(known, self._schedule, self.epoch, self._place.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the batch after the last one handed over, on any number of ranks.

        A `batch_sampler` is run from its start, and the batches that were done are passed over.
        """
        schedules = itertools.chain([self._schedule], self._schedule.alternatives())
        agreeing = (s for s in schedules if checkpoint.agrees(state, self._identity(s)))
        schedule = next(agreeing, self._schedule)
        epoch, position = checkpoint.restore(state, self._identity(schedule), schedule)
        if self._batch_sampler is None:
            batches = len(schedule[epoch])
            if position > batches:
                raise ValueError(
                    f"The state's position is {position}, but its epoch has {batches} batches."
                )
            if position and not self._shard()._replace(rank=0).steps(batches, position):
                epoch, position = epoch + 1, 0
        elif position and _shuffles_anew(self._batch_sampler):
            warnings.warn(
                f"The batch_sampler's first {position} batches are passed over, but it draws from "
                "torch's random state, so this epoch may repeat some frames and miss others. "
                "DistributedSampler and the loader's own shuffle resume exactly.",
                stacklevel=2,
            )
        self._schedule = schedule
        self._place.move(epoch, position)

    def close(self) -> None:
        """Stop the threads and release files and buffers. Batches already taken stay valid."""
        self._head_start.drop()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _shuffles_anew(batch_sampler: Any) -> bool:
    random = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    return isinstance(getattr(batch_sampler, "sampler", None), random)
