"""HDF5 datasets: contiguous ones by extent, the others through h5py."""

from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.base.dtypes import INTEGERS, Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import MAX_AXES, StoredArray, choose_member, require_shape
from framefeed.formats.hdf5_array import Hdf5Array
from framefeed.formats.hdf5_files import node_at, require_filters
from framefeed.formats.hdf5_files import reading as reading
from framefeed.formats.hdf5_parts import Parts, external_storage
from framefeed.read.stores import File, absolute

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MATLAB_TYPES = {"single": "float32", "logical": "uint8", "char": "uint16"}


def recognises(path: str, lead: bytes) -> bool:
    """The signature may follow a user block of any power of two, as in MATLAB's files."""
    file = File.at(path)
    with file.open() as stream:
        for at in (0, *(1 << bits for bits in range(9, file.size.bit_length()))):
            if stream.seek(at) == at and stream.read(8) == _SIGNATURE:
                return True
    return False


def arrays(path: str, member: str | None) -> list[StoredArray]:
    return [open_hdf5(path, member)]


def open_hdf5(path: str, member: str | None) -> StoredArray:
    """Describe the dataset at `member`, or the only array in or below that group."""
    import h5py

    file = File.at(path)
    with reading(path) as handle:
        address = "/" + (member or "").strip("/")
        node = node_at(handle, address)
        if not isinstance(node, h5py.Dataset):
            found = isinstance(node, h5py.Group)
            names = arrays_in(handle, address) if found else arrays_in(handle, "/", whole=False)
            address = choose_member(path, None if found else address, names)
            node = node_at(handle, address)
        return describe(node, f"{path}#{address}", file)


def arrays_in(handle: Any, address: str, whole: bool = True) -> dict[str, Shape]:
    """The shape of each array of numbers below a group, by address. Aliases are left out.

    With `whole`, an external link that leads nowhere is an error: it could have been the data.
    """
    import h5py

    group, links = handle[address], []
    group.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    shapes, seen = {}, set()
    for name, kind in links:
        inner = f"{address.rstrip('/')}/{name.decode(errors='replace')}"
        if kind == h5py.h5l.TYPE_SOFT or inner.startswith("/#"):  # MATLAB's own are in /#refs#.
            continue
        node = node_at(handle, inner) if whole else handle.get(inner)
        if isinstance(node, h5py.Dataset) and node.shape is not None and node not in seen:
            seen.add(node)
            with suppress(TypeError):  # h5py has no dtype for a few of HDF5's types.
                element, dtype = _element(node)
                if node.shape + element and dtype.kind in "biufc":
                    shapes[inner] = node.shape + element
    return shapes


def _element(dataset: Any) -> tuple[Shape, np.dtype[Any]]:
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
    element, dtype = _element(dataset)
    shape = dataset.shape + element
    require_shape(name, shape)
    if dtype.kind == "u" and dataset.attrs.get("MATLAB_empty"):
        return _matlab_empty(dataset, name, file)
    if absolute(dataset.file.filename) != file.name:
        file = File.at(dataset.file.filename)  # An external link.
    if dtype.kind in "biufc" and (place := _plain_bytes(dataset, name, file)):
        return StoredArray(name, shape, dtype, *place)
    parts = Parts({file: None})
    parts.add(dataset, name)
    require_filters(parts.filters, name)
    chunks = dataset.chunks and dataset.chunks + element
    return StoredArray(
        name, shape, dtype, Hdf5Array(file, dataset.name, shape, dtype, chunks, parts)
    )


def _plain_bytes(dataset: Any, name: str, file: File) -> tuple[File, int] | None:
    """The file and offset of values that lie together, as NumPy would store them."""
    import h5py

    # HDF5 has types, such as 12-bit integers, that h5py converts as it reads.
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return None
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
