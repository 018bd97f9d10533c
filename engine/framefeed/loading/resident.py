"""Load the stored bytes of a dataset onto the device once, so that batches are gathered there."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from framefeed.base.buffers import amount
from framefeed.base.dtypes import Element, Ints
from framefeed.base.indices import as_array
from framefeed.base.threads import Workers
from framefeed.devices.executor import Executor
from framefeed.jit.records import ALIGNMENT, CONSTANTS
from framefeed.loading.footprint import PLAN_BYTES
from framefeed.ops.stages import Rows
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec
from framefeed.read.gds import POSIX
from framefeed.read.sources import Resident

_STEP_BYTES = 32 << 20


def stored_bytes(column: Column) -> Column:
    """The column's frames as the bytes that are stored; empty where it has only constants."""
    runs = column.runs.copy()
    runs["nbytes"][runs["source"] == CONSTANTS] = 0
    sizes, runs["shape"] = np.unique(runs["nbytes"], return_inverse=True)
    runs["recipe"] = runs["index_map"] = runs["aux"] = 0
    shapes, copy = tuple((size,) for size in sizes.tolist()), (Rows(Element("uint8"), "uint8"),)
    return Column(
        "uint8",
        column.starts,
        runs,
        column.sources,
        shapes,
        (copy,),
        column.constants,
        column.index,
    )


class _Needed(NamedTuple):
    """The frames of a column that a dataset uses, each once."""

    stored: Column
    starts: Ints
    ends: Ints
    """The bytes before each run, then the total."""
    nbytes: float
    """That total again, in a form that cannot have overflowed."""


def _needed(column: Column) -> _Needed:
    frames = None if column.index is None else np.unique(column.index)
    starts = column.starts if frames is None else np.searchsorted(frames, column.starts)
    stored = stored_bytes(replace(column, index=frames))
    ends = np.concatenate([[0], np.cumsum(np.diff(starts) * stored.runs["nbytes"])])
    nbytes = np.diff(starts).astype(float) @ stored.runs["nbytes"]
    return _Needed(stored, starts, ends, nbytes)


def make_resident(
    columns: Mapping[str, Column],
    executor_for: Callable[[BatchSpec], Executor],
    workers: Workers,
    device: str,
) -> tuple[dict[str, Column], Counter[str], str]:
    """Columns whose bytes are on the device; the bytes read by route; and what that showed of
    GDS."""
    needed = {name: _needed(column) for name, column in columns.items()}
    needed = {name: need for name, need in needed.items() if need.nbytes}
    routes: Counter[str] = Counter()
    resident, gds = dict(columns), POSIX
    unreserved = sum(need.nbytes for need in needed.values())
    for group in _read_together(needed):
        # Fields are numbered, so that no name can clash with those that packing adds.
        spec = BatchSpec({str(i): need.stored for i, need in enumerate(group.values())}, "pack")
        with closing(executor_for(spec)) as executor:
            if unreserved and unreserved > (free := executor.free_bytes()):
                raise MemoryError(
                    f"resident=True needs {amount(unreserved)} on {device}, but only "
                    f"{amount(free)} is free. Stream the data with resident=False, or take a "
                    "subset."
                )
            targets, unreserved = np.empty((len(group), 1), np.int64), 0
            for target, (name, need) in zip(targets, group.items(), strict=True):
                owner, address = executor.reserve(int(need.ends[-1]) + ALIGNMENT)
                target[0] = address = address + -address % ALIGNMENT
                resident[name] = _moved(columns[name], need, owner, address)
            for first, stop in pairwise(_steps(list(group.values()))):
                plan = Plan(spec, Request.of([np.arange(first, stop)]))
                routes.update(executor.fill(plan, targets, workers))
                targets = targets + plan.before[:, -1:]
        gds = executor.gds if gds == POSIX else gds
    return resident, routes, gds


def _read_together(needed: Mapping[str, _Needed]) -> Iterable[dict[str, _Needed]]:
    """Fields that need the same frames, since a reader gives all of a frame's fields at once."""
    groups: dict[object, dict[str, _Needed]] = {}
    for name, need in needed.items():
        index = need.stored.index
        frames = len(need.stored) if index is None else as_array(index).tobytes()
        groups.setdefault(frames, {})[name] = need
    return groups.values()


def _steps(group: Sequence[_Needed]) -> list[int]:
    """The frames at which to cut the reading, so that each step takes about `_STEP_BYTES`."""
    frames = np.unique(np.concatenate([need.starts for need in group]))
    before = sum(np.interp(frames, need.starts, need.ends) + PLAN_BYTES * frames for need in group)
    cuts = np.interp(np.arange(0, np.max(before), _STEP_BYTES), before, frames)
    return [*np.unique(cuts.astype(np.int64)).tolist(), int(frames[-1])]


def _moved(column: Column, need: _Needed, owner: object, address: int) -> Column:
    runs = column.runs.copy()
    moved = need.stored.runs["nbytes"] > 0
    runs["offset"][moved], runs["stride"][moved] = need.ends[:-1][moved], runs["nbytes"][moved]
    # Each source keeps its name, for error messages.
    sources = [None if s is None or isinstance(s, Resident) else s.name for s in column.sources]
    placed = tuple(
        old if name is None else Resident(name, owner, address)
        for old, name in zip(column.sources, sources, strict=True)
    )
    return replace(_renumbered(column, need), runs=runs, sources=placed)


def _renumbered(column: Column, need: _Needed) -> Column:
    """The column with only the needed frames in each run. Generated frames are made from their
    numbers, so their runs stay whole."""
    if column.index is None or need.stored.index is None:
        return column
    whole = (column.runs["nbytes"] == 0) & (column.runs["stride"] != 0)
    starts = np.append(0, np.where(whole, np.diff(column.starts), np.diff(need.starts)).cumsum())
    run = column.run_of(np.arange(len(column)))
    among_needed = np.searchsorted(need.stored.index, column.index) - need.starts[run]
    within = np.where(whole[run], column.index - column.starts[run], among_needed)
    return replace(column, starts=starts, index=starts[run] + within)
