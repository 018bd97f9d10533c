"""Dealing an epoch's batches to ranks."""

import os
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Ints
from framefeed.base.errors import whole_number


class Shard(NamedTuple):
    """Rank `rank` takes every `world_size`-th batch, counting from the position it starts at."""

    rank: int
    world_size: int
    even: bool
    drop_last: bool

    def steps(self, batches: int, position: int) -> int:
        """How many batches this rank takes of those from `position` on."""
        left = max(batches - position, 0)
        if not self.even:
            return len(range(self.rank, left, self.world_size))
        return left // self.world_size if self.drop_last else -(-left // self.world_size)

    def batches(self, batches: int, position: int, first: int, stop: int) -> Ints:
        """The numbers of its steps `first` to `stop`. Ranks are evened with the epoch's first
        batches."""
        return (position + self.rank + np.arange(first, stop) * self.world_size) % batches


def in_stretches(numbers: Ints, batches: int, ranks: int) -> tuple[Ints, Ints]:
    """Renumber batches, so that ranks which take them in turn each walk a stretch of their own.

    Also gives the start and the stop of each batch's stretch, as two rows.
    """
    (steps, owners), (each, extra) = np.divmod(numbers, ranks), divmod(batches, ranks)
    edges = np.stack([owners, owners + 1])
    limits = edges * each + np.minimum(edges, extra)
    return limits[0] + steps, limits


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """From the arguments, else from torch.distributed, else from the environment."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        around: tuple[int, int] | None = (
            torch.distributed.get_rank(),
            torch.distributed.get_world_size(),
        )
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ and None in (rank, world_size):
        around = _from_environment("RANK"), _from_environment("WORLD_SIZE")
    else:
        around = None
    if world_size is None:
        world_size = around[1] if around else 1
    world_size = whole_number("world_size", world_size, 1)
    if rank is None and world_size > 1 and around is None:
        raise ValueError(
            f"world_size is {world_size}, but neither rank, torch.distributed nor RANK gives a "
            "rank."
        )
    if rank is None:
        rank = around[0] if around and world_size > 1 else 0
    if not 0 <= whole_number("rank", rank) < world_size:
        raise ValueError(
            f"rank is {rank}, but a world_size of {world_size} has ranks 0 to {world_size - 1}."
        )
    return int(rank), world_size


def _from_environment(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {os.environ[name]!r}.") from None
