"""The CPU kernels for the stages `Rows`, `Types`, `Sum` and `Random` of ops/stages.py.

A job is one field of one frame. Every kernel writes `count` elements at its `target`; those for
`Rows` then pad up to `room`. The other members depend on the stage:

- `Rows`: `source` has `count` elements, unless rows are picked, repeated or broadcast. `index_map`
  has the source row of each output row, or -1 for zeros; for a Hessian, the source atom of each of
  its `aux` atoms. With `shifted`, `aux` is added to each value. The map is trusted. A
  stage that unpacks has no map, and finds the frame's `PACKING` there.
- `Types`: `source` has `aux` stored types. `index_map` has the number of known types, then the
  translation of each. Stored values are not trusted: one outside the map refuses the job.
- `Sum`: `source` has rows of `count` elements, of which `aux` are added: those that `index_map`
  lists, or else the first.
- `Random`: `source` is a frame's number, not an address. Nothing is read.

The kernels for `Rows` prefetch the source of a later job, and write a large output past the cache:
see jit/copying.py. Indices are made unsigned where that spares Numba's test for negative ones.
"""

from typing import Any

import numpy as np

from framefeed.base.dtypes import INTEGERS, Array, element_size
from framefeed.devices.cpu import Kernel
from framefeed.devices.cpu.lines import unpack
from framefeed.devices.cpu.vector import stack_bytes
from framefeed.jit.compiling import compiled_inner, inlined
from framefeed.jit.convert import convert
from framefeed.jit.copying import (
    AHEAD_BYTES,
    FRAMES_AHEAD,
    LINE_BYTES,
    copy_piece,
    fence,
    prefetch,
    stream_bytes,
    worth_streaming,
)
from framefeed.jit.intrinsics import view
from framefeed.jit.records import JOB, RANDOM, ROWS, TYPES, Records
from framefeed.ops.stages import Variant, compared_type

_UNBOUNDED = 1 << 40  # The length given to an array whose true one the job does not say.
_SCRATCH_BYTES = 12 << 10  # On the stack, where it stays in the first-level cache.
# Memory is idle while a piece is converted, unless the stores of the last are still under way.
_SHORT_PIECE_BYTES = 2 << 10
_NEAR_AHEAD_BYTES = 16 << 10


@compiled_inner
def _source_ahead(jobs: Records, number: int, itemsize: int) -> tuple[int, int]:
    """Return the source of a job some way after this one, and how many bytes of it to prefetch."""
    later = jobs[min(number + FRAMES_AHEAD, len(jobs) - 1)]
    nbytes = 0 if later.source == jobs[number].source else later.count * itemsize
    return later.source, min(nbytes, AHEAD_BYTES)


@compiled_inner
def _source_near_ahead(jobs: Records, number: int, itemsize: int, first: int) -> int:
    """Return an address a little after a job's element `first`, in its source or the next one."""
    job, later = jobs[number], jobs[min(number + 1, len(jobs) - 1)]
    offset, nbytes = first * itemsize + _NEAR_AHEAD_BYTES, job.count * itemsize
    return int(job.source + offset if offset < nbytes else later.source + offset - nbytes)


def copy_kernel(_: Variant) -> Kernel:
    """Make the kernel for a `Rows` that copies frames as they lie, and pads with zeros.

    It works on bytes, so one kernel serves all types.
    """

    def copy(params_address: int, jobs_address: int, job_count: int) -> int:
        jobs = view(jobs_address, job_count, JOB)
        itemsize = view(params_address, 1, ROWS)[0].itemsize
        for number in range(job_count):
            job = jobs[number]
            nbytes = job.count * itemsize
            ahead, ahead_bytes = _source_ahead(jobs, number, itemsize)
            if job.target != job.source:  # Or else it was read straight into its batch.
                copy_piece(job.target, job.source, nbytes, nbytes * job_count, ahead, ahead_bytes)
            padding = view(job.target + nbytes, job.room * itemsize - nbytes, "uint8")
            for i in range(len(padding)):
                padding[i] = 0
        fence()
        return -1

    return copy


@inlined
def _gather_rows(
    out: Array, job: Any, params: Any, first_row: int, source: str, swapped: bool, target: str
) -> None:
    """Fill `out` with a job's output rows from `first_row` on: picked, repeated or broadcast."""
    values = view(job.source, _UNBOUNDED, source)
    index_map, has_map = view(job.index_map, _UNBOUNDED, "int32"), job.index_map != 0
    width, repeat = params.width, params.repeat
    broadcast, hessian = params.broadcast, params.hessian
    zero = convert(0, "int64", False, target)
    if width == 3 and repeat == 1 and has_map and not hessian:
        # The usual case, a vector for each atom, has a loop that LLVM can unroll.
        for row in range(len(out) // 3):
            picked = index_map[np.uint64(first_row + row)]
            for k in range(3):
                value = zero
                if picked >= 0:
                    value = convert(values[np.uint64(picked * 3 + k)], source, swapped, target)
                out[np.uint64(row * 3 + k)] = value
    else:
        for row in range(len(out) // width):
            picked = 0 if broadcast else first_row + row
            if hessian:  # A row is one atom's part of one of the matrix's 3N lines.
                line, atom = divmod(picked, job.aux)
                picked = (index_map[line // 3] * 3 + line % 3) * job.aux + index_map[atom]
            elif has_map:
                picked = index_map[picked]
            for k in range(width):
                value, at = zero, picked * width + k
                if picked >= 0:
                    at = at if repeat == 1 else at // repeat
                    value = convert(values[np.uint64(at)], source, swapped, target)
                out[np.uint64(row * width + k)] = value


def rows_kernel(variant: Variant) -> Kernel:
    """Make a kernel for `Rows`: "convert" where rows stay in order, "gather" where they do not.

    A small output is written straight to its target. A large one is made a *piece* at a time in
    scratch memory, which stays in the cache, and is streamed from there. A piece ends with a row
    if rows are gathered, and else with a cache line of the target.
    """
    source, swapped = variant.source
    target, gathers = variant.target, variant.kernel == "gather"
    source_size, target_size = element_size(source), element_size(target)
    can_shift = target in INTEGERS
    unpacked, compared = variant.unpacked or "", compared_type(source)
    unpacks = bool(unpacked)
    narrows = source_size > target_size  # It mostly reads, which long pieces do faster.
    piece_bytes = _SCRATCH_BYTES if gathers or narrows else _SHORT_PIECE_BYTES

    def rows(params_address: int, jobs_address: int, job_count: int) -> int:
        params, jobs = view(params_address, 1, ROWS)[0], view(jobs_address, job_count, JOB)
        width, fill = max(params.width, 1), convert(params.fill, "int64", False, target)
        scratch = stack_bytes(_SCRATCH_BYTES)
        piece = piece_bytes // target_size // width * width  # In elements; 0 if no row fits.
        for number in range(job_count):
            job = jobs[number]
            count, nbytes = job.count, job.count * target_size
            ahead, ahead_bytes = _source_ahead(jobs, number, source_size)
            streams = piece > 0 and worth_streaming(nbytes, nbytes * job_count)
            if not streams:
                prefetch(ahead, ahead_bytes)
            elif (job.target + nbytes) % LINE_BYTES:
                # Its last line is shared with the next frame, and so is stored the ordinary way.
                prefetch(job.target + nbytes, 1)
            first = 0
            while first < count:
                out_at = job.target + first * target_size
                past_line = 0 if gathers else out_at % LINE_BYTES // target_size
                length = min(piece - past_line, count - first) if streams else count
                out = view(scratch if streams else out_at, length, target)
                if gathers:
                    _gather_rows(out, job, params, first // width, source, swapped, target)
                elif unpacks:
                    unpack(out, job, first, 1, source, swapped, compared, unpacked, target)
                else:
                    values = view(job.source + first * source_size, length, source)
                    for i in range(length):
                        out[i] = convert(values[i], source, swapped, target)
                if can_shift:
                    if params.shifted:
                        shift = convert(job.aux, "int64", False, target)
                        for i in range(length):
                            out[i] += shift
                if streams:
                    if not gathers and count * source_size > AHEAD_BYTES:
                        # Too long to fetch whole frames ahead.
                        ahead = _source_near_ahead(jobs, number, source_size, first)
                        ahead_bytes = length * source_size
                    is_last = first + length == count
                    part = ahead_bytes if is_last else min(ahead_bytes, length * source_size)
                    stream_bytes(out_at, scratch, length * target_size, ahead, part)
                    ahead, ahead_bytes = ahead + part, ahead_bytes - part
                first += length
            padding = view(job.target + nbytes, job.room - count, target)
            for i in range(len(padding)):
                padding[i] = fill
        fence()
        return -1

    return rows


def types_kernel(variant: Variant) -> Kernel:
    """Make the kernel for `Types`, which translates atom types or counts the atoms of each."""
    source, swapped = variant.source

    def types(params_address: int, jobs_address: int, job_count: int) -> int:
        tally = view(params_address, 1, TYPES)[0].tally
        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            atoms, type_count = job.aux, view(job.index_map, 1, "int32")[0]
            translation = view(job.index_map + 4, type_count, "int32")
            values = view(job.source, atoms, source)
            out = view(job.target, job.count, "int32")
            if tally:
                for i in range(len(out)):
                    out[i] = atoms if i < 2 else 0
            for i in range(atoms):
                # As a float64, a stored type of any dtype can be checked before it is an index.
                value = convert(values[i], source, swapped, "float64")
                if not (-1 <= value < type_count and value == np.int64(value)):
                    return number
                if not tally:
                    out[i] = -1 if value < 0 else translation[np.int64(value)]
                elif value >= 0:
                    out[2 + translation[np.int64(value)]] += 1
        return -1

    return types


def sums_kernel(variant: Variant) -> Kernel:
    """Make the kernel for `Sum`, which adds up each column in float64, a row after another."""
    source, swapped = variant.source
    work = variant.work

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
    """Make the kernel for `Random`, whose values depend only on the key and on their position."""

    def random(params_address: int, jobs_address: int, job_count: int) -> int:
        key = np.uint64(view(params_address, 1, RANDOM)[0].key)
        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            out = view(job.target, job.count, "float32")
            first = job.source * len(out)
            for i in range(len(out)):
                # The top 24 bits of SplitMix64, at the element's position in the whole field.
                x = key + np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15)
                x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                out[i] = np.float32(np.int32(x >> np.uint64(40))) * np.float32(2.0**-24)
        return -1

    return random
