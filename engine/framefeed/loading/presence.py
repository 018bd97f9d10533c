"""Which of a field's values are data, and which only stand in for something that is absent."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from framefeed.base.dtypes import Element
from framefeed.datasets.contents import ATOM, Contents, is_atomistic
from framefeed.datasets.runs import conversion
from framefeed.ops.stages import Rows, Types
from framefeed.plan.column import Column, Run, column_of


def markers(data: Contents, field: str) -> Iterator[tuple[Column, int]]:
    """Columns with a value for each frame or row of the field, and the value that marks a gap."""
    columns, column = data.columns, data.column(field)
    if not is_atomistic(columns):
        return
    flag = columns.get("pbc" if field == "box" else f"find_{field}")
    if flag is not None and flag.shapes == ((),) and None not in column.shapes:
        yield flag, 0
    mask = columns.get(f"{field}_mask")  # Of a label that `open_atoms` found in only some frames.
    if mask is not None and (mask.dtype, mask.shapes) == ("bool", ((),)):
        yield mask, 0
    types = columns.get("atype")
    if column.axis == ATOM and types is not None and types.axis == ATOM:
        # Only systems of mixed type have virtual atoms.
        if any(isinstance(recipe[0], Types) for recipe in types.recipes):
            yield types, -1
    if column.axis == ATOM and (stored := _stored_rows(column)) is not None:
        yield stored, 0


def _stored_rows(column: Column) -> Column | None:
    """False for the atoms that a label for selected types gives zeros. None if there are none."""
    masks = []
    for run in column.runs:
        stored = np.ones((column.shapes[run["shape"]] or (0,))[0], bool)
        if run["index_map"] and isinstance(column.recipes[run["recipe"]][0], Rows):
            stored = column.constants[run["index_map"] :][: 4 * len(stored)].view(np.int32) >= 0
        masks.append(stored)
    if all(mask.all() for mask in masks):
        return None
    recipe, lengths = conversion(Element("bool"), "bool"), np.diff(column.starts).tolist()
    runs = (Run(n, mask, mask.shape, recipe) for n, mask in zip(lengths, masks, strict=True))
    return column_of(runs, index=column.index)


def without_empty_runs(column: Column) -> Column:
    """Only the frames that have values, which a file may be almost entirely without."""
    filled = np.array([shape is not None and 0 not in shape for shape in column.shapes])
    kept = filled[column.runs["shape"]]
    if not kept.any():
        return replace(column, index=np.empty(0, np.int64))
    if kept.all() or column.index is not None:
        return column
    starts = np.append(0, np.diff(column.starts)[kept].cumsum())
    return replace(column, starts=starts, runs=column.runs[kept])
