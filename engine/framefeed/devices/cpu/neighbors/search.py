"""Finding each atom's neighbours among its bin's candidates."""

from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.devices.cpu.neighbors.sorting import Binned
from framefeed.devices.neighbors import Rule
from framefeed.jit.bin_table import slot_of, times
from framefeed.jit.compiling import compiled, compiled_inner
from framefeed.jit.nearest import Ranking, keep_nearest
from framefeed.jit.records import MOST_NEIGHBORS, SLACK, Fault, Records
from framefeed.jit.sifting import LANES, SET_BITS, sift

_ROUNDING = 2.0**-20  # Bounds the error of a float32 distance, as a share of the coordinates.
_MOST_CANDIDATES = 1 << 22  # So many around one bin are over `MOST_NEIGHBORS` around some atom.
_FULL = -1


class Found(NamedTuple):
    """The neighbours in some of the bins."""

    candidates: Array
    """Rows of the shift that `j` would have for an `i` with no wrap, then `j`."""
    pairs: Array
    """Rows of `candidates`, for each atom of `placed` in turn."""


@compiled_inner
def _extent(placed: Records, home: Any, k: int) -> tuple[float, float]:
    """The middle of a bin's atoms on Cartesian axis `k`, and how far they lie from it."""
    low = high = placed[home.first].position[k]
    for n in range(home.first + 1, home.stop):
        low, high = min(low, placed[n].position[k]), max(high, placed[n].position[k])
    return (low + high) / 2, (high - low) / 2


@compiled_inner
def _wrapped(grid: Any, k: int, place: int) -> tuple[int, int]:
    """The image that a bin on axis `k` lies in, and its place there."""
    if grid.bins[k] == 1:
        return place, 0
    return (0, place) if grid.bins[k] == 0 else divmod(place, grid.bins[k])


@compiled_inner
def _gather(
    binned: Binned, home: Any, candidates: Array, points: Array, cutoff: float
) -> tuple[int, int, float]:
    """List the atoms and images that are within the cutoff of the box around a bin's atoms.

    Gives their number or `_FULL`, where the bin's own start, and the largest coordinate.
    """
    _, grids, table, bins, placed, _ = binned
    grid, place, count, own = grids[home.frame], home.place, np.uint64(0), 0
    mid_x, half_x = _extent(placed, home, 0)
    mid_y, half_y = _extent(placed, home, 1)
    mid_z, half_z = _extent(placed, home, 2)
    bound, reach = (2 * cutoff * (1 + SLACK)) ** 2, grid.reach
    for a in range(-reach[0], reach[0] + 1):
        image_a, bin_a = _wrapped(grid, 0, place[0] + a)
        for b in range(-reach[1], reach[1] + 1):
            image_b, bin_b = _wrapped(grid, 1, place[1] + b)
            for c in range(-reach[2], reach[2] + 1):
                image_c, bin_c = _wrapped(grid, 2, place[2] + c)
                there = table[slot_of(table, bins, home.frame, bin_a, bin_b, bin_c)]
                if there < 0:
                    continue
                first, stop = bins[there].first, bins[there].stop
                if np.int64(count) + stop - first + LANES > len(candidates):
                    return _FULL, 0, 0.0
                if a == 0 and b == 0 and c == 0:
                    own = np.int64(count)  # type: ignore[assignment]
                shift = times(image_a, image_b, image_c, grid.basis)
                dx, dy, dz = times(shift[0], shift[1], shift[2], grid.cell)
                dx, dy, dz = dx - mid_x, dy - mid_y, dz - mid_z
                for n in range(np.uint64(first), np.uint64(stop)):
                    atom = placed[n]
                    x, y, z = atom.position[0] + dx, atom.position[1] + dy, atom.position[2] + dz
                    points[0, count], points[1, count], points[2, count] = x, y, z
                    for k in range(3):
                        candidates[count, k] = shift[k] - atom.wrap[k]
                    candidates[count, 3] = atom.atom
                    x, y, z = abs(x) - half_x, abs(y) - half_y, abs(z) - half_z
                    x, y, z = x + abs(x), y + abs(y), z + abs(z)  # Twice the gap; `max` is slower.
                    count += np.uint64(x * x + y * y + z * z < bound)
    for k in range(LANES):
        points[0, np.int64(count) + k] = np.inf
    return np.int64(count), own, max(half_x, half_y, half_z) + cutoff  # type: ignore[return-value]


@compiled_inner
def _confirm(
    binned: Binned, atom: Any, candidates: Array, pairs: Array, squares: Array, limit: float
) -> int:
    """Keep the pairs that the defining formula accepts, with their squared distances."""
    positions, cell, i, kept = binned.positions, binned.grids[atom.frame].cell, atom.atom, 0
    for n in range(len(pairs)):
        row, wrap = candidates[pairs[n]], atom.wrap
        x, y, z = times(row[0] + wrap[0], row[1] + wrap[1], row[2] + wrap[2], cell)
        x += positions[row[3], 0] - positions[i, 0]
        y += positions[row[3], 1] - positions[i, 1]
        z += positions[row[3], 2] - positions[i, 2]
        pairs[kept], squares[kept] = pairs[n], x * x + y * y + z * z
        kept += squares[kept] < limit
        if kept > MOST_NEIGHBORS:
            break
    return kept


@compiled
def search(
    binned: Binned, span: tuple[int, int], found: Found, points: Array, ranking: Ranking, rule: Rule
) -> tuple[int, Fault]:
    """Search a span of bins until `found` is full. Gives the bin that it stopped at, and any fault.

    `points`, float32 `(3, candidates)`, gets where one bin's candidates are, seen from its middle.
    """
    (candidates, pairs), (cutoff, limit, most) = found, rule
    xs, ys, zs = points[0], points[1], points[2]
    listed, used = 0, 0
    for number in range(span[0], span[1]):
        home = binned.bins[number]
        count, own, largest = _gather(binned, home, candidates[listed:], points, cutoff)
        if count == _FULL:
            is_crowded = len(candidates) - listed > _MOST_CANDIDATES + len(binned.placed)
            return number, Fault.CROWDED if is_crowded else Fault.NONE
        doubt = SLACK * cutoff + _ROUNDING * largest
        inner, outer = np.float32(max(cutoff - doubt, 0.0) ** 2), np.float32((cutoff + doubt) ** 2)
        for n in range(home.first, home.stop):
            if used + count + LANES > len(pairs):
                return number, Fault.NONE
            atom, me = binned.placed[n], own + n - home.first
            x, xs[me] = xs[me], np.inf  # An atom is not its own neighbour.
            out, table = np.int64(pairs.ctypes.data) + 4 * used, np.int64(SET_BITS.ctypes.data)
            axes = np.int64(xs.ctypes.data), np.int64(ys.ctypes.data), np.int64(zs.ctypes.data)
            near, sure = sift((out, table, *axes), count, listed, (x, ys[me], zs[me], inner, outer))
            xs[me] = x
            if sure < near or near > most:
                mine = pairs[used : used + near]
                near = _confirm(binned, atom, candidates, mine, ranking.squares, limit)
            if near > MOST_NEIGHBORS:
                return number, Fault.CROWDED
            if near > most:
                keep_nearest(candidates, pairs[used : used + near], ranking, most, limit)
                near = most
            binned.counts[atom.atom + 1] = near
            used += near
        listed += count
    return span[1], Fault.NONE
