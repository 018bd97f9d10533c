"""Which of a container's arrays a `#` selector means, and what to suggest if it means none."""

import difflib
import math
import re
from collections.abc import Collection, Mapping

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import NoDefaultError, selector_advice
from framefeed.formats.numeric_order import sort_numerically
from framefeed.storage.urls import has_wildcard

COORDINATE_LISTS = "coordinates", "bounds", "climatology"
"""The attributes in which CF names arrays that describe another, and are not data."""

# The usual names of coordinates that a file does not mark, as PDEBench's `x-coordinate` and
# `grid/x`. A name proves nothing, so these only steer the suggestion.
_COORDINATE_NAME = re.compile(
    r"(^|[/_-])(coord(inate)?s?|bnds|bounds|lat(itude)?|lon(gitude)?)$"
    r"|(^|/)(grid|dimensions|times?)(/|$)",
    re.IGNORECASE,
)
_NUMBERED_GROUP = re.compile(r"\d+(?=/)")


def choose_member(
    path: str, member: str | None, shapes: Mapping[str, Shape], coordinates: Collection[str] = ()
) -> str:
    """Return `member` if it is among a container's arrays, or with no member its only data.

    Anything else is a `DataError` that lists the choices.

    Args:
        path: The container.
        member: The selector, if there is one.
        shapes: The shape of each array, by its selector.
        coordinates: Those that the file marks as axes, coordinates or bounds.
    """
    if member is not None and member in shapes:
        return member
    if not shapes:
        raise DataError(f"{path} holds no arrays of numbers.")
    data = sort_numerically([name for name in shapes if name not in coordinates] or shapes)
    if not member and len(data) == 1:
        return data[0]
    likeliest = max(data, key=lambda name: _likeness_to_data(name, shapes[name]))
    if not member:
        advice = selector_advice(path, data, likeliest) + _wildcard_advice(likeliest, data)
        raise NoDefaultError(f"{path} holds {len(data)} arrays. {advice}")
    # Only a slip of the pen leads to a coordinate: `temp` is no attempt at `time`.
    close = [
        name
        for name in difflib.get_close_matches(member, shapes, n=3, cutoff=0.6)
        if not (name in coordinates or _COORDINATE_NAME.search(name))
    ]
    slips = difflib.get_close_matches(member, shapes, n=1, cutoff=0.85)
    nearest = (slips or close or [likeliest])[0]
    wanted = f"that matches {member!r}" if has_wildcard(member) else repr(member)
    advice = selector_advice(path, sort_numerically(shapes), nearest)
    raise DataError(f"{path} has no array {wanted}. {advice}")


def _likeness_to_data(name: str, shape: Shape) -> tuple[bool, bool, int, int]:
    """Return a key that is greatest for the array that a user most likely wants."""
    return not _COORDINATE_NAME.search(name), len(shape) > 1, math.prod(shape), len(shape)


def _wildcard_advice(example: str, names: Collection[str]) -> str:
    """Return how to join an array with its like in other numbered groups, if there are any."""
    pattern = _NUMBERED_GROUP.sub("*", example)
    alike = sum(_NUMBERED_GROUP.sub("*", name) == pattern for name in names)
    return f" To join all {alike:,} of that name, end the path in #{pattern}" if alike > 1 else ""
