"""From what users pass, a path, a glob or an array, to descriptions of arrays."""

import errno
import os
import re
from collections.abc import Sequence
from itertools import chain, pairwise, product
from operator import itemgetter
from typing import Any

from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray
from framefeed.formats.memory import in_memory
from framefeed.formats.raw import Raw, open_raw
from framefeed.formats.registry import FORMATS, format_of, recognised
from framefeed.read import paths


def expand(address: str | os.PathLike[str]) -> list[tuple[str, str | None]]:
    """The existing paths that an address means, sorted, each with the member after its `#`.

    A local name that exists is taken as it is, whatever characters it has.
    """
    text = paths.name_of(address)
    splits: list[tuple[str, str | None]] = [(text, None)]
    splits += [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "#"]
    ways = [_named, _matched]
    if not paths.is_local(text):  # Each guess is a request, so the likeliest come first.
        splits, ways = [*splits[1:], splits[0]], ways[::-1]
    for way, (path, member) in product(ways, splits):
        if found := way(path, member is not None):
            return [(name, member) for name in sorted(found)]
    if paths.is_glob(text):
        raise FileNotFoundError(errno.ENOENT, "No file matches", text)
    raise paths.missing(text)


def warn_of_order(pattern: object, matches: Sequence[tuple[str, str | None]]) -> None:
    """Warn once if sorting by text has put a larger number before a smaller one."""
    for (first, _), (second, _) in pairwise(matches):
        earlier, later = re.split(r"(\d+)", first), re.split(r"(\d+)", second)
        if earlier[::2] == later[::2] and [*map(int, earlier[1::2])] > [*map(int, later[1::2])]:
            warn(
                f"The matches of {pattern} are sorted as text, so {first} comes before {second}. "
                "To choose the order, pass a list, such as sorted(paths, key=lambda p: (len(p), "
                "p)), or pad the numbers with zeros."
            )
            return


def _named(path: str, has_member: bool) -> list[str]:
    if not has_member:
        return [path] * paths.exists(path)
    return [path] * (recognised(path) is not None if paths.is_folder(path) else paths.is_file(path))


def _matched(pattern: str, _: bool) -> list[str]:
    return paths.matches(pattern) if paths.is_glob(pattern) else []


def _name_in(source: Any) -> str:
    path = source.path if isinstance(source, Raw) else source
    return paths.name_of(path) if isinstance(path, str | os.PathLike) else ""


def _arrays_at(match: tuple[str, str | None]) -> list[StoredArray]:
    return FORMATS[format_of(match[0])].arrays(*match)


def stored_arrays(source: Any, label: str) -> list[StoredArray]:
    """The arrays that `source` stands for, in order. `label` names one that has no path."""
    with paths.opening():
        return _stored_arrays(source, label)


def _stored_arrays(source: Any, label: str) -> list[StoredArray]:
    if isinstance(source, StoredArray):
        return [source]
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError(f"The list of sources for {label} is empty.")
        named = [(item, f"{label}[{i}]", _name_in(item)) for i, item in enumerate(source)]
        return [*chain(*paths.each(lambda n: _stored_arrays(*n[:2]), named, itemgetter(2)))]
    if isinstance(source, str | os.PathLike):
        matches = expand(source)
        warn_of_order(source, matches)
        return [*chain(*paths.each(_arrays_at, matches, itemgetter(0)))]
    if isinstance(source, Raw):
        return [open_raw(source)]
    return [in_memory(source, f"array {label}")]
