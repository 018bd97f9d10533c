"""What an entry of the parse cache holds, and opening one as columns.

An entry is a folder of plain .npy files, which `cache_writer.py` writes. Its manifest.json has:

- `source`, `format` and `variant`: what it was parsed from.
- `frames`: their number.
- `starts`: the file with each frame's first atom, and then the total.
- `keys`: a line for each key of numbers.
- `texts`: for each key of text, the files `values`, with the UTF-8 of all frames end to end, and
  `lengths`, with each frame's number of bytes.
- `spellings`: the same, for the text from which a key's numbers were read.
- `units`: those that the file states, or null.
- `key_units`, `numbered_keys` and `warning`: as in `AtomFile`.

A line of `keys` has `key` and `layout`, as in `FileKey`; `follows`, `having` and `bare`, which are
its `matches_atom_count`, `n_present` and `is_bare`; and these:

- `values`: the file of the values. In the layout `atom` it has a row for each atom, and in `frame`
  one for each frame, with zeros where a frame lacks the key. In `other` it is flat.
- `sparse`: whether those zeros are left out, as they are for large rows.
- `mask`: the file with a boolean for each frame. It may be missing if all frames have the key.
- `shapes` and `kinds`, in the layout `other`: the list of shapes that values have, and the file
  with each frame's number in that list, from 1. A frame that lacks the key has 0, and no values.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints, Shape
from framefeed.datasets.atoms.atom_file import AtomFile, FileKey
from framefeed.datasets.atoms.table import decode_text
from framefeed.datasets.host_read import ValueReader, array_column, read_whole
from framefeed.datasets.ragged import flat_columns
from framefeed.datasets.runs import conversion_recipe, filled_run
from framefeed.datasets.texts import TextReader
from framefeed.formats.arrays import StoredArray
from framefeed.formats.npy import open_npy
from framefeed.plan.column import Column, Run, column_from_runs, frame_slices

MANIFEST = "manifest.json"


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    """Write an entry's manifest, and wait until it is on the disk."""
    with (folder / MANIFEST).open("w") as stream:
        json.dump(manifest, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return an entry's manifest. Raises FileNotFoundError, or ValueError if it is damaged."""
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes().decode())
    return manifest


def open_entry(folder: Path, name: str) -> AtomFile:
    """Open the entry that was parsed from the file `name`.

    Raises FileNotFoundError or ValueError if any of it is missing or cut short.
    """

    def array(file: str) -> StoredArray:
        return open_npy(f"{folder}/{file}")

    def text_readers(files_by_key: Mapping[str, Mapping[str, str]]) -> dict[str, TextReader]:
        return {
            key: partial(
                _read_texts, f"{key!r} in {name}", array(files["values"]), array(files["lengths"])
            )
            for key, files in files_by_key.items()
        }

    manifest = read_manifest(folder)
    lines = manifest["keys"]
    starts = read_whole(array(manifest["starts"]))
    # These are made together, so that they share one index of the frames.
    filled = [line["values"] for line in lines if line["layout"] == "atom" and not line["sparse"]]
    per_atom = flat_columns({file: array(file) for file in filled}, starts)
    keys = []
    for line in lines:
        mask = array(line["mask"]) if line["having"] < manifest["frames"] else None
        if line["layout"] == "other":
            column = _mixed_column(array(line["values"]), array(line["kinds"]), line["shapes"])
        elif mask is not None and line["sparse"]:
            counts = np.diff(starts) if line["layout"] == "atom" else None
            column = _sparse_column(array(line["values"]), read_whole(mask), counts)
        elif line["layout"] == "frame":
            column = array_column(array(line["values"]))
        else:
            column = per_atom[line["values"]]
        stored = FileKey(
            line["key"],
            column,
            line["layout"],
            matches_atom_count=line["follows"],
            n_present=line["having"],
            mask=None if mask is None else array_column(mask),
            is_bare=line["bare"],
        )
        keys.append(stored)
    texts, spellings = text_readers(manifest["texts"]), text_readers(manifest["spellings"])
    parts = [(name, manifest["frames"])]
    return AtomFile(
        name,
        parts,
        keys,
        texts,
        units=manifest["units"],
        spellings=spellings,
        key_units=manifest["key_units"],
        numbered_keys=manifest["numbered_keys"],
        warning=manifest["warning"],
    )


def _read_texts(where: str, values: StoredArray, lengths: StoredArray, frames: Ints) -> Array:
    """Return some frames' texts, from one key's two files. Messages call the key `where`.

    They are objects, so that equal texts are shared and a long one widens no other.
    """
    starts = np.append(0, np.cumsum(read_whole(lengths), dtype=np.int64))
    reader = ValueReader(flat_columns({"text": values}, starts)["text"])
    strings = np.full(len(frames), "", object)
    for places in frame_slices(len(frames)):
        wanted = frames[places]
        sizes = starts[wanted + 1] - starts[wanted]
        content = reader.read(wanted)
        offsets = np.cumsum(sizes) - sizes
        # Texts of one size are the rows of a matrix, so NumPy can find the distinct ones to decode.
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike = np.flatnonzero(sizes == size)
            rows = np.lib.stride_tricks.sliding_window_view(content, size)[offsets[alike]]
            distinct, which = np.unique(rows.view(f"V{size}")[:, 0], return_inverse=True)
            decoded = [decode_text(text, where) for text in distinct.tolist()]
            strings[places[alike]] = np.array(decoded, object)[which]
    return strings


def _mixed_column(values: StoredArray, kinds: StoredArray, shapes: list[list[int]]) -> Column:
    """Return the column of a key in the layout `other`. A frame that lacks it has no rows."""
    absent_shape = (0, *shapes[0][1:]) if shapes else (0,)
    forms = [(absent_shape, False), *((tuple(shape), True) for shape in shapes)]
    return _column_of_forms(values, forms, read_whole(kinds).astype(np.int64))


def _sparse_column(values: StoredArray, present: Array, counts: Ints | None) -> Column:
    """Return a column that is zero in the frames that are not `present`, which `values` leaves out.

    `counts` are the frames' atoms, if `values` has a row for each atom.
    """
    row = values.shape[1:]
    if counts is None:
        return _column_of_forms(values, [(row, False), (row, True)], present.astype(np.int64))
    codes, kinds = np.unique(2 * counts + present, return_inverse=True)
    forms = [((code // 2, *row), code % 2 == 1) for code in codes.tolist()]
    return _column_of_forms(values, forms, kinds)


def _column_of_forms(
    values: StoredArray, forms: Sequence[tuple[Shape, bool]], kinds: Ints
) -> Column:
    """Return a column whose stored frames lie end to end in `values`.

    A form is a shape, and whether such frames are stored or are zeros. `kinds` has the number of
    each frame's form. As in a ragged column, each form has a run in which a frame starts at every
    element of `values`. The column's index picks, for each real frame, its run and its start.
    """
    assert values.file is not None
    dtype, itemsize = values.dtype.name, values.dtype.itemsize
    run_frames = values.size + 1
    sizes = np.array([math.prod(shape) if is_stored else 0 for shape, is_stored in forms])
    recipe = conversion_recipe(Element(dtype), dtype)
    runs = []
    for (shape, _), size in zip(forms, sizes.tolist(), strict=True):
        if size:
            run = Run(
                run_frames,
                values.file,
                shape,
                recipe,
                offset=values.offset,
                stride=itemsize,
                nbytes=size * itemsize,
            )
        else:
            run = filled_run(run_frames, shape, dtype)
        runs.append(run)
    starts = np.cumsum(sizes[kinds]) - sizes[kinds]
    return column_from_runs(runs, index=kinds * run_frames + starts)
