"""The CPU image kernel. It works a line at a time, so all but the last write stays in cache."""

import numpy as np

from framefeed.base.dtypes import COMPLEX, INTEGERS, size_of
from framefeed.devices.cpu.rows import Kernel
from framefeed.jit import records as t
from framefeed.jit.convert import convert, storage
from framefeed.jit.copying import STREAM_FROM_BYTES, fence, prefetch, stream_bytes
from framefeed.jit.intrinsics import copy_bytes, view
from framefeed.jit.vector import blend_line
from framefeed.ops.stages import Variant

_PIECE_BYTES = 4096  # Output is streamed once this much has gathered.


def image_kernel(variant: Variant) -> Kernel:
    (source, swapped), work, target = variant.source, variant.work, variant.target
    source_storage, work_storage, target_storage = storage(source), storage(work), storage(target)
    source_size, work_size, target_size = size_of(source), size_of(work), size_of(target)
    # Numba drops the branches that these rule out, which would not compile for every type.
    arithmetic = work in ("float32", "float64", *COMPLEX)
    ordered = work in ("float32", "float64", *INTEGERS)
    permutes = work == "float32"

    def image(params_address: int, jobs_address: int, job_count: int) -> int:
        p = view(params_address, t.STEPS, "int64")
        planes, height, width = p[t.PLANES], p[t.HEIGHT], p[t.WIDTH]
        canvas_width, out_height, out_width = p[t.CANVAS_WIDTH], p[t.OUT_HEIGHT], p[t.OUT_WIDTH]
        left, step_x, resamples = p[t.LEFT], p[t.STEP_X], p[t.Y_INDEX] != 0
        taps_y, taps_x = (out_height + 7) & -t.TAP_LANES, (out_width + 7) & -t.TAP_LANES
        y_index, x_index = view(p[t.Y_INDEX], taps_y, "int32"), view(p[t.X_INDEX], taps_x, "int32")
        y_weights = view(p[t.Y_WEIGHTS], 2 * taps_y, work_storage)
        x_weights = view(p[t.X_WEIGHTS], 2 * taps_x, work_storage)
        y_next, x_next = p[t.Y_NEXT], p[t.X_NEXT]
        rise = 0  # The most that the source index rises within a vector of outputs.
        for x in range(0, taps_x if resamples else 0, t.TAP_LANES):
            rise = max(rise, x_index[x + t.TAP_LANES - 1] - x_index[x])

        # A canvas line, two resampled lines, and the output that has not been streamed yet.
        line_bytes = ((canvas_width + 3 * t.TAP_LANES) * work_size + 63) & -64
        wide_bytes, out_bytes = (taps_x * work_size + 63) & -64, out_width * target_size
        scratch = np.empty(line_bytes + 2 * wide_bytes + out_bytes + _PIECE_BYTES + 64, np.uint8)
        line_at = (np.int64(scratch.ctypes.data) + 63) & -64
        wide_at, pending_at = line_at + line_bytes, line_at + line_bytes + 2 * wide_bytes
        line = view(line_at, canvas_width + 3 * t.TAP_LANES, work_storage)
        window = view(line_at + left * work_size, width, work_storage)
        streams = job_count * planes * out_height * out_bytes >= STREAM_FROM_BYTES

        for number in range(job_count):
            job = view(jobs_address + number * t.JOB_WIDTH * 8, t.JOB_WIDTH, "int64")
            out_at, pending = job[t.JOB_TARGET], 0
            for plane in range(planes):
                even_row, odd_row = -1, -1  # The canvas rows that the resampled lines hold.
                for y in range(out_height):
                    upper = np.int64(y_index[y]) if resamples else y
                    lower = min(upper + y_next, p[t.CANVAS_HEIGHT] - 1)
                    for row in range(upper, lower + 1):
                        if row in (even_row, odd_row):
                            continue
                        inner = row - p[t.TOP]
                        inside = 0 <= inner < height
                        if p[t.FILL]:
                            fill_at = plane * p[t.FILL_PLANE] + row * p[t.FILL_ROW]
                            fill_at = p[t.FILL] + fill_at * work_size
                            copy_bytes(line_at, fill_at, canvas_width * work_size)
                        if inside:
                            first = plane * p[t.PLANE_SIZE] + p[t.ORIGIN] + inner * p[t.STEP_Y]
                            values = view(
                                job[t.JOB_SOURCE], planes * p[t.PLANE_SIZE], source_storage
                            )
                            if step_x == 1:
                                at = job[t.JOB_SOURCE] + first * source_size
                                values = view(at, width, source_storage)
                                prefetch(at + 4 * p[t.STEP_Y] * source_size, width * source_size)
                                for x in range(width):
                                    window[x] = convert(values[x], source, swapped, work)
                            else:
                                for x in range(width):
                                    value = values[np.uint64(first + x * step_x)]
                                    window[x] = convert(value, source, swapped, work)
                        for k in range(p[t.STEP_COUNT] if inside else 0):
                            step_at = params_address + (t.STEPS + k * t.STEP_WIDTH) * 8
                            step = view(step_at, t.STEP_WIDTH, "int64")
                            skip = step[t.STEP_PER_PIXEL] * (plane * height + inner) * width
                            a = view(step[t.STEP_A] + skip * work_size, width, work_storage)
                            b = view(step[t.STEP_B] + skip * work_size, width, work_storage)
                            a0, b0 = a[0], b[0]
                            if step[t.STEP_KIND] == t.CLAMP:
                                if ordered:
                                    for x in range(width):
                                        value = a0 if window[x] < a0 else window[x]
                                        window[x] = b0 if value > b0 else value
                            elif arithmetic:
                                if step[t.STEP_PER_PIXEL]:
                                    for x in range(width):
                                        window[x] = window[x] * a[x] + b[x]
                                else:
                                    for x in range(width):
                                        window[x] = window[x] * a0 + b0
                        if arithmetic and resamples:
                            even_row, odd_row = (even_row, row) if row & 1 else (row, odd_row)
                            line[canvas_width] = line[canvas_width - 1]
                            to = wide_at + (row & 1) * wide_bytes
                            if permutes and rise < 2 * t.TAP_LANES:
                                index_at, weights_at = p[t.X_INDEX], p[t.X_WEIGHTS]
                                addresses = (
                                    to,
                                    line_at,
                                    index_at,
                                    weights_at,
                                    weights_at + 4 * taps_x,
                                )
                                if rise < t.TAP_LANES:
                                    blend_line(addresses, taps_x, x_next, 1)
                                else:
                                    blend_line(addresses, taps_x, x_next, 2)
                            else:
                                wide = view(to, out_width, work_storage)
                                for x in range(out_width):
                                    near = line[np.uint64(x_index[x])] * x_weights[x]
                                    far = line[np.uint64(x_index[x] + x_next)]
                                    wide[x] = near + far * x_weights[np.uint64(taps_x + x)]

                    out = view(
                        pending_at + pending if streams else out_at, out_width, target_storage
                    )
                    if arithmetic and resamples:
                        above = view(wide_at + (upper & 1) * wide_bytes, out_width, work_storage)
                        below = view(wide_at + (lower & 1) * wide_bytes, out_width, work_storage)
                        w0, w1 = y_weights[y], y_weights[taps_y + y]
                        for x in range(out_width):
                            out[x] = convert(above[x] * w0 + below[x] * w1, work, False, target)
                    else:
                        for x in range(out_width):
                            out[x] = convert(line[x], work, False, target)
                    if streams:
                        pending += out_bytes
                        if pending >= _PIECE_BYTES:
                            # Only whole cache lines, so that none is written twice.
                            done = pending - (out_at + pending) % 64
                            stream_bytes(out_at, pending_at, done, pending_at, 0)
                            out_at, pending = out_at + done, pending - done
                            copy_bytes(pending_at, pending_at + done, pending)
                    else:
                        out_at += out_bytes
            stream_bytes(out_at, pending_at, pending, pending_at, 0)
        fence()
        # Reading the scratch array here keeps Numba from freeing it any earlier.
        return min(-1, int(scratch[0]))

    return image
