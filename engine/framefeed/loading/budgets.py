"""What each limit on a batch measures in a dataset, and what the frames cost under it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import COMPLEX, UNKNOWN_TO_NUMPY, Ints
from framefeed.base.errors import DataError, printable
from framefeed.datasets.contents import ATOM, Contents, is_atomistic
from framefeed.datasets.host_read import ValueReader
from framefeed.datasets.patches.starts import PATCH_START
from framefeed.jit.records import PACK
from framefeed.loading.ordering import Measure, Ordering
from framefeed.order.budget import Budget, Limit
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import Column, frame_slices
from framefeed.plan.spec import BatchSpec

_MOST_SIZED_FRAMES = 1 << 32
_MOST_COST = 1 << 61  # Two of these still add up within an int64.


class _Sizes(NamedTuple):
    """The size of each frame, as a budget counts it."""

    runs: RunLabels
    """The longest runs of equal size. Their ids are the sizes."""
    look_up: Callable[[Ints], Ints]
    """Gives the sizes of some frames."""


def choose_measures(ordering: Ordering, data: Contents, spec: BatchSpec) -> Ordering:
    """Settle what each limit of the batch size measures.

    If that takes a guess, the ordering of a lone budget gets its `ambiguity`. It is raised only
    when batches are asked for, because a state that says what was measured may be loaded first.
    """
    given = ordering.batch_size
    if isinstance(given, int):
        return ordering
    _require_few_frames(ordering.epoch_size or len(data), "of an epoch", "a smaller epoch_size")
    measures = []
    for limit in [given] if isinstance(given, Budget) else given:
        if isinstance(limit, int):
            measures.append(Measure(limit))
            continue
        measure, ambiguity = _choose_measure(limit, data, spec, ordering.weights)
        if ambiguity and not isinstance(given, Budget):
            raise ValueError(ambiguity)
        measures.append(measure)
    return ordering._replace(measures=tuple(measures), ambiguity=ambiguity)


def _require_few_frames(frames: int, which: str, remedy: str) -> None:
    """Refuse a pass over the sizes of so many frames that it would never end."""
    if frames > _MOST_SIZED_FRAMES:
        raise ValueError(
            f"A Budget has to look at the sizes of all {frames:,} frames {which}, and the limit is "
            f"{_MOST_SIZED_FRAMES:,}. Pass {remedy}, or a number as batch_size."
        )


def _choose_measure(
    budget: Budget, data: Contents, spec: BatchSpec, weights: Sequence[float] | None
) -> tuple[Measure, str | None]:
    """Return what a budget measures, and if that cannot be told, the message that says so."""
    if budget.field == "edges" and "edges" not in data.columns and is_atomistic(data.columns):
        raise ValueError(
            f"The dataset has no field 'edges' for ff.Budget({budget.n}, 'edges'). Count them with "
            "the arguments of your ff.Neighbors, and attach them: "
            'dataset.with_fields({"edges": ff.atom_statistics(dataset, cutoff=...).edges}).'
        )
    if is_scalar(data, budget.field):
        return Measure(budget.n, budget.field, by_value=True), None
    # Among fields of equal sizes, a batch that fits when padded also fits when packed.
    fields = sorted(candidate_fields(budget, data), key=lambda f: (not _is_padded(spec, f), f))
    sizes = [_sizes_from_rows(data, field).runs for field in fields]
    complaints = [
        _over_budget_complaint(budget.n, data, field, runs, weights)
        for field, runs in zip(fields, sizes, strict=True)
    ]
    if all(complaints):
        raise ValueError(complaints[0])
    if all(all(map(np.array_equal, runs, sizes[0])) for runs in sizes[1:]):
        return Measure(budget.n, fields[0]), None
    return Measure(budget.n), (
        f"ff.Budget({budget.n}) could measure any of {', '.join(map(repr, fields))}, in which the "
        "frames have different sizes. Name the field, as in "
        f"ff.Budget({budget.n}, {fields[complaints.index(None)]!r})."
    )


def candidate_fields(budget: Budget, data: Contents) -> Sequence[str | None]:
    """Return the fields that a budget may mean, or `[None]` if each frame is to count as one.

    They are the named field, else one of the atoms, else those whose first axis varies, else those
    with an axis.
    """
    if budget.field is not None:
        return [budget.field]
    columns = {name: column for name, column in data.columns.items() if column.shape}
    if data.patches:  # Their corners are no measure of their size.
        columns.pop(PATCH_START, None)
    per_atom = [name for name, column in columns.items() if column.axis == ATOM]
    varying = [name for name, column in columns.items() if column.shape[0] is None]
    return per_atom[:1] or varying or list(columns) or [None]


def is_scalar(data: Contents, field: str | None) -> bool:
    """Return whether a field has one number for each frame, which is then its cost."""
    return field is not None and not data.column(field).shape


def _is_padded(spec: BatchSpec, field: str | None) -> bool:
    """Return whether each frame takes as many rows of this field as the longest in its batch."""
    return field is not None and spec.modes[field] != PACK


def make_limit(
    measure: Measure, data: Contents, spec: BatchSpec, weights: Sequence[float] | None
) -> tuple[Limit, RunLabels]:
    """Return the limit that `framefeed.order` fills up to, and runs whose ids are the sizes."""
    n, field, by_value = measure
    if by_value and field is not None:
        sizes = _sizes_from_values(data, field)
        if complaint := _over_budget_complaint(n, data, field, sizes.runs, weights):
            raise ValueError(complaint)
    else:
        sizes = _sizes_from_rows(data, field)  # `choose_measures` has checked that they fit.
    largest = int(sizes.runs.ids.max(initial=0, where=sizes.runs.ids <= n))
    padded = _is_padded(spec, field) and not by_value
    return Limit(n, sizes.look_up, largest, padded), sizes.runs


def _sizes_from_rows(data: Contents, field: str | None) -> _Sizes:
    """Return the lengths of a field's first axis. With no field, each frame counts as one."""
    starts = np.array([0, len(data)]) if field is None else shape_runs(data.column(field)).starts
    starts = starts[np.diff(starts, prepend=-1) > 0]  # Empty runs are left out.
    first_runs, sizes = RunLabels.from_frames(data.sizes(starts[:-1], field))
    return _Sizes(RunLabels(starts[first_runs], sizes), partial(data.sizes, field=field))


def _sizes_from_values(data: Contents, field: str) -> _Sizes:
    """Return the values of a scalar, which are read now. An absent one is zero."""
    column = data.column(field)
    if column.dtype in (*COMPLEX, *UNKNOWN_TO_NUMPY):
        raise ValueError(
            f"A Budget cannot count {field!r}, which is {column.dtype}. Cast it to an integer type."
        )
    _require_few_frames(len(data), f"in {field!r}", "a subset")
    reader = ValueReader(column)
    costs = np.empty(len(data), np.int64)
    for frames in frame_slices(len(data)):
        values = reader.read(frames)
        exact = values.astype(np.float64)
        bad = np.flatnonzero((exact < 0) | (exact > _MOST_COST) | (exact != np.floor(exact)))
        if len(bad):
            raise DataError(
                f"{_name_frame(data, frames[bad[0]])} has {values[bad[0]]} in {field!r}, but under "
                "a Budget a frame costs a whole number from 0 to 2**61. Give it a field of such "
                "costs, with dataset.with_fields."
            )
        costs[frames] = values
    return _Sizes(RunLabels.from_frames(costs), costs.take)


def _over_budget_complaint(
    n: int,
    data: Contents,
    field: str | None,
    sizes: RunLabels,
    weights: Sequence[float] | None,
) -> str | None:
    """Return an error's message if a frame that can be drawn is over the budget, or else None."""
    # The first such frame begins either a run of large frames or a part.
    frames = np.union1d(sizes.starts[:-1][sizes.ids > n], data.frame_parts.starts)[:-1]
    if weights is not None:
        frames = frames[np.array(weights)[data.frame_parts.at(frames)] > 0]
    too_large = frames[sizes.at(frames) > n]
    if not len(too_large):
        return None
    frame = too_large[0]
    return (
        f"{_name_frame(data, frame)} has size {sizes.at(frame)} in {field!r}, which is over the "
        f"budget of {n}."
    )


def _name_frame(data: Contents, frame: Ints) -> str:
    """Return one frame's number and part, to begin a message."""
    return f"Frame {frame} ({printable(data.part_names[data.frame_parts.at(frame)])})"


def shape_runs(column: Column) -> RunLabels:
    """Return runs of a column's frames, labelled so that equal ids mean equal shapes."""
    if len(column.shapes) == 1:
        return RunLabels.from_lengths([len(column)])
    if column.index is None:
        return RunLabels(column.starts, column.runs["shape"])
    return RunLabels.from_frames(column.runs["shape"][column.find_runs(np.arange(len(column)))])
