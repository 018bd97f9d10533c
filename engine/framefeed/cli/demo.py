"""`framefeed demo`: stream made-up data, and say how."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import framefeed as ff
from framefeed.base.progress import progress_bar
from framefeed.cli.output import amount, say, say_json
from framefeed.cli.samples import write_molecules, write_scan


def demo(device: str, as_json: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        ops = ff.Cast(torch.float32), ff.Pad((16, 16, 16, 16)), ff.Resample((2, 2))
        scan = ff.open_frames(write_scan(Path(folder, "scan.npy")), frame_ndim=2).transform(
            "frames", *ops
        )
        molecules = ff.open_deepmd(write_molecules(Path(folder, "molecules")))
        if not as_json:
            say("The first run compiles kernels, which takes a few seconds.", error=True)
        reports = [
            _stream("Scan, 64x64 padded and resampled to 192x192", scan, 20, device, as_json),
            _stream("Molecules, atoms sorted by type", molecules, 50, device, as_json),
        ]
    if as_json:
        say_json(reports)
    return 0


def _stream(
    title: str, dataset: ff.Dataset, epochs: int, device: str, quiet: bool
) -> dict[str, Any]:
    with ff.Loader(dataset, 32, shuffle=True, device=device, rank=0, world_size=1) as loader:
        nbytes = sum(tensor.nbytes for batch in loader for tensor in batch.values())
        with progress_bar(title, epochs * len(dataset), shown=not quiet) as advance:
            began = time.perf_counter()
            for _ in range(epochs):
                advance(sum(len(batch["frame_index"]) for batch in loader))
            seconds = time.perf_counter() - began
        settings, routes = loader._engine.settings, loader.stats.bytes_by_route
    route, rate = max(routes, key=routes.__getitem__), epochs * len(dataset) / seconds
    if not quiet:
        say(
            f"  device {settings.device}, backend {settings.backend}, route {route}: "
            f"{rate:,.0f} frames/s, {amount(epochs * nbytes / seconds)}/s delivered"
        )
    return {
        "data": title,
        "device": str(settings.device),
        "backend": settings.backend,
        "route": route,
        "frames_per_second": rate,
    }
