"""Reading boxes from blocks.

A chunk's boxes are cut into tiles (see `box_layout.py`), which are sorted by their blocks. So
`waves.py` fetches and decodes only the blocks that have a tile, and each of those once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.threads import Workers
from framefeed.formats.blocks import box_loops
from framefeed.formats.blocks.box_layout import BoxLayout
from framefeed.formats.blocks.box_loops import BOX_AXIS, CURSOR, TILE
from framefeed.formats.blocks.box_sharing import boxes_per_block
from framefeed.formats.blocks.reuse import FAST_CODECS, ReuseWatch
from framefeed.formats.blocks.waves import ReaderMember, WaveReader
from framefeed.formats.boxes import Boxes, CornerTable
from framefeed.jit.records import BLOCK, FRAME, Records
from framefeed.routes.block_protocols import LendBuffer
from framefeed.routes.remote import RemoteReader

_REMOTE_WAVE_BYTES = 64 << 20  # Boxes touch more than they hold, and each wave is a round trip.


class _ChunkAxes(NamedTuple):
    """Which stored entries a chunk's boxes take, as `box_loops.py` is told."""

    axes: Records
    origins: Ints
    tables: list[Ints]
    """The owners of the addresses in `axes`."""


class BoxReader(WaveReader):
    """The `BlockReader` of arrays whose boxes share a layout.

    Args:
        layout: That of a box, in each of the arrays.
        members: The arrays, each with all of its axes.
        boxes: Those of each member.
        io: The route for local files, as `HostReader` takes it.
        remote: What fetches from other stores.
    """

    def __init__(
        self,
        layout: BoxLayout,
        members: Sequence[ReaderMember],
        boxes: Sequence[Boxes],
        io: str,
        remote: RemoteReader,
    ) -> None:
        block = members[0].array.block
        alike = {own.corners: own for own in boxes}  # One stands for all with the same corners.
        most = max(boxes_per_block(own, block) for own in alike.values())
        super().__init__(members, io, remote, is_narrow=layout.is_narrow, block_frames=most)
        if self._is_remote:
            self._wave_bytes = _REMOTE_WAVE_BYTES
        is_cheap = not self._is_remote and all(own.name in FAST_CODECS for own in layout.codecs)
        self._reuse = ReuseWatch(layout.block_bytes) if self._may_cache and is_cheap else None
        self._axes = _axis_records(layout)
        self._corners = CornerTable([own.corners for own in boxes])
        self._follows = np.array([[axis.follows_corner for axis in own.axes] for own in boxes])
        self._first_origins = np.array([_origin_at_zero(own) for own in boxes], np.int64)
        self._units = np.array(
            [axis.picks.step if isinstance(axis.picks, range) else 0 for axis in layout.axes]
        )
        """How far the origin moves with the corner, along each axis."""
        self._lists = {
            number: (_as_list(axis.picks), np.array(axis.offsets))
            for number, axis in enumerate(layout.axes)
            if not self._axes["step"][number]
        }
        """The picks, unless they are a range, and the offsets of each axis that needs tables."""

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        """Write boxes of these members to their addresses. Return the bytes read, by route."""
        chunk = self._place_boxes(members, frames)
        tiles = self._list_tiles(chunk, members, frames, targets)
        lines, read_bytes = self._find_lines(tiles)
        uses_cache = self._may_cache
        if self._reuse is not None:
            firsts = tiles.take(lines[:-1])
            uses_cache = self._reuse.cache_pays(firsts["member"], firsts["block"])

        def decode(steps: Records, blocks: Records, scratch: Array) -> tuple[int, int]:
            cursors = np.empty(len(chunk.axes), CURSOR)
            return box_loops.decode(
                steps, chunk.axes, self._settings, tiles, chunk.origins, cursors, blocks, scratch
            )

        return self._read_blocks(
            tiles,
            lines,
            decode,
            workers,
            total=len(lines) - 1,
            read_bytes=read_bytes,
            uses_cache=uses_cache,
        )

    def stored_waves(
        self,
        members: Ints,
        frames: Ints,
        targets: Ints,
        *,
        take: LendBuffer,
        most_bytes: int,
        workers: Workers,
    ) -> None:
        """Decline, since a GPU cuts only whole frames out of blocks."""

    def _place_boxes(self, members: Ints, frames: Ints) -> _ChunkAxes:
        """Return the boxes' origins, and their axes with tables for those that are uneven."""
        leading = self._corners.at(members, frames)
        corners = np.zeros((len(frames), len(self._axes)), np.int64)
        corners[:, : leading.shape[1]] = leading
        corners *= self._follows[members]
        origins = self._first_origins[members] + corners * self._units
        axes = self._axes.copy()
        tables: list[Ints] = []
        for number, (picks, offsets) in self._lists.items():
            if picks is None:
                indices = offsets[None] * self._units[number]
            else:
                along = corners[:, number, None]
                indices = picks[(along if along.any() else along[:1]) + offsets]
            order = np.argsort(indices, axis=1, kind="stable")
            indices = np.take_along_axis(indices, order, axis=1)
            places = order * axes["pitch"][number]
            axes["indices"][number] = address_of(indices)
            axes["places"][number] = address_of(places)
            axes["row"][number] = len(offsets) if len(indices) > 1 else 0
            tables += indices, places
        return _ChunkAxes(axes, origins, tables)

    def _list_tiles(self, chunk: _ChunkAxes, members: Ints, frames: Ints, targets: Ints) -> Records:
        """Return the `TILE` records of the boxes, in stored order."""
        boxes = np.empty(len(frames), FRAME)
        boxes["member"] = members
        boxes["number"] = frames
        boxes["target"] = targets
        cursors = np.zeros(len(chunk.axes), CURSOR)
        given = self._member_records, chunk.axes, len(self._fill), boxes, chunk.origins, cursors
        tiles = np.empty(box_loops.list_tiles(*given, np.empty(0, TILE)), TILE)
        box_loops.list_tiles(*given, tiles)
        return tiles.take(np.lexsort((tiles["inside"], tiles["block"], tiles["member"])))

    def _find_lines(self, tiles: Records) -> tuple[Ints, int]:
        """Return where the tiles that share a read start, and the most decoded bytes of a read.

        That is all the tiles of a block or, if it is read in parts, those that touch or overlap.
        """
        breaks = (np.diff(tiles["block"]) | np.diff(tiles["member"])) != 0
        if not self._is_narrow:
            return _lines(breaks), self._block_bytes
        # The blocks are laid out one after another, with a byte between.
        starts = np.append(0, breaks.cumsum()) * (self._block_bytes + 1) + tiles["inside"]
        ends = np.maximum.accumulate(starts + tiles["reach"])
        lines = _lines(starts[1:] > ends[:-1])
        return lines, int((ends[lines[1:] - 1] - starts[lines[:-1]]).max())

    def _look_up(self, frames: Records, lines: Ints, start: int, count: int) -> Records:
        blocks = np.zeros(count, BLOCK)
        box_loops.look_up(self._member_records, self._settings, frames, lines[start:], blocks)
        return blocks


def _lines(breaks: Array) -> Ints:
    """Return where lines start, then the total. `breaks` is true between the tiles of two lines."""
    return np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(breaks) + 1]])


def _as_list(picks: range | tuple[int, ...]) -> Ints | None:
    """Return picks as an array, or None for a range, which needs none."""
    return None if isinstance(picks, range) else np.array(picks)


def _axis_records(layout: BoxLayout) -> Records:
    """Return a `BOX_AXIS` for each axis, still without tables."""
    records = np.zeros(len(layout.axes), BOX_AXIS)
    records["count"] = counts = [len(axis.offsets) for axis in layout.axes]
    records["apart"][layout.axes_apart()] = True
    for number, (picks, offsets, block, stride) in enumerate(layout.axes):
        record = records[number]
        record["block"], record["stride"] = block, stride
        record["pitch"] = len(layout.fill) * math.prod(counts[number + 1 :])
        if isinstance(picks, range) and isinstance(offsets, range):
            record["step"] = abs(picks.step * offsets.step)
            if picks.step < 0:
                record["start"] = (len(offsets) - 1) * record["pitch"]
                record["pitch"] *= -1
    return records


def _origin_at_zero(boxes: Boxes) -> list[int]:
    """Return the stored index from which each axis counts, for a box with its corner at 0."""
    origin = []
    for picks, offsets, _ in boxes.axes:
        if not isinstance(picks, range):
            origin.append(0)
        elif isinstance(offsets, range):
            origin.append(min(picks[offsets[0]], picks[offsets[-1]]))
        else:
            origin.append(picks.start)
    return origin
