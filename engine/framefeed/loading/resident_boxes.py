"""`resident=True` for patches: each array is held once, and boxes are gathered from it.

What a selection leaves of an array is loaded in C order, whatever its storage. It is read as
*slices*: boxes that follow each other in that order, and are small enough to pass through staging
memory. resident.py loads those like the frames of any column.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from framefeed.base.dtypes import Element, Shape
from framefeed.datasets.runs import decoded_run
from framefeed.formats.arrays import StoredArray
from framefeed.formats.box_sources import box_source, compiled_blocks
from framefeed.formats.boxes import BoxAxis, Boxes, CornerGrid
from framefeed.formats.decoders import BoxDecoder
from framefeed.formats.spans.source import SpanSource
from framefeed.ops.stages import BoxCopy, Recipe, Rows
from framefeed.plan.column import Column, Constants, Run, column_from_runs
from framefeed.routes.sources import Resident

_SLICE_BYTES = 32 << 20
_MOST_LAYER_BYTES = 1 << 30  # A slice may be this large, if that spares decoding blocks again.
_COPY_BYTES = (Rows(Element("uint8"), "uint8"),)


class HeldArrays:
    """The arrays that some columns' boxes are cut from, laid end to end.

    Args:
        columns: Any columns. Those that share an array and its selection share one copy.

    Attributes:
        slices: A column whose frames, end to end, are the bytes to hold; None if there are none.
    """

    def __init__(self, columns: Iterable[Column]) -> None:
        self._offsets: dict[object, int] = {}
        runs: list[Run] = []
        nbytes = 0
        for source in (source for column in columns for source in column.sources):
            if isinstance(source, BoxDecoder) and _key(source) not in self._offsets:
                self._offsets[_key(source)] = nbytes
                runs += _slice_runs(source.array, source.boxes)
                nbytes += math.prod(_selected_shape(source.boxes)) * source.array.dtype.itemsize
        self.slices = column_from_runs(runs) if runs else None

    def gathering(self, column: Column, owner: object, address: int) -> Column:
        """Return a column that takes its boxes from the copy at `address`, which `owner` keeps."""
        sources, runs, recipes = list(column.sources), column.runs.copy(), list(column.recipes)
        constants = Constants()
        patterns = np.zeros(len(sources), np.int64)
        for number, source in enumerate(sources):
            if isinstance(source, BoxDecoder):
                on_device = Resident(source.name, owner, address + self._offsets[_key(source)])
                sources[number] = held = _held_source(source, on_device)
                layout = held.member().layout
                if not layout.is_one_extent:
                    patterns[number] = len(column.constants) + constants.add(layout.rows)
        if not patterns.any():
            return replace(column, sources=tuple(sources))

        @cache
        def gathering_recipe(recipe: int, stored: str, count: int) -> int:
            recipes.append(_with_box_copy(column.recipes[recipe], BoxCopy(stored, count)))
            return len(recipes) - 1

        for run in np.flatnonzero(patterns[runs["source"]]).tolist():
            source_id, recipe = int(runs["source"][run]), int(runs["recipe"][run])
            source = sources[source_id]
            assert isinstance(source, BoxDecoder)
            stored, count = source.array.element().name, math.prod(source.boxes.shape)
            runs["recipe"][run] = gathering_recipe(recipe, stored, count)
            runs["index_map"][run] = patterns[source_id]
        return replace(
            column,
            sources=tuple(sources),
            runs=runs,
            recipes=tuple(recipes),
            constants=np.concatenate([column.constants, constants.block()]),
        )


def _key(source: BoxDecoder) -> object:
    """Return what sources have in common that need the same values held."""
    return id(source.array), tuple(axis.picks for axis in source.boxes.axes)


def _selected_shape(boxes: Boxes) -> Shape:
    """Return the shape of what the selection leaves of an array."""
    return tuple(len(axis.picks) for axis in boxes.axes)


def _held_source(source: BoxDecoder, on_device: Resident) -> SpanSource:
    """Return the source of the same boxes in the copy."""
    shape, array = _selected_shape(source.boxes), source.array
    held = StoredArray(array.name, shape, array.dtype, on_device, logical_dtype=array.logical_dtype)
    axes = (axis._replace(picks=range(len(axis.picks))) for axis in source.boxes.axes)
    return SpanSource(held, replace(source.boxes, axes=tuple(axes)))


def _with_box_copy(recipe: Recipe, box_copy: BoxCopy) -> Recipe:
    """Return a recipe that gathers its frame first. One that would only copy it is left out."""
    only_copies = recipe == (Rows(Element(box_copy.target), box_copy.target),)
    return (box_copy,) if only_copies else (box_copy, *recipe)


def _slice_runs(array: StoredArray, boxes: Boxes) -> Iterator[Run]:
    """Yield the runs of the slices of what the selection leaves of an array."""
    shape = _selected_shape(boxes)
    axis, depth = _slicing(array, shape)
    lines = math.prod(shape[:axis])
    whole, rest = divmod(shape[axis], depth)

    def line_of_slices(first: int, count: int, depth: int) -> Run:
        """Return the run of the first line's slices. Those of each later line follow in number."""
        picks = [own.picks for own in boxes.axes]
        picks[axis] = picks[axis][first:]
        sides = (*[1] * axis, depth, *shape[axis + 1 :])
        axes = tuple(BoxAxis(picks[n], range(side), n <= axis) for n, side in enumerate(sides))
        lasts = (*(side - 1 for side in shape[:axis]), (count - 1) * depth)
        source = box_source(array, Boxes(CornerGrid(lasts, sides[: axis + 1]), axes))
        nbytes = math.prod(sides) * array.dtype.itemsize
        return decoded_run(count, source, (nbytes,), _COPY_BYTES, nbytes)

    full = line_of_slices(0, whole, depth)
    if not rest:
        yield full._replace(frames=lines * whole)
        return
    last = line_of_slices(whole * depth, 1, rest)
    for line in range(lines):
        yield full._replace(offset=line * whole)
        yield last._replace(offset=line)


def _slicing(array: StoredArray, shape: Shape) -> tuple[int, int]:
    """Return the axis along which to cut slices, and the entries in each.

    They have one entry of each axis before that one, and all of those after it.
    """
    blocks = compiled_blocks(array)
    for axis, side in enumerate(shape):
        entry_bytes = math.prod(shape[axis + 1 :]) * array.dtype.itemsize
        depth = _SLICE_BYTES // entry_bytes
        if blocks is not None and blocks.block[axis] > 1:
            layers = max(depth // blocks.block[axis], 1)
            depth = min(layers * blocks.block[axis], _MOST_LAYER_BYTES // entry_bytes)
        if depth:
            return axis, min(depth, side)
    raise AssertionError("An entry of the last axis is one value.")
