"""Descriptions of read-only memmaps and their views, as the parts of the files that they show.

So a pickled dataset holds no values, and a change to the file is noticed.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Shape, address_of
from framefeed.base.errors import DataError
from framefeed.base.locks import cached_property
from framefeed.formats.arrays import PlainBytes, StoredArray, Strided
from framefeed.routes.mappings import MappedFile
from framefeed.routes.sources import Memory
from framefeed.storage.file import File


def describe_memmap(array: Array) -> StoredArray | None:
    """Describe a view of a read-only memmap. Any route can read one that has no gaps.

    Returns None for any other array, and where the memmap's name no longer leads to its file.
    """
    path = _mapped_path(array)
    if path is None or not array.size:
        return None
    with suppress(OSError, DataError):
        file = File.stat(path)
        offset = _offset_in_file(address_of(array), os.stat(path).st_ino)
        if offset is None:
            return None
        reaches = [(side - 1) * step for side, step in zip(array.shape, array.strides, strict=True)]
        first = offset + sum(reach for reach in reaches if reach < 0)
        last = offset + sum(reach for reach in reaches if reach > 0)
        if first < 0 or last + array.itemsize > file.size:
            return None
        if array.flags.forc:
            fortran = not array.flags.c_contiguous
            return StoredArray(path, array.shape, array.dtype, file, offset, fortran=fortran)
        view = _FileView(file, offset, array.shape, array.strides, array.dtype)
        return StoredArray(path, array.shape, array.dtype, _StridedFile(view))
    return None


def _mapped_path(array: Array) -> str | None:
    """Return the file of the read-only memmap that an array is a view of, if there is one."""
    owner: object = array
    while owner is not None:  # A sliding window's base is no array, but has a base in turn.
        if isinstance(owner, np.memmap) and owner.filename:
            return os.fspath(owner.filename) if owner.mode == "r" else None
        owner = getattr(owner, "base", None)
    return None


def _offset_in_file(address: int, inode: int) -> int | None:
    """Return the offset that is mapped at an address, if it is in the file with this inode.

    Only the system knows where a view begins, and whether the name is still that file's.
    """
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, _, offset, _, mapped_inode = line.split()[:5]
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address < stop and int(mapped_inode) == inode:
                return int(offset, 16) + address - start
    return None


class _FileView(Memory):
    """A strided array in a file, which each process maps on first use."""

    def __init__(
        self, file: File, offset: int, shape: Shape, strides: Shape, dtype: np.dtype[Any]
    ) -> None:
        self.name = file.name
        self.file = file
        self.layout = offset, shape, strides, dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return _FileView, (self.file, *self.layout)

    @cached_property
    def mapped(self) -> MappedFile:
        """The file's mapping."""
        return MappedFile(self.file)

    @cached_property
    def array(self) -> Array:
        """The values, which may be touched only within the mapping's `reading`."""
        offset, shape, strides, dtype = self.layout
        return np.ndarray(shape, dtype, self.mapped.memory, offset, strides)


@dataclass(frozen=True)
class _StridedFile(Strided):
    """A `Strided` array whose memory is a file's."""

    memory: _FileView

    @contextmanager
    def reading(self) -> Iterator[Array]:
        """Provide the array, and raise afterwards if the file has changed."""
        with self.memory.mapped.reading():
            yield self.memory.array

    def plain_bytes(self) -> PlainBytes:
        offset, _, strides, _ = self.memory.layout
        return PlainBytes(self.memory.file, offset, strides)

    def backing_files(self) -> tuple[File]:
        return (self.memory.file,)
