"""Decoders: frames that have no extents are put together on the host."""

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.formats import cache
from framefeed.formats.arrays import ByteStore, StoredArray, Strided
from framefeed.formats.hdf5.array import Hdf5Array
from framefeed.formats.memory import lock_of, plain_array
from framefeed.read.sources import Decoder
from framefeed.read.stores import File

_READ_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class _Frames:
    """An array seen as frames of shape `frame`, counted in C order along the axes `counts`."""

    array: StoredArray
    counts: Shape
    frame: Shape
    frames_last: bool
    _key: uuid.UUID = field(default_factory=uuid.uuid4)

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame) * self.array.dtype.itemsize

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        return self.read(frames), np.arange(len(frames)) * self.frame_bytes

    def read(self, frames: Ints) -> Array:
        raise NotImplementedError


def _file_of(holder: Any) -> File:
    return holder.file if isinstance(holder, ByteStore) else holder


@contextmanager
def _byte_reader(holder: Any) -> Iterator[Callable[[Array, int], None]]:
    """A function that fills an array from an offset. The file is confirmed at the end."""
    file = _file_of(holder)
    try:
        if not isinstance(holder, File):
            yield lambda out, offset: holder.read_into(out.reshape(-1).view(np.uint8), offset)
            return
        with file.open() as stream:

            def read_into(out: Array, offset: int) -> None:
                stream.seek(offset)
                memory = out.reshape(-1).view(np.uint8).data
                if stream.readinto(memory) != out.nbytes:  # type: ignore[attr-defined]
                    raise DataError(f"{file.name} ends before byte {offset + out.nbytes:,}.")

            yield read_into
    finally:
        file.confirm_stream()


class Streamed(_Frames):
    """Frames that lie one after another in a byte store. Its runs count in stored frames."""

    def read(self, frames: Ints) -> Array:
        out = np.empty((len(frames), self.frame_bytes), np.uint8)
        with _byte_reader(self.array.holder) as read_into:
            for start, stop in _stretches(np.diff(frames) != 1):
                read_into(
                    out[start:stop], self.array.offset + int(frames[start]) * self.frame_bytes
                )
        return out


class Interleaved(_Frames):
    """Bytes in which the frame number runs fastest: Fortran order, or frames on the last axes."""

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        total = math.prod(self.counts)
        if total * self.frame_bytes > cache.BLOCK_BYTES:
            return super().decode(frames)
        _file_of(self.array.holder).confirm_stream()
        whole = cache.kept(self._key, lambda: self.read(np.arange(total)))
        return whole, frames * self.frame_bytes

    def read(self, frames: Ints) -> Array:
        array, total, elements = self.array, math.prod(self.counts), math.prod(self.frame)
        if array.fortran and len(self.counts) > 1:
            frames = np.ravel_multi_index(
                np.unravel_index(frames, self.counts), self.counts, order="F"
            )
        order = np.argsort(frames)
        frames, itemsize = frames[order], array.dtype.itemsize
        out = np.empty((elements, len(frames)), array.dtype)
        with _byte_reader(array.holder) as read_into:
            # The bytes are a matrix with a row for each element and a column for each frame.
            for start, stop in _stretches(np.diff(frames * itemsize // _READ_BYTES) != 0):
                low, high = int(frames[start]), int(frames[stop - 1]) + 1
                rows = 1
                if total * itemsize <= min(_READ_BYTES, 2 * (high - low) * itemsize + 8192):
                    low, high, rows = 0, total, _READ_BYTES // (total * itemsize)
                buffer, picked = (
                    np.empty((min(rows, elements), high - low), array.dtype),
                    frames[start:stop] - low,
                )
                for row in range(0, elements, rows):
                    part = buffer[: elements - row]
                    read_into(part, array.offset + (row * total + low) * itemsize)
                    out[row : row + rows, start:stop] = part[:, picked]
        result = np.empty((len(frames), *self.frame), array.dtype)
        shaped = out.reshape(*(self.frame[::-1] if array.fortran else self.frame), len(frames))
        result[order] = shaped.T if array.fortran else np.moveaxis(shaped, -1, 0)
        return result


class Indexed(_Frames):
    """Anything with array indexing. What it stores in chunks is read by whole chunks, and
    cached."""

    @property
    def shared(self) -> Shape:
        """The frames along each counting axis that are stored together; () if that is unknown."""
        chunks = getattr(self.array.holder, "chunks", None)
        if not isinstance(chunks, tuple) or not all(
            isinstance(n, int | np.integer) for n in chunks
        ):
            return ()
        block = chunks[len(self.frame) :] if self.frames_last else chunks[: len(self.counts)]
        return tuple(map(min, block, self.counts))

    @property
    def block(self) -> Shape | None:
        """The frames along each counting axis that are read together, if they fit the cache."""
        if not self.shared:
            return None
        whole = math.prod(self.counts) * self.frame_bytes <= _READ_BYTES
        block = self.counts if whole else self.shared
        fits = math.prod(block) * self.frame_bytes <= cache.BLOCK_BYTES
        return block if fits and (whole or math.prod(block) > 1) else None

    def read(self, frames: Ints) -> Array:
        holder: Any = self.array.holder
        out = np.empty((len(frames), *self.frame), self.array.dtype)
        where = np.unravel_index(frames, self.counts) if self.counts else ()
        if isinstance(holder, Strided):
            out[...] = self._frames_first(holder.memory.array, len(self.counts))[where]
            return out
        with ExitStack() as stack:
            getters: list[Any] = []

            def fetch(ranges: list[tuple[int, int]]) -> Array:
                if not getters:
                    lazy = isinstance(holder, Hdf5Array)
                    getters.append(stack.enter_context(holder.opened()) if lazy else self._index)
                return self._slab(getters[0], ranges)

            if (block := self.block) is not None and self.counts:
                self._read_blocks(block, where, fetch, out)
            else:
                breaks = (np.diff(frames) != 1) | (where[-1][1:] == 0 if where else False)
                for start, stop in _stretches(breaks):
                    ranges = [(int(axis[start]), int(axis[stop - 1]) + 1) for axis in where]
                    out[start:stop] = fetch(ranges).reshape(stop - start, *self.frame)
        if isinstance(holder, Hdf5Array):
            holder.confirm()
        return out

    def _index(self, key: Any) -> Array:
        """Values of a user's object, copied under its lock because it may reuse its array."""
        holder: Any = self.array.holder
        with lock_of(holder):
            return plain_array(holder[key], self.name)[0].copy()

    def _read_blocks(self, block: Shape, where: tuple[Ints, ...], fetch: Any, out: Array) -> None:
        grid = [-(-count // side) for count, side in zip(self.counts, block, strict=True)]
        ids = np.ravel_multi_index([w // side for w, side in zip(where, block, strict=True)], grid)
        order = np.argsort(ids, kind="stable")
        for start, stop in _stretches(np.diff(ids[order]) != 0):
            members = order[start:stop]
            corner = [
                int(w[members[0]]) // side * side for w, side in zip(where, block, strict=True)
            ]
            ranges = [
                (c, min(c + n, most)) for c, n, most in zip(corner, block, self.counts, strict=True)
            ]
            values = cache.kept((self._key, *corner), partial(fetch, ranges))
            out[members] = values[tuple(w[members] - c for w, c in zip(where, corner, strict=True))]

    def _slab(self, get: Any, ranges: list[tuple[int, int]]) -> Array:
        """The frames in a range along each counting axis, with those axes first."""
        key, rest = tuple(slice(*span) for span in ranges), (slice(None),) * len(self.frame)
        key = (*rest, *key) if self.frames_last else key
        values = get(key[0] if len(key) == 1 else key)
        counts = tuple(stop - start for start, stop in ranges)
        expected = (*self.frame, *counts) if self.frames_last else (*counts, *self.frame)
        if values.shape != expected or not np.can_cast(values.dtype, self.array.dtype):
            raise DataError(
                f"{self.name} gave {values.dtype} of shape {values.shape} for the index {key}, but "
                f"{self.array.dtype} of shape {expected} was expected."
            )
        return np.ascontiguousarray(self._frames_first(values, len(ranges)))

    def _frames_first(self, values: Array, axes: int) -> Array:
        return np.moveaxis(values, range(-axes, 0), range(axes)) if self.frames_last else values


@dataclass(frozen=True, eq=False)
class Regrouped:
    """An array with no frame axis, decoded as the one frame of `whole` and then cut up."""

    whole: Decoder
    frame_bytes: int

    @property
    def name(self) -> str:
        return self.whole.name

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        memory, offsets = self.whole.decode(np.zeros(1, np.int64))
        return memory, offsets[0] + frames * self.frame_bytes


def _stretches(breaks: Array) -> Iterator[tuple[int, int]]:
    """The half-open stretches of a sequence, given whether it breaks after each item but the
    last."""
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1]
    return zip(edges, edges[1:], strict=False)
