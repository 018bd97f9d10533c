"""The CPU kernel for the `Image` stage of ops/stages.py: orient, crop, scale, pad and resample.

Of a job it uses `source`, a whole frame, and `target`, which gets `planes` images of `out_height`
by `out_width`. The `IMAGE` record says the rest.

It works a line at a time, so all but the last write stays in the cache. For each output row:

1. It makes those of the one or two canvas rows that it needs and does not have yet. The *line* is
   set to the fill, the window's row is read into its place there, and the steps are applied.
2. If it resamples, each new line is resampled along x into one of two *resampled lines*, by whether
   its row is even or odd. The output row is their weighted sum. So no row is read twice.
3. The row is converted into the target. In a large output, rows gather in scratch memory instead,
   as *pending* bytes, and are streamed from there.

It reads only the window's pixels of the source. The scratch memory is allocated for each call:

    line | even resampled line | odd resampled line | pending output

The line is three vectors longer than the canvas, for `blend_line` to load whole ones. Resampled
lines and the tables of taps are padded to whole vectors too.
"""

from typing import Any

import numpy as np

from framefeed.base.dtypes import COMPLEX, INTEGERS, Array, element_size
from framefeed.devices.cpu import Kernel
from framefeed.devices.cpu.lines import clamp, mask, read_row, scale, unpack
from framefeed.devices.cpu.vector import blend_line, round_up
from framefeed.jit.compiling import inlined
from framefeed.jit.convert import convert
from framefeed.jit.copying import LINE_BYTES, STREAM_FROM_BYTES, fence, stream_bytes
from framefeed.jit.intrinsics import copy_bytes, view
from framefeed.jit.records import CLAMP, IMAGE, JOB, MASK, STEP, TAP_LANES
from framefeed.ops.stages import Variant, compared_type

_PIECE_BYTES = 4096  # Output is streamed once this much is pending.


@inlined
def _steepest_rise(image: Any, taps: int) -> Any:
    """Return the most that `x_index` rises within one vector of outputs; 0 without resampling."""
    index, rise = view(image.x_index, taps, "int32"), 0
    if image.x_index:
        for x in range(0, taps, TAP_LANES):
            rise = max(rise, index[x + TAP_LANES - 1] - index[x])
    return rise


@inlined
def _resample_by_vectors(out_at: Any, line_at: Any, image: Any, taps: int, rise: int) -> None:
    """Resample a float32 line along x, eight pixels at a time. `rise` is under two vectors."""
    addresses = out_at, line_at, image.x_index, image.x_weights, image.x_weights + 4 * taps
    if rise < TAP_LANES:
        blend_line(addresses, taps, image.x_next, 1)
    else:
        blend_line(addresses, taps, image.x_next, 2)


@inlined
def _resample_by_pixels(out_at: Any, line: Array, image: Any, taps: int, work: str) -> None:
    """Resample a line along x, for any type and scale."""
    index, weights = view(image.x_index, taps, "int32"), view(image.x_weights, 2 * taps, work)
    out, step = view(out_at, image.out_width, work), image.x_next
    for x in range(len(out)):
        left, right = line[np.uint64(index[x])], line[np.uint64(index[x] + step)]
        out[x] = left * weights[x] + right * weights[np.uint64(taps + x)]


@inlined
def _stream_pending(target: int, pending_at: int, pending: int) -> int:
    """Stream the pending bytes up to the end of a cache line, and return how many that was.

    The rest moves to the front, so that no cache line is written twice.
    """
    done = pending - (target + pending) % LINE_BYTES
    stream_bytes(target, pending_at, done, pending_at, 0)
    copy_bytes(pending_at, pending_at + done, pending - done)
    return done


def image_kernel(variant: Variant, has_mask: bool) -> Kernel:
    """Make the kernel for `Image`. Only a stage that `has_mask` waits for that step to compile."""
    source, swapped = variant.source
    work, target = variant.work, variant.target
    work_size, target_size = element_size(work), element_size(target)
    # Numba drops the branches that these rule out, which would not compile for every type.
    can_scale = work in ("float32", "float64", *COMPLEX)
    can_clamp = work in ("float32", "float64", *INTEGERS)
    can_blend_vectors = work == "float32"
    unpacked, compared = variant.unpacked or "", compared_type(source)
    unpacks = bool(unpacked)

    def images(params_address: int, jobs_address: int, job_count: int) -> int:
        image = view(params_address, 1, IMAGE)[0]
        steps, resamples = view(image.steps, image.step_count, STEP), image.y_index != 0
        canvas_width, out_height, out_width = image.canvas_width, image.out_height, image.out_width
        taps_y, taps_x = round_up(out_height, TAP_LANES), round_up(out_width, TAP_LANES)
        y_index = view(image.y_index, taps_y, "int32")
        y_weights = view(image.y_weights, 2 * taps_y, work)
        rise = _steepest_rise(image, taps_x)

        line_length = canvas_width + 3 * TAP_LANES
        line_bytes = round_up(line_length * work_size, LINE_BYTES)
        resampled_bytes = round_up(taps_x * work_size, LINE_BYTES)
        out_bytes = out_width * target_size
        scratch_bytes = line_bytes + 2 * resampled_bytes + out_bytes + _PIECE_BYTES
        scratch = np.empty(scratch_bytes + LINE_BYTES, np.uint8)  # Owns the next three addresses.
        line_at = round_up(np.int64(scratch.ctypes.data), LINE_BYTES)
        resampled_at = line_at + line_bytes
        pending_at = resampled_at + 2 * resampled_bytes
        line = view(line_at, line_length, work)
        window = view(line_at + image.left * work_size, image.width, work)
        streams = job_count * image.planes * out_height * out_bytes >= STREAM_FROM_BYTES

        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            out_at, pending = job.target, 0
            for plane in range(image.planes):
                newest = -1  # The last canvas row that was made.
                for y in range(out_height):
                    upper = np.int64(y_index[y]) if resamples else y
                    lower = min(upper + image.y_next, image.canvas_height - 1)
                    for row in range(max(upper, newest + 1), lower + 1):
                        if image.fill:
                            skip = (plane * image.fill_plane + row * image.fill_row) * work_size
                            copy_bytes(line_at, image.fill + skip, canvas_width * work_size)
                        in_window = row - image.top
                        if 0 <= in_window < image.height:
                            first = plane * image.plane_size + image.origin
                            first += in_window * image.step_y
                            if unpacks:
                                unpack(
                                    window, job, first, image.step_x,
                                    source, swapped, compared, unpacked, work,
                                )  # fmt: skip
                            else:
                                read_row(window, image, job.source, first, source, swapped, work)
                            operand_row = plane * image.height + in_window
                            for k in range(len(steps)):
                                if steps[k].kind == CLAMP:
                                    if can_clamp:
                                        clamp(window, steps[k], work)
                                elif has_mask and steps[k].kind == MASK:
                                    mask(window, steps[k], operand_row, work)
                                elif can_scale:
                                    scale(window, steps[k], operand_row, work)
                        if can_scale and resamples:
                            # The last pixel is also its own second tap.
                            line[canvas_width] = line[canvas_width - 1]
                            to = resampled_at + (row & 1) * resampled_bytes
                            if can_blend_vectors and rise < 2 * TAP_LANES:
                                _resample_by_vectors(to, line_at, image, taps_x, rise)
                            else:
                                _resample_by_pixels(to, line, image, taps_x, work)
                    newest = lower

                    out = view(pending_at + pending if streams else out_at, out_width, target)
                    if can_scale and resamples:
                        above = view(resampled_at + (upper & 1) * resampled_bytes, out_width, work)
                        below = view(resampled_at + (lower & 1) * resampled_bytes, out_width, work)
                        w0, w1 = y_weights[y], y_weights[taps_y + y]
                        for x in range(out_width):
                            out[x] = convert(above[x] * w0 + below[x] * w1, work, False, target)
                    else:
                        for x in range(out_width):
                            out[x] = convert(line[x], work, False, target)
                    if streams:
                        pending += out_bytes
                        if pending >= _PIECE_BYTES:
                            done = _stream_pending(out_at, pending_at, pending)
                            out_at, pending = out_at + done, pending - done
                    else:
                        out_at += out_bytes
            stream_bytes(out_at, pending_at, pending, pending_at, 0)
        fence()
        # This is -1. Numba frees an array after its last use, so `scratch` has to be read here.
        return min(-1, int(scratch[0]))

    return images
