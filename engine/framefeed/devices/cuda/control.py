"""A chunk's control block, sent in one copy: an error word, the jobs, and what planning made."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.devices.cuda.lane import Lane
from framefeed.jit.compiling import compiled_brief
from framefeed.jit.records import ALIGNMENT, JOB, Records
from framefeed.plan.chunk import Output


class Control(NamedTuple):
    pinned: Array
    address: int
    """On the device. A kernel that refuses a job writes the job's address here."""
    stages: list[list[int]]
    """Of each stage: its first job, how many it has, and the most elements that one writes."""

    def job_address(self, job: int) -> int:
        return self.address + ALIGNMENT + job * JOB.itemsize

    def refused_job(self) -> int | None:
        """Once the error word has been copied back."""
        address = int(self.pinned[:8].view(np.int64)[0])
        return (address - self.job_address(0)) // JOB.itemsize if address else None


def send_jobs(
    lane: Lane, jobs: Records, first_job: Ints, made: Sequence[Output], targets: Ints
) -> Control:
    """Queue the upload, with one more stage that copies each batch of `made` to its target."""
    contents = [output.values for output in made if output.values is not None]
    start = ALIGNMENT + (len(jobs) + targets.size) * JOB.itemsize
    nbytes = start + sum((values.nbytes + ALIGNMENT - 1) & -ALIGNMENT for values in contents)
    block, _ = lane.pinned("control", nbytes)
    address = lane.on_device("control", nbytes)
    block[:ALIGNMENT] = 0
    block[ALIGNMENT : ALIGNMENT + jobs.nbytes] = jobs.view(np.uint8)
    table, first = block[ALIGNMENT:start].view(JOB), len(jobs)
    for key, (output, values) in enumerate(zip(made, contents, strict=True)):
        block[start : start + values.nbytes] = values.view(np.uint8)
        _write_copies(table, first, address + start, output.before, values.itemsize, targets[key])
        start += (values.nbytes + ALIGNMENT - 1) & -ALIGNMENT
        first += targets.shape[1]
    lane.upload("control", nbytes)
    stages = np.empty((len(first_job), 3), np.int64)
    _measure_stages(table, first_job, stages)
    return Control(block, address, stages.tolist())


@compiled_brief
def _write_copies(
    jobs: Records, first: int, source: int, before: Ints, itemsize: int, targets: Ints
) -> None:
    for batch in range(len(targets)):
        job = jobs[first + batch]
        job.source, job.target = source + before[batch] * itemsize, targets[batch]
        job.count = job.room = (before[batch + 1] - before[batch]) * itemsize
        job.aux = job.index_map = 0


@compiled_brief
def _measure_stages(jobs: Records, first_job: Ints, stages: Ints) -> None:
    for stage in range(len(first_job)):
        first, largest = first_job[stage], 0
        stop = first_job[stage + 1] if stage + 1 < len(first_job) else len(jobs)
        for job in range(first, stop):
            largest = max(largest, jobs[job].room)
        stages[stage, 0], stages[stage, 1], stages[stage, 2] = first, stop - first, largest
