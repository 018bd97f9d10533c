"""The records that plans and kernels are made of, each declared once for Python, Numba and CUDA.

A record is a NumPy structured dtype. Compiled code reads it at an address with `intrinsics.view`,
and `c_declarations` turns it into a C struct. An address is an int64 that owns nothing: whoever
fills a record keeps its memory alive. In the C types, `Work` and `Target` stand for the element
types of a kernel's variant.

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
"""The tables for resampling are padded to a multiple of this, so that vector loads stay inside."""
CONSTANTS = 0
"""The source that stands for a batch spec's own constants and index maps."""
ABSENT = -1
"""The `tail` of a value that a frame lacks."""
STACK, PAD, PACK = range(3)
"""A field's `mode`: how its frames are collated."""
AFFINE, CLAMP, MASK = range(3)
"""A step's `kind`."""


def int64_record(*numbers: str, **addresses: str) -> Record:
    """Return a record of int64 members: numbers, then addresses with the C type they point to."""
    c_types = dict.fromkeys(numbers, "int64")
    c_types |= {name: f"{pointee}*" for name, pointee in addresses.items()}
    return np.dtype([(name, np.int64) for name in c_types], metadata=c_types)


def mixed_record(**members: str) -> Record:
    """Return a record of members with types such as `float64[3][3]`, laid out as in C."""
    fields = []
    for name, c_type in members.items():
        element, *sides = c_type.replace("]", "").split("[")
        fields.append((name, element, tuple(map(int, sides))))
    return np.dtype(fields, align=True, metadata=members)


def make_record(record: Record, **values: int) -> Records:
    """Return an array of one record. Members that are not named are zero."""
    array = np.zeros(1, record)
    for name, value in values.items():
        array[name] = value
    return array


# Planning.

EXTENT = int64_record("source", "offset", "nbytes")
"""What to read for one field of one frame. `source` is a position in the batch spec's sources."""

RUN = int64_record(
    "source",  # With the next two, the extent of the first frame.
    "offset",
    "nbytes",
    "stride",  # From one frame's offset to the next.
    "shape",  # A position among the `SHAPE` records.
    "recipe",  # The number of its list of stages.
    "index_map",  # Its offset among the constants, or 0.
    "aux",  # The stage gives this its meaning.
    "packing",  # The offset of its `PACKING` among the constants, or 0.
)
"""Consecutive frames of a field that are stored alike."""

SHAPE = int64_record(
    "rows",  # The first axis.
    "tail",  # An id for the other axes.
    "elements",
)
"""A shape that frames are delivered in."""

FIELD = int64_record(
    "first_run",
    "stop_run",
    "lookup",  # Which row of frame numbers picks its runs.
    "location",  # Neighbouring fields with the same location have their runs at the same frames.
    "mode",
    "fixed",  # The elements in each frame, or -1 where that varies.
    "least",  # Padding leaves room for at least this many elements: 1 for a scalar.
    "shift_by",  # The field whose packed row offset is added to this one's values, or -1.
)
"""One field of a batch spec."""

STAGE = int64_record(
    "count",  # The elements that it writes for each frame; -1 for as many as the field has.
    "itemsize",
    "unpacks",  # Whether its jobs get the run's `packing` in place of an index map.
)
"""What planning needs to know of a stage."""

FILE = int64_record("size", "modified_ns", "inode", path="const char")
"""A local file as it was when it was opened. An inode of 0 is not compared."""

# Kernels. The stages in ops/ fill in their parameters.

JOB = int64_record(
    "count",  # The elements to write.
    "room",  # The elements that the target holds. Those after `count` are padding.
    "aux",  # The stage gives this its meaning.
    source="const uint8",  # The frame, which may start at any byte.
    target="Target",
    index_map="const int32",  # 0 for none. For a stage that unpacks, the frame's `PACKING`.
)
"""One stage's work on one field of one frame. The targets of a chunk's jobs do not overlap."""

PACKING = mixed_record(
    scale="float64",
    offset="float64",
    single_scale="float32",  # The same two again, since most GPUs are slow to round a float64.
    single_offset="float32",
    missing_count="int64",
)
"""How one array's stored numbers become values: `stored * scale + offset`, or NaN.

The missing numbers follow the record, in native byte order. They have the stored type, but are
float32 for float16. Each job points to its own record, so one launch serves any number of files.
"""

ROWS = int64_record("width", "repeat", "broadcast", "hessian", "shifted", "fill", "itemsize")
"""The parameters of a `Rows` stage, which explains them. `itemsize` is the target's."""
TYPES = int64_record("tally")
RANDOM = int64_record("key")

STEP = int64_record("kind", "per_pixel", a="const Work", b="const Work")
"""Arithmetic on pixels: `x * a + b`, `clamp(x, a, b)`, or as a mask of bytes `b if a else x`.

Operands that are `per_pixel` have the shape of the window's planes. Otherwise they are one value,
as a mask's `b` always is.
"""

# Pixel (plane, y, x) of the window is the frame's element
# `plane * plane_size + origin + y * step_y + x * step_x`.
_WINDOW = "planes", "plane_size", "origin", "step_y", "step_x"

IMAGE = int64_record(
    *_WINDOW,
    "height",  # Of the window, as is the width.
    "width",
    "top",  # With `left`, the window's place on the canvas.
    "left",
    "canvas_height",
    "canvas_width",
    "out_height",
    "out_width",
    "fill_plane",  # With `fill_row`, the strides of `fill`, in elements.
    "fill_row",
    "y_next",  # From an output's first tap to its second: 1, or 0 on an axis that is copied.
    "x_next",
    "step_count",
    steps="const Step",
    fill="const Work",  # The canvas around the window, or 0 where the window covers it.
    y_index="const int32",  # Each output's first tap on the canvas; 0 without resampling.
    x_index="const int32",
    y_weights="const Work",  # Those of every first tap, then those of every second.
    x_weights="const Work",
)
"""The parameters of an `Image` stage. A *tap* is a pixel that an output is interpolated from."""

BINS = int64_record(
    *_WINDOW,
    "width",  # Of the window.
    "down",  # With `across`, the pixels that are added up for one output.
    "across",
    "out_height",
    "out_width",
    "mean",
    "step_count",
    "later_count",
    steps="const Step",  # Applied to the pixels.
    later="const Step",  # Applied to the sums or the means.
)
"""The parameters of a `Bins` stage."""

# Boxes in plain bytes. formats/spans/layout.py explains the words.

PATTERN = int64_record("axis_count", "row_bytes")
"""Where the rows of a box, or of a part of one, are. Its `PATTERN_AXIS` records follow it, slowest
first, and then their tables of int64. It holds no address, so it is valid on any device."""

PATTERN_AXIS = int64_record(
    "count",
    "step",  # Entry `k` is at `k * step`, unless there is a table.
    "table",  # The byte of the pattern from which each entry is listed, or 0.
    "target_step",  # In bytes, in the finished box.
    "picks",  # The byte of a table that the entry and the corner together look up, or 0.
    "corner_axis",  # Which of the corner's numbers that is.
)
"""One axis of a `PATTERN`. An entry is a distance in bytes; with `picks`, a place in that table."""

# Compressed blocks. formats/blocks/layout.py explains the words.

AXIS = int64_record(
    "side",  # Its length.
    "block",  # A block's length along it.
    "stride",  # In bytes, inside a decoded block.
    "step",  # From the number of a block to that of the next along it.
)
"""One axis of an array that is stored in blocks."""

FRAME = int64_record(
    "member",  # Which of the reader's arrays it is in.
    "number",
    "target",  # Where it goes.
    "first_block",  # The number of its first tile.
    "inside",  # Where it starts in each of its blocks, in bytes.
)
"""A frame that is to be made from blocks."""

BLOCK = int64_record(
    "first",  # With `stop`, the `FRAME` records that want it.
    "stop",
    "tile",  # Which of those frames' tiles it holds.
    "number",
    "file",  # With the next two, where it is stored. -1 if it was never written.
    "offset",
    "nbytes",
    "skipped",  # A bit for each codec that was not applied to it.
    "source",  # The address of its bytes.
    "kept",  # Where the decoded block is to stay, or 0.
)
"""A block that is to be read and decoded."""

STRETCH = int64_record(
    "stored_bytes",
    "decoded_bytes",
    "piece_bytes",  # Decoded. The last piece may be shorter.
    stored="const uint8",
    rows="uint8",  # Scratch of `decoded_bytes`, for the bits before they are transposed.
    target="uint8",
)
"""Neighbouring pieces of a block of bitshuffle with LZ4, which one warp of a GPU decodes."""

BITSHUFFLE = int64_record("count", stretches="const Stretch", refused="int64")
"""The argument of bitshuffle.cu, which sets the word at `refused` if any stretch is unsound."""

TILES = int64_record(
    "count",  # The blocks.
    "shift",  # Each block gets `1 << shift` threads.
    "elements",  # Of a whole tile.
    "itemsize",
    "axis_count",
    axes="const Axis",
    frames="const Frame",
    blocks="const Block",
    fill="const uint8",  # The element that stands for blocks that were never written.
    target="uint8",  # What the frames' targets count from.
)
"""The argument of tiles.cu."""

# Neighbour lists. devices/neighbors.py explains the method and its words.

MOST_NEIGHBORS = 10_000
"""A frame in which an atom has more is refused."""
MOST_IMAGES = 1 << 17
"""An atom that has this many bins in reach has over `MOST_NEIGHBORS` images of its own."""
FARTHEST = 1e9
"""The limit on coordinates, in cutoffs. Within it, rounding errors stay below `SLACK`."""
SLACK = 2e-5
"""A first estimate of a distance is trusted unless it is this near the cutoff, in cutoffs."""
MOST_WRAP = 1 << 29
"""The limit on an atom's wrap. Three such numbers add up to a shift, which is an int32."""
FEW_ATOMS = 64
"""A frame of up to this many is one bin."""
FLATTEST = 1e-10
"""The least volume of a cell whose vectors are scaled to length 1."""
SEARCH_LANES = 9
"""On a GPU, the threads that share the bins in an atom's reach."""
SUM_SPAN = 64
"""On a GPU, how many numbers one entry of the tree of sums stands for."""


class Fault(IntEnum):
    """Why a frame has no neighbour list. A GPU reports it in three bits."""

    NONE = 0
    BAD_BOUNDS = 1
    """`atom_ptr` does not rise from 0 to the number of atoms."""
    BAD_CELL = 2
    """A periodic vector is not finite, or is beyond `FARTHEST`."""
    SINGULAR = 3
    """The cell is flatter than `FLATTEST`."""
    BAD_POSITION = 4
    """A position is not finite, or is beyond `FARTHEST` or `MOST_WRAP`."""
    CROWDED = 5
    """An atom has over `MOST_NEIGHBORS` neighbours."""


GRID = mixed_record(
    cell="float64[3][3]",  # With zeros for open axes.
    basis="int64[3][3]",  # The reduced vectors, in cell vectors. Zeros for open axes.
    dual="float64[3][3]",  # A row times a position is its coordinate on that axis.
    scale="float64[3]",  # Bins for each unit of that coordinate.
    bins="int64[3]",  # 0 on an open axis, which has no end.
    reach="int64[3]",  # Neighbours are at most this many bins away.
    fault="int64",  # Used only on a GPU.
)
"""How one frame's space is divided into bins."""

PLACED = mixed_record(
    position="float64[3]",  # Inside the reduced cell: the given one, less `wrap @ cell`.
    wrap="int32[3]",
    atom="int32",  # Its number in the search.
    frame="int32",
    # On the CPU, the number of its bin, or -1 for a virtual atom. On a GPU, what tells its bin
    # from those around it that have the same slot.
    tag="int32",
)
"""An atom, wrapped into the reduced cell."""

BIN = mixed_record(frame="int64", place="int64[3]", first="int64", stop="int64")
"""On the CPU, a bin that has atoms: its indices on the grid, and its range of `PLACED` records."""

BATCH_ATOMS = int64_record(
    "first_atom",  # A search numbers the atoms and frames of all its batches in one sequence.
    "first_frame",
    "atoms",
    "frames",
    "position_size",  # The bytes in a number: 4 or 8.
    "cell_size",
    "pbc_axes",  # The flags in a frame: 1 or 3.
    positions="const uint8",
    atom_ptr="const int64",
    cells="const uint8",  # 0 if the batch has none, as for the next two.
    pbc="const uint8",
    types="const int32",
)
"""On a GPU, the tensors of one batch that is searched."""

BATCH_EDGES = int64_record(
    "edges",
    "first_found",  # With `most`: where its pairs start in the full list.
    edge_index="int64",
    unit_shifts="int32",
    edge_ptr="int64",
)
"""On a GPU, the tensors that one batch's list is written to."""

SEARCH = int64_record(
    "batches",
    "atoms",
    "frames",
    "most",  # The neighbours to keep for each atom.
    "cutoff_bits",  # With `limit_bits`, the bits of the float64 values of a `PairRule`.
    "limit_bits",
    "first_atom",  # With the next three, those of the batches that a step is for.
    "stop_atom",
    "first_frame",
    "stop_frame",
    "all_edges",  # With `most`: the length of their full list.
    inputs="const BatchAtoms",
    outputs="const BatchEdges",
    # Scratch.
    status="uint64",  # The first faults, then each batch's totals.
    positions="float64",  # Of all batches.
    atom_ptr="int64",  # Of all batches.
    owners="int32",  # Each atom's batch.
    grids="Grid",  # Each frame's.
    filled="uint64",  # How much of each frame's part of `placed` is reserved.
    heads="int32",  # For each slot of the hash table, the first atom of its linked list, or -1.
    spans="int32",  # For each slot, the start and the stop of its atoms in `placed`.
    links="int32",  # For each atom, the next in its slot's list, or -1.
    ranks="int32",  # For each atom, how many in its slot have lower numbers.
    homes="int32",  # Each atom's slot, or -1.
    unsorted="Placed",  # By the atom's number.
    placed="Placed",  # By frame, with each slot's atoms together.
    counts="int32",  # For each atom, the neighbours that each of its lanes has found.
    sums="uint64",  # A tree of sums of the pairs that atoms keep.
    starts="int64",  # The pairs that are kept before each atom, then their total.
    found="int64",  # With `most`: where each atom's pairs start in its batch's full list.
    # With `most`: the full list, of which the nearest pairs are kept.
    all_index="int64",
    all_shifts="int32",
    squares="float64",  # The squared distances.
)
"""The argument of neighbors.cu."""

_C_CONSTANTS = {
    "TAP_LANES": TAP_LANES,
    "CLAMP": CLAMP,
    "MASK": MASK,
    "SEARCH_LANES": SEARCH_LANES,
    "SUM_SPAN": SUM_SPAN,
    "MOST_NEIGHBORS": MOST_NEIGHBORS,
    "MOST_IMAGES": MOST_IMAGES,
    "FARTHEST": FARTHEST,
    "SLACK": SLACK,
    "MOST_WRAP": MOST_WRAP,
    "FEW_ATOMS": FEW_ATOMS,
    "FLATTEST": FLATTEST,
}
# A struct comes after those that it points to.
_C_STRUCTS = {
    "Job": JOB,
    "Packing": PACKING,
    "Rows": ROWS,
    "Types": TYPES,
    "Random": RANDOM,
    "Step": STEP,
    "Image": IMAGE,
    "Bins": BINS,
    "Pattern": PATTERN,
    "PatternAxis": PATTERN_AXIS,
    "Axis": AXIS,
    "Frame": FRAME,
    "Block": BLOCK,
    "Stretch": STRETCH,
    "Bitshuffle": BITSHUFFLE,
    "Tiles": TILES,
    "Grid": GRID,
    "Placed": PLACED,
    "BatchAtoms": BATCH_ATOMS,
    "BatchEdges": BATCH_EDGES,
    "Search": SEARCH,
}


def c_declarations() -> str:
    """Return what CUDA kernels need of this module, as C++. It stands for `records.cuh`."""
    lines = [f"constexpr auto {name} = {value};" for name, value in _C_CONSTANTS.items()]
    lines.append(f"enum Fault {{ {', '.join(fault.name for fault in Fault)} }};")
    for name, record in _C_STRUCTS.items():
        members = []
        for member, c_type in (record.metadata or {}).items():
            element, bracket, sides = c_type.partition("[")
            members.append(f"{element} {member}{bracket}{sides};")
        lines.append(f"struct {name} {{ {' '.join(members)} }};")
    return "\n".join(lines)
