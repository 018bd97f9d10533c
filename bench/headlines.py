"""The README's table: chosen workloads, each beside its strongest rival."""

import re

from bench.harness import TIE, Rival, figure

HEADLINES = {
    "extxyz, 25 atoms, batch 32: open, parse and one epoch": "Extended XYZ, first epoch",
    ".extxyz, 40,000 frames: opened again, one epoch": "Extended XYZ, opened again",
    "Neighbours, 192-atom water": "Loading with neighbour lists, 192 atoms",
    "MACE's input, 20-atom crystals": "From the file to MACE's input",
    "192 atoms, batch 32": "DeePMD frames of 192 atoms",
    "dp --pt train, 7 to 10 atoms, batch 32": "Whole `dp --pt train` steps, small network",
    "Resident graphs, 4 edges per atom, batch 64": "Graphs held in memory",
    "Shuffled 192² uint16 HDF5, bitshuffle+LZ4": "HDF5 scan, bitshuffle and LZ4",
    "Shuffled 192² uint16 HDF5, gzip": "HDF5 scan, gzip",
    "Sharded Zarr 3, Zstandard, 192² uint16": "Zarr scan, Zstandard",
    "128² padded to 192², resampled 2x": "Patterns, padded and resampled",
    "Plain 64 KB frames, warm": "Plain patterns, cached file",
    "Plain 64 KB frames, cold": "Plain patterns, cold file",
    "Feature folder, batch 32": "Feature folder",
    "36 KB frames from a bucket, Blocks(64, 8), first epoch": "First epoch from a bucket",
}
"""A workload of the benchmarks, and what the README calls it."""
_TABLE = re.compile(r"(?m)^\| Workload \|.*\n(\|.*\n)+")


def _row(title, results):
    rivals = [r for r in results if r.rival in (Rival.PEER, Rival.GENERAL)]
    best = min(rivals, key=lambda result: result.ratio)
    tie = ", a tie" if 1 / TIE < best.ratio < TIE else ""
    return f"| {title} | {best.against} | {figure(best.ratio, 2)}{tie} | {best.range(2)} |\n"


def table(results):
    head = "| Workload | Fastest rival | Times faster | Range |\n|---|---|--:|--:|\n"
    return head + "".join(
        _row(title, [r for r in results if r.workload == workload])
        for workload, title in HEADLINES.items()
    )


def write_into(readme, results):
    text, count = _TABLE.subn(lambda _: table(results), readme.read_text())
    assert count == 1, f"{readme} must have one table that starts with a Workload column."
    readme.write_text(text)
