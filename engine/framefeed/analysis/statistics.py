"""`statistics` of a field, in one streaming pass.

The pass itself (`read_in_order`, `host_batches`) also serves the statistics of atoms, the plots and
the stand-in for PtyRAD. The arithmetic is in `moments.py`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from framefeed.analysis.moments import PooledMoments, Statistics
from framefeed.base.dtypes import NARROW_FLOATS, Array
from framefeed.base.errors import DataError, check_bool, check_int
from framefeed.base.progress import progress_bar
from framefeed.datasets.atoms.absent import AbsenceMarker, absence_markers
from framefeed.datasets.columns import from_columns
from framefeed.datasets.dataset import Dataset, contents
from framefeed.devices.executor import Batch
from framefeed.loading.loader import Loader
from framefeed.ops import Cast
from framefeed.order.budget import Budget
from framefeed.plan.column import OWN_AXIS, Column

_BATCH_ELEMENTS = 1 << 18
_BUFFER_BYTES = 32 << 20  # Reading in order needs little ahead.
_VALUES = "values"
"""The key that a pass gives the field that it reads. Its markers are `marker0` and so on."""


def statistics(
    dataset: Dataset,
    field: str,
    *,
    axes: int | Sequence[int] | None = None,
    skip_nan: bool = False,
    progress: bool | None = None,
) -> Statistics:
    """Return the mean frame, standard deviation, minimum and maximum of a field, after its ops.

    The whole dataset is read once, on the CPU and whatever the rank, and the sums are in float64.
    Absent labels and DeePMD's virtual atoms are left out.

    Args:
        dataset: What `ff.open` or another opener returned.
        field: The name of one of its fields.
        axes: The axes of a frame to average over too, which the result then lacks. For values by
            channel of frames `(channel, y, x)`, give `(1, 2)` or `(-2, -1)`.
        skip_nan: Whether to leave out NaN, as `np.nanmean` does. An element that has no other
            values is NaN.
        progress: Whether to show a progress bar. By default, on terminals and in notebooks.

    Returns:
        An object with these members.

        - `mean`: over frames and `axes`, as a float64 or complex128 tensor with a frame's other
          axes. If the first axis varies, it is over all rows, and lacks that axis.
        - `std`: the deviation about that mean, element by element. It divides by the count.
        - `min`, `max`: floats, over all values, or over their magnitudes if they are complex. They
          are NaN if any value is, unless that is skipped.

    Raises:
        DataError: The field has no values, or varies in an axis that is neither the first nor
            among `axes`.
        ValueError: A frame has no such axis, or it is named twice.

    Example:
        >>> dataset = ff.open_frames({"x": np.array([[1.0, 10.0], [3.0, 10.0]])})
        >>> stats = ff.statistics(dataset, "x")
        >>> stats.mean.tolist(), stats.std.tolist(), stats.min, stats.max
        ([2.0, 10.0], [1.0, 0.0], 1.0, 10.0)
        >>> ff.statistics(dataset, "x", axes=0).mean.item()
        6.0
    """
    data = contents(dataset)
    column = data.column(field)
    averaged = _check_axes(axes, field, column.shape)
    skip_nan = check_bool("skip_nan", skip_nan)
    if column.shape[:1] == (None,):  # Its rows are packed, and then count as frames.
        shape, averaged = column.shape[1:], tuple(axis - 1 for axis in averaged if axis)
    else:
        shape = column.shape
    if any(side is None and axis not in averaged for axis, side in enumerate(shape)):
        varying = tuple(axis for axis, side in enumerate(column.shape) if side is None)
        raise DataError(
            f"Field {field!r} has no mean frame, because its shape varies: {column.shape}. To "
            f"average over those axes, pass axes={varying}."
        )
    markers = {
        f"marker{n}": marker for n, marker in enumerate(absence_markers(data.columns, field))
    }
    # Markers have a value for every frame, so beside them no frame can be left out.
    columns = {_VALUES: column if markers else _without_empty_runs(column)}
    columns |= {key: marker.column for key, marker in markers.items()}
    moments = PooledMoments(averaged, skip_nan)
    for batch in _read_columns(columns, f"Statistics of {field}", progress):
        values = _field_values(batch)
        present = _present_mask(batch, markers)
        rows = column.shape[0] if column.shape else None
        if rows and f"{_VALUES}_ptr" in batch:  # They were packed for another reason.
            values = values.reshape(len(values) // rows, rows, *values.shape[1:])
            present = None if present is None else present.reshape(-1, rows)
        if present is None or present.all():
            moments.add(values)
        elif present.ndim == 1:
            moments.add(values[present])
        else:
            moments.add(values, present)
    result = moments.result()
    if result is None:
        raise DataError(f"Field {field!r} has no values, so it has no statistics.")
    return result


def _check_axes(axes: Any, field: str, shape: tuple[int | None, ...]) -> tuple[int, ...]:
    """Return the user's `axes` of frames of this shape, counted from the first."""
    if axes is None:
        return ()
    given = [check_int("Each of axes", axis) for axis in (axes if np.ndim(axes) else [axes])]
    for axis in given:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"axes has {axis}, but a frame of {field!r} has {len(shape)} axes: {shape}. They "
                "count from 0, without the axis of the frames."
            )
    counted = tuple(axis % len(shape) for axis in given)
    if len(set(counted)) < len(counted):
        raise ValueError(f"axes names an axis twice: {tuple(given)}.")
    return counted


def _without_empty_runs(column: Column) -> Column:
    """Return a column without the frames that have no values, which may be almost all of a file's.

    That only saves time, so a column with an index stays as it is, unless it has no values.
    """
    shape_has_values = np.array([shape is not None and 0 not in shape for shape in column.shapes])
    run_has_values = shape_has_values[column.runs["shape"]]
    if not run_has_values.any():
        return replace(column, index=np.empty(0, np.int64))
    if run_has_values.all() or column.index is not None:
        return column
    starts = np.append(0, np.diff(column.starts)[run_has_values].cumsum())
    return replace(column, starts=starts, runs=column.runs[run_has_values])


def _present_mask(batch: Batch, markers: Mapping[str, AbsenceMarker]) -> Array | None:
    """Return which of a batch's values no marker calls absent, or None if there are no markers.

    The mask is over the values' first axis, or over their first two where frames are stacked and a
    marker has a value for each row.
    """
    offsets = batch.get(f"{_VALUES}_ptr")
    present = None
    for key, marker in markers.items():
        mask = batch[key].numpy() != marker.absent
        if offsets is not None and f"{key}_ptr" not in batch:  # A frame's mark covers its rows.
            mask = mask.repeat(offsets.diff().numpy())
        # Transposed, a mask over frames broadcasts against one over frames and rows.
        present = mask if present is None else (present.T & mask.T).T
    return present


def host_batches(
    dataset: Dataset, field: str, title: str, progress: bool | None
) -> Iterator[Array]:
    """Yield all of a field's frames in order, as NumPy arrays, or its rows if their number varies.

    `title` is that of the progress bar. Floats narrower than float32 come as float32.
    """
    columns = {_VALUES: contents(dataset).column(field)}
    return map(_field_values, _read_columns(columns, title, progress))


def _field_values(batch: Batch) -> Array:
    """Return a batch's values, less the padding that stands for scalars that some frames lack."""
    return batch[_VALUES][batch.get(f"{_VALUES}_mask", slice(None))].numpy()


def _read_columns(
    columns: Mapping[str, Column], title: str, progress: bool | None
) -> Iterator[Batch]:
    """Yield batches of these columns in order, packed if the frames of `_VALUES` differ."""
    to_read = {}
    for key, column in columns.items():
        if column.dtype in NARROW_FLOATS:
            column = column.with_op(Cast(torch.float32), title)
        # Each is packed with offsets of its own, and keeps its values as they are.
        to_read[key] = replace(column, axis=OWN_AXIS, shift_by=None)
    values = columns[_VALUES]
    largest = max(math.prod(shape or ()) for shape in values.shapes)
    batch_size = max(4, _BATCH_ELEMENTS // max(largest, 1))
    collate = "pack" if len(values.shapes) > 1 else "stack"
    if None in values.shape[1:]:  # Such frames cannot share a batch.
        batch_size = 1
    return read_in_order(from_columns(to_read, title), batch_size, title, progress, collate=collate)


def read_in_order(
    dataset: Dataset, batch_size: int | Budget, title: str, progress: bool | None, **options: Any
) -> Iterator[Batch]:
    """Yield every frame in order, on the CPU and whatever the rank, under a progress bar.

    `title` is the bar's, and `options` are further arguments of the `Loader`.
    """
    options |= {"rank": 0, "world_size": 1, "device": "cpu", "buffer_bytes": _BUFFER_BYTES}
    with (
        Loader(dataset, batch_size, **options) as loader,
        progress_bar(title, len(dataset), progress) as advance,
    ):
        for batch in loader:
            yield batch
            advance(len(batch["frame_index"]))
