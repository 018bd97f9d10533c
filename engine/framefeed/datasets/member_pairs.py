"""Whether fields that were opened with the same wildcard after `#` come from the same groups.

Fields are paired by position. If one group lacks `u` and another lacks `v`, then `*/u` and `*/v`
have equally many matches, and each trajectory between those two would get another's `v`.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations, zip_longest
from typing import NamedTuple

from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray

_REMEDY = "Narrow the wildcards, or give each field a list of its arrays."


class ArrayMatch(NamedTuple):
    """One array of a field that was opened with wildcards."""

    name: str
    matched: tuple[tuple[str, str], ...] = ()
    """The wildcards that led to it, each with what it stood for."""
    frames: int | None = None
    """None where arrays that belong together need not have equally many."""


def list_matches(
    arrays: Sequence[StoredArray], frames: Sequence[int] = ()
) -> tuple[ArrayMatch, ...]:
    """Return a match for each of a field's arrays, or none if no wildcard led to any."""
    if not any(array.match and array.match.wildcards for array in arrays):
        return ()
    matches = []
    for number, array in enumerate(arrays):
        matched = zip(array.match.wildcards, array.match.texts, strict=True) if array.match else ()
        matches.append(ArrayMatch(array.name, tuple(matched), frames[number] if frames else None))
    return tuple(matches)


def require_same_matches(fields: Mapping[str, Sequence[ArrayMatch]]) -> None:
    """Refuse fields whose wildcards matched some names alike, but not all."""
    for (name, own), (other, others) in combinations(fields.items(), 2):
        matched = {match.matched for match in own if match.matched}
        if matched.isdisjoint(match.matched for match in others):
            continue
        for first, second in zip_longest(own, others, fillvalue=ArrayMatch("nothing more")):
            if first.matched != second.matched:
                raise DataError(
                    f"Field {name!r} has {first.name} where {other!r} has {second.name}, so their "
                    f"frames would be paired wrongly. {_REMEDY}"
                )
            if None not in (first.frames, second.frames) and first.frames != second.frames:
                raise DataError(
                    f"{first.name} has {first.frames:,} frames, but {second.name} has "
                    f"{second.frames:,}, so the fields {name!r} and {other!r} do not pair up. If "
                    "several axes count frames, set frame_ndim."
                )
