"""Statistics of a field, in one streaming pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from framefeed.datasets.dataset import Dataset, contents
from framefeed.elements import COMPLEX, NARROW_FLOATS, Array
from framefeed.errors import DataError
from framefeed.loader import Loader
from framefeed.ops import Cast
from framefeed.progress import progress_bar

_BATCH_ELEMENTS = 1 << 18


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
    is_complex = column.dtype in COMPLEX
    mean = np.zeros(math.prod(shape), np.complex128 if is_complex else np.float64)
    squares, count, low, high = np.zeros(len(mean)), 0, np.inf, -np.inf
    for values in _values(dataset, field, progress):
        if not values.size:
            continue
        values = values.reshape(-1, len(mean))
        # Deviations from the running mean stay accurate where the mean dwarfs the spread.
        with np.errstate(invalid="ignore", over="ignore"):
            if not count:
                mean += values.mean(axis=0, dtype=mean.dtype)
            centre = np.nan_to_num(mean, nan=0, posinf=0, neginf=0)
            deviations = values - centre
            count, total = count + len(values), deviations.sum(axis=0)
            squares += (
                np.einsum("ij,ij->j", deviations, deviations.conj()).real - abs(total) ** 2 / count
            )
            mean += total / count
        extremes = abs(values) if is_complex else values
        low, high = np.minimum(low, float(extremes.min())), np.maximum(high, float(extremes.max()))
    if not count:
        raise DataError(f"Field {field!r} has no values, so it has no statistics.")
    std = np.sqrt(np.maximum(squares, 0) / count)
    return Statistics(
        torch.from_numpy(mean.reshape(shape)),
        torch.from_numpy(std.reshape(shape)),
        float(low),
        float(high),
    )


def _values(dataset: Dataset, field: str, progress: bool | None) -> Iterator[Array]:
    data = contents(dataset)
    column = replace(data.column(field), axis="", shift_by=None)
    if column.dtype in NARROW_FLOATS:
        column = column.transformed(Cast(torch.float32), field)
    largest = max((math.prod(shape) for shape in column.shapes if shape is not None), default=1)
    alone = Dataset(replace(data, source={"values": column}))
    size = max(4, _BATCH_ELEMENTS // max(largest, 1))
    with (
        Loader(alone, size, rank=0, world_size=1, device="cpu", collate="pack") as loader,
        progress_bar(f"Statistics of {field}", len(dataset), progress) as advance,
    ):
        for batch in loader:
            yield batch["values"][batch.get("values_mask", slice(None))].numpy()
            advance(len(batch["frame_index"]))
