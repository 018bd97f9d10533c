"""An array of blocks as a source of frames."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.blocks.layout import TileLayout, split_axes
from framefeed.formats.blocks.reader import TileReader
from framefeed.formats.blocks.waves import ReaderMember
from framefeed.formats.boxes import Boxes, frames_as_boxes
from framefeed.formats.decoders import ArrayDecoder, BlockSharing
from framefeed.jit.records import AXIS
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import BlockDecoder


class _TileReaderFactory(NamedTuple):
    """The `BlockLayout` of a `BlockSource`. Sources with equal ones share a `TileReader`."""

    layout: TileLayout

    @property
    def bitshuffled_bytes(self) -> int:
        """The size of an element if bitshuffle with LZ4 is the only codec, and otherwise 0."""
        codecs = self.layout.codecs
        return codecs[0].itemsize if [codec.name for codec in codecs] == ["bitshuffle+lz4"] else 0

    def reader(self, sources: Sequence["BlockSource"], io: str, remote: RemoteReader) -> TileReader:
        """Return one reader for these sources. This lists their blocks."""
        return TileReader(self.layout, [source.member for source in sources], io, remote)


class BlockArrayDecoder(ArrayDecoder, BlockDecoder):
    """What the sources of an array's frames and of its boxes have in common."""

    member: ReaderMember
    frame_bytes: int

    @property
    def is_versioned(self) -> bool:
        """Whether its files are listed, and not looked for block by block. It lists the blocks."""
        return self.member.array.table().has_listed_files

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        return self._read_alone(frames, self.frame_bytes)


class BlockSource(BlockArrayDecoder):
    """The frames of an array in blocks, which the host reader decodes in place, on all threads.

    Args:
        array: The array's description.
        blocks: Its blocks. They are its storage, or for HDF5 a part of that.
        frame_ndim: The number of axes in one frame.
        frames_last: Whether the axes that count frames come last.
    """

    def __init__(
        self, array: StoredArray, blocks: BlockArray, frame_ndim: int, frames_last: bool
    ) -> None:
        self.array = array
        counting, layout = split_axes(blocks, frame_ndim, frames_last)
        self.frame_bytes = layout.frame_bytes
        self._counts = tuple(axis.side for axis in counting)
        self._together = tuple(min(axis.block, axis.side) for axis in counting)
        self._frames_last = frames_last
        self._factory = _TileReaderFactory(layout)
        storage = array.encoded or blocks
        require_written = partial(storage.require_written, array.name, self._counts, frames_last)
        axes = np.array(counting, AXIS)
        self.member = ReaderMember(blocks, axes, uuid.uuid4().bytes, require_written)

    @property
    def layout(self) -> _TileReaderFactory:
        """What makes a reader for this source and for those that are like it."""
        return self._factory

    def as_boxes(self) -> Boxes | None:
        """Return its frames as boxes, unless they are counted along the last axes."""
        return None if self._frames_last else frames_as_boxes(self.array.shape, len(self._counts))

    def block_sharing(self) -> BlockSharing | None:
        """Return how frames share blocks, unless each can be read without the rest of its block."""
        if self._factory.layout.is_narrow:
            return None
        return BlockSharing(self._counts, self._together, self.frame_bytes)
