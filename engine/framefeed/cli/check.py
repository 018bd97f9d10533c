"""`framefeed check`: read everything, and report every fault."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from framefeed.base.errors import DataError
from framefeed.base.progress import progress_bar
from framefeed.cli.opening import open_path, packing_all
from framefeed.cli.output import say, say_json
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.deepmd.dataset import dataset_of
from framefeed.datasets.deepmd.systems import MIXED_TYPES, find_systems
from framefeed.datasets.detect import layout_of
from framefeed.datasets.frames import open_frames
from framefeed.formats.address import expand
from framefeed.formats.npy import open_npy
from framefeed.loading.feed import Feed
from framefeed.plan.spec import FRAME_INDEX

_BATCH_BYTES = 16 << 20


class _Findings:
    def __init__(self) -> None:
        self.errors: dict[str, None] = {}
        self.not_finite: dict[tuple[Any, ...], dict[str, Any]] = {}
        self.frames = 0

    def attempt(self, action: Callable[[], Any]) -> Any:
        """The result of `action`, or None once its error has been noted."""
        try:
            return action()
        except (DataError, OSError) as error:
            self.errors[str(error)] = None
            return None


def check(path: str, frame_ndim: int | None, as_json: bool) -> int:
    findings, layout = _Findings(), layout_of(path)
    whole = findings.attempt(partial(_with_fields, partial(open_path, path, frame_ndim)))
    datasets = [whole] if whole is not None else list(_pieces(path, layout, frame_ndim, findings))
    with progress_bar("Reading", sum(map(len, datasets))) as advance:
        for dataset in datasets:
            _read(dataset, findings, advance)
    errors, values = list(findings.errors), list(findings.not_finite.values())
    if as_json:
        say_json(
            {"path": path, "frames_read": findings.frames, "errors": errors, "not_finite": values}
        )
    else:
        say(*errors)
        for item in values:
            say(
                "{source}: frame {frame}, field {field}: {nan:,} NaN, {infinite:,} infinite".format(
                    **item
                )
            )
        found = f"{len(errors):,} error(s); {len(values):,} case(s) of NaN or infinity"
        say(f"Read {findings.frames:,} frames: {found if errors or values else 'no problems'}.")
    return 1 if errors or values else 0


def _with_fields(open_dataset: Callable[[], Dataset]) -> Dataset:
    dataset = open_dataset()
    contents(dataset).columns  # noqa: B018  (A folder's headers are read here.)
    return dataset


def _pieces(
    path: str, layout: str, frame_ndim: int | None, findings: _Findings
) -> Iterator[Dataset]:
    """What can be opened of data that does not open whole. Opening stops at the first fault."""
    for root, member in expand(path):
        address = root if member is None else f"{root}#{member}"
        if layout == "frames":
            openers = [partial(open_frames, address, frame_ndim=frame_ndim)]
        elif layout == "folder":
            openers = [
                partial(_lone_file, file, whole=True) for file in _npy_files(root, lambda _: True)
            ]
        else:
            openers = list(_deepmd_pieces(address, findings))
        yield from (
            dataset for opener in openers if (dataset := findings.attempt(opener)) is not None
        )


def _npy_files(root: str, wanted: Callable[[str], bool]) -> Iterator[str]:
    """The .npy files in the directories of `root` whose names are `wanted`."""
    for name in sorted(os.listdir(root)):
        if name[0] != "." and wanted(name) and os.path.isdir(folder := f"{root}/{name}"):
            files = sorted(os.listdir(folder))
            yield from (
                f"{folder}/{file}" for file in files if file.endswith(".npy") and file[0] != "."
            )


def _lone_file(file: str, whole: bool) -> Dataset:
    axes = len(open_npy(file).shape)
    return open_frames(
        {os.path.basename(file)[:-4]: file}, frame_ndim=axes if whole else max(axes - 1, 0)
    )


def _deepmd_pieces(address: str, findings: _Findings) -> Iterator[Any]:
    roots = sorted(folder for folder, _, files in os.walk(address) if "type.raw" in files) or [
        address
    ]
    for root in roots:
        systems = findings.attempt(
            partial(find_systems, root, lambda _: True, nested=not os.path.isdir(root))
        )
        for system in systems or ():
            if (
                dataset := findings.attempt(
                    partial(dataset_of, [system], None, None, True, torch.float64)
                )
            ) is not None:
                yield partial(lambda opened: opened, dataset)
                continue
            for frame_set in system.sets:
                part = [system._replace(sets=[frame_set], name=frame_set.name)]
                for key in sorted(frame_set.arrays.keys() - {"coord", "box", MIXED_TYPES}) or [
                    "coord"
                ]:
                    yield partial(dataset_of, part, None, [key], True, torch.float64)
        if systems is None and os.path.isdir(root):
            files = _npy_files(root, lambda name: name.startswith("set."))
            yield from (partial(_lone_file, file, whole=False) for file in files)


def _read(dataset: Dataset, findings: _Findings, advance: Callable[[int], None]) -> None:
    _note_missing(dataset, findings)
    with Feed(dataset, device="cpu", io="pread", collate=packing_all(dataset)) as feed:
        step = max(1, _BATCH_BYTES // feed._engine.spec.frame_bytes)
        for first in range(0, len(dataset), step):
            frames = range(first, min(first + step, len(dataset)))
            _examine(dataset, feed, frames, findings)
            advance(len(frames))


def _note_missing(dataset: Dataset, findings: _Findings) -> None:
    for field, column in contents(dataset).columns.items():
        if None in column.shapes and dataset.names is not None:
            names, root = dataset.names, dataset.parts[0].name
            for run in np.flatnonzero(column.runs["shape"] == column.shapes.index(None)):
                for frame in range(*column.starts[run : run + 2]):
                    findings.errors[
                        f"{root}/{names[frame]} has no {field}.npy, which other samples have."
                    ] = None


def _examine(dataset: Dataset, feed: Feed, frames: range, findings: _Findings) -> None:
    """Halve a range that has anything wrong, down to the frames at fault."""
    try:
        (batch,) = feed.load_batches([frames])
    except (DataError, OSError) as error:
        # Within one file, halving cannot narrow down an error that has been seen before.
        ends, columns = np.array([frames[0], frames[-1]]), contents(dataset).columns.values()
        one_file = all(len(set(column.run_of(ends))) == 1 for column in columns)
        if len(frames) == 1 or (one_file and str(error) in findings.errors):
            findings.errors[str(error)] = None
            return
    else:
        del batch[FRAME_INDEX]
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


def _note_values(
    dataset: Dataset, field: str, frame: int, tensor: torch.Tensor, findings: _Findings
) -> None:
    """Frames are counted within their file, which is where a user will look."""
    column = contents(dataset).column(field)
    run = int(column.run_of(np.array([frame]))[0])
    same_source = column.runs["source"][: run + 1] == column.runs["source"][run]
    item = {
        "source": column.source_name(run),
        "frame": frame - int(column.starts[np.argmax(same_source)]),
        "field": field,
        "nan": int(tensor.isnan().sum()),
        "infinite": int(tensor.isinf().sum()),
    }
    findings.not_finite[item["source"], item["frame"], field] = item
