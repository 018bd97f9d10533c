"""From what users pass, a path, a glob or an array, to descriptions of arrays."""

import errno
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray
from framefeed.formats.memory import in_memory
from framefeed.formats.raw import Raw, open_raw
from framefeed.formats.registry import FORMATS, format_of, recognised
from framefeed.read import paths
from framefeed.read.stores import File, is_local


def expand(address: str | os.PathLike[str]) -> list[tuple[str, str | None]]:
    """The existing paths that an address means, sorted, each with the member after its `#`.

    A name that exists is taken as it is, whatever characters it has.
    """
    text = paths.name_of(address)
    splits: list[tuple[str, str | None]] = [(text, None)]
    splits += [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "#"]
    if text.startswith(("http://", "https://")):
        splits = splits[1:2] or splits  # There a # is never part of the name.
    for path, member in splits:
        if _exists(path, has_member=member is not None):
            return [(path, member)]
    for pattern, member in splits:
        if found := paths.is_glob(pattern) and paths.matches(pattern):
            return [(path, member) for path in sorted(found)]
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


def _exists(path: str, has_member: bool) -> bool:
    if not is_local(path):
        return paths.is_file(path) or (
            paths.is_folder(path) and not (has_member and recognised(path) is None)
        )
    try:
        return bool(File.at(path))
    except DataError:  # A directory, or a device.
        return not has_member or (os.path.isdir(path) and recognised(path) is not None)
    except (OSError, ValueError):
        return False


def stored_arrays(source: Any, label: str) -> list[StoredArray]:
    """The arrays that `source` stands for, in order. `label` names one that has no path."""
    if isinstance(source, StoredArray):
        return [source]
    if isinstance(source, list | tuple):
        if not source:
            raise ValueError(f"The list of sources for {label} is empty.")
        return [a for i, item in enumerate(source) for a in stored_arrays(item, f"{label}[{i}]")]
    if isinstance(source, str | os.PathLike):
        matches = expand(source)
        warn_of_order(source, matches)
        return [a for path, part in matches for a in FORMATS[format_of(path)].arrays(path, part)]
    if isinstance(source, Raw):
        return [open_raw(source)]
    return [in_memory(source, f"array {label}")]
