"""An array of blocks as a source of frames."""

import math
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints, address_of
from framefeed.base.threads import ALONE
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks import BlockArray
from framefeed.formats.blocks.layout import Layout, split_axes
from framefeed.formats.blocks.reader import Member, Reader
from framefeed.jit.blocks import AXIS
from framefeed.read.remote import Remote


class _Readable(NamedTuple):
    """See `BlockLayout`."""

    layout: Layout

    def reader(self, sources: Sequence["Blocked"], io: str, remote: Remote) -> Reader:
        return Reader(self.layout, [source.member for source in sources], io, remote)


class Blocked:
    """A decoder whose `layout` lets the host reader decode it in place, on all threads."""

    def __init__(
        self, array: StoredArray, blocks: BlockArray, frame_ndim: int, frames_last: bool
    ) -> None:
        self.array, self.name = array, array.name
        counting, layout = split_axes(blocks, frame_ndim, frames_last)
        self.frame_bytes = math.prod(axis.side for axis in layout.axes) * layout.itemsize
        self.counts = tuple(axis.side for axis in counting)
        self.shared = () if layout.is_narrow else tuple(min(a.block, a.side) for a in counting)
        """The frames along each counting axis that are read together."""
        self.layout = _Readable(layout)
        self.member = Member(blocks, np.array(counting, AXIS), uuid.uuid4().bytes)

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        memory = np.empty(len(frames) * self.frame_bytes, np.uint8)
        offsets = np.arange(len(frames)) * self.frame_bytes
        reader = self.layout.reader([self], "pread", Remote())
        reader.read(np.zeros_like(frames), frames, address_of(memory) + offsets, ALONE)
        return memory, offsets
