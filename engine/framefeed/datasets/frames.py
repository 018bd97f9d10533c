"""Datasets of frames in arrays and array files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framefeed.base.errors import DataError
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.fields import open_fields
from framefeed.read import paths


def open_frames(
    source: Any,
    *,
    frame_ndim: int | Mapping[str, int | None] | None = None,
    frames_last: bool | Mapping[str, bool] = False,
    stored_dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open arrays as frames, reading only their headers.

    `source` is a path, a glob, an `ff.Raw`, an `ff.Ragged`, an array, anything with `shape`,
    `dtype` and array indexing, a list of these (joined end to end), or a dict of field name to any
    of these. The lone field is called `frames`. `file.npz#member` and `file.h5#/path` address a
    member.

    Axis 0 counts frames, or the last axis with `frames_last`. If `frame_ndim` says how many axes
    one frame has, all the others count frames, in C order. `stored_dtype` names a type that was
    saved as void. Each of these may be a dict by field. `storage_options` are for buckets.

    A detector's file says for itself what a frame is, and the options overrule it. Since False is
    the default of `frames_last`, it overrules a file only in a dict: `{"frames": False}`.
    """
    sources = source if isinstance(source, Mapping) else {"frames": source}
    if not sources:
        raise ValueError("open_frames needs at least one field.")
    with paths.opening(storage_options):
        fields = open_fields(
            sources, frame_ndim=frame_ndim, frames_last=frames_last, stored_dtype=stored_dtype
        )
    first_name, first = next(iter(fields.items()))
    for name, field in fields.items():
        if len(field) != len(first):
            raise DataError(
                f"Field {name!r} ({field.label}) has {len(field):,} frames, but "
                f"{first_name!r} ({first.label}) has {len(first):,}. If several axes count "
                "frames, set frame_ndim."
            )
    columns = {name: field.columns[name] for name, field in fields.items()}
    scans = {field.scan_shape for field in fields.values()} - {None}
    scan_shape = scans.pop() if len(scans) == 1 else None
    return Dataset(replace(first, source=columns, scan_shape=scan_shape))
