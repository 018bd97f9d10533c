"""Where the values of one HDF5 dataset are."""

from typing import Any

import numpy as np

from framefeed.base.dtypes import INTEGERS, Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import MAX_AXES, StoredArray, require_shape
from framefeed.formats.hdf5.array import Hdf5Array
from framefeed.formats.hdf5.blocks import blocks_of
from framefeed.formats.hdf5.files import h5py, require_filters
from framefeed.formats.hdf5.parts import Parts, external_storage
from framefeed.formats.hdf5.virtual import spans_of
from framefeed.read import paths
from framefeed.read.stores import File

_MATLAB_TYPES = {"single": "float32", "logical": "uint8", "char": "uint16"}


def element_of(dataset: Any) -> tuple[Shape, np.dtype[Any]]:
    """The axes and type of one element, which in HDF5 may itself be an array."""
    model = np.empty(0, dataset.dtype)
    shape, dtype = model.shape[1:], model.dtype
    # MATLAB stores complex numbers as records of two floats.
    if dtype.names == ("real", "imag") and dtype[0].kind == "f" and dtype[0].itemsize in (4, 8):
        if dtype == np.dtype([("real", dtype[0]), ("imag", dtype[0])]):
            return shape, np.dtype(f"{dtype[0].str[0]}c{dtype.itemsize}")
    return shape, dtype


def describe(dataset: Any, name: str, file: File) -> StoredArray:
    """Describe an h5py dataset that was reached through `file`."""
    if dataset.shape is None:
        raise DataError(f"{name} is an empty HDF5 dataset, with no shape.")
    element, dtype = element_of(dataset)
    shape = dataset.shape + element
    require_shape(name, shape)
    if dtype.kind == "u" and dataset.attrs.get("MATLAB_empty"):
        return _matlab_empty(dataset, name, file)
    if paths.absolute(dataset.file.filename) != file.name:
        file = File.at(dataset.file.filename)  # An external link.
    numbers = dtype.kind in "biufc" and _is_as_numpy(dataset)
    if numbers and (place := _plain_bytes(dataset, name, file)):
        return StoredArray(name, shape, dtype, *place)
    parts = Parts({file: None})
    mappings = parts.add(dataset, name)
    blocks = blocks_of(dataset, name, file, shape, dtype) if numbers else None
    spans = spans_of(dataset, mappings, describe) if numbers and mappings and not element else None
    if blocks is None and spans is None:
        require_filters(parts.filters, name)
    chunks = dataset.chunks and dataset.chunks + element
    holder = Hdf5Array(file, dataset.name, shape, dtype, chunks, parts, blocks, spans)
    return StoredArray(name, shape, dtype, holder)


def _is_as_numpy(dataset: Any) -> bool:
    """HDF5 has types, such as 12-bit integers, that h5py converts as it reads."""
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


def _plain_bytes(dataset: Any, name: str, file: File) -> tuple[File, int] | None:
    """The file and offset of values that lie together, as NumPy would store them."""
    if external := list(external_storage(dataset, name)):
        return external[0][:2] if len(external) == 1 else None
    offset, nbytes = dataset.id.get_offset(), dataset.size * dataset.dtype.itemsize
    if offset is None or dataset.id.get_storage_size() != nbytes:
        return None
    if offset + nbytes > file.size:
        raise DataError(
            f"{name} is truncated: it ends {offset + nbytes - file.size:,} bytes early."
        )
    return file, offset


def _matlab_empty(dataset: Any, name: str, file: File) -> StoredArray:
    """In place of an empty array's values MATLAB stores its shape, whose axes come reversed."""
    sides = dataset[()].ravel().tolist() if dataset.size <= MAX_AXES else []
    shape = tuple(sides[::-1]) if 0 in sides else (0,)
    require_shape(name, shape)
    kind = np.asarray(dataset.attrs.get("MATLAB_class", ""), "U").item()
    dtype = kind if kind in INTEGERS else _MATLAB_TYPES.get(kind, "float64")
    return StoredArray(name, shape, np.dtype(dtype), file)
