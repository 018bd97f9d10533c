"""`framefeed inspect`: what is in a dataset."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from framefeed import DataError, Dataset
from framefeed.cli.arguments import Data, FrameNdim, Json, open_path
from framefeed.cli.inspect_atoms import atom_lines
from framefeed.cli.output import amount, say, show, table
from framefeed.cli.plot import draw
from framefeed.loading.internal import NoDefaultError, columns_of, inspection, layout_of

_LAYOUTS = {"frames": "array frames", "deepmd": "DeePMD systems", "folder": "feature folder"}
_PARTS_SHOWN = 10
_MEMBERS_SHOWN = 20
_FIELD_HEADINGS = "field", "type", "frame shape", "stored as", "size", ""
_BLOCK_HEADINGS = "field", "block shape", "codecs", "stored", "compression"


def inspect(
    path: Data,
    frame_ndim: FrameNdim = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the data to a .png, .pdf or .svg.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Show the layout, frames, fields, types and sizes."""
    report: dict[str, Any] = {"path": path, "layout": layout_of(path)}
    try:
        dataset = open_path(path, frame_ndim)
    except NoDefaultError as error:
        if plot is not None:
            raise
        report["no_default"] = str(error)
    else:
        report |= _contents(dataset)
        if report["layout"] == "atoms":
            report |= inspection.summary(path, dataset)
        if plot is not None:
            draw(dataset, plot)
            report["plot"] = str(plot)
    report["members"] = _members(path) if report["layout"] == "frames" else []
    show(report, _lines(report), as_json)
    return 0


def _contents(dataset: Dataset) -> dict[str, Any]:
    files, columns = inspection.files_of(dataset), columns_of(dataset)
    return {
        "frames": len(dataset),
        "scan_shape": list(dataset.scan_shape or ()),
        "files": len(files),
        "file_bytes": sum(file.size for file in files),
        "type_map": dataset.type_map,
        "fields": {name: inspection.storage_of(column) for name, column in columns.items()},
        "blocks": [
            {"field": name, **blocks}
            for name, column in columns.items()
            for blocks in inspection.blocks_of(column)
        ],
        "parts": [{"name": name, "frames": stop - start} for name, start, stop in dataset.parts],
    }


def _members(path: str) -> list[dict[str, Any]]:
    try:
        shapes = inspection.members_at(path)
    except DataError as error:  # The member that was asked for can be sound, and another not.
        say(f"warning: {error}", error=True)
        return []
    return [{"selector": f"#{name}", "shape": list(shape)} for name, shape in shapes.items()]


def _lines(report: dict[str, Any]) -> list[str]:
    is_atoms = report["layout"] == "atoms"
    kind = f"atoms in {', '.join(report['formats'])}" if is_atoms else _LAYOUTS[report["layout"]]
    title = f"{report['path']}: {kind}"
    # The data is nearly always among the largest members.
    members = sorted(report["members"], key=lambda member: -math.prod(member["shape"]))
    rows = [(member["selector"], str(tuple(member["shape"]))) for member in members]
    listed = _several(("member", "shape"), rows, _MEMBERS_SHOWN)
    if "no_default" in report:
        return [title, *listed, "", report["no_default"]]
    parts = [(part["name"], f"{part['frames']:,}") for part in report["parts"]]
    lines = [title, *(atom_lines(report) if is_atoms else _field_lines(report))]
    if report["blocks"]:
        lines += ["", *table([_BLOCK_HEADINGS, *map(_block_row, report["blocks"])])]
    lines += [*_several(("part", "frames"), parts, _PARTS_SHOWN), *listed]
    shape = report["fields"].get("frames", {}).get("shape", ())
    if report["layout"] == "frames" and len(shape) > 2:
        lines += [
            "",
            "If this is a scan of 2-D patterns, add --frame-ndim 2 (frame_ndim=2 in Python).",
        ]
    if "plot" in report:
        lines += ["", f"Drew {report['plot']}"]
    return lines


def _field_lines(report: dict[str, Any]) -> list[str]:
    scan = " x ".join(map(str, report["scan_shape"]))
    return [
        f"{report['frames']:,} frames{f', a scan of {scan}' * (len(report['scan_shape']) > 1)}; "
        f"{amount(report['file_bytes'])} in {report['files']:,} file(s)",
        *([f"Atom types: {' '.join(report['type_map'])}"] if report["type_map"] else []),
        "",
        *table([_FIELD_HEADINGS, *(_field_row(*item) for item in report["fields"].items())]),
    ]


def _field_row(name: str, field: dict[str, Any]) -> tuple[str, ...]:
    sides = ["*" if side is None else str(side) for side in field["shape"]]
    if sides[:1] == ["*"]:
        sides[0] = "{} to {}".format(*field["lengths"])
    missing = f"missing from {field['missing_from']:,} frames" if field["missing_from"] else ""
    size = amount(field["stored_bytes"]) if field["stored_bytes"] else ""
    shape, stored_as = f"({', '.join(sides)})", ", ".join(field["stored_as"])
    return name, field["dtype"], shape, stored_as, size, missing


def _block_row(blocks: dict[str, Any]) -> tuple[str, ...]:
    stored, codecs = blocks["stored_bytes"], ", ".join(blocks["codecs"]) or "none"
    ratio = f"{blocks['decoded_bytes'] / stored:,.1f} to 1" if stored else "nothing written"
    return blocks["field"], str(tuple(blocks["shape"])), codecs, amount(stored), ratio


def _several(headings: tuple[str, str], rows: list[tuple[str, str]], most: int) -> list[str]:
    """A table of the first rows, unless there is only one."""
    more = [f"  and {len(rows) - most:,} more; --json lists them all"] * (len(rows) > most)
    return ["", *table([headings, *rows[:most]]), *more] if len(rows) > 1 else []
