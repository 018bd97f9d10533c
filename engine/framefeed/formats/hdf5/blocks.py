"""A chunked HDF5 dataset as blocks: its filters as codecs, and its index as a listing."""

import ctypes
import math
from functools import cache, partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape, address_of
from framefeed.formats.blocks import MAX_BLOCK_BYTES, BlockArray, Listing
from framefeed.formats.codecs import Codec, Name, steps_of
from framefeed.formats.hdf5.files import h5py, library, reading
from framefeed.formats.hdf5.remote_index import Index, index_of, nodes_of
from framefeed.jit.compiling import compile_kernel
from framefeed.jit.intrinsics import view
from framefeed.jit.records import filled, int64_record
from framefeed.read import paths
from framefeed.read.stores import File

_SHUFFLE, _BITSHUFFLE = 2, 32008
_EXTENSIBLE_ARRAY = 4
_LEAST_HDF5 = 1, 14, 4  # Earlier ones list no blocks, or leave a user block out of their offsets.
_NOTES = int64_record("rank", "axes", "rows", "room", "count")
_PLAIN_FILTERS: dict[int, Name] = {
    1: "zlib",
    3: "fletcher32",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4 pieces",
    32015: "zstd",
}
_BITSHUFFLES: dict[int, Name] = {0: "bitshuffle", 2: "bitshuffle+lz4", 3: "bitshuffle+zstd"}


def blocks_of(
    dataset: Any, name: str, file: File, shape: Shape, dtype: np.dtype[Any]
) -> BlockArray | None:
    """None where only h5py can read the dataset. `shape` includes the axes of an element."""
    # A writer in this process may hold blocks that are not in the file yet.
    if not dataset.chunks or dataset.file.mode != "r":
        return None
    if h5py.version.hdf5_version_tuple < _LEAST_HDF5:
        return None
    settings, block = dataset.id.get_create_plist(), dataset.chunks + shape[dataset.ndim :]
    codecs, fill = _codecs(settings), _fill(dataset, settings, dtype)
    if codecs is None or fill is None or _listing_misleads(dataset, settings):
        return None
    if math.prod(block) * dtype.itemsize > MAX_BLOCK_BYTES:
        return None
    index = None if paths.is_local(file.name) else index_of(dataset, file)
    listing = partial(_list_blocks, file, dataset.name, index)
    return BlockArray(name, shape, dtype, block, codecs, listing, fill=fill)


def _codecs(settings: Any) -> tuple[Codec, ...] | None:
    codecs = []
    for code, _, values, _ in map(settings.get_filter, range(settings.get_nfilters())):
        first, _, itemsize, piece, compressor = (*values, 0, 0, 0, 0, 0)[:5]
        if code in _PLAIN_FILTERS:
            codecs.append(Codec(_PLAIN_FILTERS[code]))
        elif code == _SHUFFLE and first:
            codecs.append(Codec("shuffle", first))
        elif code == _BITSHUFFLE and itemsize and compressor in _BITSHUFFLES:
            codecs.append(Codec(_BITSHUFFLES[compressor], itemsize, piece=piece))
        else:
            return None
    try:
        steps_of(codecs)
    except ImportError:
        return None
    return tuple(codecs)


def _fill(dataset: Any, settings: Any, dtype: np.dtype[Any]) -> Any:
    """What h5py gives for unwritten blocks, if that is a plain number."""
    if settings.fill_value_defined() != h5py.h5d.FILL_VALUE_USER_DEFINED:
        return 0
    if settings.get_fill_time() == h5py.h5d.FILL_TIME_NEVER:
        return 0
    return dataset.fillvalue if dataset.dtype == dtype else None


def _listing_misleads(dataset: Any, settings: Any) -> bool:
    """HDF5 may be told to leave edge blocks unfiltered, which no filter mask shows. And it lists
    wrong places from an extensible array, unless the first axis is the one that can grow."""
    options, index = ctypes.c_uint(), ctypes.c_int()
    _hdf5("H5Pget_chunk_opts", settings, ctypes.byref(options))
    _hdf5("H5Dget_chunk_index_type", dataset.id, ctypes.byref(index))
    return bool(options.value) or (index.value == _EXTENSIBLE_ARRAY and bool(dataset.maxshape[0]))


def _hdf5(function: str, identifier: Any, *arguments: Any) -> None:
    """Call a function of the HDF5 library that h5py uses, under h5py's lock."""
    with h5py._objects.phil:
        if library()[function](ctypes.c_int64(identifier.id), *arguments) < 0:
            raise OSError(f"{function} failed")


def _list_blocks(file: File, address: str, index: Index | None = None) -> Listing:
    """h5py's `chunk_iter` would run Python for each block, which takes ten times as long."""
    try:
        with (
            paths.reopening(file),
            reading(file.name, nodes_of(index, file) if index else {}) as handle,
        ):
            dataset = handle[address]
            axes = np.array([dataset.shape, dataset.chunks], np.int64)
            rows = np.empty((dataset.id.get_num_chunks(), 4), np.int64)
            notes = filled(_NOTES, rank=dataset.ndim, axes=address_of(axes), room=len(rows))
            notes["rows"] = address_of(rows)
            pointers = map(ctypes.c_void_p, (_compiled_note().address, address_of(notes)))
            _hdf5("H5Dchunk_iter", dataset.id, ctypes.c_int64(0), *pointers)
    finally:
        file.confirm_stream()
    numbers, offsets, sizes, skipped = rows[: notes["count"][0]].T
    return Listing([file], numbers, offsets, sizes, skipped=skipped)


@cache
def _compiled_note() -> Any:
    return compile_kernel(_note, "", arguments=5)


def _note(corner: int, skipped: int, offset: int, size: int, data: int) -> int:
    """HDF5 calls this for each block. Those outside the dataset are left out."""
    notes, number = view(data, 1, _NOTES)[0], 0
    axes, place = view(notes.axes, 2 * notes.rank, "int64"), view(corner, notes.rank, "int64")
    for i in range(notes.rank):
        side, block = axes[i], axes[notes.rank + i]
        if not 0 <= place[i] < side:
            return 0
        number = number * -(-side // block) + place[i] // block
    if notes.count == notes.room:
        return -1
    row = view(notes.rows + 32 * notes.count, 4, "int64")
    row[0], row[1], row[2], row[3] = number, offset, size, skipped & 0xFFFFFFFF
    notes.count += 1
    return 0
