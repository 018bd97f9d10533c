"""Where a Zarr array's blocks are: each in a file of its own, or in shards."""

import math
import posixpath
import re
from dataclasses import replace
from functools import partial

import numpy as np

from framefeed.base.dtypes import Array, Shape
from framefeed.base.errors import DataError
from framefeed.formats.blocks import WHOLE_FILE, Listing, OwnFiles, grid_of
from framefeed.formats.codecs import crc32c
from framefeed.formats.zarr.metadata import Metadata, Shards
from framefeed.formats.zarr.trees import Content, Folder, Tree, each_in
from framefeed.read import paths
from framefeed.read.stores import File

# Fewer files are quick to list. A larger grid is likely to be sparse, and its table would be large.
_UNLISTED_BLOCKS = range(20_000, 1 << 23)
_CHECKSUM_BYTES = 4
_UNWRITTEN = np.uint64(2**64 - 1)


def list_blocks(tree: Tree, key: str, metadata: Metadata, source: File) -> Listing:
    """The blocks of the array at `key`, unless `source`, which held its metadata, has changed."""
    source.confirm()
    grid = grid_of(metadata.shape, metadata.block)
    # In a bucket, looking for one file takes as long as listing a thousand.
    if isinstance(tree, Folder) and paths.is_local(tree.path) and not metadata.shards:
        if (count := math.prod(grid)) in _UNLISTED_BLOCKS:
            find, every = partial(_own_file, tree, key, metadata, grid, source), np.arange(count)
            return Listing(OwnFiles(count, find), every, 0, WHOLE_FILE, every)
    with paths.reopening(source):
        # An archive's directory is not kept beyond this call.
        contents = _contents(replace(tree), key, metadata, grid)
    files = list(dict.fromkeys(content.file for _, content in contents))
    ids = {file: number for number, file in enumerate(files)}
    if (shards := metadata.shards) is None:
        whole = [(_number(place, grid), c.offset, c.size, ids[c.file]) for place, c in contents]
        return Listing(files, *np.array(whole, np.int64).reshape(-1, 4).T)

    def rows_of(shard: tuple[Shape, Content]) -> Array:
        numbers, offsets, sizes = _in_shard(shard[1], shard[0], shards, grid)
        return np.stack([numbers, offsets, sizes, np.full(len(numbers), ids[shard[1].file])])

    rows = [np.empty((4, 0), np.int64), *each_in(tree, rows_of, contents)]
    return Listing(files, *np.concatenate(rows, axis=1))


def _own_file(
    tree: Folder, key: str, metadata: Metadata, grid: Shape, source: File, number: int
) -> File | None:
    place = tuple(map(int, np.unravel_index(number, grid)))
    if content := tree.content(posixpath.join(key, metadata.key(place))):
        return content.file
    source.confirm()  # A folder that is gone is not one of fill values.
    return None


def _number(place: Shape, grid: Shape) -> int:
    number = 0
    for index, side in zip(place, grid, strict=True):
        number = number * side + index
    return number


def _contents(tree: Tree, key: str, metadata: Metadata, grid: Shape) -> list[tuple[Shape, Content]]:
    """Each file that is there, with its place. An array that was shrunk may leave others behind."""
    grid = grid_of(grid, metadata.shards.blocks) if metadata.shards else grid
    places = {}
    for name in tree.keys_below(key, metadata.key(grid).count("/")):
        place = tuple(map(int, re.findall("[0-9]{1,18}", name)))[: len(grid)]
        inside = len(place) == len(grid) and all(map(int.__lt__, place, grid))
        if inside and metadata.key(place) == name:
            places[posixpath.join(key, name)] = place
    found = zip(places.values(), each_in(tree, tree.content, list(places)), strict=True)
    return [(place, content) for place, content in found if content]


def _in_shard(content: Content, place: Shape, shards: Shards, grid: Shape) -> tuple[Array, ...]:
    """The number, offset and size of each block that a shard holds of the array."""
    index = _index(content, shards).reshape(*shards.blocks, 2)
    numbers = np.zeros((), np.int64)
    for at, count, side in zip(place, shards.blocks, grid, strict=True):
        numbers = numbers[..., None] * side + np.arange(at * count, min((at + 1) * count, side))
    offsets, sizes = index[*map(slice, numbers.shape)].reshape(-1, 2).T
    written = (offsets != _UNWRITTEN) | (sizes != _UNWRITTEN)
    offsets, sizes = offsets[written], sizes[written]
    if ((offsets > content.size) | (sizes > content.size - offsets)).any():
        raise _damaged(content, "its index points past its end")
    return numbers.ravel()[written], content.offset + offsets.astype(int), sizes.astype(int)


def _index(content: Content, shards: Shards) -> Array:
    nbytes = 16 * math.prod(shards.blocks)
    stored_bytes = nbytes + _CHECKSUM_BYTES * shards.has_checksum
    if stored_bytes > content.size:
        raise _damaged(content, f"it is shorter than its index of {stored_bytes:,} bytes")
    stored = content.read(0 if shards.index_first else content.size - stored_bytes, stored_bytes)
    index, checksum = stored[:nbytes], int.from_bytes(stored[nbytes:], "little")
    if shards.has_checksum and crc32c(index) != checksum:
        raise _damaged(content, "the checksum of its index does not match")
    return np.frombuffer(index, shards.index_type).astype(np.uint64)


def _damaged(content: Content, cause: str) -> DataError:
    where = f" at byte {content.offset:,}" if content.offset else ""
    return DataError(f"The shard {content.file.name}{where} is truncated or damaged: {cause}.")
