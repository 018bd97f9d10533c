"""The records that plans and kernels are made of, each declared once for Python, Numba and CUDA.

Every member is an int64. To pick from an array of records, `take` is much quicker than indexing.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Record: TypeAlias = np.dtype[np.void]
Records: TypeAlias = NDArray[Any]

ALIGNMENT = 16
"""Pieces of a buffer start at a multiple of this, so that kernels can use their widest loads."""
TAP_LANES = 8
"""Tap tables are padded to a multiple of this, so that vector loads stay inside."""
CONSTANTS = 0
"""The source that stands for a batch spec's own constants and index maps."""
ABSENT = -1
"""The `tail` of a value that a frame lacks."""
STACK, PAD, PACK = range(3)
AFFINE, CLAMP, MASK = range(3)


def int64_record(*numbers: str, **addresses: str) -> Record:
    """Members that are numbers, then those that are addresses, each with the C type it holds."""
    c_types = dict.fromkeys(numbers, "int64") | {n: f"{to}*" for n, to in addresses.items()}
    return np.dtype([(name, np.int64) for name in c_types], metadata=c_types)


def filled(record: Record, **values: int) -> Records:
    """An array of one record. Members that are not named are zero."""
    array = np.zeros(1, record)
    for name, value in values.items():
        array[name] = value
    return array


EXTENT = int64_record("source", "offset", "nbytes")

RUN = int64_record(
    *("source", "offset", "nbytes"),  # The extent of the first frame.
    "stride",
    "shape",
    "recipe",
    "index_map",  # Its offset among the constants, or 0.
    "aux",  # The stage gives this its meaning.
)

SHAPE = int64_record(
    "rows",  # The first axis.
    "tail",  # An id for the other axes.
    "elements",
)

FIELD = int64_record(
    *("first_run", "stop_run"),
    "lookup",  # Which row of frame numbers addresses its runs.
    "location",  # Neighbouring fields with the same location have their runs at the same frames.
    "mode",
    "fixed",  # The elements in each frame, or -1 where that varies.
    "least",  # Padding leaves room for at least this many elements: 1 for a scalar.
    "shift_by",  # The field whose packed row offset is added to this one's values, or -1.
)

STAGE = int64_record(
    "count",  # The elements that it writes for each frame; -1 for as many as the field has.
    "itemsize",
)

FILE = int64_record("size", "modified_ns", "inode", path="const char")
"""An inode of 0 is not compared."""

JOB = int64_record(
    *("count", "room"),  # A kernel writes `count` elements, then fills up to `room`.
    "aux",
    source="const uint8",
    target="Target",
    index_map="const int32",
)

# The parameters of kernels. The stages in ops/ say what they mean.
ROWS = int64_record("width", "repeat", "broadcast", "hessian", "shifted", "fill", "itemsize")
TYPES = int64_record("tally")
RANDOM = int64_record("key")
STEP = int64_record("kind", "per_pixel", a="const Work", b="const Work")
_SOURCE = "planes", "plane_size", "origin", "step_y", "step_x"  # In elements of the source.
IMAGE = int64_record(
    *_SOURCE,
    *("height", "width", "top", "left"),  # The window, and its place on the canvas.
    *("canvas_height", "canvas_width", "out_height", "out_width"),
    *("fill_plane", "fill_row"),  # The strides of `fill`.
    *("y_next", "x_next"),  # From an output's first tap to its second: 0 on an axis that is copied.
    "step_count",
    steps="const Step",
    fill="const Work",
    y_index="const int32",
    x_index="const int32",
    y_weights="const Work",
    x_weights="const Work",
)
BINS = int64_record(
    *_SOURCE,
    *("width", "down", "across", "out_height", "out_width", "mean"),
    *("step_count", "later_count"),
    steps="const Step",
    later="const Step",
)

_STRUCTS = {
    "Job": JOB,
    "Rows": ROWS,
    "Types": TYPES,
    "Random": RANDOM,
    "Step": STEP,
    "Image": IMAGE,
    "Bins": BINS,
}


def c_declarations() -> str:
    """What CUDA kernels need of this module. common.cuh includes it as `records.cuh`."""
    lines = [f"constexpr int TAP_LANES = {TAP_LANES}, CLAMP = {CLAMP}, MASK = {MASK};"]
    for name, record in _STRUCTS.items():
        members = (f"{c_type} {member};" for member, c_type in (record.metadata or {}).items())
        lines.append(f"struct {name} {{ {' '.join(members)} }};")
    return "\n".join(lines)
