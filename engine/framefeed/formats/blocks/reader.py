"""Reading a chunk's frames from blocks: each block is fetched and decoded once."""

import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate
from operator import call
from typing import NamedTuple

import numpy as np

from framefeed.base.buffers import Pool
from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.errors import DataError
from framefeed.base.threads import ALONE, Workers
from framefeed.formats import cache
from framefeed.formats.blocks import WHOLE_FILE, BlockArray, OwnFiles, Table
from framefeed.formats.blocks.layout import Layout
from framefeed.formats.codecs import raise_interruption, steps_of
from framefeed.jit import blocks as loops
from framefeed.jit.records import EXTENT, Records, filled
from framefeed.read import paths
from framefeed.read.host import HostReader
from framefeed.read.remote import Remote
from framefeed.read.stores import File

_BYTES = np.dtype(np.uint8)
# A thread reads blocks in waves, since those of one chunk may hold far more than its frames.
_WAVE_BYTES = 32 << 20
_CACHED_WAVE_BYTES = 8 << 20
_WAVE_BLOCKS = 1 << 14
_MOST_HELD_FILES = 20_000  # With more, each wave looks at only those that it needs.
_DECODING_COST = 8  # Of a decoded byte, in bytes copied.
_BLOCK_COST = 1 << 13
_MOST_BUFFERS = 64  # One is in use for each thread.


class Member(NamedTuple):
    """One of the arrays that a reader reads."""

    array: BlockArray
    axes: Records
    """Those that count frames."""
    key: Hashable
    """For the cache."""


class Reader:
    """See `BlockReader`. Making one lists the blocks of its arrays."""

    def __init__(self, layout: Layout, members: Sequence[Member], io: str, remote: Remote) -> None:
        self._layout, self._members, self._remote = layout, members, remote
        self._steps, self._axes = steps_of(layout.codecs), np.array(list(layout.axes), loops.AXIS)
        arrays = [member.array for member in members]
        self._tables = paths.each(BlockArray.table, arrays, lambda array: array.name)
        self._first_files = [0, *accumulate(len(table.files) for table in self._tables)]
        described = map(_member_record, members, self._tables, self._first_files)
        self._records = np.array(list(described), loops.MEMBER)
        self._fill = np.frombuffer(layout.fill, np.uint8)
        # Codecs may enlarge noise: LZW by half, and those that are chained by far less.
        self._room = layout.block_bytes * 3 // 2 + 1024
        self._settings = filled(
            loops.SETTINGS,
            itemsize=layout.itemsize,
            block_bytes=layout.block_bytes,
            tiles=layout.tiles,
            short_edges=layout.short_edges,
            room=self._room,
            fill=address_of(self._fill),
            direct=layout.is_flat and layout.block_frames == 1,
            narrow=layout.is_narrow * layout.axes[-1].block * layout.itemsize,
        )
        shared = layout.block_frames > 1 and layout.block_bytes <= cache.BLOCK_BYTES
        self._caches, self._random = shared and bool(layout.codecs), random.Random()
        nbytes = int(self._settings["narrow"][0]) or layout.block_bytes
        self._is_remote = not paths.is_local(members[0].array.name)
        room = _CACHED_WAVE_BYTES if self._caches and not self._is_remote else _WAVE_BYTES
        self._wave = min(max(room // nbytes, 1), _WAVE_BLOCKS)
        self._effort = nbytes * (_DECODING_COST if layout.codecs else 1) + _BLOCK_COST
        self._stored, self._scratch = Pool(_MOST_BUFFERS), Pool(_MOST_BUFFERS)
        listed = not any(isinstance(table.files, OwnFiles) for table in self._tables)
        self._host: HostReader | None = None
        """A reader of all the files, if they are known and not too many."""
        if listed and self._first_files[-1] <= _MOST_HELD_FILES:
            files = [None, *(file for table in self._tables for file in table.files)]
            self._host = HostReader(files, 0, io, remote)

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        # From a bucket, one thread asks for a whole wave, and all of them decode it. No helper
        # then waits on the network, which Ctrl-C could not interrupt.
        readers, decoders = (ALONE, workers) if self._is_remote else (workers, ALONE)
        wanted = np.empty(len(frames), loops.FRAME)
        wanted["member"], wanted["number"], wanted["target"] = members, frames, targets
        loops.locate(self._records, wanted)
        line = frames if self._layout.is_narrow else wanted["first_block"]
        order = np.lexsort((line, members))
        wanted, breaks = wanted.take(order), np.diff(line[order]) | np.diff(members[order])
        lines = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(wanted)]])
        total, wave = (len(lines) - 1) * self._layout.tiles, self._wave

        def read_share(share: int, shares: int) -> Counter[str]:
            first, stop = (total * edge // shares for edge in (share, share + 1))
            starts, routes = list(range(first, stop, wave)), Counter[str]()
            if self._caches:
                # Chunks that load at once often want the same blocks. In different orders, each
                # finds most of those that the others have reached in the cache.
                self._random.shuffle(starts)
            for start in starts:
                blocks = np.zeros(min(wave, stop - start), loops.BLOCK)
                described = self._records, self._axes, self._settings
                loops.look_up(*described, wanted, lines, start, blocks)
                routes.update(self._read_wave(wanted, blocks, decoders))
            return routes

        return sum(readers.split(read_share, total * self._effort), Counter())

    def _read_wave(self, frames: Records, blocks: Records, workers: Workers) -> dict[str, int]:
        host, extents = self._extents(frames, blocks)
        _found, new = self._use_cache(frames, blocks) if self._caches else ([], [])
        stored = blocks["skipped"] != loops.DECODED
        extents["nbytes"] *= stored  # An empty extent still has its file confirmed.
        fetched = host.fetch(extents, partial(self._stored.take, dtype=_BYTES), ALONE, pack=False)
        np.copyto(blocks["source"], fetched.addresses, where=stored)
        outcomes = workers.split(partial(self._decode, frames, blocks), len(blocks) * self._effort)
        host.finish(fetched)
        for bad, codec in filter(None, outcomes):
            problem = "has the wrong size"
            if codec >= 0:
                problem = f"fails at {self._layout.codecs[codec].name}"
            raise self._damaged(frames, blocks[bad], problem)
        cache.keep({key: memory[: blocks["nbytes"][at]] for at, key, memory in new})
        return fetched.routes

    def _decode(
        self, frames: Records, blocks: Records, share: int, shares: int
    ) -> tuple[int, int] | None:
        """Decode one share of the blocks. Gives the first damaged one and its codec, if any."""
        first, stop = (len(blocks) * edge // shares for edge in (share, share + 1))
        scratch, _ = self._scratch.take(3 * self._room if len(self._steps) else 1, _BYTES)
        described = self._steps.copy(), self._axes, self._settings
        bad, codec = loops.decode(*described, frames, blocks[first:stop], scratch)
        raise_interruption()
        return None if bad < 0 else (first + bad, codec)

    def _extents(self, frames: Records, blocks: Records) -> tuple[HostReader, Records]:
        """A reader of the blocks' files, and their extents, which are checked to lie in those."""
        host, sources = (self._host, blocks["file"] + 1) if self._host else self._host_for(blocks)
        extents = np.empty(len(blocks), EXTENT)
        offsets, sizes = blocks["offset"], blocks["nbytes"]
        bad = (sizes > host.sizes[sources] - offsets) | (sizes > self._room) | (sizes <= 0)
        if (bad := bad & (sources > 0)).any():
            block = blocks[bad.argmax()]
            size = host.sizes[sources[bad.argmax()]]
            problem = f"claims {block['nbytes']:,} bytes, in a file of {size:,}"
            raise self._damaged(frames, block, problem)
        extents["source"], extents["offset"], extents["nbytes"] = sources, offsets, sizes
        return host, extents

    def _use_cache(
        self, frames: Records, blocks: Records
    ) -> tuple[list[Array | None], list[tuple[int, Hashable, Array]]]:
        """Point blocks at their cached values, and give room to those with frames left to want."""
        layout, new = self._layout, list[tuple[int, Hashable, Array]]()
        written = np.flatnonzero(blocks["file"] >= 0)
        members = frames["member"][blocks["first"][written]].tolist()
        numbers = blocks["number"][written].tolist()
        keys = [(self._members[m].key, n) for m, n in zip(members, numbers, strict=True)]
        found = cache.find(keys)
        partly = (blocks["stop"] - blocks["first"] < layout.block_frames).tolist()
        sources, sizes, skipped, kept = (blocks[n] for n in ("source", "nbytes", "skipped", "kept"))
        for at, key, memory in zip(written.tolist(), keys, found, strict=True):
            if memory is not None:
                sources[at], sizes[at], skipped[at] = address_of(memory), len(memory), loops.DECODED
            elif partly[at]:
                memory = np.empty(layout.block_bytes, np.uint8)
                kept[at] = address_of(memory)
                new.append((at, key, memory))
        return found, new

    def _file(self, number: int) -> File | None:
        member = bisect_right(self._first_files, number) - 1
        return self._tables[member].files[int(number) - self._first_files[member]]

    def _host_for(self, blocks: Records) -> tuple[HostReader, Ints]:
        """A reader of just these blocks' files, and their ids in it. It completes `OwnFiles`."""
        used = np.union1d(blocks["file"], [-1])
        finds = [partial(self._file, number) for number in used[1:].tolist()]
        files = [None, *(self._remote.errands.run(finds) if self._is_remote else map(call, finds))]
        host = HostReader(files, 0, "pread", self._remote)
        sources = np.searchsorted(used, blocks["file"])
        np.copyto(blocks["nbytes"], host.sizes[sources], where=blocks["nbytes"] == WHOLE_FILE)
        absent = np.array([file is None for file in files])[sources]
        blocks["file"][absent], blocks["offset"][absent], blocks["nbytes"][absent] = -1, 0, 0
        return host, np.where(absent, 0, sources)

    def _damaged(self, frames: Records, block: np.void, problem: str) -> DataError:
        frame, file = frames[block["first"]], self._file(block["file"])
        if file is None:
            return DataError(f"A block of {self._members[frame['member']].array.name} was deleted.")
        file.confirm()
        return DataError(
            f"Frame {frame['number']} of {self._members[frame['member']].array.name} is damaged: "
            f"its block at byte {block['offset']:,} of {file.name} {problem}."
        )


def _member_record(member: Member, table: Table, first_file: int) -> tuple[int, ...]:
    axes = member.axes.ctypes.data, len(member.axes)
    return *axes, len(table.numbers), *(column.ctypes.data for column in table[1:]), first_file
