"""The CPU kernels that work on rows and atoms. `stages` says what each one does.

A kernel takes the addresses of its parameters and jobs, and returns the first bad job or -1.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from framefeed.base.dtypes import size_of
from framefeed.jit.compiling import compiled_inner
from framefeed.jit.convert import convert, storage
from framefeed.jit.copying import (
    AHEAD,
    AHEAD_BYTES,
    LEAST_STREAM_BYTES,
    STREAM_FROM_BYTES,
    fence,
    prefetch,
    stream_bytes,
)
from framefeed.jit.intrinsics import copy_bytes, view
from framefeed.jit.records import (
    JOB_AUX,
    JOB_COUNT,
    JOB_ROOM,
    JOB_SOURCE,
    JOB_TABLE,
    JOB_TARGET,
    JOB_WIDTH,
)
from framefeed.jit.vector import stack_bytes
from framefeed.ops.stages import Variant

Kernel: TypeAlias = Callable[[int, int, int], int]

_UNBOUNDED = 1 << 40  # The length given to a source whose rows a table picks.
_PIECE_BYTES = 12 << 10


@compiled_inner
def _later(jobs_address: int, number: int, job_count: int, itemsize: int) -> tuple[int, int]:
    """The source of a later job, and how many of its bytes to prefetch."""
    job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
    later = view(
        jobs_address + min(number + AHEAD, job_count - 1) * JOB_WIDTH * 8, JOB_WIDTH, "int64"
    )
    nbytes = 0 if later[JOB_SOURCE] == job[JOB_SOURCE] else later[JOB_COUNT] * itemsize
    return later[JOB_SOURCE], min(nbytes, AHEAD_BYTES)


# `Rows` has three kernels, so that the usual cases compile quickly.


def copy_kernel(_: Variant) -> Kernel:
    """Frames of any type as they lie, padded with zeros. Its one parameter is the element size."""

    def copy(params_address: int, jobs_address: int, job_count: int) -> int:
        itemsize = view(params_address, 1, "int64")[0]
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            nbytes = job[JOB_COUNT] * itemsize
            later, wanted = _later(jobs_address, number, job_count, itemsize)
            if job[JOB_TARGET] == job[JOB_SOURCE]:
                pass  # It was read straight into its batch.
            elif nbytes >= LEAST_STREAM_BYTES and nbytes * job_count >= STREAM_FROM_BYTES:
                stream_bytes(job[JOB_TARGET], job[JOB_SOURCE], nbytes, later, wanted)
            else:
                prefetch(later, wanted)
                copy_bytes(job[JOB_TARGET], job[JOB_SOURCE], nbytes)
            rest = view(job[JOB_TARGET] + nbytes, job[JOB_ROOM] * itemsize - nbytes, "uint8")
            for i in range(len(rest)):
                rest[i] = 0
        fence()
        return -1

    return copy


def convert_kernel(variant: Variant) -> Kernel:
    """Frames whose rows stay in order."""
    return _rows_kernel(variant, mapped=False)


def gather_kernel(variant: Variant) -> Kernel:
    """Frames whose rows are picked, repeated or broadcast."""
    return _rows_kernel(variant, mapped=True)


def _rows_kernel(variant: Variant, mapped: bool) -> Kernel:
    (source, swapped), target = variant.source, variant.target
    source_storage, target_storage = storage(source), storage(target)
    source_size, target_size, integers = variant.source.size, size_of(target), "int" in target

    def rows(params_address: int, jobs_address: int, job_count: int) -> int:
        params, scratch = view(params_address, 6, "int64"), stack_bytes(_PIECE_BYTES)
        width, repeat, broadcast, hessian = max(params[0], 1), params[1], params[2], params[3]
        fill = convert(params[5], "int64", False, target)
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            count, table_at = job[JOB_COUNT], job[JOB_TABLE]
            later, wanted = _later(jobs_address, number, job_count, source_size)
            # A large output is made a piece at a time in cache, and streamed from there.
            piece, nbytes = _PIECE_BYTES // target_size // width * width, count * target_size
            streams = (
                piece > 0
                and nbytes >= LEAST_STREAM_BYTES
                and nbytes * job_count >= STREAM_FROM_BYTES
            )
            if not streams:
                prefetch(later, wanted)
            first = 0
            while first < count:
                length = min(piece, count - first) if streams else count
                out_at = job[JOB_TARGET] + first * target_size
                out = view(scratch if streams else out_at, length, target_storage)
                if mapped:
                    values, table = (
                        view(job[JOB_SOURCE], _UNBOUNDED, source_storage),
                        view(table_at, _UNBOUNDED, "int32"),
                    )
                    skipped = first // width
                    vectors = width == 3 and repeat == 1 and table_at != 0 and not hessian
                    # Unsigned indices spare the test for negative ones.
                    for row in range(length // 3 if vectors else 0):
                        picked = table[np.uint64(skipped + row)]
                        for k in range(3):
                            value = convert(0, "int64", False, target)
                            if picked >= 0:
                                value = convert(
                                    values[np.uint64(picked * 3 + k)], source, swapped, target
                                )
                            out[np.uint64(row * 3 + k)] = value
                    for row in range(0 if vectors else length // width):
                        picked = 0 if broadcast else skipped + row
                        if hessian:
                            line, atom = divmod(picked, job[JOB_AUX])
                            picked = (table[line // 3] * 3 + line % 3) * job[JOB_AUX] + table[atom]
                        elif table_at:
                            picked = table[picked]
                        for k in range(width):
                            value, at = convert(0, "int64", False, target), picked * width + k
                            if picked >= 0:
                                at = at if repeat == 1 else at // repeat
                                value = convert(values[np.uint64(at)], source, swapped, target)
                            out[np.uint64(row * width + k)] = value
                else:
                    values = view(job[JOB_SOURCE] + first * source_size, length, source_storage)
                    for i in range(length):
                        out[i] = convert(values[i], source, swapped, target)
                if integers:
                    shift = convert(job[JOB_AUX], "int64", False, target)
                    for i in range(length if params[4] else 0):
                        out[i] += shift
                if streams:
                    part = wanted if first + length == count else min(wanted, length * source_size)
                    stream_bytes(out_at, scratch, length * target_size, later, part)
                    later, wanted = later + part, wanted - part
                first += length
            rest = view(job[JOB_TARGET] + nbytes, job[JOB_ROOM] - count, target_storage)
            for i in range(len(rest)):
                rest[i] = fill
        fence()
        return -1

    return rows


def types_kernel(variant: Variant) -> Kernel:
    source, swapped = variant.source
    source_storage = storage(source)

    def types(params_address: int, jobs_address: int, job_count: int) -> int:
        tally = view(params_address, 1, "int64")[0]
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            atoms, known = job[JOB_AUX], view(job[JOB_TABLE], 1, "int32")[0]
            table = view(job[JOB_TABLE] + 4, known, "int32")
            values = view(job[JOB_SOURCE], atoms, source_storage)
            out = view(job[JOB_TARGET], job[JOB_COUNT], "int32")
            if tally:
                for i in range(len(out)):
                    out[i] = atoms if i < 2 else 0
            for i in range(atoms):
                value = convert(values[i], source, swapped, "float64")
                if not (-1 <= value < known and value == np.int64(value)):
                    return number
                if not tally:
                    out[i] = -1 if value < 0 else table[np.int64(value)]
                elif value >= 0:
                    out[2 + table[np.int64(value)]] += 1
        return -1

    return types


def sums_kernel(variant: Variant) -> Kernel:
    (source, swapped), work = variant.source, variant.work
    source_storage = storage(source)

    def sums(params_address: int, jobs_address: int, job_count: int) -> int:
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            width, table = job[JOB_COUNT], view(job[JOB_TABLE], job[JOB_AUX], "int32")
            values = view(job[JOB_SOURCE], _UNBOUNDED, source_storage)
            out = view(job[JOB_TARGET], width, "float64")
            for k in range(width):
                total = 0.0
                for row in range(job[JOB_AUX]):
                    picked = table[row] if job[JOB_TABLE] else row
                    if picked >= 0:
                        value = convert(values[picked * width + k], source, swapped, work)
                        total += convert(value, work, False, "float64")
                out[k] = total
        return -1

    return sums


def random_kernel(_: Variant) -> Kernel:
    def random(params_address: int, jobs_address: int, job_count: int) -> int:
        key = np.uint64(view(params_address, 1, "int64")[0])
        for number in range(job_count):
            job = view(jobs_address + number * JOB_WIDTH * 8, JOB_WIDTH, "int64")
            out = view(job[JOB_TARGET], job[JOB_COUNT], "float32")
            first = job[JOB_SOURCE] * len(out)
            for i in range(len(out)):
                # SplitMix64, at the element's position in the whole field.
                x = key + np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15)
                x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                out[i] = np.float32(np.int32(x >> np.uint64(40))) * np.float32(2.0**-24)
        return -1

    return random
