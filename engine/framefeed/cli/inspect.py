"""`framefeed inspect`: what is in a dataset."""

from pathlib import Path
from typing import Any

from framefeed.cli.opening import open_path
from framefeed.cli.output import amount, say, say_json, table
from framefeed.loading.internal import columns_of, files_of, layout_of, storage_of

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
        "fields": {name: storage_of(column) for name, column in columns_of(dataset).items()},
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
