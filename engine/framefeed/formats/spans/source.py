"""The boxes of an array of plain bytes, as a source of frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.formats.arrays import PlainBytes, StoredArray, Strided
from framefeed.formats.boxes import Boxes
from framefeed.formats.decoders import (
    ArrayDecoder,
    BoxDecoder,
    byte_reader,
    split_at,
    stream_warning,
)
from framefeed.formats.spans.layout import DISTANT, NEARBY, WHOLE, span_layout
from framefeed.formats.spans.reader import SpanMember, SpanReader, SpanTable
from framefeed.formats.zips import Deflated
from framefeed.jit.records import Records
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import Access, BlockDecoder, Source

_BRIDGING = {"file": NEARBY, "memory": NEARBY, "resident": WHOLE}


class _SpanReaderFactory(NamedTuple):
    """The `BlockLayout` of a `SpanSource`. Those whose bytes are fetched alike share a reader."""

    access: Access
    bitshuffled_bytes: int = 0

    def reader(self, sources: Sequence["SpanSource"], io: str, remote: RemoteReader) -> SpanReader:
        """Return one reader for these sources."""
        return SpanReader([source.member() for source in sources], io, remote)


@dataclass(frozen=True, eq=False)
class SpanSource(BoxDecoder, BlockDecoder):
    """The boxes of an array in a file, in memory, on the device or in a deflated stream."""

    array: StoredArray
    boxes: Boxes
    access = "gathered"

    @property
    def layout(self) -> _SpanReaderFactory:
        """What makes a reader for this source and for those that are like it."""
        return _SpanReaderFactory(self.plain_bytes().source.access)

    @property
    def is_remote(self) -> bool:
        """Whether its bytes are in another store than the file system."""
        return self.plain_bytes().source.is_remote

    @property
    def is_versioned(self) -> bool:
        """Whether its bytes can only change with the version of a file."""
        return self.plain_bytes().source.is_versioned

    def why_slow(self) -> str | None:
        """Return a warning if it is in a stream that is too large for the cache."""
        return stream_warning(self.array) if isinstance(self.array.storage, Deflated) else None

    def plain_bytes(self) -> PlainBytes:
        """Return where the array's values are. In a stream, its spans have no size yet."""
        array, storage = self.array, self.array.storage
        if isinstance(storage, Strided):
            return storage.plain_bytes()
        shape = array.shape
        inner = [shape[:axis] if array.fortran else shape[axis + 1 :] for axis in range(len(shape))]
        first, *others = (math.prod(sides) * array.dtype.itemsize for sides in inner)
        source = _StreamSpans(array, 0) if isinstance(storage, Deflated) else cast(Source, storage)
        return PlainBytes(source, array.offset, (first + array.gap, *others))

    def member(self) -> SpanMember:
        """Return what a reader has to know of it."""
        source, offset, strides = self.plain_bytes()
        bridging = _BRIDGING.get(source.access, DISTANT)
        layout = span_layout(self.boxes.axes, strides, self.array.dtype.itemsize, bridging)
        if isinstance(source, _StreamSpans):
            source = _StreamSpans(self.array, layout.span_bytes)
        return SpanMember(source, offset, layout, self.boxes.corners)

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        return self._read_alone(frames, math.prod(self.boxes.shape) * self.array.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class _StreamSpans(ArrayDecoder):
    """The spans of a deflated stream, each of which has its offset as its number."""

    array: StoredArray
    span_bytes: int

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        reads = list(split_at(np.diff(frames) > self.span_bytes + DISTANT.gap_bytes))
        sizes = [int(frames[stop - 1] - frames[start]) + self.span_bytes for start, stop in reads]
        memory, offsets = np.empty(sum(sizes), np.uint8), np.empty_like(frames)
        done = 0
        with byte_reader(self.array) as read_into:
            for (start, stop), size in zip(reads, sizes, strict=True):
                read_into(int(frames[start]), memory[done : done + size].data)
                offsets[start:stop] = done + frames[start:stop] - frames[start]
                done += size
        return memory, offsets


class BoxExtents:
    """Makes plain extents of those boxes that need no reader, so that any route can fetch them.

    Those are the boxes that are stored as they are delivered, such as windows of whole frames, and
    all boxes on the device, whose recipe gathers them from their first row on.

    Args:
        sources: Those of a batch spec, by id.

    Attributes:
        sources: The same, with what holds their bytes in the place of the sources of such boxes.
    """

    def __init__(self, sources: Sequence[Source | None]) -> None:
        members = {}
        for number, source in enumerate(sources):
            if isinstance(source, SpanSource):
                member = source.member()
                access = member.source.access
                if access == "resident" or (member.layout.is_one_extent and access != "decoded"):
                    members[number] = member
        self.sources = list(sources)
        self._table = None
        if members:
            ids: dict[Source, int] = {}  # Fields of one file get one id, so that their reads merge.
            for number, member in members.items():
                self.sources[number] = member.source
                ids.setdefault(member.source, number)
            listed = list(members.values())
            self._table = SpanTable(listed, [ids[member.source] for member in listed])
            self._member_by_source = np.full(len(sources), -1)
            self._member_by_source[list(members)] = range(len(members))

    def resolve(self, extents: Records) -> None:
        """Give each extent of such a box its source and its offset, in place of its number."""
        if self._table is not None:
            self._table.resolve(self._member_by_source, extents)
