"""`framefeed doctor`: what is installed, what "auto" picks, and whether the GPU gets it right."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import framefeed as ff
from framefeed.cli.output import say, say_json, table
from framefeed.loading.internal import diagnose


def doctor(path: Path | None, as_json: bool) -> int:
    """Print the report for `path`, or the current folder. The exit code is 1 if a check failed."""
    report = diagnose(Path.cwd() if path is None else path)
    report["versions"] = {"framefeed": ff.__version__, **report["versions"]}
    if as_json:
        say_json(report)
    else:
        say(*_lines(report))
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
