"""The size of each frame, as a budget counts it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.errors import DataError
from framefeed.datasets.contents import ATOM, Contents
from framefeed.datasets.values import ValueReader
from framefeed.order.budget import Budget
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, pieces

_MOST_COST = 1 << 61  # Two of these still add up within an int64.


class Sizes(NamedTuple):
    runs: Membership
    """The longest runs of equal size. Their ids are the sizes."""
    of: Callable[[Ints], Ints]


def candidates(budget: Budget, data: Contents) -> Sequence[str | None]:
    """The named field, else atoms, else those whose first axis varies, else those with an axis."""
    if budget.field:
        return [budget.field]
    columns = {name: column for name, column in data.columns.items() if column.shape}
    atoms = [name for name, column in columns.items() if column.axis == ATOM]
    varying = [name for name, column in columns.items() if column.shape[0] is None]
    return atoms[:1] or varying or list(columns) or [None]


def holds_costs(column: Column) -> bool:
    return not column.shape and column.dtype.startswith(("int", "uint"))


def by_rows(data: Contents, field: str | None) -> Sizes:
    """The length of the field's first axis. With no field, each frame counts as one."""
    starts = np.array([0, len(data)]) if field is None else by_shape(data.column(field)).starts
    starts = starts[np.diff(starts, prepend=-1) > 0]
    firsts, sizes = Membership.from_frames(data.sizes(starts[:-1], field))
    return Sizes(Membership(starts[firsts], sizes), partial(data.sizes, field=field))


def by_value(data: Contents, field: str) -> Sizes:
    """The values of an integer scalar, which are read now. An absent one is zero."""
    reader, costs = ValueReader(data.column(field)), np.empty(len(data), np.int64)
    for frames in pieces(len(data)):
        values = reader.read(frames)
        costs[frames] = values
        for at in np.flatnonzero((costs[frames] < 0) | (costs[frames] > _MOST_COST))[:1]:
            raise DataError(
                f"{_label(data, frames[at])} has {values[at]} in {field!r}, but under a Budget a "
                "frame costs from 0 to 2**61."
            )
    return Sizes(Membership.from_frames(costs), costs.take)


def by_shape(column: Column) -> Membership:
    if len(column.shapes) == 1:
        return Membership.from_lengths([len(column)])
    if column.index is None:
        return Membership(column.starts, column.runs["shape"])
    return Membership.from_frames(column.runs["shape"][column.run_of(np.arange(len(column)))])


def misfit(
    budget: Budget,
    data: Contents,
    field: str | None,
    sizes: Membership,
    weights: Sequence[float] | None,
) -> str | None:
    """The complaint, if a frame that can be drawn is over the budget."""
    frames = np.union1d(sizes.starts[:-1][sizes.ids > budget.n], data.membership.starts)[:-1]
    if weights is not None:
        frames = frames[np.array(weights)[data.membership.of(frames)] > 0]
    for frame in frames[sizes.of(frames) > budget.n][:1]:
        return (
            f"{_label(data, frame)} has size {sizes.of(frame)} in {field!r}, which is over the "
            f"budget of {budget.n}."
        )
    return None


def _label(data: Contents, frame: Ints) -> str:
    return f"Frame {frame} ({data.part_names[data.membership.of(frame)]})"
