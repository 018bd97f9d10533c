"""Batches that are filled up to a total size."""

from dataclasses import dataclass
from typing import NamedTuple

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import whole_number
from framefeed.jit.compiling import compiled


@dataclass(frozen=True)
class Budget:
    """At most `n` atoms or steps in a batch, padding counted. `field` names the one to measure.

    Where that is an integer scalar, a frame costs its value, such as its number of edges.
    """

    n: int
    field: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("Budget's n", self.n, 1))


class OpenBatch(NamedTuple):
    group: int = -1
    frames: int = 0
    total: int = 0
    longest: int = 0


@compiled
def fill_greedily(
    sizes: Ints, groups: Ints, limit: int, padded: bool, batch: OpenBatch, opens: Array
) -> OpenBatch:
    """Mark the frames that open a batch, and return the batch that is still open after them."""
    group, count, total, longest = batch
    for i in range(len(sizes)):
        count, total, longest = count + 1, total + sizes[i], max(longest, sizes[i])
        opens[i] = groups[i] != group or (count * longest if padded else total) > limit
        if opens[i]:
            group, count, total, longest = groups[i], 1, sizes[i], sizes[i]
    return OpenBatch(group, count, total, longest)
