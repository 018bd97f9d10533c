"""HDF5 files in a bucket, as h5py's groups and datasets. Importing this imports h5py.

HDF5 reads them through a stream, and would take that same stream for any other file that one
names. So links and virtual datasets are followed here, and HDF5 is never let to try.
"""

import atexit
import gc
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import h5py
from h5py._objects import phil

from framefeed.base.errors import DataError
from framefeed.formats.hdf5.files import linked_name
from framefeed.formats.hdf5.remote_virtual import Virtual
from framefeed.read import paths
from framefeed.read.errands import abandon_all, aside
from framefeed.read.stores import File
from framefeed.read.streams import Stream, kept_bytes

_MOST_LINKS = 16  # As for HDF5.
_in_use: set[object] = set()


@atexit.register
def _take_the_lock() -> None:
    """Python is about to stop other threads where they are. One that had h5py's lock would keep
    it, and freeing h5py's objects would then hang."""
    if _in_use:
        abandon_all()
        phil.acquire()


@contextmanager
def root_of(path: str, fetched: Mapping[int, bytes]) -> Iterator[Any]:
    """The root group. `fetched` has parts of the file that are at hand, by their offsets."""
    with ExitStack() as stack:
        _in_use.add(stack)
        stack.callback(_in_use.discard, stack)
        files = _Files(stack)
        try:
            yield files.root(path, fetched)
        finally:
            # HDF5 may have taken a failed request for damage, or for something that is absent.
            if files.failures:
                raise files.failures[0] from None


class _Stream(Stream):
    """It is read under h5py's lock, which any thread needs when its garbage collector frees one of
    h5py's objects. So a read takes no other lock, and nothing is collected while it waits."""

    def __init__(self, file: File, fetched: Mapping[int, bytes], failures: list[BaseException]):
        super().__init__(file)
        self._fetched, self._failures = fetched, failures

    def readinto(self, buffer: Any) -> int:
        memory = memoryview(buffer).cast("B")
        if len(content := self._fetched.get(self.tell(), b"")) >= len(memory):
            memory[:] = content[: len(memory)]
            return len(memory)
        if self._failures:
            raise self._failures[0]
        collects = gc.isenabled()
        gc.disable()
        try:
            if kept_bytes(self.file, self.tell(), len(memory)) is not None:
                return super().readinto(memory)
            # Giving up frees the lock. The request goes on, so it may not have HDF5's memory.
            count: int = aside(partial(super().readinto, own := bytearray(len(memory))))
            memory[:count] = memoryview(own)[:count]
            return count
        except BaseException as error:
            self._failures.append(error)
            raise
        finally:
            if collects:
                gc.enable()

    def _follow_leaps(self, nbytes: int) -> None:
        """This would wait for threads that other files share."""


class _Files:
    """A file and those that it leads to. Each is opened once, so that its nodes compare equal."""

    def __init__(self, stack: ExitStack) -> None:
        self.failures: list[BaseException] = []
        self._stack, self._roots = stack, dict[str, "_Group"]()
        stack.callback(self._roots.clear)  # They refer to this.

    def root(self, path: str, fetched: Mapping[int, bytes] = {}) -> "_Group":
        if path not in self._roots:
            access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
            stream = _Stream(File.at(path), fetched, self.failures)
            access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stream)
            opened = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access)
            handle = self._stack.enter_context(h5py.File(opened))
            self._roots[path] = _Group(handle["/"].id, self, path)
        return self._roots[path]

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
