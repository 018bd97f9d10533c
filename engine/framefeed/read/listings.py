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
        self._trees: dict[str, dict[str, Folder]] = {}
        """For each folder that was listed to the bottom, it and all those below it."""
        self._levels: dict[str, Folder] = {}
        self._begun: dict[str, Iterator[File | str]] = {}

    def _known(self, folder: str) -> Folder | None:
        above = folder
        while "/" in above:
            if (tree := self._trees.get(above)) is not None:
                return tree.get(folder, {})
            above = above.rpartition("/")[0]
        return None

    def _around(self, name: str) -> Folder | None:
        above = name.rpartition("/")[0]
        known = self._known(above)
        return self._levels.get(above) if known is None else known

    def cover(self, name: str) -> bool:
        """Whether `file` knows about this name."""
        return self._around(name) is not None

    def file(self, name: str) -> "File | None":
        return (self._around(name) or {}).get(name.rpartition("/")[2])

    def is_folder(self, name: str, store: "RemoteStore") -> bool:
        """This lists no more than a page. `entries` goes on from there."""
        if (around := self._around(name)) is not None:
            return around.get(name.rpartition("/")[2], False) is None
        if name not in self._trees and name not in self._begun:
            rest = iter(store.listing(name, True))
            if len(first := list(islice(rest, _GLANCE))) < _GLANCE:
                self._trees[name] = _tree(name, first)
            else:
                self._begun[name] = chain(first, rest)
        return name in self._begun or bool(self._known(name))

    def entries(self, folder: str, store: "RemoteStore", deep: bool) -> Folder:
        """With `deep`, the same listing answers for all that is below the folder."""
        if (known := self._known(folder)) is not None:
            return known
        if deep:
            listing = self._begun.pop(folder, None) or store.listing(folder, True)
            self._trees[folder] = _tree(folder, listing)
            return self._trees[folder][folder]
        if folder not in self._levels:
            self._levels[folder] = _tree(folder, store.listing(folder, False))[folder]
        return self._levels[folder]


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
