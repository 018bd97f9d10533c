"""`framefeed check`: read everything, and report every fault."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from framefeed import DataError, Dataset, Feed
from framefeed.analysis.inspection import find_gaps, has_blocks, locate_frame
from framefeed.base.progress import progress_bar
from framefeed.cli.arguments import (
    Data,
    FrameNdim,
    FramesLast,
    Json,
    axis_options,
    collate_by_packing,
)
from framefeed.cli.output import show
from framefeed.cli.salvage import salvage
from framefeed.datasets.atoms.registry import atom_paths
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.datasets.columns import dataset_columns
from framefeed.datasets.dataset import contents
from framefeed.datasets.open import detect_layout
from framefeed.formats.registry import expand_member
from framefeed.formats.resolve import expand_location
from framefeed.formats.zips import damaged_members
from framefeed.loading.placement import get_placement
from framefeed.storage import paths
from framefeed.storage.file import File

_BATCH_BYTES = 16 << 20
_NOT_FINITE = "{source}: frame {frame}, field {field}: {nan:,} NaN, {infinite:,} infinite"


@dataclass
class _Findings:
    """What has been found so far. Frames are numbered within their files."""

    errors: dict[str, None] = field(default_factory=dict)
    """The messages in the order that they came, each once."""
    damaged: dict[str | None, list[int]] = field(default_factory=dict)
    """By file, the frames whose blocks cannot be decoded."""
    not_finite: dict[tuple[Any, ...], dict[str, Any]] = field(default_factory=dict)
    """The report's entry for each file, frame and field that has NaN or infinity."""
    frames_read: int = 0


def check(
    path: Data, frame_ndim: FrameNdim = None, frames_last: FramesLast = None, as_json: Json = False
) -> int:
    """Read everything; report each bad file, NaN and infinity."""
    datasets, errors = salvage(path, axis_options(frame_ndim, frames_last))
    findings = _Findings(errors=dict.fromkeys(errors))
    findings.errors |= dict.fromkeys(_wrong_checksums(path))
    with progress_bar("Reading", sum(map(len, datasets))) as advance:
        for dataset in datasets:
            _check_dataset(dataset, findings, advance)
    report = {
        "path": path,
        "frames_read": findings.frames_read,
        "errors": list(findings.errors),
        "damaged": [{"source": name, "frames": own} for name, own in findings.damaged.items()],
        "not_finite": list(findings.not_finite.values()),
    }
    show(report, _lines(findings), as_json)
    return 1 if findings.errors or findings.not_finite else 0


def _wrong_checksums(path: str) -> Iterator[str]:
    """Yield a message for each stored member of a zip archive, such as an npz, that is damaged."""
    is_atomistic = detect_layout(path) == "atoms"
    for name, member in expand_location(path):
        files = [name]
        if is_atomistic and paths.is_folder(name):
            with suppress(DataError, OSError):  # Its opener has reported that, as it has below.
                files = atom_paths(name)
        for file in filter(paths.is_readable, files):
            with suppress(DataError, OSError):
                for key in expand_member(file, member):
                    yield from damaged_members(File.stat(file), key)


def _lines(findings: _Findings) -> Iterator[str]:
    """Yield the findings in words."""
    errors, values = findings.errors, findings.not_finite.values()
    yield from errors
    for source, frames in findings.damaged.items():
        yield f"{source}: cannot read frame(s) {_format_ranges(frames)}"
    yield from map(_NOT_FINITE.format_map, values)
    found = f"{len(errors):,} error(s); {len(values):,} case(s) of NaN or infinity"
    yield f"Read {findings.frames_read:,} frames: {found if errors or values else 'no problems'}."


def _format_ranges(numbers: list[int]) -> str:
    """Return rising numbers as ranges: "1 to 3, 7"."""
    ranges = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return ", ".join(f"{r[0]} to {r[-1]}" if len(r) > 1 else str(r[0]) for r in ranges)


def _check_dataset(dataset: Dataset, findings: _Findings, advance: Callable[[int], None]) -> None:
    """Read every frame in order, and tell `advance` of each batch's number of frames."""
    findings.errors |= dict.fromkeys(find_gaps(dataset))
    with Feed(dataset, device="cpu", io="pread", collate=collate_by_packing(dataset)) as feed:
        step = max(1, int(_BATCH_BYTES / get_placement(feed).engine.footprint.mean))
        for first in range(0, len(dataset), step):
            frames = range(first, min(first + step, len(dataset)))
            _check_frames(dataset, feed, frames, findings)
            advance(len(frames))


def _check_frames(dataset: Dataset, feed: Feed, frames: range, findings: _Findings) -> None:
    """Read a range of frames. If anything is wrong, halve it down to the frames at fault."""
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
        faulty = _fields_not_finite(batch)
        if not faulty or len(frames) == 1:
            findings.frames_read += len(frames)
            for name, tensor in faulty.items():
                _note_not_finite(dataset, name, frames[0], tensor, findings)
            return
    middle = len(frames) // 2
    _check_frames(dataset, feed, frames[:middle], findings)
    _check_frames(dataset, feed, frames[middle:], findings)


def _fields_not_finite(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors that hold a NaN or an infinity."""
    faulty = {}
    for name, tensor in batch.items():
        if tensor.is_floating_point() or tensor.is_complex():
            if tensor.itemsize == 1:  # torch cannot test most 8-bit floats.
                tensor = tensor.float()
            if not tensor.isfinite().all():
                faulty[name] = tensor
    return faulty


def _fail_together(dataset: Dataset, frames: range) -> bool:
    """Return whether each field has these frames in one file without blocks.

    Halving them then cannot narrow down an error that was seen before.
    """
    ends = np.array([frames[0], frames[-1]])
    return all(
        len(set(column.find_runs(ends))) == 1 and not has_blocks(column, frames[0])
        for column in dataset_columns(dataset).values()
    )


def _note_damage(dataset: Dataset, frame: int, findings: _Findings) -> None:
    """Record a frame that cannot be read, if it is in blocks and so may be the only one.

    With several fields there is no telling which failed, and the error has to do.
    """
    column, *others = dataset_columns(dataset).values()
    if not others and has_blocks(column, frame):
        source, frame = locate_frame(column, frame)
        findings.damaged.setdefault(source, []).append(frame)


def _note_not_finite(
    dataset: Dataset, name: str, frame: int, tensor: torch.Tensor, findings: _Findings
) -> None:
    """Record how many NaNs and infinities one frame has in the field of this name."""
    source: str | None
    if contents(dataset).schema is ATOMS:  # Its arrays may be those of the parse cache.
        part = next(part for part in dataset.parts if frame < part.stop)
        source, frame = part.name, frame - part.start
    else:
        source, frame = locate_frame(dataset_columns(dataset)[name], frame)
    findings.not_finite[source, frame, name] = {
        "source": source,
        "frame": frame,
        "field": name,
        "nan": int(tensor.isnan().sum()),
        "infinite": int(tensor.isinf().sum()),
    }
