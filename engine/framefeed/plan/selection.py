"""Some of a column's frames, at a cost that follows how many are chosen and not how many exist."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.records import CONSTANTS
from framefeed.plan.column import Column

_Key = TypeVar("_Key")


def select(columns: Mapping[_Key, Column], frames: range | Ints) -> dict[_Key, Column]:
    """The columns of these frames. Those that shared an index go on sharing one."""
    indices: dict[int, Ints] = {}
    usage: dict[object, Array] = {}
    selected = {}
    for key, column in columns.items():
        if column.index is None and isinstance(frames, range):
            selected[key] = _without_unused_runs(_sliced(column, frames), {})
            continue
        if id(column.index) not in indices:
            if isinstance(frames, range):
                index = column.index[as_slice(frames)]  # type: ignore[index]
            else:
                index = frames if column.index is None else column.index[frames]
            indices[id(column.index)] = index
        picked = replace(column, index=indices[id(column.index)])
        selected[key] = _without_unused_runs(picked, usage)
    return selected


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def sliced_starts(starts: Ints, span: range) -> Ints:
    """Where runs start among the frames of `span`. With a negative step, they are in reverse."""
    if span.step > 0:
        return np.clip(-((span.start - starts) // span.step), 0, len(span))
    return np.clip((span.start - starts[::-1]) // -span.step + 1, 0, len(span))


def _sliced(column: Column, span: range) -> Column:
    """Evenly spaced frames of a run are a run again, so a slice needs no index."""
    starts, order = sliced_starts(column.starts, span), 1 if span.step > 0 else -1
    runs = column.runs[::order].copy()
    skipped = span.start + starts[:-1] * span.step - column.starts[:-1][::order]
    runs["offset"] += skipped * runs["stride"]
    runs["stride"] *= span.step
    return replace(column, starts=starts, runs=runs)


def _without_unused_runs(column: Column, usage: dict[object, Array]) -> Column:
    """Drop the runs and sources that hold no frame. Stored frames keep their numbers.

    Shapes and flags stay, as they decide the keys of batches, which a subset must not change.
    `usage` spares a second pass over an index that another column shares.
    """
    if len(column.runs) == 1 or (column.sources == (None,) and not column.shape):
        return column
    key = id(column.index), column.starts.tobytes()
    if key not in usage:
        usage[key] = column.frames_by_run() > 0
    used = usage[key]
    kept = np.flatnonzero(used) if used.any() else np.zeros(1, np.int64)
    runs, starts = column.runs.take(kept), np.append(column.starts[kept], column.starts[-1])
    runs["offset"][0] -= starts[0] * runs["stride"][0]
    starts[0] = 0
    ids = np.union1d(runs["source"], [CONSTANTS])
    runs["source"] = np.searchsorted(ids, runs["source"])
    sources = tuple(column.sources[source] for source in ids.tolist())
    return replace(column, starts=starts, runs=runs, sources=sources)
