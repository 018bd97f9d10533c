"""The boxes of an array in blocks, as a source whose frames they are."""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.blocks.box_layout import BoxLayout
from framefeed.formats.blocks.box_reader import BoxReader
from framefeed.formats.blocks.frames import BlockArrayDecoder
from framefeed.formats.blocks.layout import block_axes
from framefeed.formats.blocks.waves import ReaderMember
from framefeed.formats.boxes import Boxes
from framefeed.formats.decoders import BoxDecoder
from framefeed.jit.records import AXIS
from framefeed.routes.remote import RemoteReader


class _BoxReaderFactory(NamedTuple):
    """The `BlockLayout` of a `BlockBoxSource`. Sources with equal ones share a `BoxReader`."""

    layout: BoxLayout

    @property
    def bitshuffled_bytes(self) -> int:
        """Always 0, so that boxes are decoded on the host."""
        return 0

    def reader(
        self, sources: Sequence["BlockBoxSource"], io: str, remote: RemoteReader
    ) -> BoxReader:
        """Return one reader for these sources. This lists their blocks."""
        members, boxes = [own.member for own in sources], [own.boxes for own in sources]
        return BoxReader(self.layout, members, boxes, io, remote)


class BlockBoxSource(BlockArrayDecoder, BoxDecoder):
    """The boxes of an array in blocks. A frame's number is that of its box.

    Args:
        array: The array's description.
        blocks: Its blocks. They are its storage, or for HDF5 a part of that.
        boxes: Where the boxes lie. None of them is empty.
    """

    def __init__(self, array: StoredArray, blocks: BlockArray, boxes: Boxes) -> None:
        self.array = array
        self.boxes = boxes
        self.frame_bytes = math.prod(boxes.shape) * blocks.dtype.itemsize
        self._factory = _BoxReaderFactory(BoxLayout.of(blocks, boxes))
        axes = np.array(block_axes(blocks), AXIS)
        require_written = partial(_require_written, blocks, boxes)
        self.member = ReaderMember(blocks, axes, uuid.uuid4().bytes, require_written)

    @property
    def layout(self) -> _BoxReaderFactory:
        """What makes a reader for this source and for those that are like it."""
        return self._factory


def _require_written(blocks: BlockArray, boxes: Boxes, numbers: Ints) -> None:
    """Refuse boxes that want an unwritten block, unless the array has a fill value."""
    if blocks.unwritten_advice:
        (corner,) = boxes.corners.at(numbers[:1]).tolist()
        raise DataError(
            f"The patch at {tuple(corner)} of {blocks.name} reaches into a block that was never "
            f"written, and the file declares no fill value. {blocks.unwritten_advice}"
        )
