"""The datasets and loaders that MACE's trainer gets. Graphs are built as their batches are loaded.

They are built on the CPU, and the trainer moves each batch to its device, as with MACE's loader.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DistributedSampler

from framefeed import DataError
from framefeed.base.dtypes import Ints
from framefeed.compat.mace import MaceBatch, ToMace
from framefeed.compat.mace_train.sets import FrameSet
from framefeed.compat.mace_train.statistics import count_pairs
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.columns import from_columns
from framefeed.datasets.concat import concat
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.runs import flag_column
from framefeed.loading.loader import Loader
from framefeed.order.budget import Budget

_BUFFER_BYTES = 4 << 20  # Of frames. Their graphs are a hundred times larger, and bounded apart.


@dataclass(frozen=True, eq=False)
class Graphs:
    """Frames with what their graphs are made by. MACE takes it for a list of `AtomicData`."""

    dataset: Dataset
    """It has the number of each frame's `head`."""
    cutoff: float
    elements: list[int]

    @classmethod
    def of(cls, frames: FrameSet, z_table: Any, cutoff: float, heads: list[str]) -> "Graphs":
        """Return the graphs of a set. The arguments are those of `AtomicData.from_config`."""
        elements, data = list(map(int, z_table.zs)), contents(frames.dataset)
        if unknown := [SYMBOLS[z] for z in frames.atomic_numbers if z not in elements]:
            raise DataError(
                f"{data.description} has {', '.join(unknown)}, but the model's elements are "
                f"{elements}. Name them all in --atomic_numbers, and give each an E0."
            )
        head = flag_column([heads.index(frames.head)], [len(frames)], "int64")
        return cls(from_columns({**data.columns, "head": head}, frames.dataset), cutoff, elements)

    @classmethod
    def joined(cls, members: list["Graphs"]) -> "Graphs":
        """Return sets end to end."""
        if len(members) == 1:
            return members[0]
        return replace(members[0], dataset=concat(member.dataset for member in members))

    def __len__(self) -> int:
        return len(self.dataset)

    def loader(self, **order: Any) -> Loader:
        """Return a loader of MACE's batches, with these arguments for their order."""
        return Loader(
            self.dataset,
            device="cpu",
            collate="pack",
            buffer_bytes=_BUFFER_BYTES,
            batch_transforms=[Neighbors(self.cutoff), ToMace(self.elements), _without_factors],
            **order,
        )


def find_graphs(dataset: Any) -> list[Graphs]:
    """Return the sets that MACE has put into a dataset, or none if the graphs are its own."""
    if isinstance(dataset, ConcatDataset):
        dataset = dataset.datasets
    if isinstance(dataset, list):
        return [graphs for member in dataset for graphs in find_graphs(member)]
    return [dataset] if isinstance(dataset, Graphs) else []


def _without_factors(batch: MaceBatch) -> MaceBatch:
    """Drop what the weights were made of. It is float64, which some of MACE's devices refuse."""
    return MaceBatch({key: value for key, value in batch.items() if not key.startswith("config_")})


class GraphLoader:
    """Gives the batches that torch's `DataLoader` would give with these arguments, in its order.

    It has threads and buffers only during a pass, since a run has a loader for each of its sets.
    """

    def __init__(
        self,
        dataset: Graphs,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        sampler: DistributedSampler[Any] | None = None,
        generator: torch.Generator | None = None,
        **_workers: Any,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"A batch size must be at least 1, not {batch_size}.")
        self.dataset, self.sampler = dataset, sampler
        self._batch_size, self._shuffle, self._drop_last = batch_size, shuffle, drop_last
        self._generator = generator

    def __len__(self) -> int:
        frames = len(self.dataset) if self.sampler is None else len(self._rank_sampler())
        return frames // self._batch_size if self._drop_last else -(-frames // self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        frames, size = self._draw_pass(), self._batch_size
        lists = (frames[start : start + size] for start in range(0, len(frames), size))
        with self.dataset.loader(batch_sampler=lists) as loader:
            yield from loader

    def frames_of_a_pass(self) -> Dataset:
        """Return the frames that the next pass would give, in the set's order, and pass it over."""
        return self.dataset.dataset.subset(np.sort(self._draw_pass()))

    def skip_epochs(self, epochs: int) -> None:
        """Pass over so many epochs. With a sampler there is no need, as it is told each epoch."""
        if self.sampler is None:
            for _ in range(epochs):
                self._draw_pass()

    def _draw_pass(self) -> Ints:
        """Return the frames of a pass, and draw just what a `DataLoader` draws for one."""
        count, generator = len(self.dataset), self._generator
        _draw_seed(generator)  # That of its workers.
        if self.sampler is not None:
            frames = np.fromiter(self._rank_sampler(), np.int64)
        elif self._shuffle:
            generator = generator or torch.Generator().manual_seed(_draw_seed(None))
            frames = torch.randperm(count, generator=generator).numpy()
            torch.randperm(count, generator=generator)  # It takes no frame of a second one.
        else:
            frames = np.arange(count)
        return frames[: len(self) * self._batch_size]

    def _rank_sampler(self) -> DistributedSampler[Any]:
        """Return a sampler like MACE's, which may have counted a whole set as one frame."""
        given = self.sampler
        assert given is not None
        frames: Any = range(len(self.dataset))
        sampler: DistributedSampler[Any] = DistributedSampler(
            frames, given.num_replicas, given.rank, given.shuffle, given.seed, given.drop_last
        )
        sampler.set_epoch(given.epoch)
        return sampler


def _draw_seed(generator: torch.Generator | None) -> int:
    """Draw a seed as torch's loader does, from a generator or else from the global one."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def loader_by_edges(like: GraphLoader, most_edges: int, seed: int) -> Loader:
    """Return a shuffled loader of the same frames and ranks, whose batches are filled by edges."""
    graphs, sampler = like.dataset, like.sampler
    edges = count_pairs(graphs.dataset, graphs.cutoff).edges
    assert edges is not None
    if (largest := int(edges.max())) > most_edges:
        raise DataError(
            f"A training frame of {contents(graphs.dataset).description} has {largest:,} edges "
            f"within {graphs.cutoff:g}, so --edges_per_batch must be at least that, not "
            f"{most_edges:,}."
        )
    loader = replace(graphs, dataset=graphs.dataset.with_fields({"edges": edges})).loader(
        batch_size=Budget(most_edges, "edges"),
        shuffle=True,
        seed=seed,
        rank=0 if sampler is None else sampler.rank,
        world_size=1 if sampler is None else sampler.num_replicas,
    )
    logging.info(
        f"framefeed fills each training batch with up to {most_edges:,} edges, in place of "
        f"--batch_size: {len(loader):,} steps in an epoch"
    )
    return loader
