"""Which frames go to which side of a random split."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError, check_int
from framefeed.base.indices import as_array
from framefeed.base.memory import require_memory
from framefeed.base.redaction import quoted
from framefeed.base.warn import warn
from framefeed.datasets.contents import Contents, Numbering
from framefeed.datasets.counting_axes import CountingAxes
from framefeed.datasets.ragged import concatenated_ranges
from framefeed.datasets.split_keys import key_hashes
from framefeed.order.run_labels import RunLabels
from framefeed.order.shuffle import permute, rng_key, subkeys
from framefeed.plan.column import Column, frame_slices, index_type
from framefeed.plan.selection import select
from framefeed.plan.spec import FRAME_INDEX


def split_frames(total: int, sizes: ArrayLike, seed: int) -> list[Ints]:
    """Return the ascending frames of each side. They depend on nothing but the arguments.

    A frame's side is the one whose range holds its value in a permutation. That is worked out for
    a few frames at a time, so only the result takes memory.
    """
    ends = np.cumsum([0, *_side_counts(total, sizes)])
    key = rng_key("split", check_int("seed", seed))
    require_memory(8 * total, f"Splitting {total:,} frames")
    sides = np.split(np.empty(total, index_type(total)), ends[1:-1])
    filled = [0] * len(sides)
    for frames in frame_slices(total):
        drawn = permute(frames, np.array([total]), key)
        for side, (start, stop) in enumerate(pairwise(ends.tolist())):
            own = frames[(drawn >= start) & (drawn < stop)]
            sides[side][filled[side] : filled[side] + len(own)] = own
            filled[side] += len(own)
    return sides


def split_by_key(keys: Array, sizes: ArrayLike, seed: int) -> list[Ints]:
    """Return the ascending frames of each side, given each frame's key.

    A key and the seed give a point between 0 and 1, and each side has a stretch of that line.
    """
    shares = _shares(len(keys), sizes)
    drawn = subkeys(rng_key("split by key", check_int("seed", seed)), key_hashes(keys))
    points = (drawn >> np.uint64(11)) / 2.0**53
    ends = np.cumsum(shares, dtype=np.float64)
    frame_sides = np.searchsorted(ends / (ends[-1] or 1), points, side="right")
    sides = [np.flatnonzero(frame_sides == side) for side in range(len(shares))]
    empty = [side for side, share in enumerate(shares) if share and not len(sides[side])]
    if empty and len(keys):
        warn(
            f"Side {empty[0]} of the split has no frames, since none of the "
            f"{len(np.unique(drawn)):,} different keys fell to it. Use another seed, or a key "
            "that has more values."
        )
    return sides


def split_by_part(data: Contents, sizes: ArrayLike, seed: int) -> list[Contents]:
    """Return the contents of each side, which has whole parts. No table of frames is made."""
    shares = _shares(len(data), sizes)
    key = rng_key("split by part", check_int("seed", seed))
    starts, run_parts = data.frame_parts
    lengths = np.zeros(len(data.part_names), np.int64)
    np.add.at(lengths, run_parts, np.diff(starts))
    parts = np.flatnonzero(lengths)
    if 0 < len(parts) < np.count_nonzero(shares):
        raise DataError(
            f'by="part" needs a part for each of the {np.count_nonzero(shares)} sides, but '
            f"{data.description} has frames in only {len(parts)}. Open more files, or split by "
            "another key."
        )
    part_sides = np.zeros(len(lengths), np.int64)
    if len(parts):
        parts = parts[permute(np.arange(len(parts)), np.array([len(parts)]), key)]
        part_sides[parts] = _deal_parts(lengths[parts], shares)
    return [_whole_runs(data, part_sides[run_parts] == side) for side in range(len(shares))]


def _deal_parts(lengths: Ints, shares: list[float]) -> Ints:
    """Return a side for each of the shuffled parts, so that every side with a share has one.

    From the smallest up, each side takes the parts that bring it nearer to its size, and the
    largest side gets the rest. So a part that is far too large for a side never goes there.
    """
    *smaller, largest = (side for side in np.argsort(shares, kind="stable") if shares[side])
    sides = np.full(len(lengths), largest)
    for done, side in enumerate(smaller):
        free = np.flatnonzero(sides == largest)
        spare = len(free) - (len(smaller) - done)  # One is left for each later side.
        lacking = int(lengths.sum()) * shares[side] / sum(shares)
        limit = 2 * max(lacking, lengths[free].min())  # So some part is taken.
        for part, length in zip(free.tolist(), lengths[free].tolist(), strict=True):
            if length < limit and spare:
                sides[part] = side
                lacking -= length
                limit, spare = 2 * lacking, spare - 1
    return sides


def _whole_runs(data: Contents, is_kept: Array) -> Contents:
    """Return the subset that has some of the runs of `data.frame_parts`, in their order."""
    edges, run_parts = data.frame_parts
    is_kept = is_kept & (np.diff(edges) > 0)
    starts, lengths = edges[:-1][is_kept], np.diff(edges)[is_kept]
    if not len(lengths):
        return data.subset(range(0))
    numbering = data.numbering or Numbering.identity(len(data))
    columns = {**data.columns, FRAME_INDEX: numbering.column}
    with_index = {name: column for name, column in columns.items() if column.index is not None}
    names = None
    if with_index or data.names:  # These have an entry for each frame already.
        frames = concatenated_ranges(starts, lengths)
        columns.update(select(with_index, frames))
        names = data.names and tuple(map(data.names.__getitem__, frames))
    cut = {n: _cut_runs(c, starts, lengths) for n, c in columns.items() if n not in with_index}
    columns.update(select(cut, range(lengths.sum())))  # This drops the sources that are unused.
    return replace(
        data,
        numbering=numbering._replace(column=columns.pop(FRAME_INDEX)),
        given_columns=columns,
        frame_parts=RunLabels(np.append(0, lengths.cumsum()), run_parts[is_kept]),
        names=names,
        counting_axes=CountingAxes(),
    )


def _cut_runs(column: Column, starts: Ints, lengths: Ints) -> Column:
    """Return the frames in some ascending ranges of a column that has no index."""
    edges = np.unique(np.concatenate([column.starts, starts, starts + lengths]))
    place = np.searchsorted(starts, edges[:-1], side="right") - 1
    is_kept = (place >= 0) & (edges[:-1] < (starts + lengths)[place])
    firsts = edges[:-1][is_kept]
    runs = column.runs.take(column.find_runs(firsts))
    runs["offset"] = column.offsets(firsts)
    return replace(column, starts=np.append(0, np.diff(edges)[is_kept].cumsum()), runs=runs)


def _shares(total: int, sizes: ArrayLike) -> list[Any]:
    """Return the user's sizes, if they are counts that add up to `total` or fractions of 1."""
    given = as_array(sizes)
    if given.ndim != 1 or not len(given) or given.dtype.kind not in "iuf":
        raise TypeError(
            f"sizes must be a list of counts or fractions, such as [0.9, 0.1], "
            f"not {quoted(sizes):.80}."
        )
    shares: list[Any] = given.tolist()
    adds_up = _are_counts(total, shares) or math.isclose(sum(shares), 1, rel_tol=1e-6)
    if not (min(shares) >= 0 and adds_up):
        raise ValueError(
            f"sizes must be counts that add up to the {total:,} frames, or fractions that add up "
            f"to 1, and none negative. They are {shares!s:.80}, which add up to {sum(shares):,}."
        )
    return shares


def _are_counts(total: int, shares: list[Any]) -> bool:
    """Return whether the shares are numbers of frames."""
    return isinstance(shares[0], int) and sum(shares) == total


def _side_counts(total: int, sizes: ArrayLike) -> list[int]:
    """Return how many frames each side gets, from the user's counts or fractions.

    As in torch's `random_split`, frames that fractions leave over go to the first sides.
    """
    shares = _shares(total, sizes)
    if _are_counts(total, shares):
        return shares
    counts = [math.floor(total * share) for share in shares]
    sides = [side for side, share in enumerate(shares) if share]
    each, extra = divmod(total - sum(counts), len(sides))
    for place, side in enumerate(sides):
        counts[side] += each + 1 if place < extra else each
    return counts
