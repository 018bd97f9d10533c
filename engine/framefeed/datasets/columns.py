"""Datasets as columns and back, for the stand-ins, which rename and reshape fields."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints, Shape, size_of
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.runs import conversion
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, Run, column_of
from framefeed.read.sources import Decoder, Memory, immovable


def columns_of(dataset: Dataset) -> Mapping[str, Column]:
    return contents(dataset).columns


def from_columns(columns: Mapping[str, Column], like: Dataset | str) -> Dataset:
    """Columns for the frames of another dataset, or for those of one part with this name."""
    if isinstance(like, Dataset):
        return Dataset(replace(contents(like), source=columns))
    frames = len(next(iter(columns.values())))
    return Dataset(Contents(columns, (like,), Membership.from_lengths([frames])))


def decoded_column(decoder: Decoder, frames: int, shape: Shape, dtype: str) -> Column:
    nbytes, recipe = math.prod(shape) * size_of(dtype), conversion(Element(dtype), dtype)
    return column_of([Run(frames, decoder, shape, recipe, stride=1, nbytes=nbytes)])


def ragged_columns(arrays: Mapping[str, tuple[Array, str, str]], starts: Ints) -> dict[str, Column]:
    """Frame `i` is rows `starts[i]` to `starts[i + 1]` of an array, with a stored and final type.

    There is a run for each length, whose frame `i` is the window of that many rows from row `i`. So
    a frame costs one entry of an index that the columns share, and not a run of each.
    """
    lengths, kinds = np.unique(np.diff(starts), return_inverse=True)
    windows, columns = int(starts[-1]) + 1, {}
    index = kinds * windows + starts[:-1]
    for name, (array, stored, dtype) in arrays.items():
        source, recipe, row = (
            Memory(name, immovable(array)),
            conversion(Element(stored), dtype),
            array[:1].nbytes,
        )
        runs = (
            Run(windows, source, (n, *array.shape[1:]), recipe, 0, row if n else 0, n * row)
            for n in lengths.tolist()
        )
        columns[name] = column_of(runs, index=index)
    return columns
