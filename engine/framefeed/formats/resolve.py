"""From what users pass (a path, a glob, an `ff.Raw`, an array, or a list) to `StoredArray`s.

A *location* is a path or a glob, which may end in `#member` to select an array of a container.
The member may have wildcards too (`wildcards.py`).
"""

import errno
import os
from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray
from framefeed.formats.numeric_order import TextOrder, sort_numerically
from framefeed.formats.raw import Raw, describe_raw
from framefeed.formats.registry import FORMATS, find_format, member_matches, recognised_format
from framefeed.formats.user_arrays import describe_user_array
from framefeed.storage import paths
from framefeed.storage.failures import ignores_ranges
from framefeed.storage.file import File
from framefeed.storage.streams import PAGE_BYTES
from framefeed.storage.urls import has_wildcard, is_http


def stored_arrays(source: Any, label: str) -> list[StoredArray]:
    """Describe the arrays that `source` stands for, in order. `label` names one with no path."""
    with paths.storage_session():
        return _describe_source(source, label)


def _describe_source(source: Any, label: str) -> list[StoredArray]:
    """Do the work of `stored_arrays`, within its session."""
    if isinstance(source, StoredArray):
        return [source]
    if isinstance(source, list | tuple):
        return _describe_each(source, label)
    if isinstance(source, str | os.PathLike):
        return _describe_location(source)
    if isinstance(source, Raw):
        _require_ranges(paths.normalize(source.path))
        return [describe_raw(source)]
    return [describe_user_array(source, f"array {label}")]


def _describe_location(location: str | os.PathLike[str]) -> list[StoredArray]:
    """Describe the arrays at a path, or at each match of a glob."""
    matches = expand_location(location)
    arrays = list(chain.from_iterable(paths.map_paths(_describe_match, matches, itemgetter(0))))
    as_text = sorted(matches, key=itemgetter(0))
    if as_text == matches:
        return arrays
    names = tuple(path if member is None else f"{path}#{member}" for path, member in as_text)
    text_order = TextOrder(paths.normalize(location), names)
    return [array._replace(text_order=text_order) for array in arrays]


def _describe_each(sources: Sequence[Any], label: str) -> list[StoredArray]:
    """Describe a list of sources end to end, all at once if any is remote."""
    if not sources:
        raise ValueError(f"The list of sources for {label} is empty.")
    locations = [_location_in(source) for source in sources]

    def describe(index: int) -> list[StoredArray]:
        return _describe_source(sources[index], f"{label}[{index}]")

    described = paths.map_paths(describe, range(len(sources)), locations.__getitem__)
    return list(chain.from_iterable(described))


def _location_in(source: Any) -> str:
    """Return the location that a source names, or "" for an array or a list."""
    path = source.path if isinstance(source, Raw) else source
    return paths.normalize(path) if isinstance(path, str | os.PathLike) else ""


def _describe_match(match: tuple[str, str | None]) -> list[StoredArray]:
    """Have its format describe a path and member from `expand_location`."""
    path, member = match
    _require_ranges(path)
    describe = partial(FORMATS[find_format(path)].arrays, path)
    matches = member_matches(path, member)
    if not matches:
        return describe(member)
    by_match = paths.map_paths(describe, [match.key for match in matches], lambda _: path)
    pairs = zip(matches, by_match, strict=True)
    return [array._replace(match=found) for found, arrays in pairs for array in arrays]


def _require_ranges(path: str) -> None:
    """Refuse a file of arrays that its server gives only whole, unless it is tiny."""
    if is_http(path) and not paths.is_folder(path):
        file = File.stat(path)
        if not file.has_ranges and file.size > PAGE_BYTES:
            raise ignores_ranges().error(path)


def list_locations(given: Any) -> list[Any]:
    """Return a location, or those of a list. Any of its entries may be a list in turn."""
    if not isinstance(given, list | tuple):
        return [given]
    listed = [location for entry in given for location in list_locations(entry)]
    if not listed:
        raise ValueError("The list of paths is empty.")
    return listed


def expand_location(location: str | os.PathLike[str]) -> list[tuple[str, str | None]]:
    """Return the existing paths that a location means, each with the member after its `#`.

    They come in numeric order. A name may itself contain `#` or `*`, so each reading is tried until
    one finds something. A name that exists is taken as it is, whatever characters it has.
    """
    text = paths.normalize(location)
    whole: list[tuple[str, str | None]] = [(text, None)]
    with_member: list[tuple[str, str | None]] = [
        (text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "#"
    ]
    if not paths.is_remote(text):
        finders, readings = (_find_literally, _find_by_glob), whole + with_member
    elif "*" in text.partition("#")[0]:  # Each guess is a request, so the likeliest come first.
        finders, readings = (_find_by_glob, _find_literally), with_member + whole
    else:
        finders, readings = (_find_literally, _find_by_glob), with_member + whole
    for find in finders:
        for path, member in readings:
            if found := find(path, member):
                return [(name, member) for name in sort_numerically(found)]
    if paths.is_glob(text):
        raise FileNotFoundError(errno.ENOENT, "No file matches", text)
    raise paths.not_found_error(text)


def _find_literally(path: str, member: str | None) -> list[str]:
    """Return `[path]` if it exists. With a member, a folder counts only if it has a format."""
    if member is None:
        exists = paths.exists(path)
    elif paths.is_folder(path):
        exists = recognised_format(path) is not None
    else:
        exists = paths.is_file(path)
    return [path] if exists else []


def _find_by_glob(path: str, member: str | None) -> list[str]:
    """Return the matches of `path`, if it is a glob; or only itself, if it is one of them."""
    matches = paths.glob_matches(path) if paths.is_glob(path) else []
    if path in matches:
        return [path]
    if matches and not paths.is_remote(path):
        _require_searchable(path, matches)
    return matches


def _require_searchable(pattern: str, matches: list[str]) -> None:
    """Refuse a local pattern that leads to a folder which `glob` passes over, or enters for ever.

    Under `**`, a broken link is let be, since nothing says that it stood for a folder.
    """
    parts = pattern.rstrip("/").split("/")
    searched = {match.rpartition("/")[0] for match in matches}
    for depth, part in enumerate(parts, 1):
        prefix = "/".join(parts[:depth])
        if part == "**":
            names = [name.removesuffix("/") for name in paths.glob_matches(f"{prefix}/")]
            for link in filter(os.path.islink, names):
                _refuse_circle(pattern, link)
        elif depth < len(parts) and not os.path.exists(prefix):
            names = paths.glob_matches(prefix)
        else:
            continue
        for name in sorted(set(names) - searched):
            _require_open(pattern, name, is_listed=part == "**" or has_wildcard(parts[depth]))


def _refuse_circle(pattern: str, link: str) -> None:
    """Refuse a link to a folder above it, which `**` would follow until the system refused."""
    if any(os.path.samefile(link, parent) for parent in Path(link).parents):
        raise DataError(
            f"{link} is a link to a folder above it, so {pattern} would give the same files again "
            "and again. In place of **, give a * for each level."
        )


def _require_open(pattern: str, name: str, is_listed: bool) -> None:
    """Refuse a broken link, and a folder that cannot be entered, or listed where it has to be."""
    if not os.path.exists(name):
        raise DataError(
            f"{name} is a link that leads nowhere, so {pattern} may lack files. Mend it, or "
            "remove it."
        )
    # Most disks have a lost+found, which only root may enter.
    if os.path.isdir(name) and os.path.basename(name) != "lost+found":
        if not os.access(name, os.R_OK | os.X_OK if is_listed else os.X_OK, effective_ids=True):
            reason = f"{pattern} leads to a folder that is closed to you. Narrow the glob"
            raise PermissionError(errno.EACCES, reason, name)
