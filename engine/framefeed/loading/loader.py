"""`Loader`: the torch iterable, which joins a schedule, a cursor and an engine."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from framefeed.base.errors import check_bool
from framefeed.base.redaction import quoted
from framefeed.datasets.dataset import Dataset, as_dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading.advice import SmallRequestWarner, warn_of_repeated_decoding
from framefeed.loading.budgets import choose_measures
from framefeed.loading.checkpoint import (
    find_saved_schedule,
    make_state,
    order_identity,
    restore_state,
    sampler_identity,
)
from framefeed.loading.chunking import sampler_chunks
from framefeed.loading.cursor import EpochCursor, Walk
from framefeed.loading.engine import Engine
from framefeed.loading.fingerprint import Fingerprint
from framefeed.loading.lightning import warn_of_uneven_epoch
from framefeed.loading.next_epoch import EpochStarter
from framefeed.loading.options import Options, node_cache
from framefeed.loading.ordering import BatchSize, Ordering, validate_ordering
from framefeed.loading.placement import Placement
from framefeed.loading.prefetch import ChunkQueue
from framefeed.loading.sampling import Sampling
from framefeed.loading.schedule import Schedule
from framefeed.loading.stats import Stats
from framefeed.loading.transforms import Transform, has_generator_parameter, validate_transforms
from framefeed.order.ranks import Shard, find_rank
from framefeed.order.shuffle import Blocks
from framefeed.plan.spec import Collate


class _EngineParts(NamedTuple):
    """An engine, and the parts of a loader that are replaced with it on a move to another GPU."""

    engine: Engine
    epochs: EpochStarter
    small_requests: SmallRequestWarner


class Loader(IterableDataset[Batch]):
    """Iterate over a dataset in batches, which background threads load ahead.

    Use it in place of torch's `DataLoader`. A batch is a dict with a tensor for each field, and the
    frames' numbers as int64 `frame_index`. It is yours: keep it, edit it in place or save it. A
    kept tensor holds on to memory that it shares with neighbouring batches, so `clone()` what you
    keep for long.

    Iterating gives one epoch, of `len(loader)` batches on this rank. The order depends only on
    `seed` and the epoch. A loop that reaches the end moves the loader to the next epoch. After a
    `break` in a shuffled loop, the next loop does. A peek at one batch does not count. See
    docs/training.md#epochs.

    Args:
        dataset: What `ff.open` or another opener returned.
        batch_size: The frames in a batch on each rank, or an `ff.Budget` on its atoms or rows.
            A list of those gives limits that all hold.
        shuffle: Whether each epoch has a new random order. `ff.Blocks(size, window)` shuffles in
            runs of neighbouring frames, which is faster on a cold disk or in a bucket; see
            docs/tuning.md#shuffle-in-runs.
        seed: With the epoch, it decides the order and the batch transforms' random draws.
        drop_last: Whether to drop short batches, and the batches that would leave ranks uneven.
        weights: Each part's share of an epoch, as a number for each of `dataset.parts`. An epoch
            keeps its length, so a small part may repeat. See docs/training.md#mix-datasets.
        epoch_size: The frames in an epoch, on all ranks together; by default `len(dataset)`. Epochs
            take turns along one endless order, so no frame repeats before all have come. See
            docs/training.md#choose-the-length-of-an-epoch.
        batch_sampler: Any iterable of index lists, to choose the batches yourself. It replaces all
            other ordering options, and its owner shards it. `set_epoch` is passed on to it, and
            torch's `DistributedSampler` needs that call.
        rank: This process's number among the ranks, which take an epoch's batches in turn. By
            default it comes from `torch.distributed`, else from `RANK`. See docs/distributed.md.
        world_size: The number of ranks. By default it comes from `torch.distributed`, else from
            `WORLD_SIZE`. Pass 1 for a loader that one rank uses alone.
        even: Whether all ranks take equally many batches, for which they share the last frames.
            One is repeated only where there are too few to share. With False, none ever is.
        device: Where the batches go: `"cpu"`, a CUDA device or its number, or `"auto"`. That is
            this rank's GPU if there is one (docs/gpu.md#which-gpu), else the CPU. Without CuPy it
            is the CPU, with a warning.
        backend: What uploads to a GPU: `"dali"` (docs/dali.md#dali-as-the-backend) or `"native"`,
            which give the same batches. `"auto"` is DALI on a GPU where DALI is installed.
        io: How local files are read: `"mmap"`, `"pread"`, or `"direct"` into a GPU's memory. What
            `"auto"` picks may change between releases. See docs/tuning.md#routes.
        collate: How frames are joined. `"stack"` needs equal shapes. `"pad"` fills the first axis
            up to the longest, and adds a `<field>_mask`. `"pack"` joins frames end to end along
            that axis, and adds `<field>_ptr`: where each starts, and then their total. One mode
            applies to every field that has an axis, even if its frames are all alike; a dict such
            as `{"tokens": "pack"}` stacks the others. In atomistic data it applies to the per-atom
            fields, which share `atom_mask` or `atom_ptr`. See docs/training.md#collating.
        resident: Whether to load the stored bytes onto the device once, decoding any that are
            compressed, and gather batches there. Of a `subset` only its frames are loaded; a `Crop`
            saves nothing. Of patches, what `select` leaves of each array is held once.
        threads: The threads that load. By default, this process's share of the cores, up to 16. See
            docs/tuning.md#threads-and-memory.
        buffer_bytes: The memory for the batches in use and those loaded ahead, with their stored
            bytes; 256 MiB by default. At least one batch is loaded ahead, whatever its size.
        batch_transforms: A list of functions that the loader's threads run in turn on each batch.
            Each takes a batch and returns one, and the last may return anything. A parameter named
            `generator` gets a seeded `torch.Generator` on the batch's device. See
            docs/training.md#augment-or-reshape-batches.
        cache: A local folder in which to keep what is fetched from a bucket, which a node's ranks
            can share. By default nothing is kept. See docs/buckets.md#keep-the-data-on-the-node.
        cache_bytes: The most that this folder may hold. By default, half of the disk's room.

    Raises:
        ImportError, RuntimeError: A device, backend or route is asked for by name, and is not
            available. The message says what to install.
        MemoryError: With `resident=True` the data cannot fit. Nothing has been read then.

    Example:
        >>> dataset = ff.open_frames({"x": np.arange(10, 20)})
        >>> loader = ff.Loader(dataset, batch_size=4, device="cpu")
        >>> [batch["x"].tolist() for batch in loader]
        [[10, 11, 12, 13], [14, 15, 16, 17], [18, 19]]
        >>> len(loader), loader.epoch
        (3, 1)
        >>> loader.set_epoch(5)
        >>> batch = next(iter(loader))
        >>> state = loader.state_dict()
        >>> loader.close()
        >>> with ff.Loader(dataset, batch_size=4, device="cpu") as resumed:
        ...     resumed.load_state_dict(state)
        ...     print(resumed.epoch, [batch["frame_index"].tolist() for batch in resumed])
        5 [[4, 5, 6, 7], [8, 9]]
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: BatchSize = 1,
        *,
        shuffle: bool | Blocks = False,
        seed: int = 0,
        drop_last: bool = False,
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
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
        data = contents(dataset)
        ordering = Ordering(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            weights=weights,
            epoch_size=epoch_size,
            rank=rank,
            world_size=world_size,
            even=even,
        )
        ordering = validate_ordering(ordering, data)
        if batch_sampler is None:
            find_rank(rank, world_size)  # A wrong rank is refused now.
        else:
            _check_batch_sampler(batch_sampler, ordering)
        options = Options(
            device=device,
            backend=backend,
            io=io,
            collate=collate,
            resident=check_bool("resident", resident),
            threads=threads,
            buffer_bytes=buffer_bytes,
            batch_transforms=validate_transforms(batch_transforms),
            cache=cache,
            cache_bytes=cache_bytes,
        )
        self._set_up(dataset, options, ordering, batch_sampler, unpickled=False)
        self._sampling = None if batch_sampler is None else Sampling(batch_sampler, len(dataset))
        spec = self._placement.spec
        self._schedule = Schedule(choose_measures(ordering, data, spec), data, spec)
        if not resident:
            warn_of_repeated_decoding(data.columns, ordering)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "dataset": self._dataset,
            "options": self._options,
            "batch_sampler": self._batch_sampler,
            "ordering": self._ordering,
            "sampling": self._sampling,
            "place": self._cursor.place,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        ordering, batch_sampler = state["ordering"], state["batch_sampler"]
        self._set_up(state["dataset"], state["options"], ordering, batch_sampler, unpickled=True)
        self._schedule = Schedule(ordering, contents(self._dataset), self._placement.spec)
        self._sampling = state["sampling"]
        self._cursor.move(*state["place"])

    def _set_up(
        self,
        dataset: Dataset,
        options: Options,
        ordering: Ordering,
        batch_sampler: Any,
        *,
        unpickled: bool,
    ) -> None:
        """Make what a new loader and an unpickled one both need, apart from the schedule."""
        data = contents(dataset)
        self._dataset = dataset
        self._options = options
        self._batch_sampler = batch_sampler
        self._placement = placement = Placement(data.columns, options, unpickled=unpickled)
        # The engine's own cache, so that trouble with it is reported once.
        cache = placement.engine.settings.cache if placement.has_started else node_cache(options)
        self._fingerprint = Fingerprint(
            data,
            frame_bytes=placement.footprint.largest,
            cache=cache,
            has_epoch_size=ordering.epoch_size is not None,
        )
        self._cursor = EpochCursor(batch_sampler)
        self._engine_parts: _EngineParts | None = None
        self._open_iterators = 0
        self._has_random_transforms = any(map(has_generator_parameter, options.batch_transforms))

    def __repr__(self) -> str:
        return (
            f"Loader({len(self._dataset):,} frames, batch_size={self._ordering.batch_size}, "
            f"epoch={self.epoch}, {self._placement.describe()})"
        )

    @property
    def epoch(self) -> int:
        """The epoch under way, counted from 0. After a `break`, it stays until the next loop."""
        return self._cursor.epoch

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, for trainers that look for one here."""
        return self._cursor

    @property
    def batch_sampler(self) -> Iterable[Any] | None:
        """The argument of that name. Lightning expects this wherever there is a `sampler`."""
        sampler: Iterable[Any] | None = self._batch_sampler
        return sampler

    @property
    def stats(self) -> Stats:
        """What has been loaded so far, including what is loaded ahead, and how.

        Attributes:
            frames: The number of frames.
            bytes_by_route: A dict of the bytes by route (docs/tuning.md#routes). It has those that
                were used of `mmap`, `pread`, `direct`, `remote`, `cache`, `memory`, `decoded` and
                `resident`.
            bytes_by_decoder: A dict of the bytes of frames that were decoded, by `gpu` and `host`.
            wait_seconds: All the time that your loop has spent in `next()`. For a `Feed`, the calls
                that load or queue batches count too.
            transform_seconds: How long batch transforms ran, or waited their turn, on all threads
                together.
            gds: Whether reads used GPUDirect Storage (docs/gpu.md#routes): `POSIX`,
                `cuFile (unverified)` or `GDS (verified)`.
        """
        return self._placement.stats

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop give this epoch. Epochs follow each other without such a call.

        Args:
            epoch: Its number. Naming the current epoch keeps a position that was loaded. After a
                `break`, it gives the same batches again.
        """
        self._cursor.set_epoch(epoch)

    def __len__(self) -> int:
        """Return the number of this rank's batches in a whole epoch."""
        if self._batch_sampler is not None:
            return len(self._batch_sampler)
        return self._shard().steps(len(self._schedule[self.epoch]), 0)

    def __iter__(self) -> Iterator[Batch]:
        """Yield this rank's batches of the epoch. Nothing happens until the first `next`."""
        return self._placement.waits.each_next(self._epoch_batches())

    def _epoch_batches(self) -> Generator[Batch, None, None]:
        """Yield the batches of a new iterator."""
        if get_worker_info() is not None:
            raise RuntimeError(
                "A framefeed Loader has its own threads, and in DataLoader workers it would repeat "
                "every batch. Use it directly or with num_workers=0, or give the DataLoader the "
                "dataset."
            )
        parts, shard = self._follow_program(), self._shard()
        has_peers = shard.world_size > 1
        self._open_iterators += 1
        try:
            with self._cursor.walk(epochs_differ=self._epochs_differ, has_peers=has_peers) as walk:
                if self._sampling is None:
                    yield from self._scheduled_batches(parts, shard, walk)
                else:
                    yield from self._sampled_batches(parts, shard, walk, self._sampling)
        finally:
            self._open_iterators -= 1
        self._placement.settle()  # Only after a whole epoch: a peek leaves the choice of GPU open.

    def _scheduled_batches(
        self, parts: _EngineParts, shard: Shard, walk: Walk
    ) -> Generator[Batch, None, None]:
        """Return an iterator's batches, in the loader's own order."""
        schedule, epoch = self._schedule, walk.visit.epoch
        share, queue = parts.epochs.begin(schedule, shard, epoch, walk.visit.start)
        if schedule.is_uneven(epoch):
            warn_of_uneven_epoch(is_endless=schedule.order.epoch_size is not None)
        on_chunk = partial(parts.small_requests.check, self._ordering.shuffle, shard.world_size)
        return self._cursor.track(walk, share, queue.batches(on_chunk))

    def _sampled_batches(
        self, parts: _EngineParts, shard: Shard, walk: Walk, sampling: Sampling
    ) -> Generator[Batch, None, None]:
        """Return an iterator's batches, in the batch sampler's order."""
        seed, epoch, start = self._ordering.seed, walk.visit.epoch, int(walk.visit.start)
        course = sampling.begin(start)
        chunks = sampler_chunks(
            parts.engine,
            course.lists(),
            seed_key=lambda step: (seed, epoch, (start + step) * shard.world_size + shard.rank),
        )
        # A user's sampler is called only on the consumer's thread.
        queue = ChunkQueue(parts.engine, lambda _: next(chunks, None), cuts_anywhere=False)
        batches = queue.batches(partial(parts.small_requests.check, False, shard.world_size))
        return self._cursor.track(walk, course, course.hand_over(batches, walk.is_loop))

    @property
    def _epochs_differ(self) -> bool:
        """Whether one epoch may have other batches than the next."""
        if self._has_random_transforms:
            return True
        if self._sampling is not None:
            return not isinstance(self._batch_sampler, Sequence | np.ndarray | torch.Tensor)
        return self._ordering.epochs_differ

    @property
    def _ordering(self) -> Ordering:
        """The ordering in force, which loading a state may replace."""
        return self._schedule.ordering

    def _shard(self) -> Shard:
        """Return this rank's share of each epoch."""
        # Asked each time, because trainers often start torch.distributed after the loader is made.
        ordering = self._ordering
        rank, world_size = find_rank(ordering.rank, ordering.world_size)
        return Shard(rank, world_size, even=ordering.even, drop_last=ordering.drop_last)

    def _follow_program(self) -> _EngineParts:
        """Move to the program's GPU if need be, and return the engine there with its parts."""
        engine = self._placement.follow_program(in_use=self._open_iterators > 0)
        if self._engine_parts is None or self._engine_parts.engine is not engine:
            epochs = EpochStarter(engine, self._options.batch_transforms)
            self._engine_parts = _EngineParts(engine, epochs, SmallRequestWarner(engine))
        return self._engine_parts

    def state_dict(self) -> dict[str, Any]:
        """Return where the loader is, to save with the model.

        The dict is small, and JSON can hold it. With the loader's own order or a
        `DistributedSampler`, it is the same on all ranks. A batch counts as done once it is handed
        over, so save after its step. See docs/training.md#saved-states.
        """
        identity = self._identity(self._schedule)
        epoch, position = self._cursor.done
        if self._sampling is not None:
            identity["shuffle"] = self._sampling.bookmark(self._cursor.course, position).encode()
        return make_state(identity, self._fingerprint, self._schedule, epoch, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the batch after the last one handed over, on any number of ranks.

        Earlier batches are not read, though `len(loader)` still counts them. A `batch_sampler` is
        run from its start with the random states that it had, and the batches that were done are
        passed over. If it gives others, asking for the next batch is a `ValueError`. See
        docs/training.md#saved-states.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            ValueError: It was saved with other data or other ordering options.
        """
        schedule = find_saved_schedule(state, self._schedule)
        identity = self._identity(schedule)
        epoch, position = restore_state(state, identity, self._fingerprint, schedule)
        if self._sampling is not None:
            self._sampling.load(state.get("shuffle"), int(position))
        elif position:
            n_batches = len(schedule[epoch])
            if position > n_batches:
                raise ValueError(
                    f"The state's position is {position}, but its epoch has {n_batches} batches."
                )
            # Rank 0 takes the most steps. If it has none left, the epoch is over for all.
            if not self._shard()._replace(rank=0).steps(n_batches, int(position)):
                epoch, position = epoch + 1, 0
        if schedule is not self._schedule:
            schedule.warn_of_undrawn_frames()
        self._schedule = schedule
        self._cursor.move(epoch, position)

    def _identity(self, schedule: Schedule) -> dict[str, Any]:
        """Return what a state has to agree in, for the loader to go on with this schedule."""
        return order_identity(schedule) if self._sampling is None else sampler_identity(schedule)

    def close(self) -> None:
        """Stop the threads, and free files, buffers and resident data.

        Leaving a `with` block or dropping the loader does so too. Batches already taken stay valid.
        """
        if self._engine_parts is not None:
            self._engine_parts.epochs.drop()
        self._placement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_batch_sampler(batch_sampler: object, ordering: Ordering) -> None:
    """Refuse a `batch_sampler` that is no iterable, and any ordering option beside it."""
    is_iterable = isinstance(batch_sampler, Iterable) or hasattr(batch_sampler, "__getitem__")
    if not is_iterable or isinstance(batch_sampler, str):
        raise TypeError(
            f"batch_sampler must be an iterable of index lists, not {quoted(batch_sampler):.80}."
        )
    defaults = Ordering()._asdict()
    given = [name for name, value in ordering._asdict().items() if value != defaults[name]]
    if given:
        raise ValueError(
            "batch_sampler decides the order alone, so it cannot be combined with "
            f"{', '.join(given)}."
        )
