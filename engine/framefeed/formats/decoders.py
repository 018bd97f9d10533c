"""The sources for stored arrays whose frames are not byte ranges, and are put together on the host.

`frame_runs`, in datasets/runs.py, picks one for an array:

- `DeflateSource`: the frames lie one after another, but in a compressed stream.
- `InterleavedSource`: each frame is spread over a file or stream, as in Fortran order.
- `StridedSource`: the array is in memory or mapped, and its frames are not contiguous.
- `SlicedSource`: only Python code can read the array.
- `RegroupedSource`: the array's values are cut into frames regardless of its axes.

Arrays in compressed blocks have a faster source, `BlockSource` in blocks/frames.py.
"""

import math
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.formats import block_cache
from framefeed.formats.arrays import Sliceable, Slicer, StoredArray, Strided
from framefeed.formats.blocks.array import block_grid
from framefeed.formats.boxes import Boxes
from framefeed.formats.zips import Deflated
from framefeed.routes.sources import BlockInfo, Decoder, Source
from framefeed.storage import paths
from framefeed.storage.file import File

_READ_BYTES = 4 << 20  # The most that is read at once, unless a frame or a block is larger.
_SKIPPED_BYTES = 8192  # Reading this much more costs about as much as another read.
_SLOW_FROM_BYTES = 1 << 20


class BlockSharing(NamedTuple):
    """How the frames of an array share the blocks that they are stored in."""

    counts: Shape
    """The axes that count frames."""
    together: Shape
    """The frames along each of those that lie in one block."""
    frame_bytes: int
    of_rows: bool = False
    """Whether these frames are the rows of a ragged array, whose own frames have several."""


class ArrayDecoder(Decoder):
    """A decoder of one stored array, which says what there is to know of its files."""

    array: StoredArray

    @property
    def name(self) -> str:
        """The array's name."""
        return self.array.name

    @property
    def is_remote(self) -> bool:
        """Whether the array is in another store than the file system."""
        return paths.is_remote(self.array.name)

    def backing_files(self) -> Iterable[File]:
        """Return the array's files."""
        return self.array.storage.backing_files()

    def block_info(self) -> BlockInfo | None:
        """Return how the array is stored in blocks."""
        return self.array.storage.block_info()

    def block_sharing(self) -> BlockSharing | None:
        """Return how frames share blocks, if it is known that they are stored in any."""
        return None

    def as_boxes(self) -> Boxes | None:
        """Return its frames as boxes with the same numbers, if smaller ones could be read."""
        return None

    def why_slow(self) -> str | None:
        """Return a warning, with its remedy, if the array's layout makes frames slow to read."""
        return None


class BoxDecoder(ArrayDecoder):
    """A decoder whose frames are the boxes of an array, by their numbers, each in C order."""

    boxes: Boxes

    def as_boxes(self) -> Boxes:
        """Return its boxes."""
        return self.boxes


def array_decoders(sources: Iterable[Source | None]) -> Iterator[ArrayDecoder]:
    """Yield those of the sources that decode a stored array."""
    return (source for source in sources if isinstance(source, ArrayDecoder))


@dataclass(frozen=True, eq=False)
class _FrameDecoder(ArrayDecoder):
    """An array seen as frames of shape `frame`, counted in C order along the axes `counts`."""

    array: StoredArray
    counts: Shape
    frame: Shape
    frames_last: bool
    """Whether the array's shape is `frame + counts`, and not `counts + frame`."""
    _cache_key: uuid.UUID = field(default_factory=uuid.uuid4)

    @property
    def frame_bytes(self) -> int:
        """The size of one decoded frame."""
        return math.prod(self.frame) * self.array.dtype.itemsize

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        return self.read(frames), np.arange(len(frames)) * self.frame_bytes

    @abstractmethod
    def read(self, frames: Ints) -> Array:
        """Return these sorted, distinct frames in one contiguous array."""

    def _spread_warning(self) -> str | None:
        """Return the warning for frames that are spread over the array, unless it is small."""
        if self.array.size * self.array.dtype.itemsize < _SLOW_FROM_BYTES or not self.frame:
            return None
        layout = "is in Fortran order" if self.array.fortran else "has its frames on the last axes"
        return (
            f"{self.name} {layout}, so each frame is spread over the whole file and slow to read. "
            "Use resident=True if it fits, or save it with frames first, in C order "
            "(np.ascontiguousarray)."
        )

    def _frames_first(self, values: Array) -> Array:
        """Return a view of the array, or of a part of it, with the counting axes in front."""
        if not self.frames_last:
            return values
        axes = len(self.counts)
        return np.moveaxis(values, range(-axes, 0), range(axes))

    def _unravel(self, frames: Ints) -> tuple[Ints, ...]:
        """Return the frames' indices along each counting axis."""
        return np.unravel_index(frames, self.counts) if self.counts else ()


class DeflateSource(_FrameDecoder):
    """Frames that lie one after another in a deflated stream. Its runs count in stored frames."""

    def read(self, frames: Ints) -> Array:
        out = np.empty((len(frames), self.frame_bytes), np.uint8)
        with byte_reader(self.array) as read_into:
            for start, stop in split_at(np.diff(frames) != 1):
                offset = self.array.offset + int(frames[start]) * self.frame_bytes
                read_into(offset, _as_bytes(out[start:stop]))
        return out

    def why_slow(self) -> str | None:
        """Return a warning if the stream is too large for the cache of decoded blocks."""
        return stream_warning(self.array)


def stream_warning(array: StoredArray) -> str | None:
    """Return the warning for an array in a deflated stream, unless the block cache can hold it."""
    if array.size * array.dtype.itemsize <= block_cache.CACHE_BYTES:
        return None
    return (
        f"{array.name} is compressed as one stream, so shuffled frames are slow to read. "
        "Use resident=True if it fits, or unpack it (unzip), or save it with np.save."
    )


class InterleavedSource(_FrameDecoder):
    """Bytes in which the frame number runs fastest: Fortran order, or frames on the last axes.

    They are a matrix with a row for each element of a frame, and a column for each frame.
    """

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        """Return the frames. An array that fits the block cache is transposed once, as a whole."""
        total = math.prod(self.counts)
        if total * self.frame_bytes > block_cache.MAX_WHOLE_BYTES:
            return super().decode(frames)
        check_files_unchanged(self.array)
        whole = block_cache.get_or_decode(self._cache_key, lambda: self.read(np.arange(total)))
        return whole, frames * self.frame_bytes

    def read(self, frames: Ints) -> Array:
        fortran = self.array.fortran
        columns = frames
        if fortran and len(self.counts) > 1:
            columns = np.ravel_multi_index(self._unravel(frames), self.counts, order="F")
        order = np.argsort(columns)
        matrix = self._read_columns(columns[order])
        out = np.empty((len(frames), *self.frame), self.array.dtype)
        if fortran:
            out[order] = matrix.reshape(*self.frame[::-1], len(frames)).T
        else:
            out[order] = np.moveaxis(matrix.reshape(*self.frame, len(frames)), -1, 0)
        return out

    def _read_columns(self, columns: Ints) -> Array:
        """Return these sorted columns of the stored matrix. Near ones share a read in each row."""
        array = self.array
        height, width = math.prod(self.frame), math.prod(self.counts)
        itemsize = array.dtype.itemsize
        row_bytes = width * itemsize
        out = np.empty((height, len(columns)), array.dtype)
        with byte_reader(array) as read_into:
            for start, stop in split_at(np.diff(columns * itemsize // _READ_BYTES) != 0):
                low, high = int(columns[start]), int(columns[stop - 1]) + 1
                rows_at_once = 1
                # Where little of a row would be skipped, one read takes many whole rows.
                if row_bytes <= min(_READ_BYTES, 2 * (high - low) * itemsize + _SKIPPED_BYTES):
                    low, high = 0, width
                    rows_at_once = _READ_BYTES // row_bytes
                buffer = np.empty((min(rows_at_once, height), high - low), array.dtype)
                picked = columns[start:stop] - low
                for row in range(0, height, rows_at_once):
                    part = buffer[: height - row]
                    read_into(array.offset + row * row_bytes + low * itemsize, _as_bytes(part))
                    out[row : row + rows_at_once, start:stop] = part[:, picked]
        return out

    def why_slow(self) -> str | None:
        """Return a warning, since every frame is spread over the array."""
        return self._spread_warning()


class StridedSource(_FrameDecoder):
    """The frames of a `Strided` array, which NumPy's indexing puts together."""

    def read(self, frames: Ints) -> Array:
        out = np.empty((len(frames), *self.frame), self.array.dtype)
        with cast(Strided, self.array.storage).reading() as values:
            out[...] = self._frames_first(values)[self._unravel(frames)]
        return out


class SlicedSource(_FrameDecoder):
    """The frames of a `Sliceable`. What is stored in blocks is read and cached by blocks."""

    @property
    def _sliceable(self) -> Sliceable:
        """The array's storage."""
        return cast(Sliceable, self.array.storage)

    def block_sharing(self) -> BlockSharing | None:
        """Return how frames share blocks, if the array's library tells their shape."""
        together = self._stored_together()
        return BlockSharing(self.counts, together, self.frame_bytes) if together else None

    def why_slow(self) -> str | None:
        """Return a warning if frames are on the last axes of an array that has no blocks."""
        is_spread = self.frames_last and self._sliceable.block_shape is None
        return self._spread_warning() if is_spread else None

    def _stored_together(self) -> Shape:
        """Return the frames along each counting axis that share a block; () if that is unknown."""
        block = self._sliceable.block_shape
        if block is None:
            return ()
        counting = block[len(self.frame) :] if self.frames_last else block[: len(self.counts)]
        return tuple(map(min, counting, self.counts))

    def _cached_together(self) -> Shape | None:
        """Return the frames along each counting axis to read and cache as one; None to cache none.

        That is all of a small array, or else those that share a block, if they fit the cache.
        """
        together = self._stored_together()
        if not together:
            return None
        if math.prod(self.counts) * self.frame_bytes <= _READ_BYTES:
            return self.counts
        frames = math.prod(together)
        fits = frames * self.frame_bytes <= block_cache.MAX_CACHED_BLOCK_BYTES
        return together if frames > 1 and fits else None

    def read(self, frames: Ints) -> Array:
        self._sliceable.require_written(self.name, self.counts, self.frames_last, frames)
        out = np.empty((len(frames), *self.frame), self.array.dtype)
        indices = self._unravel(frames)
        together = self._cached_together()
        with self._sliceable.opened() as slicer:
            if together:
                self._read_through_cache(slicer, together, indices, out)
            else:
                self._read_neighbours(slicer, frames, indices, out)
        return out

    def _read_neighbours(
        self, slicer: Slicer, frames: Ints, indices: tuple[Ints, ...], out: Array
    ) -> None:
        """Fill `out` with one read for each stretch of frames along the last counting axis."""
        breaks = np.diff(frames) != 1
        if indices:
            breaks |= indices[-1][1:] == 0
        for start, stop in split_at(breaks):
            ranges = [(int(axis[start]), int(axis[stop - 1]) + 1) for axis in indices]
            out[start:stop] = self._read_box(slicer, ranges).reshape(stop - start, *self.frame)

    def _read_through_cache(
        self, slicer: Slicer, together: Shape, indices: tuple[Ints, ...], out: Array
    ) -> None:
        """Fill `out` from cached boxes of frames, each of the shape `together`."""
        places, inside = np.divmod(np.transpose(indices), together)
        numbers = np.ravel_multi_index(tuple(places.T), block_grid(self.counts, together))
        order = np.argsort(numbers, kind="stable")
        for start, stop in split_at(np.diff(numbers[order]) != 0):
            in_box = order[start:stop]
            corner = places[in_box[0]] * together
            ends = np.minimum(corner + together, self.counts)
            ranges = list(zip(corner.tolist(), ends.tolist(), strict=True))
            read_box = partial(self._read_box, slicer, ranges)
            values = block_cache.get_or_decode((self._cache_key, *ranges), read_box)
            out[in_box] = values[tuple(inside[in_box].T)]

    def _read_box(self, slicer: Slicer, ranges: list[tuple[int, int]]) -> Array:
        """Return the frames in a range along each counting axis, with those axes first."""
        key = tuple(slice(start, stop) for start, stop in ranges)
        counts = tuple(stop - start for start, stop in ranges)
        if self.frames_last:
            key = (slice(None),) * len(self.frame) + key
            expected = (*self.frame, *counts)
        else:
            expected = (*counts, *self.frame)
        values = read_slices(self.array, slicer, key, expected)
        return np.ascontiguousarray(self._frames_first(values))


def read_slices(array: StoredArray, slicer: Slicer, key: tuple[slice, ...], shape: Shape) -> Array:
    """Return what an array's slicer gives for `key`, or refuse it unless it has this shape."""
    values = slicer(key)
    if values.shape != shape or not np.can_cast(values.dtype, array.dtype):
        raise DataError(
            f"{array.name} gave {values.dtype} of shape {values.shape} for the index {key}, but "
            f"{array.dtype} of shape {shape} was expected."
        )
    return values


@dataclass(frozen=True, eq=False)
class RegroupedSource(ArrayDecoder):
    """An array with no frame axis, decoded as the one frame of `whole` and then cut up."""

    array: StoredArray
    whole: Decoder
    frame_bytes: int

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        memory, offsets = self.whole.decode(np.zeros(1, np.int64))
        return memory, offsets[0] + frames * self.frame_bytes


def indexing_decoder(array: StoredArray, counts: Shape, frame: Shape, frames_last: bool) -> Decoder:
    """Return the decoder that indexes a `Strided` array or a `Sliceable`."""
    kind = StridedSource if isinstance(array.storage, Strided) else SlicedSource
    return kind(array, counts, frame, frames_last)


@contextmanager
def byte_reader(array: StoredArray) -> Iterator[Callable[[int, memoryview], None]]:
    """Provide a function that fills memory from an offset of the array's file or deflated stream.

    At the end, the file is checked to be unchanged.
    """
    try:
        file = array.file
        if file is None:
            yield cast(Deflated, array.storage).read_into
            return
        with file.open() as stream:

            def read_into(offset: int, memory: memoryview) -> None:
                stream.seek(offset)
                if stream.readinto(memory) != len(memory):  # type: ignore[attr-defined]
                    raise DataError(f"{file.name} ends before byte {offset + len(memory):,}.")

            yield read_into
    finally:
        check_files_unchanged(array)


def check_files_unchanged(array: StoredArray) -> None:
    """Raise unless what was read from the array's files is of the version that was opened."""
    for file in array.storage.backing_files():
        file.check_stream_unchanged()


def _as_bytes(array: Array) -> memoryview:
    """Return the memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def split_at(breaks: Array) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each part of a sequence.

    `breaks` says whether a part ends after each item but the last.
    """
    return pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1])
