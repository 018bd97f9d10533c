"""Joining the tensors of several batches into the arrays of one search."""

from collections.abc import Sequence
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
    """Copy batches that have the same kinds of tensors into one set of arrays.

    Raises:
        FrameError: A batch's `atom_ptr` does not run from 0 to the number of its atoms.
    """
    atom_ptr, frame_bounds, is_periodic = [0], [0], []
    for batch in batches:
        own, first_atom = batch.atom_ptr.tolist(), atom_ptr[-1]
        frames = len(own) - 1
        if own[0] != 0 or own[-1] != batch.positions.shape[0]:
            raise FrameError(frame_bounds[-1] + (0 if own[0] else frames - 1), Fault.BAD_BOUNDS)
        atom_ptr += [first_atom + stop for stop in own[1:]]
        frame_bounds.append(frame_bounds[-1] + frames)
        pbc = np.zeros(frames, bool) if batch.pbc is None else batch.pbc.numpy()
        is_periodic.append(pbc.repeat(3) if pbc.size == frames else pbc)

    def joined(name: str, dtype: type[np.generic], size: int) -> Array:
        if getattr(batches[0], name) is None:
            return np.zeros(size, dtype)
        arrays = [getattr(batch, name).numpy() for batch in batches]
        return _end_to_end(arrays).astype(dtype, copy=False)

    return JoinedBatches(
        positions=joined("positions", np.float64, 3 * atom_ptr[-1]).reshape(-1, 3),
        atom_ptr=np.array(atom_ptr),
        cells=joined("cells", np.float64, 9 * frame_bounds[-1]).reshape(-1, 3, 3),
        is_periodic=_end_to_end(is_periodic).reshape(-1, 3),
        types=joined("types", np.int32, atom_ptr[-1]),
        frame_bounds=frame_bounds,
    )


def _end_to_end(arrays: Sequence[Array]) -> Array:
    """Return the elements of contiguous arrays of one type, in one flat array.

    NumPy would give up the GIL for each, and getting it back takes longer than the copy.
    """
    return np.frombuffer(bytearray().join(array.data for array in arrays), arrays[0].dtype)
