"""Joining the tensors of several batches into the arrays of one search."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.devices.neighbors import FrameError, Structures
from framefeed.jit.records import Fault


class JoinedBatches(NamedTuple):
    """The frames of some batches, end to end, with defaults for what `Structures` may leave out.

    Attributes:
        positions: float64 `(atoms, 3)`.
        atom_ptr: Each frame's first atom, then the total.
        cells: float64 `(frames, 3, 3)`.
        is_periodic: bool `(frames, 3)`.
        types: int32, negative for a virtual atom.
        frame_bounds: Each batch's first frame, then the total.
    """

    positions: Array
    atom_ptr: Ints
    cells: Array
    is_periodic: Array
    types: Array
    frame_bounds: list[int]


def join_batches(batches: Sequence[Structures]) -> JoinedBatches:
    """Copy the batches into one set of arrays.

    Raises:
        FrameError: A batch's `atom_ptr` does not run from 0 to the number of its atoms.
    """
    frame_bounds = [0, *accumulate(batch.atom_ptr.shape[0] - 1 for batch in batches)]
    atom_bounds = [0, *accumulate(batch.positions.shape[0] for batch in batches)]
    frame_count, atom_count = frame_bounds[-1], atom_bounds[-1]
    joined = JoinedBatches(
        positions=np.empty((atom_count, 3)),
        atom_ptr=np.zeros(frame_count + 1, np.int64),
        cells=np.zeros((frame_count, 3, 3)),
        is_periodic=np.zeros((frame_count, 3), bool),
        types=np.zeros(atom_count, np.int32),
        frame_bounds=frame_bounds,
    )
    for number, batch in enumerate(batches):
        frames, atoms = (
            slice(*frame_bounds[number : number + 2]),
            slice(*atom_bounds[number : number + 2]),
        )
        atom_ptr = batch.atom_ptr.numpy()
        if atom_ptr[0] != 0:
            raise FrameError(frames.start, Fault.BAD_BOUNDS)
        if atom_ptr[-1] != atoms.stop - atoms.start:
            raise FrameError(frames.stop - 1, Fault.BAD_BOUNDS)
        joined.atom_ptr[1:][frames] = atom_ptr[1:] + atoms.start
        joined.positions[atoms] = batch.positions.numpy()
        if batch.cells is not None:
            joined.cells[frames] = batch.cells.numpy().reshape(-1, 3, 3)
        if batch.pbc is not None:
            joined.is_periodic[frames] = batch.pbc.numpy().reshape(len(atom_ptr) - 1, -1)
        if batch.types is not None:
            joined.types[atoms] = batch.types.numpy().reshape(-1)
    return joined
