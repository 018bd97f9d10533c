"""HDF5 files, and the dataset that a path and its `#` selector mean.

Here *dataset* is HDF5's word for an array, a *node* is a dataset or a group, and a *key* is the
path of a node within its file. h5py parses the file's structure. It is asked for values only where
they cannot be read by extent, since it serves one thread at a time.

- `conventions.py`, `dectris.py`: which dataset is a file's data.
- `dataset.py`: where one dataset's values are. They are plain bytes, blocks (`blocks.py`), parts of
  other datasets (`virtual.py`, and for patches `virtual_blocks.py`), or left to h5py (`array.py`).
- `attributes.py`: a dataset's packing and fill value, and NetCDF's coordinates.
- `mappings.py`: what a virtual dataset says. `dependencies.py` checks the files that it names.
- `unwritten.py`: what was never written. `gaps.py` finds the frames that this touches.
- `files.py`: opening a file. `remote*.py` do for a bucket what HDF5 does only for local files.
- `library.py`: h5py, imported on use. `h5py_internals.py` has every use of its private parts.
"""

import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import NoDefaultError, StoredArray, selector_advice
from framefeed.formats.hdf5 import dectris
from framefeed.formats.hdf5.attributes import coordinate_keys, is_placeholder
from framefeed.formats.hdf5.conventions import default_group, find_signal, signal_for
from framefeed.formats.hdf5.dataset import describe as describe
from framefeed.formats.hdf5.dataset import element_type
from framefeed.formats.hdf5.files import node_at
from framefeed.formats.hdf5.files import open_hdf5 as open_hdf5
from framefeed.formats.hdf5.library import H5Dataset, H5Group, H5Node, h5py
from framefeed.formats.members import choose_member
from framefeed.formats.wildcards import MemberMatch, match_members, without_coordinates
from framefeed.storage import paths
from framefeed.storage.file import File
from framefeed.storage.streams import PAGE_BYTES

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs", ".emd", ".hspy", ".mat", ".nc", ".nc4")

_Walk: TypeAlias = Callable[[str], dict[str, H5Node]]
"""Given a group's key, it returns the nodes below, as `_nodes_below` does."""


def recognises(path: str, head: bytes) -> bool:
    """Return whether the file has HDF5's signature, at its start or after a user block.

    Such a block, as in MATLAB's files, has a size that is a power of two, from 512 up.
    """
    file = File.stat(path)
    reach = file.size
    # Each further look at a remote file is a request, which files of other formats are spared.
    if file.is_remote and not paths.without_query(path).lower().endswith(_SUFFIXES):
        reach = PAGE_BYTES - 1
    with file.open() as stream:
        for offset in (0, *(1 << bits for bits in range(9, reach.bit_length()))):
            if stream.seek(offset) == offset and stream.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    return False


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """Describe the dataset at `member`, or what the group there stands for.

    A group, or the root, means the first of these that it has: the data files of a Dectris master,
    its default or only signal, or a single array in or below it that is not a coordinate.
    """
    file = File.stat(path)
    key = "/" + (member or "").strip("/")
    with open_hdf5(path) as root:
        node = node_at(root, key)
        if not isinstance(node, h5py.Dataset | h5py.Group):
            datasets = _numeric_arrays(root)
            choose_member(path, key, _shapes(datasets), coordinate_keys(datasets))  # It raises.
        if isinstance(node, h5py.Group):
            if links := dectris.data_links(root, path, key):
                parts = [_describe_node(root, path, at, node_at(root, at), file) for at in links]
                dectris.warn_if_short(root, path, [part.shape for part in parts])
                scan_shape = dectris.scan_shape(path)
                return [part._replace(scan_shape=scan_shape) for part in parts]
            walk = cache(partial(_nodes_below, root, require_links=True))
            key = _only_signal(root, path, key, walk) or _only_array(path, walk(key))
            node = node_at(root, key)
        return [_describe_node(root, path, key, node, file)]


def members(path: str) -> dict[str, Shape]:
    """Return the shape of each array of numbers, by its key."""
    with open_hdf5(path) as root:
        return _shapes(_numeric_arrays(root))


def matching_members(path: str, pattern: str) -> list[MemberMatch]:
    """Return the datasets and groups that a pattern matches. Links are followed."""
    with open_hdf5(path) as root:
        found = match_members(path, pattern, lambda keys: [_names_in(root, key) for key in keys])
        nodes = {f"/{match.key}": node_at(root, match.key) for match in found}
        datasets = {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}
        return without_coordinates(found, {key[1:] for key in coordinate_keys(datasets)})


def _names_in(root: H5Group, key: str) -> list[str]:
    """Return the names in the group at a key, without MATLAB's own. An array has none."""
    group = node_at(root, f"/{key}")
    if not isinstance(group, h5py.Group):
        return []
    names = (name.decode(errors="replace") for name in group.id)
    return [name for name in names if key or not name.startswith("#")]


def _describe_node(root: H5Group, path: str, key: str, dataset: H5Node, file: File) -> StoredArray:
    """Describe the dataset that has to be at `key`, with what the file says that a frame is."""
    name = f"{path}#{key}"
    if not isinstance(dataset, h5py.Dataset):
        raise DataError(f"{name} should hold the file's data, but is not an array.")
    if is_placeholder(dataset):
        raise DataError(f"{name} is a NetCDF dimension, which has no values. Name a variable.")
    array = describe(dataset, name, file)
    if dectris.holds_images(path, key, dataset):
        return array._replace(frame_ndim=dectris.frame_ndim(array.shape))
    group_key, own_name = posixpath.split(key)
    signal = signal_for(root[group_key], own_name, dataset)
    return array._replace(
        frame_ndim=signal.frame_ndim,
        frames_last=signal.frames_last,
        axes_in_doubt=signal.axes_in_doubt,
    )


def _only_signal(root: H5Group, path: str, key: str, walk: _Walk) -> str | None:
    """Return the key of a group's default or only signal, if it has one. Several are an error."""
    for start in dict.fromkeys([default_group(root, key), key]):
        signals = _signals_below(root, start, walk)
        if len(signals) > 1:
            advice = selector_advice(path, [f"#{signal}" for signal in signals], signals[0])
            raise NoDefaultError(f"{path} holds {len(signals):,} signals and no default. {advice}")
        if signals:
            return signals[0]
    return None


def _only_array(path: str, nodes: dict[str, H5Node]) -> str:
    """Return the key of the one array among a group's nodes that may be its data, or raise.

    An array that cannot be read counts too, or its labels would be taken for the data.
    """
    datasets = _possible_data(nodes)
    coordinates = coordinate_keys(datasets) if len(datasets) > 1 else set()
    return choose_member(path, None, _shapes(datasets), coordinates)


def _signals_below(root: H5Group, key: str, walk: _Walk) -> list[str]:
    """Return the key of a group's own signal, or else the keys of those below it.

    A dataset that several groups mark counts once. Links to groups in other files are followed.
    """
    top = root[key]
    if signal := find_signal(top):
        return [posixpath.join(key, signal.name)]
    signals = []
    seen = {top}
    waiting = [key]
    while waiting:
        start = waiting.pop()
        own_file = root[start].id.fileno
        for inner, group in walk(start).items():
            if not isinstance(group, h5py.Group) or group in seen:
                continue
            seen.add(group)
            if signal := find_signal(group):
                dataset = group.get(signal.name)  # None is a broken link, which is reported later.
                if dataset not in seen and (dataset is None or _may_be_data(dataset)):
                    signals.append(posixpath.join(inner, signal.name))
                    seen.add(dataset)
            elif group.id.fileno != own_file:
                waiting.append(inner)
    return signals


def _numeric_arrays(root: H5Group) -> dict[str, H5Dataset]:
    """Return each array of numbers in the file, by key."""
    datasets = _possible_data(_nodes_below(root, "/", require_links=False))
    return {key: dataset for key, dataset in datasets.items() if _numeric_shape(dataset)}


def _shapes(datasets: dict[str, H5Dataset]) -> dict[str, Shape]:
    """Return the shape of each dataset, with the axes of its elements if they are of numbers."""
    return {key: _numeric_shape(dataset) or dataset.shape for key, dataset in datasets.items()}


def _possible_data(nodes: dict[str, H5Node]) -> dict[str, H5Dataset]:
    """Return those of the nodes that may be data, by key. Aliases are left out."""
    keys: dict[H5Dataset, str] = {}
    for inner, node in nodes.items():
        if node not in keys and _may_be_data(node):
            keys[node] = inner
    return {inner: dataset for dataset, inner in keys.items()}


def _nodes_below(root: H5Group, key: str, require_links: bool) -> dict[str, H5Node]:
    """Return the node of each hard or external link below a group within its file, by key.

    An external link that leads nowhere gives None. With `require_links` it is an error, since it
    could have been the data.
    """
    group = root[key]
    links = []
    group.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    nodes = {}
    for name, kind in links:
        inner = f"{key.rstrip('/')}/{name.decode(errors='replace')}"
        if kind != h5py.h5l.TYPE_SOFT and not inner.startswith("/#"):  # MATLAB's own: /#refs#.
            nodes[inner] = node_at(root, inner) if require_links else root.get(inner)
    return nodes


def _may_be_data(node: H5Node) -> bool:
    """Return whether a node is an array with numbers in it, whether or not it can be read."""
    if not isinstance(node, h5py.Dataset) or node.shape is None or is_placeholder(node):
        return False
    try:
        dtype = node.dtype
    except TypeError:  # h5py has no dtype for a few of HDF5's types.
        return bool(node.shape)
    return bool(node.shape or dtype.shape) and _has_numbers(dtype)


def _has_numbers(dtype: np.dtype[Any]) -> bool:
    """Return whether a type is of numbers or bare bytes, or of records or rows with such."""
    dtype = dtype.base
    if dtype.names:
        return any(_has_numbers(dtype[name]) for name in dtype.names)
    if isinstance(row_type := h5py.check_vlen_dtype(dtype), np.dtype):
        return _has_numbers(row_type)
    return dtype.kind in "biufcV"


def _numeric_shape(dataset: H5Dataset) -> Shape:
    """Return the shape of an array of numbers, and () for any other."""
    with suppress(TypeError):  # h5py has no dtype for a few of HDF5's types.
        element_shape, dtype = element_type(dataset)
        return (*dataset.shape, *element_shape) if dtype.kind in "biufc" else ()
    return ()
