"""Sharing neighbour searches among a chunk's batches.

A search has a fixed cost: launches, allocations and a wait on a GPU, and on the CPU the Python code
that keeps other threads waiting for the GIL.

Consecutive batches form a *group*, whose pairs are counted in one search. Once their numbers are
known, the group is cut into *spans*, whose lists are written together. A group's scratch memory
and a span's lists each fit in a given room, unless a single batch needs more. Both are made only
when one of their batches is asked for.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from framefeed.base.locks import lock_for
from framefeed.devices.neighbors import (
    Counted,
    Edges,
    FrameError,
    Search,
    Structures,
    prepare_structures,
)


def share_searches(
    find: Search[Any], batches: Sequence[Structures], room: int
) -> list[Callable[[], Edges]]:
    """Return a function for each batch, which gives what `find` would give for it alone.

    Call each on any thread and in any order; on a GPU, inside `using` the stream of `find`.

    Args:
        find: The search.
        batches: Their tensors, as they are. This calls `prepare_structures` on them.
        room: The bytes for a group's scratch memory, and for a span's lists.
    """
    functions: list[Callable[[], Edges]] = []
    for members in _cut_to_fit(map(find.bytes_to_count, batches), room):
        group = _SearchGroup(find, batches[members.start : members.stop], room)
        functions += [partial(group.take_edges, batch) for batch in range(len(members))]
    return functions


class _SearchGroup:
    """Batches that share a search. Thread-safe.

    Args:
        find: The search.
        batches: Their tensors.
        room: The bytes for a span's lists.
    """

    def __init__(self, find: Search[Any], batches: Sequence[Structures], room: int) -> None:
        self._find, self._batches, self._room = find, batches, room
        self._is_counted = False
        self._counted: Counted | None = None
        self._unwritten_spans: list[range] = []
        self._lists: dict[int, Edges] = {}

    def take_edges(self, batch: int) -> Edges:
        """Return a batch's list, after counting the group and writing its span if need be."""
        with lock_for(self):
            if not self._is_counted:
                self._count()
            span = next((span for span in self._unwritten_spans if batch in span), None)
            if self._counted is not None and span is not None:
                self._write_span(span, self._counted)
            if batch in self._lists:
                return self._lists.pop(batch)
        # Some frame of the group has a fault: searched alone, only its own batch fails. Or this is
        # a forked child, whose parent had taken the list.
        return self._find(prepare_structures(self._batches[batch]))

    def _count(self) -> None:
        """Count the pairs and cut the spans. After a fault there are none."""
        with suppress(FrameError):
            self._counted = self._find.count(list(map(prepare_structures, self._batches)))
            sizes = map(self._counted.bytes_to_write, range(len(self._batches)))
            self._unwritten_spans = _cut_to_fit(sizes, self._room)
        self._is_counted = True

    def _write_span(self, span: range, counted: Counted) -> None:
        """Make the lists of a span. The last span frees the scratch memory."""
        lists = self._find.write(counted, span.start, span.stop)
        self._lists.update(zip(span, lists, strict=True))
        self._unwritten_spans.remove(span)
        if not self._unwritten_spans:
            self._counted = None


def _cut_to_fit(sizes: Iterable[int], room: int) -> list[range]:
    """Cut items into consecutive ranges, each of one item or with sizes that fit in the room."""
    ranges: list[range] = []
    used = 0
    for item, size in enumerate(sizes):
        if ranges and used + size <= room:
            ranges[-1] = range(ranges[-1].start, item + 1)
            used += size
        else:
            ranges.append(range(item, item + 1))
            used = size
    return ranges
