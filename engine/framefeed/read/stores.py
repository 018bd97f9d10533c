"""Stores, where bytes live, and the files in them."""

import glob
import io
import os
import stat
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple, Protocol

from framefeed.base.errors import DataError
from framefeed.read.mounts import makes_up_inodes


class Store(Protocol):
    """A place for files. It is pickled with a dataset, and called from several threads at once."""

    def file(self, name: str) -> "File":
        """The size and version of a name. FileNotFoundError if there is none."""

    def listing(self, pattern: str) -> list[str]:
        """The names that match a glob."""

    def read(self, file: "File", pieces: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each piece of memory from its offset. DataError if the version has changed."""


class File(NamedTuple):
    """A file as it was when opened. Reads are refused once its size or version differs."""

    name: str
    size: int
    version: Any
    """Any value that changes with the content. Local files have their time and their inode."""
    store: Store

    @staticmethod
    def at(name: str) -> "File":
        return store_of(name).file(name)

    def open(self) -> BinaryIO:
        """A stream, for reading headers."""
        return open(self.name, "rb") if self.store is LOCAL else io.BufferedReader(_Stream(self))

    def confirm(self) -> None:
        """Raise unless the file is still the one that was opened."""
        try:
            now = self.store.file(self.name)
        except (FileNotFoundError, NotADirectoryError):
            change = "was deleted or moved"
        else:
            if now.size != self.size:
                change = f"went from {self.size:,} to {now.size:,} bytes"
            elif now.version == self.version or self._differs_by_made_up_inode(now):
                return
            else:
                replaced = self.store is not LOCAL or now.version[1] != self.version[1]
                change = "was replaced" if replaced else "was rewritten"
        raise DataError(f"{self.name} {change} after the dataset was opened. Open it again.")

    def _differs_by_made_up_inode(self, now: "File") -> bool:
        return (
            self.store is LOCAL and now.version[0] == self.version[0] and makes_up_inodes(self.name)
        )


class _Local:
    """The file system. Its files are mostly mapped, or read in compiled loops."""

    def __reduce__(self) -> str:
        return "LOCAL"

    def file(self, name: str) -> File:
        status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise DataError(f"{name} is {kind}, but an array file was expected.")
        return File(absolute(name), status.st_size, (status.st_mtime_ns, status.st_ino), self)

    def listing(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def read(self, file: File, pieces: Iterable[tuple[int, memoryview]]) -> None:
        try:
            with file.open() as stream:
                for offset, memory in pieces:
                    stream.seek(offset)
                    if (count := stream.readinto(memory)) != len(memory):  # type: ignore[attr-defined]
                        raise short_read(file, offset, len(memory), count)
        except OSError as error:
            raise OSError(error.errno, error.strerror, file.name) from None
        finally:
            file.confirm()  # A change explains a failure best.


LOCAL = _Local()
STORES: dict[str, Store] = {}
"""The store for each scheme, as in `scheme://name`. Any other name is a local path."""


def store_of(name: str) -> Store:
    scheme, marked, _ = name.partition("://")
    return STORES.get(scheme, LOCAL) if marked else LOCAL


def absolute(path: str) -> str:
    """A path that survives `chdir`. Unlike `abspath`, this leaves `link/..` to the system."""
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)


def short_read(file: File, offset: int, wanted: int, got: int) -> DataError:
    return DataError(
        f"{file.name}: a read of {wanted:,} bytes at offset {offset:,} returned only {got:,}."
    )


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        memory = memoryview(buffer)[: max(self._file.size - self._position, 0)]
        self._file.store.read(self._file, [(self._position, memory)])
        self._position += len(memory)
        return len(memory)
