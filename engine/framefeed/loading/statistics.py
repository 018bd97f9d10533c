"""Statistics of a field, in one streaming pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from framefeed.base.dtypes import NARROW_FLOATS, Array, Shape
from framefeed.base.errors import DataError
from framefeed.base.progress import progress_bar
from framefeed.datasets.dataset import Dataset, contents
from framefeed.jit.compiling import compiled
from framefeed.loading.loader import Loader
from framefeed.ops import Cast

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

    Where the first axis varies, the mean and deviation are over all rows. By default a progress
    bar is shown on terminals and in notebooks.
    """
    column = contents(dataset).column(field)
    rows = column.shape[:1] == (None,)
    shape = tuple(side for side in column.shape[rows:] if side is not None)
    if len(shape) + rows != len(column.shape):
        raise DataError(
            f"Field {field!r} has no mean frame, because its shape varies: {column.shape}."
        )
    moments = Moments(shape)
    for values in host_batches(dataset, field, f"Statistics of {field}", progress):
        moments.add(values)
    if not moments.count:
        raise DataError(f"Field {field!r} has no values, so it has no statistics.")
    return moments.result()


class Moments:
    """Running sums in float64, over frames of one shape."""

    def __init__(self, shape: Shape) -> None:
        self.count, self._shape = 0, shape
        self._low, self._high, self._complex = np.inf, -np.inf, False

    def add(self, frames: Array) -> None:
        if not frames.size:
            return
        values = np.ascontiguousarray(frames).reshape(-1, math.prod(self._shape))
        self._complex = values.dtype.kind == "c"
        extremes = abs(values) if self._complex else values
        self._low = np.minimum(self._low, float(extremes.min()))
        self._high = np.maximum(self._high, float(extremes.max()))
        parts = values.view(values.real.dtype)
        if not self.count:
            # Deviations from the first frame stay accurate where the mean dwarfs the spread.
            self._centre = np.nan_to_num(parts[0].astype(np.float64), posinf=0, neginf=0)
            self._sums, self._squares = np.zeros((2, len(self._centre)))
        _add_deviations(parts, self._centre, self._sums, self._squares)
        self.count += len(values)

    def result(self) -> Statistics:
        with np.errstate(invalid="ignore", over="ignore"):
            shift = self._sums / self.count
            mean = self._centre + shift
            variance = np.maximum(self._squares / self.count - shift**2, 0)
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
    data = contents(dataset)
    column = replace(data.column(field), axis="", shift_by=None)
    if column.dtype in NARROW_FLOATS:
        column = column.transformed(Cast(torch.float32), field)
    largest = max((math.prod(shape) for shape in column.shapes if shape is not None), default=1)
    alone = Dataset(replace(data, source={"values": column}))
    collate = "pack" if len(column.shapes) > 1 else "stack"
    size = max(4, _BATCH_ELEMENTS // max(largest, 1))
    with (
        Loader(
            alone,
            size,
            rank=0,
            world_size=1,
            device="cpu",
            collate=collate,
            buffer_bytes=_BUFFER_BYTES,
        ) as loader,
        progress_bar(label, len(dataset), progress) as advance,
    ):
        for batch in loader:
            yield batch["values"][batch.get("values_mask", slice(None))].numpy()
            advance(len(batch["frame_index"]))
