"""Parts of an HDF5 dataset that were never written, and read as its fill value."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks import grid_of
from framefeed.formats.hdf5.array import Hdf5Array
from framefeed.formats.hdf5.files import h5py, reading


def never_written(array: StoredArray) -> Iterator[str]:
    """A sentence for each dataset behind `array` that has such parts. It lists every block."""
    holder = array.holder
    if not isinstance(holder, Hdf5Array):
        return
    own = {(holder.file.name, holder.address): (array.name, array.shape)}
    for (path, address), (name, _) in (own | holder.parts.sources).items():
        with reading(path) as handle:
            dataset = handle[address]
            if dataset.size and (gap := _gap(dataset)):
                yield f"{name}: {gap}. HDF5 gives the fill value there."


def _gap(dataset: Any) -> str | None:
    if dataset.is_virtual:
        return _unmapped(dataset)
    if dataset.chunks:
        return _unwritten_blocks(dataset)
    stored = dataset.external or dataset.id.get_storage_size()
    return None if stored else "its values were never written"


def _unwritten_blocks(dataset: Any) -> str | None:
    grid = grid_of(dataset.shape, dataset.chunks)
    total, length = math.prod(grid), dataset.chunks[0]
    if (missing := total - dataset.id.get_num_chunks()) <= 0:
        return None
    written: Counter[int] = Counter()
    dataset.id.chunk_iter(lambda block: written.update([block.chunk_offset[0] // length]))
    first = next(row for row in range(grid[0]) if written[row] < total // grid[0]) * length
    return (
        f"{missing:,} of {total:,} blocks were never written, the first at index {first:,} of "
        "axis 0"
    )


def _unmapped(dataset: Any) -> str | None:
    """Whole entries of the first axis only: gaps within a frame lie between a detector's chips."""
    spans = [(dataset.shape[0], dataset.shape[0])] if dataset.shape else []
    for space, *_ in dataset.virtual_sources():
        kind = space.get_select_type()
        if kind == h5py.h5s.SEL_ALL:
            return None
        if kind == h5py.h5s.SEL_HYPERSLABS:
            spans.append(_span(space))
    covered = 0
    for start, stop in sorted(spans):
        if start > covered:
            return f"indices {covered:,} to {start - 1:,} of axis 0 were never written or mapped"
        covered = max(covered, stop)
    return None


def _span(space: Any) -> tuple[int, int]:
    """From a selection's first index on axis 0 to past its last. h5py bounds no unlimited one."""
    if space.is_regular_hyperslab():
        start, stride, count, block = (axes[0] for axes in space.get_regular_hyperslab())
        return start, start + stride * (count - 1) + block
    low, high = space.get_select_bounds()
    return low[0], high[0] + 1
