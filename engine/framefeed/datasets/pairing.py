"""Checks that fields from separate sources describe the same frames, and the same atoms."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.schema import DEEPMD, find_schema
from framefeed.datasets.contents import ATOM, Contents, is_atomistic
from framefeed.datasets.counting_axes import CountingAxes, reordering_advice
from framefeed.plan.column import NO_AXIS, OWN_AXIS, Column, frame_slices


def common_axes(data: Contents, what: str, field: Contents, name: str) -> CountingAxes:
    """Return the axes that count the frames once a field is added, or refuse one that has others.

    `what` is what the message calls `data`, and `name` is the field's.
    """
    conflict = field.counting_axes.conflict(data.counting_axes)
    if conflict is not None:
        found, expected = conflict
        raise DataError(
            f"Field {name!r} ({field.description}) counts its frames along the axes {found}, but "
            f"{what} ({data.description}) along {expected}, so frames could be paired wrongly. "
            f"{reordering_advice(found, expected)} For a file, open it as a dataset, put its "
            "frames in order with subset(indices), and pass that to with_fields."
        )
    return data.counting_axes if data.counting_axes.shapes else field.counting_axes


def attached_column(data: Contents, name: str, column: Column, source: str) -> Column:
    """Return a new field's column as it is collated beside those of `data`.

    Beside atoms, a field is per atom if it has a row for each, and its name or its varying length
    shows that this is no chance. Any other keeps its own lengths if it has some, and is otherwise a
    value of the whole frame. `source` is what messages call the field's arrays.
    """
    is_named_per_atom = require_row_for_each_atom(data, name, column, source)
    if not is_atomistic(data.columns):
        return column
    only_length_varies = column.shape[:1] == (None,) and None not in column.shape[1:]
    has_lengths = column.ragged or only_length_varies
    if has_lengths or is_named_per_atom:
        atoms = data.column(str(data.sized_field()))
        if is_named_per_atom or first_mismatch(column, atoms) is None:
            return replace(column, axis=ATOM)
    return replace(column, axis=OWN_AXIS if has_lengths else NO_AXIS)


def require_row_for_each_atom(data: Contents, name: str, column: Column, source: str) -> bool:
    """Return whether a field's name says that it is per atom, and refuse it if its rows are not."""
    schema = data.schema or find_schema(data.columns)
    atoms = _atom_column(data.columns)
    if schema is None or atoms is None or name not in schema.per_atom:
        return False
    frame = first_mismatch(column, atoms)
    if frame is None and column.shape:
        return True
    if schema is DEEPMD and _is_flattened(column, atoms):
        return False
    at = np.array([frame or 0])
    raise DataError(
        f"Field {name!r} ({source}) must have a row for each atom, but in frame {at[0]:,} it has "
        f"{column.rows(at)[0] if column.shape else 'no'} rows for {atoms.rows(at)[0]} atoms. "
        "Cut it where the atoms are cut, with ff.Ragged, or give another name to a value that is "
        "not per atom."
    )


def _atom_column(columns: Mapping[str, Column]) -> Column | None:
    """Return a column with a row for each atom, if the fields describe atoms.

    Bare arrays do if their positions are ragged rows of three; those of a scan are not.
    """
    for column in columns.values():
        if column.axis == ATOM:
            return column
    schema = find_schema(columns)
    positions = None if schema is None else columns[schema.positions]
    if positions is not None and positions.ragged and positions.shape[1:] == (3,):
        return positions
    return None


def _is_flattened(column: Column, atoms: Column) -> bool:
    """Return whether each frame is one vector with equally many values for each atom."""
    if len(column.shape) != 1 or len(atoms.shapes) != 1:
        return False
    values, count = column.shape[0], atoms.shape[0]
    return bool(values and count and values % count == 0)


def first_mismatch(column: Column, atoms: Column) -> int | None:
    """Return the first frame in which two columns differ in their number of rows, if any."""
    for frames in frame_slices(len(column)):
        differs = column.rows(frames) != atoms.rows(frames)
        if differs.any():
            return int(frames[differs.argmax()])
    return None
