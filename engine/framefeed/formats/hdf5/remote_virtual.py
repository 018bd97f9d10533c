"""A virtual dataset in a bucket, put together as HDF5 would if it could open the sources."""

import ctypes
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import h5py
import numpy as np

from framefeed.base.dtypes import Array, Shape
from framefeed.base.errors import DataError
from framefeed.formats.hdf5.files import library, linked_name, selected
from framefeed.formats.hdf5.parts import NUMBERS_PAST_THE_END, is_pattern, numbered
from framefeed.read import paths

_LOOKED_AHEAD = 64


class _Piece(NamedTuple):
    """A mapping with no unlimited axis."""

    here: Any
    path: str
    address: str
    there: Any


class Virtual(h5py.Dataset):  # type: ignore[misc]
    """`node_at(path, address)` gives a source, or None. HDF5 is asked for no extent, since it would
    look for the sources to work that out."""

    def __init__(self, identifier: Any, node_at: Callable[[str, str], Any]) -> None:
        super().__init__(identifier, readonly=True)
        self._node_at, self._path = node_at, self.file.filename

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def shape(self) -> Shape:
        mappings = self.virtual_sources()
        paths.look_ahead([self._name(m.file_name) for m in mappings if not is_pattern(m.file_name)])
        growing = {_unlimited_axis(mapping.vspace) for mapping in mappings} - {None}
        if not growing:
            return tuple(self.id.shape)
        ends = [piece.here.get_select_bounds()[1] for piece in self._pieces]
        return tuple(
            max((end[axis] + 1 for end in ends), default=0) if axis in growing else side
            for axis, side in enumerate(mappings[0].vspace.shape)
        )

    def _name(self, given: str, number: int = 0) -> str:
        return linked_name(self._path, numbered(given, number))

    @cached_property
    def _pieces(self) -> list[_Piece]:
        return [piece for mapping in self.virtual_sources() for piece in self._limited(mapping)]

    def _limited(self, mapping: Any) -> Iterator[_Piece]:
        here, given, inner, there = mapping
        if (axis := _unlimited_axis(here)) is None:
            yield _Piece(here, self._name(given), numbered(inner, 0), there)
        elif is_pattern(given) or is_pattern(inner):
            for number in count():
                if number % _LOOKED_AHEAD == 0:
                    ahead = range(number, number + _LOOKED_AHEAD + NUMBERS_PAST_THE_END)
                    paths.look_ahead([self._name(given, later) for later in ahead])
                source = self._name(given, number), numbered(inner, number)
                if self._node_at(*source) is None:
                    return
                yield _Piece(_repeat(here, axis, number), *source, there)
        else:
            source = self._name(given), numbered(inner, 0)
            shape = getattr(self._node_at(*source), "shape", None)
            if shape and (values := selected(there, shape)):
                yield _Piece(_first(here, values), *source, _first(there, values))

    def __getitem__(self, key: Any) -> Array:
        """The key has a slice or an index for each of the first axes."""
        given = [k for k in (key if isinstance(key, tuple) else (key,)) if k is not ...]
        given += [slice(None)] * (self.ndim - len(given))
        picks = [range(side)[pick] for side, pick in zip(self.shape, given, strict=True)]
        ranges = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        out = np.full(list(map(len, ranges)), self.fillvalue, self.dtype)
        if out.size:
            wanted = h5py.h5s.create_simple(self.shape)
            starts, steps = zip(*((r.start, r.step) for r in ranges), strict=True)
            wanted.select_hyperslab(starts, out.shape[: self.ndim], steps)
            for piece in self._pieces:
                self._read_piece(piece, wanted, out)
        return out[tuple(slice(None) if isinstance(pick, range) else 0 for pick in picks)]

    def _read_piece(self, piece: _Piece, wanted: Any, out: Array) -> None:
        here, memory = _within(piece.here, self.shape), h5py.h5s.create_simple(out.shape)
        if not (places := _projected(wanted, memory, here)).get_select_npoints():
            return
        source = self._node_at(piece.path, piece.address)
        if type(source) is not h5py.Dataset:
            raise DataError(
                f"{self._path}#{self.name} takes values from {piece.path}#{piece.address}, which "
                "is missing, or has sources of its own that cannot be followed in a bucket."
            )
        there = _projected(here, _within(piece.there, source.shape), wanted)
        source.id.read(places, there, out)


def _unlimited_axis(space: Any) -> int | None:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    *_, counts, blocks = space.get_regular_hyperslab()
    pairs = enumerate(zip(counts, blocks, strict=True))
    return next((axis for axis, pair in pairs if h5py.h5s.UNLIMITED in pair), None)


def _repeat(space: Any, axis: int, number: int) -> Any:
    """One block along the unlimited axis."""
    starts, strides, counts, blocks = map(list, space.get_regular_hyperslab())
    starts[axis], counts[axis] = starts[axis] + number * strides[axis], 1
    space = space.copy()
    space.select_hyperslab(*map(tuple, (starts, counts, strides, blocks)))
    return space


def _first(space: Any, values: int) -> Any:
    """So many values of an unlimited selection."""
    axis, (starts, strides, counts, blocks) = _unlimited_axis(space), space.get_regular_hyperslab()
    assert axis is not None
    sides = [n * block for n, block in zip(counts, blocks, strict=True)]
    whole, rest = divmod(values // math.prod(sides[:axis] + sides[axis + 1 :]) - 1, blocks[axis])
    box = [
        start + stride * n + side
        for start, stride, n, side in zip(starts, strides, counts, sides, strict=True)
    ]
    box[axis] = starts[axis] + whole * strides[axis] + rest + 1
    space = space.copy()
    space.select_hyperslab((0,) * len(box), (1,) * len(box), None, tuple(box), h5py.h5s.SELECT_AND)
    return space


def _within(space: Any, shape: Shape) -> Any:
    """The same selection, of an array with this shape."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return h5py.h5s.create_simple(shape)
    space = space.copy()
    space.set_extent_simple(shape)
    return space


def _projected(space: Any, onto: Any, part: Any) -> Any:
    """Of two selections whose values pair up, what goes with that `part` of the first."""
    with h5py._objects.phil:
        project = library()["H5Sselect_project_intersection"]
        project.restype = ctypes.c_int64
        if (made := project(*(ctypes.c_int64(s.id) for s in (space, onto, part)))) < 0:
            raise ValueError("a virtual dataset's selections do not pair up")
        return h5py.h5s.SpaceID(made)
