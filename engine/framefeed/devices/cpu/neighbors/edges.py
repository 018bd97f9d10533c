"""Writing the list, once its length is known."""

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.compiling import compiled, compiled_brief
from framefeed.jit.copying import prefetch
from framefeed.jit.intrinsics import copy_bytes
from framefeed.jit.records import Records


@compiled_brief
def count_to_starts(starts: Ints, atom_ptr: Ints, edge_ptr: Ints) -> int:
    """Turn the counts, which follow a zero, into each atom's first edge. Gives the total."""
    for i in range(1, len(starts)):
        starts[i] += starts[i - 1]
    for frame in range(len(atom_ptr)):
        edge_ptr[frame] = starts[atom_ptr[frame]]
    return int(starts[-1])


@compiled
def write_edges(
    atoms: Records, candidates: Array, pairs: Array, starts: Ints, index: Ints, shifts: Array
) -> None:
    """Write what was found for these atoms of `placed` into their places in the list."""
    rows, out, used = np.int64(candidates.ctypes.data), np.int64(shifts.ctypes.data), 0
    for n in range(len(atoms)):
        i, wrap = atoms[n].atom, atoms[n].wrap
        first, stop, a, b, c = starts[i], starts[i + 1], wrap[0], wrap[1], wrap[2]
        if n + 1 < len(atoms) and atoms[n + 1].atom != i + 1:
            # A bin's atoms lie anywhere in the list, which the processor cannot foresee.
            later, count = starts[atoms[n + 1].atom], stop - first
            prefetch(np.int64(index[0].ctypes.data) + 8 * later, 8 * count)
            prefetch(np.int64(index[1].ctypes.data) + 8 * later, 8 * count)
            prefetch(out + 12 * later, 12 * count)
        mine, own, others = pairs[used:], index[0][first:stop], index[1][first:stop]
        for k in range(len(own)):
            own[k] = i
        last = len(own) - 1
        for k in range(last):
            # One move for the whole row, whose `j` the next edge's shift then covers.
            copy_bytes(out + 12 * (first + k), rows + 16 * np.int64(mine[k]), 16)
            others[k] = candidates[mine[k], 3]
        if last >= 0:
            copy_bytes(out + 12 * (first + last), rows + 16 * np.int64(mine[last]), 12)
            others[last] = candidates[mine[last], 3]
        if a or b or c:
            for edge in range(np.uint64(first), np.uint64(stop)):
                shifts[edge, 0] += a
                shifts[edge, 1] += b
                shifts[edge, 2] += c
        used += len(own)
