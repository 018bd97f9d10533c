"""The source that the boxes of each kind of storage are read from."""

from framefeed.base.dtypes import Shape
from framefeed.formats.arrays import Sliceable, StoredArray
from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.blocks.box_source import BlockBoxSource
from framefeed.formats.boxes import Boxes
from framefeed.formats.decoders import BoxDecoder
from framefeed.formats.hdf5.array import Hdf5Array
from framefeed.formats.sliced_boxes import SlicedBoxSource
from framefeed.formats.spans.source import SpanSource


def box_source(array: StoredArray, boxes: Boxes) -> BoxDecoder:
    """Return the source whose frames are these boxes of an array. None of their axes is empty."""
    blocks = compiled_blocks(array)
    if blocks is not None:
        return BlockBoxSource(array, blocks, boxes)
    if isinstance(array.storage, Sliceable):
        return SlicedBoxSource(array, boxes)
    return SpanSource(array, boxes)


def compiled_blocks(array: StoredArray) -> BlockArray | None:
    """Return an array's blocks, if compiled code decodes them."""
    storage = array.storage
    if isinstance(storage, Hdf5Array):
        return storage.blocks
    return storage if isinstance(storage, BlockArray) else None


def decoded_block(array: StoredArray) -> Shape | None:
    """Return the shape of an array's blocks, unless it has none or they need no decoding."""
    if blocks := compiled_blocks(array):
        return blocks.block if blocks.codecs else None
    return array.storage.block_shape if isinstance(array.storage, Sliceable) else None
