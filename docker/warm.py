"""Compile the usual kernels while the image is built, so that a job's first batch does not wait."""

import subprocess
import tempfile
from pathlib import Path

import torch

import framefeed as ff

WATER = """3
Lattice="5 0 0 0 5 0 0 0 5" Properties=species:S:1:pos:R:3:forces:R:3 energy=-14.2
O 0.00 0.00 0.0 0.0 0.1 0.0
H 0.96 0.00 0.0 0.1 0.0 0.0
H 0.00 0.96 0.0 0.0 0.0 0.1
"""

subprocess.run(["framefeed", "demo", "--device", "cpu"], check=True)
with tempfile.TemporaryDirectory() as folder:
    (path := Path(folder, "water.xyz")).write_text(WATER * 64)
    for dtype in (torch.float32, torch.float64):
        atoms = ff.open_atoms(path, dtype=dtype, cache=folder)
        options = {"collate": "pack", "device": "cpu", "batch_transforms": [ff.Neighbors(5)]}
        with ff.Loader(atoms, ff.Budget(30), shuffle=True, **options) as loader:
            print(f"{dtype}: {sum(batch['edge_index'].shape[1] for batch in loader)} edges")
