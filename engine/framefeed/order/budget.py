"""Batches that are filled up to a total size."""

from dataclasses import dataclass

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import whole_number
from framefeed.jit.compiling import compiled


@dataclass(frozen=True)
class Budget:
    """At most `n` atoms or steps in a batch, padding counted. `field` names the one to measure."""

    n: int
    field: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("Budget's n", self.n, 1))


@compiled
def fill_greedily(
    sizes: Ints, groups: Ints, limit: int, padded: bool, state: Ints, opens: Array
) -> None:
    """Mark the frames that open a batch. `state` carries the open batch from one call to the
    next."""
    group, count, total, longest = state[0], state[1], state[2], state[3]
    for i in range(len(sizes)):
        count, total, longest = count + 1, total + sizes[i], max(longest, sizes[i])
        opens[i] = groups[i] != group or (count * longest if padded else total) > limit
        if opens[i]:
            group, count, total, longest = groups[i], 1, sizes[i], sizes[i]
    state[0], state[1], state[2], state[3] = group, count, total, longest
