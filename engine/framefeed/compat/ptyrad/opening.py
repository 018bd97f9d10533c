"""From the file, selection, permutation and shape in PtyRAD's parameters to a dataset."""

import errno
import importlib
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from framefeed import Crop, DataError, Dataset, Orient, Raw, open_frames
from framefeed.compat.ptyrad.loader import FIELD
from framefeed.loading.internal import (
    Shape,
    choose_member,
    format_of,
    hdf5,
    is_plain,
    stored_arrays,
)

_SCAN_AXES = (3, 4)
_EMPAD_GAP = 1024


class NotStreamableError(Exception):
    """Only PtyRAD itself can do what its text names."""


def open_scan(params: Mapping[str, Any]) -> Dataset:
    """The patterns that `init_params` describe, after `meas_permute` and `meas_reshape`."""
    side = params["meas_Npix"]
    expected = params["pos_N_scans"], side, side
    custom = params["meas_source"] == "custom"
    source = params["meas_params"] if custom else _source(params["meas_params"], expected)
    (array,) = stored_arrays(source, "meas_params")
    picks = _picks(array.shape, None if custom else params["meas_params"].get("selection"))
    kept = [axis for axis, pick in enumerate(picks) if isinstance(pick, slice)]
    # An array with no memory has NumPy check the permutation, and work out the shapes.
    outline = np.broadcast_to(np.uint8(0), array.shape)[picks]
    order = params.get("meas_permute") or range(outline.ndim)
    permuted = outline.transpose(order)
    found = permuted.reshape(params.get("meas_reshape") or permuted.shape).shape
    if found != expected:
        raise DataError(
            f"{array.name} has shape {array.shape}, and {found} after meas_permute and "
            f"meas_reshape, but pos_N_scans and meas_Npix call for {expected}."
        )
    axes = [kept[axis] for axis in order]
    if permuted.shape[-2:] == expected[1:]:
        return _by_axes(array, picks, axes)
    plain = is_plain(array)
    if not plain or axes != sorted(axes) or outline.shape != array.shape:
        raise NotStreamableError("a meas_reshape that cuts patterns out of this layout")
    return open_frames(array._replace(shape=expected))


def _source(meas_params: Mapping[str, Any], expected: Shape) -> Any:
    path, key = os.fspath(meas_params["path"]), meas_params.get("key")
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".npy":
        return f"{path}#0"  # As np.load, which ignores arrays that were appended.
    if suffix == ".raw":
        gap = meas_params.get("gap")
        return Raw(
            path,
            "float32",
            tuple((meas_params.get("shape") or expected)[1:]),
            header=meas_params.get("offset") or 0,
            gap=_EMPAD_GAP if gap is None else gap,
        )
    if suffix == ".zarr":
        return _zarr_array(path, key, meas_params.get("zarr_kwargs") or {})
    if os.path.isdir(path) or format_of(path) != "hdf5":
        kind = "MATLAB files older than 7.3" if suffix == ".mat" else f"{suffix} files"
        raise NotStreamableError(kind)
    return f"{path}#{key.replace('.', '/') if key else _only_scan(path, hdf5.members(path))}"


def _zarr_array(path: str, key: str | None, options: Mapping[str, Any]) -> Any:
    zarr = importlib.import_module("zarr")
    node = zarr.open(path, mode="r", path=(key or "").lstrip("/") or None, **options)
    if hasattr(node, "shape"):
        return node
    arrays = dict(_zarr_members(node, ""))
    return arrays[_only_scan(path, {name: array.shape for name, array in arrays.items()})]


def _zarr_members(group: Any, prefix: str) -> list[tuple[str, Any]]:
    members = [(prefix + name, array) for name, array in group.arrays()]
    for name, inner in group.groups():
        members += _zarr_members(inner, f"{prefix}{name}/")
    return members


def _only_scan(path: str, shapes: Mapping[str, Shape]) -> str:
    names = [name for name, shape in shapes.items() if len(shape) in _SCAN_AXES]
    if len(names) > 1:
        raise DataError(
            f"{path} holds several arrays that could be the scan: {', '.join(names[:30])}. Name "
            "one as the key in meas_params."
        )
    return choose_member(path, None, names or shapes)


def _picks(shape: Shape, selection: Any) -> tuple[Any, ...]:
    """An integer or a slice for every axis."""
    from ptyrad.io.hierarchy import _normalize_selection

    given = () if selection is None else _normalize_selection(selection)
    picks = list(given) if isinstance(given, tuple) else [given]
    at = picks.index(...) if ... in picks else len(picks)
    picks[at : at + 1] = []
    picks[at:at] = [slice(None)] * (len(shape) - len(picks))
    return tuple(picks)


def _by_axes(array: Any, picks: tuple[Any, ...], axes: list[int]) -> Dataset:
    """The patterns along the last two of the stored `axes`, counted along the others in order."""
    rank, (first, second) = len(array.shape), sorted(axes[-2:])
    rows, columns = (range(array.shape[axis])[picks[axis]] for axis in (first, second))
    if (first, second) not in ((rank - 2, rank - 1), (0, 1)):
        raise NotStreamableError("a meas_permute that takes patterns from the middle axes")
    if rows.step != 1 or columns.step != 1:
        raise NotStreamableError("a selection that skips pixels")
    dataset = open_frames(array, frame_ndim=2, frames_last=second != rank - 1)
    counting = [axis for axis in range(rank) if axis not in (first, second)]
    counts = [array.shape[axis] for axis in counting]
    frames = np.arange(math.prod(counts)).reshape(counts)[tuple(picks[axis] for axis in counting)]
    frames = frames.transpose([sorted(axes[:-2]).index(axis) for axis in axes[:-2]])
    window = Crop((rows.start, rows.stop, columns.start, columns.stop))
    return dataset.subset(frames.ravel()).transform(
        FIELD, window, Orient(transpose=axes[-1] == first)
    )
