"""Putting together the arrays that a format describes in pieces, or with other axes than theirs.

For frames it makes no difference that a TIFF's pages come as several stretches, or in one row. A
box reaches across pages, so it needs the array as the file means it, which has the `whole_shape`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray, BlockListing
from framefeed.storage.file import File

_STRIP_BYTES = 32 << 10  # Small, since a box needs few rows, but each block is listed.


def whole_arrays(arrays: Iterable[StoredArray]) -> Iterator[StoredArray]:
    """Yield the arrays, with the pieces of each joined into one that has its `whole_shape`."""
    pieces, size = [], 0
    for array in arrays:
        shape = array.shape if array.whole_shape is None else array.whole_shape
        pieces.append(array)
        size += array.size
        if size == math.prod(shape):
            yield array if shape == array.shape else _joined(pieces, shape)
            pieces, size = [], 0


def _joined(pieces: Sequence[StoredArray], shape: Shape) -> StoredArray:
    """Describe pieces, each a row of images, as one array of this shape."""
    first = pieces[0]
    if len(pieces) == 1 and first.is_contiguous:
        return first._replace(shape=shape)
    one_image = (1,) * (len(shape) - 2)
    if len(pieces) == 1 and isinstance(first.storage, BlockArray):
        blocks = replace(first.storage, shape=shape, block=one_image + first.storage.block[-2:])
    elif first.file is not None and all(piece.file is not None for piece in pieces):
        height, width = shape[-2:]
        rows = min(max(_STRIP_BYTES // (width * first.dtype.itemsize), 1), height)
        listing = partial(_list_strips, first.file, pieces, rows)
        block = (*one_image, rows, width)
        blocks = BlockArray(first.name, shape, first.dtype, block, (), listing, short_edges=True)
    else:
        raise DataError(
            f"The images of {first.name} are not all compressed and tiled alike, so boxes cannot "
            "be cut across them. Pass the array from tifffile.imread, or save that again."
        )
    return first._replace(shape=shape, storage=blocks, offset=0, gap=0)


def _list_strips(file: File, pieces: Sequence[StoredArray], rows: int) -> BlockListing:
    """Return where each strip of `rows` rows is, in pieces of plain images."""
    _, height, width = pieces[0].shape
    row_bytes = width * pieces[0].dtype.itemsize
    images = np.concatenate(
        [own.offset + np.arange(own.shape[0]) * (height * row_bytes + own.gap) for own in pieces]
    )
    tops = np.arange(0, height, rows)
    offsets = np.add.outer(images, tops * row_bytes).ravel()
    sizes = np.tile(np.minimum(height - tops, rows) * row_bytes, len(images))
    return BlockListing([file], np.arange(len(offsets)), offsets, sizes)
