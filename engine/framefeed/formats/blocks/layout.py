"""Where a frame's values lie in the blocks of an array.

The blocks that hold one frame are a *line*, and the frame's part of each is a *tile*. Frames
that share one block share the whole line. For example, in an array of shape (100, 64, 64) with
blocks of (10, 32, 64), frames 0 to 9 share a line of two blocks: their upper and lower halves.
"""

import math
from typing import NamedTuple

from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.blocks.codecs import Codec

LEAST_NARROW_BYTES = 1 << 12
"""Smaller parts take longer to read one by one than their block does."""


class BlockAxis(NamedTuple):
    """One axis of an array in blocks. Compiled code has the same fields in an `AXIS` record."""

    side: int
    """The array's length along it."""
    block: int
    """A block's length along it."""
    stride: int
    """The bytes from one index to the next, inside a decoded block."""
    step: int
    """From the number of a block to that of the next along this axis."""


class TileLayout(NamedTuple):
    """All that decoding needs to know, except for what differs between the files of one scan."""

    axes: tuple[BlockAxis, ...]
    """Those of a frame; at least two. Axes that can be copied as one are merged."""
    itemsize: int
    block_bytes: int
    """The size of a decoded block."""
    block_frames: int
    """The frames that a block has room for."""
    codecs: tuple[Codec, ...]
    fill: bytes
    """One element with the value of blocks that were never written."""
    short_edges: bool
    """As in `BlockArray`."""

    @property
    def tiles(self) -> int:
        """The number of blocks in a line."""
        return math.prod(-(-axis.side // axis.block) for axis in self.axes)

    @property
    def frame_bytes(self) -> int:
        """The size of one frame."""
        return math.prod(axis.side for axis in self.axes) * self.itemsize

    @property
    def is_flat(self) -> bool:
        """Whether a tile's values lie together, and in the same order, in block and frame."""
        outer, inner = self.axes[-2:]
        is_one_row = outer.side == 1 or outer.block == 1
        return len(self.axes) == 2 and is_one_row and inner.stride == self.itemsize

    @property
    def tile_bytes(self) -> int:
        """The bytes of a block from a tile's first value to its last."""
        return self.itemsize + sum((axis.block - 1) * axis.stride for axis in self.axes)

    @property
    def is_narrow(self) -> bool:
        """Whether a frame's part of a block is read without the rest of that block."""
        if self.codecs:
            return False
        is_one_piece = self.tile_bytes * self.block_frames <= self.block_bytes
        is_worthwhile = self.block_frames > 1 and self.tile_bytes >= LEAST_NARROW_BYTES
        return self.is_flat or (is_one_piece and is_worthwhile)


def block_axes(array: BlockArray) -> list[BlockAxis]:
    """Return all of an array's axes."""
    order = list(array.order or range(len(array.shape)))
    itemsize = array.dtype.itemsize
    grid = array.grid
    axes = []
    for number, (side, block) in enumerate(zip(array.shape, array.block, strict=True)):
        faster_axes = order[order.index(number) + 1 :]
        stride = itemsize * math.prod(array.block[faster] for faster in faster_axes)
        axes.append(BlockAxis(side, block, stride, step=math.prod(grid[number + 1 :])))
    return axes


def split_axes(
    array: BlockArray, frame_ndim: int, frames_last: bool
) -> tuple[list[BlockAxis], TileLayout]:
    """Return the axes that count an array's frames, and the layout of one frame."""
    axes, itemsize = block_axes(array), array.dtype.itemsize
    if frames_last:
        frame, counting = axes[:frame_ndim], axes[frame_ndim:]
    else:
        counting_ndim = len(axes) - frame_ndim
        counting, frame = axes[:counting_ndim], axes[counting_ndim:]
    layout = TileLayout(
        axes=_merge_axes(frame, itemsize),
        itemsize=itemsize,
        block_bytes=array.block_bytes,
        block_frames=math.prod(axis.block for axis in counting),
        codecs=array.codecs,
        fill=array.fill_bytes,
        short_edges=array.short_edges,
    )
    return counting, layout


def _merge_axes(axes: list[BlockAxis], itemsize: int) -> tuple[BlockAxis, ...]:
    """Return as few axes as describe the same frame, but at least two, as the copying loop needs.

    An axis joins the one before it if blocks do not cut it, and it lies right inside that one.
    """
    merged: list[BlockAxis] = []
    for axis in axes:
        if axis.side == 1:
            continue
        if merged and axis.block == axis.side and merged[-1].stride == axis.stride * axis.side:
            outer = merged.pop()
            axis = BlockAxis(
                outer.side * axis.side, outer.block * axis.side, axis.stride, outer.step
            )
        # With one block along it the step is never taken, and must not set layouts apart.
        merged.append(axis._replace(step=0) if axis.block >= axis.side else axis)
    while len(merged) < 2:
        merged.insert(0, BlockAxis(side=1, block=1, stride=itemsize, step=0))
    return tuple(merged)
