"""The arguments of `ff.open_patches`, checked as far as they can be without the arrays."""

from collections.abc import Collection, Mapping
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import check_int, did_you_mean
from framefeed.base.indices import as_array
from framefeed.base.redaction import quoted
from framefeed.formats.arrays import MAX_ELEMENTS

Entries: TypeAlias = range | tuple[int, ...]
"""Positions along an axis. They are a range wherever they are evenly spaced."""
BoxShape: TypeAlias = tuple[Entries | None, ...]
"""For each leading axis, the offsets that a box takes from its corner; None for the whole axis."""
Selection: TypeAlias = tuple[slice | EllipsisType | Array, ...]
"""An entry for each of some axes. An array is flat, and has indices or is a mask."""

_SHAPE_EXAMPLE = "as in (64, 64, 64) or ([0, 6, 12], None, 32)"


def as_entries(positions: Ints) -> Entries:
    """Return at least one position as `Entries`."""
    first = int(positions[0])
    step = int(positions[1]) - first if len(positions) > 1 else 1
    if step and (np.diff(positions) == step).all():
        return range(first, first + len(positions) * step, step)
    return tuple(positions.tolist())


def check_shape(shape: Any) -> BoxShape:
    """Return the offsets that `shape` stands for. A lone number is the length along axis 0."""
    entries = _listed(shape) if _is_list(shape) else [shape]
    if shape is None or not entries:
        raise ValueError(f"shape needs an entry for at least one axis, {_SHAPE_EXAMPLE}.")
    return tuple(_check_offsets(entry, axis) for axis, entry in enumerate(entries))


def _check_offsets(entry: Any, axis: int) -> Entries | None:
    """Return the offsets that one entry of `shape` stands for."""
    what = f"The entry of shape for axis {axis}"
    if entry is None:
        return None
    if not _is_list(entry):
        length = _check_number(what, entry)
        if length < 1:
            raise ValueError(
                f"{what} is {length}, but a length is at least 1. None takes the whole axis, and "
                f"offsets are a list inside the shape, {_SHAPE_EXAMPLE}."
            )
        return range(length)
    offsets = _whole_numbers(what, entry)
    if offsets.ndim != 1 or not len(offsets) or offsets[0] < 0 or (np.diff(offsets) < 1).any():
        raise ValueError(
            f"{what} must be a rising list of offsets from the corner, none of them negative, such "
            f"as [0, 6, 12], not {quoted(entry):.80}."
        )
    return as_entries(offsets)


def check_step(step: Any, shape: BoxShape) -> tuple[int, ...]:
    """Return the step along each leading axis. One that stays whole may have None."""
    rank = len(shape)
    steps = _listed(step) if _is_list(step) else [step] * rank
    if len(steps) != rank:
        raise ValueError(
            f"step must be one number, or have one for each of the {rank} entries of shape, but it "
            f"is {quoted(step):.80}."
        )
    steps = [
        1 if each is None and own is None else each for each, own in zip(steps, shape, strict=True)
    ]
    return tuple(check_int("step", _check_number("step", each), 1) for each in steps)


def check_at(at: Any, rank: int, files: int) -> list[Ints]:
    """Return the corners for each file, as arrays that nobody else has.

    A list is one of files if its entries have two axes, so `[[0], [5]]` is always two corners. With
    one leading axis, a flat list of numbers has only one meaning too.
    """
    entries = at if isinstance(at, list | tuple) else ()
    if getattr(at, "ndim", None) != 3 and not any(map(_lists_corners, entries)):
        return [_check_corners("at", at, rank)] * files
    if len(at) != files:
        raise ValueError(f"at has corners for {len(at):,} files, but there are {files:,}.")
    return [_check_corners(f"at[{number}]", each, rank) for number, each in enumerate(at)]


def _lists_corners(entry: Any) -> bool:
    """Return whether an entry of `at` is a list of corners, and cannot be one corner."""
    return _is_list(entry) and (not len(entry) or _is_list(entry[0]))


def _check_corners(what: str, given: Any, rank: int) -> Ints:
    """Return one list of corners, with a row for each."""
    corners = _whole_numbers(what, given)
    if corners.ndim == 1 and (rank == 1 or not len(corners)):
        corners = corners.reshape(-1, rank)
    if corners.ndim != 2 or corners.shape[1] != rank:
        raise ValueError(
            f"{what} must have the shape (N, {rank}), with a row for each corner and a column for "
            f"each entry of shape, but it has {corners.shape}. A list by file needs that shape for "
            "each file."
        )
    return corners


def check_select(select: Any, fields: Collection[str]) -> dict[str, Selection]:
    """Return each field's selection. A field that a dict leaves out stays whole."""
    if not isinstance(select, Mapping):
        return dict.fromkeys(fields, _check_selection(select))
    for name in select:
        if name not in fields:
            raise ValueError(
                f"select names the unknown field {name!r}. {did_you_mean(name, fields)}"
            )
    return {name: _check_selection(select.get(name)) for name in fields}


def _check_selection(given: Any) -> Selection:
    """Return one selection. As in NumPy, only a tuple has entries for several axes."""
    if given is None:
        return ()
    entries = given if isinstance(given, tuple) else (given,)
    if sum(entry is ... for entry in entries) > 1:
        raise ValueError("select may have only one ellipsis (...).")
    return tuple(map(_check_choice, entries))


def _check_choice(entry: Any) -> slice | EllipsisType | Array:
    """Return one entry of a selection, with a lone index as a list of one."""
    if entry is ...:
        return ...
    if isinstance(entry, slice):
        for bound in (entry.start, entry.stop):
            check_int("A bound of a slice in select", 0 if bound is None else bound)
        if entry.step is not None and not check_int("The step of a slice in select", entry.step):
            raise ValueError("The step of a slice in select cannot be 0.")
        return entry
    if entry is None:
        raise TypeError("select adds no axes, so it takes no None. Write : for a whole axis.")
    if _is_list(entry) and (mask := as_array(entry)).dtype == np.bool_ and mask.ndim == 1:
        return mask
    indices = _whole_numbers("Each entry of select that is not a slice", entry)
    if indices.ndim > 1:
        raise ValueError(
            f"select takes each axis on its own, so its lists are flat, but one has the shape "
            f"{indices.shape}."
        )
    return indices.reshape(-1)


def _is_list(value: Any) -> bool:
    """Return whether a value is a list, a tuple, a range, or an array or tensor with an axis."""
    return isinstance(value, list | tuple | range) or bool(getattr(value, "ndim", 0))


def _listed(value: Any) -> list[Any]:
    """Return the entries of something that `_is_list`."""
    return list(value.tolist() if hasattr(value, "tolist") else value)


def _check_number(what: str, value: Any) -> int:
    """Return a whole number that is within the limit on an array's size."""
    if isinstance(value, bool):
        raise TypeError(f"{what} must be a whole number, not {value}.")
    number = check_int(what, value)
    if number > MAX_ELEMENTS:
        raise ValueError(f"{what} is {number:,}, and the limit is 2**56.")
    return number


def _whole_numbers(what: str, given: Any) -> Ints:
    """Return a user's numbers as a new array in C order, or refuse those that are not whole."""
    try:
        array = as_array(given)
    except ValueError:
        raise ValueError(f"{what} has rows of unequal length: {quoted(given):.80}.") from None
    if not array.size:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{what} must hold whole numbers, not {array.dtype}: {quoted(given):.80}.")
    if (largest := max(int(array.max()), -int(array.min()))) > MAX_ELEMENTS:
        raise ValueError(f"{what} reaches {largest:,}, and the limit is 2**56.")
    return np.array(array, np.int64, order="C")
