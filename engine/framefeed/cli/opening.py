"""Opening the path that a command was given."""

import framefeed as ff
from framefeed import Dataset
from framefeed.loading.internal import columns_of, layout_of


def open_path(path: str, frame_ndim: int | None) -> Dataset:
    if frame_ndim is None:
        return ff.open(path)
    if (layout := layout_of(path)) != "frames":
        raise ValueError(f"--frame-ndim is for array files, but {path} holds {layout} data.")
    return ff.open(path, frame_ndim=frame_ndim)


def packing_all(dataset: Dataset) -> dict[str, str]:
    """A `collate` under which any frames can share a batch, if only their first axes differ."""
    columns = columns_of(dataset)
    return {name: "pack" for name, column in columns.items() if len(column.shapes) > 1}
