"""What there is to say about how an array's blocks are stored."""

from typing import NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks import BlockArray, OwnFiles
from framefeed.formats.hdf5.array import Hdf5Array
from framefeed.formats.hdf5.files import reading
from framefeed.read import paths


class Storage(NamedTuple):
    block: Shape
    codecs: tuple[str, ...]
    """In the order of writing."""
    stored_bytes: int
    decoded_bytes: int
    """Of the whole array."""


def storage_of(source: object) -> Storage | None:
    """Of a `StoredArray` or a column's source; None unless it has blocks. It may list them."""
    array = getattr(source, "array", source)
    if not isinstance(array, StoredArray):
        return None
    holder, nbytes = array.holder, array.size * array.dtype.itemsize
    if isinstance(holder, BlockArray):
        names = tuple(codec.name for codec in holder.codecs)
        files, sizes = holder.table().files, holder.table().sizes
        stored = sum(file.size for file in files) if isinstance(files, OwnFiles) else sizes.sum()
        return Storage(holder.block, names, int(stored), nbytes)
    if isinstance(holder, Hdf5Array) and holder.chunks:
        with paths.reopening(holder.file), reading(holder.file.name) as handle:
            stored = handle[holder.address].id.get_storage_size()
        return Storage(holder.chunks, tuple(holder.parts.filters.values()), stored, nbytes)
    return None
