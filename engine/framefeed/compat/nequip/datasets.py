"""Turning whatever dataset NequIP hands a loader into one of ours, and a list of its transforms."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from nequip.data.dataset import AtomicDataset
from nequip.data.transforms import DatasetIndexTransform
from torch.utils.data import ConcatDataset, Subset

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.base.indices import frame_numbers
from framefeed.base.memory import require_memory
from framefeed.base.warn import warn
from framefeed.compat.nequip.batches import BATCHING_KEYS, SHIFTS, level_of
from framefeed.compat.nequip.files import FileDataset
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.datasets.concat import concat
from framefeed.datasets.contents import ATOM
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.frames import open_frames
from framefeed.datasets.ragged import Ragged
from framefeed.devices.executor import Batch
from framefeed.plan.column import NO_AXIS

_MADE_AGAIN = (*BATCHING_KEYS, "edge_index", SHIFTS)
_SLICE_FRAMES = 4096
_SLOW_TO_COPY = 1_000_000  # Frames, which NequIP's readers take minutes over.


class Frames(NamedTuple):
    """A dataset of ours, and what NequIP would do to each of its frames."""

    dataset: Dataset
    transforms: Sequence[Any]
    required: Sequence[str] = ()
    """The fields that the user has asked for by name."""


def as_frames(dataset: Any, indices: Ints | None = None) -> Frames:
    """Return a dataset's frames, or those of them that `indices` picks."""
    # A subclass with its own `__getitem__` may change the frames, which a subset would not.
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        picked = frame_numbers(dataset.indices, len(dataset.dataset))  # type: ignore[arg-type]
        return as_frames(dataset.dataset, picked if indices is None else picked[indices])
    if isinstance(dataset, Dataset):
        if contents(dataset).schema is not ATOMS:
            raise ValueError(
                f"NequIP needs the fields of ff.open_atoms, but the dataset has "
                f"{list(dataset.fields)}. Open it with that, which also reads DeePMD's systems."
            )
        frames = Frames(dataset, ())
    elif type(dataset) is ConcatDataset:
        frames = _joined([as_frames(member) for member in dataset.datasets])
    elif type(dataset) is FileDataset:
        frames = _with_dataset_index(Frames(dataset.frames, dataset.transforms, dataset.required))
    elif isinstance(dataset, AtomicDataset):
        picked = np.arange(len(dataset)) if indices is None else indices
        return _with_dataset_index(Frames(_copied(dataset, picked), list(dataset.transforms)))
    else:
        raise TypeError(
            "The loader takes one of NequIP's AtomicDatasets or a dataset from ff.open_atoms, "
            f"not {type(dataset).__name__}. Keep torch's DataLoader for that."
        )
    return frames if indices is None else frames._replace(dataset=frames.dataset.subset(indices))


def _with_dataset_index(frames: Frames) -> Frames:
    """Make a field of a `DatasetIndexTransform`, in which the members of a mixture differ."""
    marks = [each for each in frames.transforms if type(each) is DatasetIndexTransform]
    if len(marks) != 1 or "dataset" in frames.dataset.fields:
        return frames
    numbers = np.full(len(frames.dataset), marks[0].dataset_index, np.int64)
    return frames._replace(
        dataset=frames.dataset.with_fields({"dataset": numbers}),
        transforms=[each for each in frames.transforms if each is not marks[0]],
    )


def _joined(members: Sequence[Frames]) -> Frames:
    """Return the frames of several datasets, which must have the same transforms."""
    first = members[0]
    for number, member in enumerate(members):
        if list(map(_settings, member.transforms)) != list(map(_settings, first.transforms)):
            raise ValueError(
                f"Dataset {number} of the ConcatDataset has other transforms than the first, but "
                "a batch gets one list of them. Only a DatasetIndexTransform may differ. Make "
                "them the same, or keep torch's DataLoader."
            )
    required = [field for member in members for field in member.required]
    return Frames(concat([member.dataset for member in members]), first.transforms, required)


def _settings(transform: Any) -> object:
    """Return a value that is equal for transforms that do the same."""
    if not type(transform).__module__.startswith("nequip."):
        return transform
    public = {name: value for name, value in vars(transform).items() if not name.startswith("_")}
    return type(transform), public, [buffer.tolist() for buffer in transform.buffers()]


def _copied(dataset: Any, indices: Ints) -> Dataset:
    """Return these frames of one of NequIP's datasets, as they are before its transforms."""
    name = str(getattr(dataset, "file_path", type(dataset).__name__))
    if not len(dataset):
        raise DataError(f"There are no frames in {name}.")
    if not len(indices):  # One frame tells the fields.
        return _copied(dataset, np.zeros(1, np.int64)).subset(indices)
    plain = copy.copy(dataset)
    plain.transforms = []
    remedy = "framefeed.compat.nequip.dataset streams a file instead"
    if len(indices) > _SLOW_TO_COPY:
        warn(f"{len(indices):,} frames of {name} are first read into memory; {remedy}.")
    sizes = np.zeros(len(indices), np.int64)
    owners: dict[str, list[int]] = defaultdict(list)
    pieces: dict[str, list[Array]] = defaultdict(list)
    for start in range(0, len(indices), _SLICE_FRAMES):
        frames: list[Batch] = plain.__getitems__(indices[start : start + _SLICE_FRAMES].tolist())
        sizes[start : start + len(frames)] = [frame["pos"].shape[0] for frame in frames]
        for key in sorted(set().union(*frames).difference(_MADE_AGAIN)):
            owners[key] += [start + at for at, frame in enumerate(frames) if key in frame]
            pieces[key].append(torch.cat([frame[key] for frame in frames if key in frame]).numpy())
        if not start:
            nbytes = sum(piece.nbytes for (piece,) in pieces.values()) * len(indices) // len(frames)
            require_memory(2 * nbytes, f"A copy of {name} ({remedy})")
    return _from_pieces(name, sizes, owners, pieces)


def _from_pieces(
    name: str, sizes: Ints, owners: dict[str, list[int]], pieces: dict[str, list[Array]]
) -> Dataset:
    """Return a dataset of frames with these `sizes`. `owners` has the frames that have each key."""
    offsets = np.append(0, sizes.cumsum())
    sources: dict[str, Any] = {}
    for key in list(pieces):
        level = level_of(key)
        if level not in ("node", "graph"):
            raise DataError(
                f"{name} has {key}, which NequIP has not registered for atoms or for frames. "
                "Register it with nequip.data.register_fields, or leave it out."
            )
        values = np.concatenate(pieces.pop(key))
        field = ATOMS.positions if key == "pos" else key
        if len(owners[key]) < len(sizes):
            has_key = np.zeros(len(sizes), bool)
            has_key[owners[key]] = True
            has_row = has_key.repeat(sizes) if level == "node" else has_key
            present, values = values, np.zeros((len(has_row), *values.shape[1:]), values.dtype)
            values[has_row] = present
            sources[ATOMS.flag_key(field)] = has_key
        sources[field] = Ragged(values, offsets) if level == "node" else values
    data = contents(open_frames(sources))
    columns = {
        field: replace(column, axis=ATOM if column.ragged else NO_AXIS, ragged=False)
        for field, column in data.columns.items()
    }
    return Dataset(replace(data, given_columns=columns, part_names=(name,), schema=ATOMS))
