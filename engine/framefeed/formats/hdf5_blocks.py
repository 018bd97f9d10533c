"""A chunked HDF5 dataset as blocks: its filters as codecs, and its index as a listing."""

import ctypes
import math
from array import array
from functools import cache, partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.formats.blocks import MAX_BLOCK_BYTES, BlockArray, Listing
from framefeed.formats.codecs import Codec, Name, steps_of
from framefeed.formats.hdf5_files import reading
from framefeed.read.stores import File

_SHUFFLE, _BITSHUFFLE = 2, 32008
_EXTENSIBLE_ARRAY = 4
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
    if not dataset.chunks or dataset.file.mode != "r" or not hasattr(dataset.id, "chunk_iter"):
        return None
    settings, block = dataset.id.get_create_plist(), dataset.chunks + shape[dataset.ndim :]
    codecs, fill = _codecs(settings), _fill(dataset, settings, dtype)
    if codecs is None or fill is None or _listing_misleads(dataset, settings):
        return None
    if math.prod(block) * dtype.itemsize > MAX_BLOCK_BYTES:
        return None
    listing = partial(_list_blocks, file, dataset.name)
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
    from h5py import h5d

    if settings.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return 0
    if settings.get_fill_time() == h5d.FILL_TIME_NEVER:
        return 0
    return dataset.fillvalue if dataset.dtype == dtype else None


def _listing_misleads(dataset: Any, settings: Any) -> bool:
    """HDF5 may be told to leave edge blocks unfiltered, which no filter mask shows. And it lists
    wrong places from an extensible array, unless the first axis is the one that can grow."""
    import h5py

    options, index = ctypes.c_uint(), ctypes.c_int()
    with h5py._objects.phil:  # HDF5 is not thread-safe, and h5py wraps neither function.
        _library().H5Pget_chunk_opts(ctypes.c_int64(settings.id), ctypes.byref(options))
        _library().H5Dget_chunk_index_type(ctypes.c_int64(dataset.id.id), ctypes.byref(index))
    return bool(options.value) or (index.value == _EXTENSIBLE_ARRAY and bool(dataset.maxshape[0]))


@cache
def _library() -> Any:
    import h5py

    return ctypes.PyDLL(h5py.defs.__file__)


def _list_blocks(file: File, address: str) -> Listing:
    corners, rest = array("Q"), array("Q")

    def note(block: Any) -> None:
        corners.extend(block[0])
        rest.extend(block[1:])

    try:
        with reading(file.name) as handle:
            dataset = handle[address]
            shape, block = dataset.shape, dataset.chunks
            dataset.id.chunk_iter(note)
    finally:
        file.confirm()
    places = np.frombuffer(corners, np.uint64).reshape(-1, len(shape))
    inside = (places < np.array(shape, np.uint64)).all(axis=1)
    grid = [-(-side // n) for side, n in zip(shape, block, strict=True)]
    numbers = np.ravel_multi_index(tuple((places[inside].astype(np.int64) // block).T), grid)
    skipped, offsets, sizes = np.frombuffer(rest, np.uint64).reshape(-1, 3)[inside].T
    return Listing([file], numbers, offsets, sizes, skipped=skipped)
