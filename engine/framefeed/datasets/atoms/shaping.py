"""One field's column in each opened file, in one shape and type, with its mask."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import INTEGERS, Array, Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.labels import KNOWN, Known
from framefeed.datasets.atoms.stored import Opened, Stored, mask_column
from framefeed.datasets.constants import filled_beside, filled_run, flag_column
from framefeed.datasets.contents import ATOM
from framefeed.ops import Cast
from framefeed.ops.stages import Rows
from framefeed.plan.column import Column, column_of, join
from framefeed.plan.selection import select

_FROM_VOIGT = np.array([0, 5, 4, 5, 1, 3, 4, 3, 2], np.int32)
_TENSOR_SHAPES = ((1,), (3,), (6,), (9,), (3, 3))
_OF_ATOMS = ("atom", "force", "charges", "magmoms")


class Target(NamedTuple):
    """What a field is delivered as."""

    axis: str | None
    """As a column's: `atom`, None for a fixed shape, or "" for lengths of its own."""
    shape: Shape
    """Of an atom's value, or of a frame's, or of a value that is absent."""
    dtype: str


def target_of(field: str, found: Sequence[Stored], precision: str) -> Target:
    """From what all the files hold, so that one small file does not decide."""
    if known := KNOWN.get(field):
        return Target(ATOM if known.per_atom else None, known.shape, known.dtype or precision)
    found = [stored for stored in found if stored.having] or found
    dtypes = {stored.column.dtype for stored in found}
    whole = "bool" if dtypes == {"bool"} else "int64"
    dtype = whole if dtypes <= {"bool", *INTEGERS} else precision
    shapes = list(dict.fromkeys(shape or () for s in found for shape in s.column.shapes))
    follows = all(stored.follows for stored in found)
    if follows and any(shape[:1] > (1,) for shape in shapes):
        shapes = [shape or (1,) for shape in shapes]  # Text gives one atom's values as a number.
    first = shapes[0]
    if follows and all(shapes) and len({shape[1:] for shape in shapes}) == 1:
        by_chance = shapes == [first] and first in _TENSOR_SHAPES
        said = any(stored.layout == "atom" for stored in found)
        if said or not by_chance or any(word in field.lower() for word in _OF_ATOMS):
            return Target(ATOM, first[1:], dtype)
    if shapes == [first] and all(stored.layout == "frame" for stored in found):
        return Target(None, first, dtype)
    return Target("", (0, *first[1:]), dtype)


def column_in(opened: Opened, field: str, found: Sequence[Stored], target: Target) -> Column:
    """Zeros, but in the frames that have one of the keys `found`."""
    found = [stored for stored in found if stored.having]
    columns = [_converted(opened, field, stored, target) for stored in found]
    if not found or not _has_right_zeros(found[0], target):
        column = _zeros(opened, target)
    else:
        column, columns, found = columns[0], columns[1:], found[1:]
    for stored, other in zip(found, columns, strict=True):
        column = _where(stored.present(), other, column)
    return replace(column, axis=target.axis, ragged=target.axis == "")


def _zeros(opened: Opened, target: Target) -> Column:
    if target.axis != ATOM:
        return column_of([filled_run(opened.frames, target.shape, target.dtype)])
    atoms = next(s.column for s in opened.keys if s.key == "positions" and s.follows)
    return filled_beside(atoms, ATOM, target.shape, target.dtype)


def _has_right_zeros(stored: Stored, target: Target) -> bool:
    """Whether the frames that lack a key are stored as the zeros that the target gives them."""
    layouts = {ATOM: "atom", "": "other", None: stored.layout}
    return stored.mask is None or (stored.layout == layouts[target.axis] and not stored.has_nan)


def mask_in(opened: Opened, found: Sequence[Stored]) -> Column:
    having = sum(stored.having for stored in found)
    if having in (0, opened.frames):
        return flag_column([having > 0], [opened.frames])
    mask = found[0].mask
    if mask is None or len(found) > 1:
        mask = mask_column(np.logical_or.reduce([stored.present() for stored in found]))
    return replace(mask, axis=None)


def _where(chosen: Array, column: Column, otherwise: Column) -> Column:
    return select({0: join([otherwise, column])}, np.arange(len(chosen)) + len(chosen) * chosen)[0]


def _converted(opened: Opened, field: str, stored: Stored, target: Target) -> Column:
    column, known = stored.column, KNOWN.get(field)
    if known and not known.fits(stored):
        held = "holds booleans in" if column.dtype == "bool" != known.dtype else "has"
        raise DataError(
            f"{stored.key!r} of {opened.name} {held} the shape {column.shape}, but {field} needs "
            f"{known.wanted()}. Give it another name with rename, or leave it out of fields."
        )
    if target.axis == ATOM:
        column = replace(column, shapes=tuple(shape or (1,) for shape in column.shapes))
    ranks = {len(shape or ()) for shape in column.shapes}
    if not known and target.axis == "" and ranks != {len(target.shape)}:
        raise DataError(
            f"The values of {stored.key!r} do not all have the same number of axes, in "
            f"{opened.name} or among the files, so they cannot be one field."
        )
    if column.dtype != target.dtype:
        column = column.transformed(Cast(target.dtype), field)
    if known and not known.per_atom and column.shapes != (known.shape,):
        return _reshaped(column, known)
    return column


def _reshaped(column: Column, known: Known) -> Column:
    """Every frame in the known shape. Six values fill a symmetric matrix."""
    runs, recipes, constants = column.runs.copy(), column.recipes, column.constants
    six = np.array([math.prod(shape or ()) == 6 for shape in column.shapes])[runs["shape"]]
    runs["shape"] = 0
    for recipe in np.unique(runs["recipe"][six]).tolist():
        first, *later = recipes[recipe]
        assert isinstance(first, Rows)
        runs["recipe"][six & (runs["recipe"] == recipe)] = len(recipes)
        recipes += ((replace(first, width=1), *later),)
    if six.any():
        runs["index_map"][six] = len(constants)
        constants = np.append(constants, _FROM_VOIGT.view(np.uint8))
    return replace(column, runs=runs, shapes=(known.shape,), recipes=recipes, constants=constants)
