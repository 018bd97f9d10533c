"""HDF5 files, and the dataset that an address means."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import NoDefaultError, StoredArray, choose_member, name_one
from framefeed.formats.hdf5 import dectris
from framefeed.formats.hdf5.dataset import describe as describe
from framefeed.formats.hdf5.dataset import element_of
from framefeed.formats.hdf5.files import h5py, node_at
from framefeed.formats.hdf5.files import reading as reading
from framefeed.formats.hdf5.signals import Signal, default_group, signal_of
from framefeed.read import paths
from framefeed.read.stores import File
from framefeed.read.streams import PAGE_BYTES

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs", ".emd", ".hspy", ".mat")


def recognises(path: str, lead: bytes) -> bool:
    """The signature may follow a user block of any power of two, as in MATLAB's files."""
    file = File.at(path)
    # Each further look at a remote file is a request, which files of other formats are spared.
    reach = (
        file.size
        if paths.is_local(path) or paths.unnumbered(path).lower().endswith(_SUFFIXES)
        else PAGE_BYTES - 1
    )
    with file.open() as stream:
        for at in (0, *(1 << bits for bits in range(9, reach.bit_length()))):
            if stream.seek(at) == at and stream.read(8) == _SIGNATURE:
                return True
    return False


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """The dataset at `member`. A group means a master's data files, else the only array in or
    below it, else its default or only signal."""
    file, address = File.at(path), "/" + (member or "").strip("/")
    with reading(path) as handle:
        node = node_at(handle, address)
        if not isinstance(node, h5py.Dataset | h5py.Group):
            choose_member(path, address, _arrays_in(handle, "/", whole=False))
        if isinstance(node, h5py.Dataset):
            return [_as_stored(handle, path, address, file)]
        if links := dectris.data_files(handle, path, address):
            parts = [_dataset(handle, path, link, file) for link in links]
            dectris.warn_if_short(handle, path, sum(sum(part.shape[:1]) for part in parts))
            scan_shape = dectris.scan_shape(path)
            return [part._replace(scan_shape=scan_shape) for part in parts]
        if len(_arrays_in(handle, address, whole=False)) != 1:
            for start in dict.fromkeys([default_group(handle, address), address]):
                if signals := _signals_in(handle, start):
                    return [_only_signal(handle, path, signals, file)]
        only = choose_member(path, None, _arrays_in(handle, address, whole=True))
        return [_as_stored(handle, path, only, file)]


def members(path: str) -> dict[str, Shape]:
    with reading(path) as handle:
        return _arrays_in(handle, "/", whole=False)


def _dataset(handle: Any, path: str, address: str, file: File) -> StoredArray:
    if not isinstance(node := node_at(handle, address), h5py.Dataset):
        raise DataError(f"{path}#{address} should hold the file's data, but is not an array.")
    return describe(node, f"{path}#{address}", file)


def _as_stored(handle: Any, path: str, address: str, file: File) -> StoredArray:
    """Axis 0 counts its frames, as for any array. Its group may know that they come last."""
    above, name = posixpath.split(address)
    signal = signal_of(handle[above])
    last = signal is not None and signal.name == name and signal.frames_last
    return _dataset(handle, path, address, file)._replace(frames_last=last)


def _only_signal(handle: Any, path: str, signals: dict[str, Signal], file: File) -> StoredArray:
    if len(signals) > 1:
        selectors = [
            f"#{group if signal.frames_last else posixpath.join(group, signal.name)}"
            for group, signal in signals.items()
        ]
        raise NoDefaultError(
            f"{path} holds {len(signals):,} signals and no default. "
            f"{name_one(path, selectors, selectors[0][1:])} For a 4-D scan, add frame_ndim=2."
        )
    ((group, signal),) = signals.items()
    array = _dataset(handle, path, posixpath.join(group, signal.name), file)
    return array._replace(frame_ndim=signal.frame_ndim, frames_last=signal.frames_last)


def _signals_in(handle: Any, address: str) -> dict[str, Signal]:
    """A group's own signal, or else those below it, by the addresses of their groups."""
    if signal := signal_of(handle[address]):
        return {address: signal}
    signals, seen, waiting = {}, {handle[address]}, [address]
    while waiting:
        start = waiting.pop()
        for inner, group in _nodes_below(handle, start, whole=True):
            if not isinstance(group, h5py.Group) or group in seen:
                continue
            seen.add(group)
            if signal := signal_of(group):
                dataset = group.get(signal.name)
                if dataset not in seen and (dataset is None or _shape_of(dataset)):
                    signals[inner] = signal
                    seen.add(dataset)
            elif group.file != handle[start].file:
                waiting.append(inner)
    return signals


def _arrays_in(handle: Any, address: str, whole: bool) -> dict[str, Shape]:
    """The shape of each array of numbers below a group, by address. Aliases are left out."""
    shapes, seen = {}, set()
    for inner, node in _nodes_below(handle, address, whole):
        if node not in seen and (shape := _shape_of(node)):
            seen.add(node)
            shapes[inner] = shape
    return shapes


def _nodes_below(handle: Any, address: str, whole: bool) -> Iterator[tuple[str, Any]]:
    """With `whole`, an external link that leads nowhere is an error: it could have been the
    data."""
    group, links = handle[address], []
    group.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    for name, kind in links:
        inner = f"{address.rstrip('/')}/{name.decode(errors='replace')}"
        if kind != h5py.h5l.TYPE_SOFT and not inner.startswith("/#"):  # MATLAB's own: /#refs#.
            yield inner, node_at(handle, inner) if whole else handle.get(inner)


def _shape_of(node: Any) -> Shape:
    """Of an array of numbers. Anything else has no axes."""
    if isinstance(node, h5py.Dataset) and node.shape is not None:
        with suppress(TypeError):  # h5py has no dtype for a few of HDF5's types.
            element, dtype = element_of(node)
            return (*node.shape, *element) if dtype.kind in "biufc" else ()
    return ()
