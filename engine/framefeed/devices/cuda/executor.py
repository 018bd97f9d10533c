"""Run plans on a GPU: stage the extents, then launch kernels on a side stream."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints, to_numpy
from framefeed.base.threads import ALONE, Workers
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.control import send_jobs
from framefeed.devices.cuda.first_use import WrongBytesError, require_kernel
from framefeed.devices.cuda.lane import Lane, uploaded
from framefeed.devices.cuda.launch import launch_of
from framefeed.devices.cuda.routing import Routing
from framefeed.devices.cuda.slabs import carve
from framefeed.devices.executor import Batch, Chunk
from framefeed.ops.stages import Types, Variant
from framefeed.order.request import Request
from framefeed.plan.chunk import Output, Plan
from framefeed.plan.column import Constants
from framefeed.plan.spec import BatchSpec
from framefeed.read.direct import aligned_reads
from framefeed.read.gds import POSIX
from framefeed.read.host import Fetched, HostReader
from framefeed.read.remote import Remote


class CudaExecutor:
    """See `Executor`. A chunk is complete on the device before any of its batches is handed over.

    The thread that loads it does the waiting, so the consumer's stream never has to. With
    `checked`, each kernel and the direct route are tried on a known chunk before their first use.
    """

    def __init__(
        self,
        spec: BatchSpec,
        index: int,
        backend: str,
        io: str,
        *,
        checked: bool = True,
        remote: Remote | None = None,
    ) -> None:
        self._spec, self._dali = spec, backend == "dali"
        self._device = device = hardware.Device(index)
        # The last stage copies what planning made, such as frame numbers, into its tensors.
        self._stages = [*spec.stages, known.BYTE_COPY]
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
            self._reader = HostReader(spec.sources, self._constants, io, remote)
            try_direct = partial(verify, index=index, io="direct") if checked else None
            self._routing = Routing(self._reader.files, io, try_direct)
        for variant in loaded if checked else ():
            require_right(variant, index)

    def _place(self, array: Array) -> int:
        self._placed.append(uploaded(self._device, array))
        return self._placed[-1].data_ptr()

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self._device, self._reader.files, self._routing)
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
        with self._lane() as lane:
            carved = [carve(output, self._device.empty) for output in outputs]
            targets = np.array([key.addresses for key in carved], np.int64)
            routes = self._run(lane, plan, targets, outputs[len(plan.before) :], workers)
        rows = zip(*(key.tensors for key in carved), strict=True)
        batches = list(map(dict, map(zip, repeat(self._spec.names), rows)))
        slabs = [slab for key in carved for slab in key.slabs]
        return Chunk(self._hand_over(batches[::-1], slabs, stream), routes)

    def fill(self, plan: Plan, targets: Ints, workers: Workers) -> dict[str, int]:
        with self._lane() as lane:
            return self._run(lane, plan, targets, [], workers)

    def _hand_over(
        self, remaining: list[Batch], slabs: list[torch.Tensor], stream: Any
    ) -> Iterator[Batch]:
        # The slabs came from a lane's stream, and would go back to it as soon as they are dropped,
        # while the consumer's kernels may still be waiting to read them.
        if stream is not None:
            self._device.record_stream(slabs, stream)
        recorded = set()
        while remaining:
            if (current := self._device.current_stream()) not in recorded:
                self._device.record_stream(slabs, current)
                recorded.add(current)
            if len(remaining) == 1:
                slabs.clear()
            yield remaining.pop()

    def _run(
        self, lane: Lane, plan: Plan, targets: Ints, made: Sequence[Output], workers: Workers
    ) -> dict[str, int]:
        fetched = self._fetch(lane, plan, workers)
        scratch = lane.on_device("scratch", plan.scratch_bytes) if plan.scratch_bytes else 0
        fields = len(plan.before)
        jobs, readers = plan.jobs(targets[:fields], self._constants, scratch)
        jobs["source"][readers] = fetched.addresses
        sent = send_jobs(lane, jobs, plan.first_job, made, targets[fields:])
        launches = zip(self._stages, self._kernels, self._params, sent.stages, strict=True)
        for stage, kernel, params, (first, count, largest) in launches:
            if largest:
                launch = launch_of(
                    stage, params, sent.job_address(first), count, largest, sent.address
                )
                self._device.launch(kernel, launch, lane.stream)
        if self._may_refuse:
            lane.download("control", 8)
            self._device.wait(lane.stream)
            if (refused := sent.refused_job()) is not None:
                raise plan.bad_value(refused)
        return fetched.routes

    def _fetch(self, lane: Lane, plan: Plan, workers: Workers) -> Fetched:
        """Start every extent on its way to the device. The addresses are those it will have
        there."""
        extents = plan.extents
        direct, landed = self._read_directly(lane, plan, workers)
        if len(direct):
            extents = extents.copy()
            extents[direct] = 0
        fetched = self._reader.fetch(extents, partial(lane.pinned, "host"), workers, pack=True)
        self._reader.finish(fetched)
        if fetched.buffer is not None and self._dali:
            fetched.move(lane.upload_with_dali(fetched.buffer))
        elif fetched.buffer is not None:
            fetched.move(lane.upload("host", len(fetched.buffer)))
        if len(direct):
            fetched.addresses[direct] = landed
            fetched.routes["direct"] = int(plan.extents["nbytes"][direct].sum())
        return fetched

    def _read_directly(self, lane: Lane, plan: Plan, workers: Workers) -> tuple[Ints, Ints]:
        """The positions of the extents that took the direct route, and their addresses."""
        direct = self._routing.choose(plan.extents, len(plan.before))
        if not len(direct):
            return direct, direct
        reads = aligned_reads(plan.extents.take(direct))
        try:
            landing = lane.read_directly(reads, workers)
        except OSError as error:
            self._routing.abandon(error)
            return direct[:0], direct[:0]
        self._reader.files.confirm(np.unique(reads.extents["source"]))
        if lane.direct.reached_cufile:
            self.gds = self._routing.state.label
        return direct, landing + reads.found

    def reserve(self, nbytes: int) -> tuple[object, int]:
        with self._lane():
            memory = self._device.empty((nbytes,), torch.uint8)
        return memory, memory.data_ptr()

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def verify(chunk: known.Known, index: int, backend: str = "native", io: str = "pread") -> str:
    """Raise unless a known chunk comes out right, to the bit. Return what it showed of GDS."""
    spec, device = BatchSpec({"known": chunk.column}), hardware.Device(index)
    executor = CudaExecutor(spec, index, backend, io, checked=False)
    try:
        with device.using(device.new_stream()):  # The copy back should not wait for training.
            plan = Plan(spec, Request.of([np.arange(len(chunk.column))]))
            found = next(executor.load(plan, ALONE).batches)["known"].cpu()
    finally:
        executor.close()
    ours, expected = (to_numpy(x).reshape(-1).view(np.uint8) for x in (found, chunk.expected))
    if wrong := np.count_nonzero(ours != expected):
        source = chunk.column.source_name(0)
        raise WrongBytesError(f"{wrong:,} of {len(ours):,} bytes from {source} came out wrong")
    return executor.gds


def require_right(variant: Variant, index: int) -> None:
    """Raise unless this kernel got its known chunk right when it was first tried."""
    require_kernel(variant, index, lambda: verify(known.for_kernel(variant), index))
