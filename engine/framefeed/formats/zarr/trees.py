"""The files of a Zarr hierarchy, in a folder or in a zip archive, by their keys."""

import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias, TypeVar

from framefeed.base.errors import DataError
from framefeed.formats import zips
from framefeed.formats.deflated import MOST_EXPANSION, Deflated
from framefeed.read import paths
from framefeed.read.stores import File

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")


class Content(NamedTuple):
    """Where the bytes of a key are."""

    file: File
    offset: int
    size: int

    def read(self, start: int, nbytes: int) -> bytes:
        return self.file.read(self.offset + start, nbytes)


@dataclass(frozen=True)
class Folder:
    path: str

    def content(self, key: str) -> Content | None:
        path = os.path.join(self.path, key)
        try:
            file = File.at(path)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):  # Else its frames would read as fill values.
                raise DataError(f"{path} is a link to a file that is missing.") from None
            return None
        return Content(file, 0, file.size)

    def groups_in(self, key: str) -> list[str]:
        """Links are left out, as they may lead back up. What they lead to opens by its key."""
        if not paths.is_folder(path := os.path.join(self.path, key)):
            return []
        return [e.name for e in paths.scan(path, deep=False) if e.is_dir(follow_symlinks=False)]

    def keys_below(self, key: str, depth: int) -> Iterator[str]:
        """Relative to `key`, and with at most `depth` slashes."""
        for entry in list(paths.scan(os.path.join(self.path, key))):
            if not entry.is_dir():
                yield entry.name
            elif depth:
                inner = self.keys_below(posixpath.join(key, entry.name), depth - 1)
                yield from (f"{entry.name}/{name}" for name in inner)


@dataclass(frozen=True)
class Archive:
    file: File

    @property
    def path(self) -> str:
        return self.file.name

    @cached_property
    def entries(self) -> dict[str, zipfile.ZipInfo]:
        with zips.opened(self.file, "zip") as stream:
            return zips.entries_in(stream)

    def content(self, key: str) -> Content | None:
        if (entry := self.entries.get(key)) is None:
            return None
        name = f"{self.file.name}#{key}"
        with zips.opened(self.file, "zip") as stream:
            start = zips.seek_content(stream, entry, name)
        is_stored = entry.compress_type == zipfile.ZIP_STORED
        if entry.file_size > (self.file.size - start) * (1 if is_stored else MOST_EXPANSION):
            raise DataError(f"{name} claims {entry.file_size:,} bytes, more than the archive has.")
        if is_stored:
            return Content(self.file, start, entry.file_size)
        member = _Member(self.file, start, entry.file_size, entry.CRC)
        return Content(member.file(name), 0, entry.file_size)

    def groups_in(self, key: str) -> list[str]:
        return sorted(self._children.get(key, ()))

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {}
        for key in self.entries:
            *groups, name = key.split("/")
            for depth, group in enumerate(groups if name in METADATA_NAMES and all(groups) else ()):
                children.setdefault("/".join(groups[:depth]), set()).add(group)
        return children

    def keys_below(self, key: str, depth: int) -> Iterator[str]:
        start = posixpath.join(key, "")
        return (name.removeprefix(start) for name in self.entries if name.startswith(start))


@dataclass(frozen=True)
class _Member:
    """A deflated member of an archive, as a store of one file."""

    archive: File
    start: int
    size: int
    checksum: int

    def file(self, name: str) -> File:
        self.archive.confirm_stream()
        return File(name, self.size, self.checksum, self)

    def read(self, file: File, offset: int, memory: memoryview) -> None:
        _stream_of(self, file.name).read_into(offset, memory)
        self.archive.confirm_stream()


@lru_cache(maxsize=16)  # Without its bookmarks, each read of a large shard would start at byte 0.
def _stream_of(member: _Member, name: str) -> Deflated:
    return Deflated(member.archive, name, member.start, member.size, member.checksum)


Tree: TypeAlias = Folder | Archive


def each_in(tree: Tree, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`work` on each item, all at once where the tree is remote."""
    return paths.each(work, items, lambda _: tree.path)
