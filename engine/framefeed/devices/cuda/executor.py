"""Running plans on a GPU, and the self-tests that run known chunks the same way.

One thread takes a chunk through these steps, on a lane:

1. It allocates the batches, and queues the decoding of the blocks that the GPU can decode.
2. It reads the other extents: directly into device memory, or into pinned memory to be uploaded.
3. It uploads the jobs, and launches a kernel for each stage.
4. It waits for the lane's stream. So a chunk is complete before any batch of it is handed over,
   and the consumer's stream never has to wait.

tests/devices/cuda/test_ordering.py removes each wait and `record_stream` in turn, by its text. A
new one needs a row in its table.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, repeat
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints, to_numpy
from framefeed.base.threads import ALONE, Workers
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda import known
from framefeed.devices.cuda.control import ControlBlock, upload_jobs
from framefeed.devices.cuda.decoding import (
    ELEMENT_SIZES,
    ChunkDecoding,
    DecodingKernels,
    bitshuffle_variant,
)
from framefeed.devices.cuda.first_use import (
    WrongBytesError,
    cause_of_failure,
    fall_back_or_raise,
    require_kernel,
)
from framefeed.devices.cuda.lane import Lane, upload_array
from framefeed.devices.cuda.launch import stage_launch
from framefeed.devices.cuda.routing import Routing
from framefeed.devices.cuda.slabs import allocate_output
from framefeed.devices.executor import DECODED_ON_GPU, Batch, Chunk
from framefeed.jit.records import Records
from framefeed.ops.stages import Types, Variant
from framefeed.order.request import Request
from framefeed.plan.chunk import Output, Plan
from framefeed.plan.column import Constants
from framefeed.plan.spec import BatchSpec
from framefeed.routes.direct import aligned_reads
from framefeed.routes.extents import distinct_bytes
from framefeed.routes.gds import POSIX
from framefeed.routes.host import Fetched, HostReader
from framefeed.routes.remote import RemoteReader

_WAVE_BYTES = 32 << 20


class _PlanWork(NamedTuple):
    """A plan, and where its results go.

    Attributes:
        plan: The plan.
        targets: The address of each batch of each field, then of each output in `planned`. The
            caller of `_queue` keeps that memory alive.
        planned: The outputs whose values planning has computed, which only have to be uploaded.
    """

    plan: Plan
    targets: Ints
    planned: Sequence[Output] = ()


class _QueuedWork(NamedTuple):
    """Work whose copies and kernels are queued on a lane."""

    lane: Lane
    work: _PlanWork
    control: ControlBlock
    decoding: ChunkDecoding | None
    routes: Counter[str]


class CudaExecutor:
    """The `Executor` for a GPU. It makes a lane for each chunk that is loading at once.

    Args:
        spec: What the batches are made of.
        index: The GPU's number.
        backend: "dali" has DALI upload the bytes; "native" copies them itself.
        io: The route for local files.
        self_test: Whether each kernel and the direct route are tried on a known chunk before their
            first use.
        remote: Reads the files that are not local.
        wave_bytes: Limits the scratch memory that a lane decodes blocks in.
    """

    def __init__(
        self,
        spec: BatchSpec,
        index: int,
        backend: str,
        io: str,
        *,
        self_test: bool = True,
        remote: RemoteReader | None = None,
        wave_bytes: int = _WAVE_BYTES,
    ) -> None:
        self._spec = spec
        self._uses_dali = backend == "dali"
        self._wave_bytes = wave_bytes
        self._device = device = hardware.Device(index)
        # The last stage copies the planned outputs, such as frame numbers, into their tensors.
        self._stages = [*spec.stages, known.BYTE_COPY]
        self._may_refuse = any(isinstance(stage, Types) for stage in spec.stages)
        self._operands: list[torch.Tensor] = []
        """Owns the memory at `_constants` and `_params`, and all that the parameters point to."""
        self._idle_lanes: list[Lane] = []
        self.gds = POSIX
        stream = device.new_stream()
        with device.using(stream):
            variants = {stage.variant for stage in self._stages}
            kernels = {variant: device.load(variant) for variant in variants}
            self._kernels = [kernels[stage.variant] for stage in self._stages]
            self._constants = self._place(spec.constants)
            block = Constants()
            offsets = [block.add(stage.params(self._place)) for stage in self._stages]
            start = self._place(block.block())
            self._params = [start + offset for offset in offsets]
            device.wait(stream)
            self._reader = HostReader(spec.sources, self._constants, io, remote)
            try_direct = partial(verify, index=index, io="direct") if self_test else None
            self._routing = Routing(self._reader.files, io, try_direct)
        if self_test:
            for variant in variants:
                check_kernel(variant, index)

        sizes = {layout.bitshuffled_bytes for layout in self._reader.blocks.layouts}
        sizes.intersection_update(ELEMENT_SIZES)
        self._decoders: DecodingKernels | None = None
        if self_test and not all(_decoding_works(size, index) for size in sorted(sizes)):
            sizes.clear()
        if sizes:
            with device.using(stream):
                self._decoders = DecodingKernels(device, sizes)

    def _place(self, array: Array) -> int:
        """Queue a copy of an array for the kernels to read, and return its address on the GPU."""
        self._operands.append(upload_array(self._device, array))
        return self._operands[-1].data_ptr()

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        """Lend an idle lane, with its stream current. On leaving, wait until it is idle again."""
        try:
            lane = self._idle_lanes.pop()
        except IndexError:
            lane = Lane(self._device, self._reader.files, self._routing)
        try:
            with self._device.using(lane.stream):
                try:
                    yield lane
                finally:
                    self._wait_until_idle(lane)  # After an error too.
        finally:
            self._idle_lanes.append(lane)

    def _wait_until_idle(self, lane: Lane) -> None:
        """Wait until a lane is idle, since its next chunk overwrites what the queued work reads."""
        self._device.wait(lane.stream)
        lane.dali_outputs.clear()

    def load(self, plan: Plan, workers: Workers, stream: torch.cuda.Stream | None = None) -> Chunk:
        outputs = plan.outputs()
        with self._lane() as lane:
            by_key = [allocate_output(output, self._device.empty) for output in outputs]
            targets = np.array([key.addresses for key in by_key], np.int64)
            work = _PlanWork(plan, targets, planned=outputs[len(plan.before) :])
            routes = self._finish(self._queue(lane, work, workers, self._decoders), workers)
        tensors_by_batch = zip(*(key.tensors for key in by_key), strict=True)
        # Each is `dict(zip(names, tensors))`, with no Python code run for it.
        batches = list(map(dict, map(zip, repeat(self._spec.names), tensors_by_batch)))
        slabs = [slab for key in by_key for slab in key.slabs]
        return Chunk(self._hand_over(batches[::-1], slabs, stream), routes)

    def fill(self, steps: Iterable[tuple[Plan, Ints]], workers: Workers) -> dict[str, int]:
        routes, pending = Counter[str](), deque[_QueuedWork]()

        def finish_oldest() -> None:
            queued = pending.popleft()
            with self._device.using(queued.lane.stream):
                routes.update(self._finish(queued, workers))
                self._wait_until_idle(queued.lane)

        # The lanes take turns: the host reads into one while the other uploads.
        with self._lane() as first, self._lane() as second:
            for (plan, targets), lane in zip(steps, cycle([first, second])):
                with self._device.using(lane.stream):
                    pending.append(
                        self._queue(lane, _PlanWork(plan, targets), workers, self._decoders)
                    )
                if len(pending) == 2:
                    finish_oldest()
            while pending:
                finish_oldest()
        return routes

    def _hand_over(
        self, remaining: list[Batch], slabs: list[torch.Tensor], stream: torch.cuda.Stream | None
    ) -> Iterator[Batch]:
        """Yield batches from the end of `remaining`, with the slabs recorded on the user's streams.

        It holds no batch that it has yielded, and lets go of the slabs with the last one.
        """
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

    def _queue(
        self, lane: Lane, work: _PlanWork, workers: Workers, decoders: DecodingKernels | None
    ) -> _QueuedWork:
        """Read a plan's extents, and queue their upload and its kernels.

        Without `decoders`, all blocks are decoded on the host.
        """
        plan, targets, planned = work
        extents, fields = plan.extents, len(plan.before)
        decoding = None
        if decoders is not None:
            decoding = ChunkDecoding(decoders, lane, with_dali=self._uses_dali)
            decoding.queue(self._reader.blocks, extents, self._wave_bytes, workers)
            extents = _without(extents, decoding.positions)
        fetched = self._fetch(lane, extents, fields, workers)
        routes = Counter(fetched.routes)
        if decoding is not None:
            fetched.addresses[decoding.positions] = decoding.addresses
            routes.update(decoding.routes)
        scratch = lane.on_device("scratch", plan.scratch_bytes) if plan.scratch_bytes else 0
        jobs, reading_jobs = plan.jobs(targets[:fields], self._constants, scratch)
        jobs["source"][reading_jobs] = fetched.addresses
        control = upload_jobs(lane, jobs, plan.first_job, planned, targets[fields:])
        launches = zip(self._stages, self._kernels, self._params, control.stages, strict=True)
        for stage, kernel, params, (first, count, largest) in launches:
            if largest:
                jobs_at = control.job_address(first)
                launch = stage_launch(stage, params, jobs_at, count, largest, error=control.address)
                self._device.launch(kernel, launch, lane.stream)
        return _QueuedWork(lane, work, control, decoding, routes)

    def _finish(self, queued: _QueuedWork, workers: Workers) -> dict[str, int]:
        """Deal with whatever the kernels have refused, and return the bytes read, by route.

        After a refused block the work is done again, with the host's decoder. A refused job raises.
        """
        lane, work, control, decoding, routes = queued
        if decoding is not None and decoding.was_refused():
            self._wait_until_idle(lane)
            return self._finish(self._queue(lane, work, workers, decoders=None), workers)
        if self._may_refuse:
            lane.download("control", 8)
            self._device.wait(lane.stream)
            if (refused := control.refused_job()) is not None:
                raise work.plan.bad_value(refused)
        return routes

    def _fetch(self, lane: Lane, wanted: Records, fields: int, workers: Workers) -> Fetched:
        """Start every extent on its way to the device, and return the addresses it gets there."""
        direct, direct_addresses = self._read_directly(lane, wanted, fields, workers)
        extents = _without(wanted, direct)
        fetched = self._reader.fetch(extents, partial(lane.pinned, "host"), workers, pack=True)
        self._reader.finish(fetched)
        if fetched.buffer is not None:
            upload = lane.upload_with_dali if self._uses_dali else lane.upload
            fetched.move(upload("host", len(fetched.buffer)))
        if len(direct):
            fetched.addresses[direct] = direct_addresses
            fetched.routes["direct"] = distinct_bytes(wanted.take(direct))
        return fetched

    def _read_directly(
        self, lane: Lane, extents: Records, fields: int, workers: Workers
    ) -> tuple[Ints, Ints]:
        """Read the extents that suit the direct route, and return their positions and addresses."""
        direct = self._routing.choose(extents, fields)
        if not len(direct):
            return direct, direct
        reads = aligned_reads(extents.take(direct))
        try:
            buffer_at = lane.read_directly(reads, workers)
        except OSError as error:
            self._routing.abandon(error)
            return direct[:0], direct[:0]
        self._reader.files.check_unchanged(np.unique(reads.extents["source"]))
        if lane.direct.reached_cufile:
            self.gds = self._routing.state.label
        return direct, buffer_at + reads.extent_starts

    def reserve(self, nbytes: int) -> tuple[object, int]:
        with self._lane():
            memory = self._device.empty((nbytes,), torch.uint8)
        return memory, memory.data_ptr()

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def close(self) -> None:
        while self._idle_lanes:
            self._idle_lanes.pop().close()


def _without(extents: Records, positions: Ints) -> Records:
    """Return the extents with those at `positions` emptied, as something else fetches them."""
    if len(positions):
        extents = extents.copy()
        extents[positions] = 0
    return extents


def verify(chunk: known.KnownChunk, index: int, backend: str = "native", io: str = "pread") -> str:
    """Raise unless a known chunk comes out right, to the bit. Return its `Executor.gds`."""
    spec, device = BatchSpec({"known": chunk.column}), hardware.Device(index)
    executor = CudaExecutor(spec, index, backend, io, self_test=False)
    try:
        with device.using(device.new_stream()):  # The copy back should not wait for training.
            plan = Plan(spec, Request.from_batches([np.arange(len(chunk.column))]))
            batches, routes = executor.load(plan, ALONE)
            found = next(batches)["known"].cpu()
    finally:
        executor.close()
    expected = chunk.expected
    if chunk.has_nans:  # No known value is negative.
        found, expected = found.nan_to_num(nan=-1), expected.nan_to_num(nan=-1)
    found_bytes = to_numpy(found).reshape(-1).view(np.uint8)
    expected_bytes = to_numpy(expected).reshape(-1).view(np.uint8)
    if wrong := np.count_nonzero(found_bytes != expected_bytes):
        source = chunk.column.source_name(0)
        total = len(found_bytes)
        raise WrongBytesError(f"{wrong:,} of {total:,} bytes from {source} came out wrong")
    if chunk.decoded_on_gpu and routes.get(DECODED_ON_GPU) != routes["decoded"]:
        raise WrongBytesError("a sound block was refused")
    return executor.gds


def verify_decoding(element_bytes: int, index: int, backend: str = "native") -> None:
    """Raise unless the GPU decodes known blocks with elements of this size, to the bit."""
    with known.in_blocks(element_bytes) as chunk:
        verify(chunk, index, backend)


def _decoding_works(element_bytes: int, index: int) -> bool:
    """Return whether decoding was right when it was first tried. If it was not, warn once."""
    # What would fail without the decoder too is not to be blamed on it.
    check_kernel(known.BYTE_COPY.variant, index)
    thing = "kernel", bitshuffle_variant(element_bytes), index
    if cause := cause_of_failure(thing, partial(verify_decoding, element_bytes, index)):
        problem = f"Decoding bitshuffle with LZ4 does not work on cuda:{index}: {cause}"
        fall_back_or_raise(problem, named=False, instead="the host's decoder")
    return not cause


def check_kernel(variant: Variant, index: int) -> None:
    """Raise unless this kernel got its known chunk right when it was first tried."""
    require_kernel(variant, index, lambda: verify(known.for_kernel(variant), index))
