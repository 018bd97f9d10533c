"""Flat values with offsets, as columns.

Such a column has a run for each length that occurs, whose frame `i` is the window of that many rows
from row `i`. A frame then costs one entry of an index, which all fields with these offsets share.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from framefeed.base.dtypes import Ints, stored_element
from framefeed.base.errors import DataError
from framefeed.base.warn import warn
from framefeed.datasets.runs import conversion, empty_run, row_run
from framefeed.datasets.values import read_whole
from framefeed.datasets.windows import BlockWindows, Windows
from framefeed.formats.address import stored_arrays
from framefeed.formats.arrays import MAX_ELEMENTS, StoredArray, require_frame
from framefeed.formats.blocks.frames import Blocked
from framefeed.ops.stages import Recipe
from framefeed.plan.column import Column, column_of
from framefeed.read.addresses import without_secrets
from framefeed.read.sources import Memory
from framefeed.read.stores import File

_LONGEST_TABULATED = 1 << 20
_STEP = 1 << 16
_OFFSETS = "Offsets are a 0 and then the running total of the frames' lengths."


@dataclass(frozen=True, eq=False)
class Ragged:
    """A source whose frame `i` is `values[offsets[i]:offsets[i + 1]]`. Each is an array or a path.

    The offsets are read when the dataset is opened. The values stay where they are.
    """

    values: Any
    offsets: Any

    def __repr__(self) -> str:
        return without_secrets(f"Ragged(values={self.values!r}, offsets={self.offsets!r})")


def values_and_starts(ragged: Ragged, label: str) -> tuple[StoredArray, Ints]:
    """The values, and the offsets in memory."""
    values = _lone_array(ragged.values, f"{label}.values")
    given = np.asarray(ragged.offsets) if _is_numbers(ragged.offsets) else ragged.offsets
    offsets = _lone_array(given, f"{label}.offsets")
    if offsets.dtype.kind not in "iu" or len(offsets.shape) != 1 or not offsets.size:
        raise DataError(
            f"{offsets.name} holds {offsets.dtype} of shape {offsets.shape}, but a flat list of "
            f"integers was expected. {_OFFSETS}"
        )
    starts = read_whole(offsets).astype(np.int64, copy=False)
    _require_within(values, starts)
    if starts[0] or starts[-1] < values.shape[0]:
        warn(
            f"The offsets of {values.name} run from {starts[0]:,} to {starts[-1]:,}, so some "
            f"of its {values.shape[0]:,} rows are in no frame. {_OFFSETS}"
        )
    return values, starts


def _is_numbers(source: Any) -> bool:
    return isinstance(source, list | tuple | range) and all(map(np.isreal, source[:1]))


def _lone_array(source: Any, label: str) -> StoredArray:
    array, *others = stored_arrays(source, label)
    if others:
        raise ValueError(
            f"ff.Ragged takes one array for {label}, but {array.name} is one of {len(others) + 1}. "
            "Pass a list with an ff.Ragged for each pair of values and offsets."
        )
    return array


def flat_columns(
    arrays: Mapping[str, StoredArray],
    starts: Ints,
    dtypes: Mapping[str, str] | None = None,
    axis: str = "",
) -> dict[str, Column]:
    """Columns with one index, whose frame `i` is rows `starts[i]` to `starts[i + 1]` of an array.

    `dtypes` names the types to deliver, where they are not those stored. With an `axis`, the fields
    share `<axis>_ptr` or `<axis>_mask`. `starts` is checked, and not kept.
    """
    if not arrays:
        return {}
    for array in arrays.values():
        _require_within(array, starts)
    places = int(starts[-1]) + 1
    lengths, index = _numbered_windows(starts, places, next(iter(arrays.values())).name)
    columns = {}
    for name, array in arrays.items():
        element = stored_element(array.dtype, array.name, array.known_as)
        recipe = conversion(element, (dtypes or {}).get(name, element.name))
        columns[name] = replace(_windows(array, lengths, places, recipe), index=index, axis=axis)
    return columns


def _require_within(array: StoredArray, starts: Ints) -> None:
    if not array.shape:
        raise DataError(f"{array.name} holds a single number, so it has no rows to cut up.")
    if starts[0] < 0 or starts[-1] > array.shape[0]:
        raise DataError(
            f"The offsets of {array.name} run from {starts[0]:,} to {starts[-1]:,}, but it has "
            f"{array.shape[0]:,} rows. {_OFFSETS}"
        )


def _numbered_windows(starts: Ints, places: int, name: str) -> tuple[Ints, Ints]:
    """The lengths that occur, longest first, and each frame's number among the runs of those."""
    if (falls := starts[1:] < starts[:-1]).any():
        frame = int(falls.argmax())
        raise DataError(
            f"The offsets of {name} fall from {starts[frame]:,} to {starts[frame + 1]:,} at frame "
            f"{frame:,}. {_OFFSETS}"
        )
    index = np.subtract(starts[1:], starts[:-1], dtype=np.int64)
    longest = int(index.max(initial=0))
    if longest > _LONGEST_TABULATED:
        lengths, index = np.unique(index, return_inverse=True)
        kinds = np.arange(len(lengths))
    else:  # Counting takes a tenth of the time of sorting.
        occurs = np.bincount(index) > 0 if len(index) else np.ones(1, np.bool_)
        lengths, kinds = np.flatnonzero(occurs), np.cumsum(occurs) - 1
    if len(lengths) * places > MAX_ELEMENTS:
        raise DataError(
            f"{name} has {places - 1:,} rows in frames of {len(lengths):,} different lengths, and "
            "the limit on their product is 2**56."
        )
    firsts = (len(lengths) - 1 - kinds) * places
    for first in range(0, len(index), _STEP):  # In place, so that no second table is ever held.
        piece = slice(first, min(first + _STEP, len(index)))
        np.add(firsts[index[piece]], starts[piece], out=index[piece])
    return lengths[::-1], index


def _windows(array: StoredArray, lengths: Ints, places: int, recipe: Recipe) -> Column:
    """A run of `places` frames for each length. There may be hundreds, so one is the model."""
    tail = array.shape[1:]
    shapes = tuple((length, *tail) for length in lengths.tolist())
    require_frame(array.name, shapes[0])
    if array.gap:
        raise ValueError(f"{array.name} has gaps between its rows, so it cannot be ragged.")
    row, step = row_run(array, recipe), 0
    if not isinstance(row.source, File | Memory | np.ndarray):
        kind = BlockWindows if isinstance(row.source, Blocked) else Windows
        windows = kind(array, row.source, lengths, places, row.offset)
        row, step = row._replace(source=windows, offset=0), places
    models = column_of([empty_run(1, None, recipe), row._replace(frames=1)])
    numbers, is_filled = np.arange(len(lengths)), lengths * row.nbytes > 0
    runs = models.runs.take(is_filled)
    runs["shape"], runs["nbytes"] = numbers, lengths * row.nbytes
    runs["offset"] += is_filled * numbers * step
    starts = np.arange(len(lengths) + 1) * places
    return replace(models, starts=starts, runs=runs, shapes=shapes, ragged=True)
