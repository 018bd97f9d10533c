"""Statistics of a field, in one streaming pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import NARROW_FLOATS, Array, Shape
from framefeed.base.errors import DataError
from framefeed.base.progress import progress_bar
from framefeed.datasets.columns import from_columns
from framefeed.datasets.dataset import Dataset, contents
from framefeed.devices.executor import Batch
from framefeed.jit.compiling import compiled
from framefeed.loading.loader import Loader
from framefeed.loading.presence import markers, without_empty_runs
from framefeed.ops import Cast
from framefeed.order.budget import Budget
from framefeed.plan.column import Column

_BATCH_ELEMENTS = 1 << 18
_BUFFER_BYTES = 32 << 20  # Reading in order needs little ahead.
_PIECE = 1024


@dataclass(frozen=True)
class Statistics:
    mean: torch.Tensor
    """Over frames, in float64 or complex128, with the shape of a frame."""
    std: torch.Tensor
    """About that mean, element by element, dividing by the count."""
    min: float
    max: float
    """Of all values, or of their magnitudes if they are complex."""


def statistics(dataset: Dataset, field: str, *, progress: bool | None = None) -> Statistics:
    """The mean frame, standard deviation, minimum and maximum of a field, after its ops.

    Absent labels and virtual atoms are left out. Where the first axis varies, the mean and
    deviation are over all rows. By default a progress bar is shown on terminals and notebooks.
    """
    data = contents(dataset)
    column = data.column(field)
    rows = column.shape[:1] == (None,)
    shape = tuple(side for side in column.shape[rows:] if side is not None)
    if len(shape) + rows != len(column.shape):
        raise DataError(
            f"Field {field!r} has no mean frame, because its shape varies: {column.shape}."
        )
    moments = Moments(shape)
    marked = list(markers(data, field))
    columns = [column, *(c for c, _ in marked)] if marked else [without_empty_runs(column)]
    for batch in _batches(columns, f"Statistics of {field}", progress):
        values, present = _values(batch), _present(batch, [gap for _, gap in marked])
        if present is None or present.all():
            moments.add(values)
        elif present.ndim == 1:
            moments.add(values[present])
        else:
            moments.add(values, present)
    if not moments.count:
        raise DataError(f"Field {field!r} has no values, so it has no statistics.")
    return moments.result()


def _present(batch: Batch, gaps: list[int]) -> Array | None:
    """A mask over the values' first axis, or over their first two if stacked rows differ."""
    present = None
    for number, gap in enumerate(gaps, 1):
        mask = batch[str(number)].numpy() != gap
        if "0_ptr" in batch and f"{number}_ptr" not in batch:
            mask = mask.repeat(batch["0_ptr"].diff().numpy())
        present = mask if present is None else (present.T & mask.T).T
    return present


class Moments:
    """Running sums in float64, over frames of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.count, self._shape = 0, shape
        self._low, self._high, self._complex = np.inf, -np.inf, False

    def add(self, frames: Array, present: Array | None = None) -> None:
        """`present` is a mask over the frames and their rows. By default all values count."""
        if not frames.size or (present is not None and not present.any()):
            return
        values = np.ascontiguousarray(frames).reshape(-1, math.prod(self._shape))
        self._complex = values.dtype.kind == "c"
        counted = values if present is None else frames[present]
        extremes = abs(counted) if self._complex else counted
        self._low = np.minimum(self._low, float(extremes.min()))
        self._high = np.maximum(self._high, float(extremes.max()))
        parts = values.view(values.real.dtype)
        if not self.count:
            self._centre, self._sums, self._squares, self._counts = np.zeros((4, parts.shape[1]))
        mask = None if present is None else present.repeat(parts.size // present.size, axis=1)
        if len(fresh := np.flatnonzero(self._counts == 0)):
            # Deviations from the first value stay accurate where the mean dwarfs the spread.
            first = parts[0 if mask is None else mask.argmax(axis=0)[fresh], fresh]
            self._centre[fresh] = np.nan_to_num(first.astype(np.float64), posinf=0, neginf=0)
        if mask is not None:
            parts = np.where(mask, parts, self._centre)
        _add_deviations(parts, self._centre, self._sums, self._squares)
        self._counts += len(values) if mask is None else mask.sum(axis=0)
        self.count += len(values)

    def result(self) -> Statistics:
        with np.errstate(invalid="ignore", over="ignore"):
            shift = self._sums / self._counts
            mean = self._centre + shift
            variance = np.maximum(self._squares / self._counts - shift**2, 0)
        if self._complex:
            mean, variance = mean.view(np.complex128), variance[::2] + variance[1::2]
        frames = (torch.from_numpy(x.reshape(self._shape)) for x in (mean, np.sqrt(variance)))
        return Statistics(next(frames), next(frames), float(self._low), float(self._high))


@compiled
def _add_deviations(values: Array, centre: Array, sums: Array, squares: Array) -> None:
    # A piece of every frame at a time, so that the sums stay in the nearest cache.
    for start in range(0, len(centre), _PIECE):
        piece = slice(start, start + _PIECE)
        middle, first, second = centre[piece], sums[piece], squares[piece]
        for frame in range(len(values)):
            row = values[frame][piece]
            for i in range(len(row)):
                deviation = row[i] - middle[i]
                first[i] += deviation
                second[i] += deviation * deviation


def host_batches(
    dataset: Dataset, field: str, label: str, progress: bool | None
) -> Iterator[Array]:
    """All of a field's frames, or rows where their number varies, in order."""
    return map(_values, _batches([contents(dataset).column(field)], label, progress))


def _values(batch: Batch) -> Array:
    return batch["0"][batch.get("0_mask", slice(None))].numpy()


def _batches(columns: list[Column], label: str, progress: bool | None) -> Iterator[Batch]:
    """These columns under their numbers, packed if the first one's frames differ."""
    named = {}
    for number, column in enumerate(columns):
        if column.dtype in NARROW_FLOATS:
            column = column.transformed(Cast(torch.float32), label)
        named[str(number)] = replace(column, axis="", shift_by=None)
    shapes = columns[0].shapes
    largest = max(math.prod(shape or ()) for shape in shapes)
    frames = max(4, _BATCH_ELEMENTS // max(largest, 1))
    collate = "pack" if len(shapes) > 1 else "stack"
    return one_pass(from_columns(named, label), frames, label, progress, collate=collate)


def one_pass(
    dataset: Dataset, size: int | Budget, label: str, progress: bool | None, **options: Any
) -> Iterator[Batch]:
    """Every frame in order, on the CPU and on any rank, under a progress bar."""
    options |= {"rank": 0, "world_size": 1, "device": "cpu", "buffer_bytes": _BUFFER_BYTES}
    with (
        Loader(dataset, size, **options) as loader,
        progress_bar(label, len(dataset), progress) as advance,
    ):
        for batch in loader:
            yield batch
            advance(len(batch["frame_index"]))
