"""A batch spec: a dataset's columns and collate modes, flattened once into tables for planning."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Element, Ints, Shape, element_size
from framefeed.base.errors import check_choice, did_you_mean
from framefeed.formats.spans.source import BoxExtents
from framefeed.jit.records import ABSENT, FIELD, PACK, PAD, SHAPE, STACK, STAGE, Records
from framefeed.ops.stages import Recipe, Rows, Stage
from framefeed.plan.column import NO_AXIS, OWN_AXIS, Column, merge, row_count
from framefeed.plan.crops import narrow_crops

Collate: TypeAlias = str | Mapping[str, str]
"""A loader's `collate`: "stack", "pad" or "pack", or a dict of these by field."""

FRAME_INDEX = "frame_index"
_MODES = {"stack": STACK, "pad": PAD, "pack": PACK}


class Tables(NamedTuple):
    """What the compiled loops need of a spec. The records are declared in jit/records.py."""

    fields: Records
    """A `FIELD` for each column."""
    starts: Ints
    """The first stored frame of each run, counted within its own column."""
    runs: Records
    """The `RUN`s of the first column, then those of the second, and so on."""
    shapes: Records
    """A `SHAPE` for each of the spec's `shapes`."""
    first_stage: Ints
    """The first stage of each recipe, then the total."""
    stages: Records
    """A `STAGE` for each of the spec's `stages`."""


class BatchSpec:
    """Everything about a dataset's batches that does not depend on which frames are asked for.

    Args:
        columns: The column of each field.
        collate: How frames of unequal length share a batch.

    Attributes:
        modes: `STACK`, `PAD` or `PACK`, by field.
        companions: The key of each mask or offset table, and the fields that it describes.
        names: A batch's keys: the fields, their companions, and `FRAME_INDEX`.
        stages: The stages of every recipe of every column, end to end.
        sources: Those of all columns. A run or an extent names one by its position here.
        box_extents: Turns the numbers of boxes that are one extent each into those extents.
        shapes: Those of all frames. A run names one by its position here.
        constants: The constants of all columns, in one block.
        lookups: The columns' indices, with one entry for adjacent columns whose indices are equal.
        tables: The runs and the rest, as arrays for compiled code.
        itemsizes: The bytes in an element of each field.
        run_rows: The length of the first axis of each run's frames.
    """

    def __init__(self, columns: Mapping[str, Column], collate: Collate = "stack") -> None:
        self.columns = columns = {name: narrow_crops(column) for name, column in columns.items()}
        self.modes = _resolve_modes(columns, collate)
        self.companions = _find_companions(columns, self.modes)
        self.names = [*columns, *self.companions, FRAME_INDEX]

        self.stages: list[Stage] = []
        first_stage = [0]
        recipe_ids = []
        for name, column in columns.items():
            first_recipe = len(first_stage) - 1
            recipe_ids.append(range(first_recipe, first_recipe + len(column.recipes)))
            shifted = self._shifting_field(name) >= 0
            for recipe in column.recipes:
                self.stages += _with_collation(recipe, column, self.modes[name], shifted)
                first_stage.append(len(self.stages))

        merged = merge(list(columns.values()), recipe_ids)
        self.box_extents = BoxExtents(merged.sources)
        self.sources = self.box_extents.sources
        self.shapes = merged.shapes
        self.constants = merged.constants
        fields, self.lookups = self._field_records()
        stages = [
            (-1 if s.count is None else s.count, element_size(s.target), bool(s.variant.unpacked))
            for s in self.stages
        ]
        self.tables = Tables(
            fields=fields,
            starts=np.concatenate([column.starts[:-1] for column in columns.values()]),
            runs=merged.runs,
            shapes=_shape_records(merged.shapes),
            first_stage=np.array(first_stage, np.int64),
            stages=np.array(stages, STAGE),
        )
        self.itemsizes = np.array([element_size(column.dtype) for column in columns.values()])
        self.run_rows = self.tables.shapes["rows"][merged.runs["shape"]]

    def _field_records(self) -> tuple[Records, list[Ints | None]]:
        """Return a `FIELD` record for each column, and the indices that their `lookup`s name.

        jit/records.py explains the members, in whose order the tuples here must be.
        """
        records = []
        lookups: list[Ints | None] = []
        previous = None
        first_run = location = 0
        for name, column in self.columns.items():
            if previous is None or not _are_equal(previous.index, column.index):
                lookups.append(column.index)
                location += 1
            elif not _are_equal(previous.starts, column.starts):
                location += 1
            stop_run = first_run + len(column.runs)
            lookup = len(lookups) - 1
            mode, shift_by = self.modes[name], self._shifting_field(name)
            only_shape = column.shapes[0] if len(column.shapes) == 1 else None
            fixed = -1 if only_shape is None else math.prod(only_shape)
            least = 0 if column.shape else 1
            records.append((first_run, stop_run, lookup, location, mode, fixed, least, shift_by))
            previous, first_run = column, stop_run
        return np.array(records, FIELD), lookups

    def _shifting_field(self, name: str) -> int:
        """Return the number of the packed field whose row offsets are added to this one, or -1."""
        other = self.columns[name].shift_by
        return list(self.columns).index(other) if other and self.modes[other] == PACK else -1


def _are_equal(a: Ints | None, b: Ints | None) -> bool:
    """Return whether two arrays hold the same numbers, or are both None."""
    return a is b or (a is not None and b is not None and np.array_equal(a, b))


def _shape_records(shapes: Sequence[Shape | None]) -> Records:
    """Return a `SHAPE` record for each shape. Those that can be padded together share a `tail`."""
    tails: dict[Shape | None, int] = {}
    records = []
    for shape in shapes:
        if shape is None:
            records.append((0, ABSENT, 0))
        else:
            tail = shape[1:] if shape else None  # A scalar does not go with a vector.
            records.append((row_count(shape), tails.setdefault(tail, len(tails)), math.prod(shape)))
    return np.array(records, SHAPE)


def _with_collation(recipe: Recipe, column: Column, mode: int, shifted: bool) -> Recipe:
    """Return the recipe with a last stage that can pad and shift, if collation needs that."""
    if not shifted and (mode == STACK or len(column.shapes) == 1):
        return recipe
    *earlier, last = recipe
    if not isinstance(last, Rows):
        earlier, last = list(recipe), Rows(Element(column.dtype), column.dtype)
    return (*earlier, replace(last, fill=column.fill, shifted=shifted))


def _resolve_modes(columns: Mapping[str, Column], collate: Collate) -> dict[str, int]:
    """Return each field's mode. A single mode applies to every field with an axis to collate."""
    if not isinstance(collate, Mapping):
        mode = _MODES[check_choice("collate", collate, _MODES)]
        return {
            name: STACK if column.axis is NO_AXIS else _mode_for(column, mode)
            for name, column in columns.items()
        }
    modes = dict.fromkeys(columns, STACK)
    for name, choice in collate.items():
        if name not in columns:
            raise ValueError(
                f"collate names the unknown field {name!r}. {did_you_mean(name, columns)}"
            )
        mode = _MODES[check_choice(f"collate[{name!r}]", choice, _MODES)]
        modes[name] = _mode_for(columns[name], mode)
    return modes


def _mode_for(column: Column, mode: int) -> int:
    """Return the mode that a column gets when `mode` is asked for.

    Scalars are stacked, or padded and masked where some frames lack them.
    """
    if column.shape or mode == STACK:
        return mode
    return PAD if None in column.shapes else STACK


def companion_key(name: str, column: Column, mode: int) -> str:
    """Return the key of a field's offsets if `mode` is `PACK`, and otherwise that of its mask."""
    prefix = name if column.axis in (OWN_AXIS, NO_AXIS) else column.axis
    return f"{prefix}_ptr" if mode == PACK else f"{prefix}_mask"


def _find_companions(
    columns: Mapping[str, Column], modes: Mapping[str, int]
) -> dict[str, list[str]]:
    """Return the keys that padding and packing add to a batch, with the fields of each."""
    companions: dict[str, list[str]] = {}
    for name, column in columns.items():
        if modes[name] != STACK:
            key = companion_key(name, column, modes[name])
            if key in columns:
                raise ValueError(
                    f"Collating {name!r} adds {key!r}, but the dataset has a field of that name. "
                    "Leave that field out, or give collate as a dict by field."
                )
            companions.setdefault(key, []).append(name)
    return companions
