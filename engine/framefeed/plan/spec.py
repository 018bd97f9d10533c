"""A batch spec: a dataset's columns and collate modes, flattened once into tables for planning."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Element, Ints, size_of
from framefeed.base.errors import did_you_mean, one_of
from framefeed.jit.records import ABSENT, FIELD, PACK, PAD, SHAPE, STACK, STAGE, Records
from framefeed.ops.stages import Recipe, Rows, Stage
from framefeed.plan.column import Column, merge

Collate: TypeAlias = str | Mapping[str, str]

FRAME_INDEX = "frame_index"
_MODES = {"stack": STACK, "pad": PAD, "pack": PACK}


class Tables(NamedTuple):
    """What compiled code needs of a spec."""

    fields: Records
    starts: Ints
    runs: Records
    shapes: Records
    first_stage: Ints
    """Of each recipe, then the total."""
    stages: Records


class BatchSpec:
    """Everything about a dataset's batches that does not depend on which frames are asked for."""

    def __init__(self, columns: Mapping[str, Column], collate: Collate = "stack") -> None:
        self.columns = dict(columns)
        self.modes = _modes(columns, collate)
        self.companions = _companions(columns, self.modes)
        """Each mask or offset table, and the fields that it describes."""
        self.names = [*columns, *self.companions, FRAME_INDEX]
        self.stages: list[Stage] = []
        first_stage, recipe_ids = [0], []
        for name, column in columns.items():
            recipe_ids.append(
                range(len(first_stage) - 1, len(first_stage) - 1 + len(column.recipes))
            )
            for recipe in column.recipes:
                self.stages += _finished(
                    recipe, column, self.modes[name], self._shift_by(name) >= 0
                )
                first_stage.append(len(self.stages))
        runs, self.sources, self.shapes, self.constants = merge(list(columns.values()), recipe_ids)
        self.lookups: list[Ints | None] = []
        tails: dict[tuple[int, ...] | None, int] = {}
        shapes = [
            (0, ABSENT, 0)
            if shape is None
            else (
                shape[0] if shape else 1,
                tails.setdefault(shape[1:] if shape else None, len(tails)),
                math.prod(shape),
            )
            for shape in self.shapes
        ]
        stages = [(-1 if s.count is None else s.count, size_of(s.target)) for s in self.stages]
        self.tables = Tables(
            self._fields(),
            np.concatenate([column.starts[:-1] for column in columns.values()]),
            runs,
            np.array(shapes, SHAPE),
            np.array(first_stage, np.int64),
            np.array(stages, STAGE),
        )
        self.itemsizes = np.array([size_of(column.dtype) for column in columns.values()])
        self.run_rows = self.tables.shapes["rows"][runs["shape"]]
        """The first-axis length of each run's frames."""

    def _fields(self) -> Records:
        rows: list[tuple[int, ...]] = []
        previous, first, location = None, 0, 0
        for name, column in self.columns.items():
            if previous is None or not _same(previous.index, column.index):
                self.lookups.append(column.index)
                location += 1
            elif not _same(previous.starts, column.starts):
                location += 1
            only = column.shapes[0] if len(column.shapes) == 1 else None
            fixed = -1 if only is None else math.prod(only)
            last, lookup = first + len(column.runs), len(self.lookups) - 1
            collation = self.modes[name], fixed, not column.shape, self._shift_by(name)
            rows.append((first, last, lookup, location, *collation))
            previous, first = column, last
        return np.array(rows, FIELD)

    def _shift_by(self, name: str) -> int:
        other = self.columns[name].shift_by
        return list(self.columns).index(other) if other and self.modes[other] == PACK else -1


def _same(a: Ints | None, b: Ints | None) -> bool:
    return a is b or (a is not None and b is not None and np.array_equal(a, b))


def _finished(recipe: Recipe, column: Column, mode: int, shifted: bool) -> Recipe:
    """The recipe with a last stage that can pad and offset, if the collate mode calls for that."""
    if not shifted and (mode == STACK or len(column.shapes) == 1):
        return recipe
    *earlier, last = recipe
    if not isinstance(last, Rows):
        earlier, last = list(recipe), Rows(Element(column.dtype), column.dtype)
    return (*earlier, replace(last, fill=column.fill, shifted=shifted))


def _modes(columns: Mapping[str, Column], collate: Collate) -> dict[str, int]:
    """Each field's mode. A single mode touches every field that has an axis to collate."""
    if not isinstance(collate, Mapping):
        mode = _MODES[one_of("collate", collate, _MODES)]
        return {
            name: STACK if column.axis is None else _mode_for(column, mode)
            for name, column in columns.items()
        }
    modes = dict.fromkeys(columns, STACK)
    for name, choice in collate.items():
        if name not in columns:
            raise ValueError(
                f"collate names the unknown field {name!r}. {did_you_mean(name, columns)}"
            )
        mode = _MODES[one_of(f"collate[{name!r}]", choice, _MODES)]
        modes[name] = _mode_for(columns[name], mode)
    return modes


def _mode_for(column: Column, mode: int) -> int:
    """Scalars are stacked, or padded and masked where some frames lack them."""
    if column.shape or mode == STACK:
        return mode
    return PAD if None in column.shapes else STACK


def _companions(columns: Mapping[str, Column], modes: Mapping[str, int]) -> dict[str, list[str]]:
    companions: dict[str, list[str]] = {}
    for name, column in columns.items():
        if modes[name] != STACK:
            key = f"{column.axis or name}_{'ptr' if modes[name] == PACK else 'mask'}"
            if key in columns:
                raise ValueError(
                    f"Collating {name!r} adds {key!r}, but the dataset has a field of that name. "
                    "Leave that field out, or give collate as a dict by field."
                )
            companions.setdefault(key, []).append(name)
    return companions
