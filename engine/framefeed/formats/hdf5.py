"""HDF5 datasets: contiguous ones by extent, the others through h5py."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.elements import Shape
from framefeed.errors import DataError
from framefeed.formats.sources import File, StoredArray, absolute, choose_member

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(descriptor: int) -> bool:
    """The signature may follow a user block, as in MATLAB's files."""
    return any(
        os.pread(descriptor, 8, at) == _SIGNATURE for at in (0, *(512 << n for n in range(12)))
    )


@contextmanager
def reading(path: str) -> Iterator[Any]:
    """An open h5py file. HDF5's complaints about its content become DataErrors."""
    import h5py  # Not at the top: it is slow to import, and most runs need none of it.

    try:
        with h5py.File(path, "r") as handle:
            yield handle
    except (OSError, RuntimeError, KeyError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{path} is a truncated, damaged or locked HDF5 file ({error}).") from None


def open_hdf5(path: str, member: str | None) -> StoredArray:
    """Describe the dataset at `member`, or the only array in or below that group."""
    import h5py

    file = File.at(path)
    with reading(path) as handle:
        address = "/" + (member or "").strip("/")
        node = handle.get(address)
        if not isinstance(node, h5py.Dataset):
            link = handle.get(address, getlink=True) if address != "/" and node is None else None
            if isinstance(link, h5py.ExternalLink):
                raise FileNotFoundError(
                    f"{path}#{address} links to {link.filename}, which is missing."
                )
            names = _arrays(handle if node is None else node)
            address = choose_member(path, address if node is None else None, names)
        return describe(handle[address], f"{path}#{address}", file)


def _arrays(group: Any) -> list[str]:
    import h5py

    names = []

    def note(_: str, node: Any) -> None:
        numeric = isinstance(node, h5py.Dataset) and node.shape and _dtype(node).kind in "biufc"
        if numeric and not node.name.startswith("/#"):  # MATLAB keeps its own things in /#refs#.
            names.append(node.name)

    group.visititems(note)
    return names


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
    if dataset.is_virtual:
        _require_sources(dataset, name)
    return StoredArray(
        name, shape, dtype, Hdf5Array(file, dataset.name, shape, dtype, dataset.chunks)
    )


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


def _require_sources(dataset: Any, name: str) -> None:
    """HDF5 reads the missing parts of a virtual dataset as fill values, and says nothing."""
    folder = os.path.dirname(dataset.file.filename)
    for source in {source.file_name for source in dataset.virtual_sources()}:
        places = (
            source,
            os.path.join(folder, source),
            os.path.join(folder, os.path.basename(source)),
        )
        searched = "%" in source or "HDF5_VDS_PREFIX" in os.environ
        if source != "." and not searched and not any(map(os.path.exists, places)):
            raise FileNotFoundError(f"{name} takes frames from {source}, which is missing.")


@dataclass(frozen=True)
class Hdf5Array:
    """A dataset that only h5py can read. Its file is open only inside `opened`."""

    file: File
    address: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with reading(self.file.name) as handle:
                dataset = handle[self.address]
                _require_filters(dataset, f"{self.file.name}#{self.address}")
                yield lambda key: np.asarray(dataset[key]).view(self.dtype)
        finally:
            self.file.confirm()

    def __getitem__(self, key: Any) -> Any:
        with self.opened() as read:
            return read(key)
