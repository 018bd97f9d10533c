"""The CPU kernel for the `BoxCopy` stage of ops/stages.py."""

from framefeed.devices.cpu import Kernel
from framefeed.formats.spans.loops import copy_rows
from framefeed.jit.intrinsics import view
from framefeed.jit.records import JOB
from framefeed.ops.stages import Variant


def box_copy_kernel(_: Variant) -> Kernel:
    """Make the kernel for `BoxCopy`. It works on bytes, so one kernel serves all types."""

    def box_copy(params_address: int, jobs_address: int, job_count: int) -> int:
        jobs, itemsize = view(jobs_address, job_count, JOB), view(params_address, 1, "int64")[0]
        copy_rows(jobs, job_count * jobs[0].count * itemsize)
        return -1

    return box_copy
