"""Load the stored bytes of a dataset onto the device once, so that batches are gathered there."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Element, Ints
from framefeed.base.indices import as_array
from framefeed.base.threads import Workers
from framefeed.devices.executor import Executor
from framefeed.jit.records import ALIGNMENT, CONSTANTS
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
    picks: Ints | None
    """The column's index, into these frames."""
    ends: Ints
    """The bytes before each run, then the total."""


def _needed(column: Column) -> _Needed:
    frames, index, starts = None, None, column.starts
    if column.index is not None:
        used = as_array(column.index)
        frames = np.unique(used)
        # Generated frames are made from their numbers, so none of their run may be left out.
        for run in np.flatnonzero((column.runs["nbytes"] == 0) & (column.runs["stride"] > 0)):
            if column.runs["nbytes"].any():
                frames = np.union1d(frames, np.arange(*column.starts[run : run + 2]))
        index = np.searchsorted(frames, used)
        starts = np.searchsorted(frames, column.starts)
    stored = stored_bytes(replace(column, index=frames))
    ends = np.concatenate([[0], np.cumsum(np.diff(starts) * stored.runs["nbytes"])])
    return _Needed(stored, starts, index, ends)


def make_resident(
    columns: Mapping[str, Column],
    executor_for: Callable[[BatchSpec], Executor],
    workers: Workers,
    device: str,
) -> tuple[dict[str, Column], Counter[str], str]:
    """Columns whose bytes are on the device; the bytes read by route; and what that showed of
    GDS."""
    needed = {name: _needed(column) for name, column in columns.items()}
    needed = {name: need for name, need in needed.items() if need.ends[-1]}
    routes: Counter[str] = Counter()
    resident, gds, total = dict(columns), POSIX, sum(int(need.ends[-1]) for need in needed.values())
    for number, (name, need) in enumerate(needed.items()):
        spec = BatchSpec({"bytes": need.stored}, "pack")
        executor = executor_for(spec)
        try:
            if number == 0 and total > (free := executor.free_bytes()):
                raise MemoryError(
                    f"resident=True needs {_amount(total)} on {device}, but only {_amount(free)} "
                    "is free. Stream the data with resident=False, or take a subset."
                )
            owner, address = executor.reserve(int(need.ends[-1]) + ALIGNMENT)
            address += -address % ALIGNMENT
            at, count, step = address, len(need.stored), max(1, _STEP_BYTES // spec.frame_bytes)
            for first in range(0, count, step):
                plan = Plan(spec, Request.of([np.arange(first, min(first + step, count))]))
                routes.update(executor.fill(plan, np.array([[at]]), workers))
                at += int(plan.before[0, -1])
        finally:
            executor.close()
        resident[name] = _moved(columns[name], need, owner, address)
        gds = executor.gds if gds == POSIX else gds
    return resident, routes, gds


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
    return replace(column, starts=need.starts, runs=runs, sources=placed, index=need.picks)


def _amount(nbytes: int) -> str:
    return f"{nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB)"
