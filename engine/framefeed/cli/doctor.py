"""`framefeed doctor`: what is installed, what "auto" picks, and whether the GPU gets it right."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import framefeed as ff
from framefeed.cli.arguments import Json
from framefeed.cli.output import show, table
from framefeed.loading.internal import diagnose


def doctor(
    path: Annotated[
        Path | None, typer.Argument(help="Data whose GPUDirect Storage support to explain.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Show versions, device and route; on a GPU, test every kernel."""
    report = diagnose(Path.cwd() if path is None else path)
    report["versions"] = {"framefeed": ff.__version__, **report["versions"]}
    show(report, _lines(report), as_json)
    return 0 if report["ok"] else 1


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield "Versions"
    yield from table((name, found or "not installed") for name, found in report["versions"].items())
    yield "Chosen"
    yield from table((key, report[key]) for key in ("device", "backend", "upload", "route"))
    yield f"GPUDirect Storage for {report['path']} ({report['file_system']})"
    yield f"  reads: {report['gds']}"
    if report["file_read"]:
        yield f"  tried on: {report['file_read']}"
    for finding in report["findings"]:
        yield f"  {finding['cause']}"
        yield f"    Fix: {finding['fix']}"
    yield "Checks against the CPU"
    rows = [
        (check["name"], f"FAILED: {check['failure']}" if check["failure"] else "ok")
        for check in report["checks"]
    ]
    yield from table(rows) if rows else ["  none, as there is no GPU"]
