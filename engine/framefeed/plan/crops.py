"""Reading less of a frame whose first stage looks at only a window of it, as after `ff.Crop`.

The run then names just the window's bytes or blocks, and the stage takes those for the whole frame.
A batch spec does this, and not the dataset, whose stored frames are what a saved state knows it by.
Frames stay whole wherever that is about as cheap, since neighbouring ones then share a read.
"""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from framefeed.base.dtypes import carrier_dtype
from framefeed.formats.arrays import StoredArray
from framefeed.formats.box_sources import box_source, compiled_blocks
from framefeed.formats.boxes import BoxAxis, Boxes, CornerGrid
from framefeed.formats.decoders import ArrayDecoder
from framefeed.formats.spans.layout import DISTANT, NEARBY, span_layout
from framefeed.formats.spans.source import SpanSource
from framefeed.ops.stages import Bins, Image, Recipe
from framefeed.plan.column import Column
from framefeed.routes.sources import BlockDecoder, Source
from framefeed.storage.file import File

# What a read costs, as so many bytes more.
_READ_BYTES = 4 << 10
_REQUEST_BYTES = 128 << 10
_LEAST_SAVED_READS = 2  # Narrowing has to save the cost of so many.
# The most that a window may cost, as a share of what would be read without it.
_MOST_OF_EXTENT = 1 / 2
_MOST_GATHERED = 1 / 4
_MOST_OF_BLOCKS = 1 / 2  # Whole frames are decoded with less copying.
_MOST_OF_GPU_BLOCKS = 1 / 8  # A GPU decodes these too, but only for whole frames.


class _Window(NamedTuple):
    """The part of each stored plane that is read."""

    rows: range
    columns: range


class _Cropped(NamedTuple):
    """The frames of a recipe whose first stage reads only a window of each plane."""

    image: Image
    height: int
    width: int
    window: _Window

    @property
    def shape(self) -> tuple[int, int, int]:
        """The planes of a stored frame, and their height and width."""
        return math.prod(self.image.planes), self.height, self.width


def narrow_crops(column: Column) -> Column:
    """Return a column with the same values, whose runs read no more than pays."""
    cropped = {n: own for n, recipe in enumerate(column.recipes) if (own := _cropped(recipe))}
    if not cropped:
        return column
    runs = column.runs.copy()
    sources, recipes = list(column.sources), list(column.recipes)
    recipe_ids: dict[tuple[int, _Window], int] = {}
    windows: dict[tuple[int, str], _Window | None] = {}
    pair_numbers = runs["recipe"] * len(sources) + runs["source"]
    pairs, pair_of_run = np.unique(pair_numbers, return_inverse=True)
    # For each pair: the new source and recipe, the bytes to skip and to read. Zeros change nothing.
    changes = np.zeros((len(pairs), 4), np.int64)
    for change, pair in zip(changes, pairs.tolist(), strict=True):
        recipe, source_id = divmod(pair, len(column.sources))
        source, frames = sources[source_id], cropped.get(recipe)
        if source is None or frames is None:
            continue
        narrowed: Source | None = None
        if isinstance(source, ArrayDecoder):
            window, narrowed = _narrow_decoder(source, frames)
        else:
            if (recipe, source.access) not in windows:  # There may be many thousands of files.
                windows[recipe, source.access] = _window_of_bytes(frames, source.access)
            window = windows[recipe, source.access]
        if window is None:
            continue
        itemsize, skipped = frames.image.source.size, 0
        if narrowed is None and _is_one_extent(frames, window):
            skipped = window.rows[0] * frames.width * itemsize
        else:
            source_id = len(sources)
            sources.append(narrowed or _windows_in_file(cast(File, source), frames, window))
        if (recipe, window) not in recipe_ids:
            recipe_ids[recipe, window] = len(recipes)
            recipes.append(_narrow_recipe(recipes[recipe], frames, window))
        nbytes = frames.shape[0] * len(window.rows) * len(window.columns) * itemsize
        change[:] = source_id, recipe_ids[recipe, window], skipped, nbytes
    if not changes.any():
        return column
    changed = changes[pair_of_run, 0] != 0
    new_source, new_recipe, more_offset, new_nbytes = changes[pair_of_run[changed]].T
    runs["source"][changed], runs["recipe"][changed] = new_source, new_recipe
    runs["offset"][changed] += more_offset
    runs["nbytes"][changed] = new_nbytes
    # What no run names any more would still be set up: a file's mappings, or a stage's operands.
    source_ids = np.union1d(runs["source"], [0])
    runs["source"] = np.searchsorted(source_ids, runs["source"])
    kept_recipes, runs["recipe"] = np.unique(runs["recipe"], return_inverse=True)
    return replace(
        column,
        runs=runs,
        sources=tuple(sources[number] for number in source_ids.tolist()),
        recipes=tuple(recipes[number] for number in kept_recipes.tolist()),
    )


def _cropped(recipe: Recipe) -> _Cropped | None:
    """Return the window that a recipe reads, or None if it reads whole frames."""
    image = recipe[0].image if isinstance(recipe[0], Bins) else recipe[0]
    if not isinstance(image, Image) or not 0 < math.prod(image.window) < image.plane_size:
        return None
    steps = [abs(stride) for stride in image.strides]
    width = max(steps)
    if width == 1 or not math.prod(image.planes):  # Then rows cannot be told from columns.
        return None
    reaches = ((side - 1) * step for side, step in zip(image.window, image.strides, strict=True))
    top, left = divmod(image.origin + sum(min(reach, 0) for reach in reaches), width)
    rows, columns = image.window if steps[0] == width else image.window[::-1]
    window = _Window(range(top, top + rows), range(left, left + columns))
    return _Cropped(image, image.plane_size // width, width, window)


def _narrow_recipe(recipe: Recipe, frames: _Cropped, window: _Window) -> Recipe:
    """Return the recipe for frames of which only `window` has been read."""
    image, width = frames.image, len(window.columns)
    row, column = divmod(image.origin, frames.width)
    down, across = (
        stride if abs(stride) == 1 else stride // frames.width * width for stride in image.strides
    )
    image = replace(
        image,
        plane_size=len(window.rows) * width,
        origin=(row - window.rows[0]) * width + column - window.columns[0],
        strides=(down, across),
    )
    first, *later = recipe
    return (replace(first, image=image) if isinstance(first, Bins) else image, *later)


def _is_one_extent(frames: _Cropped, window: _Window) -> bool:
    """Return whether a window's bytes lie together, if the frame's do."""
    return frames.shape[0] == 1 and len(window.columns) == frames.width


def _window_of_bytes(frames: _Cropped, access: str) -> _Window | None:
    """Return what to read of frames that are one extent each, or None for all of it.

    The window's whole rows in a single plane are still one extent, which any route can fetch and a
    kernel can read in place. So the window alone, which has to be gathered, must save more.
    """
    if access not in ("file", "remote", "memory"):
        return None
    planes, height, width = frames.shape
    itemsize = frames.image.source.size
    read_bytes = _REQUEST_BYTES if access == "remote" else _READ_BYTES
    best, cost = None, planes * height * width * itemsize
    band = frames.window._replace(columns=range(width))
    candidates = [(band, _MOST_OF_EXTENT)] if planes == 1 else []
    if access != "memory":
        candidates.append((frames.window, _MOST_GATHERED))
    for window, most in candidates:
        axes = (BoxAxis(range(n), own, False) for n, own in _axes(frames, window))
        strides = height * width * itemsize, width * itemsize, itemsize
        bridging = DISTANT if access == "remote" else NEARBY
        layout = span_layout(tuple(axes), strides, itemsize, bridging)
        own_cost = layout.span_count * (layout.span_bytes + read_bytes) - read_bytes
        if own_cost <= most * cost and cost - own_cost >= _LEAST_SAVED_READS * read_bytes:
            best, cost = window, own_cost
    return best


def _axes(frames: _Cropped, window: _Window) -> list[tuple[int, range]]:
    """Return the length of each of a frame's three axes, with the entries that are read."""
    return list(zip(frames.shape, (range(frames.shape[0]), *window), strict=True))


def _windows_in_file(file: File, frames: _Cropped, window: _Window) -> SpanSource:
    """Return a source whose box `n` is the window of a frame that starts at the file's byte `n`.

    So a run keeps its offset and its stride. The array's frames overlap, by a negative gap.
    """
    dtype = carrier_dtype(frames.image.source.name)
    frame_bytes = math.prod(frames.shape) * dtype.itemsize
    count = file.size - frame_bytes + 1
    array = StoredArray(file.name, (count, *frames.shape), dtype, file, gap=1 - frame_bytes)
    axes = (BoxAxis(range(n), own, follows_corner=False) for n, own in _axes(frames, window))
    first_axis = BoxAxis(range(count), range(1), follows_corner=True)
    return SpanSource(array, Boxes(CornerGrid((count - 1,), (1,)), (first_axis, *axes)))


def _narrow_decoder(source: ArrayDecoder, frames: _Cropped) -> tuple[_Window | None, Source | None]:
    """Return what to read of a decoder's frames and the source of that, or None for both."""
    boxes = source.as_boxes()
    if boxes is None or boxes.shape[-2:] != frames.shape[1:]:
        return None, None
    window: _Window | None = frames.window
    if isinstance(source, SpanSource):
        member = source.member()
        if member.layout.is_one_extent:
            window = _window_of_bytes(frames, member.source.access)
    if window is None:
        return None, None
    planes = zip(boxes.axes[-2:], window, strict=True)
    last_two = (axis._replace(offsets=axis.offsets[own.start : own.stop]) for axis, own in planes)
    narrow = replace(boxes, axes=(*boxes.axes[:-2], *last_two))
    blocks = compiled_blocks(source.array)
    if blocks is not None:
        share = _blocks_touched(narrow, blocks.block) / _blocks_touched(boxes, blocks.block)
        on_gpu = cast(BlockDecoder, source).layout.bitshuffled_bytes
        if share > (_MOST_OF_GPU_BLOCKS if on_gpu else _MOST_OF_BLOCKS):
            return None, None
    return window, box_source(source.array, narrow)


def _blocks_touched(boxes: Boxes, block: tuple[int, ...]) -> float:
    """Return about how many blocks one plane of a box lies in."""
    count = 1.0
    for (picks, offsets, follows_corner), side in zip(boxes.axes[-2:], block[-2:], strict=True):
        low, high = sorted([picks[offsets[0]], picks[offsets[-1]]])
        count *= 1 + ((high - low) / side if follows_corner else high // side - low // side)
    return count
