"""Run plans on the CPU: fetch the extents, then let fused kernels write the batches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch

from framefeed.base.buffers import Pool
from framefeed.base.dtypes import (
    UNKNOWN_TO_NUMPY,
    Array,
    Element,
    Ints,
    address_of,
    carrier,
    size_of,
    torch_dtype,
)
from framefeed.base.memory import available_bytes
from framefeed.base.threads import Workers
from framefeed.devices.cpu import image, rows
from framefeed.devices.executor import Batch, Chunk
from framefeed.devices.transport import Transport
from framefeed.jit.compiling import compile_kernel, compiled
from framefeed.jit.intrinsics import call
from framefeed.jit.records import JOB_COUNT, JOB_SOURCE, JOB_TARGET, JOB_WIDTH, NBYTES
from framefeed.ops.stages import Rows, Stage, Variant
from framefeed.plan.chunk import Output, Plan
from framefeed.plan.spec import BatchSpec
from framefeed.read.gds import POSIX
from framefeed.read.host import HostReader

_BYTES = np.dtype(np.uint8)
_COPY = Variant("copy", Element("uint8"), "uint8", "uint8")
_KERNELS = {
    "copy": rows.copy_kernel,
    "convert": rows.convert_kernel,
    "gather": rows.gather_kernel,
    "types": rows.types_kernel,
    "sums": rows.sums_kernel,
    "random": rows.random_kernel,
    "image": image.image_kernel,
}
_compiled_kernels: dict[Variant, Any] = {}


def _kernel_address(variant: Variant) -> int:
    if variant not in _compiled_kernels:
        kernel = compile_kernel(_KERNELS[variant.kernel](variant), str(variant))
        _compiled_kernels.setdefault(variant, kernel)
    return int(_compiled_kernels[variant].address)


def _is_copy(stage: Stage) -> bool:
    plain = Rows(Element(stage.target), stage.target)
    return isinstance(stage, Rows) and replace(stage, count=None) == plain


@compiled
def _run_share(program: Ints, first_job: Ints, jobs: Ints, share: int, shares: int) -> int:
    """Run one share of every stage's jobs, and return the first bad job or -1.

    The stages of a recipe list the same frames in the same order, so a share needs no other's work.
    """
    for stage in range(len(program)):
        first, count = first_job[stage], first_job[stage + 1] - first_job[stage]
        start, stop = first + count * share // shares, first + count * (share + 1) // shares
        if start < stop:
            address = np.int64(jobs.ctypes.data) + start * JOB_WIDTH * 8
            bad = call(program[stage, 0], (program[stage, 1], address, stop - start))
            if bad >= 0:
                return int(start + bad)
    return -1


class CpuExecutor:
    """See `Executor`. `keep` is how many chunks may be alive at once without new allocations."""

    gds = POSIX

    def __init__(self, spec: BatchSpec, backend: str, io: str, keep: int) -> None:
        self._spec = spec
        self._placed: list[Array] = []
        self._constants = address_of(spec.constants)
        self._reader = HostReader(spec.sources, self._constants, io)
        self._program = np.array([self._prepared(stage) for stage in spec.stages], np.int64)
        # The stages that are a whole recipe, and change nothing.
        self._lone_copies = [
            first
            for first, stop in pairwise(spec.tables.first_stage.tolist())
            if stop == first + 1 and _is_copy(spec.stages[first])
        ]
        # Of a byte read or written, in bytes copied.
        self._byte_cost = 1 if any(s.variant.kernel == "image" for s in spec.stages) else 0.5
        self._carriers = [carrier(column.dtype) for column in spec.columns.values()]
        # A pool for each field, so that a small tensor that is kept does not pin a large one.
        self._pools = [Pool(keep) for _ in self._carriers]
        self._staging, self._scratch = Pool(keep), Pool(keep)
        self._transports: list[Transport] | None = [Transport(None)] if backend == "dali" else None

    def _prepared(self, stage: Stage) -> tuple[int, int]:
        """The addresses of a stage's kernel and of its parameters."""
        variant, params = stage.variant, stage.params(self._place)
        if isinstance(stage, Rows):
            variant = variant._replace(kernel="gather" if stage.width else "convert")
        if _is_copy(stage):
            variant, params = _COPY, [size_of(stage.target)]
        return _kernel_address(variant), self._place(np.array(params, np.int64))

    def _place(self, array: Array) -> int:
        self._placed.append(np.ascontiguousarray(array))
        return address_of(self._placed[-1])

    def load(self, plan: Plan, workers: Workers, stream: Any = None) -> Chunk:
        counts = plan.before[:, -1].tolist()
        arrays, addresses = zip(*map(Pool.take, self._pools, counts, self._carriers), strict=True)
        targets = plan.before * self._spec.itemsizes[:, None] + np.array(addresses)[:, None]
        routes = self.fill(plan, targets, workers)
        return Chunk(_batches(self._spec.names, plan.outputs(), arrays), routes)

    def fill(self, plan: Plan, targets: Ints, workers: Workers) -> dict[str, int]:
        take = partial(self._staging.take, dtype=_BYTES)
        pack = self._transports is not None
        in_place = partial(self._in_place_targets, plan, targets) if self._lone_copies else None
        fetched = self._reader.fetch(plan.extents, take, workers, pack=pack, in_place=in_place)
        scratch = 0
        if plan.scratch_bytes:
            _held, scratch = self._scratch.take(plan.scratch_bytes, _BYTES)
        transport = None
        if self._transports is not None and fetched.buffer is not None:
            try:
                transport = self._transports.pop()
            except IndexError:
                transport = Transport(None)
            _owner, address = transport.deliver(fetched.buffer)
            fetched.move(address)
        jobs = plan.jobs(fetched.addresses, targets, self._constants, scratch)
        effort = int((sum(fetched.routes.values()) + plan.output_bytes) * self._byte_cost)
        bad = max(workers.split(partial(_run_share, self._program, plan.first_job, jobs), effort))
        if self._transports is not None and transport is not None:
            self._transports.append(transport)
        self._reader.finish(fetched)
        if bad >= 0:
            raise plan.bad_value(bad)
        return fetched.routes

    def _in_place_targets(self, plan: Plan, targets: Ints) -> Ints:
        """See `InPlaceTargets`."""
        homes = np.zeros(len(plan.extents), np.int64)
        jobs = plan.jobs(np.arange(len(homes)), targets, 0, 0)  # A source is an extent's number.
        for stage in self._lone_copies:
            copies = jobs[plan.first_job[stage] : plan.first_job[stage + 1]]
            nbytes = copies[:, JOB_COUNT] * size_of(self._spec.stages[stage].target)
            whole = copies[nbytes == plan.extents[copies[:, JOB_SOURCE], NBYTES]]
            homes[whole[:, JOB_SOURCE]] = whole[:, JOB_TARGET]
        return homes

    def reserve(self, nbytes: int) -> tuple[object, int]:
        memory = np.empty(nbytes, np.uint8)
        return memory, address_of(memory)

    def free_bytes(self) -> int:
        return available_bytes()

    def close(self) -> None:
        """Mappings and buffers go when the executor is dropped."""


def _batches(names: list[str], outputs: list[Output], arrays: Iterable[Array]) -> Iterator[Batch]:
    contents = [*arrays, *(output.values for output in outputs if output.values is not None)]
    tensors = zip(*map(_tensors, outputs, contents), strict=True)
    return map(dict, map(zip, repeat(names), tensors))


def _tensors(output: Output, content: Array) -> Iterator[torch.Tensor]:
    """One tensor for each batch. Each has its own storage and version, though no memory is
    copied."""
    shapes = output.shapes
    parts: Iterable[Array]
    if shapes.count(shapes[0]) == len(shapes):
        parts = content.reshape(len(shapes), *shapes[0])
    else:
        offsets = (output.before * content.itemsize).tolist()
        parts = map(np.ndarray, shapes, repeat(content.dtype), repeat(content), offsets)
    tensors = map(torch.from_numpy, parts)
    if output.dtype in UNKNOWN_TO_NUMPY:
        return (tensor.view(torch_dtype(output.dtype)) for tensor in tensors)
    return tensors
