"""`ff.open_frames`: datasets of the frames in arrays and array files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from framefeed.base.errors import DataError
from framefeed.base.unstated import UNSTATED_FALSE
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.fields import open_fields
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.pairing import common_axes, require_row_for_each_atom
from framefeed.storage import paths


def open_frames(
    source: Any,
    *,
    frame_ndim: int | Mapping[str, int | None] | None = None,
    frames_last: bool | Mapping[str, bool] = UNSTATED_FALSE,
    stored_dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open arrays and scans as a dataset of frames, reading only their headers.

    A *source* is one of these:

    - A path or a bucket's URL. `file.npz#member` and `file.h5#/path` select one array of a file.
    - A glob. Its matches come in numeric order, so `f2` is before `f10`. See
      docs/formats.md#the-order-of-files.
    - An array, a tensor, or anything with `shape`, `dtype` and array indexing. See
      docs/formats.md#arrays-in-memory.
    - An `ff.Raw` or an `ff.Ragged`.
    - A list of these, which are joined end to end in NumPy's common type. Only the first axis of a
      frame may vary between them.

    An array with `scale_factor`, `add_offset`, `_FillValue` or `missing_value` gives the values
    that these describe. See docs/ops.md#packed-and-missing-values.

    `frame_ndim`, `frames_last` and `stored_dtype` may each be a dict by field. They overrule a file
    that says what a frame is, as a detector's does. docs/scans.md follows a scan into training.

    Args:
        source: A source, whose field is called `frames`; or a dict from field name to source, in
            which all must have equally many frames, counted along axes that agree.
        frame_ndim: The number of axes in one frame. All others count frames, in C order. By
            default one axis counts.
        frames_last: Whether the counting axes come last. A file that leaves this in doubt needs
            True or False. To overrule one that says that its frames are last, give False in a
            dict: `{"frames": False}`.
        stored_dtype: The type of values that NumPy saved as void, such as `torch.bfloat16`.
        storage_options: The settings and keys for a bucket. See docs/bucket-access.md#credentials.

    Returns:
        A `Dataset` with a part for each array of its first field.

    Raises:
        DataError: A file is damaged, or the arrays do not go together.
        FileNotFoundError: A path does not exist.

    Example:
        >>> np.save("scan.npy", np.zeros((4, 5, 16, 16), np.uint16))
        >>> scan = ff.open_frames("scan.npy", frame_ndim=2)
        >>> len(scan), scan.scan_shape, scan.fields["frames"].shape
        (20, (4, 5), (16, 16))
        >>> list(ff.open_frames({"image": "scan.npy", "label": np.arange(4)}).fields)
        ['image', 'label']
    """
    sources = source if isinstance(source, Mapping) else {"frames": source}
    if not sources:
        raise ValueError("open_frames needs at least one field.")
    stated = None if frames_last is UNSTATED_FALSE else frames_last
    with paths.storage_session(storage_options):
        fields = open_fields(
            sources, frame_ndim=frame_ndim, frames_last=stated, stored_dtype=stored_dtype
        )
    first_name, first = next(iter(fields.items()))
    # The first field with several counting axes is the one that the others are held to.
    model = next((name for name in fields if fields[name].counting_axes.shapes), first_name)
    for name, field in fields.items():
        if len(field) != len(first):
            raise DataError(
                f"Field {name!r} ({field.description}) has {len(field):,} frames, but "
                f"{first_name!r} ({first.description}) has {len(first):,}. If several axes count "
                "frames, set frame_ndim."
            )
    columns = {name: field.columns[name] for name, field in fields.items()}
    scans = {field.scan_shape for field in fields.values()} - {None}
    scan_shape = scans.pop() if len(scans) == 1 else None
    order = FileOrder.side_by_side([field.file_order for field in fields.values()])
    data = replace(
        first,
        given_columns=columns,
        scan_shape=scan_shape,
        file_order=order,
        counting_axes=fields[model].counting_axes,
        matches={name: field.matches.get(name, ()) for name, field in fields.items()},
    )
    for name, field in fields.items():
        common_axes(fields[model], repr(model), field, name)
        require_row_for_each_atom(data, name, columns[name], field.description)
    return Dataset(data)
