"""The direct route: kvikio reads merged, aligned extents straight into device memory."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.jit.records import Records
from framefeed.read.extents import Reads, merge_extents
from framefeed.read.files import Files, short_read
from framefeed.read.stores import File

BLOCK = 4096
"""GDS needs the file offset, the length and the device address to be multiples of this."""
LEAST_BYTES = 16 << 10
"""By default kvikio never hands a smaller read to cuFile."""
AUTO_BYTES = 1 << 20
"""From this size `io="auto"` reads directly where there is GDS. `make gpu-check` measures it."""
MOST_BYTES = 16 << 20
"""Longer reads are split here, and each is one kvikio task. Where kvikio splits a read and one part
fails, its future raises while the other parts may still be writing."""
MOST_HANDLES = 16  # Each holds two descriptors.

_first_user: int | None = None


def usable_here() -> bool:
    """False in a child forked after kvikio was used: its thread pool did not come along."""
    return _first_user in (None, os.getpid())


def choose_direct(extents: Records, eligible: Array, least_bytes: int) -> Ints:
    """The extents to read directly: those of each field whose reads are large enough on average.

    `eligible` is a mask over the extents, with a row for each field.
    """
    chosen = [np.empty(0, np.int64)]
    sizes = (extents["nbytes"].reshape(eligible.shape) * eligible).sum(axis=1)
    for field in np.flatnonzero(sizes >= least_bytes):
        own = np.flatnonzero(eligible[field]) + field * eligible.shape[1]
        reads = merge_extents(extents.take(own), 1, 1)
        if reads.nbytes >= least_bytes * len(reads.extents):
            chosen.append(own)
    return np.concatenate(chosen)


def aligned_reads(extents: Records) -> Reads:
    return merge_extents(extents, BLOCK, BLOCK)


class _Span:
    """Device memory, as kvikio takes it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "strides": None,
            "typestr": "|u1",
            "version": 3,
        }


class DirectReader:
    """Keeps the handles of the files used last. One thread at a time may use it."""

    def __init__(self, files: Files, open_direct: Callable[[str], Any]) -> None:
        self._files, self._open = files, open_direct
        self._handles: OrderedDict[int, Any] = OrderedDict()
        self._pending: list[tuple[Any, File, int, int]] = []
        self.largest = 0
        """The longest request of the latest `reading`."""

    @contextmanager
    def reading(self, reads: Reads, address: int) -> Iterator[None]:
        """Read into the device buffer at `address`, a multiple of BLOCK, while the body runs.

        However the block ends, no read is still writing afterwards.
        """
        global _first_user
        if not usable_here():
            raise RuntimeError(
                "Direct reads would hang in this process, which was forked after kvikio was used. "
                'Start it with "spawn", or use io="pread".'
            )
        _first_user, self.largest = os.getpid(), 0
        try:
            for (source, offset, nbytes), place in zip(
                reads.extents.tolist(), reads.places.tolist(), strict=True
            ):
                nbytes = min(nbytes, self._files.by_id[source].size - offset)
                for done in range(0, nbytes, MOST_BYTES):
                    part = min(nbytes - done, MOST_BYTES)
                    self._start(source, offset + done, part, address + place + done)
            yield
        except BaseException:
            self._drain()
            raise
        if failure := self._drain():
            raise failure

    def _start(self, source: int, offset: int, nbytes: int, address: int) -> None:
        file, handles = self._files.by_id[source], self._handles
        if source not in handles and len(handles) >= MOST_HANDLES:
            self._close_oldest()
        try:
            if source not in handles:
                handles[source] = self._open(file.name)
            handles.move_to_end(source)
            future = handles[source].pread(_Span(address, nbytes), nbytes, offset, MOST_BYTES)
        except Exception as error:
            raise _failure(file, error)  # noqa: B904 - `_failure` sets the cause where there is one.
        self._pending.append((future, file, offset, nbytes))
        self.largest = max(self.largest, nbytes)

    def _close_oldest(self) -> None:
        # A future does not keep its file open.
        oldest = self._files.by_id[next(iter(self._handles))]
        if any(file is oldest for _, file, _, _ in self._pending) and (failure := self._drain()):
            raise failure
        self._handles.popitem(last=False)[1].close()

    def _drain(self) -> BaseException | None:
        """Wait for every read, and return the first failure."""
        failures: list[BaseException] = []
        while self._pending:
            future, file, offset, nbytes = self._pending.pop()
            try:
                # Past the end of a file cuFile returns a short count, and raises nothing.
                if (count := future.get()) != nbytes:
                    failures.append(_failure(file, short_read(file, offset, nbytes, count)))
            except Exception as error:
                failures.append(_failure(file, error))
            except BaseException as interrupt:
                failures.append(interrupt)
        return failures[-1] if failures else None

    def close(self) -> None:
        while self._handles:
            handle = self._handles.popitem()[1]
            if usable_here():
                handle.close()


def _failure(file: File, error: Exception) -> Exception:
    """A change to the file explains a failure best; otherwise the error gains the file's name."""
    try:
        file.confirm()
    except DataError as change:
        return change
    if isinstance(error, DataError | MemoryError | ImportError) or file.name in str(error):
        return error
    failure = OSError(f'{file.name}: a direct read failed ({error}). io="pread" avoids kvikio.')
    failure.__cause__ = error
    return failure
