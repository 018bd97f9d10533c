"""MACE's real trainer from its start to its first step: made-up crystals of 6 to 24 atoms, 6 Å.

Each run is a new process of `mace_run_train` or `framefeed mace`, with the same arguments: fitted
E0s, batch 32, 5% of the frames for validation, and a tiny model. Its time includes the imports,
building the model, and MACE's first validation, which is the model's work and the same in both.
Memory is the peak of the resident set, and anonymous memory the largest of a sample every 10 ms.
Both must report the same statistics, and the same loss in validation and in the first step.
Compiled code is cached, as after any earlier run. Each figure is of one run, and the larger file is
ten copies of the smaller.
"""

import json
import logging
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.atoms.lattices import write_crystals
from bench.hosts import ROOT, hosts_python

FRAMES = 50_000
ARGUMENTS = [
    *("--name=run", "--E0s=average", "--r_max=6", "--batch_size=32", "--valid_fraction=0.05"),
    *("--hidden_irreps=4x0e", "--max_ell=1", "--correlation=1", "--num_interactions=1"),
    *("--radial_MLP=[8]", "--valid_batch_size=32"),
]


class Start(NamedTuple):
    seconds: float
    validation_seconds: float
    peak_megabytes: float
    anonymous_megabytes: float
    results: list[float]


def status_bytes(process, key):
    """Return a size from the kernel's status of a process, or 0 if that has ended."""
    _, found, rest = Path(f"/proc/{process}/status").read_text().partition(f"{key}:")
    return int(rest.split()[0]) * 1024 if found else 0


def run_to_first_step(module):
    """Runs where MACE is installed: a command, which is ended after its first step."""

    def on_log(record):
        if str(record.msg).startswith("Started training"):  # The command has done its own imports.
            end_at_first_step(sys.modules["mace.tools.train"])
        return True

    logging.getLogger().addFilter(on_log)
    runpy.run_module(module, run_name="__main__")


def end_at_first_step(trainer):
    """Have MACE's training module save its times and results after one step, and exit."""
    take_step, evaluate, results, times = trainer.take_step, trainer.evaluate, [], []

    def validate(**options):
        loss, metrics = evaluate(**options)
        results.append(loss)
        times.append(metrics["time"])
        return loss, metrics

    def first_step(model, **options):
        times.append(time.time())
        peak = status_bytes("self", "VmHWM")  # `ru_maxrss` would start from the parent's peak.
        results.extend(model.atomic_energies_fn.atomic_energies.flatten().tolist())
        results.extend([model.interactions[0].avg_num_neighbors, model.scale_shift.scale.item()])
        results.append(take_step(model=model, **options)[0].item())
        Path("first_step.json").write_text(json.dumps([*times, peak, list(map(float, results))]))
        os._exit(0)

    trainer.take_step, trainer.evaluate = first_step, validate


def start(command, path, *options):
    """Run a command of `python -m` on a file, in that file's folder."""
    python, folder = hosts_python(), path.parent
    code = f"from {__spec__.name} import run_to_first_step; run_to_first_step({command[0]!r})"
    paths = os.pathsep.join([str(ROOT / "engine"), str(ROOT)])
    began, anonymous = time.time(), 0
    with (folder / "output.txt").open("w+") as output:
        process = subprocess.Popen(
            [python, "-c", code, *command[1:], *ARGUMENTS, f"--train_file={path}", *options],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths, "FRAMEFEED_CACHE": str(folder / "cache")},
            stdout=output,
            stderr=output,
        )
        while process.poll() is None:
            anonymous = max(anonymous, status_bytes(process.pid, "RssAnon"))
            time.sleep(0.01)
        output.seek(0)
        said = output.read()
    assert process.returncode == 0 and "own loader" not in said, said
    validation, ended, peak, results = json.loads((folder / "first_step.json").read_text())
    (folder / "first_step.json").unlink()  # Or a run that takes no step would report this one's.
    return Start(ended - began, validation, peak / 1e6, anonymous / 1e6, results)


def run(folder):
    from bench.harness import Result, Rival  # It imports torch, which the runs do for themselves.

    ours, stock = ["framefeed", "mace"], ["mace.cli.run_train"]
    start(ours, write_crystals(folder / "few.xyz", 200, 6, 24, prefix="REF_"))
    path = write_crystals(folder / "crystals.xyz", FRAMES, 6, 24, prefix="REF_")
    cold, warm, theirs = start(ours, path), start(ours, path), start(stock, path)
    for each in cold, warm:
        np.testing.assert_allclose(each.results, theirs.results, rtol=1e-8)
    for cache, each in ("an empty", cold), ("a filled", warm):
        name = f"framefeed mace, {FRAMES:,} frames, {cache} parse cache"
        times = each.seconds, theirs.seconds
        yield Result(f"{name}: to the first step", "mace_run_train", *times, 8, "s", Rival.PEER)
        peaks = each.peak_megabytes, theirs.peak_megabytes
        yield Result(f"{name}: peak memory", "mace_run_train", *peaks, 1 / 0.3, "MB")
    times = (each.seconds - each.validation_seconds for each in (cold, theirs))
    name = f"framefeed mace, {FRAMES:,} frames, an empty parse cache: less the first validation"
    yield Result(name, "mace_run_train", *times, unit="s")
    larger = folder / "larger.xyz"
    with larger.open("wb") as file:
        file.writelines([path.read_bytes()] * 10)
    sizes = start(ours, larger).anonymous_megabytes, cold.anonymous_megabytes
    name = f"framefeed mace, {10 * FRAMES:,} frames, an empty parse cache: anonymous memory"
    yield Result(name, f"{FRAMES:,} frames", *sizes, 1 / 1.2, "MB")


if __name__ == "__main__":
    from bench.harness import main

    main(run)
