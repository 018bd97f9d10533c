"""Running plans on the CPU: fetch the extents, then let the kernels write the batches.

Each thread runs its share of all of a chunk's kernels in one compiled call, because each return to
Python waits for the GIL.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice, pairwise, repeat

import numpy as np
import torch

from framefeed.base.dtypes import (
    UNKNOWN_TO_NUMPY,
    Array,
    Element,
    Ints,
    address_of,
    carrier_dtype,
    element_size,
    torch_dtype,
)
from framefeed.base.machine import available_bytes
from framefeed.base.memory import BufferPool
from framefeed.base.threads import Workers
from framefeed.devices.cpu import Kernel, bins, boxes, image, rows
from framefeed.devices.executor import Batch, Chunk
from framefeed.devices.transport import Transport
from framefeed.jit.compiling import CFunction, compile_kernel, compiled
from framefeed.jit.intrinsics import call
from framefeed.jit.records import Records
from framefeed.ops.stages import Bins, BoxCopy, Image, Rows, Stage, Variant
from framefeed.plan.chunk import Output, Plan
from framefeed.plan.spec import BatchSpec
from framefeed.routes.gds import POSIX
from framefeed.routes.host import HostReader
from framefeed.routes.remote import RemoteReader

_BYTES = np.dtype(np.uint8)
_BATCHES_AT_ONCE = 32
_COPY = Variant("copy", Element("uint8"), "uint8", "uint8")
_KERNEL_MAKERS: dict[str, Callable[..., Kernel]] = {
    "copy": rows.copy_kernel,
    "convert": rows.rows_kernel,
    "gather": rows.rows_kernel,
    "types": rows.types_kernel,
    "sums": rows.sums_kernel,
    "random": rows.random_kernel,
    "box_copy": boxes.box_copy_kernel,
    "image": image.image_kernel,
    "bins": bins.bins_kernel,
}


class CpuExecutor:
    """The `Executor` for the CPU.

    Args:
        spec: What the batches are made of.
        backend: "dali" passes each chunk's bytes through DALI; "native" does not.
        io: The route for local files, as `HostReader` takes it.
        keep: How many chunks may be alive at once without new allocations.
        remote: Reads the files that are not local.
    """

    gds = POSIX

    def __init__(
        self, spec: BatchSpec, backend: str, io: str, keep: int, remote: RemoteReader | None = None
    ) -> None:
        self._spec = spec  # It owns the memory at `_constants`.
        self._constants = address_of(spec.constants)
        self._reader = HostReader(spec.sources, self._constants, io, remote)

        self._kernels = [_kernel_for(stage) for stage in spec.stages]
        """Owns the code at `_kernel_addresses`."""
        self._kernel_addresses = np.array([kernel.address for kernel in self._kernels], np.int64)
        self._operands: list[Array] = []
        """Owns the memory at `_param_addresses`, and all that those parameters point to."""
        params = [self._place(stage.params(self._place)) for stage in spec.stages]
        self._param_addresses = np.array(params, np.int64)

        self._copy_itemsizes = np.zeros(len(spec.stages), np.int64)
        """The size of an element for each stage that is a whole recipe and only copies; else 0."""
        for first, stop in pairwise(spec.tables.first_stage.tolist()):
            if stop == first + 1 and _is_copy(spec.stages[first]):
                self._copy_itemsizes[first] = element_size(spec.stages[first].target)
        self._byte_cost = 1 if any(isinstance(stage, Image) for stage in spec.stages) else 0.5
        """The time to read or to write a byte, as a share of the time to copy one."""

        self._carriers = [carrier_dtype(column.dtype) for column in spec.columns.values()]
        # A pool for each field, so that a small tensor that is kept does not pin a large one.
        self._field_pools = [BufferPool(keep) for _ in self._carriers]
        self._staging_pool, self._scratch_pool = BufferPool(keep), BufferPool(keep)
        self._uses_dali = backend == "dali"
        self._idle_transports = [Transport(None)] if self._uses_dali else []

    def _place(self, array: Array) -> int:
        """Keep a copy of an array for the kernels to read, and return its address."""
        self._operands.append(np.array(array, order="C"))
        return address_of(self._operands[-1])

    def load(self, plan: Plan, workers: Workers, stream: torch.cuda.Stream | None = None) -> Chunk:
        elements = plan.before[:, -1].tolist()
        buffers = map(BufferPool.take, self._field_pools, elements, self._carriers)
        arrays, addresses = zip(*buffers, strict=True)
        targets = plan.before * self._spec.itemsizes[:, None] + np.array(addresses)[:, None]
        routes = self._run(plan, targets, workers)
        return Chunk(_batches(self._spec.names, plan.outputs(), arrays), routes)

    def fill(self, steps: Iterable[tuple[Plan, Ints]], workers: Workers) -> dict[str, int]:
        routes = Counter[str]()
        for plan, targets in steps:
            routes.update(self._run(plan, targets, workers))
        return routes

    def _run(self, plan: Plan, targets: Ints, workers: Workers) -> dict[str, int]:
        """Write each batch of each field to its address, and return the bytes read, by route."""
        # Jobs hold only addresses. Until this returns, `owners` keeps the scratch memory and DALI's
        # copy alive, `fetched` the stored bytes, and the caller the targets.
        owners: list[object] = []
        scratch = 0
        if plan.scratch_bytes:
            scratch_memory, scratch = self._scratch_pool.take(plan.scratch_bytes, _BYTES)
            owners.append(scratch_memory)
        jobs, reading_jobs = plan.jobs(targets, self._constants, scratch)
        fetched = self._reader.fetch(
            plan.extents,
            partial(self._staging_pool.take, dtype=_BYTES),
            workers,
            pack=self._uses_dali,
            in_place=partial(self._in_place_targets, plan, jobs, reading_jobs),
        )
        transport = None
        if self._uses_dali and fetched.buffer is not None:
            transport = self._take_transport()
            delivered, address = transport.deliver(fetched.buffer)
            owners.append(delivered)
            fetched.move(address)
        jobs["source"][reading_jobs] = fetched.addresses

        effort = int((sum(fetched.routes.values()) + plan.output_bytes) * self._byte_cost)
        run_share = partial(
            _run_share, self._kernel_addresses, self._param_addresses, plan.first_job, jobs
        )
        refused_job = max(workers.split(run_share, effort))
        if transport is not None:  # Not after an error, which kills a DALI pipeline.
            self._idle_transports.append(transport)
        self._reader.finish(fetched)
        if refused_job >= 0:
            raise plan.bad_value(refused_job)
        return fetched.routes

    def _take_transport(self) -> Transport:
        """Return a transport that no other thread is using."""
        try:
            return self._idle_transports.pop()
        except IndexError:
            return Transport(None)

    def _in_place_targets(self, plan: Plan, jobs: Records, reading_jobs: Ints) -> Ints:
        """Return for each extent the address in its batch that it may be read straight to, or 0.

        That needs a job that would only copy the whole extent.
        """
        itemsizes = np.repeat(self._copy_itemsizes, np.diff(plan.first_job))
        is_copied = (jobs["count"] * itemsizes)[reading_jobs] == plan.extents["nbytes"]
        return np.where(is_copied, jobs["target"][reading_jobs], 0)

    def reserve(self, nbytes: int) -> tuple[object, int]:
        memory = np.empty(nbytes, np.uint8)
        return memory, address_of(memory)

    def free_bytes(self) -> int:
        return available_bytes()

    def close(self) -> None:
        """Do nothing: mappings and buffers go when the executor is dropped."""


def _kernel_for(stage: Stage) -> CFunction:
    """Return the compiled kernel that runs a stage.

    `Rows` has three kernels here, so that the usual cases compile quickly.
    """
    if _is_copy(stage):
        return _compile_variant(_COPY)
    if isinstance(stage, BoxCopy):
        return _compile_variant(_COPY._replace(kernel="box_copy"))
    if isinstance(stage, Rows):
        kernel = "gather" if stage.width else "convert"
        return _compile_variant(stage.variant._replace(kernel=kernel))
    if isinstance(stage, Image):
        return _compile_variant(stage.variant, has_mask=stage.masks)
    if isinstance(stage, Bins):
        return _compile_variant(stage.variant, **bins.kernel_constants(stage))
    return _compile_variant(stage.variant)


@cache
def _compile_variant(variant: Variant, **constants: int) -> CFunction:
    """Compile a kernel for these types, and for the other constants that its maker takes."""
    name = "_".join(map(str, (variant, *constants.values())))
    return compile_kernel(_KERNEL_MAKERS[variant.kernel](variant, **constants), name)


def _is_copy(stage: Stage) -> bool:
    """Return whether a stage changes no value and no order, and pads with zeros if at all."""
    plain = Rows(Element(stage.target), stage.target)
    return isinstance(stage, Rows) and replace(stage, count=None) == plain


@compiled
def _run_share(
    kernels: Ints, params: Ints, first_job: Ints, jobs: Records, share: int, shares: int
) -> int:
    """Run one share of every stage's jobs, and return the first job that is refused, or -1.

    `kernels` and `params` have an address for each stage. The stages of a recipe list the same
    frames in the same order, so a share needs no other's work.
    """
    for stage in range(len(kernels)):
        first, count = first_job[stage], first_job[stage + 1] - first_job[stage]
        start, stop = first + count * share // shares, first + count * (share + 1) // shares
        if start < stop:
            address = np.int64(jobs.ctypes.data) + start * jobs.itemsize
            refused = call(kernels[stage], (params[stage], address, stop - start))
            if refused >= 0:
                return int(start + refused)
    return -1


def _batches(names: list[str], outputs: list[Output], arrays: Iterable[Array]) -> Iterator[Batch]:
    """Return a chunk's batches, which are made a few at a time, and the first few now.

    A training step leaves the caches cold, so a batch made alone would take ten times as long. And
    hundreds made at once would set off the garbage collector.

    `arrays` hold the fields, which come first among the outputs. Planning has made the others.
    """
    contents = [*arrays, *(output.values for output in outputs if output.values is not None)]
    tensors_by_batch = zip(*map(_tensors, outputs, contents), strict=True)
    # Each is `dict(zip(names, tensors))`, with no Python code run for it.
    batches = map(dict, map(zip, repeat(names), tensors_by_batch))
    return _hand_over(_make_some(batches), batches)


def _make_some(batches: Iterator[Batch]) -> deque[Batch]:
    """Make the next few batches. A later one may be trained on, whatever the caller's mode now."""
    with torch.inference_mode(False):
        return deque(islice(batches, _BATCHES_AT_ONCE))


def _hand_over(ready: deque[Batch], later: Iterator[Batch]) -> Iterator[Batch]:
    """Yield the batches that are made and then the others, and keep none that has been yielded."""
    while ready:
        yield ready.popleft()
        ready = ready or _make_some(later)


def _tensors(output: Output, content: Array) -> Iterator[torch.Tensor]:
    """Return a tensor for each batch of one output, over its part of `content`.

    No memory is copied, but each has a storage and a version of its own. Each keeps `content`
    alive, and with it the lease of the pool's buffer.
    """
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
