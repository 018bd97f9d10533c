"""Arithmetic on extents: sorting and merging them into few, large reads."""

from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.jit.compiling import compiled_brief
from framefeed.jit.records import NBYTES, OFFSET, SOURCE


class Reads(NamedTuple):
    """Merged extents in file order, laid end to end in a staging buffer."""

    extents: Ints
    places: Ints
    """Where each merged extent starts in the buffer."""
    found: Ints
    """Where each of the original extents starts in the buffer."""
    nbytes: int


def merge_extents(extents: Ints, block: int, alignment: int) -> Reads:
    """Widen extents to whole blocks, and join those in one file that then touch or overlap.

    Each merged extent starts at a multiple of `alignment` in the buffer.
    """
    sources, offsets = extents[:, SOURCE], extents[:, OFFSET]
    span = int(offsets.max(initial=0)) + 1
    if span * (int(sources.max(initial=0)) + 1) < 2**63:
        order = np.argsort(sources * span + offsets)
    else:
        order = np.lexsort((offsets, sources))
    merged, places, found = np.empty_like(extents), np.empty_like(order), np.empty_like(order)
    count, nbytes = _merge(extents, order, block, alignment, merged, places, found)
    return Reads(merged[:count], places[:count], found, nbytes)


@compiled_brief
def _merge(
    extents: Ints, order: Ints, block: int, alignment: int, merged: Ints, places: Ints, found: Ints
) -> tuple[int, int]:
    last, used = -1, 0
    for i in order:
        source, offset = extents[i, SOURCE], extents[i, OFFSET]
        start = offset & -block
        stop = (offset + extents[i, NBYTES] + block - 1) & -block
        if (
            last < 0
            or source != merged[last, SOURCE]
            or start > merged[last, OFFSET] + merged[last, NBYTES]
        ):
            last += 1
            places[last] = (used + alignment - 1) & -alignment
            merged[last, SOURCE], merged[last, OFFSET], merged[last, NBYTES] = source, start, 0
        merged[last, NBYTES] = max(merged[last, NBYTES], stop - merged[last, OFFSET])
        found[i] = places[last] + offset - merged[last, OFFSET]
        used = places[last] + merged[last, NBYTES]
    return last + 1, used
