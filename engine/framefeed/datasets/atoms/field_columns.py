"""Turning the keys that supply a field of `open_atoms` into its columns and those of its mask.

Files store a field in different shapes and types, and some frames lack it. So one form is chosen
from all the files, and each file's column is then brought to that form. No value is read or copied:
only the columns' runs and recipes change.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import INTEGERS, Array, Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.atom_file import STRUCTURE, AtomFile, FileKey, mask_column
from framefeed.datasets.atoms.labels import STANDARD_FIELDS, StandardField
from framefeed.datasets.atoms.schema import LabelKind, could_be_tensor, guess_label_kind
from framefeed.datasets.contents import ATOM
from framefeed.datasets.fields import common_type
from framefeed.datasets.host_read import ValueReader
from framefeed.datasets.runs import filled_column, filled_run, flag_column
from framefeed.ops import Cast
from framefeed.ops.stages import Rows
from framefeed.plan.column import (
    NO_AXIS,
    OWN_AXIS,
    Axis,
    Column,
    column_from_runs,
    frame_slices,
    join_columns,
)
from framefeed.plan.selection import select

_FROM_VOIGT = np.array([0, 5, 4, 5, 1, 3, 4, 3, 2], np.int32)
"""For each entry of a symmetric 3 x 3 matrix, its place among xx, yy, zz, yz, xz and xy."""
_SHAPED_FIELDS = STANDARD_FIELDS | {
    field.name: field
    for field in (
        StandardField("config_dipole_weight", (3,), sizes=(1, 3)),
        StandardField("config_polarizability_weight", (3, 3), sizes=(1, 9)),
    )
}
"""Those of one shape. For these two weights, MACE takes one number or one for each component."""
_PER_ATOM_WORDS = ("atom", "force", "charges", "magmoms")
"""In a label's name, these settle that it is per atom where its shape could be a tensor's."""


class FieldForm(NamedTuple):
    """What a field is delivered as."""

    axis: Axis
    """`ATOM`, `NO_AXIS` for a fixed shape, or `OWN_AXIS` for lengths of its own."""
    shape: Shape
    """In those three cases: of an atom's value, of a frame's, or of a value that is absent."""
    dtype: str


def choose_form(field: str, keys: Sequence[FileKey], precision: str) -> FieldForm:
    """Return a field's form, from its `keys` in all the files, so that no small file decides."""
    standard = _SHAPED_FIELDS.get(field)
    if standard is not None:
        axis = ATOM if standard.per_atom else NO_AXIS
        return FieldForm(axis, standard.shape, standard.dtype or precision)
    keys = [stored for stored in keys if stored.n_present] or keys
    dtype = _common_dtype({stored.column.dtype for stored in keys}, precision)
    shapes = list(dict.fromkeys(shape or () for stored in keys for shape in stored.column.shapes))
    rows_match = all(stored.matches_atom_count for stored in keys)
    if rows_match and any(shape and shape[0] > 1 for shape in shapes):
        shapes = [shape or (1,) for shape in shapes]  # Text gives one atom's values as a number.
    first = shapes[0]
    declared = any(stored.layout == "atom" for stored in keys)
    kind = guess_label_kind(shapes, rows_match=rows_match, declared=declared)
    if kind is LabelKind.AMBIGUOUS:
        is_named_per_atom = any(word in field.lower() for word in _PER_ATOM_WORDS)
        per_atom = is_named_per_atom or not could_be_tensor(first)
    else:
        per_atom = kind is LabelKind.PER_ATOM
    if per_atom:
        return FieldForm(ATOM, first[1:], dtype)
    # One file may hold a tensor flat, and another nested.
    nested = [shape for shape in shapes if len(shape) > 1] or shapes
    is_one_shape = len(nested) == 1 and len(set(map(math.prod, shapes))) == 1
    if is_one_shape and all(stored.layout == "frame" for stored in keys):
        return FieldForm(NO_AXIS, nested[0], dtype)
    return FieldForm(OWN_AXIS, (0, *first[1:]), dtype)


def _common_dtype(stored: set[str], precision: str) -> str:
    """Return the type that keys of the `stored` types are delivered as."""
    if stored == {"bool"}:
        return "bool"
    return "int64" if stored <= {"bool", *INTEGERS} else precision


def keep_large_integers(field: str, keys: Sequence[FileKey], form: FieldForm) -> FieldForm:
    """Return the form, as uint64 if int64 cannot hold the field's values, as with hashes.

    It reads the keys that are uint64, so it is only for a field that is delivered.
    """
    columns = [stored.column for stored in keys if stored.n_present]
    if form.dtype != "int64" or not any(map(_is_past_int64, columns)):
        return form
    dtypes = (column.dtype for column in columns)
    return form._replace(dtype=common_type(dtypes, f"The files with {field!r}"))


def _is_past_int64(column: Column) -> bool:
    """Return whether a column has an integer that int64 cannot hold."""
    if column.dtype != "uint64":
        return False
    reader = ValueReader(column)
    for frames in frame_slices(len(column)):
        # Frames that differ in a later axis cannot be read together.
        shapes = column.runs["shape"][column.find_runs(frames)]
        if any((reader.read(frames[shapes == own]) >= 1 << 63).any() for own in np.unique(shapes)):
            return True
    return False


def field_column(file: AtomFile, field: str, keys: Sequence[FileKey], form: FieldForm) -> Column:
    """Return a field's column in one file. It is zero in the frames that have none of `keys`."""
    layers = [(key, _convert_key(file, field, key, form)) for key in keys if key.n_present]
    if layers and _has_right_zeros(layers[0][0], form):
        _, column = layers.pop(0)
    else:
        column = _zero_column(file, form)
    for key, converted in layers:
        column = _where(key.present(), converted, column)
    return replace(column, axis=form.axis, ragged=form.axis == OWN_AXIS)


def label_mask_column(file: AtomFile, keys: Sequence[FileKey]) -> Column:
    """Return a label's mask in one file: true in the frames that have one of `keys`."""
    frames_with_label = sum(stored.n_present for stored in keys)
    if frames_with_label in (0, file.frames):
        return flag_column([frames_with_label > 0], [file.frames])
    mask = keys[0].mask
    if mask is None or len(keys) > 1:
        mask = mask_column(np.logical_or.reduce([stored.present() for stored in keys]))
    return replace(mask, axis=NO_AXIS)


def _zero_column(file: AtomFile, form: FieldForm) -> Column:
    """Return zeros of this form for every frame of a file."""
    if form.axis != ATOM:
        return column_from_runs([filled_run(file.frames, form.shape, form.dtype)])
    positions = next(
        key.column for key in file.keys if key.key == "positions" and key.matches_atom_count
    )
    return filled_column(positions, ATOM, form.shape, form.dtype)


def _has_right_zeros(stored: FileKey, form: FieldForm) -> bool:
    """Return whether the frames that lack a key are stored as the zeros that `form` gives them."""
    if stored.mask is None:
        return True
    layout_for_axis = {ATOM: "atom", OWN_AXIS: "other", NO_AXIS: stored.layout}
    return stored.layout == layout_for_axis[form.axis] and not stored.has_nan


def _where(mask: Array, column: Column, otherwise: Column) -> Column:
    """Return the frames of `column` where `mask` is true, and those of `otherwise` elsewhere."""
    frames = np.arange(len(mask))
    frames = np.where(mask, len(mask) + frames, frames)
    return select({"both": join_columns([otherwise, column])}, frames)["both"]


def _convert_key(file: AtomFile, field: str, stored: FileKey, form: FieldForm) -> Column:
    """Return a key's column in the field's type and shape, or refuse one that cannot have those."""
    column, standard = stored.column, _SHAPED_FIELDS.get(field)
    if standard is not None and not standard.fits(stored):
        holds = "holds booleans in" if standard.has_wrong_type(stored) else "has"
        remedy = "Give it another name with rename, or leave it out of fields."
        if field in STRUCTURE:  # Every frame has those, whatever the arguments say.
            remedy = "Save it in that shape, or under another name."
        raise DataError(
            f"{stored.key!r} of {file.name} {holds} the shape {column.shape}, but {field} needs "
            f"{standard.describe_size()}. {remedy}"
        )
    if form.axis == ATOM:
        column = replace(column, shapes=tuple(shape or (1,) for shape in column.shapes))
    ranks = {len(shape or ()) for shape in column.shapes}
    if form.axis == OWN_AXIS and ranks != {len(form.shape)}:
        raise DataError(
            f"The values of {stored.key!r} do not all have the same number of axes, in "
            f"{file.name} or among the files, so they cannot be one field."
        )
    if column.dtype != form.dtype:
        column = column.with_op(Cast(form.dtype), field)
    if standard is not None and not standard.per_atom and column.shapes != (standard.shape,):
        return _in_standard_shape(column, standard)
    if form.axis is NO_AXIS and column.shapes != (form.shape,):
        return replace(column, shapes=(form.shape,) * len(column.shapes))
    return column


def _in_standard_shape(column: Column, standard: StandardField) -> Column:
    """Return a column with every frame in the standard shape.

    Six values fill a symmetric matrix, and one value fills any shape. For that, a run gets a recipe
    whose rows are single values, and an index map.
    """
    runs = column.runs.copy()
    recipes, constants = column.recipes, column.constants
    size = math.prod(standard.shape)
    run_sizes = np.array([math.prod(shape or ()) for shape in column.shapes])[runs["shape"]]
    runs["shape"] = 0
    for stored_size, index_map in ((6, _FROM_VOIGT), (1, np.zeros(size, np.int32))):
        is_short = run_sizes == stored_size
        if stored_size == size or not is_short.any():
            continue
        for recipe in np.unique(runs["recipe"][is_short]).tolist():
            first, *later = recipes[recipe]
            assert isinstance(first, Rows)
            runs["recipe"][is_short & (runs["recipe"] == recipe)] = len(recipes)
            recipes += ((replace(first, width=1), *later),)
        runs["index_map"][is_short] = len(constants)
        constants = np.append(constants, index_map.view(np.uint8))
    return replace(
        column, runs=runs, shapes=(standard.shape,), recipes=recipes, constants=constants
    )
