"""Fetching a chunk's extents on the host: in place where they are in memory, else into a buffer.

`HostReader.fetch` is where every kind of source meets its route. Both executors call it for each
chunk, and so does the reader of compressed blocks, for the blocks' stored bytes.
"""

import resource
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.errors import DataError
from framefeed.base.threads import Workers
from framefeed.jit.records import ALIGNMENT, CONSTANTS, Records
from framefeed.routes import memory_loops
from framefeed.routes.block_protocols import LendBuffer
from framefeed.routes.block_readers import BlockReaders
from framefeed.routes.cache_hits import CacheHits, Hits
from framefeed.routes.extents import by_source, distinct_bytes, merge_extents, overlapping
from framefeed.routes.local import LocalFiles
from framefeed.routes.mappings import Mappings, spare_mappings
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import Access, Memory, Resident, Source
from framefeed.storage.file import File

InPlaceTargets: TypeAlias = Callable[[], Ints]
"""Gives the address of each extent that goes into a batch as it is, and 0 for the others."""

# A source's `access` as a number. `memory_loops.survey` needs the files to be 0, and the first four
# kinds are those that may lie somewhere in host memory before they are staged.
_FILE, _MEMORY, _REMOTE, _DECODED, _BLOCKS, _GATHERED, _RESIDENT, _CONSTANT = range(8)
_KINDS: dict[Access, int] = {
    "file": _FILE,
    "memory": _MEMORY,
    "remote": _REMOTE,
    "decoded": _DECODED,
    "blocks": _BLOCKS,
    "gathered": _GATHERED,
    "resident": _RESIDENT,
    "none": _RESIDENT,  # Nothing is fetched for either.
}
_NO_POSITIONS: Ints = np.empty(0, np.int64)
_MOST_AUTO_MAPPINGS = 20_000
_LEAST_AUTO_MAPPED_BYTES = 1 << 12  # Below a mean of one page a file, mapping saves nothing.
_LEAST_IN_PLACE_BYTES = 1 << 14  # Shorter extents are copied sooner than they are placed.
_MOST_QUIET_CHUNKS = 64


@dataclass
class Fetched:
    """Where a chunk's bytes are. They stay valid while this object and its reader live."""

    addresses: Ints
    """The pointer to each extent."""
    mapped_files: Ints
    """The ids of the files that are read through mappings, which `finish` checks again."""
    routes: dict[str, int]
    """The bytes that came by each route."""
    disk_activity: int
    """The process's count of disk activity before any of the bytes was asked for."""
    buffer: Array | None = None
    """The staging buffer, if one was needed."""
    base: int = 0
    """The address of `buffer`."""
    staged: Ints | None = None
    """The positions of the extents that lie in `buffer`."""
    owners: list[object] = field(default_factory=list)
    """What keeps downloaded and decoded bytes alive."""
    hits: Hits | None = None
    """What was found in the node cache. It keeps those bytes alive, and `finish` checks it."""

    def move(self, address: int) -> None:
        """Point the staged extents at a copy of the buffer, such as one on a GPU."""
        self.addresses[self.staged] += address - self.base


class _PageCacheWatch:
    """Guesses from the process's disk activity whether the files are in the page cache.

    Mapped reads are several times faster where they are, and several times slower where not.
    """

    def __init__(self) -> None:
        self.is_warm = False
        self.activity = _disk_activity()
        """The count when the latest chunk ended."""
        self._quiet_chunks = 0
        self._quiet_chunks_needed = 1

    def chunk_done(self, activity_before: int) -> bool:
        """Update the guess, and return whether the process waited for a disk during the chunk.

        `activity_before` is what `activity` was when it began. Others may have ended since then.
        """
        self.activity = _disk_activity()
        if self.activity == activity_before:
            self._quiet_chunks += 1
            self.is_warm = self._quiet_chunks >= self._quiet_chunks_needed
            return False
        if self.is_warm:
            # Some file systems count faults but not reads. Each wrong guess doubles the wait.
            self._quiet_chunks_needed = min(2 * self._quiet_chunks_needed, _MOST_QUIET_CHUNKS)
        self._quiet_chunks = 0
        self.is_warm = False
        return True


def _disk_activity() -> int:
    """Return a count that grows whenever this process waits for a disk."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


class HostReader:
    """The `mmap` and `pread` routes, and all sources that pass through host memory. Thread-safe.

    Args:
        sources: Those of a batch spec, by id. None stands for its constants.
        constants: The address of those constants on the target device. The caller owns them.
        io: The user's choice of route. Any but "mmap" and "pread" maps files while they are warm.
        remote: What makes the requests for remote sources. By default, a new one with no cache.

    Attributes:
        files: The sources that are local files.
        blocks: The readers of the sources that lie in blocks.
        sizes: The bytes in each source that is a local or remote file, and 0 for the others.
    """

    def __init__(
        self,
        sources: Sequence[Source | None],
        constants: int,
        io: str,
        remote: RemoteReader | None = None,
    ) -> None:
        self._remote = remote = remote or RemoteReader()
        self._sources: Sequence[Any] = sources  # Their classes follow from their kinds.
        self._io = io
        self.files = LocalFiles(sources)
        self.sizes = np.zeros(len(sources), np.int64)
        self._kinds = np.full(len(sources), _DECODED, np.uint8)
        self._bases = np.zeros(len(sources), np.int64)
        """The address of each source that has one. The sources and `_mappings` own that memory."""
        self._kinds[CONSTANTS] = _CONSTANT
        self._bases[CONSTANTS] = constants
        for i, source in enumerate(sources):
            if source is None:
                continue
            access = source.access
            self._kinds[i] = _KINDS[access]
            if access in ("file", "remote"):
                self.sizes[i] = cast(File, source).size
            elif access in ("memory", "resident"):
                self._bases[i] = cast("Memory | Resident", source).address
        self._has_reader = (self._kinds == _BLOCKS) | (self._kinds == _GATHERED)
        self.blocks = BlockReaders(sources, np.flatnonzero(self._has_reader), io, remote)
        self._hits = CacheHits(remote.cache, sources, self.sizes) if remote.cache else None
        self._watch = _PageCacheWatch()
        self._mappings = Mappings(self.files, self._bases) if self._may_map() else None

    def _may_map(self) -> bool:
        """Return whether the files should ever be mapped. Raise if they must be, and cannot."""
        count, spare = len(self.files.by_id), spare_mappings()
        if self._io == "pread":
            return False
        if self._io == "mmap":
            if count > spare:
                raise ValueError(
                    f'io="mmap" would map {count:,} files, but the limit on mappings '
                    f'(vm.max_map_count) leaves room for {spare:,}. Use io="pread" or io="auto".'
                )
            return True
        is_worthwhile = bool(self.files.sizes.sum() >= count * _LEAST_AUTO_MAPPED_BYTES)
        return is_worthwhile and count <= min(spare, _MOST_AUTO_MAPPINGS)

    def fetch(
        self,
        extents: Records,
        take: LendBuffer,
        workers: Workers,
        *,
        pack: bool,
        in_place: InPlaceTargets | None = None,
    ) -> Fetched:
        """Give each extent an address at which its bytes are. Call `finish` after using them.

        Args:
            extents: `EXTENT` records.
            take: Lends the staging buffer. It is called at most once.
            workers: The threads that read, copy and decode.
            pack: Whether all the bytes that are on the host must lie in that one buffer, as for an
                upload. Otherwise those that are in memory already stay where they are.
            in_place: Where extents may be written straight into their batches. `pack` rules it out.
        """
        fetched, needs_pread, kind_bytes = self._locate(extents)
        addresses = fetched.addresses
        remote, decoded = kind_bytes[_REMOTE], kind_bytes[_DECODED]
        in_blocks = kind_bytes[_BLOCKS] + kind_bytes[_GATHERED]
        if not (remote or decoded or in_blocks or needs_pread or pack):
            return fetched

        kinds = self._kinds[extents["source"]]
        if remote:
            self._download(extents, np.flatnonzero(kinds == _REMOTE), fetched)
        if decoded:
            self._decode(extents, np.flatnonzero(kinds == _DECODED), fetched)
        to_read = np.flatnonzero(kinds == _FILE) if needs_pread else _NO_POSITIONS
        from_blocks = _NO_POSITIONS
        if in_blocks:
            from_blocks = np.flatnonzero(self._has_reader[extents["source"]])
        to_reserve = from_blocks
        to_copy = _NO_POSITIONS
        if pack:
            is_on_host = kinds <= _DECODED
            if needs_pread:
                is_on_host &= kinds != _FILE
            to_copy = np.flatnonzero(is_on_host)
        elif in_place:
            to_read = self._read_in_place(extents, to_read, in_place, fetched, workers)
            if in_blocks:
                addresses[from_blocks] = in_place()[from_blocks]
                to_reserve = from_blocks[addresses[from_blocks] == 0]
        if len(to_read) or len(to_copy) or len(to_reserve):
            self._stage(extents, to_read, to_copy, to_reserve, fetched, take, workers)
        if in_blocks:
            targets = addresses[from_blocks]
            self.blocks.read(extents.take(from_blocks), targets, fetched.routes, workers)
        return fetched

    def find_in_memory(self, extents: Records) -> Fetched | None:
        """Do as `fetch` if all extents are in memory or in mappings, and otherwise return None."""
        fetched, needs_pread, kind_bytes = self._locate(extents)
        return None if needs_pread or any(kind_bytes[_REMOTE:_RESIDENT]) else fetched

    def _locate(self, extents: Records) -> tuple[Fetched, bool, list[int]]:
        """Give their addresses to the extents whose sources have a base, and any to the others.

        Also returns whether local files have to be read, and the bytes by kind of source.
        """
        files, kind_bytes = self._survey(extents)
        in_files, in_memory, remote, decoded, in_blocks, _, resident, _ = kind_bytes
        is_mapped = self._try_to_map(files)
        fetched = Fetched(
            addresses=np.empty(len(extents), np.int64),
            mapped_files=files if is_mapped else _NO_POSITIONS,
            routes={
                "mmap" if is_mapped else "pread": in_files,
                "memory": in_memory,
                "resident": resident,
                "remote": remote,
                "decoded": decoded + in_blocks,
            },
            disk_activity=self._watch.activity,
        )
        memory_loops.resolve(extents, self._bases, fetched.addresses)
        return fetched, len(files) > 0 and not is_mapped, kind_bytes

    def finish(self, fetched: Fetched) -> None:
        """End a chunk. Raise a DataError if a mapped file changed or failed while in use."""
        if not (self.files.by_id or self._hits):
            return
        was_read_from_disk = self._watch.chunk_done(fetched.disk_activity)
        if self._mappings is not None and len(fetched.mapped_files):
            # Pages that have just come from a server may be newer than the attributes at hand.
            self.files.check_unchanged(fetched.mapped_files, ask_server=was_read_from_disk)
            self._mappings.check_intact(fetched.mapped_files)
        if self._hits is not None and fetched.hits is not None:
            self._hits.check_intact(fetched.hits)

    def _survey(self, extents: Records) -> tuple[Ints, list[int]]:
        """Return the ids of the local files that these extents lie in, and the bytes by kind."""
        files = np.empty(min(len(extents), len(self._kinds)), np.int64)
        kind_bytes = np.zeros(_CONSTANT + 1, np.int64)
        seen = np.zeros(len(self._kinds), np.bool_)
        count = memory_loops.survey(extents, self._kinds, seen, files, kind_bytes)
        return files[:count], kind_bytes.tolist()

    def _try_to_map(self, files: Ints) -> bool:
        """Map these files if this chunk should use mappings, and return whether it does."""
        if self._mappings is None or self._io == "pread" or not len(files):
            return False
        if self._io != "mmap" and not self._watch.is_warm:
            return False
        # Only `finish` can vouch for the bytes. This spares the work, and mapping another file.
        self.files.check_unchanged(files)
        try:
            self._mappings.ensure(files)
        except OSError:
            self.files.check_unchanged(files)  # A change explains a failure best.
            if self._io == "mmap":
                raise
            self._io = "pread"  # The file system cannot map, or the address space is capped.
            return False
        return True

    def _download(self, extents: Records, positions: Ints, fetched: Fetched) -> None:
        """Find the remote extents at these positions in the node cache, and request the rest."""
        positions = positions[extents["nbytes"][positions] > 0]
        if self._hits is not None:
            readahead = not self._watch.is_warm
            fetched.hits = self._hits.find(extents.take(positions), readahead)
            fetched.addresses[positions] = addresses = fetched.hits.addresses
            fetched.routes["cache"] = int(extents["nbytes"][positions] @ (addresses != 0))
            fetched.routes["remote"] -= fetched.routes["cache"]
            positions = positions[addresses == 0]
        if len(positions):
            missing = extents.take(positions)
            memory, fetched.addresses[positions] = self._remote.download(self._sources, missing)
            fetched.owners.append(memory)
            fetched.routes["remote"] = distinct_bytes(missing)
            if self._hits is not None:
                self._hits.hold(missing)

    def _decode(self, extents: Records, positions: Ints, fetched: Fetched) -> None:
        """Have each `Decoder` put together its frames among those at these positions."""
        for source, group in by_source(extents, positions):
            decoder = self._sources[source]
            frames, inverse = np.unique(extents["offset"][group], return_inverse=True)
            if decoder.is_remote:  # It may stall.
                memory, offsets = self._remote.pool.run_one(partial(decoder.decode, frames))
            else:
                memory, offsets = decoder.decode(frames)
            starts = offsets[inverse]
            # Kernels check no bounds, so a decoder's mistake would deliver other memory.
            fits = starts.min() >= 0 and (starts + extents["nbytes"][group]).max() <= memory.nbytes
            if not (fits and memory.flags.c_contiguous):
                raise DataError(
                    f"{decoder.name} has decoded its frames into {memory.dtype} of shape "
                    f"{memory.shape}, which must be in C order and hold all of their bytes."
                )
            fetched.addresses[group] = address_of(memory) + starts
            fetched.owners.append(memory)

    def _read_in_place(
        self,
        extents: Records,
        to_read: Ints,
        in_place: InPlaceTargets,
        fetched: Fetched,
        workers: Workers,
    ) -> Ints:
        """Read large, scattered extents straight into their batches, and return the others."""
        suits = extents["nbytes"][to_read] >= _LEAST_IN_PLACE_BYTES
        if not suits.any():
            return to_read
        targets = in_place()
        suits &= targets[to_read] != 0
        chosen = to_read[suits]
        merged = merge_extents(extents.take(chosen), 1, 1)
        if 2 * len(merged.extents) <= len(chosen):  # Fewer, longer reads are worth a copy.
            return to_read
        order = np.argsort(merged.extent_starts)  # By file and offset.
        if len(merged.extents) < len(chosen):
            # Bytes that several extents want, as windows in time do, are read once and then copied.
            is_shared = overlapping(extents.take(chosen), merged)
            suits[np.flatnonzero(suits)[is_shared]] = False
            order = order[~is_shared[order]]
        chosen = chosen[order]
        readahead = not self._watch.is_warm
        self.files.read(extents.take(chosen), targets[chosen], merged.nbytes, readahead, workers)
        fetched.addresses[chosen] = targets[chosen]
        return to_read.compress(~suits)

    def _stage(
        self,
        extents: Records,
        to_read: Ints,
        to_copy: Ints,
        to_reserve: Ints,
        fetched: Fetched,
        take: LendBuffer,
        workers: Workers,
    ) -> None:
        """Put three sets of extents, given by their positions, in one staging buffer.

        First come those `to_read` from local files, merged. Then come those `to_copy` from where
        they are in memory. Those `to_reserve` only get their room, for blocks to be decoded into.
        """
        reads = merge_extents(extents.take(to_read), 1, ALIGNMENT) if len(to_read) else None
        start = (reads.nbytes + ALIGNMENT - 1) & -ALIGNMENT if reads else 0
        unmerged = np.concatenate([to_copy, to_reserve]) if len(to_reserve) else to_copy
        sizes, targets = np.empty_like(unmerged), np.empty_like(unmerged)
        end = start
        if len(unmerged):
            end = memory_loops.lay_out(extents, unmerged, start, sizes, targets)
        fetched.buffer, fetched.base = take(max(end, ALIGNMENT))
        fetched.staged = np.concatenate([to_read, unmerged]) if reads else unmerged
        targets += fetched.base
        if reads:
            read_targets = fetched.base + reads.starts
            readahead = not self._watch.is_warm
            self.files.read(reads.extents, read_targets, reads.nbytes, readahead, workers)
            fetched.addresses[to_read] = fetched.base + reads.extent_starts
            shared_bytes = extents["nbytes"][to_read].sum() - reads.extents["nbytes"].sum()
            fetched.routes["pread"] -= int(shared_bytes)
        if len(to_copy):
            gather = partial(memory_loops.gather, fetched.addresses[to_copy], sizes, targets)
            workers.split(gather, end - start)
        fetched.addresses[unmerged] = targets
