"""A column: where each frame of one field is, and the recipe that turns it into values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from framefeed.base.buffers import require_memory
from framefeed.base.dtypes import Array, Element, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.jit.records import ALIGNMENT, CONSTANTS, RUN, Records
from framefeed.ops import Op
from framefeed.ops.fuse import MisfitError, cast, fuse
from framefeed.ops.stages import Recipe, Rows
from framefeed.plan.loops import find_runs
from framefeed.read.sources import Source

_Key = TypeVar("_Key")
_PIECE = 1 << 16


def pieces(frames: int) -> Iterator[Ints]:
    """The numbers of this many frames, a few at a time, so that a pass takes little memory."""
    return (np.arange(at, min(at + _PIECE, frames)) for at in range(0, frames, _PIECE))


def index_type(frames: int) -> type[np.signedinteger[Any]]:
    """The type of an index into this many stored frames."""
    return np.int32 if frames < 1 << 31 else np.int64


class Run(NamedTuple):
    """Consecutive frames that are stored alike."""

    frames: int
    source: Source | Array
    """A bare array is a constant: the bytes of every frame in the run."""
    shape: Shape | None
    """Of a frame after the recipe; None where the frames lack this field."""
    recipe: Recipe
    offset: int = 0
    stride: int = 0
    nbytes: int = 0
    index_map: Array | None = None
    aux: int = 0


@dataclass(frozen=True, eq=False)
class Column:
    """Frames as `RUN` records, whose ids index `sources`, `shapes` and `recipes`."""

    dtype: str
    starts: Ints
    """The first frame of each run, then the total."""
    runs: Records
    sources: tuple[Source | None, ...]
    """The first is None, and stands for `constants`."""
    shapes: tuple[Shape | None, ...]
    recipes: tuple[Recipe, ...]
    constants: Array
    index: Ints | None = None
    """The frame of the runs for each frame of the dataset, unless they are the same.

    It may be int32. Columns with the same frames share one, and whatever makes another keeps that.
    """
    axis: str | None = ""
    """The name of the first axis where fields share it (`atom`); None if it is never collated."""
    fill: int = 0
    shift_by: str | None = None
    """The field whose rows these values index, so that packing has to offset them."""
    ops: tuple[str, ...] = ()
    """What the user has asked for, in words."""
    ragged: bool = False
    """Whether it is cut by offsets, and so is packed and padded even where no lengths differ."""

    def __len__(self) -> int:
        return int(self.starts[-1]) if self.index is None else len(self.index)

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        """The frame shape, with None for each axis that varies."""
        shapes = [shape for shape in self.shapes if shape is not None]
        rank = max(map(len, shapes), default=0)
        if any(len(shape) != rank for shape in shapes):
            return (None,) * rank
        return tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))

    def run_of(self, frames: Ints) -> Ints:
        if self.index is None:
            return np.searchsorted(self.starts, frames, side="right") - 1
        stored = np.asarray(self.index[frames], np.int64)  # NumPy is slow on these, in no order.
        found = np.zeros(stored.shape, np.int64)
        find_runs(self.starts, stored.ravel(), found.ravel())
        return found

    def frames_by_run(self) -> Ints:
        """How many of the column's frames each run holds."""
        if self.index is None:
            return np.diff(self.starts)
        counts = np.zeros(len(self.runs), np.int64)
        for frames in pieces(len(self)):
            np.add.at(counts, self.run_of(frames), 1)
        return counts

    def rows(self, frames: Ints) -> Ints:
        """The length of each frame's first axis: 1 for a scalar, 0 where the value is missing."""
        lengths = np.array([0 if s is None else s[0] if s else 1 for s in self.shapes], np.int64)
        runs = np.minimum(self.run_of(frames), len(self.runs) - 1)
        rows: Ints = lengths[self.runs["shape"][runs]]
        return rows

    def offsets(self, frames: Ints) -> Ints:
        """Where each of these frames is in its source."""
        at, stored = self.run_of(frames), frames if self.index is None else self.index[frames]
        offsets: Ints = (
            self.runs["offset"][at] + (stored - self.starts[at]) * self.runs["stride"][at]
        )
        return offsets

    def is_never_zero(self) -> bool:
        """Whether it is known without reading that every frame holds a value other than zero."""
        pairs = np.unique(np.stack([self.runs["offset"], self.runs["nbytes"]], axis=1), axis=0)
        return self.sources == (None,) and all(self.constants[at : at + n].any() for at, n in pairs)

    def present(self) -> Array:
        """Whether each frame has a value."""
        shapes = self.runs["shape"][self.run_of(np.arange(len(self)))]
        present: Array = np.array([shape is not None for shape in self.shapes])[shapes]
        return present

    def source_name(self, run: int) -> str | None:
        source = self.sources[self.runs["source"][run]]
        return None if source is None else source.name

    def transformed(self, op: Op, field: str) -> "Column":
        kinds = self.runs["recipe"] * len(self.shapes) + self.runs["shape"]
        kinds, inverse = np.unique(kinds, return_inverse=True)
        pairs = np.stack(np.divmod(kinds, len(self.shapes)), axis=1)
        recipes: dict[Recipe, int] = {}
        shapes: dict[Shape | None, int] = {}
        absent, dtype, axis = [], self.dtype, self.axis
        for pair, (recipe_id, shape_id) in enumerate(pairs):
            shape = self.shapes[shape_id]
            if shape is None:
                absent.append(pair)
                continue
            try:
                recipe, shape = fuse(self.recipes[recipe_id], shape, op)
            except MisfitError as reason:
                name = self.source_name(int(np.argmax(inverse == pair)))
                raise DataError(
                    f"{op} does not fit field {field!r}{f' of {name}' if name else ''}, whose "
                    f"frames have shape {shape} at that point: {reason}."
                ) from None
            dtype = recipe[-1].target
            if axis and shape[:1] != (self.shapes[shape_id] or ())[:1]:
                axis = ""  # Its rows no longer match those of the fields that it shared them with.
            pairs[pair] = _id(recipes, recipe), _id(shapes, shape)
        # A subset keeps the shapes of the frames that it left out, unless the op cannot take them.
        for shape_id in np.setdiff1d(range(len(self.shapes)), self.runs["shape"]).tolist():
            with suppress(MisfitError):
                if (shape := self.shapes[shape_id]) is not None:
                    recipe, shape = fuse((Rows(Element(self.dtype), self.dtype),), shape, op)
                    dtype = recipe[-1].target
                _id(shapes, shape)
        for pair in absent:
            pairs[pair] = _id(recipes, cast(self.recipes[pairs[pair, 0]], dtype)), _id(shapes, None)
        runs = self.runs.copy()
        runs["recipe"], runs["shape"] = pairs[inverse].T
        return replace(
            self, dtype=dtype, axis=axis, runs=runs, recipes=tuple(recipes), shapes=tuple(shapes)
        )


class Constants:
    """Gathers small arrays into one block, each distinct content once. Offset 0 is never used."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._block = bytearray(ALIGNMENT)

    def add(self, array: Array) -> int:
        content = array.tobytes()
        if content not in self._offsets:
            self._offsets[content] = len(self._block)
            self._block += content + bytes(-len(content) % ALIGNMENT)
        return self._offsets[content]

    def block(self) -> Array:
        return np.frombuffer(self._block, np.uint8).copy()


def _id(ids: dict[_Key, int], key: _Key) -> int:
    return ids.setdefault(key, len(ids))


def column_of(runs: Iterable[Run], **options: Any) -> Column:
    """A column of at least one run. Empty runs count only where there is no other kind."""
    runs = list(runs)
    runs = [run for run in runs if run.frames] or runs[:1]
    sources: dict[Source | None, int] = {None: CONSTANTS}
    shapes: dict[Shape | None, int] = {}
    recipes: dict[Recipe, int] = {}
    constants = Constants()
    records = []
    seen: dict[int, int] = {}  # Hashing a recipe is slow, and most runs share a few objects.
    for run in runs:
        if isinstance(run.source, np.ndarray):
            extent = CONSTANTS, constants.add(run.source), run.source.nbytes
        else:
            extent = _id(sources, run.source), run.offset, run.nbytes
        index_map = 0 if run.index_map is None else constants.add(run.index_map)
        if (recipe := seen.get(id(run.recipe))) is None:
            recipe = seen[id(run.recipe)] = _id(recipes, run.recipe)
        records.append((*extent, run.stride, _id(shapes, run.shape), recipe, index_map, run.aux))
    return Column(
        runs[0].recipe[-1].target,
        np.cumsum([0, *(run.frames for run in runs)], dtype=np.int64),
        np.array(records, RUN),
        tuple(sources),
        tuple(shapes),
        tuple(recipes),
        constants.block(),
        **options,
    )


class Merged(NamedTuple):
    """The runs of several columns, with their ids pointing into shared lists."""

    runs: Records
    sources: tuple[Source | None, ...]
    shapes: tuple[Shape | None, ...]
    constants: Array


def merge(columns: Sequence[Column], recipe_ids: Sequence[Sequence[int]]) -> Merged:
    """Stack the columns' runs. `recipe_ids` gives the new id of each column's recipes."""
    sources: dict[Source | None, int] = {None: CONSTANTS}
    shapes: dict[Shape | None, int] = {}
    constants = Constants()
    blocks = []
    for column, recipes in zip(columns, recipe_ids, strict=True):
        runs = column.runs.copy()
        start = constants.add(column.constants)
        runs["offset"][runs["source"] == CONSTANTS] += start
        runs["index_map"][runs["index_map"] != 0] += start
        for member, ids in (
            ("source", [_id(sources, source) for source in column.sources]),
            ("shape", [_id(shapes, shape) for shape in column.shapes]),
            ("recipe", recipes),
        ):
            runs[member] = np.array(ids, np.int64)[runs[member]]
        blocks.append(runs)
    return Merged(np.concatenate(blocks), tuple(sources), tuple(shapes), constants.block())


def join(columns: Sequence[Column]) -> Column:
    """Columns of one type, end to end."""
    return _join(columns, {})


def join_fields(fields: Mapping[_Key, Sequence[Column]]) -> dict[_Key, Column]:
    """Join each field's columns. Fields that share an index in every member go on sharing one."""
    indices: dict[object, Ints] = {}
    return {key: _join(columns, indices) for key, columns in fields.items()}


def _join(columns: Sequence[Column], indices: dict[object, Ints]) -> Column:
    columns = [column for column in columns if len(column)] or columns[:1]
    if len(columns) == 1:
        return columns[0]
    recipes: dict[Recipe, int] = {}
    merged = merge(columns, [[_id(recipes, r) for r in column.recipes] for column in columns])
    if sum(int(column.starts[-1]) for column in columns) >= 1 << 63:
        raise DataError("These fields are too large to join: the limit is 2**63 stored frames.")
    bases = np.cumsum([0, *(column.starts[-1] for column in columns)])
    placed = list(zip(columns, bases, strict=False))
    index = None
    if any(column.index is not None for column in columns):
        key = tuple((id(column.index), int(column.starts[-1])) for column in columns)
        if key not in indices:
            indices[key] = _joined_index(columns, bases)
        index = indices[key]
    starts = np.concatenate([*(base + column.starts[:-1] for column, base in placed), bases[-1:]])
    ops = columns[0].ops if len({c.ops for c in columns}) == 1 else ("ops that differ by part",)
    first = replace(columns[0], ops=ops, ragged=any(column.ragged for column in columns))
    return replace(first, starts=starts, recipes=tuple(recipes), index=index, **merged._asdict())


def _joined_index(columns: Sequence[Column], bases: Ints) -> Ints:
    ends = np.cumsum([len(column) for column in columns])
    require_memory(8 * int(ends[-1]), "Joining these subsets")
    index: Ints = np.empty(ends[-1], index_type(bases[-1]))
    for column, base, own in zip(columns, bases, np.split(index, ends[:-1]), strict=False):
        own[:] = np.arange(len(column)) if column.index is None else column.index
        own += base
    return index
