"""Whether fields that were opened with the same wildcard after `#` come from the same groups.

Fields are paired by position. If one group lacks `u` and another lacks `v`, then `*/u` and `*/v`
have equally many matches, and each trajectory between those two would get another's `v`.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations, zip_longest

from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray

_REMEDY = "Narrow the wildcards, or give each field a list of its arrays."


def require_same_matches(
    arrays: Mapping[str, Sequence[StoredArray]], frames: Mapping[str, Sequence[int]] | None = None
) -> None:
    """Refuse fields whose wildcards matched some names alike, but not all.

    Args:
        arrays: Each field's arrays, in order.
        frames: The frames of each of those, if arrays that belong together must agree in them.
    """
    for (name, own), (other, others) in combinations(arrays.items(), 2):
        if not _names_matched(own) & _names_matched(others):
            continue
        for number, pair in enumerate(zip_longest(own, others)):
            first, second = (array.name if array else "nothing more" for array in pair)
            if not all(pair) or _names_matched(pair[:1]) != _names_matched(pair[1:]):
                raise DataError(
                    f"Field {name!r} has {first} where {other!r} has {second}, so their frames "
                    f"would be paired wrongly. {_REMEDY}"
                )
            if frames and frames[name][number] != frames[other][number]:
                raise DataError(
                    f"{first} has {frames[name][number]:,} frames, but {second} has "
                    f"{frames[other][number]:,}, so the fields {name!r} and {other!r} do not pair "
                    "up. If several axes count frames, set frame_ndim."
                )


def _names_matched(arrays: Sequence[StoredArray]) -> set[tuple[tuple[str, ...], ...]]:
    """Return the wildcards that led to these arrays, each with what they stood for."""
    matches = (array.match for array in arrays)
    return {(match.wildcards, match.texts) for match in matches if match and match.wildcards}
