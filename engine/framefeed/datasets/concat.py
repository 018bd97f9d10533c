"""Datasets end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from torch.utils.data import Subset

from framefeed.base.errors import DataError
from framefeed.datasets.absent import with_every_label
from framefeed.datasets.contents import ATOM, Contents, Numbering
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.fields import common_type
from framefeed.datasets.texts import Text
from framefeed.ops import Cast
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, join_fields, pieces
from framefeed.plan.spec import FRAME_INDEX


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join datasets with the same fields. Each becomes one part, and types are promoted as in
    NumPy.

    Atomistic datasets may differ in their labels: what one lacks is zero there, and so is its
    `find_<label>` or `<label>_mask`.
    """
    if isinstance(datasets, Dataset | Subset):
        raise TypeError("concat takes a list of datasets.")
    members = [contents(dataset) for dataset in datasets]
    if not members:
        raise ValueError("concat needs at least one dataset.")
    type_maps = {
        member.type_map: number for number, member in enumerate(members) if member.type_map
    }
    if len(type_maps) > 1:
        (first, i), (second, j) = list(type_maps.items())[:2]
        raise DataError(
            f"{_label(members, i)} has the type map {list(first)}, but {_label(members, j)} has "
            f"{list(second)}. Open both with the same type_map."
        )
    members = with_every_label(members)
    fields = dict.fromkeys(name for member in members for name in member.columns)
    ready = {name: _pieces(members, name) for name in fields}
    numbers, texts, total = _renumbered(members)
    has_subsets = any(member.numbering is not None for member in members)
    columns = join_fields(ready | ({FRAME_INDEX: numbers} if has_subsets else {}))
    numbering = Numbering(columns.pop(FRAME_INDEX), total) if has_subsets else None
    units = {member.units for member in members}
    all_named = all(member.names is not None for member in members)
    return Dataset(
        Contents(
            columns,
            tuple(member.label for member in members),
            Membership.from_lengths([len(member) for member in members]),
            type_map=next(iter(type_maps), None),
            names=tuple(n for member in members for n in member.names or ()) if all_named else None,
            numbering=numbering,
            scan_shape=members[0].scan_shape if len(members) == 1 else None,
            texts=tuple(texts),
            units=units.pop() if len(units) == 1 else None,
        )
    )


def _label(members: Sequence[Contents], number: int) -> str:
    return f"dataset {number} ({members[number].label})"


def _renumbered(members: Sequence[Contents]) -> tuple[list[Column], list[Text], int]:
    """Frames' numbers in the concatenation of the datasets that the members are subsets of.

    With them come the texts, which are found by those numbers, and the total.
    """
    columns, texts, before = [], [], 0
    for member in members:
        column, total = member.numbering or Numbering.of(len(member))
        runs = column.runs.copy()
        runs["offset"] += before
        columns.append(replace(column, runs=runs))
        texts += [text._replace(first=before + text.first) for text in member.texts]
        before += total
    return columns, texts, before


def _pieces(members: Sequence[Contents], field: str) -> list[Column]:
    """The field in each member, ready to be joined."""
    having = [number for number, member in enumerate(members) if field in member.columns]
    # A member with no frames has no say in the type or the shape.
    having = [number for number in having if len(members[number])] or having[:1]
    model, first = members[having[0]].columns[field], _label(members, having[0])
    dtype = common_type(members[number].columns[field].dtype for number in having)
    columns = []
    for number, member in enumerate(members):
        if not len(member) and number not in having:
            continue
        if (column := member.columns.get(field)) is None:
            raise DataError(
                f"{first} has the field {field!r}, but {_label(members, number)} has only "
                f"{', '.join(member.columns)}. Open both with the same fields."
            )
        if len(column.shape) != len(model.shape):
            raise DataError(
                f"Field {field!r} has frames of shape {model.shape} in {first}, but "
                f"{column.shape} in {_label(members, number)}."
            )
        columns.append(column if column.dtype == dtype else column.transformed(Cast(dtype), field))
    axis = _common_axis([member for member in members if len(member)], field, model.axis)
    return [replace(column, axis=axis, fill=model.fill) for column in columns]


def _common_axis(members: Sequence[Contents], field: str, first: str | None) -> str | None:
    """What is per atom in some members stays so only if it has a row for each atom in all."""
    others = [member for member in members if member.columns[field].axis != ATOM]
    if first == "" or len(others) == len(members):
        return first
    for member in others:
        atoms = member.sized_field()
        for frames in pieces(len(member)):
            if not np.array_equal(member.sizes(frames, field), member.sizes(frames, atoms)):
                return ""
    return ATOM
