"""Runs and columns whose values are known without reading anything."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from framefeed.base.dtypes import Element, Shape, carrier
from framefeed.datasets.contents import ATOM
from framefeed.datasets.runs import conversion
from framefeed.ops.stages import Recipe, Rows
from framefeed.plan.column import Column, Run, column_of


def constant_run(frames: int, value: Any, dtype: str) -> Run:
    """The same number or array in every frame."""
    array = np.asarray(value, dtype)
    return Run(frames, array, array.shape, conversion(Element(dtype), dtype))


def flag_column(flags: Sequence[Any], lengths: Sequence[int], dtype: str = "bool") -> Column:
    """`flags[i]` in each of `lengths[i]` frames, end to end."""
    groups = groupby(zip(flags, lengths, strict=True), key=itemgetter(0))
    runs = (constant_run(sum(n for _, n in group), flag, dtype) for flag, group in groups)
    return column_of(runs, axis=None)


def filled_run(frames: int, shape: Shape, dtype: str, row: Any = 0) -> Run:
    """Frames that repeat one number, or one row, until they have their shape."""
    array = np.array(row, carrier(dtype), ndmin=1)
    return Run(frames, array, shape, _repeating(dtype, len(array)))


@cache
def _repeating(dtype: str, width: int) -> Recipe:
    return (Rows(Element(dtype), dtype, width, broadcast=True),)


def filled_beside(
    atoms: Column, axis: str | None, shape: Shape, dtype: str, value: bool = False
) -> Column:
    """One value throughout, with this shape for each frame of `atoms` or for each of its rows."""
    counts = replace(atoms, index=None).rows(atoms.starts[:-1]).tolist()
    runs = (
        filled_run(frames, (count, *shape) if axis == ATOM else shape, dtype, value)
        for frames, count in zip(np.diff(atoms.starts).tolist(), counts, strict=True)
    )
    return column_of(runs, index=atoms.index, axis=axis)
