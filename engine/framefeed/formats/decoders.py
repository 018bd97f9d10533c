"""Decoders: frames that have no extents are put together on the host."""

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.formats import cache
from framefeed.formats.arrays import Slicer, StoredArray, Strided
from framefeed.formats.blocks import grid_of
from framefeed.formats.deflated import Deflated
from framefeed.read.sources import Decoder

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


def _file_of(holder: Any) -> Any:
    return holder.file if isinstance(holder, Deflated) else holder


@contextmanager
def _byte_reader(holder: Any) -> Iterator[Callable[[int, memoryview], None]]:
    """A function that fills memory from an offset. The file is confirmed at the end."""

    def read_into(offset: int, memory: memoryview) -> None:
        stream.seek(offset)
        if stream.readinto(memory) != len(memory):
            raise DataError(f"{holder.name} ends before byte {offset + len(memory):,}.")

    try:
        if isinstance(holder, Deflated):
            yield holder.read_into
        else:
            with holder.open() as stream:
                yield read_into
    finally:
        _file_of(holder).confirm_stream()


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Streamed(_Frames):
    """Frames that lie one after another in a deflated stream. Its runs count in stored frames."""

    def read(self, frames: Ints) -> Array:
        out = np.empty((len(frames), self.frame_bytes), np.uint8)
        with _byte_reader(self.array.holder) as read_into:
            for start, stop in _stretches(np.diff(frames) != 1):
                offset = self.array.offset + int(frames[start]) * self.frame_bytes
                read_into(offset, _bytes_of(out[start:stop]))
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
            where = np.unravel_index(frames, self.counts)
            frames = np.ravel_multi_index(where, self.counts, order="F")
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
                buffer = np.empty((min(rows, elements), high - low), array.dtype)
                picked = frames[start:stop] - low
                for row in range(0, elements, rows):
                    part = buffer[: elements - row]
                    read_into(array.offset + (row * total + low) * itemsize, _bytes_of(part))
                    out[row : row + rows, start:stop] = part[:, picked]
        result = np.empty((len(frames), *self.frame), array.dtype)
        shaped = out.reshape(*(self.frame[::-1] if array.fortran else self.frame), len(frames))
        result[order] = shaped.T if array.fortran else np.moveaxis(shaped, -1, 0)
        return result


class Indexed(_Frames):
    """A `Strided` or `Sliceable` array. What is stored in blocks is read and cached by blocks."""

    @property
    def shared(self) -> Shape:
        """The frames along each counting axis that are stored together; () if that is unknown."""
        chunks = getattr(self.array.holder, "chunks", None)
        if chunks is None:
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
        with holder.opened() as slicer:
            if (block := self.block) is not None and self.counts:
                self._read_blocks(slicer, block, where, out)
                return out
            breaks = (np.diff(frames) != 1) | (where[-1][1:] == 0 if where else False)
            for start, stop in _stretches(breaks):
                ranges = [(int(axis[start]), int(axis[stop - 1]) + 1) for axis in where]
                out[start:stop] = self._slab(slicer, ranges).reshape(stop - start, *self.frame)
        return out

    def _read_blocks(
        self, slicer: Slicer, block: Shape, where: tuple[Ints, ...], out: Array
    ) -> None:
        places, inside = np.divmod(np.transpose(where), block)
        numbers = np.ravel_multi_index(tuple(places.T), grid_of(self.counts, block))
        order = np.argsort(numbers, kind="stable")
        for start, stop in _stretches(np.diff(numbers[order]) != 0):
            members = order[start:stop]
            corner = places[members[0]] * block
            ends = np.minimum(corner + block, self.counts)
            ranges = list(zip(corner.tolist(), ends.tolist(), strict=True))
            values = cache.kept((self._key, *ranges), partial(self._slab, slicer, ranges))
            out[members] = values[tuple(inside[members].T)]

    def _slab(self, slicer: Slicer, ranges: list[tuple[int, int]]) -> Array:
        """The frames in a range along each counting axis, with those axes first."""
        key, rest = tuple(slice(*span) for span in ranges), (slice(None),) * len(self.frame)
        key = (*rest, *key) if self.frames_last else key
        values = slicer(key)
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
