"""From a Loader's ordering options and its dataset to an Order."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import whole_number
from framefeed.base.indices import as_array
from framefeed.datasets.dataset import Contents, is_atomistic
from framefeed.jit.records import PACK, STACK
from framefeed.order.budget import Budget
from framefeed.order.epoch import Order, Pools
from framefeed.order.membership import Membership, crossed
from framefeed.order.shuffle import Blocks
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec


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


def order_of(ordering: Ordering, data: Contents, spec: BatchSpec) -> Order:
    budget, field = ordering.batch_size, None
    if isinstance(budget, Budget):
        field = budget.field or data.sized_field()
        _require_fit(budget, data, field, ordering.weights)
    weights = None if ordering.weights is None else np.array(ordering.weights)
    return Order(
        Pools.of(_stackable(data, spec), data.membership, weights),
        ordering.batch_size,
        ordering.shuffle,
        ordering.seed,
        ordering.drop_last,
        partial(data.sizes, field=field),
        padded=field is not None and spec.modes[field] != PACK,
    )


def _by_shape(column: Column) -> Membership:
    if len(column.shapes) == 1:
        return Membership.from_lengths([len(column)])
    if column.index is None:
        return Membership(column.starts, column.runs["shape"])
    return Membership.from_frames(column.runs["shape"][column.run_of(np.arange(len(column)))])


def _stackable(data: Contents, spec: BatchSpec) -> Membership:
    """Atomistic frames are grouped by their shapes. Other frames that differ are an error."""
    groups = [Membership.from_lengths([len(data)])]
    if is_atomistic(data.columns):
        stacked = (c for name, c in data.columns.items() if spec.modes[name] == STACK)
        groups += [_by_shape(column) for column in stacked if len(column.shapes) > 1]
    return crossed(groups)


def size_runs(data: Contents, field: str | None) -> Membership:
    """The frames' sizes in `field`, as the longest runs of equal size."""
    starts = np.array([0, len(data)]) if field is None else _by_shape(data.column(field)).starts
    starts = np.unique(starts)
    firsts, sizes = Membership.from_frames(data.sizes(starts[:-1], field))
    return Membership(starts[firsts], sizes)


def _require_fit(
    budget: Budget, data: Contents, field: str | None, weights: Sequence[float] | None
) -> None:
    sizes = size_runs(data, field)
    frames = np.union1d(sizes.starts, data.membership.starts)[:-1]
    if weights is not None:
        frames = frames[np.array(weights)[data.membership.of(frames)] > 0]
    for frame in frames[sizes.of(frames) > budget.n][:1]:
        raise ValueError(
            f"Frame {frame} ({data.part_names[data.membership.of(frame)]}) has size "
            f"{sizes.of(frame)} in {field!r}, which is over the budget of {budget.n}."
        )
