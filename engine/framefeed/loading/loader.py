"""Loader: the torch iterable."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset, get_worker_info

from framefeed.base.errors import whole_number
from framefeed.base.indices import batch_frames
from framefeed.datasets.dataset import Dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading import checkpoint
from framefeed.loading.engine import Engine, Pending, Stats
from framefeed.loading.options import Options
from framefeed.loading.pacing import Pace, Requests
from framefeed.loading.schedule import Ordering, checked, order_of
from framefeed.order.budget import Budget
from framefeed.order.epoch import Epoch
from framefeed.order.ranks import Shard, find_rank
from framefeed.order.request import Request
from framefeed.order.shuffle import Blocks
from framefeed.plan.spec import Collate


class _Place:
    """Where a loader is. Trainers reach it as `loader.sampler`, to set the epoch."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler
        self._move(0, 0)

    def _move(self, epoch: int, position: int) -> None:
        self.epoch = epoch
        self._start = position  # Where a new iterator begins.
        self._position = position  # The batches of this epoch that all ranks have been handed.
        self._mover: object = None  # The iterator that may advance this place.

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self.epoch:
            self._move(epoch, 0)
        for owner in (self._batch_sampler, getattr(self._batch_sampler, "sampler", None)):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)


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
    ) -> None:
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
        options = Options(device, backend, io, collate, resident, threads, buffer_bytes)
        self._set_up(dataset, ordering, options, batch_sampler)

    def __getstate__(self) -> tuple[Any, ...]:
        given = self._dataset, self._ordering, self._options, self._batch_sampler
        return *given, self.epoch, self._place._start

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *given, epoch, start = state
        self._set_up(*given)
        self._place._move(epoch, start)

    def _set_up(self, dataset: Dataset, ordering: Ordering, options: Options, sampler: Any) -> None:
        self._dataset, self._ordering, self._options = dataset, ordering, options
        self._batch_sampler = sampler
        data = contents(self._dataset)
        self._engine = Engine(data.columns, self._options)
        self._order = order_of(self._ordering, data, self._engine.spec)
        self._place = _Place(self._batch_sampler)
        self._latest = Epoch(self._order, self.epoch)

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

    def _epoch(self, number: int) -> Epoch:
        if self._latest.number != number:
            self._latest = Epoch(self._order, number)
        return self._latest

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
        return self._shard().steps(len(self._epoch(self.epoch)), 0)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so nothing happens until the first `next`.
        if get_worker_info() is not None:
            raise RuntimeError(
                "A framefeed Loader has its own threads, and in DataLoader workers it would repeat "
                "every batch. Use it directly or with num_workers=0, or give the DataLoader the "
                "dataset."
            )
        self._engine.require_open()
        place, number, start = self._place, self.epoch, self._place._start
        place._mover = me = object()
        place._position = start
        if self._batch_sampler is None:
            steps, stride, requests, pace = self._ordered(start)
        else:
            steps, stride, requests, pace = self._sampled()
        with closing(self._prefetched(requests, pace)) as chunks:
            for step, batch in enumerate(itertools.chain.from_iterable(chunks), 1):
                # A batch counts when it is handed over: trainers stop without asking for another.
                if place._mover is me:
                    place._position += stride
                    if step == steps:
                        place._move(number + 1, 0)
                yield batch
        if place._mover is me:
            place._move(number + 1, 0)

    def _ordered(self, start: int) -> tuple[int, int, Requests, Pace]:
        """The steps to take, how far each moves the position, their chunks, and how many to load
        ahead."""
        epoch, shard, shuffle = self._epoch(self.epoch), self._shard(), self._ordering.shuffle
        batches, size = len(epoch), self._ordering.batch_size
        frames = len(self._dataset) / max(batches, 1) if isinstance(size, Budget) else size
        window = shuffle.size * shuffle.window if isinstance(shuffle, Blocks) else 0
        pace = Pace(self._engine, frames, window / max(frames, 1) / shard.world_size)
        steps = shard.steps(batches, start)

        def request(first: int, stop: int) -> Request:
            return epoch.request(shard.batches(batches, start, first, stop))

        return (
            steps,
            shard.world_size,
            pace.ordered(request, start // shard.world_size, steps),
            pace,
        )

    def _sampled(self) -> tuple[int, int, Requests, Pace]:
        # Each list is copied as it comes, because a sampler may reuse it.
        batches = (batch_frames(indices, len(self._dataset)) for indices in self._batch_sampler)
        first = list(itertools.islice(batches, 1))
        pace = Pace(self._engine, sum(map(len, first)))
        # The end is found by running out: some samplers have no length, or only a rough one.
        return -1, 1, pace.sampled(itertools.chain(first, batches)), pace

    def _prefetched(self, requests: Requests, pace: Pace) -> Generator[Iterator[Batch], None, None]:
        queue: deque[Pending] = deque()
        try:
            queue.extend(map(self._engine.submit, itertools.islice(requests, pace.ahead())))
            while queue:
                batches = queue.popleft().result()
                more = itertools.islice(requests, max(pace.ahead() - len(queue), 0))
                queue.extend(map(self._engine.submit, more))
                yield batches
                del batches
        finally:
            for pending in queue:
                pending.cancel()

    @cached_property
    def _identity(self) -> dict[str, Any]:
        if self._batch_sampler is not None:
            raise RuntimeError(
                "With a batch_sampler the order is the sampler's, so the loader has no state. Save "
                "and restore the sampler instead."
            )
        return checkpoint.identity(self._ordering, contents(self._dataset), self._order)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is: small, JSON-safe, and the same on all ranks."""
        return checkpoint.save(self._identity, self.epoch, self._place._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the batch after the last one handed over, on any number of ranks."""
        epoch, position = checkpoint.restore(state, self._identity)
        batches = len(self._epoch(epoch))
        if position > batches:
            raise ValueError(
                f"The state's position is {position}, but its epoch has {batches} batches."
            )
        if position and not self._shard()._replace(rank=0).steps(batches, position):
            epoch, position = epoch + 1, 0
        self._place._move(epoch, position)

    def close(self) -> None:
        """Stop the threads and release files and buffers. Batches already taken stay valid."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
