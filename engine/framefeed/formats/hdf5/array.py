"""Reading the HDF5 datasets that have no extents, through h5py."""

import os
import resource
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import Slicer, StoredArray
from framefeed.formats.blocks import BlockArray
from framefeed.formats.hdf5.files import h5py, reading, require_filters
from framefeed.formats.hdf5.parts import Parts
from framefeed.read import paths
from framefeed.read.stores import File

_LEAST_SPARE_DESCRIPTORS = 16  # Other threads may have closed this many since HDF5 ran out.


class Spans(NamedTuple):
    """Stretches of a virtual dataset, in order. Positions count values in C order."""

    arrays: tuple[StoredArray, ...]
    sources: Ints
    """Indices into `arrays`."""
    starts: Ints
    lengths: Ints
    firsts: Ints
    """Where each starts in its source."""


@dataclass(frozen=True, eq=False)
class Hdf5Array:
    """A dataset whose values are not one extent. See `Sliceable`."""

    file: File
    address: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None
    parts: Parts
    blocks: BlockArray | None = None
    """The same values, if they can be decoded without h5py."""
    spans: Spans | None = None
    """Likewise, for a virtual dataset."""

    @contextmanager
    def opened(self) -> Iterator[Slicer]:
        """The file is opened at the first read, since all that is wanted may be in the cache."""
        try:
            with ExitStack() as stack:
                slicer = cache(partial(self._slicer, stack))
                yield lambda key: slicer()(key)
        finally:
            for file in self.parts.files:
                file.confirm_stream()

    def _slicer(self, stack: ExitStack) -> Slicer:
        require_filters(self.parts.filters, f"{self.file.name}#{self.address}")
        has_sources = self.parts.sources and paths.is_local(self.file.name)
        if has_sources and len(self.parts.files) > _spare_descriptors() // 2:
            return self._read_by_frames
        return partial(self._read, stack.enter_context(self._dataset()))

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        with paths.reopening(*self.parts.files), reading(self.file.name) as handle:
            if not paths.is_local(self.file.name):
                yield handle[self.address]
                return
            opened = h5py.h5d.open(handle.id, os.fsencode(self.address), self.parts.access())
            yield h5py.Dataset(opened, readonly=True)

    def _read(self, dataset: Any, key: tuple[slice, ...]) -> Array:
        rank = dataset.ndim
        values = np.asarray(dataset[key[:rank]]).view(self.dtype)
        of_element: Any = (*[slice(None)] * rank, *key[rank:], ...)  # Which may have axes too.
        return np.asarray(values[of_element])

    def _read_by_frames(self, key: tuple[slice, ...]) -> Array:
        """HDF5 keeps each virtual source open until the dataset is closed, and reads those that it
        then cannot open as fill values. So close it whenever it has taken half the descriptors."""
        *before, last = key or [slice(None)]
        waiting, frames = deque(range(*last.indices(self.shape[len(before)]))), []
        while waiting:
            spare = at_first = _spare_descriptors()
            with self._dataset() as dataset:
                while waiting and spare >= at_first // 2:
                    index = waiting.popleft()
                    frames.append(self._read(dataset, (*before, slice(index, index + 1))))
                    spare = _spare_descriptors()
                    if spare < min(_LEAST_SPARE_DESCRIPTORS, at_first // 4 + 1):
                        raise DataError(
                            f"A frame of {self.file.name}#{self.address} needs more files than "
                            "this process may have open. Raise that limit with ulimit -n."
                        )
        return np.concatenate(frames, len(before))


def _spare_descriptors() -> int:
    try:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/dev/fd"))
    except OSError:  # Listing takes one too.
        return 0
