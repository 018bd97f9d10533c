"""The README's table: chosen workloads, each beside its strongest rival."""

import re

from bench.harness import TIE, Rival, figure

HEADLINES = {
    "extxyz, 25 atoms, batch 32: open, parse and one epoch": "Extended XYZ, first epoch",
    "Neighbours, 192-atom water": "Loading with neighbour lists, 192 atoms",
    "framefeed mace, 50,000 frames, an empty parse cache: to the first step": (
        "MACE's trainer, from its start to its first step"
    ),
    "NequIP's batches, with neighbours": "NequIP's batches, with neighbour lists",
    "dp --pt train, 7 to 10 atoms, batch 32": "DeePMD's trainer, whole steps of a small network",
    "Shuffled 192² uint16 HDF5, bitshuffle+LZ4": "HDF5 scan, bitshuffle and LZ4",
    "Sharded Zarr 3, Zstandard, 192² uint16": "Zarr scan, Zstandard",
    "Plain 64 KB frames, warm": "Plain patterns, cached file",
    "Windows of 5 steps": "Windows in time, uncompressed HDF5",
    "64³ of Zarr with 64³ Blosc blocks, fully shuffled": "Cubes of compressed Zarr, fully shuffled",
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
