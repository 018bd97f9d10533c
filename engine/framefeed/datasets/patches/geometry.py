"""Fitting the arguments of `ff.open_patches` to one part: its file, or one file for each field.

Kernels check no bounds, so this is where every box is held to lie inside its array.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.patches.arguments import BoxShape, Entries, Selection, as_entries
from framefeed.formats.arrays import StoredArray, require_frame
from framefeed.formats.boxes import BoxAxis, Boxes, CornerGrid, CornerList, Corners, SequenceCorners


class Cutting(NamedTuple):
    """The checked arguments that are the same for every part."""

    shape: BoxShape
    steps: tuple[int, ...]
    selections: Mapping[str, Selection]
    is_selection_shared: bool
    """Whether one was given for all fields, which then passes over their axes of length 1."""


class FieldArray(NamedTuple):
    """What one field has in one part."""

    array: StoredArray
    starts: Ints | None = None
    """If it is ragged, the first row of each sequence, then the total."""


class PartBoxes(NamedTuple):
    """The boxes of one part."""

    corners: Corners
    by_field: dict[str, Boxes]
    why_none: str
    """If the part is too small to give any, a sentence that says so."""


def fit_boxes(part: Mapping[str, FieldArray], cutting: Cutting, at: Ints | None) -> PartBoxes:
    """Return the boxes of each field of a part. `at` has their corners, if those were given."""
    shape = cutting.shape
    picks = {name: _picks(part, name, cutting) for name in part}
    models = [_model_field(part, picks, axis, offsets) for axis, offsets in enumerate(shape)]
    lengths = [len(picks[model][axis]) for axis, model in enumerate(models)]
    reaches = [n if own is None else own[-1] + 1 for n, own in zip(lengths, shape, strict=True)]
    lasts = tuple(length - reach for length, reach in zip(lengths, reaches, strict=True))
    ragged = _ragged_field(part, shape)

    def describe(axis: int) -> str:
        array = part[models[axis]].array
        after = "" if lengths[axis] == array.shape[axis] else " after select"
        return f"axis {axis} of {array.name} has the length {lengths[axis]:,}{after}"

    corners: Corners
    why_none = ""
    if at is not None:
        corners = CornerList(at)
        if len(outside := np.argwhere((at < 0) | (at > lasts))):
            row, axis = outside[0].tolist()
            raise DataError(
                f"The box at {tuple(at[row].tolist())}, in row {row:,} of at, does not fit: it "
                f"takes {at[row, axis]:,}:{at[row, axis] + reaches[axis]:,}, but {describe(axis)}."
            )
        if ragged is not None:
            _require_within_sequences(*ragged, at, reaches[0])
    elif min(lasts) < 0:
        axis = next(axis for axis, last in enumerate(lasts) if last < 0)
        corners = CornerList(np.empty((0, len(shape)), np.int64))
        why_none = f"A box spans {reaches[axis]:,} entries, but {describe(axis)}."
    else:
        steps = (min(step, last or 1) for step, last in zip(cutting.steps, lasts, strict=True))
        corners = grid = CornerGrid(lasts, tuple(steps))
        if ragged is not None:
            corners = SequenceCorners(grid, ragged[1])
            why_none = (
                f"A box spans {reaches[0]:,} entries, but the longest sequence along axis 0 of "
                f"{ragged[0]} has {np.diff(ragged[1]).max():,}."
            )

    by_field = {}
    for name, own in picks.items():
        axes = []
        for axis, entries in enumerate(own):
            offsets = shape[axis] if axis < len(shape) else None
            if offsets is None or len(entries) != lengths[axis]:
                axes.append(BoxAxis(entries, range(len(entries)), follows_corner=False))
            else:
                axes.append(BoxAxis(entries, offsets, follows_corner=True))
        by_field[name] = Boxes(corners, tuple(axes))
        if len(corners):
            advice = "Give shape an entry for more axes."
            require_frame(part[name].array.name, by_field[name].shape, advice)
    return PartBoxes(corners, by_field, "" if len(corners) else why_none)


def _picks(part: Mapping[str, FieldArray], name: str, cutting: Cutting) -> list[Entries]:
    """Return the stored entries that a field's selection leaves along each of its axes."""
    array, starts = part[name]
    rank = len(array.shape)
    if rank < len(cutting.shape):
        raise DataError(
            f"shape has an entry for axis {rank}, but {array.name} has only the axes "
            f"{array.shape}. Every field needs all of the leading axes, if only with length 1."
        )
    picks: list[Entries] = []
    for axis, choice in enumerate(_choices(array, cutting.selections[name])):
        side = array.shape[axis]
        others = (other.shape[axis : axis + 1] for other, _ in part.values())
        if side == 1 and cutting.is_selection_shared and max(others) > (1,):
            choice = slice(None)
        picks.append(_chosen(array, axis, choice))
        is_cut = axis < len(cutting.shape) and cutting.shape[axis] is not None
        if side and not picks[axis] and not is_cut:
            raise DataError(
                f"select leaves nothing of axis {axis} of {array.name}, whose length is {side:,}."
            )
    if starts is not None and picks[0] != range(array.shape[0]):
        raise DataError(
            f"select narrows axis 0 of {array.name}, which is ragged, so it could mean sequences "
            "or rows. Leave that axis whole with a colon, and choose patches with at or subset."
        )
    return picks


def _choices(array: StoredArray, selection: Selection) -> list[slice | Array]:
    """Return a selection's entry for every axis of an array."""
    choices = [entry for entry in selection if isinstance(entry, slice | np.ndarray)]
    spare = len(array.shape) - len(choices)
    if spare < 0:
        raise DataError(
            f"select has an entry for axis {len(array.shape)}, but {array.name} has only the axes "
            f"{array.shape}. For fields that differ, give select as a dict by field."
        )
    at = next((at for at, entry in enumerate(selection) if entry is ...), len(choices))
    return [*choices[:at], *[slice(None)] * spare, *choices[at:]]


def _chosen(array: StoredArray, axis: int, choice: slice | Array) -> Entries:
    """Return the entries of an axis that one entry of a selection takes, as NumPy would."""
    side = array.shape[axis]
    if isinstance(choice, slice):
        entries = range(side)[choice]
        # A step that is never taken may be of any size.
        return entries if len(entries) > 1 else range(entries.start, entries.start + len(entries))
    if choice.dtype == np.bool_:
        if len(choice) != side:
            raise DataError(
                f"select has a mask of {len(choice):,} entries, but axis {axis} of {array.name} "
                f"has the length {side:,}."
            )
        choice = np.flatnonzero(choice)
    if len(outside := choice[(choice < -side) | (choice >= side)]):
        raise DataError(
            f"select asks for the index {outside[0]:,}, but axis {axis} of {array.name} has the "
            f"length {side:,}."
        )
    return as_entries(choice % side) if len(choice) else range(0)


def _model_field(
    part: Mapping[str, FieldArray],
    picks: Mapping[str, list[Entries]],
    axis: int,
    offsets: Entries | None,
) -> str:
    """Return a field that sets the length of a leading axis, and refuse any that disagrees."""
    lengths = {name: len(own[axis]) for name, own in picks.items()}
    # A ragged field's one row is a sequence, and does not stand for every row.
    varying = [
        name
        for name, length in lengths.items()
        if length != 1 or (axis == 0 and part[name].starts is not None)
    ]
    model = (varying or list(part))[0]
    for name in varying:
        if offsets is not None and lengths[name] != lengths[model]:
            raise DataError(
                f"The fields disagree along axis {axis}: {model!r} ({part[model].array.name}) has "
                f"the length {lengths[model]:,}, but {name!r} ({part[name].array.name}) has "
                f"{lengths[name]:,}. An axis that is cut has one length in all fields, or 1. Make "
                "them agree with select, or keep the axis whole with None in shape."
                f"{lacking_axis_advice(part[model].array, part[name].array)}"
            )
    return model


def lacking_axis_advice(*arrays: StoredArray) -> str:
    """Return a sentence for an error about two arrays, if one has fewer axes than the other."""
    fewest, most = sorted(arrays, key=lambda array: len(array.shape))
    if len(fewest.shape) == len(most.shape):
        return ""
    return (
        f" If {fewest.name} lacks an axis, as a static map lacks time, pass its values with an "
        "axis of length 1 there, as in values[None]."
    )


def _ragged_field(part: Mapping[str, FieldArray], shape: BoxShape) -> tuple[str, Ints] | None:
    """Return the name and the offsets of a part's first ragged array, which all others share."""
    ragged = [(array.name, starts) for array, starts in part.values() if starts is not None]
    if not ragged:
        return None
    first, starts = ragged[0]
    if shape[0] is None:
        raise ValueError(
            "Patches of an ff.Ragged need a length along axis 0. For whole sequences, use "
            "ff.open_frames."
        )
    for name, others in ragged[1:]:
        if not np.array_equal(starts, others):
            raise DataError(
                f"The fields disagree along axis 0: {first} and {name} have different offsets, so "
                "their sequences cannot share boxes."
            )
    return first, starts


def _require_within_sequences(name: str, starts: Ints, at: Ints, reach: int) -> None:
    """Refuse a box that would leave its sequence. All of them lie within the array."""
    ends = starts[np.searchsorted(starts, at[:, 0], side="right")]
    if len(outside := np.flatnonzero(at[:, 0] + reach > ends)):
        row = outside[0]
        raise DataError(
            f"The box at {tuple(at[row].tolist())}, in row {row:,} of at, does not fit: it takes "
            f"{at[row, 0]:,}:{at[row, 0] + reach:,}, but its sequence along axis 0 of {name} ends "
            f"at {ends[row]:,}."
        )
