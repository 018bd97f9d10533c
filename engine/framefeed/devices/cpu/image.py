"""The CPU image kernel. It works a line at a time, so all but the last write stays in cache."""

from typing import Any

import numpy as np

from framefeed.base.dtypes import COMPLEX, INTEGERS, Array, size_of
from framefeed.devices.cpu.rows import Kernel
from framefeed.jit.compiling import inlined
from framefeed.jit.convert import convert
from framefeed.jit.copying import LINE_BYTES, STREAM_FROM_BYTES, fence, stream_bytes
from framefeed.jit.intrinsics import copy_bytes, view
from framefeed.jit.lines import clamp, mask, read_row, scale
from framefeed.jit.records import CLAMP, IMAGE, JOB, MASK, STEP, TAP_LANES
from framefeed.jit.vector import blend_line
from framefeed.ops.stages import Variant

_PIECE_BYTES = 4096  # Output is streamed once this much has gathered.


@inlined
def _steepest_rise(image: Any, taps: int) -> Any:
    """The most that the source index rises within one vector of outputs."""
    index, rise = view(image.x_index, taps, "int32"), 0
    for x in range(0, taps if image.x_index else 0, TAP_LANES):
        rise = max(rise, index[x + TAP_LANES - 1] - index[x])
    return rise


@inlined
def _resample_by_vectors(to: Any, line: Any, image: Any, taps: int, rise: int) -> None:
    addresses = to, line, image.x_index, image.x_weights, image.x_weights + 4 * taps
    if rise < TAP_LANES:
        blend_line(addresses, taps, image.x_next, 1)
    else:
        blend_line(addresses, taps, image.x_next, 2)


@inlined
def _resample_by_pixels(to: Any, line: Array, image: Any, taps: int, work: str) -> None:
    index, weights = view(image.x_index, taps, "int32"), view(image.x_weights, 2 * taps, work)
    wide, step = view(to, image.out_width, work), image.x_next
    for x in range(len(wide)):
        near, far = line[np.uint64(index[x])], line[np.uint64(index[x] + step)]
        wide[x] = near * weights[x] + far * weights[np.uint64(taps + x)]


@inlined
def _stream_lines(target: int, pending_at: int, pending: int) -> int:
    """Stream the whole cache lines that have gathered, so that none is written twice, and move the
    rest to the front. Returns the bytes that were streamed."""
    done = pending - (target + pending) % LINE_BYTES
    stream_bytes(target, pending_at, done, pending_at, 0)
    copy_bytes(pending_at, pending_at + done, pending - done)
    return done


def image_kernel(variant: Variant, masks: bool = False) -> Kernel:
    """`Image`. Only a stage that `masks` waits for that step to compile."""
    (source, swapped), work, target = variant.source, variant.work, variant.target
    work_size, target_size = size_of(work), size_of(target)
    # Numba drops the branches that these rule out, which would not compile for every type.
    arithmetic = work in ("float32", "float64", *COMPLEX)
    ordered = work in ("float32", "float64", *INTEGERS)
    permutes = work == "float32"

    def images(params_address: int, jobs_address: int, job_count: int) -> int:
        image = view(params_address, 1, IMAGE)[0]
        steps, resamples = view(image.steps, image.step_count, STEP), image.y_index != 0
        canvas_width, out_height, out_width = image.canvas_width, image.out_height, image.out_width
        taps_y, taps_x = (out_height + 7) & -TAP_LANES, (out_width + 7) & -TAP_LANES
        y_index, rise = view(image.y_index, taps_y, "int32"), _steepest_rise(image, taps_x)
        y_weights = view(image.y_weights, 2 * taps_y, work)

        # A canvas line, two resampled lines, and the output that has not been streamed yet.
        line_bytes = ((canvas_width + 3 * TAP_LANES) * work_size + 63) & -64
        wide_bytes, out_bytes = (taps_x * work_size + 63) & -64, out_width * target_size
        scratch = np.empty(line_bytes + 2 * wide_bytes + out_bytes + _PIECE_BYTES + 64, np.uint8)
        line_at = (np.int64(scratch.ctypes.data) + 63) & -64
        wide_at, pending_at = line_at + line_bytes, line_at + line_bytes + 2 * wide_bytes
        line = view(line_at, canvas_width + 3 * TAP_LANES, work)
        window = view(line_at + image.left * work_size, image.width, work)
        streams = job_count * image.planes * out_height * out_bytes >= STREAM_FROM_BYTES

        for number in range(job_count):
            job = view(jobs_address, job_count, JOB)[number]
            out_at, pending = job.target, 0
            for plane in range(image.planes):
                newest = -1  # The last canvas row made. Even and odd ones each have a line.
                for y in range(out_height):
                    upper = np.int64(y_index[y]) if resamples else y
                    lower = min(upper + image.y_next, image.canvas_height - 1)
                    for row in range(max(upper, newest + 1), lower + 1):
                        if image.fill:
                            skip = (plane * image.fill_plane + row * image.fill_row) * work_size
                            copy_bytes(line_at, image.fill + skip, canvas_width * work_size)
                        inner = row - image.top
                        if 0 <= inner < image.height:
                            first = plane * image.plane_size + image.origin + inner * image.step_y
                            read_row(window, image, job.source, first, source, swapped, work)
                            for k in range(len(steps)):
                                if steps[k].kind == CLAMP:
                                    if ordered:
                                        clamp(window, steps[k], work)
                                elif masks and steps[k].kind == MASK:
                                    mask(window, steps[k], plane * image.height + inner, work)
                                elif arithmetic:
                                    scale(window, steps[k], plane * image.height + inner, work)
                        if arithmetic and resamples:
                            line[canvas_width] = line[canvas_width - 1]
                            to = wide_at + (row & 1) * wide_bytes
                            if permutes and rise < 2 * TAP_LANES:
                                _resample_by_vectors(to, line_at, image, taps_x, rise)
                            else:
                                _resample_by_pixels(to, line, image, taps_x, work)
                    newest = lower

                    out = view(pending_at + pending if streams else out_at, out_width, target)
                    if arithmetic and resamples:
                        above = view(wide_at + (upper & 1) * wide_bytes, out_width, work)
                        below = view(wide_at + (lower & 1) * wide_bytes, out_width, work)
                        w0, w1 = y_weights[y], y_weights[taps_y + y]
                        for x in range(out_width):
                            out[x] = convert(above[x] * w0 + below[x] * w1, work, False, target)
                    else:
                        for x in range(out_width):
                            out[x] = convert(line[x], work, False, target)
                    if not streams:
                        out_at += out_bytes
                    elif (pending := pending + out_bytes) >= _PIECE_BYTES:
                        done = _stream_lines(out_at, pending_at, pending)
                        out_at, pending = out_at + done, pending - done
            stream_bytes(out_at, pending_at, pending, pending_at, 0)
        fence()
        # Reading the scratch array here keeps Numba from freeing it any earlier.
        return min(-1, int(scratch[0]))

    return images
