"""Fetch a chunk's extents on the host: in place where they are in memory, else into a buffer."""

import resource
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.threads import Workers
from framefeed.jit.records import ALIGNMENT, CONSTANTS, Records
from framefeed.read import system
from framefeed.read.block_readers import BlockReaders
from framefeed.read.cache_hits import CacheHits
from framefeed.read.extents import by_source, merge_extents
from framefeed.read.files import Files
from framefeed.read.mappings import Mappings, spare_mappings
from framefeed.read.remote import Remote
from framefeed.read.sources import Memory, Resident, Source, is_remote
from framefeed.read.stores import LOCAL, File

Take: TypeAlias = Callable[[int], tuple[Array, int]]
"""Lends a staging buffer of this many bytes, and gives its address."""
InPlaceTargets: TypeAlias = Callable[[], Ints]
"""Gives the address of each extent that goes into a batch as it is, and 0 for the others."""

FILE, MEMORY, REMOTE, DECODED, BLOCKS, RESIDENT, CONSTANT = range(7)
_MOST_AUTO_MAPPINGS = 20_000
_LEAST_AUTO_MAPPED_BYTES = 1 << 12  # Below a mean of one page a file, mapping saves nothing.
_LEAST_IN_PLACE_BYTES = 1 << 14  # Shorter extents are copied sooner than they are placed.


@dataclass
class Fetched:
    """The bytes of a chunk, which stay valid while this object lives."""

    addresses: Ints
    """Of each extent."""
    mapped: Ints
    """The files that are read through mappings, which `finish` confirms again."""
    routes: dict[str, int]
    activity: int
    """The process's disk activity before any of them was asked for."""
    buffer: Array | None = None
    base: int = 0
    """The address of `buffer`."""
    staged: Ints | None = None
    """Which extents lie in `buffer`."""
    keep: list[object] = field(default_factory=list)

    def move(self, address: int) -> None:
        """Point the staged extents at a copy of the buffer."""
        self.addresses[self.staged] += address - self.base


class _CacheWatch:
    """Tells from the process's disk activity whether the files are in the page cache.

    Mapped reads are several times faster where they are, and several times slower where not.
    """

    def __init__(self) -> None:
        self.warm = False
        self._quiet, self._patience = 0, 1
        self.latest = self._activity()

    @staticmethod
    def _activity() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_majflt + usage.ru_inblock

    def chunk_done(self, before: int) -> None:
        """`before` was `latest` when the chunk began. Since then, others may have ended."""
        self.latest = self._activity()
        if self.latest != before:
            # Some file systems count faults but not reads. Each wrong guess doubles the wait.
            self._patience = min(64, 2 * self._patience) if self.warm else self._patience
            self._quiet, self.warm = 0, False
        else:
            self._quiet += 1
            self.warm = self._quiet >= self._patience


class HostReader:
    """The `mmap` and `pread` routes, and all sources that pass through host memory. Thread-safe."""

    def __init__(
        self,
        sources: Sequence[Source | None],
        constants: int,
        io: str,
        remote: Remote | None = None,
    ) -> None:
        """`constants` is the address of the batch spec's constants on the target device."""
        self._remote = remote = remote or Remote()
        self._sources: Sequence[Any] = sources
        self.files = Files(sources)
        self.kinds = np.full(len(sources), DECODED, np.uint8)
        self._bases = np.zeros(len(sources), np.int64)
        self.sizes = np.zeros(len(sources), np.int64)
        """Of the sources that are files."""
        self.kinds[CONSTANTS], self._bases[CONSTANTS] = CONSTANT, constants
        for i, source in enumerate(sources):
            if isinstance(source, File):
                self.kinds[i] = FILE if source.store is LOCAL else REMOTE
                self.sizes[i] = source.size
            elif isinstance(source, Memory):
                self.kinds[i], self._bases[i] = MEMORY, address_of(source.array)
            elif isinstance(source, Resident):
                self.kinds[i], self._bases[i] = RESIDENT, source.address
            elif hasattr(source, "layout"):
                self.kinds[i] = BLOCKS
        self._blocks = BlockReaders(sources, np.flatnonzero(self.kinds == BLOCKS), io, remote)
        self._hits = CacheHits(remote.cache, sources, self.sizes) if remote.cache else None
        self._io = io
        self._watch = _CacheWatch()
        self._mappings = Mappings(self.files, self._bases) if self._may_map() else None

    def _may_map(self) -> bool:
        count, spare = len(self.files.by_id), spare_mappings()
        if self._io == "mmap" and count > spare:
            raise ValueError(
                f'io="mmap" would map {count:,} files, but the limit on mappings '
                f'(vm.max_map_count) leaves room for {spare:,}. Use io="pread" or io="auto".'
            )
        worthwhile = self.files.sizes.sum() >= count * _LEAST_AUTO_MAPPED_BYTES
        fits = count <= min(spare, _MOST_AUTO_MAPPINGS)
        return self._io == "mmap" or (self._io != "pread" and fits and bool(worthwhile))

    def fetch(
        self,
        extents: Records,
        take: Take,
        workers: Workers,
        *,
        pack: bool,
        in_place: InPlaceTargets | None = None,
    ) -> Fetched:
        """Make each extent addressable. With `pack`, all on the host goes in one buffer."""
        touched = np.empty(min(len(extents), len(self.kinds)), np.int64)
        kind_bytes, seen = np.zeros(CONSTANT + 1, np.int64), np.zeros(len(self.kinds), np.bool_)
        files = touched[: system.survey(extents, self.kinds, seen, touched, kind_bytes)]
        in_files, in_memory, remote, decoded, in_blocks, resident, _ = kind_bytes.tolist()
        mapped = self._map(files)
        route = "mmap" if mapped else "pread"
        routes = {route: in_files, "memory": in_memory, "resident": resident, "remote": remote}
        routes["decoded"] = decoded + in_blocks
        addresses = np.empty(len(extents), np.int64)
        fetched = Fetched(addresses, files if mapped else files[:0], routes, self._watch.latest)
        system.resolve(extents, self._bases, addresses)
        pread = bool(len(files)) and not mapped
        if remote or decoded or in_blocks or pread or pack:
            kinds = self.kinds[extents["source"]]
            if remote:
                self._download(extents, np.flatnonzero(kinds == REMOTE), fetched)
            if decoded:
                self._decode(extents, np.flatnonzero(kinds == DECODED), fetched)
            read = np.flatnonzero(kinds == FILE) if pread else files[:0]
            blocked = unplaced = np.flatnonzero(kinds == BLOCKS) if in_blocks else files[:0]
            if in_place and not pack:
                read = self._read_in_place(extents, read, in_place, fetched, workers)
                if in_blocks:
                    addresses[blocked] = in_place()[blocked]
                    unplaced = blocked[addresses[blocked] == 0]
            on_host = (kinds <= DECODED) & ((kinds != FILE) | (not pread))
            copied = np.flatnonzero(on_host) if pack else files[:0]
            if len(read) or len(copied) or len(unplaced):
                self._stage(extents, read, copied, unplaced, fetched, take, workers)
            if in_blocks:
                self._blocks.read(extents.take(blocked), addresses[blocked], routes, workers)
        return fetched

    def finish(self, fetched: Fetched) -> None:
        """Raise if a file changed while its bytes were being used."""
        self.files.confirm(fetched.mapped)
        if self.files.by_id or self._hits:
            self._watch.chunk_done(fetched.activity)

    def _map(self, files: Ints) -> bool:
        mappings = self._mappings
        if mappings is None or self._io == "pread" or not (self._io == "mmap" or self._watch.warm):
            return False
        self.files.confirm(files)  # Touching a mapping past the end of its file is a bus error.
        try:
            mappings.ensure(files)
        except OSError:
            self.files.confirm(files)
            if self._io == "mmap":
                raise
            self._io = "pread"  # The file system cannot map, or the address space is capped.
            return False
        return True

    def _download(self, extents: Records, chosen: Ints, fetched: Fetched) -> None:
        chosen = chosen[extents["nbytes"][chosen] > 0]
        if self._hits is not None:
            addresses, owners = self._hits.find(extents.take(chosen), not self._watch.warm)
            fetched.addresses[chosen] = addresses
            fetched.keep += owners
            fetched.routes["cache"] = int(extents["nbytes"][chosen] @ (addresses != 0))
            fetched.routes["remote"] -= fetched.routes["cache"]
            chosen = chosen[addresses == 0]
        if len(chosen):
            missing = extents.take(chosen)
            memory, fetched.addresses[chosen] = self._remote.download(self._sources, missing)
            fetched.keep.append(memory)
            if self._hits is not None:
                self._hits.hold(missing)

    def _decode(self, extents: Records, chosen: Ints, fetched: Fetched) -> None:
        for source, group in by_source(extents, chosen):
            frames, inverse = np.unique(extents["offset"][group], return_inverse=True)
            decode = partial(self._sources[source].decode, frames)
            may_stall = is_remote(self._sources[source])
            memory, offsets = self._remote.errands.run([decode])[0] if may_stall else decode()
            fetched.addresses[group] = address_of(memory) + offsets[inverse]
            fetched.keep.append(memory)

    def _read_in_place(
        self,
        extents: Records,
        read: Ints,
        in_place: InPlaceTargets,
        fetched: Fetched,
        workers: Workers,
    ) -> Ints:
        """Read large, scattered extents straight into their batches, and return the others."""
        fits = extents["nbytes"][read] >= _LEAST_IN_PLACE_BYTES
        if not fits.any():
            return read
        targets = in_place()
        fits &= targets[read] != 0
        chosen = read[fits]
        merged = merge_extents(extents.take(chosen), 1, 1)
        if 2 * len(merged.extents) <= len(chosen):  # Fewer, longer reads are worth a copy.
            return read
        chosen = chosen[np.argsort(merged.found)]
        self.files.read(
            extents.take(chosen), targets[chosen], merged.nbytes, not self._watch.warm, workers
        )
        fetched.addresses[chosen] = targets[chosen]
        return read.compress(~fits)

    def _stage(
        self,
        extents: Records,
        read: Ints,
        copied: Ints,
        unfilled: Ints,
        fetched: Fetched,
        take: Take,
        workers: Workers,
    ) -> None:
        """Put the `read` extents in a buffer with pread, and the `copied` ones after them.

        The `unfilled` ones only get their room.
        """
        reads = merge_extents(extents.take(read), 1, ALIGNMENT) if len(read) else None
        start = (reads.nbytes + ALIGNMENT - 1) & -ALIGNMENT if reads else 0
        laid = np.concatenate([copied, unfilled]) if len(unfilled) else copied
        sizes, targets = np.empty_like(laid), np.empty_like(laid)
        end = system.lay_out(extents, laid, start, sizes, targets) if len(laid) else start
        fetched.buffer, fetched.base = take(max(end, ALIGNMENT))
        fetched.staged = np.concatenate([read, laid]) if reads else laid
        targets += fetched.base
        if reads:
            places, announce = fetched.base + reads.places, not self._watch.warm
            self.files.read(reads.extents, places, reads.nbytes, announce, workers)
            fetched.addresses[read] = fetched.base + reads.found
        if len(copied):
            workers.split(
                partial(system.gather, fetched.addresses[copied], sizes, targets), end - start
            )
        fetched.addresses[laid] = targets
