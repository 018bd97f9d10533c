"""`framefeed demo`: stream the user's data, or made-up data, and say how."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import framefeed as ff
from framefeed.cli.arguments import Device, FrameNdim, Json, open_path, packing_all
from framefeed.cli.output import amount, say, say_json
from framefeed.cli.samples import write_molecules, write_scan
from framefeed.loading.internal import engine_of, progress_bar

_SECONDS, _EPOCHS = 2.0, 50  # Streaming stops at whichever comes first.
_BATCH_FRAMES, _BATCH_BYTES = 32, 64 << 20


def demo(
    path: Annotated[
        str | None, typer.Argument(help="Data to stream. Left out, small data is made up.")
    ] = None,
    frame_ndim: FrameNdim = None,
    device: Device = "auto",
    backend: Annotated[str, typer.Option(help="auto, dali or native.")] = "auto",
    as_json: Json = False,
) -> int:
    """Stream your data; print the device, backend, route and rate."""
    if path is None and frame_ndim is not None:
        raise ValueError("--frame-ndim describes the file at PATH, but no PATH was given.")
    with tempfile.TemporaryDirectory() as folder:
        datasets = _made_up(Path(folder)) if path is None else {path: open_path(path, frame_ndim)}
        reports = [
            _stream(title, dataset, device, backend, as_json) for title, dataset in datasets.items()
        ]
    if as_json:
        say_json(reports)
    return 0


def _made_up(folder: Path) -> dict[str, ff.Dataset]:
    scan = ff.open_frames(write_scan(folder / "scan.npy"), frame_ndim=2)
    ops = ff.Cast(torch.float32), ff.Pad((16, 16, 16, 16)), ff.Resample((2, 2))
    return {
        "Scan, 64x64 padded and resampled to 192x192": scan.transform("frames", *ops),
        "Molecules, atoms sorted by type": ff.open_deepmd(write_molecules(folder / "molecules")),
    }


def _stream(
    title: str, dataset: ff.Dataset, device: str, backend: str, quiet: bool
) -> dict[str, Any]:
    if not len(dataset):
        raise ff.DataError(f"{title} has no frames.")
    if not quiet:
        say(title)
    options: dict[str, Any] = {"device": device, "backend": backend, "rank": 0, "world_size": 1}
    make = partial(ff.Loader, dataset, shuffle=True, collate=packing_all(dataset), **options)
    with progress_bar("Compiling and streaming", 100, shown=not quiet) as advance:
        with make(batch_size=1, seed=1) as loader:  # Kernels are compiled outside the timing.
            frame_bytes = sum(tensor.nbytes for tensor in next(iter(loader)).values())
        with make(batch_size=_batch_size(dataset, frame_bytes)) as loader:
            frames, nbytes = _rates(loader, _EPOCHS * len(dataset), advance)
            settings, routes = engine_of(loader).settings, loader.stats.bytes_by_route
    route = max(routes, key=routes.__getitem__, default="none")
    if not quiet:
        say(
            f"  device {settings.device}, backend {settings.backend}, route {route}: "
            f"{frames:,.0f} frames/s, {amount(nbytes)}/s delivered"
        )
    return {
        "data": title,
        "device": str(settings.device),
        "backend": settings.backend,
        "route": route,
        "frames_per_second": frames,
    }


def _batch_size(dataset: ff.Dataset, frame_bytes: int) -> int:
    # Packing joins frames only if they agree beyond their first axis.
    if any(None in field.shape[1:] for field in dataset.fields.values()):
        return 1
    return min(_BATCH_BYTES // frame_bytes + 1, _BATCH_FRAMES)


def _rates(loader: ff.Loader, most: int, advance: Callable[[int], None]) -> tuple[float, float]:
    """Frames and bytes delivered each second, over at most `most` frames."""
    frames = nbytes = percent = 0
    batches, began = chain.from_iterable(repeat(loader)), time.perf_counter()
    while percent < 100:
        batch = next(batches)
        frames += len(batch["frame_index"])
        nbytes += sum(tensor.nbytes for tensor in batch.values())
        seconds = time.perf_counter() - began
        if (reached := min(int(100 * max(frames / most, seconds / _SECONDS)), 100)) > percent:
            advance(reached - percent)
            percent = reached
    return frames / seconds, nbytes / seconds
