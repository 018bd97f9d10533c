"""From a Loader's ordering options and its dataset to an Order."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import whole_number
from framefeed.base.indices import as_array
from framefeed.datasets.contents import ATOM, Contents, is_atomistic
from framefeed.jit.records import PACK, STACK
from framefeed.order.budget import Budget
from framefeed.order.epoch import Epoch, Order, Pools
from framefeed.order.membership import Membership, crossed
from framefeed.order.shuffle import Blocks
from framefeed.order.steady import Epochs
from framefeed.plan.column import Column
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
    sizes = {field: _size_runs(data, field) for field in _candidates(budget, data)}
    misfits = {f: _misfit(budget, data, f, sizes[f], ordering.weights) for f in sizes}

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


def _candidates(budget: Budget, data: Contents) -> Sequence[str | None]:
    """The named field, else atoms, else those whose first axis varies, else those with an axis."""
    if budget.field:
        return [budget.field]
    columns = {name: column for name, column in data.columns.items() if column.shape}
    atoms = [name for name, column in columns.items() if column.axis == ATOM]
    varying = [name for name, column in columns.items() if column.shape[0] is None]
    return atoms[:1] or varying or list(columns) or [None]


def _is_padded(spec: BatchSpec, field: str | None) -> bool:
    return field is not None and spec.modes[field] != PACK


class Schedule:
    """The epochs that an ordering gives a dataset, by number."""

    def __init__(self, ordering: Ordering, data: Contents, spec: BatchSpec) -> None:
        self.ordering, self.data, self._spec = ordering, data, spec
        groups = _stackable(data, spec)
        self.sizes = _size_runs(data, ordering.measured)
        weights = None if ordering.weights is None else np.array(ordering.weights)
        # An epoch's length can vary only if the order does, among frames of different sizes.
        reordered = len(self.sizes.ids) > 1 and (ordering.shuffle or weights is not None)
        self._varies = reordered and crossed([groups, self.sizes]).ids.max() > groups.ids.max()
        self.order = Order(
            Pools.of(groups, data.membership, weights),
            ordering.batch_size,
            ordering.shuffle,
            ordering.seed,
            ordering.drop_last,
            partial(data.sizes, field=ordering.measured),
            padded=_is_padded(spec, ordering.measured),
            steady=ordering.steady and bool(self._varies),
        )
        self._epochs = Epochs(self.order)

    def __getitem__(self, number: int) -> Epoch:
        return self._epochs[number]

    def is_uneven(self, number: int) -> bool:
        """Whether this epoch may have another length than the others."""
        if self.order.steady:
            return len(self[number]) > self._epochs.length
        return bool(self._varies)

    def alternatives(self) -> Iterator["Schedule"]:
        """What the same options may have meant to the loader that saved a state."""
        if isinstance(budget := self.ordering.batch_size, Budget):
            for field, steady in product(_candidates(budget, self.data), (True, False)):
                ordering = self.ordering._replace(measured=field, steady=steady)
                yield Schedule(ordering, self.data, self._spec)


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


def _size_runs(data: Contents, field: str | None) -> Membership:
    """The frames' sizes in `field`, as the longest runs of equal size."""
    starts = np.array([0, len(data)]) if field is None else _by_shape(data.column(field)).starts
    starts = np.unique(starts)
    firsts, sizes = Membership.from_frames(data.sizes(starts[:-1], field))
    return Membership(starts[firsts], sizes)


def _misfit(
    budget: Budget,
    data: Contents,
    field: str | None,
    sizes: Membership,
    weights: Sequence[float] | None,
) -> str | None:
    """The complaint, if a frame that can be drawn is over the budget."""
    frames = np.union1d(sizes.starts, data.membership.starts)[:-1]
    if weights is not None:
        frames = frames[np.array(weights)[data.membership.of(frames)] > 0]
    for frame in frames[sizes.of(frames) > budget.n][:1]:
        return (
            f"Frame {frame} ({data.part_names[data.membership.of(frame)]}) has size "
            f"{sizes.of(frame)} in {field!r}, which is over the budget of {budget.n}."
        )
    return None
