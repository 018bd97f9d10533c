"""Names in any store, as `os.path` has them for local files.

Use these within `opening`, where one listing answers for a whole remote tree. The parts of
`os.path` that only cut and join text, such as `basename` and `join`, work on any name.
"""

import errno
import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from framefeed.base.errors import DataError
from framefeed.read.addresses import absolute as absolute
from framefeed.read.addresses import is_http, require_well_formed, restored, split_address
from framefeed.read.addresses import is_local as is_local
from framefeed.read.errands import overlapped
from framefeed.read.listings import Folder
from framefeed.read.openings import current_opening
from framefeed.read.openings import opening as opening
from framefeed.read.openings import reopening as reopening
from framefeed.read.stores import File

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Entry(NamedTuple):
    """A remote name, as `os.DirEntry` has a local one."""

    name: str
    path: str
    file: File | None

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return self.file is None

    def is_symlink(self) -> bool:
        return False


def name_of(address: str | os.PathLike[str]) -> str:
    """What the user passed, as the name to use and to show: it has no `~`, and no secret."""
    text = restored(os.fsdecode(address))
    require_well_formed(text)
    if is_local(text):
        return os.path.expanduser(text)
    name = current_opening().name_of(text)
    return name if is_glob(name) else re.sub(r"(?<![:/])/+$", "", name)


def unnumbered(name: str) -> str:
    """Without the number that stands for a query, so that it ends as the file's own name does."""
    return name.partition("?")[0] if is_http(name) else name


def is_file(name: str) -> bool:
    """Unlike a local one, a remote name that cannot be looked at is an error."""
    if is_local(name):
        return os.path.isfile(name)
    try:
        return not name.endswith("/") and bool(File.at(name))
    except FileNotFoundError:
        return False


def is_readable(name: str) -> bool:
    """As `is_file`, but false where access is refused, as it may be for a name that is missing."""
    try:
        return is_file(name)
    except PermissionError:
        return False


def is_folder(name: str) -> bool:
    """A remote folder is there if some file's name starts with it. Plain HTTP has none."""
    if is_local(name):
        return os.path.isdir(name)
    # Azure may keep an empty file for a folder.
    if is_http(name) or (is_readable(name) and File.at(name).size):
        return False
    known = current_opening()
    return known.listings.is_folder(name.rstrip("/"), known.store_of(name))


def exists(name: str) -> bool:
    return os.path.exists(name) if is_local(name) else is_folder(name) or is_file(name)


def missing(name: str) -> FileNotFoundError:
    """The error for a name that is neither a file nor a folder."""
    reason = os.strerror(errno.ENOENT)
    if is_http(name):
        reason = "No such file (HTTP 404). Plain HTTP has no listing, so no folders or globs"
    elif not is_local(name):
        reason = "No such object, and the listing of it as a folder is empty"
    return FileNotFoundError(errno.ENOENT, reason, name)


def _listed(folder: str, deep: bool) -> Folder:
    known = current_opening()
    return known.listings.entries(folder, known.store_of(folder), deep)


def scan(folder: str, deep: bool = True) -> Iterator[os.DirEntry[str] | Entry]:
    """As `os.scandir`. Pass `deep=False` where the folders in it may be large and of no use."""
    if is_local(folder):
        with os.scandir(folder) as entries:
            yield from entries
    elif listed := _listed(folder := folder.rstrip("/"), deep):
        yield from (Entry(name, f"{folder}/{name}", file) for name, file in listed.items())
    else:
        raise missing(folder)


def names_in(folder: str) -> list[str]:
    """As `os.listdir`."""
    return os.listdir(folder) if is_local(folder) else [entry.name for entry in scan(folder)]


def walk(folder: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`: each folder with the names of its folders, which may be pruned, and files."""
    if is_local(folder):
        yield from os.walk(folder)
        return
    listed = _listed(folder := folder.rstrip("/"), True)
    inner = [name for name, file in listed.items() if file is None]
    yield folder, inner, [name for name, file in listed.items() if file is not None]
    for name in inner:
        yield from walk(f"{folder}/{name}")


def is_glob(name: str) -> bool:
    return glob.has_magic(name) and not is_http(name)


def matches(pattern: str) -> list[str]:
    """As `glob.glob` with `**`, in no order."""
    if is_local(pattern):
        return glob.glob(pattern, recursive=True)
    folder, rest = split_address(pattern)
    parts = rest.rstrip("/").split("/")
    while len(parts) > 1 and not glob.has_magic(parts[0]):
        folder += "/" + parts.pop(0)
    found = dict(_matches(folder, parts, deep=len(parts) > 1 or parts == ["**"]))
    if sum(file is None for file in found.values()) > 1:
        _listed(folder, True)  # In place of a listing for each.
    return [name for name, file in found.items() if file is None or not pattern.endswith("/")]


def _matches(folder: str, parts: list[str], deep: bool) -> Iterator[tuple[str, File | None]]:
    part, *rest = parts
    listed = _listed(folder, deep)
    if part == "**":
        yield from _matches(folder, rest or ["*"], deep)
    for name in fnmatch.filter(listed, part) if glob.has_magic(part) else {part} & listed.keys():
        if name[0] == "." != part[0]:
            continue
        if part != "**" and not rest:
            yield f"{folder}/{name}", listed[name]
        elif listed[name] is None:
            yield from _matches(f"{folder}/{name}", parts if part == "**" else rest, deep)


def beside(name: str, relative: str) -> str:
    """The name that the file `name` means by `relative`. A remote one stays in its bucket."""
    if is_local(name):
        return os.path.join(os.path.dirname(name), relative)
    root, key = split_address(name)
    return root + posixpath.normpath(f"/{posixpath.dirname(key)}/{relative}".replace("//", "/"))


def look_ahead(names: Sequence[str]) -> None:
    """Fetch the starts of remote files all at once. A failure is left for their readers to meet."""

    def look(name: str) -> None:
        with suppress(OSError, DataError), File.at(name).open() as stream:
            stream.read(1)

    overlapped(look, {name for name in names if not is_local(name)})


def each(
    work: Callable[[_Item], _Result], items: Sequence[_Item], name: Callable[[_Item], str] = str
) -> list[_Result]:
    """`work` on each item, in order: on many threads at once if any item's `name` is remote."""
    if len(items) > 1 and not all(is_local(name(item)) for item in items):
        return overlapped(work, items)
    return list(map(work, items))
