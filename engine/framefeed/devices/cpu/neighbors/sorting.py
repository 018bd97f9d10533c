"""Sorting a search's atoms into the bins of their frames' grids.

It is a counting sort. A first pass wraps each atom, finds or adds its bin in the hash table, and
counts it there. The counts then become ranges, and a second pass copies the atoms into them. So
bins are numbered as they are first met, and a bin's atoms keep their order.

There are at most as many bins as atoms, and the table has twice as many slots. `make_grids` has
checked `atom_ptr` before anything is indexed with it.
"""

from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.devices.cpu.neighbors.grids import make_grids, row_times_matrix
from framefeed.devices.cpu.neighbors.joining import JoinedBatches
from framefeed.devices.neighbors import FrameError
from framefeed.jit.compiling import compiled, compiled_inner
from framefeed.jit.records import BIN, FARTHEST, GRID, MOST_WRAP, PLACED, SLACK, Fault, Records


class BinnedAtoms(NamedTuple):
    """A search's atoms, bin after bin.

    Attributes:
        positions: As they were given, in float64.
        grids: A `GRID` record for each frame. That of a frame with no atoms is not filled in.
        table: The hash table: a position in `bins`, or -1, in each slot.
        bins: A `BIN` record for each bin that has atoms.
        placed: `PLACED` records, in the order of `bins`. Virtual atoms leave the last unused.
        counts: A zero, then the number of each atom's pairs, which the search fills in.
    """

    positions: Array
    grids: Records
    table: Array
    bins: Records
    placed: Records
    counts: Ints


def sort_into_bins(joined: JoinedBatches, cutoff: float) -> BinnedAtoms:
    """Make each frame's grid, and sort its atoms into bins.

    Raises:
        FrameError: A frame has bad bounds, a bad cell or a bad position.
    """
    positions, atom_ptr, cells, is_periodic, types, _ = joined
    atoms, frames = len(positions), len(cells)
    grids = np.empty(frames, GRID)
    bad_frame, fault = make_grids(grids, cells, is_periodic, atom_ptr, cutoff)
    if fault:
        raise FrameError(bad_frame, fault)
    table, bins = np.empty(2 * atoms, np.int32), np.empty(atoms, BIN)
    placed, unsorted = np.empty(atoms, PLACED), np.empty(atoms, PLACED)
    counts = np.empty(atoms + 1, np.int64)
    binned = BinnedAtoms(positions, grids, table, bins, placed, counts)
    bin_count, bad_frame = _sort_atoms(binned, unsorted, atom_ptr, types, cutoff)
    if bad_frame >= 0:
        raise FrameError(bad_frame, Fault.BAD_POSITION)
    return BinnedAtoms(positions, grids, table, bins[:bin_count], placed, counts)


@compiled_inner
def find_slot(table: Array, bins: Records, frame: int, x: int, y: int, z: int) -> int:
    """Return the slot of the table that has this bin of a frame, or the empty one it would get.

    A bin that finds its slot taken has the next free one.
    """
    mixed = np.uint64(x * 0x2545F4914F6CDD1D + y * 0x5851F42D4C957F2D + z * 0x14057B7EF767814F)
    mixed = (mixed ^ mixed >> np.uint64(29)) + np.uint64(frame)
    mixed = mixed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    # These 32 bits are scaled to the table's length, which needs no division.
    slot: Any = np.int64(mixed * np.uint64(len(table)) >> np.uint64(32))
    while table[slot] >= 0:
        occupant = bins[table[slot]]
        place = occupant.place
        if occupant.frame == frame and place[0] == x and place[1] == y and place[2] == z:
            break
        slot = slot + 1 if slot + 1 < len(table) else 0
    return int(slot)


@compiled_inner
def _locate(grid: Any, k: int, x: float, y: float, z: float) -> tuple[float, int]:
    """Return, on axis `k`, the image of the reduced cell that holds a point, and its bin there."""
    along = grid.dual[k, 0] * x + grid.dual[k, 1] * y + grid.dual[k, 2] * z
    if grid.bins[k] == 0:  # An open axis.
        return 0.0, int(np.floor(along * grid.scale[k]))
    image = np.floor(along)
    return image, min(int((along - image) * grid.scale[k]), grid.bins[k] - 1)


@compiled_inner
def _narrow_reach(grid: Any, atoms: Records, cutoff: float) -> None:
    """On an axis of one bin, leave out the images that a frame's atoms cannot reach.

    So a molecule in a large box tries no images at all.
    """
    for k in range(3):
        if grid.bins[k] == 1:
            x, y, z = grid.dual[k, 0], grid.dual[k, 1], grid.dual[k, 2]
            low, high = 1.0, 0.0
            for n in range(len(atoms)):
                if atoms[n].tag >= 0:
                    position = atoms[n].position
                    along = x * position[0] + y * position[1] + z * position[2]
                    low, high = min(low, along), max(high, along)
            cutoff_in_cells = cutoff * (1 + SLACK) * np.sqrt(x * x + y * y + z * z)
            grid.reach[k] = min(grid.reach[k], int(max(high - low, 0.0) + cutoff_in_cells + SLACK))


@compiled
def _sort_atoms(
    binned: BinnedAtoms, unsorted: Records, atom_ptr: Ints, types: Array, cutoff: float
) -> tuple[int, int]:
    """Fill in the table, the bins and the placed atoms of `binned`, and zero its counts.

    `unsorted` is scratch for a `PLACED` record for each atom. Returns the number of bins, and the
    first frame with a bad position or -1.
    """
    positions, grids, table, bins, placed, counts = binned
    # NumPy would give up the GIL to fill these, and getting it back takes longer than the filling.
    for slot in range(len(table)):
        table[slot] = -1
    for i in range(len(counts)):
        counts[i] = 0

    # For now a bin's `stop` counts its atoms.
    bin_count, farthest = 0, FARTHEST * cutoff
    for frame in range(len(grids)):
        grid = grids[frame]
        for i in range(atom_ptr[frame], atom_ptr[frame + 1]):
            x, y, z = positions[i, 0], positions[i, 1], positions[i, 2]
            atom = unsorted[i]
            atom.atom, atom.frame, atom.tag = i, frame, -1
            if types[i] < 0:
                continue
            if not (abs(x) <= farthest and abs(y) <= farthest and abs(z) <= farthest):  # Or NaN.
                return 0, frame
            image_a, bin_a = _locate(grid, 0, x, y, z)
            image_b, bin_b = _locate(grid, 1, x, y, z)
            image_c, bin_c = _locate(grid, 2, x, y, z)
            wrap = row_times_matrix(image_a, image_b, image_c, grid.basis)
            if abs(wrap[0]) + abs(wrap[1]) + abs(wrap[2]) > MOST_WRAP:
                return 0, frame
            moved = row_times_matrix(wrap[0], wrap[1], wrap[2], grid.cell)
            slot = find_slot(table, bins, frame, bin_a, bin_b, bin_c)
            if table[slot] < 0:
                table[slot] = bin_count
                new = bins[bin_count]
                new.frame, new.stop = frame, 0
                new.place[0], new.place[1], new.place[2] = bin_a, bin_b, bin_c
                bin_count += 1
            for k in range(3):
                atom.wrap[k], atom.position[k] = wrap[k], positions[i, k] - moved[k]
            atom.tag = table[slot]
            bins[atom.tag].stop += 1
        if atom_ptr[frame] < atom_ptr[frame + 1]:
            _narrow_reach(grid, unsorted[atom_ptr[frame] : atom_ptr[frame + 1]], cutoff)

    # Each bin gets an empty range, which grows as its atoms are copied in.
    first = 0
    for k in range(bin_count):
        size = bins[k].stop
        bins[k].first = bins[k].stop = first
        first += size
    for i in range(len(unsorted)):
        home = unsorted[i].tag
        if home >= 0:
            placed[bins[home].stop] = unsorted[i]
            bins[home].stop += 1
    return bin_count, -1
