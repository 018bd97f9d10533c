"""A batch spec's local files: checking that they are unchanged, and reading them with pread."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.threads import Workers
from framefeed.jit.records import FILE, Records
from framefeed.read import system
from framefeed.read.mounts import makes_up_inodes
from framefeed.read.stores import LOCAL, File

_CALL_BYTES = 1 << 15  # The system calls for an extent take about as long as copying this much.


class Files:
    """Files by source id. No descriptor stays open between calls."""

    def __init__(self, sources: Sequence[object]) -> None:
        self.by_id = {
            i: file
            for i, file in enumerate(sources)
            if isinstance(file, File) and file.store is LOCAL
        }
        self._paths, known = _records_of([file.name for file in self.by_id.values()])
        if self.by_id:
            _, known["size"], versions, _ = zip(*self.by_id.values(), strict=True)
            known["modified_ns"], inodes = zip(*versions, strict=True)
            known["inode"] = np.array(inodes, np.uint64).view(np.int64)
        self._records = np.zeros(len(sources), FILE)
        self._records[list(self.by_id)] = known
        self.sizes = self._records["size"]

    def confirm(self, ids: Ints) -> None:
        """Raise unless each of these files is still the one that was opened."""
        while len(ids):
            changed = system.first_changed(
                system.functions(), self._records, ids, system.status_room()
            )
            if changed < 0:
                return
            self._confirm(ids[changed])
            ids = ids[changed + 1 :]

    def _confirm(self, source: int) -> File:
        file = self.by_id[source]
        file.confirm()
        if makes_up_inodes(file.name):
            self._records["inode"][source] = 0
        return file

    def read(
        self, extents: Records, targets: Ints, nbytes: int, announce: bool, workers: Workers
    ) -> None:
        """Read extents, sorted by file, to their addresses, and confirm each file after its reads.

        With `announce` the kernel first hears of all of them, and can fetch many at once.
        """
        read = partial(system.read_extents, system.functions(), self._records)
        if announce:
            read(extents, targets, True, system.status_room())

        def read_share(share: int, shares: int) -> None:
            start, stop = (len(extents) * edge // shares for edge in (share, share + 1))
            while start < stop:
                failed = read(extents[start:stop], targets[start:stop], False, system.status_room())
                if failed < 0:
                    return
                self._read_one(extents[start + failed], int(targets[start + failed]))
                start += failed + 1

        workers.split(read_share, nbytes + _CALL_BYTES * len(extents))

    def _read_one(self, extent: Any, target: int) -> None:
        """Repeat a read that failed: it may have been interrupted, or else this raises the
        cause."""
        source, offset, nbytes = extent.tolist()
        memory = (ctypes.c_uint8 * nbytes).from_address(target)
        self._confirm(source).read_into(offset, memoryview(memory).cast("B"))


def _records_of(paths: Sequence[str]) -> tuple[Array, Records]:
    """The paths as C strings, and a record for each that points into them."""
    text = np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)
    records = np.zeros(len(paths), FILE)
    records["path"] = address_of(text) + np.append(0, np.flatnonzero(text == 0) + 1)[:-1]
    return text, records


def read_leads(
    paths: Sequence[str], nbytes: int, workers: Workers
) -> Iterator[tuple[File, bytes] | None]:
    """Each file at these absolute paths and its first bytes, zero-padded; None where that
    failed."""
    _text, records = _records_of(paths)
    leads = np.zeros((len(paths), nbytes), np.uint8)

    def read_share(share: int, shares: int) -> None:
        part = slice(*(len(paths) * edge // shares for edge in (share, share + 1)))
        system.read_leads(system.functions(), records[part], leads[part], system.status_room())

    workers.split(read_share, _CALL_BYTES * len(paths))
    times, inodes = records["modified_ns"].tolist(), records["inode"].view(np.uint64).tolist()
    files = map(
        File, paths, records["size"].tolist(), zip(times, inodes, strict=True), repeat(LOCAL)
    )
    contents = leads.view(f"V{nbytes}")[:, 0].tolist()
    return (
        None if file.size < 0 else (file, lead) for file, lead in zip(files, contents, strict=True)
    )
