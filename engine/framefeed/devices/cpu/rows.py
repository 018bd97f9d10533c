"""The CPU kernels that work on rows and atoms. `stages` says what each one does.

A kernel takes the addresses of its parameters and jobs, and returns the first bad job or -1.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, size_of
from framefeed.jit.compiling import compiled_inner, inlined
from framefeed.jit.convert import convert
from framefeed.jit.copying import (
    AHEAD,
    AHEAD_BYTES,
    copy_piece,
    fence,
    prefetch,
    stream_bytes,
    worth_streaming,
)
from framefeed.jit.intrinsics import view
from framefeed.jit.records import JOB, RANDOM, ROWS, TYPES, Records
from framefeed.jit.vector import stack_bytes
from framefeed.ops.stages import Variant

Kernel: TypeAlias = Callable[[int, int, int], int]

_UNBOUNDED = 1 << 40  # The length given to a source whose rows an index map picks.
_PIECE_BYTES = 12 << 10


@compiled_inner
def _later(jobs: Records, number: int, itemsize: int) -> tuple[int, int]:
    """The source of a later job, and how many of its bytes to prefetch."""
    later = jobs[min(number + AHEAD, len(jobs) - 1)]
    nbytes = 0 if later.source == jobs[number].source else later.count * itemsize
    return later.source, min(nbytes, AHEAD_BYTES)


def copy_kernel(_: Variant) -> Kernel:
    """`Rows` for frames of any type as they lie, padded with zeros. It compiles quickly."""

    def copy(params_address: int, jobs_address: int, job_count: int) -> int:
        jobs = view(jobs_address, job_count, JOB)
        itemsize = view(params_address, 1, ROWS)[0].itemsize
        for number in range(job_count):
            job = jobs[number]
            nbytes = job.count * itemsize
            later, wanted = _later(jobs, number, itemsize)
            if job.target != job.source:  # Or else it was read straight into its batch.
                copy_piece(job.target, job.source, nbytes, nbytes * job_count, later, wanted)
            rest = view(job.target + nbytes, job.room * itemsize - nbytes, "uint8")
            for i in range(len(rest)):
                rest[i] = 0
        fence()
        return -1

    return copy


@inlined
def _pick_rows(
    out: Array, job: Any, params: Any, skipped: int, source: str, swapped: bool, target: str
) -> None:
    """Write the rows that follow the first `skipped`: picked, repeated or broadcast."""
    values, index_map = (
        view(job.source, _UNBOUNDED, source),
        view(job.index_map, _UNBOUNDED, "int32"),
    )
    width, repeat, mapped = params.width, params.repeat, job.index_map != 0
    broadcast, hessian, zero = params.broadcast, params.hessian, convert(0, "int64", False, target)
    vectors = width == 3 and repeat == 1 and mapped and not hessian
    # Unsigned indices spare the test for negative ones.
    for row in range(len(out) // 3 if vectors else 0):
        picked = index_map[np.uint64(skipped + row)]
        for k in range(3):
            value = zero
            if picked >= 0:
                value = convert(values[np.uint64(picked * 3 + k)], source, swapped, target)
            out[np.uint64(row * 3 + k)] = value
    for row in range(0 if vectors else len(out) // width):
        picked = 0 if broadcast else skipped + row
        if hessian:
            line, atom = divmod(picked, job.aux)
            picked = (index_map[line // 3] * 3 + line % 3) * job.aux + index_map[atom]
        elif mapped:
            picked = index_map[picked]
        for k in range(width):
            value, at = zero, picked * width + k
            if picked >= 0:
                at = at if repeat == 1 else at // repeat
                value = convert(values[np.uint64(at)], source, swapped, target)
            out[np.uint64(row * width + k)] = value


def rows_kernel(variant: Variant) -> Kernel:
    """`Rows`, as "convert" where rows stay in order, and as "gather" where they do not."""
    (source, swapped), target, gathers = variant.source, variant.target, variant.kernel == "gather"
    source_size, target_size, integers = variant.source.size, size_of(target), "int" in target

    def rows(params_address: int, jobs_address: int, job_count: int) -> int:
        params, jobs = view(params_address, 1, ROWS)[0], view(jobs_address, job_count, JOB)
        width, fill = max(params.width, 1), convert(params.fill, "int64", False, target)
        # A large output is made a piece at a time in cache, and streamed from there.
        scratch, piece = stack_bytes(_PIECE_BYTES), _PIECE_BYTES // target_size // width * width
        for number in range(job_count):
            job = jobs[number]
            count, nbytes = job.count, job.count * target_size
            later, wanted = _later(jobs, number, source_size)
            streams = piece > 0 and worth_streaming(nbytes, nbytes * job_count)
            if not streams:
                prefetch(later, wanted)
            first = 0
            while first < count:
                length = min(piece, count - first) if streams else count
                out_at = job.target + first * target_size
                out = view(scratch if streams else out_at, length, target)
                if gathers:
                    _pick_rows(out, job, params, first // width, source, swapped, target)
                else:
                    values = view(job.source + first * source_size, length, source)
                    for i in range(length):
                        out[i] = convert(values[i], source, swapped, target)
                if integers:
                    shift = convert(job.aux, "int64", False, target)
                    for i in range(length if params.shifted else 0):
                        out[i] += shift
                if streams:
                    if not gathers and count * source_size > AHEAD_BYTES:
                        # Too long to fetch whole frames ahead, so each piece fetches the next.
                        later, wanted = (
                            job.source + (first + length) * source_size,
                            piece * source_size,
                        )
                        if first + length == count:
                            later = jobs[min(number + 1, job_count - 1)].source
                    part = wanted if first + length == count else min(wanted, length * source_size)
                    stream_bytes(out_at, scratch, length * target_size, later, part)
                    later, wanted = later + part, wanted - part
                first += length
            rest = view(job.target + nbytes, job.room - count, target)
            for i in range(len(rest)):
                rest[i] = fill
        fence()
        return -1

    return rows


def types_kernel(variant: Variant) -> Kernel:
    source, swapped = variant.source

    def types(params_address: int, jobs_address: int, job_count: int) -> int:
        tally = view(params_address, 1, TYPES)[0].tally
        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            atoms, known = job.aux, view(job.index_map, 1, "int32")[0]
            index_map = view(job.index_map + 4, known, "int32")
            values = view(job.source, atoms, source)
            out = view(job.target, job.count, "int32")
            if tally:
                for i in range(len(out)):
                    out[i] = atoms if i < 2 else 0
            for i in range(atoms):
                value = convert(values[i], source, swapped, "float64")
                if not (-1 <= value < known and value == np.int64(value)):
                    return number
                if not tally:
                    out[i] = -1 if value < 0 else index_map[np.int64(value)]
                elif value >= 0:
                    out[2 + index_map[np.int64(value)]] += 1
        return -1

    return types


def sums_kernel(variant: Variant) -> Kernel:
    (source, swapped), work = variant.source, variant.work

    def sums(params_address: int, jobs_address: int, job_count: int) -> int:
        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            width, index_map = job.count, view(job.index_map, job.aux, "int32")
            values = view(job.source, _UNBOUNDED, source)
            out = view(job.target, width, "float64")
            for k in range(width):
                total = 0.0
                for row in range(job.aux):
                    picked = index_map[row] if job.index_map else row
                    if picked >= 0:
                        value = convert(values[picked * width + k], source, swapped, work)
                        total += convert(value, work, False, "float64")
                out[k] = total
        return -1

    return sums


def random_kernel(_: Variant) -> Kernel:
    def random(params_address: int, jobs_address: int, job_count: int) -> int:
        key = np.uint64(view(params_address, 1, RANDOM)[0].key)
        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            out = view(job.target, job.count, "float32")
            first = job.source * len(out)
            for i in range(len(out)):
                # SplitMix64, at the element's position in the whole field.
                x = key + np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15)
                x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                out[i] = np.float32(np.int32(x >> np.uint64(40))) * np.float32(2.0**-24)
        return -1

    return random
