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
import time
from pathlib import Path
from typing import NamedTuple

from framefeed.base.optional import installed
from framefeed.devices.cuda.device import device_count

ROOT = Path(__file__).parents[1]
_DOCTOR = (
    "import pathlib, sys; from framefeed.cli.doctor import doctor; "
    "sys.exit(doctor(pathlib.Path(sys.argv[1]), False))"
)
_MOST_LINES = 150


class Section(NamedTuple):
    title: str
    command: list[str]
    seconds: int
    obstacle: str = ""
    """Why it cannot run here."""


def sections(folder, on_gpu):
    """Their limits add up to less than eight minutes."""
    python, no_gpu = sys.executable, "" if on_gpu else "there is no GPU"
    doctor = [python, "-c", _DOCTOR, str(folder)]

    def needs(*modules):
        missing = [name for name in modules if not installed(name)]
        return no_gpu or (f"{' and '.join(missing)} must be installed" if missing else "")

    def measure(name):
        return [python, "-m", "bench.gpu_measure", name, str(folder)]

    tests = [python, "-m", "pytest", "-q", "-m", "gpu and not hosts", "--maxfail=20", "--tb=line"]
    tests += ["-n", "auto", "--maxprocesses", "6"] if installed("xdist") else []
    sanitizer = shutil.which("compute-sanitizer")
    # Without torch's cache each tensor is an allocation, whose bounds the sanitizer knows.
    checked = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", str(sanitizer), "--error-exitcode", "1"]
    checked += ["--report-api-errors", "no", *doctor]
    no_sanitizer = no_gpu or ("" if sanitizer else "compute-sanitizer is not on the PATH")
    return [
        Section("Doctor", doctor, 70),
        Section("GPU tests", tests, 150, needs("pytest", "hypothesis")),
        Section("compute-sanitizer", checked, 50, no_sanitizer),
        Section("Kernels", measure("kernels"), 60, no_gpu),
        Section("End to end", measure("streaming"), 80, no_gpu),
        Section("Direct against pinned reads", measure("crossover"), 50, needs("kvikio")),
    ]


def run(section):
    """The verdict and the output."""
    if section.obstacle:
        return f"not run: {section.obstacle}", ""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            section.command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = process.wait(section.seconds)
            verdict = f"FAILED with exit code {code}" if code else "finished"
        except subprocess.TimeoutExpired:
            verdict = f"FAILED to finish in {section.seconds} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return verdict, "\n".join(log.read().splitlines()[-_MOST_LINES:])


def check(planned, report):
    """Run the sections, rewriting the report after each. Returns whether none failed."""
    parts, good = [f"# framefeed GPU check\n\n{time.strftime('%Y-%m-%d %H:%M %Z')}\n"], True
    for section in planned:
        began = time.perf_counter()
        verdict, output = run(section)
        took = "" if section.obstacle else f" ({time.perf_counter() - began:.0f} s)"
        print(f"{section.title}: {verdict}{took}", flush=True)
        parts.append(f"## {section.title}\n\n{verdict}{took}\n")
        parts += [f"```\n{output}\n```\n"] if output else []
        report.write_text("\n".join(parts))
        good &= not verdict.startswith("FAILED")
    return good


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=ROOT, help="where 1 GiB of data may be put")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    options, on_gpu = parser.parse_args(arguments), device_count() > 0
    with tempfile.TemporaryDirectory(prefix="gpu-report.", dir=options.folder.resolve()) as folder:
        good = check(sections(folder, on_gpu), options.report)
    print(f"The report is in {options.report}." + ("" if on_gpu else " No GPU was found."))
    return 0 if good and on_gpu else 1


if __name__ == "__main__":
    sys.exit(main())
