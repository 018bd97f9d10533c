"""HDF5 datasets: contiguous ones by extent, the others through h5py."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray, blames_content, choose_member, require_shape
from framefeed.read.stores import File, absolute

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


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


@contextmanager
def reading(path: str) -> Iterator[Any]:
    """An open h5py file. HDF5's complaints about its content become DataErrors."""
    import h5py  # Not at the top: it is slow to import, and most runs need none of it.

    try:
        with h5py.File(path, "r") as handle:
            yield handle
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        if not blames_content(error):
            raise
        raise DataError(f"{path} is a truncated, damaged or locked HDF5 file ({error}).") from None


def open_hdf5(path: str, member: str | None) -> StoredArray:
    """Describe the dataset at `member`, or the only array in or below that group."""
    import h5py

    file = File.at(path)
    with reading(path) as handle:
        address = "/" + (member or "").strip("/")
        node = _node(handle, address)
        if not isinstance(node, h5py.Dataset):
            found = isinstance(node, h5py.Group)
            names = arrays_in(handle, address if found else "/")
            address = choose_member(path, None if found else address, names)
            node = _node(handle, address)
        return describe(node, f"{path}#{address}", file)


def _node(handle: Any, address: str) -> Any:
    """What is at an address, or None."""
    import h5py

    # HDF5 would read only as far as a NUL, and h5py takes no surrogates.
    if re.search("[\0\ud800-\udfff]", address):
        return None
    node = handle.get(address)
    link = handle.get(address, getlink=True) if node is None and address in handle else None
    if isinstance(link, h5py.ExternalLink):
        reason = f"{handle.filename}#{address} links to {link.path} in a file that lacks it"
        raise FileNotFoundError(errno.ENOENT, f"{reason} or is missing", link.filename)
    return node


def arrays_in(handle: Any, address: str) -> dict[str, Shape]:
    """The shape of each array of numbers below a group, by address. Aliases are left out."""
    import h5py

    group, links = handle[address], []
    group.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    shapes, seen = {}, set()
    for name, kind in links:
        inner = f"{address.rstrip('/')}/{name.decode(errors='replace')}"
        if kind == h5py.h5l.TYPE_SOFT or inner.startswith("/#"):  # MATLAB's own are in /#refs#.
            continue
        node = handle.get(inner)
        if isinstance(node, h5py.Dataset) and node.shape and node not in seen:
            seen.add(node)
            with suppress(TypeError):  # h5py has no dtype for a few of HDF5's types.
                if _dtype(node).kind in "biufc":
                    shapes[inner] = node.shape
    return shapes


def _dtype(dataset: Any) -> np.dtype[Any]:
    """MATLAB stores complex numbers as records of two floats."""
    dtype: np.dtype[Any] = dataset.dtype
    if dtype.names == ("real", "imag") and dtype[0].kind == "f" and dtype[0].itemsize in (4, 8):
        if dtype == np.dtype([("real", dtype[0]), ("imag", dtype[0])]):
            return np.dtype(f"{dtype[0].str[0]}c{dtype.itemsize}")
    return dtype


def describe(dataset: Any, name: str, file: File) -> StoredArray:
    """Describe an h5py dataset that was reached through `file`."""
    import h5py

    shape, dtype = dataset.shape, _dtype(dataset)
    if shape is None:
        raise DataError(f"{name} is an empty HDF5 dataset, with no shape.")
    require_shape(name, shape)
    if absolute(dataset.file.filename) != file.name:
        file = File.at(dataset.file.filename)  # An external link.
    offset = dataset.id.get_offset()
    # HDF5 has types, such as 12-bit integers, that h5py converts as it reads.
    plain = dtype.kind in "biufc" and dataset.id.get_type() == h5py.h5t.py_create(
        dataset.dtype, logical=True
    )
    nbytes = dataset.size * dtype.itemsize
    if offset is not None and plain and dataset.id.get_storage_size() == nbytes:
        if offset + nbytes > file.size:
            raise DataError(
                f"{name} is truncated: it ends {offset + nbytes - file.size:,} bytes early."
            )
        return StoredArray(name, shape, dtype, file, offset)
    _require_filters(dataset, name)
    parts = tuple(_other_files(dataset, name))
    holder = Hdf5Array(file, dataset.name, shape, dtype, dataset.chunks, parts)
    return StoredArray(name, shape, dtype, holder)


def _require_filters(dataset: Any, name: str) -> None:
    import h5py

    settings = dataset.id.get_create_plist()
    for number in range(settings.get_nfilters()):
        code, _, _, label = settings.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401  (Importing it registers its filters.)
        if not h5py.h5z.filter_avail(code):
            known_as = label.decode(errors="replace").split(";")[0]
            raise DataError(
                f"{name} is compressed with HDF5 filter "
                f"{code}{f' ({known_as})' if known_as else ''}, "
                "which is not installed. Most detectors' filters come with: pip install hdf5plugin"
            )


def _other_files(dataset: Any, name: str) -> Iterator[File]:
    """The parts of a virtual dataset. HDF5 reads missing ones as fill values, and says nothing."""
    if not dataset.is_virtual or "HDF5_VDS_PREFIX" in os.environ:
        return
    folder = os.path.dirname(dataset.file.filename)
    for source in sorted({source.file_name for source in dataset.virtual_sources()} - {"."}):
        places = (
            os.path.join(folder, source),
            source,
            os.path.join(folder, os.path.basename(source)),
        )
        if found := next(filter(os.path.exists, places), None):
            yield File.at(found)
        elif "%" not in source:  # A pattern stands for as many files as there are.
            raise FileNotFoundError(
                errno.ENOENT, f"{name} takes frames from a missing file", source
            )


@dataclass(frozen=True)
class Hdf5Array:
    """A dataset that only h5py can read. Its file is open only inside `opened`."""

    file: File
    address: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None
    parts: tuple[File, ...]
    """The other files that it takes values from."""

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with reading(self.file.name) as handle:
                dataset = handle[self.address]
                _require_filters(dataset, f"{self.file.name}#{self.address}")
                yield lambda key: np.asarray(dataset[key]).view(self.dtype)
        finally:
            self.confirm()

    def confirm(self) -> None:
        for file in (self.file, *self.parts):
            file.confirm()

    def __getitem__(self, key: Any) -> Any:
        with self.opened() as read:
            return read(key)
