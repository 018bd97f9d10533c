"""What the image and bins kernels do to one line of pixels."""

from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.jit.compiling import inlined
from framefeed.jit.convert import convert
from framefeed.jit.copying import prefetch
from framefeed.jit.intrinsics import view


@inlined
def read_row(
    window: Array, image: Any, frame: int, first: int, source: str, swapped: bool, work: str
) -> None:
    """Convert the row of the window that starts at the frame's element `first`."""
    values, step = view(frame, image.planes * image.plane_size, source), image.step_x
    if step == 1:
        at = frame + first * values.itemsize
        row = view(at, len(window), source)
        prefetch(at + 4 * image.step_y * values.itemsize, len(window) * values.itemsize)
        for x in range(len(window)):
            window[x] = convert(row[x], source, swapped, work)
    else:
        for x in range(len(window)):
            window[x] = convert(values[np.uint64(first + x * step)], source, swapped, work)


@inlined
def clamp(window: Array, step: Any, work: str) -> None:
    low, high = view(step.a, 1, work)[0], view(step.b, 1, work)[0]
    for x in range(len(window)):
        value = low if window[x] < low else window[x]
        window[x] = high if value > high else value


@inlined
def scale(window: Array, step: Any, row: int, work: str) -> None:
    """`row` counts the rows of all planes, for operands that are per pixel."""
    skip = step.per_pixel * row * len(window) * window.itemsize
    gains, offsets = view(step.a + skip, len(window), work), view(step.b + skip, len(window), work)
    if step.per_pixel:
        for x in range(len(window)):
            window[x] = window[x] * gains[x] + offsets[x]
    else:
        gain, offset = gains[0], offsets[0]
        for x in range(len(window)):
            window[x] = window[x] * gain + offset


@inlined
def mask(window: Array, step: Any, row: int, work: str) -> None:
    bad, fill = view(step.a + row * len(window), len(window), "uint8"), view(step.b, 1, work)[0]
    for x in range(len(window)):
        value = window[x]
        window[x] = fill if bad[x] else value
