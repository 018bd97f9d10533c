"""HDF5 files in a bucket, as h5py's groups and datasets. Importing this imports h5py.

HDF5 reads them through a stream, and would take that same stream for any other file that one
names. So links and virtual datasets are followed here, and HDF5 is never let to try.
"""

import atexit
import gc
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import h5py
from h5py._objects import phil

from framefeed.base.errors import DataError
from framefeed.formats.hdf5.files import linked_name
from framefeed.formats.hdf5.remote_virtual import Virtual
from framefeed.read import paths
from framefeed.read.errands import Errands
from framefeed.read.stores import File
from framefeed.read.streams import Stream, kept_bytes

_MOST_LINKS = 16  # As for HDF5.
_open: set["_Files"] = set()
_exiting = threading.Event()


@atexit.register
def _close_all() -> None:
    """Python is about to stop other threads where they are, so their files are closed here.

    HDF5 would do it once Python has gone, and crash on the streams. h5py's lock is never given
    back: a thread that was stopped with it would hang the freeing of h5py's objects.
    """
    _exiting.set()
    if still_open := list(_open):
        for files in still_open:
            files.errands.close()  # Whoever has the lock may be waiting for a request.
        phil.acquire()
        for files in still_open:
            files.close()


@contextmanager
def root_of(path: str, fetched: Mapping[int, bytes]) -> Iterator[Any]:
    """The root group. `fetched` has parts of the file that are at hand, by their offsets."""
    with closing(_Files()) as files:
        try:
            yield files.root(path, fetched)
        finally:
            # HDF5 may have taken a failed request for damage, or for something that is absent.
            if files.failures:
                raise files.failures[0] from None


class _Stream(Stream):
    """HDF5 reads it under h5py's lock. Requests are errands, so that giving up frees the lock."""

    def __init__(self, file: File, fetched: Mapping[int, bytes], files: "_Files") -> None:
        super().__init__(file)
        self._fetched, self._errands, self._failures = fetched, files.errands, files.failures

    def readinto(self, buffer: Any) -> int:
        memory, offset = memoryview(buffer).cast("B"), self.tell()
        content = self._fetched.get(offset, b"")[: len(memory)]
        if len(content) < len(memory):
            content = kept_bytes(self.file, offset, len(memory)) or self._requested(len(memory))
        memory[: len(content)] = content
        self.seek(offset + len(content))
        return len(content)

    def _requested(self, nbytes: int) -> Any:
        if self._failures:
            raise self._failures[0]
        memory = memoryview(bytearray(nbytes))  # Not HDF5's, which an errand may outlive.
        # An errand's thread that collected one of h5py's objects would wait for our lock.
        collects = gc.isenabled()
        gc.disable()
        try:
            return memory[: self._errands.run_one(partial(super().readinto, memory))]
        except BaseException as error:
            self._failures.append(error)
            raise
        finally:
            if collects:
                gc.enable()

    def _follow_leaps(self, nbytes: int) -> None:
        """Two equal leaps between the blocks of shuffled frames say nothing of the next."""


class _Files:
    """A file and those that it leads to. Each is opened once, so that its nodes compare equal."""

    def __init__(self) -> None:
        self.errands, self.failures = Errands(), list[BaseException]()
        self._handles: list[Any] = []
        self._roots: dict[str, _Group] = {}
        _open.add(self)

    def root(self, path: str, fetched: Mapping[int, bytes] = {}) -> "_Group":
        if path not in self._roots:
            handle = self._opened(path, _Stream(File.at(path), fetched, self))
            self._roots[path] = _Group(handle["/"].id, self, path)
        return self._roots[path]

    def _opened(self, path: str, stream: _Stream) -> Any:
        if _exiting.is_set():
            raise CancelledError
        # Under the lock, so that `_close_all` finds everything that refers to the stream.
        with phil, closing(h5py.h5p.create(h5py.h5p.FILE_ACCESS)) as access:
            access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stream)
            opened = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access)
            self._handles.append(h5py.File(opened))
        return self._handles[-1]

    def close(self) -> None:
        self.errands.close()
        for handle in self._handles:
            handle.close()
        self._roots.clear()  # They refer to this.
        _open.discard(self)

    def node(self, path: str, address: str) -> Any:
        return self.root(path).get(address) if paths.is_file(path) else None

    def __contains__(self, path: str) -> bool:
        return path in self._roots


class _Group(h5py.Group):  # type: ignore[misc]
    def __init__(self, identifier: Any, files: _Files, path: str) -> None:
        super().__init__(identifier)
        self._files, self._path, self._looked_ahead = files, path, False

    def __getitem__(self, address: str | bytes) -> Any:
        if (node := self.get(address)) is None:
            raise KeyError(address)
        return node

    def __contains__(self, address: str | bytes) -> bool:
        above, name = posixpath.split(os.fsdecode(address).rstrip("/") or "/")
        parent = self.get(above)
        return isinstance(parent, _Group) and (name in ("", ".") or bool(parent._link(name)))

    def get(self, name: str | bytes, default: Any = None, getlink: bool = False) -> Any:
        if getlink:
            return self._link(os.fsdecode(name)) or default
        node = self._follow(os.fsdecode(name), _MOST_LINKS)
        return default if node is None else node

    def _link(self, name: str) -> Any:
        links, key = self.id.links, os.fsencode(name)
        if not links.exists(key):
            return None
        match links.get_info(key).type:
            case h5py.h5l.TYPE_SOFT:
                return h5py.SoftLink(os.fsdecode(links.get_val(key)))
            case h5py.h5l.TYPE_EXTERNAL:
                return h5py.ExternalLink(*map(os.fsdecode, links.get_val(key)))
        return h5py.HardLink()

    def _follow(self, address: str, links_left: int) -> Any:
        node = self._files.root(self._path) if address.startswith("/") else self
        for name in address.split("/"):
            if name not in ("", "."):
                node = node._child(name, links_left) if isinstance(node, _Group) else None
        return node

    def _child(self, name: str, links_left: int) -> Any:
        link = self._link(name)
        if isinstance(link, h5py.HardLink):
            return self._wrapped(super().__getitem__(os.fsencode(name)))
        if link is None or not links_left:
            return None
        if isinstance(link, h5py.SoftLink):
            return self._follow(link.path, links_left - 1)
        if (path := linked_name(self._path, link.filename)) not in self._files:
            self._look_ahead()
            if not paths.is_file(path):
                return None
        return self._files.root(path)._follow(link.path, links_left - 1)

    def _look_ahead(self) -> None:
        """One who follows a link to another file is likely to follow its neighbours too."""
        if not self._looked_ahead:
            links, self._looked_ahead = (self.get(name, getlink=True) for name in self), True
            given = (link.filename for link in links if isinstance(link, h5py.ExternalLink))
            paths.look_ahead([linked_name(self._path, name) for name in given])

    def _wrapped(self, node: Any) -> Any:
        if isinstance(node, h5py.Group):
            return _Group(node.id, self._files, self._path)
        if isinstance(node, h5py.Dataset) and node.is_virtual:
            return Virtual(node.id, self._files.node)
        if isinstance(node, h5py.Dataset) and node.external:
            return _External(node.id, readonly=True)
        return node


class _External(h5py.Dataset):  # type: ignore[misc]
    """HDF5 would look for its raw files on this machine."""

    def __getitem__(self, *_: Any, **__: Any) -> Any:
        raise DataError(
            f"{self.file.filename}#{self.name} keeps its values in raw files. From a bucket these "
            "are read only if there is one, of plain numbers. Open them with ff.Raw."
        )

    read_direct = __getitem__
