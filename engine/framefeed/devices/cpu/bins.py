"""The CPU bins kernel. It makes a line of sums at a time, from a band of rows."""

from typing import Any

import numpy as np

from framefeed.base.dtypes import COMPLEX, INTEGERS, Array, size_of
from framefeed.devices.cpu.rows import Kernel
from framefeed.jit.compiling import inlined
from framefeed.jit.convert import convert
from framefeed.jit.intrinsics import view
from framefeed.jit.lines import clamp, mask, read_row, scale
from framefeed.jit.records import BINS, CLAMP, JOB, MASK, STEP
from framefeed.jit.windows import LANES, add_band
from framefeed.ops.images import real_type
from framefeed.ops.stages import Bins, Variant

_VECTOR_TYPES = (*INTEGERS, "float32", "float64")
_AHEAD_BYTES = 2048


def constants_of(stage: Bins) -> tuple[int, bool, bool, bool]:
    """What the kernel is compiled for, beside types: see `bins_kernel`."""
    image, across = stage.image, stage.factors[1]
    by_vectors = (
        {image.source.name, image.work} <= set(_VECTOR_TYPES)
        and image.strides[1] == 1
        and [step.kind for step in image.steps] in ([], [MASK])
        and image.window[1] >= LANES
    )
    return across, by_vectors, image.masks, bool(stage.mean or stage.later)


@inlined
def _band_start(bins: Any, band: int) -> Any:
    """The frame's element at which a band starts. Bands are counted through all planes."""
    plane = band // bins.out_height
    row = (band - plane * bins.out_height) * bins.down
    return plane * bins.plane_size + bins.origin + row * bins.step_y


@inlined
def _apply(
    line: Array, steps_at: int, count: int, row: int, work: str, ordered: bool, arithmetic: bool
) -> None:
    for k in range(count):
        step = view(steps_at, count, STEP)[k]
        if step.kind == MASK:
            mask(line, step, row, work)
        elif step.kind == CLAMP:
            if ordered:
                clamp(line, step, work)
        elif arithmetic:
            scale(line, step, row, work)


@inlined
def _add_across(sums: Array, columns: Array, across: int, work: str) -> None:
    for x in range(len(sums)):
        total = columns[np.uint64(x * across)]
        for k in range(1, across):
            total = convert(total + columns[np.uint64(x * across + k)], work, False, work)
        sums[x] = total


def bins_kernel(
    variant: Variant, across: int, by_vectors: bool, masks: bool, finishes: bool
) -> Kernel:
    """`Bins`, for windows `across` pixels wide: only loops of known length become vector code.

    `by_vectors` adds straight from the source, through one mask if it `masks`. Otherwise each row
    goes through a line that takes any type and steps. It `finishes` with a mean or later steps.
    """
    (source, swapped), work, target = variant.source, variant.work, variant.target
    real, in_registers = real_type(work), by_vectors and LANES % across == 0
    folded = across if in_registers else 1
    source_size, work_size, target_size = size_of(source), size_of(work), size_of(target)
    ordered, arithmetic = work not in COMPLEX, work == real
    part = {"complex64": "float32", "complex128": "float64"}.get(real, real)
    parts = size_of(real) // size_of(part)

    def binned(params_address: int, jobs_address: int, job_count: int) -> int:
        bins, jobs = view(params_address, 1, BINS)[0], view(jobs_address, job_count, JOB)
        width, down, out_width = bins.width, bins.down, bins.out_width
        bands, stride = bins.planes * bins.out_height, bins.step_y * source_size
        lead = min(1 + (_AHEAD_BYTES - 1) // (down * width * source_size), bands)
        bad = fill = 0
        if masks:
            bad, fill = view(bins.steps, 1, STEP)[0].a, view(bins.steps, 1, STEP)[0].b

        line_bytes = (width * work_size + 63) & -64
        scratch = np.empty(2 * line_bytes + 64, np.uint8)
        sums_at = (np.int64(scratch.ctypes.data) + 63) & -64
        other_at = sums_at + line_bytes
        sums, columns = view(sums_at, out_width, work), view(other_at, width, work)

        for number in range(job_count):
            job, later = jobs[number], jobs[min(number + 1, job_count - 1)]
            for band in range(bands):
                first = _band_start(bins, band)
                if by_vectors:
                    to, at = sums_at if in_registers else other_at, job.source + first * source_size
                    ahead = job.source if band + lead < bands else later.source
                    ahead += _band_start(bins, (band + lead) % bands) * source_size
                    where = to, at, ahead, width, down, stride, bad + band * down * width, fill
                    add_band(where, source, swapped, work, folded, masks)
                else:
                    line = view(sums_at, width, work)
                    for x in range(width):
                        columns[x] = 0
                    for row in range(band * down, (band + 1) * down):
                        read_row(line, bins, job.source, first, source, swapped, work)
                        _apply(line, bins.steps, bins.step_count, row, work, ordered, arithmetic)
                        for x in range(width):
                            columns[x] += line[x]
                        first += bins.step_y
                if not in_registers:
                    _add_across(sums, columns, across, work)

                out = view(job.target + band * out_width * target_size, out_width, target)
                if finishes:
                    values = view(other_at, out_width, real)
                    for x in range(out_width):
                        values[x] = convert(sums[x], work, False, real)
                    numbers = view(other_at, out_width * parts if bins.mean else 0, part)
                    count = convert(down * across, "int64", False, part)
                    for x in range(len(numbers)):
                        numbers[x] /= count
                    _apply(values, bins.later, bins.later_count, band, real, ordered, True)
                    for x in range(out_width):
                        out[x] = convert(values[x], real, False, target)
                else:
                    for x in range(out_width):
                        out[x] = convert(sums[x], work, False, target)
        # Reading the scratch array here keeps Numba from freeing it any earlier.
        return min(-1, int(scratch[0]))

    return binned
