"""Datasets as columns and back, for the stand-ins and tools that rename and reshape fields."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from framefeed.base.dtypes import Array, Element, Ints, Shape, dtype_name, element_size
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset, contents
from framefeed.datasets.ragged import flat_columns
from framefeed.datasets.runs import conversion_recipe, decoded_run
from framefeed.formats.arrays import StoredArray
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import Column, column_from_runs
from framefeed.routes.sources import Decoder, Memory, copy_if_movable


def dataset_columns(dataset: Dataset) -> Mapping[str, Column]:
    """Return the column of each of the dataset's fields."""
    return contents(dataset).columns


def from_columns(columns: Mapping[str, Column], like: Dataset | str) -> Dataset:
    """Make a dataset of these columns.

    If `like` is a dataset, the new one keeps its parts and all else that it knows of its frames.
    Otherwise `like` is the name of the only part.
    """
    if isinstance(like, Dataset):
        return Dataset(replace(contents(like), given_columns=columns))
    frames = len(next(iter(columns.values())))
    return Dataset(Contents(columns, (like,), RunLabels.from_lengths([frames])))


def with_only(dataset: Dataset, fields: Collection[str | None]) -> Dataset:
    """Return the dataset with those of these fields that it has, so that no others are read."""
    columns = dataset_columns(dataset)
    return from_columns({name: columns[name] for name in columns if name in fields}, dataset)


def decoded_column(decoder: Decoder, frames: int, shape: Shape, dtype: object) -> Column:
    """Return a column of the decoder's first `frames` frames, which have this shape and type."""
    dtype = dtype_name(dtype)
    nbytes = math.prod(shape) * element_size(dtype)
    recipe = conversion_recipe(Element(dtype), dtype)
    return column_from_runs([decoded_run(frames, decoder, shape, recipe, nbytes)])


def ragged_columns(arrays: Mapping[str, tuple[Array, str, str]], starts: Ints) -> dict[str, Column]:
    """Return the `flat_columns` of arrays in memory.

    Each entry of `arrays` has a contiguous array, the type of its values, and the type to deliver.
    """
    stored, dtypes = {}, {}
    for name, (array, logical_dtype, dtype) in arrays.items():
        memory = Memory(name, copy_if_movable(array))
        stored[name] = StoredArray(
            name, array.shape, array.dtype, memory, logical_dtype=logical_dtype
        )
        dtypes[name] = dtype
    return flat_columns(stored, starts, dtypes)
