"""Users' own objects: arrays, tensors, and anything with array indexing."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from framefeed.base.dtypes import UNKNOWN_TO_NUMPY, Array, Shape, address_of, name_of, to_numpy
from framefeed.base.errors import DataError
from framefeed.base.locks import lock_for
from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray, Strided, require_shape
from framefeed.read.sources import Memory, immovable
from framefeed.read.stores import File


@dataclass(frozen=True, eq=False)
class _Concurrent:
    """An array of a library that lets several threads index it at once."""

    array: Any
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Any

    def __getitem__(self, key: Any) -> Any:
        values = self.array[key]
        # NumPy would ask Dask for the values alone, and their mask would go with no warning.
        return values.compute() if hasattr(values, "compute") else values


def _concurrent(source: Any, name: str) -> _Concurrent | None:
    """A user's subclass is not taken for the library's own, since it may add state."""
    match type(source).__module__.partition(".")[0], type(source).__name__:
        case "tensorstore", "TensorStore":
            array = source.translate_to[0]  # A slice keeps the indices that it had in the whole.
            chunks = array.chunk_layout.read_chunk.shape
            return _Concurrent(array, array.shape, array.dtype.numpy_dtype, chunks)
        case "dask", "Array":
            if np.isnan(source.shape).any():
                raise DataError(f"The shape of {name} is unknown. Call its compute_chunk_sizes().")
            return _Concurrent(source, source.shape, source.dtype, source.chunksize)
        case "zarr", "Array":
            return _Concurrent(source, source.shape, source.dtype, source.chunks)
    return None


def lock_of(thing: object) -> AbstractContextManager[Any]:
    """The lock to hold while indexing a user's object, whichever fields and datasets share it."""
    return nullcontext() if isinstance(thing, _Concurrent) else lock_for(thing)


def in_memory(source: Any, name: str) -> StoredArray:
    """Describe a tensor, an array, or anything with `shape`, `dtype` and array indexing."""
    known_as = None
    if isinstance(source, torch.Tensor | np.ndarray):
        source, known_as = plain_array(source, name)
    source = _concurrent(source, name) or source
    if not all(hasattr(source, member) for member in ("shape", "dtype", "__getitem__")):
        raise TypeError(
            f"The source of {name} must be a path, an ff.Raw or an array, not "
            f"{type(source).__name__}. For a list of numbers, pass np.asarray(numbers)."
        )
    shape, dtype = tuple(int(side) for side in source.shape), np.dtype(source.dtype)
    require_shape(name, shape)
    if isinstance(source, np.ndarray):
        if mapped := _mapped_file(source):
            return mapped
        memory = Memory(name, immovable(source))
        source = memory if memory.array.flags.c_contiguous else Strided(memory)
    return StoredArray(name, shape, dtype, source, known_as=known_as)


def plain_array(values: Any, name: str) -> tuple[Array, str | None]:
    """Values as a NumPy array with no mask, and the name of their type if NumPy lacks it."""
    if isinstance(values, torch.Tensor):
        dtype = name_of(values.dtype, f"The type of {name}")
        return to_numpy(values), dtype if dtype in UNKNOWN_TO_NUMPY else None
    items = values if isinstance(values, list | tuple) else [values]
    if any(map(np.ma.is_masked, items)):
        warn(
            f"The mask of {name} is dropped, so the values under it are delivered as data. Give "
            "array.filled(value), and np.ma.getmaskarray(array) as another field if you need it."
        )
    return values if isinstance(values, np.memmap) else np.asarray(values), None


def _mapped_file(array: Any) -> StoredArray | None:
    """A read-only memmap as the part of the file that it shows, which every route can read."""
    if not (isinstance(array, np.memmap) and array.mode == "r" and array.filename and array.size):
        return None
    if not array.flags.forc:
        return None
    path, address = os.fspath(array.filename), address_of(array)
    # Only the system knows where a view begins, and whether the name is still that file's.
    with suppress(OSError, DataError), open("/proc/self/maps", "rb") as mappings:
        file = File.at(path)
        for line in mappings:
            span, _, offset, _, inode = line.split()[:5]
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address < stop and int(inode) == os.stat(path).st_ino:
                first = int(offset, 16) + address - start
                if first + array.nbytes > file.size:
                    break
                fortran = not array.flags.c_contiguous
                return StoredArray(path, array.shape, array.dtype, file, first, fortran)
    return None
