"""What sorting atoms into bins and searching those bins have in common."""

from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.jit.compiling import compiled_inner
from framefeed.jit.records import Records


@compiled_inner
def slot_of(table: Array, bins: Records, frame: int, x: int, y: int, z: int) -> int:
    """Where this bin is in the table, or would be put."""
    mixed = np.uint64(x * 0x2545F4914F6CDD1D + y * 0x5851F42D4C957F2D + z * 0x14057B7EF767814F)
    mixed = (mixed ^ mixed >> np.uint64(29)) + np.uint64(frame)
    mixed = mixed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    slot: Any = np.int64(mixed * np.uint64(len(table)) >> np.uint64(32))
    while table[slot] >= 0:
        there = bins[table[slot]]
        place = there.place
        if there.frame == frame and place[0] == x and place[1] == y and place[2] == z:
            break
        slot = slot + 1 if slot + 1 < len(table) else 0
    return int(slot)


@compiled_inner
def times(a: Any, b: Any, c: Any, matrix: Array) -> tuple[Any, Any, Any]:
    """The row `(a, b, c)` times a matrix."""
    return (
        a * matrix[0, 0] + b * matrix[1, 0] + c * matrix[2, 0],
        a * matrix[0, 1] + b * matrix[1, 1] + c * matrix[2, 1],
        a * matrix[0, 2] + b * matrix[1, 2] + c * matrix[2, 2],
    )
