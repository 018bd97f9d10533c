"""A virtual dataset as the blocks of its sources, so that boxes are cut from it without h5py.

That works if it joins its sources along the first axis, in whole *layers*: the blocks that have the
same place along that axis.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import MAX_BLOCK_BYTES, BlockArray, BlockListing
from framefeed.formats.blocks.layout import LEAST_NARROW_BYTES
from framefeed.formats.gapped import as_blocks
from framefeed.formats.hdf5.array import Hdf5Array, Spans
from framefeed.storage import paths


def with_source_blocks(array: StoredArray) -> StoredArray:
    """Describe a virtual dataset by the blocks of its sources if possible, or return the array."""
    spans = array.storage.spans if isinstance(array.storage, Hdf5Array) else None
    if spans is None or spans.lengths.sum() != array.size:
        return array
    # By identity, so that the blocks of a source with several mappings are listed once.
    by_id = {id(source): _source_blocks(source, array.shape[1:]) for source in spans.arrays}
    sources = [blocks for source in spans.arrays if (blocks := by_id[id(source)])]
    kinds = {(own.block, own.codecs, own.fill_bytes, own.unwritten_advice) for own in sources}
    if len(sources) < len(spans.arrays) or len(kinds) > 1:
        return array
    model = sources[0]
    layer_values = model.block[0] * math.prod(array.shape[1:])
    if (spans.starts % layer_values).any() or (spans.firsts % layer_values).any():
        return array
    listing = partial(_list_blocks, sources, spans, layer_values)
    blocks = replace(model, name=array.name, shape=array.shape, list_blocks=listing)
    return array._replace(storage=blocks)


def _source_blocks(source: StoredArray, entry: Shape) -> BlockArray | None:
    """Return a source as blocks, if it has the shape `entry`, or that after one more axis."""
    if entry not in (source.shape, source.shape[1:]):
        return None
    shape = (1, *entry) if source.shape == entry else source.shape
    if isinstance(source.storage, Hdf5Array) and (blocks := source.storage.blocks):
        return replace(blocks, shape=shape, block=(1, *blocks.block)[-len(shape) :])
    # Each entry of a contiguous source is listed as a block, so it must not be tiny.
    if not LEAST_NARROW_BYTES <= math.prod(entry) * source.dtype.itemsize <= MAX_BLOCK_BYTES:
        return None
    storage = as_blocks(source._replace(shape=shape)).storage
    assert isinstance(storage, BlockArray)
    return storage


def _list_blocks(sources: Sequence[BlockArray], spans: Spans, layer_values: int) -> BlockListing:
    """Return the blocks of each span, with the numbers that they have in the virtual dataset."""
    distinct = list(dict.fromkeys(sources))
    listed = paths.map_paths(BlockArray.table, distinct, lambda source: source.name)
    file_ids = {source: number for number, source in enumerate(distinct)}
    layer_blocks = math.prod(sources[0].grid[1:])
    # From values to blocks. Only the last span may end within a layer.
    in_values = np.stack([spans.starts, spans.firsts, spans.firsts + spans.lengths], axis=1)
    in_blocks = -(-in_values // layer_values) * layer_blocks
    pieces = []
    for source, (start, first, stop) in zip(spans.sources, in_blocks, strict=True):
        file_id = file_ids[sources[source]]
        table = listed[file_id]
        own = slice(*table.numbers.searchsorted([first, stop]))
        numbers = table.numbers[own] - first + start
        ids = np.full(len(numbers), file_id)
        pieces.append((numbers, table.offsets[own], table.sizes[own], ids, table.skipped[own]))
    files = [file for source in distinct for file in source.backing_files()]
    return BlockListing(files, *map(np.concatenate, zip(*pieces, strict=True)))
