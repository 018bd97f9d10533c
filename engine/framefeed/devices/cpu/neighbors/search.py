"""Sorting atoms into bins, and finding each atom's neighbours among its bin's candidates."""

from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.compiling import compiled, compiled_inner
from framefeed.jit.records import FARTHEST, MOST_NEIGHBORS, MOST_WRAP, SLACK, Fault, Records
from framefeed.jit.sifting import LANES, SET_BITS, sift

_ROUNDING = 2.0**-20  # Bounds the error of a float32 distance, as a share of the coordinates.
_MOST_CANDIDATES = 1 << 22  # So many around one bin are over `MOST_NEIGHBORS` around some atom.
_SHELLS = 64
_FULL = -1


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


class Found(NamedTuple):
    """The neighbours in some of the bins."""

    candidates: Array
    """Rows of `j` and the shift that it would have for an `i` with no wrap."""
    pairs: Array
    """Rows of `candidates`, for each atom of `placed` in turn."""


class Scratch(NamedTuple):
    points: Array
    """float32 `(3, candidates)`: where one bin's candidates are, seen from its middle."""
    squares: Array
    shells: Array


@compiled_inner
def _slot(table: Array, bins: Records, frame: int, x: int, y: int, z: int) -> int:
    """Where this bin is in the table, or would be put."""
    mixed = np.uint64(x * 0x2545F4914F6CDD1D + y * 0x5851F42D4C957F2D + z * 0x14057B7EF767814F)
    mixed = (mixed ^ mixed >> np.uint64(29)) + np.uint64(frame)
    mixed = mixed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    slot: Any = np.int64(mixed * np.uint64(len(table)) >> np.uint64(32))
    while table[slot] >= 0:
        there = bins[table[slot]]
        place = there.place
        if there.frame == frame and place[0] == x and place[1] == y and place[2] == z:
            break
        slot = slot + 1 if slot + 1 < len(table) else 0
    return int(slot)


@compiled_inner
def _times(a: Any, b: Any, c: Any, matrix: Array) -> tuple[Any, Any, Any]:
    return (
        a * matrix[0, 0] + b * matrix[1, 0] + c * matrix[2, 0],
        a * matrix[0, 1] + b * matrix[1, 1] + c * matrix[2, 1],
        a * matrix[0, 2] + b * matrix[1, 2] + c * matrix[2, 2],
    )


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
def sort_into_bins(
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
            a, b, c = wrap = _times(a, b, c, grid.basis)
            if abs(a) + abs(b) + abs(c) > MOST_WRAP:
                return 0, frame
            moved = _times(a, b, c, grid.cell)
            slot = _slot(table, bins, frame, bin_a, bin_b, bin_c)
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
                there = table[_slot(table, bins, home.frame, bin_a, bin_b, bin_c)]
                if there < 0:
                    continue
                first, stop = bins[there].first, bins[there].stop
                if np.int64(count) + stop - first + LANES > len(candidates):
                    return _FULL, 0, 0.0
                if a == 0 and b == 0 and c == 0:
                    own = np.int64(count)  # type: ignore[assignment]
                shift = _times(image_a, image_b, image_c, grid.basis)
                dx, dy, dz = _times(shift[0], shift[1], shift[2], grid.cell)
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
        x, y, z = _times(row[0] + wrap[0], row[1] + wrap[1], row[2] + wrap[2], cell)
        x += positions[row[3], 0] - positions[i, 0]
        y += positions[row[3], 1] - positions[i, 1]
        z += positions[row[3], 2] - positions[i, 2]
        pairs[kept], squares[kept] = pairs[n], x * x + y * y + z * z
        kept += squares[kept] < limit
        if kept > MOST_NEIGHBORS:
            break
    return kept


@compiled_inner
def _comes_first(one: Array, other: Array) -> bool:
    for k in (3, 0, 1, 2):
        if one[k] != other[k]:
            return bool(one[k] < other[k])
    return False


@compiled_inner
def _keep_nearest(
    candidates: Array, pairs: Array, scratch: Scratch, most: int, limit: float
) -> None:
    """Move the nearest to the front. Only those in the shell where they run out are compared."""
    squares, shells, scale = scratch.squares, scratch.shells, (_SHELLS - 1) / limit
    for shell in range(_SHELLS):
        shells[shell] = 0
    for n in range(len(pairs)):
        shells[int(squares[n] * scale)] += 1
    last, inside = 0, 0
    while inside + shells[last] < most:
        inside += shells[last]
        last += 1
    kept, rivals = 0, _SHELLS  # They are listed after the counts, in order.
    for n in range(len(pairs)):
        pair, square = pairs[n], squares[n]
        shell, pairs[kept] = int(square * scale), pair
        kept += shell < last
        if shell == last:
            at = rivals
            while at > _SHELLS:
                before = squares[at - 1 - _SHELLS]
                is_tied = square == before
                if square > before or (
                    is_tied and _comes_first(candidates[shells[at - 1]], candidates[pair])
                ):
                    break
                shells[at], squares[at - _SHELLS] = shells[at - 1], before
                at -= 1
            shells[at], squares[at - _SHELLS] = pair, square
            rivals += 1
    for n in range(kept, most):
        pairs[n] = shells[_SHELLS + n - kept]


def new_scratch(points: Array) -> Scratch:
    shells = np.empty(_SHELLS + MOST_NEIGHBORS, np.int32)
    return Scratch(points, np.empty(MOST_NEIGHBORS + 1), shells)


@compiled
def search(
    binned: Binned,
    span: tuple[int, int],
    found: Found,
    scratch: Scratch,
    rule: tuple[float, float, int],
) -> tuple[int, Fault]:
    """Search a span of bins until `found` is full. Gives the bin that it stopped at, and any fault.

    `rule` is the cutoff, the limit on squared distances, and the most neighbours to keep.
    """
    (candidates, pairs), points, (cutoff, limit, most) = found, scratch.points, rule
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
                near = _confirm(binned, atom, candidates, mine, scratch.squares, limit)
            if near > MOST_NEIGHBORS:
                return number, Fault.CROWDED
            if near > most:
                _keep_nearest(candidates, pairs[used : used + near], scratch, most, limit)
                near = most
            binned.counts[atom.atom + 1] = near
            used += near
        listed += count
    return span[1], Fault.NONE
