"""Values that only stand in for data: labels that a frame lacks, and rows of virtual atoms.

`concat` adds such values with `with_every_label`, and `statistics` leaves them out with
`absence_markers`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from framefeed.base.dtypes import Element, Shape
from framefeed.datasets.atoms.schema import ATOMS, DEEPMD, FIXED, IS_VIRTUAL, AtomSchema
from framefeed.datasets.contents import ATOM, Contents, is_atomistic
from framefeed.datasets.runs import conversion_recipe, filled_column
from framefeed.ops.stages import Rows, Types
from framefeed.plan.column import NO_AXIS, OWN_AXIS, Column, Run, column_from_runs

_Columns: TypeAlias = Mapping[str, Column]


def with_every_label(members: Sequence[Contents]) -> list[Contents]:
    """Return the members of a `concat`, each atomistic one with the labels of the others.

    An added label is zero, and its flag says so. One whose shape in that member is not clear is
    not added, so `concat` goes on to refuse it.
    """
    with_frames = [member for member in members if len(member)]
    examples: dict[str, Column] = {}
    for member in with_frames:
        for name, column in member.columns.items():
            examples[name] = min(examples.get(name, column), column, key=_example_rank)
    missing = [
        name for name in examples if any(name not in member.columns for member in with_frames)
    ]
    return [
        replace(
            member, given_columns={**member.columns, **_added_columns(member, missing, examples)}
        )
        for member in members
    ]


def _example_rank(column: Column) -> tuple[bool, bool, str]:
    """Return a key that is least for the best model of a label's zeros, in any order of members."""
    return column.axis != ATOM, column.axis == OWN_AXIS, str(column.shape)


def _added_columns(member: Contents, missing: list[str], examples: _Columns) -> dict[str, Column]:
    """Return the zeros and flags that one member needs.

    Args:
        member: A dataset of any kind.
        missing: The fields that some member lacks, though perhaps not this one.
        examples: A column of each field, from any member, which gives its type and shape.
    """
    schema, columns = member.schema, member.columns
    positions = None if schema is None else columns.get(schema.positions)
    if schema is None or positions is None or positions.axis != ATOM or not len(positions):
        return {}
    added = {}
    for name in missing:
        example = examples[name]
        shape = example.shape[1:] if example.axis == ATOM else example.shape
        if example.axis == OWN_AXIS or None in shape or not _can_be_absent(name, schema, examples):
            continue
        label = schema.flagged_label(name)
        is_flag = label is not None and label in examples
        if name not in columns:
            value = is_flag and label in columns  # A label that has no flag is in every frame.
            added[name] = filled_column(
                positions, example.axis, cast(Shape, shape), example.dtype, value
            )
        flag = schema.flag_key(name)
        marks_atoms = name in (IS_VIRTUAL, FIXED) and example.axis == ATOM  # False is right.
        needs_flag = not schema.flags_every_label and not is_flag and not marks_atoms
        if needs_flag and flag not in examples:
            added[flag] = filled_column(positions, NO_AXIS, (), "bool", name in columns)
    return added


def _can_be_absent(name: str, schema: AtomSchema, examples: _Columns) -> bool:
    """Return whether zeros in this field could be told from data."""
    if not schema.flags_every_label:
        return True  # It gets a flag if it has none.
    if name == "hessian":  # It has a flag, but its shape is not clear.
        return False
    is_flag = schema.flagged_label(name) is not None
    return name == schema.cell or is_flag or schema.flag_key(name) in examples


class AbsenceMarker(NamedTuple):
    """A column that tells which of a field's values are no data."""

    column: Column
    """It has a value for each frame of the field, or for each row."""
    absent: int
    """The value that it has where the field's is no data."""


def absence_markers(columns: _Columns, field: str) -> Iterator[AbsenceMarker]:
    """Yield what marks gaps in a field. A value is data only if none of these marks it.

    The flags of both vocabularies count, since users may attach either with `with_fields`.
    """
    if not is_atomistic(columns):
        return
    column = columns[field]
    found = columns.get(DEEPMD.pbc if field == DEEPMD.cell else DEEPMD.flag_key(field))
    if found is not None and found.shapes == ((),) and None not in column.shapes:
        yield AbsenceMarker(found, 0)
    mask = columns.get(ATOMS.flag_key(field))
    if mask is not None and mask.dtype == "bool" and mask.shapes == ((),):
        yield AbsenceMarker(mask, 0)
    if column.axis != ATOM:
        return
    types = columns.get(DEEPMD.species)
    if types is not None and types.axis == ATOM and DEEPMD.virtual_species is not None:
        # Only systems of mixed type have virtual atoms, and only their types need this stage.
        if any(isinstance(recipe[0], Types) for recipe in types.recipes):
            yield AbsenceMarker(types, DEEPMD.virtual_species)
    is_virtual = columns.get(IS_VIRTUAL)
    if is_virtual is not None and is_virtual.axis == ATOM and field != IS_VIRTUAL:
        yield AbsenceMarker(is_virtual, 1)
    stored_rows = _stored_rows(column)
    if stored_rows is not None:
        yield AbsenceMarker(stored_rows, 0)


def _stored_rows(column: Column) -> Column | None:
    """Return a column that is false for the rows that no file holds, or None if files hold all.

    Such rows are the zeros that a label for selected types gives the other atoms. A run's index
    map has -1 for them.
    """
    masks = []
    for run in column.runs:
        shape = column.shapes[run["shape"]]
        rows = shape[0] if shape else 0
        if run["index_map"] and isinstance(column.recipes[run["recipe"]][0], Rows):
            index_map = column.constants[run["index_map"] :][: 4 * rows].view(np.int32)
            masks.append(index_map >= 0)
        else:
            masks.append(np.ones(rows, bool))
    if all(mask.all() for mask in masks):
        return None
    recipe = conversion_recipe(Element("bool"), "bool")
    lengths = np.diff(column.starts).tolist()
    runs = (Run(n, mask, mask.shape, recipe) for n, mask in zip(lengths, masks, strict=True))
    return column_from_runs(runs, index=column.index)
