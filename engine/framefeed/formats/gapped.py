"""Arrays with a gap after each entry of their first axis, such as NetCDF's record variables."""

import math
from functools import partial

import numpy as np

from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray, BlockListing
from framefeed.storage.file import File


def as_blocks(array: StoredArray) -> StoredArray:
    """Describe an array with gaps as one in blocks, with an uncompressed block for each entry.

    A frame that spans several entries is no extent, but the reader of blocks can gather it.
    """
    assert array.file is not None
    entries, *entry = array.shape
    nbytes = math.prod(entry) * array.dtype.itemsize
    listing = partial(_list_entries, array.file, entries, array.offset, nbytes, array.gap)
    blocks = BlockArray(array.name, array.shape, array.dtype, (1, *entry), (), listing)
    return array._replace(storage=blocks, offset=0, gap=0)


def _list_entries(file: File, entries: int, offset: int, nbytes: int, gap: int) -> BlockListing:
    """Return where each entry is."""
    numbers = np.arange(entries)
    return BlockListing([file], numbers, offset + numbers * (nbytes + gap), nbytes)
