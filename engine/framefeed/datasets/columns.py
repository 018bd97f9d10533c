"""Datasets as columns and back, for the stand-ins, which rename and reshape fields."""

import math
from collections.abc import Mapping
from dataclasses import replace

from framefeed.base.dtypes import Array, Element, Ints, Shape, size_of
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.ragged import flat_columns
from framefeed.datasets.runs import conversion
from framefeed.formats.arrays import StoredArray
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
    """`flat_columns` of contiguous arrays in memory, each with its stored and its final type."""
    stored = {
        name: StoredArray(name, a.shape, a.dtype, Memory(name, immovable(a)), known_as=known_as)
        for name, (a, known_as, _) in arrays.items()
    }
    return flat_columns(stored, starts, {name: dtype for name, (*_, dtype) in arrays.items()})
