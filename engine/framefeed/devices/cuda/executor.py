"""Run plans on a GPU: stage the extents, then launch kernels on a side stream."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import Array, Element, Ints, torch_dtype
from framefeed.base.threads import Workers
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda.lane import Lane
from framefeed.devices.cuda.launch import launch_of
from framefeed.devices.cuda.routing import Routing
from framefeed.devices.executor import Batch, Chunk
from framefeed.jit.records import ALIGNMENT, JOB, Records
from framefeed.ops.stages import Rows, Types
from framefeed.plan.chunk import Output, Plan
from framefeed.plan.column import Constants
from framefeed.plan.spec import BatchSpec
from framefeed.read.direct import aligned_reads
from framefeed.read.gds import POSIX
from framefeed.read.host import Fetched, HostReader

_BYTE_COPY = Rows(Element("uint8"), "uint8")


class CudaExecutor:
    """See `Executor`. A chunk is complete on the device before any of its batches is handed over.

    The thread that loads it does the waiting, so the consumer's stream never has to.
    """

    def __init__(self, spec: BatchSpec, index: int, backend: str, io: str) -> None:
        self._spec, self._dali = spec, backend == "dali"
        self._device = device = hardware.Device(index)
        # The last stage copies what planning made, such as frame numbers, into its tensors.
        self._stages = [*spec.stages, _BYTE_COPY]
        self._may_refuse = any(isinstance(stage, Types) for stage in spec.stages)
        self._placed: list[torch.Tensor] = []
        self._idle: list[Lane] = []
        self.gds = POSIX
        stream = device.new_stream()
        with device.using(stream):
            loaded = {v: device.load(v) for v in {stage.variant for stage in self._stages}}
            self._kernels = [loaded[stage.variant] for stage in self._stages]
            self._constants = self._place(spec.constants)
            block = Constants()
            offsets = [block.add(stage.params(self._place)) for stage in self._stages]
            start = self._place(block.block())
            self._params = [start + offset for offset in offsets]
            device.wait(stream)
            self._reader = HostReader(spec.sources, self._constants, io)
            self._routing = Routing(self._reader.files, len(spec.sources), io)

    def _place(self, array: Array) -> int:
        pinned = self._device.pinned(max(array.nbytes, 1))
        pinned.numpy()[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        self._placed.append(self._device.empty((len(pinned),), torch.uint8))
        self._device.copy(self._placed[-1], pinned)
        return self._placed[-1].data_ptr()

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self._device, self._reader.files)
        try:
            with self._device.using(lane.stream):
                try:
                    yield lane
                finally:
                    # After an error too: the next chunk overwrites what the queued work reads.
                    self._device.wait(lane.stream)
                    lane.held.clear()
        finally:
            self._idle.append(lane)

    def load(self, plan: Plan, workers: Workers, stream: Any = None) -> Chunk:
        outputs = plan.outputs()
        # A tensor for each batch, not views of one: `record_stream` and freeing then work on a
        # batch as on any other tensor.
        with self._lane() as lane:
            tensors = [
                [self._device.empty(shape, torch_dtype(output.dtype)) for shape in output.shapes]
                for output in outputs
            ]
            targets = np.array([[t.data_ptr() for t in row] for row in tensors], np.int64)
            routes = self._run(lane, plan, targets, outputs[len(plan.before) :], workers)
        batches = [
            dict(zip(self._spec.names, row, strict=True)) for row in zip(*tensors, strict=True)
        ]
        return Chunk(self._hand_over(batches[::-1], stream), routes)

    def fill(self, plan: Plan, targets: Ints, workers: Workers) -> dict[str, int]:
        with self._lane() as lane:
            return self._run(lane, plan, targets, [], workers)

    def _hand_over(self, remaining: list[Batch], stream: Any) -> Iterator[Batch]:
        while remaining:
            # The tensors came from a lane's stream, and would go back to it as soon as they are
            # dropped, while the consumer's kernels may still be waiting to read them.
            self._device.record_stream(remaining[-1].values(), self._device.current_stream())
            if stream is not None:
                self._device.record_stream(remaining[-1].values(), stream)
            yield remaining.pop()

    def _run(
        self, lane: Lane, plan: Plan, targets: Ints, made: Sequence[Output], workers: Workers
    ) -> dict[str, int]:
        fetched = self._fetch(lane, plan, workers)
        scratch = (
            lane.on_device("scratch", plan.scratch_bytes).data_ptr() if plan.scratch_bytes else 0
        )
        fields = len(plan.before)
        jobs, readers = plan.jobs(targets[:fields], self._constants, scratch)
        jobs["source"][readers] = fetched.addresses
        control, address, jobs = _send_jobs(lane, jobs, made, targets[fields:])
        first_job = [*plan.first_job.tolist(), len(jobs)]
        for number, stage in enumerate(self._stages):
            first, last = first_job[number : number + 2]
            if last > first and (largest := int(jobs["room"][first:last].max())):
                at = address + ALIGNMENT + first * JOB.itemsize
                launch = launch_of(stage, self._params[number], at, last - first, largest, address)
                self._device.launch(self._kernels[number], launch, lane.stream)
        if self._may_refuse:
            lane.download("control", 8)
            self._device.wait(lane.stream)
            if refused := int(control[0]):
                raise plan.bad_value((refused - address - ALIGNMENT) // JOB.itemsize)
        return fetched.routes

    def _fetch(self, lane: Lane, plan: Plan, workers: Workers) -> Fetched:
        """Start every extent on its way to the device. The addresses are those it will have
        there."""
        extents, files = plan.extents, self._reader.files
        direct = self._routing.direct(extents, len(plan.before))
        with ExitStack() as stack:
            if len(direct):
                reads = aligned_reads(extents.take(direct))
                direct_files = np.unique(reads.extents["source"])
                files.confirm(direct_files)
                landing = lane.on_device("direct", reads.nbytes)
                stack.enter_context(lane.direct.reading(reads, landing.data_ptr()))
                extents = extents.copy()
                extents[direct] = 0
            fetched = self._reader.fetch(extents, partial(lane.pinned, "host"), workers, pack=True)
            self._reader.finish(fetched)
            if fetched.buffer is not None:
                fetched.move(self._deliver(lane, "host", lane.upload("host", len(fetched.buffer))))
        if len(direct):
            files.confirm(direct_files)
            fetched.addresses[direct] = self._deliver(lane, "direct", landing) + reads.found
            fetched.routes["direct"] = int(plan.extents["nbytes"][direct].sum())
            if self.gds == POSIX:
                self.gds = self._routing.shown_by(lane.direct.largest)
        return fetched

    def _deliver(self, lane: Lane, purpose: str, data: torch.Tensor) -> int:
        """The address from which kernels read bytes that are on the device."""
        return lane.through_dali(purpose, data) if self._dali else data.data_ptr()

    def reserve(self, nbytes: int) -> tuple[object, int]:
        with self._lane():
            memory = self._device.empty((nbytes,), torch.uint8)
        return memory, memory.data_ptr()

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().direct.close()


def _send_jobs(
    lane: Lane, jobs: Records, made: Sequence[Output], targets: Ints
) -> tuple[Ints, int, Records]:
    """Upload the error word, the jobs and what planning `made`, adding jobs that deliver the last.

    Returns the pinned block, its address on the device, and all the jobs.
    """
    contents = [output.values for output in made if output.values is not None]
    count = len(jobs) + targets.size
    start = ALIGNMENT + count * JOB.itemsize
    nbytes = start + sum((values.nbytes + ALIGNMENT - 1) & -ALIGNMENT for values in contents)
    block, _ = lane.pinned("control", nbytes)
    address = lane.on_device("control", nbytes).data_ptr()
    control = block.view(np.int64)
    control[0] = 0
    table = block[ALIGNMENT:start].view(JOB)
    table[: len(jobs)], table[len(jobs) :] = jobs, 0
    copies = table[len(jobs) :].reshape(targets.shape)
    for output, values, copy, target in zip(made, contents, copies, targets, strict=True):
        block[start : start + values.nbytes] = values.view(np.uint8)
        edges = output.before * values.itemsize
        copy["source"], copy["target"] = address + start + edges[:-1], target
        copy["count"] = copy["room"] = np.diff(edges)
        start += (values.nbytes + ALIGNMENT - 1) & -ALIGNMENT
    lane.upload("control", nbytes)
    return control, address, table
