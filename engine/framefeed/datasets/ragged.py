"""Ragged fields: flat values with offsets, as columns.

A run holds frames of one shape, so frames that all differ in length would need a run each. Instead,
a ragged column has one run for each length that occurs. That run's stored frame `i` is the *window*
of so many rows from row `i`, so its stride is one row and its windows overlap. The column's index
then picks the window that each real frame is.

Take seven rows and the offsets `[0, 2, 5, 7]`. A window may start at any of the rows 0 to 7, so
each run has eight stored frames:

    run  length  stored frames  their windows
    0    3       0 to 7         rows 0:3, 1:4, 2:5, ...
    1    2       8 to 15        rows 0:2, 1:3, 2:4, ...

The real frames are the rows 0:2, 2:5 and 5:7, so the index is `[8 + 0, 0 + 2, 8 + 5]`. Windows that
reach past the last row are never picked.

A frame thus costs one entry of an index, which all fields with these offsets share, and nothing
that reads the column has to know that it is ragged.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.descriptions import opaque
from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError, printable
from framefeed.base.threads import Workers
from framefeed.datasets.host_read import read_whole
from framefeed.datasets.runs import empty_run, row_run, value_recipe
from framefeed.formats.arrays import MAX_ELEMENTS, StoredArray, require_frame
from framefeed.formats.decoders import ArrayDecoder, BlockSharing
from framefeed.formats.gapped import as_blocks
from framefeed.formats.resolve import stored_arrays
from framefeed.ops.stages import Recipe
from framefeed.plan.column import Column, column_from_runs
from framefeed.routes.block_protocols import BlockLayout, BlockReader, StoredWave
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import BlockDecoder
from framefeed.storage.secrets import guard_secrets
from framefeed.storage.urls import without_secrets

_LONGEST_TABULATED = 1 << 20  # Up to this many rows, lengths are found by counting.
_STEP = 1 << 16  # The entries of an index that are worked out at one time.
_OFFSETS = "Offsets are a 0 and then the running total of the frames' lengths."


@opaque
@dataclass(frozen=True, eq=False)
class Ragged:
    """A source for `ff.open_frames` whose frame `i` is `values[offsets[i]:offsets[i + 1]]`.

    Opening reads the offsets, and keeps at most 8 bytes a frame. The values stay where they are.
    See docs/features.md#flat-values-with-offsets.

    The offsets must be a flat list of integers that rise from 0 to the number of rows, since a
    missing first or last offset would lose a frame. Any others are a `DataError`. To use only some
    of the rows, give the rest frames of their own, and leave those out with `subset`.

    Args:
        values: The rows of all frames, end to end: an array, or the path of one.
        offsets: A 0 and then the running total of the frames' lengths: a list, an array or a path.

    Example:
        >>> texts = ff.open_frames({"tokens": ff.Ragged(np.arange(7), [0, 2, 5, 7])})
        >>> len(texts), texts[1]["tokens"].tolist()
        (3, [2, 3, 4])
    """

    values: Any
    offsets: Any

    def __post_init__(self) -> None:
        for name in ("values", "offsets"):
            object.__setattr__(self, name, guard_secrets(getattr(self, name)))

    def __repr__(self) -> str:
        return without_secrets(f"Ragged(values={self.values!r}, offsets={self.offsets!r})")


def open_ragged(ragged: Ragged, label: str) -> tuple[StoredArray, Ints]:
    """Open the values, and read and check the offsets. `label` names arrays that have no path."""
    values = _lone_array(ragged.values, f"{label}.values")
    given = np.asarray(ragged.offsets) if _is_list_of_numbers(ragged.offsets) else ragged.offsets
    offsets = _lone_array(given, f"{label}.offsets")
    if offsets.dtype.kind not in "iu" or len(offsets.shape) != 1 or not offsets.size:
        raise DataError(
            f"{offsets.name} holds {offsets.dtype} of shape {offsets.shape}, but a flat list of "
            f"integers was expected. {_OFFSETS}"
        )
    numbers = read_whole(offsets)
    is_unpacked = numbers.dtype.kind == "f"  # By a scale or a fill value.
    if is_unpacked and not np.all(np.isfinite(numbers) & (numbers == numbers.round())):
        raise DataError(f"{offsets.name} has missing or fractional values. {_OFFSETS}")
    starts = numbers.astype(np.int64, copy=False)
    _require_within(values, starts)
    if starts[0] or starts[-1] < values.shape[0]:
        raise DataError(
            f"The offsets of {values.name} run from {starts[0]:,} to {starts[-1]:,}, so some "
            f"of its {values.shape[0]:,} rows are in no frame. {_OFFSETS} Make them start at 0 and "
            f"end at {values.shape[0]:,}, and leave out any unwanted frames with subset."
        )
    return values, starts


def _is_list_of_numbers(source: Any) -> bool:
    """Return whether this lists the offsets themselves, and not arrays or paths."""
    return isinstance(source, list | tuple | range) and all(map(np.isreal, source[:1]))


def _lone_array(source: Any, label: str) -> StoredArray:
    """Open a source that has to stand for exactly one array."""
    array, *others = stored_arrays(source, label)
    if others:
        raise ValueError(
            f"ff.Ragged takes one array for {printable(label)}, but {printable(array.name)} is one "
            f"of {len(others) + 1}. Pass a list with an ff.Ragged for each pair of values and "
            "offsets."
        )
    return array


def flat_columns(
    arrays: Mapping[str, StoredArray], starts: Ints, dtypes: Mapping[str, str] | None = None
) -> dict[str, Column]:
    """Return columns with one index, whose frame `i` is `array[starts[i]:starts[i + 1]]`.

    `dtypes` names the types to deliver, where they are not their own. `starts` is checked, and not
    kept.
    """
    if not arrays:
        return {}
    for array in arrays.values():
        _require_within(array, starts)
    frames_per_run = int(starts[-1]) + 1
    lengths, index = _index_windows(starts, frames_per_run, next(iter(arrays.values())).name)
    columns = {}
    for name, array in arrays.items():
        recipe = value_recipe(array, (dtypes or {}).get(name))
        windows = _window_column(array, lengths, frames_per_run, recipe)
        columns[name] = replace(windows, index=index)
    return columns


def _require_within(array: StoredArray, starts: Ints) -> None:
    """Refuse offsets whose first or last lies outside the array's rows."""
    if not array.shape:
        raise DataError(f"{array.name} holds a single number, so it has no rows to cut up.")
    if starts[0] < 0 or starts[-1] > array.shape[0]:
        raise DataError(
            f"The offsets of {array.name} run from {starts[0]:,} to {starts[-1]:,}, but it has "
            f"{array.shape[0]:,} rows. {_OFFSETS}"
        )


def require_rising(name: str, starts: Ints) -> None:
    """Refuse offsets that fall anywhere. `name` is that of their values."""
    falls = starts[1:] < starts[:-1]
    if falls.any():
        frame = int(falls.argmax())
        raise DataError(
            f"The offsets of {name} fall from {starts[frame]:,} to {starts[frame + 1]:,} at frame "
            f"{frame:,}. {_OFFSETS}"
        )


def _index_windows(starts: Ints, frames_per_run: int, name: str) -> tuple[Ints, Ints]:
    """Return the length that each run stands for, longest first, and the column's index."""
    require_rising(name, starts)
    # Until the last loop, `ranks[index[frame]]` is the position of a frame's length in `lengths`.
    index = np.subtract(starts[1:], starts[:-1], dtype=np.int64)
    longest = int(index.max(initial=0))
    if longest > _LONGEST_TABULATED:
        lengths, index = np.unique(index, return_inverse=True)
        ranks = np.arange(len(lengths))
    else:  # Counting takes a tenth of the time of sorting.
        occurs = np.bincount(index) > 0 if len(index) else np.ones(1, np.bool_)
        lengths, ranks = np.flatnonzero(occurs), np.cumsum(occurs) - 1
    if len(lengths) * frames_per_run > MAX_ELEMENTS:
        raise DataError(
            f"{name} has {frames_per_run - 1:,} rows in frames of {len(lengths):,} different "
            "lengths, and the limit on their product is 2**56."
        )
    run_starts = (len(lengths) - 1 - ranks) * frames_per_run
    for first in range(0, len(index), _STEP):  # In place, so that no second table is ever held.
        piece = slice(first, min(first + _STEP, len(index)))
        np.add(run_starts[index[piece]], starts[piece], out=index[piece])
    return lengths[::-1], index


def _window_column(
    array: StoredArray, lengths: Ints, frames_per_run: int, recipe: Recipe
) -> Column:
    """Return a column with no index, which has a run of windows for each of `lengths`."""
    shapes = tuple((length, *array.shape[1:]) for length in lengths.tolist())
    require_frame(array.name, shapes[0])
    if array.gap and array.size:  # Several rows are then no extent.
        array = as_blocks(array)
    rows = row_run(array, recipe)
    decoder = rows.decoder
    if decoder is not None:
        source_class = RaggedBlockSource if decoder.access == "blocks" else RaggedSource
        source = source_class(array, decoder, lengths, frames_per_run, first_row=rows.offset)
        rows = rows._replace(source=source, offset=0)

    # There may be hundreds of runs, so their records are copies of two: without bytes, and with.
    templates = column_from_runs([empty_run(1, None, recipe), rows._replace(frames=1)])
    nbytes = lengths * rows.nbytes
    has_bytes = nbytes > 0
    runs = templates.runs.take(has_bytes.astype(np.intp))
    runs["shape"] = np.arange(len(lengths))
    runs["nbytes"] = nbytes
    starts = np.arange(len(lengths) + 1) * frames_per_run
    if decoder is not None:  # It is told no size, so each window needs a number of its own.
        runs["offset"][has_bytes] = starts[:-1][has_bytes]
    return replace(templates, starts=starts, runs=runs, shapes=shapes, ragged=True)


@dataclass(frozen=True, eq=False)
class RaggedSource(ArrayDecoder):
    """The windows of an array that has no extents, put together from its decoded rows.

    Its frames are numbered as the column's stored frames are.
    """

    array: StoredArray
    rows: Any
    """The `ArrayDecoder` of the array's rows. For a `RaggedBlockSource`, a `BlockSource`."""
    lengths: Ints
    """The rows in each window of each run."""
    frames_per_run: int
    first_row: int
    """The number that `rows` has for the first row. In a virtual dataset it need not be 0."""

    @property
    def is_versioned(self) -> bool:
        """Whether its frames can only change with the version of a file, as for its rows."""
        return bool(self.rows.is_versioned)

    def block_sharing(self) -> BlockSharing | None:
        """Return how the rows share blocks."""
        sharing: BlockSharing | None = self.rows.block_sharing()
        return None if sharing is None else sharing._replace(of_rows=True)

    def row_ranges(self, frames: Ints) -> tuple[Ints, Ints]:
        """Return each frame's first row, and how many rows it has."""
        runs, firsts = np.divmod(frames, self.frames_per_run)
        return self.first_row + firsts, self.lengths[runs]

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        firsts, counts = self.row_ranges(frames)
        rows = np.unique(concatenated_ranges(firsts, counts))
        memory, offsets = self.rows.decode(rows)
        # Decoders lay neighbouring rows side by side.
        return memory, offsets[np.searchsorted(rows, firsts)]


class RaggedBlockSource(RaggedSource, BlockDecoder):
    """The windows of an array in blocks, whose rows are decoded in place and on all threads."""

    @property
    def layout(self) -> "_RaggedLayout":
        return _RaggedLayout(self.rows.layout)


class _RaggedLayout(NamedTuple):
    """The `BlockLayout` of windows, which is that of their rows."""

    of_rows: BlockLayout

    @property
    def bitshuffled_bytes(self) -> int:
        return self.of_rows.bitshuffled_bytes

    def reader(
        self, sources: Sequence[RaggedSource], io: str, remote: RemoteReader
    ) -> "_RaggedReader":
        rows = [source.rows for source in sources]
        return _RaggedReader(sources, self.of_rows.reader(rows, io, remote))


class _RaggedReader(NamedTuple):
    """The `BlockReader` of windows, which has each of their rows read to its own address."""

    sources: Sequence[RaggedSource]
    of_rows: BlockReader

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        members, rows, targets = self._expand(members, frames, targets)
        return self.of_rows.read(members, rows, targets, workers)

    def stored_waves(
        self, members: Ints, frames: Ints, targets: Ints, **options: Any
    ) -> Iterator[StoredWave] | None:
        members, rows, targets = self._expand(members, frames, targets)
        return self.of_rows.stored_waves(members, rows, targets, **options)

    def _expand(self, members: Ints, frames: Ints, targets: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the member, the number and the target of every row of these frames."""
        firsts, counts = np.empty_like(frames), np.empty_like(frames)
        for member in np.unique(members).tolist():
            own = members == member
            firsts[own], counts[own] = self.sources[member].row_ranges(frames[own])
        targets = concatenated_ranges(targets, counts, self.sources[0].rows.frame_bytes)
        return members.repeat(counts), concatenated_ranges(firsts, counts), targets


def concatenated_ranges(firsts: Ints, counts: Ints, step: int = 1) -> Ints:
    """Return `counts[i]` numbers from each `firsts[i]` on, `step` apart, end to end."""
    before = np.cumsum(counts) - counts
    numbers: Ints = np.arange(counts.sum()) * step + np.repeat(firsts - before * step, counts)
    return numbers
