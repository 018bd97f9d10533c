"""`ff.open_patches`: datasets of boxes that are cut from larger arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from framefeed.base.errors import DataError
from framefeed.datasets.contents import Contents
from framefeed.datasets.counting_axes import CountingAxes
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.fields import common_value_type, ragged_sources
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.member_pairs import list_matches, require_same_matches
from framefeed.datasets.patches.arguments import (
    BoxShape,
    check_at,
    check_select,
    check_shape,
    check_step,
)
from framefeed.datasets.patches.files import FilePatches
from framefeed.datasets.patches.geometry import (
    Cutting,
    FieldArray,
    PartBoxes,
    fit_boxes,
    lacking_axis_advice,
)
from framefeed.datasets.patches.starts import PATCH_PART, PATCH_START, start_column
from framefeed.datasets.ragged import open_ragged, require_rising
from framefeed.datasets.runs import box_run, flag_column, value_recipe, warn_if_slow
from framefeed.formats.arrays import StoredArray, require_length
from framefeed.formats.boxes import Boxes, CornerGrid
from framefeed.formats.hdf5.virtual_blocks import with_source_blocks
from framefeed.formats.resolve import stored_arrays
from framefeed.formats.whole_arrays import whole_arrays
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import Column, column_from_runs
from framefeed.storage import paths


def open_patches(
    source: Any,
    shape: Any,
    *,
    step: Any = 1,
    at: Any = None,
    select: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open arrays as a dataset whose frames are boxes cut from them, such as windows or cubes.

    Only the bytes or blocks that a box needs are read, and nothing is kept for each patch. Patches
    are numbered by file, and then by corner in C order, or in the order of `at`. Each has two more
    fields, of int64: `patch_start` is its corner after `select`, and `patch_part` is the number of
    its file. docs/patches.md follows patches into training, and back together.

    Every field gets the same box. So an axis that is cut has one length in all fields, or else the
    length 1, and then gives that one entry for every patch. Such a field may be a single file,
    which serves all parts.

    Args:
        source: As for `ff.open_frames`, but every array keeps the axes that it is stored with. Each
            file is one part, and files may differ in size along the axes that are cut. A patch
            never leaves its file, and a file that is too small gives none. In an `ff.Ragged` it
            stays within one sequence, and its corner counts the rows of all sequences.
        shape: An entry for each leading axis: a length, a rising list of offsets from the corner
            such as `[0, 6, 12]`, or None for the whole axis. Later axes stay whole, and no axis is
            dropped.
        step: The distance between corners: one number, or one for each entry of `shape`. Where the
            steps do not reach the end, one more patch lies flush with it.
        at: The corners themselves, in place of `step`: whole numbers of shape `(N, len(shape))`,
            which hold for every file, or a list of those with one for each file.
        select: Narrows each array first, as `np.s_[:800, [0, 3, 5], ::2]` does, but with each axis
            taken on its own and none dropped; or a dict of these by field. One that is for all
            fields passes over an axis of length 1 that is longer in another field.
        storage_options: The settings and keys for a bucket. See docs/bucket-access.md#credentials.

    Returns:
        A `Dataset` with a part for each file.

    Raises:
        DataError: No file is large enough for a box, a box of `at` is outside its array, `select`
            is out of range, or the axes of fields or files disagree.
        FileNotFoundError: A path does not exist.

    Example:
        >>> np.save("days.npy", np.arange(40).reshape(10, 4))
        >>> pairs = ff.open_patches("days.npy", ([0, 2],), step=3, select=np.s_[:, [0, 3]])
        >>> [int(patch["patch_start"]) for patch in pairs]
        [0, 3, 6, 7]
        >>> pairs[1]["frames"].tolist()
        [[12, 15], [20, 23]]
    """
    sources = source if isinstance(source, Mapping) else {"frames": source}
    _check_field_names(sources)
    box = check_shape(shape)
    cutting = Cutting(
        shape=box,
        steps=check_step(step, box),
        selections=check_select(select, sources),
        is_selection_shared=not isinstance(select, Mapping),
    )
    if at is not None and max(cutting.steps) > 1:
        raise ValueError("at gives the corners themselves, so it does not go with a step.")
    with paths.storage_session(storage_options):
        fields = _open_arrays(sources)
    require_same_matches({name: list_matches([a for a, _ in own]) for name, own in fields.items()})
    model, parts = _pair_files(fields, box)
    listed = [None] * len(parts) if at is None else check_at(at, len(box), len(parts))
    fitted = [fit_boxes(part, cutting, own) for part, own in zip(parts, listed, strict=True)]
    if all(part.why_none for part in fitted):
        others = f" Nor does one fit the {len(parts) - 1:,} other files." if len(parts) > 1 else ""
        raise DataError(f"{fitted[0].why_none}{others}")
    return Dataset(_contents(fields, model, parts, fitted))


def _check_field_names(sources: Mapping[Any, Any]) -> None:
    """Refuse no fields at all, and names that a field cannot have."""
    if not sources:
        raise ValueError("open_patches needs at least one field.")
    for name in sources:
        if not isinstance(name, str):
            raise TypeError(f"Field names must be strings, not {name!r}.")
        if name in (PATCH_START, PATCH_PART):
            raise ValueError(f"No field may be called {name!r}: every patch has that key.")


def _open_arrays(sources: Mapping[str, Any]) -> dict[str, list[FieldArray]]:
    """Describe each field's arrays. Fields with the same source share them."""
    opened: dict[object, list[FieldArray]] = {}
    fields = {}
    for name, source in sources.items():
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in opened:
            opened[key] = _open_source(name, source)
        fields[name] = opened[key]
    return fields


def _open_source(name: str, source: Any) -> list[FieldArray]:
    """Describe the arrays of one field."""
    ragged = [open_ragged(each, repr(name)) for each in ragged_sources(name, source)]
    for array, starts in ragged:
        require_rising(array.name, starts)
    if ragged:
        return [FieldArray(with_source_blocks(array), starts) for array, starts in ragged]
    arrays = whole_arrays(stored_arrays(source, repr(name)))
    return [FieldArray(with_source_blocks(array)) for array in arrays]


def _pair_files(
    fields: Mapping[str, list[FieldArray]], shape: BoxShape
) -> tuple[str, list[dict[str, FieldArray]]]:
    """Return the field that the parts are named after, and each part's array of every field."""
    model = max(fields, key=lambda name: len(fields[name]))
    count = len(fields[model])
    for name, arrays in fields.items():
        first = arrays[0].array
        cut_sides = [side for side, own in zip(first.shape, shape, strict=False) if own is not None]
        if len(arrays) != count and not (len(arrays) == 1 and 1 in cut_sides):
            raise DataError(
                f"Field {model!r} has {count:,} files, from {fields[model][0].array.name} on, but "
                f"{name!r} has {len(arrays):,}, from {first.name} on. Each part needs a file of "
                "every field. To use one file in all parts, list it once for each."
                f"{lacking_axis_advice(fields[model][0].array, first)}"
            )
    return model, [
        {name: arrays[number % len(arrays)] for name, arrays in fields.items()}
        for number in range(count)
    ]


def _contents(
    fields: Mapping[str, list[FieldArray]],
    model: str,
    parts: Sequence[Mapping[str, FieldArray]],
    fitted: Sequence[PartBoxes],
) -> Contents:
    """Return the contents of the patches of all parts."""
    corners = [part.corners for part in fitted]
    lengths = [len(own) for own in corners]
    part_names = tuple(array.name for array, _ in fields[model])
    require_length(f"The patches, from {part_names[0]} on,", sum(lengths))
    frame_parts = RunLabels.from_lengths(lengths)
    by_field = {
        name: [
            (part[name].array, own.by_field[name]) for part, own in zip(parts, fitted, strict=True)
        ]
        for name in fields
    }
    columns = {name: _column(arrays) for name, arrays in by_field.items()}
    warn_if_slow(columns.values())
    columns[PATCH_START] = start_column(corners)
    columns[PATCH_PART] = flag_column(range(len(parts)), lengths, "int64")
    counts = [own.counts if isinstance(own, CornerGrid) else (len(own),) for own in corners]
    orders = [
        FileOrder.of((a.name for a, _ in fields[name]), (a.text_order for a, _ in fields[name]))
        for name in dict.fromkeys([model, *fields])
    ]
    files = zip(frame_parts.starts.tolist(), zip(*by_field.values(), strict=True), strict=False)
    return Contents(
        columns,
        part_names,
        frame_parts,
        scan_shape=counts[0] if len(counts) == 1 else None,
        file_order=FileOrder.side_by_side(orders),
        counting_axes=CountingAxes.of(counts),
        matches={
            name: list_matches([own[name].array for own in parts], lengths) for name in fields
        },
        patches=tuple(file for file in map(FilePatches._make, files) if len(file.corners)),
    )


def _column(arrays: Sequence[tuple[StoredArray, Boxes]]) -> Column:
    """Return the column of one field, whose boxes must have one shape in all files."""
    dtype = common_value_type([array for array, _ in arrays])
    filled = [(array, boxes) for array, boxes in arrays if len(boxes.corners)] or arrays[:1]
    first, expected = filled[0][0], filled[0][1].shape
    for array, boxes in filled:
        if boxes.shape != expected:
            same = [own == other for own, other in zip(boxes.shape, expected, strict=False)]
            raise DataError(
                f"Patches of {first.name} have the shape {expected}, but those of {array.name} "
                f"have {boxes.shape}, which differs along axis {[*same, False].index(False)}. "
                "Files may differ only along the axes that are cut, so give that axis a length in "
                "shape, or narrow it with select."
            )
    return column_from_runs(
        box_run(array, boxes, value_recipe(array, dtype)) for array, boxes in filled
    )
