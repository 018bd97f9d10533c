"""Where a box's values lie in the blocks of an array.

A *tile* is the part of one box that lies in one block. Unlike those of frames, the tiles of boxes
all differ, so each gets a record.

Of an uncompressed block, only the bytes from a tile's first value to its last are read. Where that
would take in wide gaps, as between 4 channels of 20, each entry of an axis is a tile *apart*.
"""

from typing import NamedTuple

from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.blocks.codecs import Codec
from framefeed.formats.blocks.layout import LEAST_NARROW_BYTES, block_axes
from framefeed.formats.boxes import Boxes


class BoxLayoutAxis(NamedTuple):
    """One axis of the boxes and the blocks."""

    picks: range | tuple[int, ...]
    """As in `BoxAxis`. Of a range only the step counts, so that files of any length share it."""
    offsets: range | tuple[int, ...]
    block: int
    """With `stride`, as in `BlockAxis`."""
    stride: int

    @property
    def mean_step(self) -> float:
        """About how far a box's stored entries are from each other."""
        picks, offsets = self.picks, self.offsets
        offset_step = (offsets[-1] - offsets[0]) / max(len(offsets) - 1, 1)
        if isinstance(picks, range):
            return abs(picks.step) * offset_step
        return (max(picks) - min(picks)) / max(len(picks) - 1, 1) * offset_step


class BoxLayout(NamedTuple):
    """All that decoding needs to know, except for what differs between the files of a dataset."""

    axes: tuple[BoxLayoutAxis, ...]
    block_bytes: int
    codecs: tuple[Codec, ...]
    fill: bytes
    """One element with the value of blocks that were never written."""
    short_edges: bool
    """As in `BlockArray`."""

    @classmethod
    def of(cls, array: BlockArray, boxes: Boxes) -> "BoxLayout":
        """Return the layout of these boxes of an array."""
        axes = []
        for (picks, offsets, _), stored in zip(boxes.axes, block_axes(array), strict=True):
            if isinstance(picks, range):
                picks = range(0, 2 * picks.step, picks.step)  # Equal ranges have one step.
            axes.append(BoxLayoutAxis(picks, offsets, stored.block, stored.stride))
        return cls(
            tuple(axes), array.block_bytes, array.codecs, array.fill_bytes, array.short_edges
        )

    @property
    def is_narrow(self) -> bool:
        """Whether a tile is read without the rest of its block."""
        return not self.codecs and self.block_bytes > LEAST_NARROW_BYTES

    def axes_apart(self) -> list[int]:
        """Return the axes along which each entry is a tile of its own."""
        if not self.is_narrow:
            return []
        fastest_first = sorted(range(len(self.axes)), key=lambda number: self.axes[number].stride)
        reach = float(len(self.fill))  # Of a tile, along the axes so far.
        for position, number in enumerate(fastest_first):
            axis = self.axes[number]
            step = axis.mean_step
            if step < axis.block and step * axis.stride - reach >= LEAST_NARROW_BYTES:
                return fastest_first[position:]
            if step < axis.block:
                reach += min(step * (len(axis.offsets) - 1), axis.block - 1) * axis.stride
        return []
