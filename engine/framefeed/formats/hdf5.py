"""HDF5 files, and the dataset that an address means."""

from contextlib import suppress
from typing import Any

from framefeed.base.dtypes import Shape
from framefeed.formats.arrays import StoredArray, choose_member
from framefeed.formats.hdf5_dataset import describe as describe
from framefeed.formats.hdf5_dataset import element_of
from framefeed.formats.hdf5_files import node_at
from framefeed.formats.hdf5_files import reading as reading
from framefeed.read.stores import File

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
                element, dtype = element_of(node)
                if node.shape + element and dtype.kind in "biufc":
                    shapes[inner] = node.shape + element
    return shapes
