"""Sorting a batch's atoms into the bins of their frames' grids."""

from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.devices.cpu.neighbors.grids import make_grids
from framefeed.devices.neighbors import FrameError, Structures
from framefeed.jit.bin_table import slot_of, times
from framefeed.jit.compiling import compiled, compiled_inner
from framefeed.jit.records import BIN, FARTHEST, GRID, MOST_WRAP, PLACED, SLACK, Fault, Records


class Binned(NamedTuple):
    """A batch's atoms, bin after bin."""

    positions: Array
    grids: Records
    table: Array
    """A hash table of places in `bins`, with -1 in its empty slots."""
    bins: Records
    placed: Records
    counts: Ints
    """A zero, then each atom's neighbours."""


def in_bins(structures: Structures, cutoff: float) -> Binned:
    given, atom_ptr, cells, pbc, types = (t if t is None else t.numpy() for t in structures)
    assert given is not None and atom_ptr is not None
    atoms, frames = len(given), len(atom_ptr) - 1
    cells = np.zeros(9 * frames) if cells is None else cells.astype(np.float64, copy=False)
    grids, is_periodic = np.empty(frames, GRID), np.zeros((frames, 3), bool)
    if pbc is not None:
        is_periodic[:] = pbc.reshape(frames, -1)
    frame, fault = make_grids(grids, cells.reshape(-1, 3, 3), is_periodic, atom_ptr, atoms, cutoff)
    if fault:
        raise FrameError(frame, fault)
    table, bins = np.empty(2 * atoms, np.int32), np.empty(atoms, BIN)
    placed, unsorted = np.empty(atoms, PLACED), np.empty(atoms, PLACED)
    positions, counts = given.astype(np.float64, copy=False), np.empty(atoms + 1, np.int64)
    binned = Binned(positions, grids, table, bins, placed, counts)
    types = table[:0] if types is None else types
    count, frame = _sort(binned, unsorted, atom_ptr, types, cutoff)
    if frame >= 0:
        raise FrameError(frame, Fault.BAD_POSITION)
    return Binned(positions, grids, table, bins[:count], placed, counts)


@compiled_inner
def _locate(grid: Any, k: int, x: float, y: float, z: float) -> tuple[float, int]:
    """On axis `k`: the image of the reduced cell that holds a point, and its bin there."""
    along = grid.dual[k, 0] * x + grid.dual[k, 1] * y + grid.dual[k, 2] * z
    if grid.bins[k] == 0:
        return 0.0, int(np.floor(along * grid.scale[k]))
    image = np.floor(along)
    return image, min(int((along - image) * grid.scale[k]), grid.bins[k] - 1)


@compiled_inner
def _narrow_reach(grid: Any, atoms: Records, cutoff: float) -> None:
    """On an axis of one bin, leave out the images that the atoms' own spread cannot reach."""
    for k in range(3):
        if grid.bins[k] == 1:
            x, y, z, low, high = grid.dual[k, 0], grid.dual[k, 1], grid.dual[k, 2], 1.0, 0.0
            for n in range(len(atoms)):
                if atoms[n].tag >= 0:
                    position = atoms[n].position
                    along = x * position[0] + y * position[1] + z * position[2]
                    low, high = min(low, along), max(high, along)
            within = cutoff * (1 + SLACK) * np.sqrt(x * x + y * y + z * z)
            grid.reach[k] = min(grid.reach[k], int(max(high - low, 0.0) + within + SLACK))


@compiled
def _sort(
    binned: Binned, unsorted: Records, atom_ptr: Ints, types: Array, cutoff: float
) -> tuple[int, int]:
    """Gives the number of bins, and the first frame with a bad position or -1."""
    positions, grids, table, bins, placed, counts = binned
    # NumPy would give up the GIL to fill these, and getting it back takes longer than the filling.
    for slot in range(len(table)):
        table[slot] = -1
    for i in range(len(counts)):
        counts[i] = 0
    count, farthest = 0, FARTHEST * cutoff
    for frame in range(len(grids)):
        grid = grids[frame]
        for i in range(atom_ptr[frame], atom_ptr[frame + 1]):
            atom, x, y, z = unsorted[i], positions[i, 0], positions[i, 1], positions[i, 2]
            atom.atom, atom.frame, atom.tag = i, frame, -1
            if len(types) and types[i] < 0:
                continue
            if not (abs(x) <= farthest and abs(y) <= farthest and abs(z) <= farthest):
                return 0, frame
            a, bin_a = _locate(grid, 0, x, y, z)
            b, bin_b = _locate(grid, 1, x, y, z)
            c, bin_c = _locate(grid, 2, x, y, z)
            a, b, c = wrap = times(a, b, c, grid.basis)
            if abs(a) + abs(b) + abs(c) > MOST_WRAP:
                return 0, frame
            moved = times(a, b, c, grid.cell)
            slot = slot_of(table, bins, frame, bin_a, bin_b, bin_c)
            if table[slot] < 0:
                table[slot], new = count, bins[count]
                new.frame, new.stop = frame, 0
                new.place[0], new.place[1], new.place[2] = bin_a, bin_b, bin_c
                count += 1
            for k in range(3):
                atom.wrap[k], atom.position[k] = wrap[k], positions[i, k] - moved[k]
            atom.tag = table[slot]
            bins[atom.tag].stop += 1
        if atom_ptr[frame] < atom_ptr[frame + 1]:
            _narrow_reach(grid, unsorted[atom_ptr[frame] : atom_ptr[frame + 1]], cutoff)
    first = 0
    for k in range(count):
        size = bins[k].stop
        bins[k].first = bins[k].stop = first
        first += size
    for i in range(len(unsorted)):
        home = unsorted[i].tag
        if home >= 0:
            placed[bins[home].stop] = unsorted[i]
            bins[home].stop += 1
    return count, -1
