"""Opening the path that a command was given."""

from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.detect import layout_of
from framefeed.datasets.detect import open as open_any
from framefeed.datasets.frames import open_frames
from framefeed.read.stores import File


def open_path(path: str, frame_ndim: int | None) -> Dataset:
    if frame_ndim is None:
        return open_any(path)
    if (layout := layout_of(path)) != "frames":
        raise ValueError(f"--frame-ndim is for array files, but {path} holds {layout} data.")
    return open_frames(path, frame_ndim=frame_ndim)


def files_of(dataset: Dataset) -> list[File]:
    """The files that hold a dataset's frames, whether they are read by extent or decoded."""
    files: dict[File, None] = {}
    for column in contents(dataset).columns.values():
        for source in column.sources:
            holder: object = source
            for step in ("whole", "array", "holder", "file"):
                holder = getattr(holder, step, holder)
            if isinstance(holder, File):
                files[holder] = None
    return list(files)


def packing_all(dataset: Dataset) -> dict[str, str]:
    """A `collate` under which any frames can share a batch, if only their first axes differ."""
    columns = contents(dataset).columns
    return {name: "pack" for name, column in columns.items() if len(column.shapes) > 1}
