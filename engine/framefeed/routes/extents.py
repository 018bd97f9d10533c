"""Arithmetic on extents: sorting and merging them into few, large reads.

An extent is an `EXTENT` record: the id of a source, an offset in it, and a number of bytes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.compiling import compiled_brief
from framefeed.jit.records import Records


class MergedReads(NamedTuple):
    """Merged extents in file order, laid end to end in a staging buffer."""

    extents: Records
    """The merged extents, each of which is one read."""
    starts: Ints
    """Where each merged extent starts in the buffer."""
    extent_starts: Ints
    """Where each of the original extents starts in the buffer."""
    nbytes: int
    """The size of the buffer."""


def by_source(extents: Records, positions: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each source of the extents at `positions`, with those positions that are in it.

    There must be at least one position.
    """
    sources = extents["source"]
    positions = positions[np.argsort(sources[positions], kind="stable")]
    for group in np.split(positions, np.flatnonzero(np.diff(sources[positions])) + 1):
        yield int(sources[group[0]]), group


def merge_extents(extents: Records, unit: int, alignment: int) -> MergedReads:
    """Widen extents to multiples of `unit` bytes, and join those that then touch or overlap.

    Each merged extent starts at a multiple of `alignment` in the buffer. Both are powers of two.
    """
    sources, offsets = extents["source"], extents["offset"]
    span = int(offsets.max(initial=0)) + 1
    # Sorting by one key is faster than by two, where the source and the offset fit in one.
    if span * (int(sources.max(initial=0)) + 1) < 2**63:
        order = np.argsort(sources * span + offsets)
    else:
        order = np.lexsort((offsets, sources))
    merged = np.empty_like(extents)
    starts, extent_starts = np.empty_like(order), np.empty_like(order)
    count, nbytes = _merge(extents, order, unit, alignment, merged, starts, extent_starts)
    return MergedReads(merged[:count], starts[:count], extent_starts, nbytes)


def distinct_bytes(extents: Records) -> int:
    """Return the bytes in some extents, with those that several of them share counted once."""
    return merge_extents(extents, 1, 1).nbytes


def overlapping(extents: Records, merged: MergedReads) -> Array:
    """Return whether each extent is in a read, of those `merged` from them, where some overlap."""
    reads = merged.starts.searchsorted(merged.extent_starts, side="right") - 1
    wanted = np.bincount(reads, extents["nbytes"], len(merged.extents))
    is_overlapping: Array = (wanted > merged.extents["nbytes"])[reads]
    return is_overlapping


def gaps_between(merged: Records, most_bytes: int) -> Records:
    """Return the gaps of up to `most_bytes` between merged extents of one file, smallest first."""
    gaps = merged[:-1].copy()
    gaps["offset"] += gaps["nbytes"]
    gaps["nbytes"] = merged["offset"][1:] - gaps["offset"]
    gaps = gaps.compress((gaps["source"] == merged["source"][1:]) & (gaps["nbytes"] <= most_bytes))
    return gaps.take(np.argsort(gaps["nbytes"], kind="stable"))


@compiled_brief
def _merge(
    extents: Records,
    order: Ints,
    unit: int,
    alignment: int,
    merged: Records,
    starts: Ints,
    extent_starts: Ints,
) -> tuple[int, int]:
    """Fill the last three arrays as the fields of `MergedReads`, with the extents in `order`.

    Returns the number of merged extents, and the size of their buffer.
    """
    last, used = -1, 0
    for i in order:
        extent = extents[i]
        start = extent.offset & -unit
        stop = (extent.offset + extent.nbytes + unit - 1) & -unit
        read = merged[max(last, 0)]
        if last < 0 or extent.source != read.source or start > read.offset + read.nbytes:
            last += 1
            starts[last] = (used + alignment - 1) & -alignment
            read = merged[last]
            read.source, read.offset, read.nbytes = extent.source, start, 0
        read.nbytes = max(read.nbytes, stop - read.offset)
        extent_starts[i] = starts[last] + extent.offset - read.offset
        used = starts[last] + read.nbytes
    return last + 1, used
