"""Which frames go to which side of a random split."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from framefeed.base.buffers import require_memory
from framefeed.base.dtypes import Ints
from framefeed.base.errors import whole_number
from framefeed.base.indices import as_array
from framefeed.order.shuffle import key_of, permute
from framefeed.plan.column import index_type, pieces


def split_frames(total: int, sizes: Any, seed: int) -> list[Ints]:
    """The ascending frames of each side. They depend on nothing but the arguments."""
    ends = np.cumsum([0, *_counts(total, sizes)])
    key, length = key_of("split", whole_number("seed", seed)), np.array([total])
    require_memory(8 * total, f"Splitting {total:,} frames")
    sides, filled = np.split(np.empty(total, index_type(total)), ends[1:-1]), [0] * (len(ends) - 1)
    for frames in pieces(total):
        drawn = permute(frames, length, key)
        for side, (start, stop) in enumerate(pairwise(ends.tolist())):
            own = frames[(drawn >= start) & (drawn < stop)]
            sides[side][filled[side] :][: len(own)] = own
            filled[side] += len(own)
    return sides


def _counts(total: int, sizes: Any) -> list[int]:
    """As in torch's `random_split`, frames that fractions leave over go to the first sides."""
    given = as_array(sizes)
    if given.ndim != 1 or not len(given) or given.dtype.kind not in "iuf":
        raise TypeError(
            f"sizes must be a list of counts or fractions, such as [0.9, 0.1], not {sizes!r:.80}."
        )
    shares, is_whole = given.tolist(), given.dtype.kind != "f"
    if min(shares) >= 0 and is_whole and sum(shares) == total:
        return list(shares)
    if not (min(shares) >= 0 and math.isclose(sum(shares), 1, rel_tol=1e-6)):
        raise ValueError(
            f"sizes must be counts that add up to the {total:,} frames, or fractions that add up "
            f"to 1, and none negative. They are {shares!s:.80}, which add up to {sum(shares):,}."
        )
    counts = [math.floor(total * share) for share in shares]
    sides = [side for side, share in enumerate(shares) if share]
    each, extra = divmod(total - sum(counts), len(sides))
    for place, side in enumerate(sides):
        counts[side] += each + (place < extra)
    return counts
