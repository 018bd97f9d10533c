"""What the commands show of a dataset, and what can be read of data that does not open whole."""

import glob
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.dataset import open_atoms
from framefeed.datasets.atoms.registry import atom_paths as atom_paths
from framefeed.datasets.atoms.summary import summary as summary
from framefeed.datasets.atoms.summary import symbol_of as symbol_of
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.deepmd.dataset import dataset_of
from framefeed.datasets.deepmd.systems import MIXED_TYPES, System, find_systems
from framefeed.datasets.detect import layout_of
from framefeed.datasets.frames import open_frames
from framefeed.formats.address import expand
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks import BlockArray
from framefeed.formats.blocks import storage as blocks_storage
from framefeed.formats.hdf5.array import Hdf5Array
from framefeed.formats.hdf5.gaps import never_written
from framefeed.formats.npy import open_npy
from framefeed.formats.registry import members_of
from framefeed.jit.records import CONSTANTS
from framefeed.ops.stages import Random
from framefeed.plan.column import Column
from framefeed.read import paths
from framefeed.read.stores import File

_Opener: TypeAlias = Callable[[], Dataset]
_Errors: TypeAlias = dict[str, None]
"""Messages in the order that they came, each once."""


def files_of(dataset: Dataset) -> list[File]:
    """The files that hold a dataset's frames, whether they are read by extent or decoded."""
    files: dict[File, None] = {}
    for column in contents(dataset).columns.values():
        for source in column.sources:
            holder = getattr(_array_behind(source), "holder", source)
            if isinstance(holder, BlockArray):
                # The deflated members of a zip are files only to their own store.
                listed = holder.table().files
                files |= dict.fromkeys(getattr(own.store, "archive", own) for own in listed)
            elif isinstance(holder, Hdf5Array):
                files |= dict.fromkeys(holder.parts.files)
            elif isinstance(file := getattr(holder, "file", holder), File):
                files[file] = None
    return list(files)


def _array_behind(source: object) -> StoredArray | None:
    """The array that a decoder reads."""
    array = getattr(getattr(source, "whole", source), "array", None)
    return array if isinstance(array, StoredArray) else None


def storage_of(column: Column) -> dict[str, Any]:
    """How a field is stored, as JSON."""
    frames, runs = column.frames_by_run(), column.runs
    stored = runs["source"] != CONSTANTS
    lengths = [shape[0] for shape in column.shapes if shape]
    absent = np.array([shape is None for shape in column.shapes])[runs["shape"]]
    firsts = (column.recipes[recipe][0] for recipe in np.unique(runs["recipe"][stored]).tolist())
    elements = {stage.source for stage in firsts if not isinstance(stage, Random)}
    return {
        "dtype": column.dtype,
        "stored_as": sorted(e.name + " (byte-swapped)" * e.swapped for e in elements),
        "shape": list(column.shape),
        "lengths": [min(lengths), max(lengths)] if lengths else None,
        "stored_bytes": int(frames[stored] @ runs["nbytes"][stored]),
        "missing_from": int(frames[absent].sum()),
    }


def blocks_of(column: Column) -> list[dict[str, Any]]:
    """Each way in which a field is cut into blocks and encoded, as JSON."""
    alike = defaultdict(list)
    for storage in filter(None, map(blocks_storage.storage_of, column.sources)):
        alike[storage.block, storage.codecs].append(storage)
    return [
        {
            "shape": list(block),
            "codecs": list(codecs),
            "stored_bytes": sum(storage.stored_bytes for storage in group),
            "decoded_bytes": sum(storage.decoded_bytes for storage in group),
        }
        for (block, codecs), group in alike.items()
    ]


def has_blocks(column: Column, frame: int) -> bool:
    """Whether a frame is stored in blocks, of which one can be damaged and the next sound."""
    run = int(column.run_of(np.array([frame]))[0])
    holder = getattr(_array_behind(column.sources[column.runs["source"][run]]), "holder", None)
    return isinstance(holder, BlockArray | Hdf5Array)


def members_at(address: str) -> dict[str, Shape]:
    """The shape of each array in the one container that an address is in, by its selector."""
    (path, _), *others = expand(address)
    return {} if others else members_of(path)


def place_of(column: Column, frame: int) -> tuple[str | None, int]:
    """A frame's file, and its number within that, which is where a user will look."""
    run, sources = int(column.run_of(np.array([frame]))[0]), column.runs["source"]
    first = int(column.starts[np.argmax(sources == sources[run])])
    if column.index is not None:  # A ragged file's entries all lie between those of its neighbours.
        first = bisect_left(column.index, first)
    return column.source_name(run), frame - first


def gaps_in(dataset: Dataset) -> Iterator[str]:
    """A message for each thing that is missing, though reading gives no error."""
    data = contents(dataset)
    for field, column in data.columns.items():
        if None in column.shapes and data.names is not None:
            for name in compress(data.names, ~column.present()):
                yield f"{data.part_names[0]}/{name} has no {field}.npy, which other samples have."
        for array in filter(None, map(_array_behind, column.sources)):
            yield from never_written(array)


def salvage(path: str, frame_ndim: int | None, whole: _Opener, errors: _Errors) -> list[Dataset]:
    """The `whole` dataset, or else each piece that opens. Opening stops at the first fault."""
    layout = layout_of(path)
    if datasets := _opened(whole, errors):
        return datasets
    if layout == "atoms":
        return [d for own in atom_paths(path) for d in _opened(partial(open_atoms, own), errors)]
    for root, member in expand(path):
        address = root if member is None else f"{root}#{member}"
        if layout == "frames":
            datasets += _opened(partial(open_frames, address, frame_ndim=frame_ndim), errors)
        elif layout == "folder":
            datasets += _lone_files(root, "", errors)
        else:
            systems = sorted(at for at, _, files in paths.walk(address) if "type.raw" in files)
            datasets += [d for system in systems or [address] for d in _deepmd(system, errors)]
    return datasets


def _opened(opener: _Opener, errors: _Errors) -> list[Dataset]:
    try:
        dataset = opener()
        return [dataset] if dataset.fields else []  # A folder's headers are read for its fields.
    except (DataError, OSError) as error:
        errors[str(error)] = None
        return []


def _lone_files(root: str, prefix: str, errors: _Errors) -> Iterator[Dataset]:
    """Each .npy file in the directories that start with `prefix`. A set's files have frames."""

    def lone(path: str) -> Dataset:
        axes = max(len(open_npy(path).shape) - bool(prefix), 0)
        return open_frames({os.path.basename(path)[:-4]: path}, frame_ndim=axes)

    for path in sorted(paths.matches(f"{glob.escape(root)}/{prefix}*/*.npy")):
        yield from _opened(partial(lone, path), errors)


def _deepmd(root: str, errors: _Errors) -> Iterator[Dataset]:
    """Each system, or else each label of each of its sets, or else each file."""
    try:
        systems = find_systems(root, lambda _: True, nested=not paths.is_folder(root))
    except (DataError, OSError) as error:
        errors[str(error)] = None
        yield from _lone_files(root, "set.", errors)
        return

    def opened(system: System, fields: list[str] | None) -> list[Dataset]:
        return _opened(partial(dataset_of, [system], None, fields, True, "float64"), errors)

    for system in systems:
        if whole := opened(system, None):
            yield from whole
            continue
        for frame_set in system.sets:
            for key in sorted(frame_set.arrays.keys() - {"coord", "box", MIXED_TYPES}) or ["coord"]:
                yield from opened(system._replace(sets=[frame_set], name=frame_set.name), [key])
