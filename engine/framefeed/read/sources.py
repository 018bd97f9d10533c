"""The places that frames are read from, and the description of an array held in one."""

import difflib
import errno
import math
import os
import stat
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError

MAX_AXES = 32
# With these, no count of bytes in a file or a chunk overflows the int64 of plans and kernels.
MAX_ELEMENTS = 1 << 56
MAX_FRAME_ELEMENTS = 1 << 36


class File(NamedTuple):
    """A file as it was when opened. Reads are refused once its size, time or inode differs."""

    name: str
    """The absolute path."""
    size: int
    modified_ns: int
    inode: int

    @classmethod
    def at(cls, path: str, status: os.stat_result | None = None) -> "File":
        status = status or os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise DataError(f"{path} is {kind}, but an array file was expected.")
        return cls(absolute(path), status.st_size, status.st_mtime_ns, status.st_ino)

    def confirm(self) -> None:
        """Raise unless the file is still the one that was opened."""
        try:
            now = File.at(self.name)
        except (FileNotFoundError, NotADirectoryError):
            change = "was deleted or moved"
        else:
            if now == self:
                return
            if now.size != self.size:
                change = f"went from {self.size:,} to {now.size:,} bytes"
            else:
                change = "was replaced" if now.inode != self.inode else "was rewritten"
        raise DataError(f"{self.name} {change} after the dataset was opened. Open it again.")


def absolute(path: str) -> str:
    """A path that survives `chdir`. Unlike `abspath`, this leaves `link/..` to the system."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


@dataclass(frozen=True, eq=False)
class Memory:
    """A C-contiguous array, read where it is."""

    name: str
    array: Array


class Decoder(Protocol):
    """Frames that have no extents. Its cells give frame numbers in place of byte offsets."""

    @property
    def name(self) -> str: ...

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        """Contiguous memory that holds these sorted, distinct frames, and their byte offsets."""


@dataclass(frozen=True, eq=False)
class Resident:
    """Bytes on the target device, kept alive by `owner`."""

    name: str
    owner: object
    address: int


Source: TypeAlias = File | Memory | Decoder | Resident


class ArrayLike(Protocol):
    """What NumPy, h5py and Zarr arrays have in common."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, key: Any) -> Any: ...


@runtime_checkable
class ByteStore(Protocol):
    """The bytes of an array, where they cannot be read by extent."""

    @property
    def file(self) -> File: ...

    def read_into(self, out: Array, offset: int) -> None:
        """Fill a contiguous uint8 array."""


class StoredArray(NamedTuple):
    """An array whose header has been read: plain bytes at an offset, or something to index."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    holder: File | Memory | ByteStore | ArrayLike
    offset: int = 0
    fortran: bool = False
    """Whether the plain bytes are in column-major order, and that makes a difference."""
    known_as: str | None = None
    """The element type, where the container names one that NumPy lacks."""
    gap: int = 0
    """Bytes that follow each entry of the first axis."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def blames_content(error: Exception) -> bool:
    """Whether a library's error is about a file's content, and not the system's or already ours."""
    about_offsets = errno.EINVAL, errno.EOVERFLOW, errno.EFBIG
    code = getattr(error, "errno", None)
    return not isinstance(error, DataError) and (not code or code in about_offsets)


def require_shape(name: str, shape: Shape) -> None:
    """Refuse a shape that is past the limits, before anything is worked out from it."""
    if len(shape) > MAX_AXES:
        raise DataError(f"{name} has {len(shape):,} axes, and the limit is {MAX_AXES}.")
    if min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) > MAX_ELEMENTS:
        raise DataError(
            f"{name} claims the shape {shape!s:.200}, but an array has from 0 to 2**56 values."
        )


def choose_member(path: str, member: str | None, names: Collection[str]) -> str:
    """The array of a container that an address names, or the only one there is."""
    if member is not None and member in names:
        return member
    if not member and len(names) == 1:
        return next(iter(names))
    if not names:
        raise DataError(f"{path} holds no arrays of numbers.")
    listed = ", ".join(sorted(names)[:30]) + (", ..." if len(names) > 30 else "")
    problem = f"has no array {member!r}" if member else f"holds {len(names)} arrays"
    example = (
        difflib.get_close_matches(member or "", names, n=1, cutoff=0)[0] if member else min(names)
    )
    raise DataError(f'{path} {problem}. Name one of {listed}, as in "{path}#{example}".')
