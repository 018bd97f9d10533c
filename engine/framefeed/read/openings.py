"""What an opener learns of remote stores while it runs."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from framefeed.base.locks import lock_for
from framefeed.read.addresses import (
    STORES,
    choosing_pairs,
    is_http,
    is_local,
    password_of,
    split_address,
)
from framefeed.read.listings import Listings

if TYPE_CHECKING:
    from framefeed.read.stores import File, RemoteStore


class Opening:
    """The stores, files and listings that are known, so that nothing is asked for twice."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options, self.listings = options, Listings()
        self.stores: dict[str, RemoteStore] = {}
        """By the name of a signed address, and by `scheme://bucket` for all others."""
        self._files: dict[str, File | None] = {}
        self._signed: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "listings": Listings(), "_files": {}}

    def adopt(self, file: "File") -> None:
        store = cast("RemoteStore", file.store)
        self._files[file.name], self.stores[file.name] = file, store
        self.stores.setdefault(split_address(file.name)[0], store)

    def name_of(self, address: str) -> str:
        """An address without its password and query, which only its store gets to know.

        Where the query may choose the file, a number takes its place, as in `name?2`.
        """
        if not is_http(address):
            if password_of(address):
                root = split_address(address)[0]
                raise ValueError(f"An address in {root} has an @. Give keys in storage_options.")
            return address
        whole, mark, member = address.partition("#")
        if whole in self.stores or not ("?" in whole or password_of(whole)):
            return address
        with lock_for(self):
            if whole not in self._signed:
                self._signed[whole] = self._register(whole)
        return self._signed[whole] + mark + member

    def _register(self, address: str) -> str:
        root, rest = split_address(address)
        key, asks, query = rest.partition("?")
        store = self._bucket(root.replace("://", f"://{password_of(address)}") + asks + query)
        name = f"{root}/{key}"
        if name in self.stores or any(not p.startswith("token=") for p in choosing_pairs(query)):
            name += f"?{len(self._signed) + 1}"
        else:
            self.stores[name.rpartition("/")[0] + "/"] = store  # For its side files.
        self.stores[name] = store
        return name

    def store_of(self, name: str) -> "RemoteStore":
        if (store := STORES.get(name.partition(":")[0])) is not None:
            return store
        root = split_address(name)[0]
        for known in (name, name.rpartition("/")[0] + "/", root):
            if known in self.stores:
                return self.stores[known]
        return self.stores.setdefault(root, self._bucket(root))

    def _bucket(self, root: str) -> "RemoteStore":
        from framefeed.read.buckets import Bucket  # It imports what imports this.

        return Bucket(root, self.options)

    def file(self, name: str) -> "File":
        name = self.name_of(name)
        folder, _, last = name.rpartition("/")
        if (listed := self.listings.known(folder)) is not None:
            file = listed.get(last)
        elif name in self._files:
            file = self._files[name]
        else:
            file = self._files[name] = self._look_for(name, self.store_of(name))
        if file is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", name)
        return file

    def _look_for(self, name: str, store: "RemoteStore") -> "File | None":
        try:
            return store.file(name)
        except FileNotFoundError:
            return None
        except PermissionError:
            # To one who may list only some folders, S3 refuses a missing name in this way.
            folder, _, last = name.rpartition("/")
            with suppress(OSError):
                if self.listings.entries(folder, store, deep=False).get(last) is None:
                    return None
            raise


_opening: ContextVar[Opening | None] = ContextVar("opening", default=None)


def current_opening() -> Opening:
    return _opening.get() or Opening({})


def opening(storage_options: Mapping[str, Any] | None = None) -> AbstractContextManager[None]:
    """Within this, `File.at` and `paths` use these options, and remember what they find.

    One that is inside another, with the same options or none, is part of it.
    """
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    outer = _opening.get()
    if outer is not None and storage_options in (None, outer.options):
        return resumed(outer)
    return resumed(Opening(dict(storage_options or {})))


@contextmanager
def resumed(known: Opening) -> Iterator[None]:
    """For the work that an opener leaves until it is needed."""
    token = _opening.set(known)
    try:
        yield
    finally:
        _opening.reset(token)


def reopening(*files: "File") -> AbstractContextManager[None]:
    """Within this, the names of these files stand for the stores and versions that they have."""
    known = Opening({})
    for file in files:
        if not is_local(file.name):
            known.adopt(file)
    return resumed(known)
