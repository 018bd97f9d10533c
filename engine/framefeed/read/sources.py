"""The places that frames are read from."""

import os
import stat
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError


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
    """Frames that have no extents. Its runs give frame numbers in place of byte offsets."""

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
