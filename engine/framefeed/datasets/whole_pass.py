"""Reading every frame once, in order and with no loader: for `Dataset.filter` and `read`."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints, Shape, element_size, torch_dtype
from framefeed.base.errors import DataError
from framefeed.base.machine import default_threads
from framefeed.base.memory import require_memory
from framefeed.base.redaction import quoted
from framefeed.base.tasks import Task
from framefeed.base.threads import temporary_workers
from framefeed.datasets.contents import Contents
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.devices.executor import Batch
from framefeed.jit.records import PACK, STACK
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.column import Column, index_type, row_count
from framefeed.plan.spec import FRAME_INDEX, BatchSpec, companion_key
from framefeed.routes.remote import RemoteReader

_BATCH_FRAMES = 1024  # Enough to hide the cost of a call, and few enough for a model to take.
_FIRST_CHUNK_FRAMES, _MOST_CHUNK_FRAMES = 64, 1 << 14
_CHUNK_BYTES = 24 << 20
_CHUNKS_ALIVE = 3  # The one in use, and two that are loading.


class _Loaded(NamedTuple):
    """A chunk's batches, and how many frames like its own would make one of `_CHUNK_BYTES`."""

    batches: Iterator[Batch]
    fitting_frames: int


def kept_frames(data: Contents, keep: Callable[[Batch], Any]) -> Ints:
    """Return the ascending frames for which `keep`, given packed batches, gives true."""
    if not callable(keep):
        raise TypeError(
            f"filter takes a function of a batch, not {quoted(keep):.80}. For a mask, use subset."
        )
    kept = [np.empty(0, index_type(len(data)))]
    with closing(_all_batches(BatchSpec(data.columns, "pack"), len(data))) as batches:
        for batch in batches:
            frames = batch[FRAME_INDEX].numpy().astype(kept[0].dtype)  # `keep` may edit the batch.
            kept.append(frames[_one_bool_each(keep(batch), len(frames))])
    return np.sort(np.concatenate(kept), kind="stable")


def _one_bool_each(answer: Any, frames: int) -> Array:
    """Return what `keep` gave as a flat NumPy array, if it is a bool for each frame."""
    if isinstance(answer, torch.Tensor):
        is_bool = answer.dtype == torch.bool
    else:
        answer = np.ma.asarray(answer)
        is_bool = answer.dtype == np.bool_ and not np.ma.is_masked(answer)
    if not is_bool:
        raise TypeError(
            f"keep must return a bool for each frame, such as batch['y'] > 0, but it gave "
            f"{answer.dtype}: {quoted(answer):.80}."
        )
    shape = tuple(answer.shape)
    if shape[:1] != (frames,) or math.prod(shape) != frames:
        raise ValueError(
            f"keep must return one bool for each of the batch's {frames:,} frames, but it gave the "
            f"shape {shape}. Fields with an axis are packed: atom_ptr or <field>_ptr says which "
            "rows are whose."
        )
    return np.asarray(answer.cpu() if isinstance(answer, torch.Tensor) else answer).reshape(frames)


def read_field(data: Contents, name: str) -> torch.Tensor:
    """Return a field of every frame, or the offsets or mask that packing adds under that name."""
    for field, column in data.columns.items():
        if name not in data.columns and name == companion_key(field, column, PACK) and column.shape:
            return torch.from_numpy(np.append(0, column.rows(np.arange(len(column))).cumsum()))
        if name not in data.columns and name == f"{field}_mask" and None in column.shapes:
            return torch.from_numpy(column.present())
    return read_column(data.column(name), name)


def read_column(column: Column, name: str) -> torch.Tensor:
    """Return all of a column's frames: stacked if they have one shape, and otherwise packed."""
    counts = np.bincount(column.runs["shape"], column.frames_by_run(), len(column.shapes))
    used = {shape: int(count) for shape, count in zip(column.shapes, counts, strict=True) if count}
    shapes = [shape for shape in used if shape is not None]
    tails = {_tail(shape) for shape in shapes}
    if len(tails) > 1:
        other = next(shape for shape in shapes if _tail(shape) != _tail(shapes[0]))
        raise DataError(
            f"Field {name!r} has frames of shape {shapes[0]} and {other}, but only the first axis "
            "may differ within one tensor. Read a subset of one shape, or use ff.Pad or ff.Crop."
        )
    frame_shape = shapes[0] if shapes else tuple(axis or 0 for axis in column.shape)
    # The column decides, and not the frames that are left, so that all its subsets agree.
    if column.shape and (column.shape[0] is None or None in column.shapes):
        shape = (sum(row_count(shape) * count for shape, count in used.items()), *frame_shape[1:])
    else:
        shape = (len(column), *frame_shape)
    require_memory(math.prod(shape) * element_size(column.dtype), f"Reading field {name!r}")
    values = torch.empty(shape, dtype=torch_dtype(column.dtype), device="cpu")
    unfilled = values.view(-1)
    with closing(_all_batches(BatchSpec({name: column}, {name: "pack"}), len(column))) as batches:
        for batch in batches:
            count = batch[name].numel()
            unfilled[:count] = batch[name].view(-1)
            unfilled = unfilled[count:]
    return values


def _tail(shape: Shape) -> Shape | None:
    """Return what frames must have in common to be packed. A scalar does not go with a vector."""
    return shape[1:] if shape else None


def _all_batches(spec: BatchSpec, total: int) -> Generator[Batch, None, None]:
    """Yield batches that hold each frame once, while threads load the next ones.

    They are in order, unless some frames differ too much in shape to share a batch.
    """
    remote = RemoteReader()
    executor = CpuExecutor(spec, "native", "auto", _CHUNKS_ALIVE + 1, remote)
    kinds = _kinds_by_run(spec)

    def load(frames: range) -> _Loaded:
        plan = Plan(spec, _request(np.arange(frames.start, frames.stop), kinds))
        nbytes = plan.output_bytes + plan.scratch_bytes + int(plan.extents["nbytes"].sum())
        fitting = max(len(frames) * _CHUNK_BYTES // max(nbytes, 1), 1)
        if len(frames) <= 2 * fitting:
            return _Loaded(executor.load(plan, workers).batches, fitting)
        # These frames are larger than those before, so each piece is loaded when it is needed.
        pieces = (frames[first : first + fitting] for first in range(0, len(frames), fitting))
        return _Loaded(chain.from_iterable(load(piece).batches for piece in pieces), fitting)

    # Closing the pool first ends the waits for a server, which would hold up the workers' end.
    with temporary_workers(default_threads()) as workers, closing(remote.pool):
        loading: list[Task[_Loaded]] = []
        start, count = 0, _FIRST_CHUNK_FRAMES
        while start < total or loading:
            while start < total and len(loading) < _CHUNKS_ALIVE:
                frames = range(start, min(start + count, total))
                loading.append(Task(partial(load, frames), workers))
                start = frames.stop
            batches, fitting = loading.pop(0).result()
            count = min(fitting, _MOST_CHUNK_FRAMES)
            yield from batches
            del batches  # Its memory is free while the next chunk is waited for.


def _kinds_by_run(spec: BatchSpec) -> list[tuple[Column, Ints]]:
    """Return each column whose frames cannot all share a batch, with a number for each run.

    Frames can share one if they have the same number.
    """
    found = []
    for name, column in spec.columns.items():
        numbers: dict[Shape | None, int] = {}
        by_shape = np.zeros(len(column.shapes), np.int64)  # A missing value goes with any.
        for place, shape in enumerate(column.shapes):
            if shape is not None:
                kind = shape if spec.modes[name] == STACK else _tail(shape)
                by_shape[place] = numbers.setdefault(kind, len(numbers))
        if len(numbers) > 1:
            found.append((column, by_shape[column.runs["shape"]]))
    return found


def _request(frames: Ints, kinds: list[tuple[Column, Ints]]) -> Request:
    """Cut frames into batches, each of frames that can share one."""
    firsts = np.arange(0, len(frames), _BATCH_FRAMES)
    if kinds:
        numbers = np.array([by_run[column.find_runs(frames)] for column, by_run in kinds])
        order = np.lexsort(numbers)
        changes = np.flatnonzero(np.diff(numbers[:, order]).any(axis=0)) + 1
        frames, firsts = frames[order], np.union1d(firsts, changes)
    return Request(frames, np.append(firsts, len(frames)))
