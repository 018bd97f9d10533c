"""From a Loader's ordering options and its dataset to an Order."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import whole_number
from framefeed.base.indices import as_array
from framefeed.datasets.contents import Contents, is_atomistic
from framefeed.jit.records import PACK, STACK
from framefeed.loading.sizes import (
    Sizes,
    by_rows,
    by_shape,
    by_value,
    candidates,
    holds_costs,
    misfit,
)
from framefeed.order.budget import Budget
from framefeed.order.epoch import Dealt, Order, Pools
from framefeed.order.membership import Membership, crossed
from framefeed.order.ranks import find_rank
from framefeed.order.shuffle import Blocks
from framefeed.order.steady import Epochs
from framefeed.plan.spec import BatchSpec

_MOST_BUDGET_FRAMES = 1 << 32  # Each epoch begins with a pass over the frames' sizes.


class Ordering(NamedTuple):
    """A Loader's options that decide the order."""

    batch_size: int | Budget = 1
    shuffle: bool | Blocks = False
    seed: int = 0
    drop_last: bool = False
    weights: Sequence[float] | None = None
    rank: int | None = None
    world_size: int | None = None
    even: bool = True
    measured: str | None = None
    """The field that a budget measures, or None where each frame counts as one."""
    steady: bool = True
    """False in a run whose saved state has epochs of unequal length."""
    valued: bool = False
    """Whether a frame costs its value in the measured field, and not its rows."""
    resumed: tuple[int, int] | None = None
    """Under `per_rank`, an epoch that was resumed, and the number of ranks that it began on."""


def checked(ordering: Ordering, data: Contents) -> Ordering:
    """The options as plain Python values."""
    batch_size, shuffle, weights = ordering.batch_size, ordering.shuffle, ordering.weights
    if not isinstance(batch_size, Budget):
        batch_size = whole_number("batch_size", batch_size, 1)
    if not isinstance(shuffle, Blocks):
        if shuffle not in (True, False, None):
            raise TypeError(
                f"shuffle must be True, False or ff.Blocks(size, window), not {shuffle!r}."
            )
        shuffle = bool(shuffle)
    if weights is not None:
        if (given := as_array(weights)).dtype.kind not in "biuf":
            raise TypeError(
                f"weights must be a list with a number for each part, not {weights!r:.80}."
            )
        weights = _checked_weights(given.astype(np.float64), data).tolist()
    seed, drop_last = whole_number("seed", ordering.seed), bool(ordering.drop_last)
    return ordering._replace(
        batch_size=batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last, weights=weights
    )


def _checked_weights(weights: Array, data: Contents) -> Array:
    parts, listed = data.part_names, np.array2string(weights, separator=", ", threshold=20)
    if weights.shape != (len(parts),):
        raise ValueError(
            f"weights has {weights.size} entries ({listed}), but the dataset has {len(parts)} "
            "parts; "
            "see dataset.parts."
        )
    if not ((weights >= 0) & (weights < 1e200)).all() or not weights.any():
        raise ValueError(
            f"weights must be finite, not negative and not all zero, but they are {listed}."
        )
    sizes = np.bincount(data.membership.ids, np.diff(data.membership.starts), len(parts))
    for part in np.flatnonzero((sizes == 0) & (weights > 0)):
        raise ValueError(
            f"Part {part} ({parts[part]}) has no frames, so its weight must be 0, not "
            f"{weights[part]}."
        )
    return weights


def with_measured_field(ordering: Ordering, data: Contents, spec: BatchSpec) -> Ordering:
    """Settle what a budget measures: of the fields that may be meant, the largest that fits."""
    budget = ordering.batch_size
    if not isinstance(budget, Budget):
        return ordering
    whole_number("The number of frames under a Budget", len(data), 0, _MOST_BUDGET_FRAMES)
    if budget.field and holds_costs(data.column(budget.field)):
        return ordering._replace(measured=budget.field, valued=True)
    sizes = {field: by_rows(data, field).runs for field in candidates(budget, data)}
    misfits = {f: misfit(budget, data, f, sizes[f], ordering.weights) for f in sizes}

    def precedence(field: str | None) -> tuple[bool, int, bool, str | None]:
        rows = int(np.diff(sizes[field].starts) @ sizes[field].ids)
        return misfits[field] is not None, -rows, not _is_padded(spec, field), field

    chosen, *others = sorted(sizes, key=precedence)
    if misfits[chosen]:
        raise ValueError(misfits[chosen])
    if differing := [f for f in others if not all(map(np.array_equal, sizes[f], sizes[chosen]))]:
        warnings.warn(
            f"ff.Budget({budget.n}) measures {chosen!r}, but the frames have other sizes in "
            f"{', '.join(map(repr, differing))}. Name the field to be sure: "
            f"ff.Budget({budget.n}, {chosen!r}).",
            stacklevel=3,
        )
    return ordering._replace(measured=chosen)


def _is_padded(spec: BatchSpec, field: str | None) -> bool:
    return field is not None and spec.modes[field] != PACK


class Schedule:
    """The epochs that an ordering gives a dataset, by number."""

    def __init__(self, ordering: Ordering, data: Contents, spec: BatchSpec) -> None:
        self.ordering, self.data, self._spec = ordering, data, spec
        groups = _stackable(data, spec)
        self.sizes, size_of = _sizes(ordering, data)
        weights = None if ordering.weights is None else np.array(ordering.weights)
        # An epoch's length can vary only if the order does, among frames of different sizes.
        reordered = len(self.sizes.ids) > 1 and (ordering.shuffle or weights is not None)
        self._varies = reordered and _differ_within(groups, self.sizes)
        self.order = Order(
            Pools.of(groups, data.membership, weights),
            ordering.batch_size,
            ordering.shuffle,
            ordering.seed,
            ordering.drop_last,
            size_of,
            padded=_is_padded(spec, ordering.measured) and not ordering.valued,
            steady=ordering.steady and bool(self._varies),
        )
        self._epochs = Epochs(self.order)
        self.per_rank = isinstance(ordering.shuffle, Blocks) and ordering.shuffle.per_rank
        self._latest: dict[int, int] = {}

    def __getitem__(self, number: int) -> Dealt:
        self._latest = {number: (ranks := self._ranks_for(number))}
        return Dealt(self._epochs[number], ranks)

    def _ranks_for(self, number: int) -> int:
        ordering = self.ordering
        if ordering.resumed and ordering.resumed[0] == number:
            return ordering.resumed[1]
        return find_rank(ordering.rank, ordering.world_size)[1] if self.per_rank else 1

    def ranks_in(self, number: int) -> int:
        """The ranks that an epoch under way was laid out for, even if their group has ended."""
        return self._latest.get(number) or self._ranks_for(number)

    def resume(self, number: int, ranks: int | None) -> None:
        """Lay out this epoch for so many ranks. With None, all epochs suit those there are."""
        self.ordering = self.ordering._replace(resumed=None if ranks is None else (number, ranks))

    def is_uneven(self, number: int) -> bool:
        """Whether this epoch may have another length than the others."""
        if self.order.steady:
            return len(self._epochs[number]) > self._epochs.length
        return bool(self._varies)

    def alternatives(self) -> Iterator["Schedule"]:
        """What the same options may have meant to the loader that saved a state."""
        if isinstance(budget := self.ordering.batch_size, Budget):
            for field, steady in product(candidates(budget, self.data), (True, False)):
                ordering = self.ordering._replace(measured=field, steady=steady)
                yield Schedule(ordering, self.data, self._spec)
            if self.ordering.valued:  # Earlier releases counted a scalar as one row.
                yield Schedule(self.ordering._replace(valued=False), self.data, self._spec)


def _sizes(ordering: Ordering, data: Contents) -> Sizes:
    budget, field = ordering.batch_size, ordering.measured
    if not (ordering.valued and field and isinstance(budget, Budget)):
        return by_rows(data, field)
    sizes = by_value(data, field)
    if complaint := misfit(budget, data, field, sizes.runs, ordering.weights):
        raise ValueError(complaint)
    return sizes


def _differ_within(groups: Membership, sizes: Membership) -> bool:
    """Whether some group has frames of several sizes, given that there are several sizes."""
    return not groups.ids.any() or bool(crossed([groups, sizes]).ids.max() > groups.ids.max())


def _stackable(data: Contents, spec: BatchSpec) -> Membership:
    """Atomistic frames are grouped by their shapes. Other frames that differ are an error."""
    groups = [Membership.from_lengths([len(data)])]
    if is_atomistic(data.columns):
        stacked = (c for name, c in data.columns.items() if spec.modes[name] == STACK)
        groups += [by_shape(column) for column in stacked if len(column.shapes) > 1]
    return crossed(groups)
