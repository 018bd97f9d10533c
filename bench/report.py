"""The page of figures and its chart."""

import ast
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from bench import headlines
from bench.harness import CORES, RESULTS_VARIABLE, Result, Rival, figure
from bench.hosts import ROOT, hosts_python

RESULTS = ROOT / "build" / "bench"
MODULES = {
    "atoms.xyz": "Extended XYZ, the first pass",
    "atoms.ase_records": "ASE's databases and trajectories, the first pass",
    "atoms.reopened": "Atomistic files, opened again",
    "atoms.filtering": "Filtering a million frames",
    "atoms.neighbors": "Neighbour lists and MACE",
    "atoms.padded": "Three limits, and static shapes",
    "atoms.nequip_batches": "NequIP's batches",
    "atoms.mace_trainer": "MACE's trainer",
    "deepmd.water": "DeePMD frames",
    "deepmd.many_systems": "Many DeePMD systems",
    "deepmd.many_files": "Very many files",
    "deepmd.trainer": "DeePMD's trainer",
    "scans.patterns": "Diffraction patterns",
    "scans.ptyrad_loader": "The PtyRAD stand-in",
    "scans.large": "Cold and large scans",
    "scans.compressed": "Compressed HDF5",
    "scans.detectors": "Zarr and detector files",
    "scans.binning": "Binning and masking",
    "patches.plain": "Windows, cubes and crops of plain files",
    "patches.zarr_cubes": "Patches of a compressed volume",
    "general.folders": "Feature folders",
    "atoms.graphs": "Atomic graphs",
    "buckets.streaming": "Streaming from a bucket",
    "buckets.windows": "Time windows from a bucket",
    "buckets.opening": "Opening a bucket",
    "general.loaders": "General-purpose loaders",
    "general.overheads": "Ordering, waiting, start-up and growth",
    "gpu.host_work": "Host work for a GPU",
    "general.growth": "Memory as data grows",
}
_IN_HOSTS_ENVIRONMENT = ("atoms.nequip_batches",)
_PEERS = (
    "ase",
    "extxyz",
    "vesin",
    "matscipy",
    "mace-torch",
    "obstore",
    "litdata",
    "deepmd-kit",
    "ptyrad",
    "nvalchemi-toolkit",
    "omniloader",
    "tensordict",
    "nvidia-dali-cuda120",
    "h5py",
    "zarr",
    "tensorstore",
    "rosettasciio",
)
_HOSTS_PEERS = ("deepmd-kit", "mace-torch", "nequip", "insitubatch")
_VERSIONS = """
import importlib.metadata, platform, sys
packages = (f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:])
print(f"Python {platform.python_version()}", *packages, sep=", ", end="")
"""
_MARKERS = {Rival.PEER: "sC1", Rival.GENERAL: "^C2", "framefeed": "oC0", Rival.FLOOR: "|k"}


def measure(module):
    """Each module has a process of its own, so that none inherits another's memory or threads."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, RESULTS_VARIABLE: str(RESULTS / f"{module}.json")}
    python = hosts_python() if module in _IN_HOSTS_ENVIRONMENT else sys.executable
    subprocess.run([python, "-m", f"bench.{module}"], env=environment, cwd=ROOT, check=True)


def _versions(python, peers):
    """Name the versions in the environment of this Python."""
    command = [python, "-c", _VERSIONS, "torch", "numpy", "numba", *peers]
    return subprocess.check_output(command, text=True)


def _machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{CORES} cores ({processor}), {memory:.0f} GiB, no GPU; "
        f"{_versions(sys.executable, _PEERS)}. The trainers, NequIP and insitubatch run, with "
        f"framefeed beside them, on {_versions(hosts_python(), _HOSTS_PEERS)}"
    )


def _section(module, results):
    source = ROOT / "bench" / f"{module.replace('.', '/')}.py"
    method = ast.get_docstring(ast.parse(source.read_text()))
    lines = [f"## {MODULES[module]}", "", method, ""]
    lines += [
        "| Workload | Against | Ours | Theirs | Unit | Ratio | Range | Target |",
        "|---|---|--:|--:|---|--:|--:|---|",
    ]
    for r in results:
        verdict = "**missed**" if r.verdict == "missed" else r.verdict
        target = "" if r.target is None else f"{figure(r.target)}, {verdict}"
        cells = (
            r.workload,
            r.against,
            figure(r.ours),
            figure(r.theirs),
            r.unit,
            figure(r.ratio),
            r.range(),
            target,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _chart(results, path):
    """Each timed workload: ours, the fastest rival of each kind, and any floor."""
    from matplotlib.figure import Figure

    rows = {}
    for r in results:
        if r.rival and r.unit.startswith("µs"):
            row = rows.setdefault(r.workload, {"framefeed": r.ours})
            if r.ours != row["framefeed"]:  # Times of different runs are not comparable.
                name = f"{r.workload}, beside {r.against.split(',')[0]}"
                row = rows.setdefault(name, {"framefeed": r.ours})
            row[r.rival] = min(row.get(r.rival, r.theirs), r.theirs)
    picture = Figure((10, 0.33 * len(rows) + 1.3), layout="constrained")
    axes = picture.add_subplot(
        xscale="log", xlabel="µs per frame, graph or system (less is better)"
    )
    for y, row in enumerate(rows.values()):
        axes.plot([min(row.values()), max(row.values())], [y, y], color="0.8", zorder=1)
    for kind, style in _MARKERS.items():
        points = [(row[kind], y) for y, row in enumerate(rows.values()) if kind in row]
        axes.plot(*zip(*points, strict=True), style, label=kind, markersize=7)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.invert_yaxis()
    axes.grid(axis="x", color="0.92")
    picture.legend(loc="outside upper center", ncols=4, frameon=False)
    picture.savefig(path, dpi=100)


def write_page(folder=ROOT / "docs"):
    if missing := [module for module in MODULES if not (RESULTS / f"{module}.json").exists()]:
        print(f"The page is written once these have run too: {' '.join(missing)}")
        return
    results = {
        m: [Result(**row) for row in json.loads((RESULTS / f"{m}.json").read_text())]
        for m in MODULES
    }
    every = [r for rows in results.values() for r in rows]
    _chart(every, folder / "benchmarks.png")
    headlines.write_into(folder.parent / "README.md", every)
    introduction = f"""# Benchmarks

`make bench` measures everything here, and writes this page and the README's table. All of it is the
CPU path, with default settings unless others are named. To measure a GPU, see
[checking a GPU machine](gpu-check.md).

Outputs are first checked equal to the peer's. The ratio is theirs over ours, so above 1 framefeed
is ahead. Where a row has a range, its times are medians of interleaved rounds on the same cores,
and the range gives the worst and the best round. The target is the least ratio aimed for. A floor
is the time to move the same bytes and do nothing else. On a shared virtual machine, a ratio can
differ by half between runs.

Machine: {_machine()}.

![Time per frame, beside other loaders and the floor](benchmarks.png)"""
    sections = [_section(module, rows) for module, rows in results.items()]
    (folder / "benchmarks.md").write_text("\n\n".join([introduction, *sections]) + "\n")
