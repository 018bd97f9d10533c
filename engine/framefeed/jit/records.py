"""The records that plans and kernels are made of, each declared once for Python, Numba and CUDA.

To pick from an array of records, `take` is much quicker than indexing.
"""

from enum import IntEnum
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


def mixed_record(**members: str) -> Record:
    """Members with types such as `int32` or `float64[3][3]`, laid out as C lays them out."""
    parts = {name: kind.replace("]", "").split("[") for name, kind in members.items()}
    fields = [(name, kind, tuple(map(int, shape))) for name, (kind, *shape) in parts.items()]
    return np.dtype(fields, align=True, metadata=members)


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

# Neighbour lists. devices/neighbors.py explains the method and its words.
MOST_NEIGHBORS = 10_000
MOST_IMAGES = 1 << 17
"""An atom that has this many bins in reach has over `MOST_NEIGHBORS` images of its own."""
FARTHEST = 1e9
"""The limit on coordinates, in cutoffs. Within it, rounding errors stay below `SLACK`."""
SLACK = 2e-5
"""A first estimate of a distance is trusted unless it is this near the cutoff, in cutoffs."""
MOST_WRAP = 1 << 29
"""Three such numbers add up to a shift, which is an int32."""
FEW_ATOMS = 64
"""A frame of up to this many is one bin."""
FLATTEST = 1e-10
"""The least volume of a cell whose vectors are scaled to length 1."""


class Fault(IntEnum):
    """Why a frame has no neighbour list."""

    NONE = 0
    BAD_BOUNDS = 1
    BAD_CELL = 2
    SINGULAR = 3
    BAD_POSITION = 4
    CROWDED = 5


GRID = mixed_record(
    cell="float64[3][3]",  # With zeros for open axes.
    basis="int64[3][3]",  # The reduced vectors, in cell vectors. Zeros for open axes.
    dual="float64[3][3]",  # A row times a position is its coordinate on that axis.
    scale="float64[3]",  # Bins for each unit of that coordinate.
    bins="int64[3]",  # 0 on an open axis, which has no end.
    reach="int64[3]",  # Neighbours are at most this many bins away.
    fault="int64",
)
PLACED = mixed_record(
    position="float64[3]",  # Inside the reduced cell: the given one, less `wrap @ cell`.
    wrap="int32[3]",
    atom="int32",
    frame="int32",
    tag="int32",  # On a GPU, tells its bin from those around it that have the same slot.
)
BIN = mixed_record(frame="int64", place="int64[3]", first="int64", stop="int64")
SEARCH = int64_record(
    *("atoms", "frames", "slots", "most", "edges"),
    *("position_size", "cell_size", "pbc_axes"),  # Bytes in a number; 1 or 3 flags in a frame.
    *("cutoff_bits", "limit_bits"),  # Of float64 values.
    positions="const uint8",
    cells="const uint8",
    pbc="const uint8",
    atom_ptr="const int64",
    types="const int32",
    # Scratch.
    status="uint64",
    grids="Grid",
    heads="int32",
    spans="int32",
    links="int32",
    ranks="int32",
    homes="int32",
    unsorted="Placed",
    placed="Placed",
    counts="int32",
    sums="uint64",
    starts="int64",
    found="int64",
    squares="float64",
    # The full list, then with `most` the nearest of it.
    all_index="int64",
    all_shifts="int32",
    edge_index="int64",
    unit_shifts="int32",
    edge_ptr="int64",
)
SEARCH_LANES, SUM_SPAN = 9, 64
"""On a GPU, the threads that share an atom's bins, and the numbers that one sum stands for."""

_CONSTANTS = (
    *("TAP_LANES", "CLAMP", "MASK", "SEARCH_LANES", "SUM_SPAN", "MOST_NEIGHBORS", "MOST_IMAGES"),
    *("FARTHEST", "SLACK", "MOST_WRAP", "FEW_ATOMS", "FLATTEST"),
)
_STRUCTS = {
    "Job": JOB,
    "Rows": ROWS,
    "Types": TYPES,
    "Random": RANDOM,
    "Step": STEP,
    "Image": IMAGE,
    "Bins": BINS,
    "Grid": GRID,
    "Placed": PLACED,
    "Search": SEARCH,
}


def c_declarations() -> str:
    """What CUDA kernels need of this module. common.cuh includes it as `records.cuh`."""
    lines = [f"constexpr auto {name} = {globals()[name]};" for name in _CONSTANTS]
    lines.append(f"enum Fault {{ {', '.join(fault.name for fault in Fault)} }};")
    for name, record in _STRUCTS.items():
        kinds = {member: kind.partition("[") for member, kind in (record.metadata or {}).items()}
        members = (f"{kind} {member}{''.join(axes)};" for member, (kind, *axes) in kinds.items())
        lines.append(f"struct {name} {{ {' '.join(members)} }};")
    return "\n".join(lines)
