"""Load the stored bytes of a dataset onto the device once, so that batches are gathered there."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Element, Ints
from framefeed.base.threads import Crew
from framefeed.devices.executor import Executor
from framefeed.jit.records import (
    ALIGNMENT,
    AUX,
    CONSTANTS,
    NBYTES,
    OFFSET,
    RECIPE,
    SHAPE,
    SOURCE,
    STRIDE,
    TABLE,
)
from framefeed.ops.stages import Rows
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import Layout
from framefeed.read.gds import POSIX
from framefeed.read.sources import Resident

_STEP_BYTES = 32 << 20


def stored_bytes(column: Column) -> Column:
    """The column's frames as the bytes that are stored; empty where it has only constants."""
    cells = column.cells.copy()
    cells[cells[:, SOURCE] == CONSTANTS, NBYTES] = 0
    sizes, cells[:, SHAPE] = np.unique(cells[:, NBYTES], return_inverse=True)
    cells[:, [RECIPE, TABLE, AUX]] = 0
    shapes, copy = tuple((size,) for size in sizes.tolist()), (Rows(Element("uint8"), "uint8"),)
    return Column(
        "uint8",
        column.starts,
        cells,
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
    """The bytes before each cell, then the total."""


def _needed(column: Column) -> _Needed:
    frames, index, starts = None, None, column.starts
    if column.index is not None:
        frames = np.unique(column.index)
        # Generated frames are made from their numbers, so none of their cell may be left out.
        for cell in np.flatnonzero((column.cells[:, NBYTES] == 0) & (column.cells[:, STRIDE] > 0)):
            if column.cells[:, NBYTES].any():
                frames = np.union1d(frames, np.arange(*column.starts[cell : cell + 2]))
        index = np.searchsorted(frames, column.index)
        starts = np.searchsorted(frames, column.starts)
    stored = stored_bytes(replace(column, index=frames))
    ends = np.concatenate([[0], np.cumsum(np.diff(starts) * stored.cells[:, NBYTES])])
    return _Needed(stored, starts, index, ends)


def make_resident(
    columns: Mapping[str, Column],
    executor_for: Callable[[Layout], Executor],
    crew: Crew,
    device: str,
) -> tuple[dict[str, Column], Counter[str], str]:
    """Columns whose bytes are on the device; the bytes read by route; and what that showed of
    GDS."""
    needed = {name: _needed(column) for name, column in columns.items()}
    needed = {name: need for name, need in needed.items() if need.ends[-1]}
    routes: Counter[str] = Counter()
    resident, gds, total = dict(columns), POSIX, sum(int(need.ends[-1]) for need in needed.values())
    for number, (name, need) in enumerate(needed.items()):
        layout = Layout({"bytes": need.stored}, "pack")
        executor = executor_for(layout)
        try:
            if number == 0 and total > (free := executor.free_bytes()):
                raise MemoryError(
                    f"resident=True needs {_amount(total)} on {device}, but only {_amount(free)} "
                    "is free. Stream the data with resident=False, or take a subset."
                )
            owner, address = executor.reserve(int(need.ends[-1]) + ALIGNMENT)
            address += -address % ALIGNMENT
            at, count, step = address, len(need.stored), max(1, _STEP_BYTES // layout.frame_bytes)
            for first in range(0, count, step):
                plan = Plan(layout, Request.of([np.arange(first, min(first + step, count))]))
                routes.update(executor.fill(plan, np.array([[at]]), crew))
                at += int(plan.before[0, -1])
        finally:
            executor.close()
        resident[name] = _moved(columns[name], need, owner, address)
        gds = executor.gds if gds == POSIX else gds
    return resident, routes, gds


def _moved(column: Column, need: _Needed, owner: object, address: int) -> Column:
    cells = column.cells.copy()
    moved = need.stored.cells[:, NBYTES] > 0
    cells[moved, OFFSET], cells[moved, STRIDE] = need.ends[:-1][moved], cells[moved, NBYTES]
    # Each source keeps its name, for error messages.
    sources = [None if s is None or isinstance(s, Resident) else s.name for s in column.sources]
    placed = tuple(
        old if name is None else Resident(name, owner, address)
        for old, name in zip(column.sources, sources, strict=True)
    )
    return replace(column, starts=need.starts, cells=cells, sources=placed, index=need.picks)


def _amount(nbytes: int) -> str:
    return f"{nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB)"
