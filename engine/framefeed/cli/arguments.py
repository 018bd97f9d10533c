"""The arguments that commands share, and opening the data that they name."""

from typing import Annotated

import typer

import framefeed as ff
from framefeed import Dataset
from framefeed.loading.internal import columns_of, layout_of

Data = Annotated[
    str,
    typer.Argument(
        metavar="PATH", help="A file, file#member, a glob in quotes, a directory, or an address."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
FrameNdim = Annotated[
    int | None,
    typer.Option(min=0, help="The axes of one frame in an array file: 2 for a 4-D scan."),
]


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
