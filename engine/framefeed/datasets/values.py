"""A whole column in host memory, for the few small ones that order and subsets are made from."""

import numpy as np

from framefeed.base.buffers import require_memory
from framefeed.base.dtypes import Array, Ints, to_numpy
from framefeed.base.threads import ALONE
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column
from framefeed.plan.spec import BatchSpec


class ValueReader:
    """Reads frames of one column on the calling thread, and keeps no file open."""

    def __init__(self, column: Column) -> None:
        self._spec = BatchSpec({"values": column}, {"values": "pack"})
        self._executor = CpuExecutor(self._spec, "native", "pread", keep=0)

    def read(self, frames: Ints) -> Array:
        """The rows of at least one frame, end to end. A scalar that is absent reads as zero."""
        plan = Plan(self._spec, Request(frames, np.array([0, len(frames)])))
        require_memory(plan.output_bytes, f"Reading {len(frames):,} frames of a field")
        return to_numpy(next(self._executor.load(plan, ALONE).batches)["values"])
