"""Fetching and decoding the blocks that a chunk needs, each of them once.

Whole frames (`reader.py`) and boxes (`box_reader.py`) differ in which blocks they want, and in what
they copy out of those. All else is here:

1. The blocks are taken in *waves*, since together they may hold far more than the chunk's frames.
   For each wave, `BLOCK` records say where the blocks are stored.
2. Blocks that are not in the block cache are fetched as extents, by a `HostReader`.
3. Compiled code decodes each block, and copies a tile of it to every frame that wants one.

Below, `frames` are the records that a `BLOCK` counts with its `first` and `stop`. Each has the
`member` and the `number` of a frame or a box.
"""

import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, chain
from operator import call
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.errors import DataError
from framefeed.base.locks import lock_for
from framefeed.base.memory import BufferPool
from framefeed.base.threads import ALONE, Workers
from framefeed.formats import block_cache
from framefeed.formats.blocks import loops
from framefeed.formats.blocks.array import WHOLE_FILE, BlockArray, BlockTable, OwnFiles
from framefeed.formats.blocks.codecs import codec_steps, raise_interruption
from framefeed.jit.records import EXTENT, Records, make_record
from framefeed.routes.host import HostReader
from framefeed.routes.remote import RemoteReader
from framefeed.storage import paths
from framefeed.storage.file import File

MOST_WAVE_BLOCKS = 1 << 14
_WAVE_BYTES = 32 << 20
_BYTES = np.dtype(np.uint8)
_MOST_HELD_FILES = 20_000  # With more, each wave looks at only those that it needs.
# The time for a decoded byte, and for a block of any size, each in bytes copied.
_DECODING_COST = 8
_BLOCK_COST = 1 << 13
_MOST_BUFFERS = 64  # One is in use for each thread.

Decode: TypeAlias = Callable[[Records, Records, Array], tuple[int, int]]
"""Given `steps`, `blocks` and `scratch`, it does as `loops.decode`."""


class ReaderMember(NamedTuple):
    """One of the arrays that a `WaveReader` reads."""

    array: BlockArray
    axes: Records
    """`AXIS` records of the axes along which its frames or boxes lie in different blocks."""
    cache_key: Hashable
    require_written: Callable[[Ints], None]
    """Given frames that want an unwritten block, it raises unless a fill value stands for that."""


class _CachedBlocks(NamedTuple):
    """The owner of the decoded blocks whose addresses are in a wave's records.

    It has to live until the wave is decoded, since another thread may drop a block from the cache.
    """

    found: list[Array | None]
    """Those that were in the cache."""
    new: list[tuple[int, Hashable, Array]]
    """The index in the wave, the key and the memory of each block that is decoded for the cache."""

    def store_new(self, blocks: Records) -> None:
        """Put the new blocks in the cache, each as long as it was found to be when decoded."""
        sizes = blocks["nbytes"]
        block_cache.put_many({key: memory[: sizes[at]] for at, key, memory in self.new})


class WaveReader(ABC):
    """The base of the readers of arrays whose blocks are encoded alike. Making one lists those.

    Args:
        members: The arrays. Methods name one by its index here.
        io: The route for local files, as `HostReader` takes it.
        remote: What fetches from other stores.
        is_narrow: Whether parts of a block are read without the rest.
        block_frames: The frames that want each block, in a whole epoch.
    """

    def __init__(
        self,
        members: Sequence[ReaderMember],
        io: str,
        remote: RemoteReader,
        *,
        is_narrow: bool,
        block_frames: float,
    ) -> None:
        model = members[0].array
        self._codecs = model.codecs
        self._block_bytes = model.block_bytes
        self._is_narrow = is_narrow
        self._block_frames = block_frames
        self._remote = remote
        self._is_remote = paths.is_remote(model.name)
        self._steps = codec_steps(model.codecs)

        # These three own the memory whose addresses are in `_member_records` and `_settings`.
        self._members = members
        arrays = [member.array for member in members]
        self._tables = paths.map_paths(BlockArray.table, arrays, lambda array: array.name)
        self._fill = np.frombuffer(model.fill_bytes, np.uint8)

        self._first_files = [0, *accumulate(len(table.files) for table in self._tables)]
        self._member_records = _member_records(members, self._tables, self._first_files[:-1])
        # Codecs may enlarge a block: LZW by half, and bitshuffle's smallest pieces from 8 to 13.
        self._room = model.block_bytes * 13 // 8 + 1024
        self._settings = make_record(
            loops.SETTINGS,
            itemsize=model.dtype.itemsize,
            block_bytes=model.block_bytes,
            short_edges=model.short_edges,
            room=self._room,
            fill=address_of(self._fill),
            narrow=is_narrow,
        )

        fits_cache = model.block_bytes <= block_cache.MAX_CACHED_BLOCK_BYTES
        is_costly = bool(model.codecs) or (self._is_remote and not is_narrow)
        self._may_cache = is_costly and block_frames > 1 and fits_cache
        self._random = random.Random()
        self._wave_bytes = _WAVE_BYTES
        self._stored_pool = BufferPool(_MOST_BUFFERS)
        self._scratch_pool = BufferPool(_MOST_BUFFERS)

        self._has_own_files = np.array([not table.has_listed_files for table in self._tables])
        self._host: HostReader | None = None
        """A reader of all the files, if they are known and not too many."""
        if not self._has_own_files.any() and self._first_files[-1] <= _MOST_HELD_FILES:
            listed = (cast(Sequence[File], table.files) for table in self._tables)
            files = [None, *chain.from_iterable(listed)]
            self._host = HostReader(files, 0, io, remote)

    @abstractmethod
    def _look_up(self, frames: Records, lines: Ints, start: int, count: int) -> Records:
        """Return `BLOCK` records for `count` of the lines' blocks, from the `start`th on."""

    def _read_blocks(
        self,
        frames: Records,
        lines: Ints,
        decode: Decode,
        workers: Workers,
        *,
        total: int,
        read_bytes: int,
        uses_cache: bool,
    ) -> dict[str, int]:
        """Fetch and decode all of a chunk's blocks. Return the bytes read, by route.

        Args:
            frames: In stored order.
            lines: Where those that want the same blocks start in `frames`, then their number.
            decode: Decodes some of the blocks into the frames.
            workers: The threads that read and decode.
            total: The number of blocks.
            read_bytes: The most that is read of one of them, as decoded.
            uses_cache: Whether blocks are looked for in the block cache, and left there.
        """
        # From a bucket, one thread asks for a whole wave, and all of them decode it. No helper
        # then waits on the network, which Ctrl-C could not interrupt.
        readers, decoders = (ALONE, workers) if self._is_remote else (workers, ALONE)
        wave_blocks = min(max(self._wave_bytes // read_bytes, 1), MOST_WAVE_BLOCKS)
        block_cost = read_bytes * (_DECODING_COST if self._codecs else 1) + _BLOCK_COST

        def read_share(first: int, stop: int) -> Counter[str]:
            starts = list(range(first, stop, wave_blocks))
            if uses_cache:
                # Chunks that load at once often want the same blocks. In different orders, each
                # finds most of those that the others have reached in the cache.
                self._random.shuffle(starts)
            routes = Counter[str]()
            for start in starts:
                blocks = self._look_up(frames, lines, start, min(wave_blocks, stop - start))
                takes_turns = uses_cache and wave_blocks == 1
                with self._turn_at(frames, blocks) if takes_turns else nullcontext():
                    routes.update(
                        self._read_wave(frames, blocks, decode, block_cost, uses_cache, decoders)
                    )
            return routes

        return sum(readers.split_range(read_share, total, total * block_cost), Counter())

    def _turn_at(self, frames: Records, blocks: Records) -> AbstractContextManager[object]:
        """Return the lock of a block that is a wave by itself, and is decoded for the cache.

        Chunks that load at once would each decode it. With the lock, all but one find it cached.
        """
        member = self._members[frames["member"][blocks["first"][0]]]
        return lock_for(member, f"block {blocks['number'][0]}")

    def _read_wave(
        self,
        frames: Records,
        blocks: Records,
        decode: Decode,
        block_cost: int,
        uses_cache: bool,
        workers: Workers,
    ) -> dict[str, int]:
        """Fetch blocks, and decode them into their frames. Return the bytes read, by route."""
        host, extents = self._extents(frames, blocks)
        # `cached` and `fetched` own the memory that the records point at while they are decoded.
        cached = self._use_cache(frames, blocks) if uses_cache else _CachedBlocks([], [])
        is_decoded = blocks["skipped"] == loops.DECODED
        extents["nbytes"][is_decoded] = 0  # An empty extent still has its file confirmed.
        take = partial(self._stored_pool.take, dtype=_BYTES)
        fetched = host.fetch(extents, take, ALONE, pack=False)
        np.copyto(blocks["source"], fetched.addresses, where=~is_decoded)
        decode_share = partial(self._decode_share, decode, blocks)
        failures = workers.split_range(decode_share, len(blocks), len(blocks) * block_cost)
        host.finish(fetched)
        if failure := next(filter(None, failures), None):
            index, problem = failure
            raise self._damaged(frames, blocks[index], problem)
        cached.store_new(blocks)
        return fetched.routes

    def _decode_share(
        self, decode: Decode, blocks: Records, first: int, stop: int
    ) -> tuple[int, str] | None:
        """Decode one share of the blocks. Return the first damaged one and its problem, if any."""
        scratch, _ = self._scratch_pool.take(4 * self._room if len(self._steps) else 1, _BYTES)
        steps = self._steps.copy()  # Decoding writes this thread's contexts into them.
        bad, codec = decode(steps, blocks[first:stop], scratch)
        raise_interruption()
        if bad < 0:
            return None
        if codec < 0:
            return first + bad, "has the wrong size"
        return first + bad, f"fails at {self._codecs[codec].name}"

    def _extents(self, frames: Records, blocks: Records) -> tuple[HostReader, Records]:
        """Return a reader of the blocks' files, and their extents, checked to lie in those files.

        A block that was never written gets an empty extent in source 0, which is no file.
        """
        if self._host is None:
            host, sources = self._find_files(frames, blocks)
        else:
            host, sources = self._host, blocks["file"] + 1
        if not sources.all():
            self._refuse_unwritten(frames, blocks[sources == 0])
        offsets, sizes = blocks["offset"], blocks["nbytes"]
        is_bad = (sizes > host.sizes[sources] - offsets) | (sizes > self._room) | (sizes <= 0)
        is_bad &= sources > 0
        if is_bad.any():
            bad = is_bad.argmax()
            problem = f"claims {sizes[bad]:,} bytes, in a file of {host.sizes[sources[bad]]:,}"
            if sizes[bad] < 0:
                problem = "has the wrong size"
            raise self._damaged(frames, blocks[bad], problem)
        extents = np.empty(len(blocks), EXTENT)
        extents["source"] = sources
        extents["offset"] = offsets
        extents["nbytes"] = sizes
        return host, extents

    def _refuse_unwritten(self, frames: Records, unwritten: Records) -> None:
        """Raise if any of these blocks, which were never written, has no fill value to stand in."""
        wanted = frames[unwritten["first"]]
        for member in np.unique(wanted["member"]).tolist():
            self._members[member].require_written(wanted["number"][wanted["member"] == member])

    def _use_cache(self, frames: Records, blocks: Records) -> _CachedBlocks:
        """Point blocks at their cached values, and give memory to those that are worth caching.

        Those are the blocks with frames that this chunk does not want, and a later one may.
        """
        written = np.flatnonzero(blocks["file"] >= 0)
        members = frames["member"][blocks["first"][written]].tolist()
        numbers = blocks["number"][written].tolist()
        keys = [(self._members[m].cache_key, n) for m, n in zip(members, numbers, strict=True)]
        found = block_cache.get_many(keys)
        new: list[tuple[int, Hashable, Array]] = []
        has_other_frames = (blocks["stop"] - blocks["first"] < self._block_frames).tolist()
        sources, sizes, skipped, kept = (blocks[n] for n in ("source", "nbytes", "skipped", "kept"))
        for at, key, memory in zip(written.tolist(), keys, found, strict=True):
            if memory is not None:
                sources[at] = address_of(memory)
                sizes[at] = len(memory)
                skipped[at] = loops.DECODED
            elif has_other_frames[at]:
                memory = np.empty(self._block_bytes, np.uint8)
                kept[at] = address_of(memory)
                new.append((at, key, memory))
        return _CachedBlocks(found, new)

    def _file(self, number: int) -> File | None:
        """Return a file by its number among those of all members; None if it is found missing."""
        member = bisect_right(self._first_files, number) - 1
        return self._tables[member].files[int(number) - self._first_files[member]]

    def _find_files(self, frames: Records, blocks: Records) -> tuple[HostReader, Ints]:
        """Return a reader of just these blocks' files, and each block's source in it.

        The records of blocks in `OwnFiles` are completed: each gets its file's size, or is marked
        as never written.
        """
        used = np.union1d(blocks["file"], [-1])
        finds = [partial(self._file, number) for number in used[1:].tolist()]
        files = [None, *(self._remote.pool.run(finds) if self._is_remote else map(call, finds))]
        for member in np.unique(frames["member"][blocks["first"]]).tolist():
            if isinstance(own := self._tables[member].files, OwnFiles):
                own.check()
        host = HostReader(files, 0, "pread", self._remote)
        sources = np.searchsorted(used, blocks["file"])
        np.copyto(blocks["nbytes"], host.sizes[sources], where=blocks["nbytes"] == WHOLE_FILE)
        if self._is_narrow:
            is_own = self._has_own_files[frames["member"][blocks["first"]]]
            is_wrong = is_own & (host.sizes[sources] != self._block_bytes)
            blocks["nbytes"][is_wrong] = loops.WRONG_SIZE
        is_absent = np.array([file is None for file in files])[sources]
        blocks["file"][is_absent] = -1
        blocks["offset"][is_absent] = 0
        blocks["nbytes"][is_absent] = 0
        return host, np.where(is_absent, 0, sources)

    def _damaged(self, frames: Records, block: np.void, problem: str) -> DataError:
        """Return the error for a bad block. If its file has changed, raise that instead."""
        frame = frames[block["first"]]
        name = self._members[frame["member"]].array.name
        file = self._file(block["file"])
        if file is None:
            return DataError(f"A block of {name} was deleted.")
        file.check_unchanged()
        return DataError(
            f"Frame {frame['number']} of {name} is damaged: its block at byte "
            f"{block['offset']:,} of {file.name} {problem}."
        )


def _member_records(
    members: Sequence[ReaderMember], tables: Sequence[BlockTable], first_files: Sequence[int]
) -> Records:
    """Return a `MEMBER` record for each. They point into the members and tables, so keep those."""
    records = np.empty(len(members), loops.MEMBER)
    records["axes"] = [member.axes.ctypes.data for member in members]
    records["axis_count"] = [len(member.axes) for member in members]
    records["blocks"] = [len(table.numbers) for table in tables]
    for column in ("numbers", "offsets", "sizes", "file_ids", "skipped"):
        records[column] = [getattr(table, column).ctypes.data for table in tables]
    records["first_file"] = first_files
    return records
