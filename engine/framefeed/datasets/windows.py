"""Ragged frames of an array that has no extents, put together from its decoded rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.threads import Workers
from framefeed.formats.arrays import StoredArray
from framefeed.read.remote import Remote
from framefeed.read.sources import BlockLayout, BlockReader


@dataclass(frozen=True, eq=False)
class Windows:
    """A decoder whose frame `kind * places + row` is the `lengths[kind]` rows from `row` on."""

    array: StoredArray
    rows: Any
    """The decoder of the array's rows."""
    lengths: Ints
    places: int
    first: int
    """The number that `rows` has for the first row. In a virtual dataset it need not be 0."""

    @property
    def name(self) -> str:
        return self.array.name

    def spans(self, frames: Ints) -> tuple[Ints, Ints]:
        """Each frame's first row, and how many it has."""
        kinds, firsts = np.divmod(frames, self.places)
        return self.first + firsts, self.lengths[kinds]

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        firsts, counts = self.spans(frames)
        rows = np.unique(counted_from(firsts, counts))
        memory, offsets = self.rows.decode(rows)
        # Decoders lay neighbouring rows side by side.
        return memory, offsets[np.searchsorted(rows, firsts)]


class BlockWindows(Windows):
    """Of an array in blocks, whose rows are decoded in place and on all threads."""

    @property
    def layout(self) -> "_Layout":
        return _Layout(self.rows.layout)


class _Layout(NamedTuple):
    """See `BlockLayout`."""

    of_rows: BlockLayout

    def reader(self, sources: Sequence[Windows], io: str, remote: Remote) -> "_Reader":
        rows = [source.rows for source in sources]
        return _Reader(sources, self.of_rows.reader(rows, io, remote))


class _Reader(NamedTuple):
    """See `BlockReader`."""

    sources: Sequence[Windows]
    of_rows: BlockReader

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        firsts, counts = np.empty_like(frames), np.empty_like(frames)
        for member in np.unique(members).tolist():
            own = members == member
            firsts[own], counts[own] = self.sources[member].spans(frames[own])
        targets = counted_from(targets, counts, self.sources[0].rows.frame_bytes)
        rows = counted_from(firsts, counts)
        return self.of_rows.read(members.repeat(counts), rows, targets, workers)


def counted_from(firsts: Ints, counts: Ints, step: int = 1) -> Ints:
    """`counts[i]` numbers from each `firsts[i]`, end to end."""
    before = np.cumsum(counts) - counts
    numbers: Ints = np.arange(counts.sum()) * step + np.repeat(firsts - before * step, counts)
    return numbers
