"""Reading whole frames from blocks.

The wanted frames are sorted into the lines of blocks that hold them (see `layout.py`), and
`waves.py` fetches and decodes the blocks of those lines. A GPU that decodes blocks itself takes
them as they are stored, from `stored_waves`.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.threads import Workers
from framefeed.formats.blocks import loops
from framefeed.formats.blocks.layout import TileLayout
from framefeed.formats.blocks.waves import MOST_WAVE_BLOCKS, ReaderMember, WaveReader
from framefeed.jit.records import AXIS, BLOCK, FRAME, Records
from framefeed.routes.block_protocols import LendBuffer, StoredWave
from framefeed.routes.remote import RemoteReader

_CACHED_WAVE_BYTES = 8 << 20  # Other threads see a wave's blocks in the cache only once it ends.
_LEAST_UNDECODED_FRAME_BYTES = 256  # The records of a smaller frame rival its own bytes.


class TileReader(WaveReader):
    """The `BlockReader` of arrays whose frames share a layout.

    Args:
        layout: That of a frame, in each of the arrays.
        members: The arrays, each with the axes that count its frames.
        io: The route for local files, as `HostReader` takes it.
        remote: What fetches from other stores.
    """

    def __init__(
        self, layout: TileLayout, members: Sequence[ReaderMember], io: str, remote: RemoteReader
    ) -> None:
        super().__init__(
            members, io, remote, is_narrow=layout.is_narrow, block_frames=layout.block_frames
        )
        self._layout = layout
        self._axes = np.array(list(layout.axes), AXIS)
        self._shared_frames = np.array([_shared_frames(member) for member in members])
        self._read_bytes = layout.tile_bytes if layout.is_narrow else layout.block_bytes
        if self._may_cache and not self._is_remote:
            self._wave_bytes = _CACHED_WAVE_BYTES
        self._settings["tiles"] = layout.tiles
        self._settings["tile_bytes"] = layout.tile_bytes
        self._settings["direct"] = layout.is_flat and layout.block_frames == 1

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        """Write frames of these members to their addresses. Return the bytes read, by route."""
        wanted, lines = self._locate(members, frames, targets)

        def decode(steps: Records, blocks: Records, scratch: Array) -> tuple[int, int]:
            return loops.decode(steps, self._axes, self._settings, wanted, blocks, scratch)

        total = (len(lines) - 1) * self._layout.tiles
        return self._read_blocks(
            wanted,
            lines,
            decode,
            workers,
            total=total,
            read_bytes=self._read_bytes,
            uses_cache=self._may_cache,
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
    ) -> Iterator[StoredWave] | None:
        """Fetch the blocks that `read` would decode, wave by wave, as `BlockReader` describes."""
        layout = self._layout
        if layout.frame_bytes < _LEAST_UNDECODED_FRAME_BYTES or not len(frames):
            return None
        wanted, lines = self._locate(members, frames, targets)
        # Only `read` keeps the rest of a block for later chunks, which saves fetching it again.
        frames_in_lines = self._shared_frames[wanted["member"][lines[:-1]]].sum()
        if 2 * len(frames) < frames_in_lines:
            return None
        in_place = layout.is_flat and layout.tiles * layout.block_bytes == layout.frame_bytes
        scratch_bytes = layout.block_bytes if in_place else 2 * layout.block_bytes
        wave_blocks = min(max(most_bytes // scratch_bytes, 1), MOST_WAVE_BLOCKS)
        total = (len(lines) - 1) * layout.tiles

        def fetch(start: int) -> StoredWave:
            blocks = self._look_up(wanted, lines, start, min(wave_blocks, total - start))
            host, extents = self._extents(wanted, blocks)
            fetched = host.fetch(extents, take, workers, pack=True)
            host.finish(fetched)
            blocks["source"] = fetched.addresses - fetched.base
            return StoredWave(
                buffer=fetched.buffer,
                blocks=blocks,
                frames=wanted,
                axes=self._axes,
                fill=self._fill,
                block_bytes=layout.block_bytes,
                in_place=in_place,
                routes=fetched.routes,
            )

        return map(fetch, range(0, total, wave_blocks))

    def _locate(self, members: Ints, frames: Ints, targets: Ints) -> tuple[Records, Ints]:
        """Return `FRAME` records in stored order, and where each line of blocks starts in them."""
        wanted = np.empty(len(frames), FRAME)
        wanted["member"] = members
        wanted["number"] = frames
        wanted["target"] = targets
        loops.locate(self._member_records, wanted)
        # Where a frame's part of a block is read alone, frames share nothing.
        line = frames if self._layout.is_narrow else wanted["first_block"]
        order = np.lexsort((line, members))
        breaks = np.diff(line[order]) | np.diff(members[order])
        return wanted.take(order), np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(wanted)]])

    def _look_up(self, frames: Records, lines: Ints, start: int, count: int) -> Records:
        """Return `BLOCK` records for `count` tiles of the lines, from the `start`th on."""
        blocks = np.zeros(count, BLOCK)
        loops.look_up(
            self._member_records, self._axes, self._settings, frames, lines, start, blocks
        )
        return blocks


def _shared_frames(member: ReaderMember) -> int:
    """Return the most frames that lie in one block."""
    return math.prod(min(side, block) for side, block, _, _ in member.axes.tolist())
