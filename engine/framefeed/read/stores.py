"""Stores, where bytes live, and the files in them."""

import io
import os
import stat
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple, Protocol

from framefeed.base.errors import DataError
from framefeed.read.addresses import STORES as STORES
from framefeed.read.addresses import absolute, is_local
from framefeed.read.mounts import makes_up_inodes
from framefeed.read.openings import current_opening
from framefeed.read.streams import Stream, kept_bytes


class Store(Protocol):
    """A place for files. It is pickled with a dataset, and called from several threads at once."""

    def file(self, name: str) -> "File":
        """The size and version of a name. FileNotFoundError if there is none."""

    def read(self, file: "File", offset: int, memory: memoryview) -> None:
        """Fill the memory with the bytes at `offset`. DataError if the version has changed."""


class RemoteStore(Store, Protocol):
    """The store of a scheme. Local folders are left to `os`, which knows of links."""

    def listing(self, folder: str, deep: bool) -> Iterable["File | str"]:
        """Every file below a folder; or, unless `deep`, its own files and its folders' names."""


class File(NamedTuple):
    """A file as it was when opened. Reads are refused once its size or version differs."""

    name: str
    size: int
    version: Any
    """Any value that changes with the content. Local files have their time and their inode."""
    store: Store

    @staticmethod
    def at(name: str) -> "File":
        return LOCAL.file(name) if is_local(name) else current_opening().file(name)

    def open(self) -> BinaryIO:
        """A stream, for reading headers."""
        return (
            open(self.name, "rb") if self.store is LOCAL else io.BufferedReader(Stream(self), 512)
        )

    def read(self, offset: int, nbytes: int) -> bytes:
        """With at most one request. There are fewer bytes where the file ends."""
        nbytes = max(min(nbytes, self.size - offset), 0)
        if self.store is not LOCAL and (content := kept_bytes(self, offset, nbytes)) is not None:
            return content
        memory = bytearray(nbytes)
        self.read_into(offset, memoryview(memory))
        return bytes(memory)

    def read_into(self, offset: int, memory: memoryview) -> None:
        """With one request. The file must have all of these bytes."""
        self.store.read(self, offset, memory)

    def confirm(self) -> None:
        """Raise unless the file is still the one that was opened."""
        try:
            now = self.store.file(self.name)
        except (FileNotFoundError, NotADirectoryError):
            now = None
        self.require_same(now)

    def confirm_stream(self) -> None:
        """Raise unless `open` gave the version that was opened. Remote reads see to that."""
        if self.store is LOCAL:
            self.confirm()

    def require_same(self, now: "File | None") -> None:
        if now is None:
            change = "was deleted or moved"
        elif now.size != self.size:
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

    def read(self, file: File, offset: int, memory: memoryview) -> None:
        try:
            with file.open() as stream:
                stream.seek(offset)
                if (count := stream.readinto(memory)) != len(memory):  # type: ignore[attr-defined]
                    raise short_read(file, offset, len(memory), count)
        except OSError as error:
            raise OSError(error.errno, error.strerror, file.name) from None
        finally:
            file.confirm()  # A change explains a failure best.


LOCAL = _Local()


def short_read(file: File, offset: int, wanted: int, got: int) -> DataError:
    return DataError(
        f"{file.name}: a read of {wanted:,} bytes at offset {offset:,} returned only {got:,}."
    )
