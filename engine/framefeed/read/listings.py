"""The folders of remote stores, as the names of their files imply them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from framefeed.read.stores import File, RemoteStore

Folder: TypeAlias = dict[str, "File | None"]
"""The names in a folder. Those of folders have no file."""
_GLANCE = 999  # Files. Less than a page of a listing, so that no second one is asked for.


class Listings:
    """What has been listed so far. Names of folders end in no slash."""

    def __init__(self) -> None:
        self._folders: dict[str, Folder] = {}
        self._trees: set[str] = set()
        """The folders that were listed to the bottom."""
        self._begun: dict[str, Iterator[File | str]] = {}
        """Such listings that `is_folder` has left unfinished."""

    def known(self, folder: str) -> Folder | None:
        """Its entries, if they take no request."""
        is_known = folder in self._folders or self._is_in_tree(folder)
        return self._folders.get(folder, {}) if is_known else None

    def entries(self, folder: str, store: "RemoteStore", deep: bool) -> Folder:
        """With `deep`, the same listing answers for all that is below the folder."""
        if not self._is_in_tree(folder):
            if deep:
                begun = self._begun.pop(folder, None)
                self._add_tree(folder, begun or store.listing(folder, True))
            elif folder not in self._folders:
                self._folders[folder] = _tree(folder, store.listing(folder, False))[folder]
        return self._folders.get(folder, {})

    def is_folder(self, name: str, store: "RemoteStore") -> bool:
        """This lists no more than a page. `entries` goes on from there."""
        above, _, last = name.rpartition("/")
        if (around := self.known(above)) is not None:
            return last in around and around[last] is None
        if name in self._begun:
            return True
        if name not in self._trees:
            rest = iter(store.listing(name, True))
            if len(first := list(islice(rest, _GLANCE))) == _GLANCE:
                self._begun[name] = chain(first, rest)
                return True
            self._add_tree(name, first)
        return bool(self._folders[name])

    def _is_in_tree(self, folder: str) -> bool:
        while folder and folder not in self._trees:
            folder = folder.rpartition("/")[0]
        return bool(folder)

    def _add_tree(self, folder: str, listing: Iterable["File | str"]) -> None:
        self._folders.update(_tree(folder, listing))
        self._trees.add(folder)  # Last, since other threads take it that the folders are there.


def _tree(root: str, listing: Iterable["File | str"]) -> dict[str, Folder]:
    """Some tools mark a folder with an empty object of its name, so a folder wins over a file."""
    tree: dict[str, Folder] = {root: {}}

    def enter(folder: str) -> Folder:
        if folder not in tree:
            above, _, name = folder.rpartition("/")
            enter(above)[name], tree[folder] = None, {}
        return tree[folder]

    for entry in listing:
        if isinstance(entry, str):
            enter(entry)
        elif entry.name not in tree:
            above, _, name = entry.name.rpartition("/")
            enter(above)[name] = entry
    return tree
