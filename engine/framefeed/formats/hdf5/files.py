"""HDF5's files, links, filters and selections, with errors that name the file."""

import ctypes
import errno
import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import damage_reported
from framefeed.read import paths


class _OnUse:
    """Stands for h5py, which is slow to import, and of which most runs need nothing."""

    def __getattr__(self, name: str) -> Any:
        import h5py

        return getattr(h5py, name)


h5py: Any = _OnUse()


@contextmanager
def reading(path: str, fetched: Mapping[int, bytes] = {}) -> Iterator[Any]:
    """A file's root, as h5py has it. HDF5's complaints about its content become DataErrors.

    `fetched` has parts of a remote file that are at hand, by their offsets.
    """
    from framefeed.formats.hdf5.remote import root_of

    try:
        with (
            damage_reported(f"{path} is a truncated, damaged or locked HDF5 file"),
            h5py.File(path, "r") if paths.is_local(path) else root_of(path, fetched) as handle,
        ):
            yield handle
    except OSError as error:
        if error.filename:
            raise
        locked = "This HDF5 file, or a part of it, is locked by its writer. Wait until that ends"
        reason = locked if error.errno == errno.EAGAIN else error.strerror
        raise OSError(error.errno, reason, path) from None


@cache
def library() -> Any:
    """The HDF5 library that h5py uses. Call it under h5py's lock."""
    return ctypes.CDLL(h5py.defs.__file__)


def linked_name(path: str, given: str) -> str:
    """The file that a remote one means. A full path is that of its writer's machine."""
    if given == ".":
        return path
    return paths.beside(path, posixpath.basename(given) if given.startswith("/") else given)


def node_at(group: Any, address: str) -> Any:
    """What is at an address, or None. An external link on the way must lead somewhere."""
    # HDF5 would read only as far as a NUL, and h5py takes no surrogates.
    if re.search("[\0\ud800-\udfff]", address):
        return None
    if (node := group.get(address)) is not None:
        return node
    above, name = posixpath.split(address.rstrip("/"))
    parent = node_at(group, above) if above and name else group
    link = parent.get(name, getlink=True) if name and isinstance(parent, h5py.Group) else None
    if isinstance(link, h5py.SoftLink):
        return node_at(parent, link.path)
    if isinstance(link, h5py.ExternalLink):
        raise FileNotFoundError(
            errno.ENOENT,
            f"{parent.file.filename}#{posixpath.join(parent.name, name)} links to {link.path} in a "
            "file that is missing, locked or lacks it",
            link.filename,
        )
    return None


def filters_of(dataset: Any) -> dict[int, str]:
    """The name of each filter, by its number."""
    settings = dataset.id.get_create_plist()
    filters = map(settings.get_filter, range(settings.get_nfilters()))
    return {code: label.decode(errors="replace").split(";")[0] for code, _, _, label in filters}


def require_filters(filters: Mapping[int, str], name: str) -> None:
    for code, label in filters.items():
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401  (Importing it registers its filters.)
        if not h5py.h5z.filter_avail(code):
            raise DataError(
                f"{name} is compressed with HDF5 filter {code}{f' ({label})' if label else ''}, "
                "which is not installed. Most detectors' filters come with: pip install hdf5plugin"
            )


def selected(space: Any, shape: Shape) -> int:
    """How many values of a selection lie within an array of this shape."""
    kind = space.get_select_type()
    if kind != h5py.h5s.SEL_HYPERSLABS:
        return math.prod(shape) if kind == h5py.h5s.SEL_ALL else 0
    if len(space.shape) != len(shape):
        return 0
    if not space.is_regular_hyperslab():
        inside = all(i < side for i, side in zip(space.get_select_bounds()[1], shape, strict=True))
        return space.get_select_npoints() if inside else 0
    return math.prod(map(_selected_along, shape, *space.get_regular_hyperslab()))


def _selected_along(side: int, start: int, stride: int, count: int, block: int) -> int:
    whole, rest = divmod(max(side - start, 0), max(stride, block))
    return min(count * block, whole * block + min(block, rest))
