"""The warning that a shuffle would decode most blocks many times over, and how to avoid it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from framefeed.base.warn import warn
from framefeed.datasets.windows import Windows
from framefeed.formats import cache
from framefeed.formats.blocks.frames import Blocked
from framefeed.formats.decoders import Indexed
from framefeed.order.shuffle import Blocks
from framefeed.plan.column import Column

_MOST_REPEATS = 4
_SPANS_IN_A_RUN = 4  # A run starts anywhere, so it shares a block at each end with another run.
_LEAST_WINDOW = 4
_SAMPLED_FRAMES = 1024


class _Sharing(NamedTuple):
    """How the frames of an array share its blocks."""

    name: str
    frames: int
    """In one block."""
    span: int
    """The neighbouring frames that it takes to fill blocks; more, if several axes count frames."""
    frame_bytes: int
    nbytes: int


def warn_of_repeats(columns: Mapping[str, Column], shuffle: bool | Blocks, resident: bool) -> None:
    """Give one warning if, in this order, the cache of decoded blocks would be of little use."""
    for column in columns.values() if shuffle and not resident else ():
        shared = _sharings(column)
        if not shared:
            continue
        largest, nbytes = max(shared, key=lambda s: s.nbytes), sum(s.nbytes for s in shared)
        if column.index is None:
            nbytes = min(nbytes, len(column) * largest.frame_bytes)
        if (repeats := _repeats(largest, nbytes, shuffle)) > _MOST_REPEATS:
            warn(
                f"{largest.name} is stored in blocks of {largest.frames:,} frames, so this shuffle "
                f"decodes each about {repeats:,.0f} times in an epoch. {_remedy(largest)}"
            )
            return


def _sharings(column: Column) -> list[_Sharing]:
    ragged = [source.rows for source in column.sources if isinstance(source, Windows)]
    shared = [_sharing(source) for source in column.sources]
    if ragged and len(column):
        sample = np.linspace(0, len(column) - 1, _SAMPLED_FRAMES).astype(np.int64)
        rows = max(float(column.rows(sample).mean()), 1)
        shared += [_sharing(source, rows) for source in ragged]
    return list(filter(None, shared))


def _sharing(source: object, rows: float = 1) -> _Sharing | None:
    """A ragged frame takes about `rows` of those that the source counts as frames."""
    if not isinstance(source, Blocked | Indexed) or math.prod(source.shared) == 1:
        return None
    counts, sides = source.counts, source.shared
    outermost = next(axis for axis, side in enumerate(sides) if side > 1)
    span = sides[outermost] * math.prod(counts[outermost + 1 :])
    nbytes = math.prod(counts) * source.frame_bytes
    frames, span = math.ceil(math.prod(sides) / rows), math.ceil(span / rows)
    return _Sharing(source.name, frames, span, round(source.frame_bytes * rows), nbytes)


def _repeats(sharing: _Sharing, nbytes: int, shuffle: bool | Blocks) -> float:
    """About how often each block is decoded, where the field's blocks hold `nbytes` in all."""
    fewest = 1.0
    if isinstance(shuffle, Blocks):
        in_window = shuffle.window * (shuffle.size + sharing.span) * sharing.frame_bytes
        if nbytes > cache.CACHE_BYTES:
            fewest = min(1 + sharing.span / shuffle.size, sharing.frames)
            fewest *= 1 - cache.CACHE_BYTES / nbytes
        nbytes = min(nbytes, in_window)
    return max(fewest, sharing.frames * (1 - cache.CACHE_BYTES / max(nbytes, 1)))


def _remedy(sharing: _Sharing) -> str:
    """Two windows are in the cache where one ends and the next begins."""
    others = "resident=True if it fits, or store one frame in each block."
    spans = cache.CACHE_BYTES // 2 // (sharing.span * sharing.frame_bytes)
    if not spans:
        return f"No ff.Blocks setting avoids that with blocks so large. Use {others}"
    in_a_run = min(max(spans // _LEAST_WINDOW - 1, 1), _SPANS_IN_A_RUN)
    window = max(spans // (in_a_run + 1), 1)
    return f"Pass shuffle=ff.Blocks({in_a_run * sharing.span}, {window}), or {others}"
