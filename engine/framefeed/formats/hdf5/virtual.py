"""A virtual HDF5 dataset as stretches of the datasets behind it."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from framefeed.base.dtypes import Ints, Shape
from framefeed.formats.arrays import StoredArray
from framefeed.formats.hdf5.array import Spans
from framefeed.formats.hdf5.files import h5py, node_at, reading
from framefeed.formats.hdf5.parts import Mapped
from framefeed.read.stores import File

_MOST_SPANS = 1 << 18  # Each becomes a run.


def spans_of(
    dataset: Any, mappings: Sequence[Mapped], describe: Callable[[Any, str, File], StoredArray]
) -> Spans | None:
    """None unless all that is mapped can be read without h5py."""

    @cache
    def source_at(path: str, address: str) -> StoredArray:
        with reading(path) as handle:
            source = node_at(handle, address)
            return describe(source, f"{source.file.filename}#{source.name}", File.at(path))

    arrays: list[StoredArray] = []
    rows, count = [np.empty((0, 4), np.int64)], 0
    for mapping in mappings:
        array = source_at(mapping.path, mapping.address)
        direct = isinstance(array.holder, File) or getattr(array.holder, "blocks", None)
        here = _stretches(mapping.here, dataset.shape, mapping.number)
        there = _stretches(mapping.there, array.shape)
        if not direct or array.dtype != dataset.dtype or here is None or there is None:
            return None
        starts, lengths, firsts = _paired(here, there)
        rows.append(np.stack([starts, lengths, np.full_like(starts, len(arrays)), firsts], axis=1))
        arrays.append(array)
        if (count := count + len(starts)) > _MOST_SPANS:
            return None
    table = np.concatenate(rows)
    starts, lengths, sources, firsts = table[np.argsort(table[:, 0])].T
    if not count or (starts[:-1] + lengths[:-1] > starts[1:]).any():
        return None
    return Spans(tuple(arrays), sources, starts, lengths, firsts)


def _stretches(space: Any, shape: Shape, number: int | None = None) -> tuple[Ints, Ints] | None:
    """The starts and lengths, in C order, of what a selection or its `number`th repeat holds."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return np.zeros(1, np.int64), np.array([math.prod(shape)])
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    if len(space.shape) != len(shape):
        return None
    axes = []
    for side, start, stride, count, block in zip(
        shape, *space.get_regular_hyperslab(), strict=True
    ):
        if number is not None and count == h5py.h5s.UNLIMITED:
            start, count = start + number * stride, 1
        if count == 1 or stride == block:
            stride, count, block = side or 1, 1, count * block
        axes.append((side, range(start, side, stride)[:count], min(block, side)))
    inner = 1
    while len(axes) > 1 and axes[-1][1][:1] == range(1) and axes[-1][2] == axes[-1][0]:
        inner *= axes.pop()[0]
    *outer, (side, places, block) = axes
    if math.prod((len(at) * n or 1) for _, at, n in outer) * len(places) > _MOST_SPANS:
        return None
    rows = np.zeros(1, np.int64)
    for outer_side, outer_places, outer_block in outer:
        indices = np.add.outer(np.array(outer_places, np.int64), np.arange(outer_block)).ravel()
        rows = np.add.outer(rows * outer_side, indices[indices < outer_side]).ravel()
    at = np.array(places, np.int64)
    lengths = np.tile(np.minimum(block, side - at), len(rows))
    return np.add.outer(rows * side, at).ravel() * inner, lengths * inner


def _paired(here: tuple[Ints, Ints], there: tuple[Ints, Ints]) -> tuple[Ints, Ints, Ints]:
    """Cut two selections wherever either breaks: the starts here, lengths, and starts there."""
    befores = [np.append(0, np.cumsum(lengths)) for _, lengths in (here, there)]
    cuts = np.union1d(*befores)
    cuts = cuts[cuts <= min(before[-1] for before in befores)]

    def places(starts: Ints, before: Ints) -> Ints:
        stretch = np.searchsorted(before, cuts[:-1], side="right") - 1
        found: Ints = starts[stretch] + cuts[:-1] - before[stretch]
        return found

    return places(here[0], befores[0]), np.diff(cuts), places(there[0], befores[1])
