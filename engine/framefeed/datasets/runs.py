"""From an array and its frame axes to runs: by extent where that is possible, else by a decoder."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache as memoised
from weakref import WeakValueDictionary

import cachetools
import numpy as np

from framefeed.base.dtypes import Array, Element, Shape
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.formats import cache
from framefeed.formats.arrays import StoredArray, Strided
from framefeed.formats.blocks import BlockArray
from framefeed.formats.blocks.frames import Blocked
from framefeed.formats.decoders import Indexed, Interleaved, Regrouped, Streamed
from framefeed.formats.deflated import Deflated
from framefeed.formats.hdf5.array import Hdf5Array, Spans
from framefeed.ops import Orient
from framefeed.ops.fuse import fuse
from framefeed.ops.stages import Recipe, Rows
from framefeed.plan.column import Column, Run
from framefeed.read.sources import Memory, Source
from framefeed.read.stores import File

_SLOW_FROM_BYTES = 1 << 20
_MOST_FORTRAN_LINES = 1 << 22  # Each is a run.
_NOTHING = np.empty(0)


@memoised
def conversion(element: Element, dtype: str) -> Recipe:
    return (Rows(element, dtype),)


def absent_run(frames: int, dtype: str) -> Run:
    """Frames that lack a field."""
    return empty_run(frames, None, conversion(Element(dtype), dtype))


def empty_run(frames: int, shape: Shape | None, recipe: Recipe) -> Run:
    """Frames with nothing to read."""
    return Run(frames, _NOTHING, shape, recipe)


def frame_runs(
    array: StoredArray, counts: Shape, frame: Shape, frames_last: bool, recipe: Recipe
) -> list[Run]:
    """The frames of shape `frame`, counted in C order along the array's axes `counts`."""
    total, nbytes = math.prod(counts), math.prod(frame) * array.dtype.itemsize
    holder = array.holder
    if not total or not nbytes:
        return [empty_run(total, frame, recipe)]
    if isinstance(holder, Memory) and frames_last:
        array = array._replace(holder=Strided(holder))
    elif isinstance(holder, File | Memory | Deflated):
        if array.fortran == frames_last or (total == 1 and not array.fortran):
            return _contiguous_runs(array, counts, frame, recipe)
        return [
            Run(total, Interleaved(array, counts, frame, frames_last), frame, recipe, 0, 1, nbytes)
        ]
    run = Run(total, Indexed(array, counts, frame, frames_last), frame, recipe, 0, 1, nbytes)
    blocks, spans = (
        (holder.blocks, holder.spans) if isinstance(holder, Hdf5Array) else (holder, None)
    )
    if isinstance(blocks, BlockArray):
        return [run._replace(source=Blocked(array, blocks, len(frame), frames_last))]
    return _virtual_runs(run, spans, frame) if spans and not frames_last else [run]


def _virtual_runs(whole: Run, spans: Spans, frame: Shape) -> list[Run]:
    """Frames come from the datasets behind a virtual one, if it is made of whole frames of theirs.

    Those that it does not map are left to `whole`.
    """
    (starts, lengths, firsts), rest = np.divmod(spans[2:], math.prod(frame))
    counts = [array.shape[: len(array.shape) - len(frame)] for array in spans.arrays]
    if rest.any() or any(a.shape != c + frame for a, c in zip(spans.arrays, counts, strict=True)):
        return [whole]
    behind = {
        id(array): frame_runs(array, own, frame, False, whole.recipe)[0]
        for array, own in zip(spans.arrays, counts, strict=True)
    }
    runs, done = [], 0
    for source, start, length, first in np.stack(
        [spans.sources, starts, lengths, firsts], 1
    ).tolist():
        if start > done:
            runs.append(whole._replace(frames=start - done, offset=done))
        run, done = behind[id(spans.arrays[source])], start + length
        runs.append(run._replace(frames=length, offset=run.offset + first * run.stride))
    if done < whole.frames:
        runs.append(whole._replace(frames=whole.frames - done, offset=done))
    return runs


def _contiguous_runs(array: StoredArray, counts: Shape, frame: Shape, recipe: Recipe) -> list[Run]:
    """Each frame's bytes lie together. In Fortran order its axes, and the counting ones, are
    reversed."""
    nbytes = math.prod(frame) * array.dtype.itemsize
    source: Source
    if isinstance(array.holder, File | Memory):
        source, offset, stride = array.holder, array.offset, nbytes + array.gap
    else:
        source, offset, stride = Streamed(array, counts, frame, False), 0, 1
    run = Run(math.prod(counts), source, frame, recipe, offset, stride, nbytes)
    if not array.fortran:
        return [run]
    lines = math.prod(counts[:-1])
    if lines > _MOST_FORTRAN_LINES or (len(frame) > 2 and math.prod(frame) >= 1 << 31):
        raise DataError(
            f"{array.name} has shape {array.shape} in Fortran order, where the limits are 2**22 "
            "lines of frames and 2**31 - 1 values in a volume. Save it in C order."
        )
    if len(frame) == 2:
        run = run._replace(recipe=fuse(recipe, frame[::-1], Orient(transpose=True))[0])
    elif len(frame) > 2:
        (rows,) = recipe
        assert isinstance(rows, Rows)
        run = run._replace(recipe=(replace(rows, width=1),), index_map=_fortran_map(frame))
    firsts = np.arange(lines).reshape(counts[:-1], order="F").ravel().tolist()
    return [
        run._replace(
            frames=run.frames // lines, offset=offset + first * stride, stride=lines * stride
        )
        for first in firsts
    ]


@cachetools.cached(WeakValueDictionary())
def _fortran_map(frame: Shape) -> Array:
    """Where each value of a frame is stored. The files that are being opened share one."""
    return np.arange(math.prod(frame), dtype=np.int32).reshape(frame, order="F").ravel()


def row_run(array: StoredArray, recipe: Recipe) -> Run:
    """One run whose frames are the entries of the array's first axis."""
    counts, row = array.shape[:1], array.shape[1:]
    run, *others = frame_runs(array, counts, row, False, recipe)
    if others:  # A virtual dataset.
        return Run(counts[0], Indexed(array, counts, row, False), row, recipe, 0, 1, run.nbytes)
    return run


def reshaped_run(
    array: StoredArray,
    frames: int,
    shape: Shape,
    recipe: Recipe,
    index_map: Array | None = None,
    aux: int = 0,
) -> Run:
    """The array's values in C order, cut into `frames` equal frames, whatever its own shape."""
    nbytes, holder = array.size // frames * array.dtype.itemsize, array.holder
    if isinstance(holder, File | Memory) and not array.fortran:
        return Run(frames, holder, shape, recipe, array.offset, nbytes, nbytes, index_map, aux)
    if array.shape[:1] == (frames,):
        return row_run(array, recipe)._replace(shape=shape, index_map=index_map, aux=aux)
    kind = Interleaved if isinstance(holder, File) else Indexed
    regrouped = Regrouped(kind(array, (), array.shape, False), nbytes)
    return Run(frames, regrouped, shape, recipe, 0, 1, nbytes, index_map, aux)


def warn_if_slow(columns: Iterable[Column]) -> None:
    """Give one warning if any of these frames are slow to read."""
    for source in (source for column in columns for source in column.sources):
        if reason := _why_slow(source):
            warn(reason)
            return


def _why_slow(source: object) -> str | None:
    if not isinstance(source, Interleaved | Streamed | Indexed):
        return None
    nbytes = source.array.size * source.array.dtype.itemsize
    resident = "Use resident=True if it fits, or"
    holder = source.array.holder
    chunks = getattr(holder, "chunks", None)
    unchunked = source.frames_last and chunks is None and not isinstance(holder, Strided)
    spread = isinstance(source, Interleaved) or (isinstance(source, Indexed) and unchunked)
    if spread and nbytes >= _SLOW_FROM_BYTES and source.frame:
        layout = (
            "is in Fortran order" if source.array.fortran else "has its frames on the last axes"
        )
        return (
            f"{source.name} {layout}, so each frame is spread over the whole file and slow to "
            f"read. {resident} save it with frames first, in C order (np.ascontiguousarray)."
        )
    if isinstance(source, Streamed) and nbytes > cache.CACHE_BYTES:
        return (
            f"{source.name} is compressed as one stream, so shuffled frames are slow to read. "
            f"{resident} unpack it (unzip), or save it with np.save."
        )
    return None
