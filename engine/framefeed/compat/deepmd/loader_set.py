"""The object that DeePMD's PyTorch trainer draws its batches from."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepmd.pt.utils import env
from deepmd.pt.utils.dataloader import setup_seed
from deepmd.utils.data_system import print_summary
from torch.utils.data import Dataset

from framefeed import DataError
from framefeed.compat.deepmd.batches import Batches, Group
from framefeed.compat.deepmd.passes import Passes, Ranks, Turns, batch_sizes
from framefeed.loading.internal import Ints, systems_at

_log = logging.getLogger("deepmd.framefeed")  # DeePMD's handlers print it.


class LoaderSet(Dataset[dict[str, Any]]):
    """Stands in for `DpLoaderSet`: item `i` is the next batch of system `i`.

    DeePMD keeps one flag per label for a batch, and one for all that it takes from an entry of
    `systems` or `dataloaders`. So those list groups of sets that have the same labels.
    """

    def __init__(
        self,
        systems: Sequence[str],
        batch_size: int | str | Sequence[int],
        type_map: Sequence[str] | None,
        seed: Sequence[int] | None = None,
    ) -> None:
        if seed is not None:
            setup_seed(seed)
        found = systems_at(systems, [])
        sizes = batch_sizes(batch_size, [len(system.types) for system in found])
        self.kept = [size > 0 for size in sizes]
        """Which of the given systems the batch size rule keeps."""
        self.batch_sizes = [size for size in sizes if size]
        self._names = [system.name for system, size in zip(found, sizes, strict=True) if size]
        self._type_map, self._ranks = type_map, _ranks(seed)
        self._requirements: dict[str, Any] = {}
        self._turns = Turns(len(self), env.NUM_WORKERS)
        _log.info("framefeed reads %d systems", len(self))
        if dropped := len(found) - len(self):
            _log.warning("batch_size %r leaves out %d larger systems", batch_size, dropped)
        for _ in self._names:
            _begin_pass()

    def add_data_requirement(self, requirements: Sequence[Any]) -> None:
        self._requirements |= {item["key"]: item for item in requirements}
        self._batches = Batches(self._names, self._type_map, list(self._requirements.values()))
        self.systems: list[Group] = []
        self.dataloaders: list[_Sample] = []
        self._passes = []
        for number, (groups, size) in enumerate(
            zip(self._batches.groups, self.batch_sizes, strict=True)
        ):
            self._passes.append(Passes([g.spans for g in groups], size, self._ranks, number))
            for group in groups:
                self.systems.append(group)
                passes = Passes([group.spans], size, self._ranks, number)
                self.dataloaders.append(_Sample(group, passes))
        self._iterators = [iter(passes) for passes in self._passes]
        self.index = [len(passes) for passes in self._passes]
        self.total_batch = sum(self.index)
        if not self.total_batch:
            raise DataError(f"{self._names[0]} has no frame to use, and no other system has one.")

    def preload_and_modify_all_data_torch(self) -> None:
        """There is nothing to do without a modifier."""

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, system: int) -> dict[str, Any]:
        if not self.index[system]:
            raise DataError(
                f"{self._names[system]} was drawn, but it has no frames, or numb_copy is 0 for all "
                "of them. Leave it out, or give it the probability 0."
            )
        return {**self._batches.load(system, self._next_frames(system)), "sid": system}

    def _next_frames(self, system: int) -> Ints:
        if self._ranks is not None:
            return self._passes[system].batch(self._turns.take(system))
        while (frames := next(self._iterators[system], None)) is None:
            _begin_pass()
            self._iterators[system] = iter(self._passes[system])
        return frames

    def print_summary(self, name: str, prob: Sequence[float]) -> None:
        if self._ranks is None or self._ranks.rank == 0:
            atoms, periodic = self._batches.atoms, self._batches.periodic
            print_summary(
                name, len(self), self._names, atoms, self.batch_sizes, self.index, prob, periodic
            )


class _Sample:
    """The batches of a group that statistics are taken from."""

    def __init__(self, group: Group, passes: Passes) -> None:
        self._group, self._passes = group, passes

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        _begin_pass()
        return map(self._group.load, self._passes)


def _begin_pass() -> None:
    """Take the number from torch's generator that starting one of DeePMD's DataLoaders takes."""
    torch.empty((), dtype=torch.int64).random_()


def _ranks(seed: Sequence[int] | None) -> Ranks | None:
    """DeePMD's seed is the rank, then `training.seed`."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    shared = [secrets.randbits(32) if seed is None else seed[-1]]
    dist.broadcast_object_list(shared)
    return Ranks(dist.get_rank(), dist.get_world_size(), shared[0])
