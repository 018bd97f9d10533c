"""`framefeed inspect`: what is in a dataset."""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from framefeed import DataError, Dataset
from framefeed.analysis.atom_summary import summarise_atoms
from framefeed.analysis.inspection import (
    container_members,
    dataset_files,
    describe_blocks,
    describe_storage,
)
from framefeed.cli.arguments import Data, FrameNdim, FramesLast, Json, axis_options, open_path
from framefeed.cli.output import complain, format_size, show, table
from framefeed.cli.plot import draw, picture_path
from framefeed.datasets.atoms.registry import atom_paths
from framefeed.datasets.columns import dataset_columns
from framefeed.datasets.open import detect_layout
from framefeed.formats.arrays import NoDefaultError
from framefeed.formats.resolve import expand_location

_LAYOUTS = {"frames": "array frames", "deepmd": "DeePMD systems", "folder": "feature folder"}
_PARTS_SHOWN = 10
_MEMBERS_SHOWN = 20
_FIELD_HEADINGS = "field", "type", "frame shape", "stored as", "size", ""
_LABEL_HEADINGS = "label", "type", "shape", "frames that have it", ""
_BLOCK_HEADINGS = "field", "block shape", "codecs", "stored", "compression"


def inspect(
    path: Data,
    frame_ndim: FrameNdim = None,
    frames_last: FramesLast = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the data to a .png, .pdf or .svg.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Show the layout, frames, fields, types and sizes."""
    report: dict[str, Any] = {"path": path, "layout": detect_layout(path)}
    try:
        dataset = open_path(path, axis_options(frame_ndim, frames_last))
    except NoDefaultError as error:
        if plot is not None:
            raise
        report["no_default"] = str(error)
    else:
        report |= _describe_dataset(dataset)
        if report["layout"] == "atoms":
            report |= summarise_atoms(path, dataset)
        if plot is not None:
            plot = picture_path(plot, _inputs(path, report["layout"], dataset))
            draw(dataset, plot)
            report["plot"] = str(plot)
    report["members"] = _describe_members(path) if report["layout"] == "frames" else []
    show(report, _lines(report), as_json)
    return 0


def _inputs(path: str, layout: str, dataset: Dataset) -> Iterator[str]:
    """Yield the files that were named or hold frames. Other inputs have no picture's suffix."""
    yield from (match for match, _ in expand_location(path))
    yield from atom_paths(path) if layout == "atoms" else []
    yield from (file.name for file in dataset_files(dataset))


def _describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the part of the report that every layout has."""
    files, columns = dataset_files(dataset), dataset_columns(dataset)
    return {
        "frames": len(dataset),
        "scan_shape": list(dataset.scan_shape or ()),
        "files": len(files),
        "file_bytes": sum(file.size for file in files),
        "type_map": dataset.type_map,
        "fields": {name: describe_storage(column) for name, column in columns.items()},
        "blocks": [
            {"field": name, **blocks}
            for name, column in columns.items()
            for blocks in describe_blocks(column)
        ],
        "parts": [{"name": name, "frames": stop - start} for name, start, stop in dataset.parts],
    }


def _describe_members(path: str) -> list[dict[str, Any]]:
    """Return the selector and shape of each array in the file."""
    try:
        shapes = container_members(path)
    except DataError as error:  # The member that was asked for can be sound, and another not.
        complain("warning", error)
        return []
    return [{"selector": f"#{name}", "shape": list(shape)} for name, shape in shapes.items()]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield the report in words."""
    is_atoms = report["layout"] == "atoms"
    kind = f"atoms in {', '.join(report['formats'])}" if is_atoms else _LAYOUTS[report["layout"]]
    yield f"{report['path']}: {kind}"
    if "no_default" in report:
        yield from _member_lines(report)
        yield ""
        yield report["no_default"]
        return
    yield from _atom_lines(report) if is_atoms else _field_lines(report)
    if report["blocks"]:
        yield ""
        yield from table([_BLOCK_HEADINGS, *map(_block_row, report["blocks"])])
    parts = [(part["name"], f"{part['frames']:,}") for part in report["parts"]]
    yield from _short_table(("part", "frames"), parts, _PARTS_SHOWN)
    yield from _member_lines(report)
    shape = report["fields"].get("frames", {}).get("shape", ())
    if report["layout"] == "frames" and len(shape) > 2:
        yield ""
        yield "If this is a scan of 2-D patterns, add --frame-ndim 2 (frame_ndim=2 in Python)."
        yield "For windows in time or boxes of a volume, use ff.open_patches."
    if "plot" in report:
        yield ""
        yield f"Drew {report['plot']}"


def _member_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield a table of the file's largest arrays, since the data is nearly always among those."""
    members = sorted(report["members"], key=lambda member: -math.prod(member["shape"]))
    rows = [(member["selector"], str(tuple(member["shape"]))) for member in members]
    yield from _short_table(("member", "shape"), rows, _MEMBERS_SHOWN)


def _field_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield the counts and the table of fields, for every layout but atomistic files."""
    frames = f"{report['frames']:,} frames"
    if len(report["scan_shape"]) > 1:
        frames += f", a scan of {' x '.join(map(str, report['scan_shape']))}"
    yield f"{frames}; {format_size(report['file_bytes'])} in {report['files']:,} file(s)"
    if report["type_map"]:
        yield f"Atom types: {' '.join(report['type_map'])}"
    yield ""
    rows = [_field_row(name, field) for name, field in report["fields"].items()]
    yield from table([_FIELD_HEADINGS, *rows])


def _field_row(name: str, field: dict[str, Any]) -> tuple[str, ...]:
    """Return a field's cells under `_FIELD_HEADINGS`."""
    sides = ["*" if side is None else str(side) for side in field["shape"]]
    if sides[:1] == ["*"]:
        least, most = field["lengths"]
        sides[0] = f"{least} to {most}"
    missing = f"missing from {field['missing_from']:,} frames" if field["missing_from"] else ""
    size = format_size(field["stored_bytes"]) if field["stored_bytes"] else ""
    shape, stored_as = f"({', '.join(sides)})", ", ".join(field["stored_as"])
    return name, field["dtype"], shape, stored_as, size, missing


def _atom_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield the counts, elements, units and labels of atomistic files."""
    atoms, frames = report["atoms"], report["frames"]
    sizes = f"{atoms['least']:,}"
    if atoms["most"] != atoms["least"]:
        sizes += f" to {atoms['most']:,}"
    yield (
        f"{frames:,} frames of {sizes} atoms, {atoms['total']:,} in all; "
        f"{format_size(report['file_bytes'])} as arrays"
    )
    # A NUL stands in for each space at which no line may break.
    elements = ", ".join(f"{symbol}\0{count:,}" for symbol, count in report["elements"].items())
    for line in textwrap.wrap(f"Elements: {elements}", 100, subsequent_indent="  "):
        yield line.replace("\0", " ")
    yield f"Units: {report['units'] or 'as in the files; the format does not fix them'}"
    if report["texts"]:
        yield f"Text values: {', '.join(report['texts'])}"
    yield ""
    rows = [
        _label_row(name, label, report["fields"].get(name), frames)
        for name, label in report["labels"].items()
    ]
    yield from table([_LABEL_HEADINGS, *rows]) if rows else ["There are no labels."]


def _label_row(
    name: str, label: dict[str, Any], field: dict[str, Any] | None, frames: int
) -> tuple[str, ...]:
    """Return a label's cells under `_LABEL_HEADINGS`. It has no `field` if its shape varies."""
    present = "all" if label["frames"] == frames else f"{label['frames']:,}"
    if field is None:
        return name, "", "varies", present, "only through fields="
    sides = ["atoms", *field["shape"][1:]] if label["per_atom"] else field["shape"]
    origin = "" if label["keys"] == [name] else f"from {', '.join(label['keys'])}"
    return name, field["dtype"], f"({', '.join(map(str, sides))})", present, origin


def _block_row(blocks: dict[str, Any]) -> tuple[str, ...]:
    """Return the cells of one kind of block under `_BLOCK_HEADINGS`."""
    stored, codecs = blocks["stored_bytes"], ", ".join(blocks["codecs"]) or "none"
    ratio = f"{blocks['decoded_bytes'] / stored:,.1f} to 1" if stored else "nothing written"
    return blocks["field"], str(tuple(blocks["shape"])), codecs, format_size(stored), ratio


def _short_table(
    headings: tuple[str, str], rows: list[tuple[str, str]], most: int
) -> Iterator[str]:
    """Yield a blank line and a table of the first `most` rows; for a single row, nothing."""
    if len(rows) > 1:
        yield ""
        yield from table([headings, *rows[:most]])
    if len(rows) > most:
        yield f"  and {len(rows) - most:,} more; --json lists them all"
