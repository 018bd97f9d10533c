"""Wildcards after a `#`, which match a container's members as a glob matches files.

A member's *key* is its path within the container. A format says which names are in a group, and
`match_members` walks those groups that the pattern leads to.
"""

import fnmatch
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from framefeed.base.errors import DataError
from framefeed.formats.numeric_order import sort_numerically

_MOST_DEPTH = 32
_FIRST_TO_LAST_WILDCARD = re.compile(r"[*?[].*[*?\]]|[*?]", re.DOTALL)

NamesIn: TypeAlias = Callable[[Sequence[str]], Iterable[Collection[str]]]
"""Given the keys of groups, it returns the names in each. An array has none; the root is ""."""


class MemberMatch(NamedTuple):
    """A member that a pattern has matched."""

    key: str
    wildcards: tuple[str, ...] = ()
    """For each name in the pattern that has wildcards, its text from the first to the last."""
    texts: tuple[str, ...] = ()
    """What each of those stood for. Fields are paired by these."""

    def inner(self, name: str, wildcard: str = "", text: str = "") -> "MemberMatch":
        """Return the match of a name in this group, which a wildcard may have led to."""
        key = posixpath.join(self.key, name) if name else self.key
        if not wildcard:
            return self._replace(key=key)
        return MemberMatch(key, (*self.wildcards, wildcard), (*self.texts, text))


def match_members(path: str, pattern: str, names_in: NamesIn) -> list[MemberMatch]:
    """Return the arrays and groups of the container at `path` that match, in numeric order."""
    parts = [part for part in pattern.split("/") if part]
    found = [MemberMatch("")]
    for part in [*parts, "*"] if parts[-1] == "**" else parts:
        if part == "**":
            found = [
                group.inner(below, part, below)
                for group in found
                for below in _keys_below(path, group.key, names_in)
            ]
        else:
            listings = names_in([group.key for group in found])
            found = [
                match
                for group, names in zip(found, listings, strict=True)
                for match in _match_names(group, part, names)
            ]
    by_key = {match.key: match for match in found}
    # `**` may match a group as well as the arrays in it, which must not come twice.
    groups = {key[:at] for key in by_key for at, letter in enumerate(key) if letter == "/"}
    return [by_key[key] for key in sort_numerically(by_key.keys() - groups)]


def match_keys(path: str, pattern: str, keys: Iterable[str]) -> list[MemberMatch]:
    """Do as `match_members` for a container whose keys are all known."""
    names = defaultdict(set)
    for key in keys:
        parts = key.split("/")
        for depth, part in enumerate(parts):
            names["/".join(parts[:depth])].add(part)
    return match_members(path, pattern, lambda groups: [names[group] for group in groups])


def without_coordinates(
    matches: list[MemberMatch], coordinates: Collection[str]
) -> list[MemberMatch]:
    """Return the matches that are data, so that `t*` leaves out `time`; or all if none is."""
    return [match for match in matches if match.key not in coordinates] or matches


def _match_names(group: MemberMatch, part: str, names: Collection[str]) -> Iterator[MemberMatch]:
    """Yield the names in a group that match. One that is spelled as the pattern is the only one."""
    span = _FIRST_TO_LAST_WILDCARD.search(part)
    if part in names:
        yield group.inner(part)
    elif span:
        after = len(part) - span.end()
        for name in fnmatch.filter(names, part):
            if part.startswith(".") or not name.startswith("."):  # Hidden, as for `glob`.
                yield group.inner(name, span[0], name[span.start() : len(name) - after])


def _keys_below(path: str, top: str, names_in: NamesIn, below: str = "") -> Iterator[str]:
    """Yield "" and the key of everything in and below the group `top`, relative to it."""
    key = posixpath.join(top, below).rstrip("/")
    if below.count("/") >= _MOST_DEPTH:
        raise DataError(
            f"{path}#{key:.80} goes on for over {_MOST_DEPTH} levels, so its links seem to lead in "
            "a circle. In place of **, give a * for each level."
        )
    yield below
    (names,) = names_in([key])
    for name in names:
        if not name.startswith("."):
            yield from _keys_below(path, top, names_in, posixpath.join(below, name))
