"""Writing the neighbour lists of some batches, once their lengths are known.

The search has met the atoms bin by bin, but a list is sorted by `i`. So each atom's pairs go to a
range of their own, from `starts[i]` to `starts[i + 1]`. Nothing outside those ranges is written,
which lets several threads write their pieces at once.
"""

from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.compiling import compiled, compiled_brief
from framefeed.jit.copying import prefetch
from framefeed.jit.intrinsics import copy_bytes
from framefeed.jit.records import Records

_INDEX_BYTES, _SHIFT_BYTES, _CANDIDATE_BYTES = 8, 12, 16


class Lists(NamedTuple):
    """The lists of consecutive batches, in shared arrays.

    Attributes:
        ends: For each batch in turn, the `i` of all its pairs and then their `j`.
        shifts: A row for each pair.
        atom_bounds: Each batch's first atom in the search, then the one after the last batch.
        place_bounds: The same for the places in `shifts`, of which a list may have spare ones.
    """

    ends: Ints
    shifts: Array
    atom_bounds: Ints
    place_bounds: Ints


@compiled_brief
def counts_to_starts(starts: Ints) -> None:
    """Turn the atoms' counts, which follow a zero, into their first pairs."""
    for i in range(1, len(starts)):
        starts[i] += starts[i - 1]


@compiled_brief
def write_spare_edges(starts: Ints, lists: Lists, atom: int) -> None:
    """Fill the places after each list's pairs with `atom` and its image along the first axis."""
    ends, shifts, atom_bounds, place_bounds = lists
    for batch in range(len(place_bounds) - 1):
        first, stop = place_bounds[batch], place_bounds[batch + 1]
        pairs = starts[atom_bounds[batch + 1]] - starts[atom_bounds[batch]]
        for place in range(first + pairs, stop):
            ends[first + place] = ends[stop + place] = atom
            shifts[place, 0], shifts[place, 1], shifts[place, 2] = 1, 0, 0


@compiled
def write_edges(
    atoms: Records, candidates: Array, pairs: Array, starts: Ints, lists: Lists
) -> None:
    """Write the pairs of some atoms to their places, if they belong to one of the lists.

    `atoms` are `PLACED` records, and `candidates` and `pairs` are their `FoundPairs`.
    """
    ends, shifts, atom_bounds, place_bounds = lists
    candidates_at, shifts_at = np.int64(candidates.ctypes.data), np.int64(shifts.ctypes.data)
    done = batch = 0
    for n in range(len(atoms)):
        i, wrap = atoms[n].atom, atoms[n].wrap
        rows = pairs[done:]
        done += starts[i + 1] - starts[i]
        if not atom_bounds[0] <= i < atom_bounds[-1]:
            continue
        while i >= atom_bounds[batch + 1]:  # The atoms come frame by frame.
            batch += 1
        first_atom = atom_bounds[batch]
        origin = starts[first_atom] - place_bounds[batch]
        first, stop = starts[i] - origin, starts[i + 1] - origin
        all_i, all_j = ends[place_bounds[batch] :], ends[place_bounds[batch + 1] :]
        a, b, c = wrap[0], wrap[1], wrap[2]
        if n + 1 < len(atoms) and atoms[n + 1].atom != i + 1:
            # A bin's atoms lie anywhere in the list, which the processor cannot foresee.
            ahead, count = starts[atoms[n + 1].atom] - origin, stop - first
            prefetch(np.int64(all_i.ctypes.data) + _INDEX_BYTES * ahead, _INDEX_BYTES * count)
            prefetch(np.int64(all_j.ctypes.data) + _INDEX_BYTES * ahead, _INDEX_BYTES * count)
            prefetch(shifts_at + _SHIFT_BYTES * ahead, _SHIFT_BYTES * count)
        i_column, j_column = all_i[first:stop], all_j[first:stop]
        for k in range(len(i_column)):
            i_column[k] = i - first_atom
        last = len(i_column) - 1
        for k in range(last):
            # One move for the candidate's whole row, whose `j` the next pair's shift then covers.
            row_at = candidates_at + _CANDIDATE_BYTES * np.int64(rows[k])
            copy_bytes(shifts_at + _SHIFT_BYTES * (first + k), row_at, _CANDIDATE_BYTES)
            j_column[k] = candidates[rows[k], 3] - first_atom
        if last >= 0:  # What follows the last pair is another atom's.
            row_at = candidates_at + _CANDIDATE_BYTES * np.int64(rows[last])
            copy_bytes(shifts_at + _SHIFT_BYTES * (first + last), row_at, _SHIFT_BYTES)
            j_column[last] = candidates[rows[last], 3] - first_atom
        if a or b or c:  # A candidate's shift is for an `i` with no wrap.
            for edge in range(np.uint64(first), np.uint64(stop)):
                shifts[edge, 0] += a
                shifts[edge, 1] += b
                shifts[edge, 2] += c
