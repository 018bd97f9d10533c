"""The columns of the int64 tables that plans are made of. Compiled code takes these in."""

ALIGNMENT = 16
"""Blocks of bytes start at a multiple of this, so that kernels can use their widest loads."""

# An extent: bytes to read. Source 0 is the layout's own block of constants and index maps.
SOURCE, OFFSET, NBYTES = range(3)
EXTENT_WIDTH = 3
CONSTANTS = 0

# A cell: how a run of one field's frames is stored. It begins with the extent of the first frame.
# TABLE is the offset of an index map among the constants, or 0; the stage gives AUX its meaning.
STRIDE, SHAPE, RECIPE, TABLE, AUX = range(3, 8)
CELL_WIDTH = 8

# A job: one frame for one kernel. It writes COUNT elements, then fills up to ROOM.
# `struct Job` in cuda/kernels/common.cuh has the same members.
JOB_SOURCE, JOB_TARGET, JOB_COUNT, JOB_ROOM, JOB_TABLE, JOB_AUX = range(6)
JOB_WIDTH = 6

# A frame shape: its first axis, an id for the other axes, and its number of elements.
ROWS, TAIL, ELEMENTS = range(3)
ABSENT = -1  # The TAIL of a value that a frame lacks.

# A field: its cells are FIRST to LAST; LOOKUP picks the row of frame numbers that address them.
# Neighbours with one LOCATION have their cells at the same frames. FIXED is the number of elements
# in each frame, or -1 where that varies. Padding leaves room for at LEAST this many: 1 for a
# scalar.
# SHIFT_BY is the field whose packed row offset is added to this one's values, or -1.
FIRST, LAST, LOOKUP, LOCATION, MODE, FIXED, LEAST, SHIFT_BY = range(8)
STACK, PAD, PACK = range(3)

# A stage: the elements it writes per frame (-1: as many as the field has), and their size.
STAGE_COUNT, STAGE_ITEMSIZE = range(2)

# The parameters of an image stage. `struct Image` in cuda/kernels/image.cu has the same members.
(
    PLANES, PLANE_SIZE, ORIGIN, STEP_Y, STEP_X, HEIGHT, WIDTH,
    TOP, LEFT, CANVAS_HEIGHT, CANVAS_WIDTH, FILL, FILL_PLANE, FILL_ROW,
    OUT_HEIGHT, OUT_WIDTH, Y_INDEX, Y_WEIGHTS, Y_NEXT, X_INDEX, X_WEIGHTS, X_NEXT,
    STEP_COUNT, STEPS,
) = range(24)  # fmt: skip
# A step on values follows them: its kind, its two operands, and whether those are per pixel.
STEP_KIND, STEP_A, STEP_B, STEP_PER_PIXEL = range(4)
STEP_WIDTH = 4
AFFINE, CLAMP = range(2)
TAP_LANES = 8  # Tap tables are padded to a multiple of this, so that vector loads stay inside.
