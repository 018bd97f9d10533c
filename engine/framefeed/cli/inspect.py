"""`framefeed inspect`: what is in a dataset."""

from pathlib import Path
from typing import Any

import numpy as np

from framefeed.cli.opening import files_of, open_path
from framefeed.cli.output import amount, say, say_json, table
from framefeed.datasets.dataset import contents
from framefeed.datasets.detect import layout_of
from framefeed.jit.records import CONSTANTS
from framefeed.ops.stages import Random
from framefeed.plan.column import Column

_LAYOUTS = {"frames": "array frames", "deepmd": "DeePMD systems", "folder": "feature folder"}
_PARTS_SHOWN = 10


def inspect(path: str, frame_ndim: int | None, plot: Path | None, as_json: bool) -> int:
    dataset = open_path(path, frame_ndim)
    files = files_of(dataset)
    report: dict[str, Any] = {
        "path": path,
        "layout": layout_of(path),
        "frames": len(dataset),
        "files": len(files),
        "file_bytes": sum(file.size for file in files),
        "type_map": dataset.type_map,
        "fields": {name: _field(column) for name, column in contents(dataset).columns.items()},
        "parts": [{"name": name, "frames": stop - start} for name, start, stop in dataset.parts],
    }
    if plot is not None:
        from framefeed.cli.plot import draw

        draw(dataset, plot)
        report["plot"] = str(plot)
    if as_json:
        say_json(report)
    else:
        say(*_lines(report))
    return 0


def _field(column: Column) -> dict[str, Any]:
    frames, runs = np.diff(column.starts), column.runs
    stored = runs["source"] != CONSTANTS
    lengths = [shape[0] for shape in column.shapes if shape]
    absent = np.array([shape is None for shape in column.shapes])[runs["shape"]]
    firsts = (column.recipes[recipe][0] for recipe in np.unique(runs["recipe"][stored]).tolist())
    elements = {stage.source for stage in firsts if not isinstance(stage, Random)}
    return {
        "dtype": column.dtype,
        "stored_as": sorted(e.name + " (byte-swapped)" * e.swapped for e in elements),
        "shape": list(column.shape),
        "lengths": [min(lengths), max(lengths)] if lengths else None,
        "stored_bytes": int(frames[stored] @ runs["nbytes"][stored]),
        "missing_from": int(frames[absent].sum()),
    }


def _lines(report: dict[str, Any]) -> list[str]:
    rows = [("field", "type", "frame shape", "stored as", "size", "")]
    for name, field in report["fields"].items():
        sides = ["*" if side is None else str(side) for side in field["shape"]]
        if sides[:1] == ["*"]:
            sides[0] = "{} to {}".format(*field["lengths"])
        missing = f"missing from {field['missing_from']:,} frames" if field["missing_from"] else ""
        size = amount(field["stored_bytes"]) if field["stored_bytes"] else ""
        rows.append(
            (
                name,
                field["dtype"],
                f"({', '.join(sides)})",
                ", ".join(field["stored_as"]),
                size,
                missing,
            )
        )
    lines = [
        f"{report['path']}: {_LAYOUTS[report['layout']]}",
        f"{report['frames']:,} frames; {amount(report['file_bytes'])} in {report['files']:,} "
        "file(s)",
        *([f"Atom types: {' '.join(report['type_map'])}"] if report["type_map"] else []),
        "",
        *table(rows),
    ]
    parts = report["parts"]
    if len(parts) > 1:
        shown = [
            ("part", "frames"),
            *((p["name"], f"{p['frames']:,}") for p in parts[:_PARTS_SHOWN]),
        ]
        lines += ["", *table(shown)]
        if len(parts) > _PARTS_SHOWN:
            lines.append(f"  and {len(parts) - _PARTS_SHOWN:,} more; --json lists them all")
    shape = report["fields"].get("frames", {}).get("shape", ())
    if report["layout"] == "frames" and len(shape) > 2:
        lines += [
            "",
            "If this is a scan of 2-D patterns, add --frame-ndim 2 (frame_ndim=2 in Python).",
        ]
    if "plot" in report:
        lines += ["", f"Drew {report['plot']}"]
    return lines
