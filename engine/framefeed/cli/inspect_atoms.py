"""The lines that `framefeed inspect` has for atomistic files."""

import textwrap
from typing import Any

from framefeed.cli.output import amount, table

_LABEL_HEADINGS = "label", "type", "shape", "frames that have it", ""


def atom_lines(report: dict[str, Any]) -> list[str]:
    atoms, frames = report["atoms"], report["frames"]
    sizes = " to ".join(dict.fromkeys(f"{atoms[end]:,}" for end in ("least", "most")))
    elements = ", ".join(f"{symbol}\0{count:,}" for symbol, count in report["elements"].items())
    wrapped = textwrap.wrap(f"Elements: {elements}", 100, subsequent_indent="  ")
    lines = [
        f"{frames:,} frames of {sizes} atoms, {atoms['total']:,} in all; "
        f"{amount(report['file_bytes'])} as arrays",
        *(line.replace("\0", " ") for line in wrapped),
        f"Units: {report['units'] or 'as in the files; the format does not fix them'}",
        *([f"Text values: {', '.join(report['texts'])}"] if report["texts"] else []),
        "",
    ]
    rows = [
        _label_row(name, label, report["fields"].get(name), frames)
        for name, label in report["labels"].items()
    ]
    return lines + (table([_LABEL_HEADINGS, *rows]) if rows else ["There are no labels."])


def _label_row(
    name: str, label: dict[str, Any], field: dict[str, Any] | None, frames: int
) -> tuple[str, ...]:
    having = "all" if label["frames"] == frames else f"{label['frames']:,}"
    if field is None:
        return name, "", "varies", having, "only through fields="
    sides = ["atoms", *field["shape"][1:]] if label["per_atom"] else field["shape"]
    origin = "" if label["keys"] == [name] else f"from {', '.join(label['keys'])}"
    return name, field["dtype"], f"({', '.join(map(str, sides))})", having, origin
