"""`framefeed check`: read everything, and report every fault."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from framefeed import DataError, Dataset, Feed
from framefeed.cli.arguments import Data, FrameNdim, Json, open_path, packing_all
from framefeed.cli.output import show
from framefeed.loading.internal import columns_of, engine_of, inspection, is_atomistic, progress_bar

_BATCH_BYTES = 16 << 20
_NOT_FINITE = "{source}: frame {frame}, field {field}: {nan:,} NaN, {infinite:,} infinite"


class _Findings:
    def __init__(self) -> None:
        self.errors: dict[str, None] = {}
        self.damaged: dict[str | None, list[int]] = {}
        self.not_finite: dict[tuple[Any, ...], dict[str, Any]] = {}
        self.frames = 0


def check(path: Data, frame_ndim: FrameNdim = None, as_json: Json = False) -> int:
    """Read everything; report each bad file, NaN and infinity."""
    findings = _Findings()
    whole = partial(open_path, path, frame_ndim)
    datasets = inspection.salvage(path, frame_ndim, whole, findings.errors)
    with progress_bar("Reading", sum(map(len, datasets))) as advance:
        for dataset in datasets:
            _read(dataset, findings, advance)
    report = {
        "path": path,
        "frames_read": findings.frames,
        "errors": list(findings.errors),
        "damaged": [{"source": name, "frames": own} for name, own in findings.damaged.items()],
        "not_finite": list(findings.not_finite.values()),
    }
    show(report, _lines(findings), as_json)
    return 1 if findings.errors or findings.not_finite else 0


def _lines(findings: _Findings) -> Iterator[str]:
    errors, values = findings.errors, findings.not_finite.values()
    yield from errors
    for source, frames in findings.damaged.items():
        yield f"{source}: cannot read frame(s) {_spans(frames)}"
    yield from map(_NOT_FINITE.format_map, values)
    found = f"{len(errors):,} error(s); {len(values):,} case(s) of NaN or infinity"
    yield f"Read {findings.frames:,} frames: {found if errors or values else 'no problems'}."


def _spans(numbers: list[int]) -> str:
    stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return ", ".join(f"{s[0]} to {s[-1]}" if len(s) > 1 else str(s[0]) for s in stretches)


def _read(dataset: Dataset, findings: _Findings, advance: Callable[[int], None]) -> None:
    findings.errors |= dict.fromkeys(inspection.gaps_in(dataset))
    with Feed(dataset, device="cpu", io="pread", collate=packing_all(dataset)) as feed:
        step = max(1, int(_BATCH_BYTES / engine_of(feed).footprint.mean))
        for first in range(0, len(dataset), step):
            frames = range(first, min(first + step, len(dataset)))
            _examine(dataset, feed, frames, findings)
            advance(len(frames))


def _examine(dataset: Dataset, feed: Feed, frames: range, findings: _Findings) -> None:
    """Halve a range that has anything wrong, down to the frames at fault."""
    try:
        (batch,) = feed.load_batches([frames])
    except (DataError, OSError) as error:
        if len(frames) == 1:
            findings.errors[str(error)] = None
            _note_damage(dataset, frames[0], findings)
            return
        if str(error) in findings.errors and _fail_together(dataset, frames):
            return
    else:
        del batch["frame_index"]
        inexact = {
            n: t if t.itemsize > 1 else t.float()
            for n, t in batch.items()
            if t.is_floating_point() or t.is_complex()
        }
        faulty = {name: tensor for name, tensor in inexact.items() if not tensor.isfinite().all()}
        if not faulty or len(frames) == 1:
            findings.frames += len(frames)
            for field, tensor in faulty.items():
                _note_values(dataset, field, frames[0], tensor, findings)
            return
    for half in (frames[: len(frames) // 2], frames[len(frames) // 2 :]):
        _examine(dataset, feed, half, findings)


def _fail_together(dataset: Dataset, frames: range) -> bool:
    """Within one file that has no blocks, halving cannot narrow down an error seen before."""
    ends = np.array([frames[0], frames[-1]])
    return all(
        len(set(column.run_of(ends))) == 1 and not inspection.has_blocks(column, frames[0])
        for column in columns_of(dataset).values()
    )


def _note_damage(dataset: Dataset, frame: int, findings: _Findings) -> None:
    """With several fields there is no telling which failed, and the error has to do."""
    column, *others = columns_of(dataset).values()
    if not others and inspection.has_blocks(column, frame):
        source, frame = inspection.place_of(column, frame)
        findings.damaged.setdefault(source, []).append(frame)


def _note_values(
    dataset: Dataset, field: str, frame: int, tensor: torch.Tensor, findings: _Findings
) -> None:
    columns = columns_of(dataset)
    source: str | None
    if is_atomistic(columns) and "atomic_numbers" in columns:  # Its arrays may be the cache's.
        part = next(part for part in dataset.parts if frame < part.stop)
        source, frame = part.name, frame - part.start
    else:
        source, frame = inspection.place_of(columns[field], frame)
    counts = {"nan": int(tensor.isnan().sum()), "infinite": int(tensor.isinf().sum())}
    place = {"source": source, "frame": frame, "field": field}
    findings.not_finite[source, frame, field] = place | counts
