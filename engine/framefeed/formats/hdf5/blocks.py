"""A chunked HDF5 dataset as blocks: its filters as codecs, and its index as a listing.

`h5py_internals` imports h5py, so it is imported here only once a dataset is at hand.
"""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape, address_of
from framefeed.formats.blocks.array import MAX_BLOCK_BYTES, BlockArray, BlockListing
from framefeed.formats.blocks.codecs import Codec, CodecName, codec_steps
from framefeed.formats.hdf5.attributes import declares_fill_value, gives_own_fill
from framefeed.formats.hdf5.files import open_hdf5
from framefeed.formats.hdf5.library import H5Dataset, H5Properties, h5py
from framefeed.formats.hdf5.remote_index import BlockBTree, fetch_nodes, find_btree
from framefeed.jit.compiling import compile_kernel
from framefeed.jit.intrinsics import view
from framefeed.jit.records import int64_record, make_record
from framefeed.storage import paths
from framefeed.storage.file import File

_LEAST_HDF5 = 1, 14, 4
# Filters by their registered numbers.
_SHUFFLE, _BITSHUFFLE = 2, 32008
_PLAIN_FILTERS: dict[int, CodecName] = {
    1: "zlib",
    3: "fletcher32",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4 pieces",
    32015: "zstd",
}
_BITSHUFFLES: dict[int, CodecName] = {0: "bitshuffle", 2: "bitshuffle+lz4", 3: "bitshuffle+zstd"}
# Only patches get this. For whole frames, `Hdf5Array` can tell where the scan ended.
_UNWRITTEN_ADVICE = "Leave that part out with select; framefeed check lists what is missing."

_LISTING = int64_record(
    "rank",
    "axes",  # The address of the dataset's sides, followed by those of a block.
    "rows",  # The address of a row for each block: its number, offset, size and skipped filters.
    *("room", "count"),  # The rows that there are, and those that are filled.
)
"""What `_add_block` reads and writes while HDF5 walks the index."""


def describe_blocks(
    dataset: H5Dataset, name: str, file: File, shape: Shape, dtype: np.dtype[Any]
) -> BlockArray | None:
    """Describe a chunked dataset as blocks. Return None where only h5py can read it.

    `shape` includes the axes of an element.
    """
    # A writer in this process may hold blocks that are not in the file yet.
    if not dataset.chunks or dataset.file.mode != "r":
        return None
    settings = dataset.id.get_create_plist()
    block = dataset.chunks + shape[dataset.ndim :]
    codecs = _filters_as_codecs(settings)
    fill = _fill_value(dataset, settings, dtype)
    if codecs is None or fill is None or math.prod(block) * dtype.itemsize > MAX_BLOCK_BYTES:
        return None
    _require_right_offsets(name)
    if not _can_list_blocks(dataset, settings):
        return None
    btree = find_btree(dataset, file) if file.is_remote else None
    list_blocks = partial(_list_blocks, file, dataset.name, btree)
    advice = "" if declares_fill_value(dataset) else _UNWRITTEN_ADVICE
    return BlockArray(
        name, shape, dtype, block, codecs, list_blocks, fill=fill, unwritten_advice=advice
    )


def _filters_as_codecs(settings: H5Properties) -> tuple[Codec, ...] | None:
    """Return a codec for each of a dataset's filters, or None if one cannot be undone here."""
    codecs = []
    for code, _, given, _ in map(settings.get_filter, range(settings.get_nfilters())):
        options = (*given, 0, 0, 0, 0, 0)  # Those that are left out count as 0.
        if code in _PLAIN_FILTERS:
            codecs.append(Codec(_PLAIN_FILTERS[code]))
        elif code == _SHUFFLE and options[0]:
            codecs.append(Codec("shuffle", itemsize=options[0]))
        elif code == _BITSHUFFLE:
            itemsize, piece, compressor = options[2:5]  # They follow the filter's version.
            if not itemsize or compressor not in _BITSHUFFLES:
                return None
            codecs.append(Codec(_BITSHUFFLES[compressor], itemsize, piece=piece))
        else:
            return None
    try:
        codec_steps(codecs)
    except ImportError:
        return None
    return tuple(codecs)


def _fill_value(dataset: H5Dataset, settings: H5Properties, dtype: np.dtype[Any]) -> Any:
    """Return what h5py gives for unwritten blocks, or None if that is not a plain number."""
    if not gives_own_fill(settings):
        return 0
    return dataset.fillvalue if dataset.dtype == dtype else None


def _require_right_offsets(name: str) -> None:
    """Refuse an old HDF5, which lists no blocks or leaves a user block out of their offsets."""
    if h5py.version.hdf5_version_tuple < _LEAST_HDF5:
        raise ImportError(
            f"{name} is stored in blocks, which framefeed locates with HDF5 "
            f"{'.'.join(map(str, _LEAST_HDF5))} or later, but this h5py is built on HDF5 "
            f"{h5py.version.hdf5_version}. Install h5py from PyPI or conda-forge.",
            name="h5py",
        )


def _can_list_blocks(dataset: H5Dataset, settings: H5Properties) -> bool:
    """Return whether HDF5 can be asked for the dataset's blocks, and its answer would be right.

    It may have been told to leave edge blocks unfiltered, which no filter mask shows. And it lists
    wrong places from an extensible index, unless the first axis is the one that can grow.
    """
    from framefeed.formats.hdf5.h5py_internals import (
        can_list_blocks,
        has_extensible_index,
        has_unfiltered_edges,
    )

    if not can_list_blocks() or has_unfiltered_edges(settings):
        return False
    first_axis_grows = not dataset.maxshape[0]  # An unlimited side is None.
    return first_axis_grows or not has_extensible_index(dataset)


def _list_blocks(file: File, key: str, btree: BlockBTree | None) -> BlockListing:
    """Have HDF5 walk the dataset's index, with a compiled callback.

    h5py's `chunk_iter` would run Python for each block, which takes ten times as long.
    """
    from framefeed.formats.hdf5.h5py_internals import for_each_block

    try:
        with (
            paths.session_for_files(file),
            open_hdf5(file.name, fetch_nodes(btree, file) if btree else {}) as root,
        ):
            dataset = root[key]
            # These locals own the memory that the callback reaches through `listing`.
            axes = np.array([dataset.shape, dataset.chunks], np.int64)
            rows = np.empty((dataset.id.get_num_chunks(), 4), np.int64)
            listing = make_record(
                _LISTING,
                rank=dataset.ndim,
                axes=address_of(axes),
                rows=address_of(rows),
                room=len(rows),
            )
            for_each_block(dataset, _compile_callback().address, address_of(listing))
    finally:
        file.check_stream_unchanged()
    numbers, offsets, sizes, skipped = rows[: listing["count"][0]].T
    return BlockListing([file], numbers, offsets, sizes, skipped=skipped)


@cache  # The cache owns the compiled code.
def _compile_callback() -> Any:
    """Return `_add_block` as a C function."""
    return compile_kernel(_add_block, "", arguments=5)


def _add_block(corner: int, skipped: int, offset: int, size: int, data: int) -> int:
    """Add a block to the `_LISTING` at `data`, unless it is outside the dataset.

    HDF5 calls this for each block, with the address of its first indices as `corner`. It goes on
    after a result of 0, and fails after -1.
    """
    listing = view(data, 1, _LISTING)[0]
    axes = view(listing.axes, 2 * listing.rank, "int64")
    indices = view(corner, listing.rank, "int64")
    number = 0
    for i in range(listing.rank):
        side, block = axes[i], axes[listing.rank + i]
        if not 0 <= indices[i] < side:
            return 0
        number = number * -(-side // block) + indices[i] // block
    if listing.count == listing.room:
        return -1
    row = view(listing.rows + 32 * listing.count, 4, "int64")
    row[0] = number
    row[1] = offset
    row[2] = size
    row[3] = skipped & 0xFFFFFFFF  # It is a C unsigned, whose upper half is undefined.
    listing.count += 1
    return 0
