"""The CPU kernel for the `Bins` stage of ops/stages.py: add up windows of pixels.

Of a job it uses `source`, a whole frame, and `target`, which gets `planes` images of `out_height`
by `out_width`. The `BINS` record says the rest.

Each output row comes from a *band* of `down` source rows:

1. The band's rows are added into a line of *columns*. Where the types and steps allow, `add_band`
   does that by vectors, straight from the source. Otherwise each row is first read into a line,
   where it takes the steps.
2. Every `across` columns are added, from left to right, into the line of *sums*. Where `across`
   divides a vector, `add_band` has done this too, in registers.
3. The sums are converted into the target, after the mean and the later steps if there are any.

It reads only the window's pixels of the source. The scratch memory, two lines as wide as the
window, is allocated for each call. The first holds a row and then the sums; the second holds the
columns, and then the values that the mean and the later steps work on.
"""

from typing import Any

import numpy as np

from framefeed.base.dtypes import COMPLEX, INTEGERS, Array, element_size
from framefeed.devices.cpu import Kernel
from framefeed.devices.cpu.lines import clamp, mask, read_row, scale, unpack
from framefeed.devices.cpu.vector import round_up
from framefeed.devices.cpu.window_sums import LANES, add_band
from framefeed.jit.compiling import inlined
from framefeed.jit.convert import convert
from framefeed.jit.copying import LINE_BYTES
from framefeed.jit.intrinsics import view
from framefeed.jit.records import BINS, CLAMP, JOB, MASK, STEP
from framefeed.ops.stages import Bins, Variant, compared_type, real_type

_VECTOR_TYPES = {*INTEGERS, "float32", "float64"}
_AHEAD_BYTES = 2048  # The least distance to the band that is prefetched.


def kernel_constants(stage: Bins) -> dict[str, int]:
    """Return the arguments of `bins_kernel` for a stage, other than its variant."""
    image = stage.image
    by_vectors = (
        {image.source.name, image.work} <= _VECTOR_TYPES
        and not image.unpacked
        and image.strides[1] == 1
        and [step.kind for step in image.steps] in ([], [MASK])
        and image.window[1] >= LANES
    )
    return {
        "across": stage.factors[1],
        "by_vectors": by_vectors,
        "has_mask": image.masks,
        "changes_sums": bool(stage.mean or stage.later),
    }


@inlined
def _band_start(bins: Any, band: int) -> Any:
    """Return the frame's element at which a band starts. Bands are counted through all planes."""
    plane = band // bins.out_height
    row = (band - plane * bins.out_height) * bins.down
    return plane * bins.plane_size + bins.origin + row * bins.step_y


@inlined
def _apply_steps(
    line: Array, steps_at: int, count: int, row: int, work: str, can_clamp: bool, can_scale: bool
) -> None:
    """Apply `count` `STEP` records to a line. The flags drop what would not compile for `work`."""
    for k in range(count):
        step = view(steps_at, count, STEP)[k]
        if step.kind == MASK:
            mask(line, step, row, work)
        elif step.kind == CLAMP:
            if can_clamp:
                clamp(line, step, work)
        elif can_scale:
            scale(line, step, row, work)


@inlined
def _add_across(sums: Array, columns: Array, across: int, work: str) -> None:
    """Add up every `across` columns, from left to right."""
    for x in range(len(sums)):
        total = columns[np.uint64(x * across)]
        for k in range(1, across):
            # Numba would widen a sum of int32.
            total = convert(total + columns[np.uint64(x * across + k)], work, False, work)
        sums[x] = total


def bins_kernel(
    variant: Variant, across: int, by_vectors: bool, has_mask: bool, changes_sums: bool
) -> Kernel:
    """Make the kernel for `Bins`.

    Args:
        variant: Its `work` is the type of the sums.
        across: The pixels side by side in one sum. Only loops of known length become vector code.
        by_vectors: Whether `add_band` serves: rows are contiguous and at least a vector wide, and
            take no unpacking, and no step but one mask.
        has_mask: Whether a step is a mask.
        changes_sums: Whether a mean or later steps follow.
    """
    source, swapped = variant.source
    work, target = variant.work, variant.target
    real = real_type(work)
    source_size = element_size(source)
    work_size, target_size = element_size(work), element_size(target)
    in_registers = by_vectors and LANES % across == 0
    across_in_registers = across if in_registers else 1
    can_clamp, can_scale = work not in COMPLEX, work == real
    unpacked, compared = variant.unpacked or "", compared_type(source)
    unpacks = bool(unpacked)
    # The mean divides each part of a complex number on its own.
    part = {"complex64": "float32", "complex128": "float64"}.get(real, real)
    parts = element_size(real) // element_size(part)

    def binned(params_address: int, jobs_address: int, job_count: int) -> int:
        bins, jobs = view(params_address, 1, BINS)[0], view(jobs_address, job_count, JOB)
        width, down, out_width = bins.width, bins.down, bins.out_width
        bands, stride = bins.planes * bins.out_height, bins.step_y * source_size
        bands_ahead = min(1 + (_AHEAD_BYTES - 1) // (down * width * source_size), bands)
        mask_at = fill_at = 0
        if has_mask:
            first_step = view(bins.steps, 1, STEP)[0]
            mask_at, fill_at = first_step.a, first_step.b

        line_bytes = round_up(width * work_size, LINE_BYTES)
        scratch = np.empty(2 * line_bytes + LINE_BYTES, np.uint8)  # Owns the next two addresses.
        sums_at = round_up(np.int64(scratch.ctypes.data), LINE_BYTES)
        columns_at = sums_at + line_bytes
        sums, columns = view(sums_at, out_width, work), view(columns_at, width, work)

        for number in range(job_count):
            job, next_job = jobs[number], jobs[min(number + 1, job_count - 1)]
            for band in range(bands):
                first = _band_start(bins, band)
                if by_vectors:
                    to = sums_at if in_registers else columns_at
                    at = job.source + first * source_size
                    ahead = job.source if band + bands_ahead < bands else next_job.source
                    ahead += _band_start(bins, (band + bands_ahead) % bands) * source_size
                    band_mask = mask_at + band * down * width
                    where = to, at, ahead, width, down, stride, band_mask, fill_at
                    add_band(where, source, swapped, work, across_in_registers, has_mask)
                else:
                    line = view(sums_at, width, work)
                    for x in range(width):
                        columns[x] = 0
                    for row in range(band * down, (band + 1) * down):
                        if unpacks:
                            unpack(
                                line, job, first, bins.step_x,
                                source, swapped, compared, unpacked, work,
                            )  # fmt: skip
                        else:
                            read_row(line, bins, job.source, first, source, swapped, work)
                        _apply_steps(
                            line, bins.steps, bins.step_count, row, work, can_clamp, can_scale
                        )
                        for x in range(width):
                            columns[x] += line[x]
                        first += bins.step_y
                if not in_registers:
                    _add_across(sums, columns, across, work)

                out = view(job.target + band * out_width * target_size, out_width, target)
                if changes_sums:
                    values = view(columns_at, out_width, real)
                    for x in range(out_width):
                        values[x] = convert(sums[x], work, False, real)
                    if bins.mean:
                        numbers = view(columns_at, out_width * parts, part)
                        count = convert(down * across, "int64", False, part)
                        for x in range(len(numbers)):
                            numbers[x] /= count
                    _apply_steps(values, bins.later, bins.later_count, band, real, can_clamp, True)
                    for x in range(out_width):
                        out[x] = convert(values[x], real, False, target)
                else:
                    for x in range(out_width):
                        out[x] = convert(sums[x], work, False, target)
        # This is -1. Numba frees an array after its last use, so `scratch` has to be read here.
        return min(-1, int(scratch[0]))

    return binned
