"""The files of a Zarr hierarchy, in a folder, on an HTTP server or in a zip archive, by key."""

import json
import os
import posixpath
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from framefeed.base.errors import DataError
from framefeed.base.locks import cached_property
from framefeed.formats import zips
from framefeed.formats.arrays import as_data_error
from framefeed.formats.zarr.metadata import damage_message
from framefeed.storage import paths
from framefeed.storage.file import File, Store
from framefeed.storage.request_pool import map_concurrently
from framefeed.storage.urls import is_http

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")
_MOST_JSON_BYTES = 1 << 24


class KeyExtent(NamedTuple):
    """Where the bytes of a key are: a whole file, or a part of an archive."""

    file: File
    offset: int
    size: int

    def read(self, start: int, nbytes: int) -> bytes:
        """Read bytes from `start`, which counts from the key's own first byte."""
        return self.file.read(self.offset + start, nbytes)

    def read_json(self) -> dict[str, Any]:
        """Read a file of metadata, which has to be one JSON object."""
        with as_data_error(partial(damage_message, self.file.name), ValueError, RecursionError):
            if self.size > _MOST_JSON_BYTES:
                raise ValueError(f"it is over the limit of {_MOST_JSON_BYTES:,} bytes")
            entries = json.loads(self.read(0, self.size))
            if not isinstance(entries, dict):
                raise ValueError("it is not a JSON object")
        return entries


class ZarrTree(ABC):
    """A hierarchy's files. A key is a path from its root, with slashes; the root's own is ""."""

    @property
    @abstractmethod
    def is_remote(self) -> bool:
        """Whether each look at a key may be a request."""

    @property
    def can_list(self) -> bool:
        """Whether `keys_below` works. Otherwise a file is only found by its key."""
        return True

    @property
    def is_one_file(self) -> bool:
        """Whether all its keys lie in one file, whose version stands for them."""
        return False

    @abstractmethod
    def find(self, key: str) -> KeyExtent | None:
        """Return where a key's bytes are, or None if there is no such file."""

    def find_if_file(self, key: str) -> KeyExtent | None:
        """Do as `find` for a key that is only a guess, and so may be a folder's, or be refused."""
        return self.find(key)

    def find_first(self, key: str, names: Iterable[str]) -> tuple[str, KeyExtent] | None:
        """Return the first of these names that is a file right below `key`, with its extent.

        Some servers refuse a name that is missing, so a refusal counts only if no name is found.
        """
        refusal = None
        for name in names:
            try:
                if extent := self.find(posixpath.join(key, name)):
                    return name, extent
            except PermissionError as error:
                refusal = error
        if refusal:
            raise refusal
        return None

    @abstractmethod
    def children(self, key: str) -> list[str]:
        """Return the names right below `key` that may be groups or arrays."""

    def children_and_links(self, key: str) -> list[str]:
        """Do as `children`, but with any links that are there."""
        return self.children(key)

    @abstractmethod
    def keys_below(self, key: str, depth: int) -> Iterator[str]:
        """Yield the files below `key`, relative to it: at least all with up to `depth` slashes.

        Hidden files and folders are left out.
        """

    def whole_path(self, key: str) -> str:
        """Return a key with whatever folders the tree is known to lie in."""
        return key

    def parent(self) -> "ZarrTree | None":
        """Return the tree of the folder that this one lies in, if it is a folder itself."""
        return None

    def for_later(self, metadata_file: File) -> "ZarrTree":
        """Return the same tree, to keep and pickle: small, and usable in any session."""
        return self

    def map(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """Return `work` of each item. Where the tree is remote, they all run at once."""
        if self.is_remote and len(items) > 1:
            return map_concurrently(work, items)
        return [work(item) for item in items]


def open_tree(path: str) -> ZarrTree:
    """Return the tree of a folder or of a zip archive."""
    if not paths.is_folder(path):
        return ZipTree(File.stat(path))
    return HttpTree(path) if is_http(path) else FolderTree(paths.absolute(path))


@dataclass(frozen=True)
class FolderTree(ZarrTree):
    """A hierarchy in a folder, in any store that has listings."""

    path: str

    @property
    def is_remote(self) -> bool:
        return paths.is_remote(self.path)

    def find(self, key: str) -> KeyExtent | None:
        path = os.path.join(self.path, key)
        try:
            file = File.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):  # Else its frames would read as fill values.
                raise DataError(f"{path} is a link to a file that is missing.") from None
            return None
        return KeyExtent(file, 0, file.size)

    def find_if_file(self, key: str) -> KeyExtent | None:
        return self.find(key) if paths.is_file(os.path.join(self.path, key)) else None

    def children(self, key: str) -> list[str]:
        """Return the names of the folders right below `key`.

        Links are left out, as they may lead back up. What they lead to still opens by its key.
        """
        path = os.path.join(self.path, key)
        if not paths.is_folder(path):
            return []
        entries = paths.scan(path, deep=False)
        return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]

    def children_and_links(self, key: str) -> list[str]:
        names = []
        for entry in paths.scan(os.path.join(self.path, key), deep=False):
            if entry.is_symlink() and not paths.exists(entry.path):
                raise DataError(f"{entry.path} is a link to a folder that is missing.")
            if entry.is_dir():
                names.append(entry.name)
        return names

    def keys_below(self, key: str, depth: int) -> Iterator[str]:
        for entry in paths.scan(os.path.join(self.path, key)):
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                yield entry.name
            elif depth:
                inner = self.keys_below(posixpath.join(key, entry.name), depth - 1)
                yield from (f"{entry.name}/{name}" for name in inner)

    def whole_path(self, key: str) -> str:
        return posixpath.join(paths.real_path(self.path), key).rstrip("/")

    def parent(self) -> "FolderTree | None":
        folder = posixpath.dirname(self.whole_path(""))
        return FolderTree(folder) if not folder.endswith(":") else None  # Not above a bucket.


@dataclass(frozen=True)
class HttpTree(ZarrTree):
    """A hierarchy on a plain HTTP server, which has no listing.

    A key is absent only if the server says so. Any other refusal is an error.
    """

    url: str
    store: Store | None = None
    """What makes the requests, with the address's secrets. Without one, the session does."""

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def can_list(self) -> bool:
        return False

    def find(self, key: str) -> KeyExtent | None:
        name = paths.inside(self.url, key)
        try:
            file = self.store.file(name) if self.store else File.stat(name)
        except FileNotFoundError:
            return None
        return KeyExtent(file, 0, file.size)

    def find_if_file(self, key: str) -> KeyExtent | None:
        with suppress(PermissionError):
            return self.find(key)
        return None

    def children(self, key: str) -> list[str]:
        """Return the names that the root's consolidated metadata has right below `key`."""
        return sorted(self._children_by_key.get(key, ()))

    @cached_property
    def _children_by_key(self) -> dict[str, set[str]]:
        """For each key, the names right below it. They are taken only as names to try."""
        if extent := self.find_if_file("zarr.json"):
            consolidated, suffix = extent.read_json().get("consolidated_metadata"), "/zarr.json"
        else:
            extent = self.find_if_file(".zmetadata")
            consolidated, suffix = extent and extent.read_json(), ""
        keys = consolidated.get("metadata") if isinstance(consolidated, dict) else None
        return _children_by_key(key + suffix for key in keys) if isinstance(keys, dict) else {}

    def keys_below(self, key: str, depth: int) -> Iterator[str]:
        raise NotImplementedError("Plain HTTP has no listing.")

    def whole_path(self, key: str) -> str:
        return posixpath.join(paths.without_query(self.url), key).rstrip("/")

    def parent(self) -> "HttpTree | None":
        folder = posixpath.dirname(self.whole_path(""))
        return HttpTree(folder) if not folder.endswith(":") else None  # Not above the host.

    def for_later(self, metadata_file: File) -> "HttpTree":
        return HttpTree(self.url, metadata_file.store)


@dataclass(frozen=True)
class ZipTree(ZarrTree):
    """A hierarchy in a zip archive."""

    file: File

    @property
    def is_remote(self) -> bool:
        return self.file.is_remote

    @cached_property
    def entries(self) -> dict[str, zipfile.ZipInfo]:
        """The archive's directory, by key."""
        with zips.open_archive(self.file, "zip") as stream:
            return zips.read_entries(self.file, stream)

    @property
    def is_one_file(self) -> bool:
        return True

    def for_later(self, metadata_file: File) -> "ZipTree":
        return ZipTree(self.file)

    def find(self, key: str) -> KeyExtent | None:
        entry = self.entries.get(key)
        if entry is None:
            return None
        name = f"{self.file.name}#{key}"
        with zips.open_archive(self.file, "zip") as stream:
            start = zips.seek_content(stream, entry, name)
        is_stored = entry.compress_type == zipfile.ZIP_STORED
        if entry.file_size > (self.file.size - start) * (1 if is_stored else zips.MOST_EXPANSION):
            raise DataError(f"{name} claims {entry.file_size:,} bytes, more than the archive has.")
        if is_stored:
            return KeyExtent(self.file, start, entry.file_size)
        store = _DeflatedMemberStore(self.file, start, entry.file_size, entry.CRC)
        return KeyExtent(store.file(name), 0, entry.file_size)

    def children(self, key: str) -> list[str]:
        return sorted(self._children_by_key.get(key, ()))

    @cached_property
    def _children_by_key(self) -> dict[str, set[str]]:
        """For each key, the names right below it that lead to a file of metadata."""
        return _children_by_key(self.entries)

    def keys_below(self, key: str, depth: int) -> Iterator[str]:
        prefix = posixpath.join(key, "")
        names = (name.removeprefix(prefix) for name in self.entries if name.startswith(prefix))
        return (name for name in names if "/." not in f"/{name}" and not name.endswith("/"))


def _children_by_key(keys: Iterable[str]) -> dict[str, set[str]]:
    """Return, for each key, the names right below it that lead to metadata among these keys."""
    children: dict[str, set[str]] = {}
    for key in keys:
        *folders, name = key.split("/")
        if name in METADATA_NAMES and not {"", ".", ".."} & set(folders):
            for depth, folder in enumerate(folders):
                children.setdefault("/".join(folders[:depth]), set()).add(folder)
    return children


@dataclass(frozen=True)
class _DeflatedMemberStore(Store):
    """A deflated member of an archive as a store of one file, so that it can be read by extent."""

    archive: File
    start: int
    """The offset of its compressed bytes."""
    size: int
    """Its bytes once inflated."""
    checksum: int

    def file(self, name: str) -> File:
        self.archive.check_stream_unchanged()
        return File(name, self.size, self.checksum, self)

    def read(self, file: File, offset: int, memory: memoryview) -> None:
        _open_member(self, file.name).read_into(offset, memory)
        self.archive.check_stream_unchanged()

    def backing_file(self, file: File) -> File:
        """Return the archive."""
        return self.archive


@lru_cache(maxsize=16)  # Without its bookmarks, each read of a large shard would start at byte 0.
def _open_member(store: _DeflatedMemberStore, name: str) -> zips.Deflated:
    """Return the stream of a deflated member."""
    return zips.Deflated(store.archive, name, store.start, store.size, store.checksum)
