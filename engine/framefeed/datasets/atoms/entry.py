"""A cache entry: a folder of flat .npy files, and a manifest that says what each holds."""

import json
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints
from framefeed.base.warn import warn
from framefeed.datasets.atoms.stored import Opened, Stored
from framefeed.datasets.constants import filled_run
from framefeed.datasets.ragged import flat_columns
from framefeed.datasets.runs import conversion
from framefeed.datasets.values import ValueReader, array_column, read_whole
from framefeed.formats.arrays import StoredArray
from framefeed.formats.npy import open_npy
from framefeed.plan.column import Column, Run, column_of, pieces
from framefeed.read.stores import File

MANIFEST = "manifest.json"


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    with (folder / MANIFEST).open("w") as stream:
        json.dump(manifest, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    return manifest


def open_entry(folder: Path, name: str) -> Opened:
    """FileNotFoundError or ValueError if any of it is missing or cut short."""

    def array(file: str) -> StoredArray:
        return open_npy(f"{folder}/{file}")

    manifest = read_manifest(folder)
    lines = manifest["keys"]
    flat = {line["values"]: array(line["values"]) for line in lines if line["layout"] == "atom"}
    per_atom = flat_columns(flat, read_whole(array(manifest["starts"])))
    keys = []
    for line in lines:
        if line["layout"] == "other":
            column = _of_any_shape(array(line["values"]), array(line["kinds"]), line["shapes"])
        elif line["layout"] == "frame":
            column = array_column(array(line["values"]))
        else:
            column = per_atom[line["values"]]
        is_lacked = line["having"] < manifest["frames"]
        mask = array_column(array(line["mask"])) if is_lacked else None
        keys.append(
            Stored(line["key"], column, line["layout"], line["follows"], line["having"], mask)
        )
    texts = {
        key: partial(_strings, array(files["values"]), array(files["lengths"]))
        for key, files in manifest["texts"].items()
    }
    if manifest["warning"]:
        warn(f"{name}, {manifest['warning']}")
    return Opened(name, [(name, manifest["frames"])], keys, texts)


def _strings(values: StoredArray, lengths: StoredArray, frames: Ints) -> Array:
    """As objects, equal texts are shared and a long one widens no other."""
    starts = np.append(0, np.cumsum(read_whole(lengths), dtype=np.int64))
    reader = ValueReader(flat_columns({"text": values}, starts)["text"])
    strings = np.full(len(frames), "", object)
    for piece in pieces(len(frames)):
        own = frames[piece]
        sizes, content = starts[own + 1] - starts[own], reader.read(own)
        firsts = np.cumsum(sizes) - sizes
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike = np.flatnonzero(sizes == size)
            rows = np.lib.stride_tricks.sliding_window_view(content, size)[firsts[alike]]
            distinct, which = np.unique(rows.view(f"S{size}")[:, 0], return_inverse=True)
            decoded = [text.decode(errors="replace") for text in distinct.tolist()]
            strings[piece[alike]] = np.array(decoded, object)[which]
    return strings


def _of_any_shape(values: StoredArray, kinds: StoredArray, shapes: list[list[int]]) -> Column:
    """As in a ragged column, each shape has a run whose frames start at every value."""
    assert isinstance(values.holder, File)
    dtype, step, places = values.dtype.name, values.dtype.itemsize, values.size + 1
    sizes = np.array([0, *map(math.prod, shapes)])
    recipe = conversion(Element(dtype), dtype)
    runs = [filled_run(places, (0, *(shapes[0][1:] if shapes else ())), dtype)]
    for shape, size in zip(map(tuple, shapes), sizes[1:].tolist(), strict=True):
        run = Run(places, values.holder, shape, recipe, values.offset, step, size * step)
        runs.append(run if size else filled_run(places, shape, dtype))
    kind = read_whole(kinds).astype(np.int64)
    return column_of(runs, index=kind * places + np.cumsum(sizes[kind]) - sizes[kind])
