"""The boxes of an array that only Python code can slice.

A chunk's boxes are read in *groups*. For a group, the array is read at every combination of the
entries that its boxes take along each axis, and NumPy cuts the boxes from that. A group is halved
while this would read more than its boxes one by one, so boxes that overlap, or that lie in the same
blocks, share their reads.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import cast

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import Sliceable, Slicer, StoredArray
from framefeed.formats.boxes import Boxes
from framefeed.formats.decoders import BoxDecoder, check_files_unchanged, read_slices, split_at

_SKIPPED_BYTES = 32 << 10  # Reading this much more costs less than another call.
_MOST_SPARE_BYTES = 64 << 20  # That a group may hold beyond its boxes.


@dataclass(frozen=True, eq=False)
class SlicedBoxSource(BoxDecoder):
    """The boxes of a `Sliceable`."""

    array: StoredArray
    boxes: Boxes

    @property
    def _sliceable(self) -> Sliceable:
        """The array's storage."""
        return cast(Sliceable, self.array.storage)

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        out = np.empty((len(frames), *self.boxes.shape), self.array.dtype)
        entries = self._entries(frames)
        with self._sliceable.opened() as slicer:
            for group, wanted in self._groups(entries):
                self._require_written(wanted)
                values = self._read(slicer, wanted)
                places = []
                for axis, (own, read) in enumerate(zip(entries, wanted, strict=True)):
                    shape = [len(group)] + [1] * len(entries)
                    shape[1 + axis] = -1
                    places.append(np.searchsorted(read, own[group]).reshape(shape))
                is_the_box = values.size == out[0].size and all(map(_counts_up, places))
                out[group] = values if is_the_box else values[tuple(places)]
        return out, np.arange(len(frames)) * out[0].nbytes

    def _entries(self, frames: Ints) -> list[Ints]:
        """Return a row of each box's stored entries, for each axis up to the last that is cut."""
        axes, corners = self.boxes.axes, self.boxes.corners_of(frames)
        is_cut = [
            axis.picks != range(side) or axis.offsets != range(side)
            for axis, side in zip(axes, self.array.shape, strict=True)
        ]
        entries = []
        for number in range(max(np.flatnonzero(is_cut), default=0) + 1):
            picks, offsets, _ = axes[number]
            places = corners[:, number, None] + _as_array(offsets)
            if isinstance(picks, range):
                entries.append(picks.start + places * picks.step)
            else:
                entries.append(np.array(picks)[places])
        return entries

    def _block(self, axes: int) -> Shape:
        """Return a block's sides along the first axes, which are 1 if none is known."""
        return (self._sliceable.block_shape or (1,) * axes)[:axes]

    def _groups(self, entries: Sequence[Ints]) -> Iterator[tuple[Ints, list[Ints]]]:
        """Yield the positions of each group's boxes, and their sorted entries along each axis."""
        block = self._block(len(entries))
        entry_bytes = math.prod(self.array.shape[len(entries) :]) * self.array.dtype.itemsize
        box_entries = math.prod(own.shape[1] for own in entries)
        places = [own // side for own, side in zip(entries, block, strict=True)]
        blocks_alone = np.prod([1 + np.count_nonzero(np.diff(own), axis=1) for own in places], 0)
        # Boxes that start and end in the same blocks count as one.
        ends = np.column_stack([own[:, [0, -1]] for own in places])
        kinds = np.unique(ends, axis=0, return_inverse=True)[1].ravel()
        waiting = [np.arange(len(entries[0]))]
        while waiting:
            group = waiting.pop()
            wanted = [_distinct(own[group]) for own in entries]
            blocks = math.prod(len(_distinct(own[group])) for own in places)
            alone = blocks_alone[group[np.unique(kinds[group], return_index=True)[1]]].sum()
            spare_bytes = (math.prod(map(len, wanted)) - len(group) * box_entries) * entry_bytes
            if len(group) == 1 or (blocks <= alone and spare_bytes <= _MOST_SPARE_BYTES):
                yield group, wanted
                continue
            spreads = [len(read) / own.shape[1] for read, own in zip(wanted, entries, strict=True)]
            widest = spreads.index(max(spreads))
            waiting += np.array_split(group[np.argsort(entries[widest][group, 0])], 2)

    def _read(self, slicer: Slicer, wanted: Sequence[Ints]) -> Array:
        """Return the values at every combination of these entries. Near ones share a slice."""
        later = self.array.shape[len(wanted) :]
        has_blocks = self._sliceable.block_shape is not None
        entry_bytes = math.prod(later) * self.array.dtype.itemsize
        stretches: list[list[tuple[int, int]]] = []
        for own, side in zip(wanted[::-1], self._block(len(wanted))[::-1], strict=True):
            skipped = np.diff(own // side) - 1
            breaks = skipped > (0 if has_blocks else _SKIPPED_BYTES // entry_bytes)
            stretches.insert(0, list(split_at(breaks)))
            entry_bytes *= max(int(own[stop - 1] - own[start]) + 1 for start, stop in stretches[0])
        out = np.empty((*map(len, wanted), *later), self.array.dtype)
        for piece in product(*stretches):
            parts = [own[start:stop] for own, (start, stop) in zip(wanted, piece, strict=True)]
            key = tuple(slice(int(part[0]), int(part[-1]) + 1) for part in parts)
            sides = (*(each.stop - each.start for each in key), *later)
            values = read_slices(self.array, slicer, key, sides)
            for axis, part in enumerate(parts):
                if len(part) < sides[axis]:
                    values = values.take(part - part[0], axis)
            out[tuple(slice(*ends) for ends in piece)] = values
        return out

    def _require_written(self, wanted: Sequence[Ints]) -> None:
        """Refuse entries that were never written, if no fill value stands for them.

        One entry stands for each block. Without blocks, images are asked for whole, since a virtual
        dataset leaves out what lies between a detector's chips.
        """
        shape = self.array.shape
        axes = len(wanted)
        if self._sliceable.block_shape is None:
            axes = min(axes, max(len(shape) - 2, 1))
        sides = self._block(axes)
        firsts = [_distinct(own // side) * side for own, side in zip(wanted, sides, strict=False)]
        numbers = np.ravel_multi_index(np.ix_(*firsts), shape[:axes]).ravel()
        try:
            self._sliceable.require_written(self.name, shape[:axes], False, numbers)
        except DataError as error:  # Its words are for frames.
            check_files_unchanged(self.array)
            where = ", ".join(f"{own[0]}:{own[-1] + 1}" for own in wanted)
            raise DataError(
                f"Some of [{where}] in {self.name} was never written, and the dataset has no fill "
                "value of its own. Leave that part out with select; framefeed check lists what is "
                "missing."
            ) from error


def _as_array(entries: range | tuple[int, ...]) -> Ints:
    """Return entries as an array. NumPy would go through a range one by one."""
    if isinstance(entries, range):
        return np.arange(entries.start, entries.stop, entries.step)
    return np.array(entries)


def _counts_up(places: Ints) -> bool:
    """Return whether places are 0, 1, 2 and so on."""
    return np.array_equal(places.ravel(), np.arange(places.size))


def _distinct(numbers: Ints) -> Ints:
    """Return the distinct numbers, sorted. Unlike `np.unique`, it is quick on rising stretches."""
    rising = np.sort(numbers, axis=None, kind="stable")
    distinct: Ints = rising[np.append(True, rising[1:] != rising[:-1])]
    return distinct
