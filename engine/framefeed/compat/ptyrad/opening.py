"""From the file, selection, permutation and shape in PtyRAD's parameters to a dataset."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from framefeed import Crop, DataError, Dataset, Orient, open_frames
from framefeed.compat.ptyrad.files import NotStreamableError, file_arrays
from framefeed.compat.ptyrad.loader import FIELD
from framefeed.loading.internal import Shape, is_plain, stored_arrays


def open_scan(params: Mapping[str, Any]) -> Dataset:
    """The patterns that `init_params` describe, after `meas_permute` and `meas_reshape`."""
    side = params["meas_Npix"]
    expected = params["pos_N_scans"], side, side
    custom = params["meas_source"] == "custom"
    meas_params, order = params["meas_params"], params.get("meas_permute")
    arrays = (
        stored_arrays(meas_params, "meas_params") if custom else file_arrays(meas_params, expected)
    )
    array, shape = arrays[0], _joined_shape(arrays, len(order or ()))
    picks = _picks(shape, None if custom else meas_params.get("selection"))
    kept = [axis for axis, pick in enumerate(picks) if isinstance(pick, slice)]
    # An array with no memory has NumPy check the permutation, and work out the shapes.
    outline = np.broadcast_to(np.uint8(0), shape)[picks]
    order = order or np.roll(range(outline.ndim), -2 * array.frames_last).tolist()
    permuted = outline.transpose(order)
    found = permuted.reshape(params.get("meas_reshape") or permuted.shape).shape
    if found != expected:
        raise DataError(
            f"{array.name} has shape {shape}, and {found} after meas_permute and "
            f"meas_reshape, but pos_N_scans and meas_Npix call for {expected}."
        )
    axes = [kept[axis] for axis in order]
    if permuted.shape[-2:] == expected[1:]:
        return _by_axes(arrays, shape, picks, axes)
    plain = is_plain(array) and array.shape == shape
    if not plain or axes != sorted(axes) or outline.shape != shape:
        raise NotStreamableError("a meas_reshape that cuts patterns out of this layout")
    return open_frames(array._replace(shape=expected), frame_ndim=2, frames_last={FIELD: False})


def _joined_shape(arrays: list[Any], axes_permuted: int) -> Shape:
    """Patterns that are stored in one row get the scan's axes if the permutation counts on them."""
    first, *others = arrays
    if not others and len(first.shape) != 3:
        return tuple(first.shape)
    scan, frames = first.scan_shape or (), sum(array.shape[0] for array in arrays)
    fits = len(scan) + 2 == axes_permuted and math.prod(scan) == frames
    return *(scan if fits else [frames]), *first.shape[1:]


def _picks(shape: Shape, selection: Any) -> tuple[Any, ...]:
    """An integer or a slice for every axis."""
    from ptyrad.io.hierarchy import _normalize_selection

    given = () if selection is None else _normalize_selection(selection)
    picks = list(given) if isinstance(given, tuple) else [given]
    at = picks.index(...) if ... in picks else len(picks)
    picks[at : at + 1] = []
    picks[at:at] = [slice(None)] * (len(shape) - len(picks))
    return tuple(picks)


def _by_axes(arrays: list[Any], shape: Shape, picks: tuple[Any, ...], axes: list[int]) -> Dataset:
    """The patterns along the last two of the stored `axes`, counted along the others in order."""
    rank, (first, second) = len(shape), sorted(axes[-2:])
    rows, columns = (range(shape[axis])[picks[axis]] for axis in (first, second))
    if (first, second) not in ((rank - 2, rank - 1), (0, 1)):
        raise NotStreamableError("a meas_permute that takes patterns from the middle axes")
    if rows.step != 1 or columns.step != 1:
        raise NotStreamableError("a selection that skips pixels")
    last = second != rank - 1
    if last and (arrays[0].shape != shape or arrays[0].gap):
        raise NotStreamableError("a meas_permute that takes patterns across stored images")
    dataset = open_frames(arrays, frame_ndim=2, frames_last={FIELD: last})
    counting = [axis for axis in range(rank) if axis not in (first, second)]
    counts = [shape[axis] for axis in counting]
    frames = np.arange(math.prod(counts)).reshape(counts)[tuple(picks[axis] for axis in counting)]
    frames = frames.transpose([sorted(axes[:-2]).index(axis) for axis in axes[:-2]])
    window = Crop((rows.start, rows.stop, columns.start, columns.stop))
    return dataset.subset(frames.ravel()).transform(
        FIELD, window, Orient(transpose=axes[-1] == first)
    )
