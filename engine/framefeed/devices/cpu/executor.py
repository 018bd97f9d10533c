"""Run plans on the CPU: fetch the extents, then let fused kernels write the batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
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
from framefeed.base.machine import available_bytes
from framefeed.base.threads import Workers
from framefeed.devices.cpu import bins, image, rows
from framefeed.devices.executor import Batch, Chunk
from framefeed.devices.transport import Transport
from framefeed.jit.compiling import compile_kernel, compiled
from framefeed.jit.intrinsics import call
from framefeed.jit.records import Records
from framefeed.ops.stages import Bins, Image, Rows, Stage, Variant
from framefeed.plan.chunk import Output, Plan
from framefeed.plan.spec import BatchSpec
from framefeed.read.gds import POSIX
from framefeed.read.host import HostReader
from framefeed.read.remote import Remote

_BYTES = np.dtype(np.uint8)
_COPY = Variant("copy", Element("uint8"), "uint8", "uint8")
_KERNELS: dict[str, Callable[..., rows.Kernel]] = {
    "copy": rows.copy_kernel,
    "convert": rows.rows_kernel,
    "gather": rows.rows_kernel,
    "types": rows.types_kernel,
    "sums": rows.sums_kernel,
    "random": rows.random_kernel,
    "image": image.image_kernel,
    "bins": bins.bins_kernel,
}


@cache
def _compiled_kernel(variant: Variant, *constants: int) -> Any:
    name = "_".join(map(str, (variant, *constants)))
    return compile_kernel(_KERNELS[variant.kernel](variant, *constants), name)


def _kernel_of(stage: Stage) -> Any:
    """`Rows` has three kernels here, so that the usual cases compile quickly."""
    if isinstance(stage, Rows):
        variant = stage.variant._replace(kernel="gather" if stage.width else "convert")
        return _compiled_kernel(_COPY if _is_copy(stage) else variant)
    if isinstance(stage, Image):
        return _compiled_kernel(stage.variant, stage.masks)
    if isinstance(stage, Bins):
        return _compiled_kernel(stage.variant, *bins.constants_of(stage))
    return _compiled_kernel(stage.variant)


def _is_copy(stage: Stage) -> bool:
    plain = Rows(Element(stage.target), stage.target)
    return isinstance(stage, Rows) and replace(stage, count=None) == plain


@compiled
def _run_share(
    kernels: Ints, params: Ints, first_job: Ints, jobs: Records, share: int, shares: int
) -> int:
    """Run one share of every stage's jobs, and return the first bad job or -1.

    The stages of a recipe list the same frames in the same order, so a share needs no other's work.
    """
    for stage in range(len(kernels)):
        first, count = first_job[stage], first_job[stage + 1] - first_job[stage]
        start, stop = first + count * share // shares, first + count * (share + 1) // shares
        if start < stop:
            address = np.int64(jobs.ctypes.data) + start * jobs.itemsize
            bad = call(kernels[stage], (params[stage], address, stop - start))
            if bad >= 0:
                return int(start + bad)
    return -1


class CpuExecutor:
    """See `Executor`. `keep` is how many chunks may be alive at once without new allocations."""

    gds = POSIX

    def __init__(
        self, spec: BatchSpec, backend: str, io: str, keep: int, remote: Remote | None = None
    ) -> None:
        self._spec = spec
        self._placed: list[Array] = []
        self._constants = address_of(spec.constants)
        self._reader = HostReader(spec.sources, self._constants, io, remote)
        self._kernels = [_kernel_of(stage) for stage in spec.stages]
        self._program = (
            np.array([kernel.address for kernel in self._kernels], np.int64),
            np.array([self._place(stage.params(self._place)) for stage in spec.stages], np.int64),
        )
        # For each stage that is a whole recipe and changes nothing, the size of its elements.
        self._copied_itemsize = np.zeros(len(spec.stages), np.int64)
        for first, stop in pairwise(spec.tables.first_stage.tolist()):
            if stop == first + 1 and _is_copy(spec.stages[first]):
                self._copied_itemsize[first] = size_of(spec.stages[first].target)
        # Of a byte read or written, in bytes copied.
        self._byte_cost = 1 if any(s.variant.kernel == "image" for s in spec.stages) else 0.5
        self._carriers = [carrier(column.dtype) for column in spec.columns.values()]
        # A pool for each field, so that a small tensor that is kept does not pin a large one.
        self._pools = [Pool(keep) for _ in self._carriers]
        self._staging, self._scratch = Pool(keep), Pool(keep)
        self._transports: list[Transport] | None = [Transport(None)] if backend == "dali" else None

    def _place(self, array: Array) -> int:
        self._placed.append(np.array(array, order="C"))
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
        scratch = 0
        if plan.scratch_bytes:
            _held, scratch = self._scratch.take(plan.scratch_bytes, _BYTES)
        jobs, readers = plan.jobs(targets, self._constants, scratch)
        in_place = partial(self._in_place_targets, plan, jobs, readers)
        fetched = self._reader.fetch(plan.extents, take, workers, pack=pack, in_place=in_place)
        transport = None
        if self._transports is not None and fetched.buffer is not None:
            try:
                transport = self._transports.pop()
            except IndexError:
                transport = Transport(None)
            _owner, address = transport.deliver(fetched.buffer)
            fetched.move(address)
        jobs["source"][readers] = fetched.addresses
        effort = int((sum(fetched.routes.values()) + plan.output_bytes) * self._byte_cost)
        bad = max(workers.split(partial(_run_share, *self._program, plan.first_job, jobs), effort))
        if self._transports is not None and transport is not None:
            self._transports.append(transport)
        self._reader.finish(fetched)
        if bad >= 0:
            raise plan.bad_value(bad)
        return fetched.routes

    def _in_place_targets(self, plan: Plan, jobs: Records, readers: Ints) -> Ints:
        """See `InPlaceTargets`."""
        itemsizes = np.repeat(self._copied_itemsize, np.diff(plan.first_job))
        whole = (jobs["count"] * itemsizes)[readers] == plan.extents["nbytes"]
        return np.where(whole, jobs["target"][readers], 0)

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
