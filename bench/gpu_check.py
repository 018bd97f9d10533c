"""The first run on a GPU, as one command: checks, then measurements, in one report.

Each section is a process with a time limit, so a crash or a hang costs only that section.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from framefeed.base.optional import installed
from framefeed.devices.cuda.device import device_count

ROOT = Path(__file__).parents[1]
LEAST_BYTES = 256 << 20
"""A smaller file is read too soon to time."""
_MOST_LINES, _MOST_ENTRIES = 150, 10_000


class Section(NamedTuple):
    title: str
    command: list[str]
    seconds: int
    obstacle: str = ""
    """Why it cannot run here."""


def sections(folder, data, large_file, on_gpu):
    """Their limits leave half a minute of the nine for starting."""
    python, no_gpu = sys.executable, "" if on_gpu else "there is no GPU"
    doctor = [python, "-m", "framefeed", "doctor", str(data)]

    def needs(*modules):
        missing = [name for name in modules if not installed(name)]
        return no_gpu or (f"{' and '.join(missing)} must be installed" if missing else "")

    def measure(name, path=large_file):
        return [python, "-m", "bench.gpu_measure", name, str(path)]

    marks = "gpu and not hosts" + " and not extras" * bool(needs("nvidia.dali", "kvikio"))
    tests = [python, "-m", "pytest", "-q", "-m", marks, "--maxfail=20", "--tb=short"]
    tests += ["--continue-on-collection-errors"]  # Some modules need the `formats` extra.
    tests += ["-n", "auto", "--maxprocesses", "12"] if installed("xdist") else []
    sanitizer = shutil.which("compute-sanitizer")
    # Without torch's cache each tensor is an allocation, whose bounds the sanitizer knows.
    checked = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", str(sanitizer), "--error-exitcode", "1"]
    checked += ["--report-api-errors", "no", *doctor]
    no_sanitizer = no_gpu or ("" if sanitizer else "compute-sanitizer is not on the PATH")
    return [
        Section("Doctor", doctor, 60),
        Section("Kernels", measure("kernels", folder), 45, no_gpu),
        Section("Neighbour lists", measure("neighbors", folder), 40, no_gpu),
        Section("Cold, end to end", measure("cold"), 50, no_gpu),
        Section("Direct against pinned reads", measure("crossover"), 40, needs("kvikio")),
        Section("Warm, end to end", measure("warm"), 35, no_gpu),
        Section("Beside a training step", measure("training"), 30, no_gpu),
        Section("Graph capture", measure("capture"), 20, no_gpu),
        Section("compute-sanitizer", checked, 40, no_sanitizer),
        Section("GPU tests", tests, 150, needs("pytest", "hypothesis")),
    ]


def run(section):
    """Print the section's output as it comes. Returns the verdict and the last of the output."""
    if section.obstacle:
        return f"not run: {section.obstacle}", ""
    process = subprocess.Popen(
        section.command,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    lines = deque(maxlen=_MOST_LINES)
    relay = threading.Thread(target=_relay, args=(process.stdout, lines), daemon=True)
    relay.start()
    try:
        code = process.wait(section.seconds)
        verdict = f"FAILED with exit code {code}" if code else "finished"
    except subprocess.TimeoutExpired:
        verdict = f"FAILED to finish in {section.seconds} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    relay.join(2)  # A process that is stuck in the driver does not die, and keeps its pipe open.
    return verdict, "\n".join(lines)


def _relay(output, lines):
    with output:
        for line in output:
            lines.append(line.rstrip())
            print(f"  {lines[-1]}", flush=True)


def check(planned, report, preface=""):
    """Run the sections, rewriting the report after each. Returns whether none failed."""
    parts = [f"# framefeed GPU check\n\n{time.strftime('%Y-%m-%d %H:%M %Z')}. {preface}\n"]
    good = True
    for section in planned:
        print(section.title, flush=True)
        began = time.perf_counter()
        verdict, output = run(section)
        took = "" if section.obstacle else f" ({time.perf_counter() - began:.0f} s)"
        print(f"  {verdict}{took}", flush=True)
        parts.append(f"## {section.title}\n\n{verdict}{took}\n")
        parts += [f"```\n{output}\n```\n"] if output else []
        report.write_text("\n".join(parts))
        good &= not verdict.startswith("FAILED")
    return good


def file_to_read(data, folder, nbytes=1 << 30):
    """The largest file at `data`, if it is large enough to time. Else one made in `folder`."""
    entries = [data, *islice(data.rglob("*"), _MOST_ENTRIES)] if data else []
    sizes = {path: path.stat().st_size for path in entries if path.is_file()}
    if max(sizes.values(), default=0) >= LEAST_BYTES:
        return max(sizes, key=sizes.get)
    block = np.random.default_rng(0).integers(0, 256, 10_000_019, np.uint8)
    np.save(path := folder / "frames.npy", np.resize(block, nbytes))
    return path


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a file or folder of yours; it is only read")
    parser.add_argument("--folder", type=Path, default=ROOT, help="where 1.2 GB may be written")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    options, on_gpu = parser.parse_args(arguments), device_count() > 0
    for path in filter(None, (options.data, options.folder, options.report.parent)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    data = options.data and options.data.resolve()
    with tempfile.TemporaryDirectory(prefix="gpu-report.", dir=options.folder.resolve()) as folder:
        large_file = file_to_read(data, Path(folder)) if on_gpu else folder
        preface = f"Reads are timed on {large_file}." if on_gpu else "No GPU was found."
        print(preface, flush=True)
        planned = sections(folder, data or large_file, large_file, on_gpu)
        good = check(planned, options.report, preface)
    print(f"The report is in {options.report}.")
    return 0 if good and on_gpu else 1


if __name__ == "__main__":
    sys.exit(main())
