"""Reading a chunk's boxes from plain bytes, so that bytes which they share are fetched once.

1. Compiled code lists the spans of all boxes (see `layout.py`).
2. Spans that are in memory or in a mapping are used where they are. Others are sorted, and fetched
   by a `HostReader` in *waves*, since together they may hold far more than the boxes.
3. Compiled code copies the rows of each span to their places in its box.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints, address_of
from framefeed.base.memory import BufferPool
from framefeed.base.threads import Workers
from framefeed.formats.arrays import MAX_AXES
from framefeed.formats.boxes import Corners, CornerTable
from framefeed.formats.spans import loops
from framefeed.formats.spans.layout import SpanLayout
from framefeed.jit.records import EXTENT, JOB, Records
from framefeed.routes.extents import merge_extents
from framefeed.routes.host import Fetched, HostReader
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import Source

_BYTES = np.dtype(np.uint8)
_WAVE_BYTES = 32 << 20
_MOST_SPANS = 1 << 19  # That are listed at one time, unless one box has more.
_MOST_BUFFERS = 64  # One is in use for each thread.


class SpanMember(NamedTuple):
    """One of the arrays whose boxes are read together."""

    source: Source
    """What holds its bytes."""
    offset: int
    """Where its first value is in that."""
    layout: SpanLayout
    corners: Corners


class SpanTable:
    """Some arrays' boxes, as records for the compiled loops.

    Args:
        members: The arrays. Methods name one by its index here.
        source_ids: For each, what extents are to call its source.
    """

    def __init__(self, members: Sequence[SpanMember], source_ids: Sequence[int]) -> None:
        # These two own the memory that the records point into.
        self._members = members
        self._corners = CornerTable([member.corners for member in members])
        records = [
            (
                source_id,
                offset + layout.first,
                *map(address_of, (layout.corner_steps, layout.spans, layout.rows)),
                layout.span_count,
                layout.span_bytes,
                layout.lead_bytes,
            )
            for source_id, (_, offset, layout, _) in zip(source_ids, members, strict=True)
        ]
        self._records = np.array(records, loops.MEMBER)

    def resolve(self, member_by_source: Ints, extents: Records) -> None:
        """Turn the extents that name boxes of one span into extents of the members' sources."""
        corner = np.empty(MAX_AXES, np.int64)
        loops.resolve_boxes(member_by_source, self._records, self._corners.records, corner, extents)

    def spans(
        self, members: Ints, numbers: Ints, targets: Ints
    ) -> Iterator[tuple[Records, Records]]:
        """Yield the extents of these boxes' spans, with the jobs that copy them, in a few parts."""
        corner = np.empty(MAX_AXES, np.int64)
        ends = self._records["span_count"][members].cumsum()
        cuts = np.flatnonzero(np.diff(ends // _MOST_SPANS)) + 1
        done = 0
        for start, stop in pairwise([0, *cuts.tolist(), len(ends)]):
            count, done = ends[stop - 1] - done, ends[stop - 1]
            extents, jobs = np.empty(count, EXTENT), np.empty(count, JOB)
            boxes = np.stack([members[start:stop], numbers[start:stop], targets[start:stop]])
            loops.list_spans(self._records, self._corners.records, corner, boxes, extents, jobs)
            yield extents, jobs


class SpanReader:
    """The `BlockReader` of boxes that are not one extent.

    Args:
        members: The arrays. Methods name one by its index here.
        io: The route for local files, as `HostReader` takes it.
        remote: What fetches from other stores.
    """

    def __init__(self, members: Sequence[SpanMember], io: str, remote: RemoteReader) -> None:
        sources = [None, *dict.fromkeys(member.source for member in members)]
        ids = {source: number for number, source in enumerate(sources)}
        self._table = SpanTable(members, [ids[member.source] for member in members])
        self._host = HostReader(sources, 0, io, remote)
        self._take = partial(BufferPool(_MOST_BUFFERS).take, dtype=_BYTES)

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        """Write boxes of these members to their addresses. Return the bytes read, by route."""
        routes = Counter[str]()
        for extents, jobs in self._table.spans(members, frames, targets):
            total = int(jobs["count"].sum())
            if fetched := self._host.find_in_memory(extents):
                self._copy(fetched, jobs, total, workers)
                # Only the rows have been touched, and not what lies between them.
                routes[max(fetched.routes, key=fetched.routes.__getitem__)] += total
                continue
            for wave in _waves(extents):
                wave_extents, wave_jobs = extents.take(wave), jobs.take(wave)
                in_place = partial(_in_place_targets, wave_jobs)
                fetched = self._host.fetch(
                    wave_extents, self._take, workers, pack=False, in_place=in_place
                )
                self._copy(fetched, wave_jobs, total, workers)
                routes.update(fetched.routes)
        return routes

    def _copy(self, fetched: Fetched, jobs: Records, total: int, workers: Workers) -> None:
        """Copy the rows of fetched spans into an output of `total` bytes, and check their files."""
        jobs["source"] += fetched.addresses
        copy = partial(loops.copy_share, jobs, total)
        workers.split_range(copy, len(jobs), 2 * int(jobs["count"].sum()))
        self._host.finish(fetched)

    def stored_waves(self, members: Ints, frames: Ints, targets: Ints, **options: Any) -> None:
        """Return None, since there is nothing for a GPU to decode."""


def _waves(extents: Records) -> list[Ints]:
    """Return the positions of the extents in each wave. Neighbours in a file share one."""
    starts = merge_extents(extents, 1, 1).extent_starts
    order = np.argsort(starts)
    return np.split(order, np.flatnonzero(np.diff(starts[order] // _WAVE_BYTES)) + 1)


def _in_place_targets(jobs: Records) -> Ints:
    """Return the target of each job whose span is one row, and can be read to there; else 0."""
    return np.where(jobs["aux"], 0, jobs["target"])
