"""File system calls in compiled loops, so that no Python runs per extent.

A loop reports only where it failed. Its caller repeats that step in Python to get the real error.
"""

import ctypes
import os
import struct
from functools import cache
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.compiling import compiled, compiled_brief, compiled_inner
from framefeed.jit.copying import (
    AHEAD,
    AHEAD_BYTES,
    LEAST_STREAM_BYTES,
    STREAM_FROM_BYTES,
    fence,
    prefetch,
    stream_bytes,
)
from framefeed.jit.intrinsics import call, copy_bytes, view
from framefeed.jit.records import NBYTES, OFFSET, SOURCE

LIBC = ctypes.CDLL(None, use_errno=True)

# The columns of the table of files.
PATH, SIZE, MODIFIED, INODE = range(4)

_OPEN, _CLOSE, _PREAD, _ADVISE, _STATX = range(5)
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
_WORKING_DIRECTORY = -100
_EMPTY_PATH = 0x1000
_STATX_WANTED = 0x340  # Time of modification, inode and size.
_SIGN = 1 << 31  # C ints come back with undefined upper halves.
_ADVICE_BYTES = 1 << 17  # Linux cuts one piece of advice short at the device's read-ahead size.
_FiveIntegers = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)


def _ignore(*_: int) -> int:
    return 0


def _portable_statx(descriptor: int, path: int, flags: int, _: int, out: int) -> int:
    """What is used of Linux's `statx`, for systems that lack or forbid it."""
    try:
        status = os.stat(descriptor if flags else ctypes.string_at(path))
    except OSError:
        return -1
    time = divmod(status.st_mtime_ns, 10**9)
    ctypes.memmove(out, struct.pack("=32xQQ64xqQ", status.st_ino, status.st_size, *time), 128)
    return 0


_STAND_INS = {"advise": _FiveIntegers(_ignore), "statx": _FiveIntegers(_portable_statx)}


def status_room() -> Ints:
    return np.empty(33, np.int64)


@cache
def functions() -> Ints:
    """The addresses of the C functions that the loops call."""
    statx: Any = getattr(LIBC, "statx", None)
    if not statx or statx(
        _WORKING_DIRECTORY, b"/", 0, _STATX_WANTED, ctypes.create_string_buffer(256)
    ):
        statx = _STAND_INS["statx"]
    chosen = (
        LIBC.open,
        LIBC.close,
        LIBC.pread,
        getattr(LIBC, "posix_fadvise", _STAND_INS["advise"]),
        statx,
    )
    return np.array([ctypes.cast(f, ctypes.c_void_p).value for f in chosen], np.int64)


@compiled_inner
def _identify(libc: Ints, descriptor: Any, path: Any, status: Ints) -> tuple[int, int, int]:
    """The size, time and inode of an open file, or else of the one at `path`; size -1 on failure.

    `status` is room for a `struct statx`, whose layout is the same on every architecture.
    """
    status[32] = 0  # An empty path, for use with a descriptor.
    start, out = (
        (descriptor if descriptor >= 0 else _WORKING_DIRECTORY),
        np.int64(status.ctypes.data),
    )
    path, flags = (out + 32 * 8, _EMPTY_PATH) if descriptor >= 0 else (path, 0)
    if call(libc[_STATX], (start, path, flags, _STATX_WANTED, out)) & _SIGN:
        return -1, 0, 0
    return status[5], status[14] * 10**9 + view(out + 120, 1, "uint32")[0], status[4]


@compiled
def first_changed(libc: Ints, files: Ints, ids: Ints, status: Ints) -> int:
    """The position in `ids` of the first file that is not as it was, or -1."""
    for i in range(len(ids)):
        file = ids[i]
        size, modified, inode = _identify(libc, np.int64(-1), files[file, PATH], status)
        if (
            size != files[file, SIZE]
            or modified != files[file, MODIFIED]
            or inode != files[file, INODE]
        ):
            return i
    return -1


@compiled
def read_extents(
    libc: Ints, files: Ints, extents: Ints, targets: Ints, announce: bool, status: Ints
) -> int:
    """Read extents, sorted by file, to their addresses, or only `announce` them to the kernel.

    One descriptor is open at a time, and is checked to be the same file after its last read.
    Returns the position of the first failure, or -1.
    """
    first = 0
    while first < len(extents):
        file, stop, good = extents[first, SOURCE], first, True
        descriptor = call(libc[_OPEN], (files[file, PATH], _OPEN_FLAGS))
        if descriptor & _SIGN:
            return first
        descriptor &= _SIGN - 1
        while good and stop < len(extents) and extents[stop, SOURCE] == file:
            offset, left, target = extents[stop, OFFSET], extents[stop, NBYTES], targets[stop]
            while good and left:
                count = min(left, _ADVICE_BYTES)
                if announce:
                    call(libc[_ADVISE], (descriptor, offset, count, _WILL_NEED))
                else:
                    count = call(libc[_PREAD], (descriptor, target, left, offset))
                good = count > 0
                offset, left, target = offset + count, left - count, target + count
            stop += 1
        if good and not announce:
            size, modified, inode = _identify(libc, descriptor, np.int64(0), status)
            good = (
                size == files[file, SIZE]
                and modified == files[file, MODIFIED]
                and inode == files[file, INODE]
            )
        call(libc[_CLOSE], (descriptor,))
        if not good:
            return first
        first = stop
    return -1


@compiled
def read_leads(libc: Ints, files: Ints, leads: Array, status: Ints) -> None:
    """Read the first bytes of each file, and fill in its row of the table. Its size is -1 on
    failure."""
    for file in range(len(files)):
        files[file, SIZE] = -1
        descriptor = call(libc[_OPEN], (files[file, PATH], _OPEN_FLAGS))
        if not descriptor & _SIGN:
            descriptor &= _SIGN - 1
            size, modified, inode = _identify(libc, descriptor, np.int64(0), status)
            target = np.int64(leads.ctypes.data) + file * leads.shape[1]
            if call(libc[_PREAD], (descriptor, target, leads.shape[1], 0)) == min(
                size, leads.shape[1]
            ):
                files[file, SIZE], files[file, MODIFIED], files[file, INODE] = size, modified, inode
            call(libc[_CLOSE], (descriptor,))


@compiled
def gather(extents: Ints, sources: Ints, targets: Ints) -> None:
    """Copy extents from anywhere to rising addresses in one buffer."""
    for i in range(len(extents)):
        later = min(i + AHEAD, len(extents) - 1)
        nbytes, wanted = extents[i, NBYTES], min(extents[later, NBYTES], AHEAD_BYTES)
        if nbytes >= LEAST_STREAM_BYTES and targets[-1] - targets[0] >= STREAM_FROM_BYTES:
            stream_bytes(targets[i], sources[i], nbytes, sources[later], wanted)
        else:
            prefetch(sources[later], wanted)
            copy_bytes(targets[i], sources[i], nbytes)
    fence()


@compiled_brief
def survey(extents: Ints, kinds: Array, seen: Array, touched: Ints, totals: Ints) -> int:
    """Add up the bytes by kind of source. List the sources of kind 0, and return their number."""
    count = 0
    for i in range(len(extents)):
        source = extents[i, SOURCE]
        totals[kinds[source]] += extents[i, NBYTES]
        if kinds[source] == 0 and not seen[source]:
            seen[source] = True
            touched[count] = source
            count += 1
    return count


@compiled_brief
def resolve(extents: Ints, bases: Ints, addresses: Ints) -> None:
    """Write the address that each extent has if its source lies at its base."""
    for i in range(len(extents)):
        addresses[i] = bases[extents[i, SOURCE]] + extents[i, OFFSET]
