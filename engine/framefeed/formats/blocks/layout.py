"""Where a frame's values lie in the blocks of an array.

The blocks that hold one frame are a *line*, and each of them is a *tile* of that frame. Frames
that share one block share the whole line.
"""

import math
from typing import NamedTuple

import numpy as np

from framefeed.formats.blocks import BlockArray
from framefeed.formats.codecs import Codec


class Axis(NamedTuple):
    side: int
    block: int
    stride: int
    """In bytes, inside a decoded block."""
    step: int
    """From the number of a block to that of the next along this axis."""


class Layout(NamedTuple):
    """All that decoding needs to know, except for what differs between the files of one scan."""

    axes: tuple[Axis, ...]
    """Of a frame; at least two. Axes that can be copied as one are merged."""
    itemsize: int
    block_bytes: int
    block_frames: int
    codecs: tuple[Codec, ...]
    fill: bytes
    short_edges: bool

    @property
    def tiles(self) -> int:
        return math.prod(-(-axis.side // axis.block) for axis in self.axes)

    @property
    def is_flat(self) -> bool:
        """Whether a tile's values lie together, and in the same order, in block and frame."""
        outer, inner = self.axes[-2:]
        rows = outer.side == 1 or outer.block == 1
        return len(self.axes) == 2 and rows and inner.stride == self.itemsize

    @property
    def is_narrow(self) -> bool:
        """Whether a tile can be read without the rest of its block."""
        return self.is_flat and not self.codecs


def split_axes(array: BlockArray, frame_ndim: int, frames_last: bool) -> tuple[list[Axis], Layout]:
    """The axes that count frames, and the layout of a frame."""
    order = list(array.order or range(len(array.shape)))
    itemsize, grid = array.dtype.itemsize, array.grid
    axes = [
        Axis(
            side,
            block,
            itemsize * math.prod(array.block[later] for later in order[order.index(i) + 1 :]),
            math.prod(grid[i + 1 :]),
        )
        for i, (side, block) in enumerate(zip(array.shape, array.block, strict=True))
    ]
    cut = frame_ndim if frames_last else len(axes) - frame_ndim
    counting, frame = (axes[cut:], axes[:cut]) if frames_last else (axes[:cut], axes[cut:])
    return counting, Layout(
        _merged(frame, itemsize),
        itemsize,
        array.block_bytes,
        math.prod(axis.block for axis in counting),
        array.codecs,
        np.array(array.fill, array.dtype).tobytes(),
        array.short_edges,
    )


def _merged(axes: list[Axis], itemsize: int) -> tuple[Axis, ...]:
    merged: list[Axis] = []
    for axis in axes:
        if axis.side == 1:
            continue
        if merged and axis.block == axis.side and merged[-1].stride == axis.stride * axis.side:
            outer = merged.pop()
            axis = Axis(outer.side * axis.side, outer.block * axis.side, axis.stride, outer.step)
        # With one block along it the step is never taken, and must not set layouts apart.
        merged.append(axis._replace(step=0) if axis.block >= axis.side else axis)
    return (*[Axis(1, 1, itemsize, 0)] * (2 - len(merged)), *merged)
