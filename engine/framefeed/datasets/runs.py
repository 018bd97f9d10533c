"""The runs from which openers make columns: of constants, and of the frames of stored arrays.

This is where each kind of `ArrayStorage` gets the `Source` that its frames are read from.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, singledispatch
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cachetools
import numpy as np
from numpy.typing import ArrayLike

from framefeed.base.dtypes import Array, Element, Shape, carrier_dtype
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.datasets.contents import ATOM
from framefeed.formats.arrays import ArrayStorage, Sliceable, StoredArray, Strided
from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.blocks.frames import BlockSource
from framefeed.formats.box_sources import box_source
from framefeed.formats.boxes import Boxes
from framefeed.formats.decoders import (
    DeflateSource,
    InterleavedSource,
    RegroupedSource,
    array_decoders,
    indexing_decoder,
)
from framefeed.formats.gapped import as_blocks
from framefeed.formats.hdf5.array import Hdf5Array, Spans
from framefeed.formats.zips import Deflated
from framefeed.ops import Orient
from framefeed.ops.folding import append_op, with_unpacking
from framefeed.ops.stages import Recipe, Rows
from framefeed.plan.column import NO_AXIS, Axis, Column, Run, column_from_runs
from framefeed.routes.sources import Decoder, Memory
from framefeed.storage.file import File

_MOST_FORTRAN_LINES = 1 << 22  # Each is a run.
_NOTHING = np.empty(0)


class FrameAxes(NamedTuple):
    """How an array's axes are divided between those that count frames and those of one frame."""

    counts: Shape
    """The axes along which frames are counted, in C order."""
    frame: Shape
    frames_last: bool = False
    """Whether the counting axes come after the frame's in the array."""

    @property
    def total(self) -> int:
        """The number of frames."""
        return math.prod(self.counts)


@cache
def conversion_recipe(element: Element, dtype: str) -> Recipe:
    """Return the recipe that only converts stored elements to `dtype`. Callers share one object."""
    return (Rows(element, dtype),)


# Frames whose values are known without reading anything.


def empty_run(frames: int, shape: Shape | None, recipe: Recipe) -> Run:
    """Return a run of frames that have no bytes."""
    return Run(frames, _NOTHING, shape, recipe)


def absent_run(frames: int, dtype: str) -> Run:
    """Return a run of frames that lack a field."""
    return empty_run(frames, None, conversion_recipe(Element(dtype), dtype))


def constant_run(frames: int, value: ArrayLike, dtype: str) -> Run:
    """Return a run with the same number or array in every frame."""
    array = np.asarray(value, dtype)
    return Run(frames, array, array.shape, conversion_recipe(Element(dtype), dtype))


def filled_run(frames: int, shape: Shape, dtype: str, row: Any = 0) -> Run:
    """Return a run whose frames repeat one number, or one row, until they have their shape."""
    array = np.array(row, carrier_dtype(dtype), ndmin=1)
    return Run(frames, array, shape, _repeating_recipe(dtype, len(array)))


@cache
def _repeating_recipe(dtype: str, width: int) -> Recipe:
    """Return the recipe that fills a frame with copies of one row of `width` values."""
    return (Rows(Element(dtype), dtype, width, broadcast=True),)


def flag_column(flags: Sequence[Any], lengths: Sequence[int], dtype: str = "bool") -> Column:
    """Return a column with `flags[0]` in its first `lengths[0]` frames, and so on."""
    groups = groupby(zip(flags, lengths, strict=True), key=itemgetter(0))
    runs = (constant_run(sum(n for _, n in group), flag, dtype) for flag, group in groups)
    return column_from_runs(runs, axis=NO_AXIS)


def filled_column(
    atoms: Column, axis: Axis, shape: Shape, dtype: str, value: bool = False
) -> Column:
    """Return a column that holds `value` throughout, for the frames of the per-atom column `atoms`.

    `shape` is that of a frame or, if `axis` is `ATOM`, that of each atom's row.
    """
    counts = replace(atoms, index=None).rows(atoms.starts[:-1]).tolist()
    runs = (
        filled_run(frames, (count, *shape) if axis == ATOM else shape, dtype, value)
        for frames, count in zip(np.diff(atoms.starts).tolist(), counts, strict=True)
    )
    return column_from_runs(runs, index=atoms.index, axis=axis)


# The frames of stored arrays.


def decoded_run(frames: int, decoder: Decoder, shape: Shape, recipe: Recipe, nbytes: int) -> Run:
    """Return a run of a decoder's first `frames` frames, each of which decodes to `nbytes`."""
    return Run(frames, decoder, shape, recipe, offset=0, stride=1, nbytes=nbytes)


def frame_runs(array: StoredArray, axes: FrameAxes, recipe: Recipe) -> list[Run]:
    """Return the runs of an array's frames: by extent where that is possible, else by a decoder.

    Here and below, the recipe is given for the array's stored type. If the array is packed, its
    runs get a recipe that unpacks it first, so the one that is given should end in a type that
    holds its `value_type`.
    """
    runs = _stored_runs(array, axes, recipe)
    return runs if array.packing is None else [_unpacked(run, array) for run in runs]


def box_run(array: StoredArray, boxes: Boxes, recipe: Recipe) -> Run:
    """Return a run whose frames are the boxes of an array."""
    frames, nbytes = len(boxes.corners), math.prod(boxes.shape) * array.dtype.itemsize
    if not frames or not nbytes:
        return _unpacked(empty_run(frames, boxes.shape, recipe), array)
    source = box_source(array, boxes)
    return _unpacked(decoded_run(frames, source, boxes.shape, recipe, nbytes), array)


def value_recipe(array: StoredArray, dtype: str | None = None) -> Recipe:
    """Return the recipe to give for an array's values: as `dtype`, or else in their own type."""
    return conversion_recipe(array.element(), dtype or array.value_type())


def _unpacked(run: Run, array: StoredArray) -> Run:
    """Return a run of the array's stored numbers as one of its values."""
    packing = array.packing
    if packing is None:
        return run
    stored = Element(packing.stored, array.element().swapped)
    recipe = with_unpacking(run.recipe, stored, packing.work, run.nbytes // stored.size)
    return run._replace(recipe=recipe, packing=packing)


def _stored_runs(array: StoredArray, axes: FrameAxes, recipe: Recipe) -> list[Run]:
    """Return the runs of an array's frames, with no regard to its packing."""
    if not axes.total or not _frame_bytes(array, axes):
        return [empty_run(axes.total, axes.frame, recipe)]
    return _storage_runs(array.storage, array, axes, recipe)


def _frame_bytes(array: StoredArray, axes: FrameAxes) -> int:
    """Return the size of one frame, in its stored type."""
    return math.prod(axes.frame) * array.dtype.itemsize


def _array_run(
    make_decoder: Callable[[StoredArray, Shape, Shape, bool], Decoder],
    array: StoredArray,
    axes: FrameAxes,
    recipe: Recipe,
) -> Run:
    """Return one run of all the array's frames, from a decoder of formats/decoders.py."""
    decoder = make_decoder(array, axes.counts, axes.frame, axes.frames_last)
    return decoded_run(axes.total, decoder, axes.frame, recipe, _frame_bytes(array, axes))


@singledispatch
def _storage_runs(
    storage: ArrayStorage, array: StoredArray, axes: FrameAxes, recipe: Recipe
) -> list[Run]:
    """Return the runs of frames that are not empty, by the rule for the array's kind of storage.

    These are not methods of the storage, because formats/ knows nothing of runs and recipes.
    """
    raise NotImplementedError(f"{type(storage).__name__} has no rule in datasets/runs.py.")


@_storage_runs.register(File)
@_storage_runs.register(Deflated)
def _byte_runs(
    storage: File | Memory | Deflated, array: StoredArray, axes: FrameAxes, recipe: Recipe
) -> list[Run]:
    """Read each frame's bytes as one piece if they lie together, and otherwise gather them."""
    if array.gap and (axes.frames_last or not axes.counts):
        return _stored_runs(as_blocks(array), axes, recipe)
    counting_is_slowest = array.fortran == axes.frames_last
    if counting_is_slowest or (axes.total == 1 and not array.fortran):
        return _contiguous_runs(array, axes, recipe)
    return [_array_run(InterleavedSource, array, axes, recipe)]


@_storage_runs.register
def _memory_runs(storage: Memory, array: StoredArray, axes: FrameAxes, recipe: Recipe) -> list[Run]:
    """Read as from a file, but let NumPy gather frames that are on the last axes."""
    if axes.frames_last:
        return _stored_runs(array._replace(storage=Strided(storage)), axes, recipe)
    return _byte_runs(storage, array, axes, recipe)


@_storage_runs.register
def _indexed_runs(
    storage: Strided | Sliceable, array: StoredArray, axes: FrameAxes, recipe: Recipe
) -> list[Run]:
    """Get the frames by indexing the array."""
    return [_array_run(indexing_decoder, array, axes, recipe)]


@_storage_runs.register
def _block_runs(
    storage: BlockArray, array: StoredArray, axes: FrameAxes, recipe: Recipe
) -> list[Run]:
    """Fetch and decode the blocks that each frame lies in."""
    source = BlockSource(array, storage, len(axes.frame), axes.frames_last)
    return [decoded_run(axes.total, source, axes.frame, recipe, _frame_bytes(array, axes))]


@_storage_runs.register
def _hdf5_runs(
    storage: Hdf5Array, array: StoredArray, axes: FrameAxes, recipe: Recipe
) -> list[Run]:
    """Go round h5py where the blocks, or the datasets behind a virtual one, can be read here."""
    if storage.blocks is not None:
        return _block_runs(storage.blocks, array, axes, recipe)
    through_h5py = _array_run(indexing_decoder, array, axes, recipe)
    if storage.spans is not None and not axes.frames_last:
        return _virtual_runs(through_h5py, storage.spans, axes.frame)
    return [through_h5py]


def _virtual_runs(whole: Run, spans: Spans, frame: Shape) -> list[Run]:
    """Return runs from the datasets behind a virtual one, if it is made of their whole frames.

    `whole` is the virtual dataset as h5py reads it. It serves the frames that no span maps.
    """
    in_values = np.stack([spans.starts, spans.lengths, spans.firsts])
    in_frames, leftover = np.divmod(in_values, math.prod(frame))
    if leftover.any():
        return [whole]
    counts = [array.shape[: len(array.shape) - len(frame)] for array in spans.arrays]
    if any(array.shape != own + frame for array, own in zip(spans.arrays, counts, strict=True)):
        return [whole]
    behind = {  # By identity, so that an array which is listed twice stays one source.
        id(array): _stored_runs(array, FrameAxes(own, frame), whole.recipe)[0]
        for array, own in zip(spans.arrays, counts, strict=True)
    }
    runs, done = [], 0
    for source, (start, length, first) in zip(
        spans.sources.tolist(), in_frames.T.tolist(), strict=True
    ):
        if start > done:
            runs.append(whole._replace(frames=start - done, offset=done))
        run = behind[id(spans.arrays[source])]
        runs.append(run._replace(frames=length, offset=run.offset + first * run.stride))
        done = start + length
    if done < whole.frames:
        runs.append(whole._replace(frames=whole.frames - done, offset=done))
    return runs


def _contiguous_runs(array: StoredArray, axes: FrameAxes, recipe: Recipe) -> list[Run]:
    """Return the runs of frames whose bytes each lie together, in a file, memory or a stream."""
    nbytes = _frame_bytes(array, axes)
    source = array.byte_source
    if source is None:
        stream = DeflateSource(array, axes.counts, axes.frame, False)
        run = decoded_run(axes.total, stream, axes.frame, recipe, nbytes)
    elif array.gap and (per_entry := math.prod(axes.counts[1:])) > 1:
        # Frames are evenly spaced only within an entry of the first axis, so each is a run.
        stride = per_entry * nbytes + array.gap
        offsets = range(array.offset, array.offset + axes.counts[0] * stride, stride)
        return [Run(per_entry, source, axes.frame, recipe, at, nbytes, nbytes) for at in offsets]
    else:
        run = Run(axes.total, source, axes.frame, recipe, array.offset, nbytes + array.gap, nbytes)
    return _fortran_runs(array, axes, run) if array.fortran else [run]


def _fortran_runs(array: StoredArray, axes: FrameAxes, run: Run) -> list[Run]:
    """Put the frames of `run`, which are stored in Fortran order, and their values into C order.

    A kernel reorders the values. The frames along the last counting axis, called a *line*, are
    evenly spaced in the file, so each line becomes a run.
    """
    frame = axes.frame
    lines = math.prod(axes.counts[:-1])
    if lines > _MOST_FORTRAN_LINES or (len(frame) > 2 and math.prod(frame) >= 1 << 31):
        raise DataError(
            f"{array.name} has shape {array.shape} in Fortran order, where the limits are 2**22 "
            "lines of frames and 2**31 - 1 values in a volume. Save it in C order."
        )
    if len(frame) == 2:
        recipe, _ = append_op(Orient(transpose=True), run.recipe, frame[::-1])
        run = run._replace(recipe=recipe)
    elif len(frame) > 2:
        (rows,) = run.recipe
        assert isinstance(rows, Rows)
        run = run._replace(recipe=(replace(rows, width=1),), index_map=_fortran_map(frame))
    firsts = np.arange(lines).reshape(axes.counts[:-1], order="F").ravel().tolist()
    line = run._replace(frames=run.frames // lines, stride=lines * run.stride)
    return [line._replace(offset=run.offset + first * run.stride) for first in firsts]


@cachetools.cached(WeakValueDictionary())
def _fortran_map(frame: Shape) -> Array:
    """Return where each value of a frame is stored. The files that are being opened share one."""
    return np.arange(math.prod(frame), dtype=np.int32).reshape(frame, order="F").ravel()


def row_run(array: StoredArray, recipe: Recipe) -> Run:
    """Return one run whose frames are the entries of the array's first axis."""
    axes = FrameAxes(array.shape[:1], array.shape[1:])
    runs = frame_runs(array, axes, recipe)
    if len(runs) > 1:  # A virtual dataset, which only h5py reads as one.
        return _unpacked(_array_run(indexing_decoder, array, axes, recipe), array)
    return runs[0]


def reshaped_run(
    array: StoredArray,
    frames: int,
    shape: Shape,
    recipe: Recipe,
    index_map: Array | None = None,
    aux: int = 0,
) -> Run:
    """Return a run that cuts the array's values, in C order, into `frames` equal frames.

    The array may have any shape. The other arguments are the fields of the `Run`.
    """
    nbytes = array.size // frames * array.dtype.itemsize
    source = array.byte_source
    if source is not None and not array.fortran:
        run = Run(frames, source, shape, recipe, array.offset, nbytes, nbytes, index_map, aux)
        return _unpacked(run, array)
    if array.shape[:1] == (frames,):
        run = row_run(array, recipe)
    else:
        make_decoder = indexing_decoder if array.file is None else InterleavedSource
        whole = make_decoder(array, (), array.shape, False)
        run = decoded_run(frames, RegroupedSource(array, whole, nbytes), shape, recipe, nbytes)
        run = _unpacked(run, array)
    return run._replace(shape=shape, index_map=index_map, aux=aux)


def warn_if_slow(columns: Iterable[Column]) -> None:
    """Give one warning if any of these frames are slow to read."""
    for column in columns:
        for decoder in array_decoders(column.sources):
            if reason := decoder.why_slow():
                warn(reason)
                return
