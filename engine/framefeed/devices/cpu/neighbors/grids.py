"""Making each frame's `GRID` record. devices/cuda/kernels/grid.cuh does the same on a GPU.

devices/neighbors.py explains the method and its words. jit/records.py has the members of `GRID`,
and the limits that are imported here.

1. Open axes, those that are not periodic, get unit vectors at right angles to the others, so that
   every frame has a full cell.
2. The vectors are reduced: each is shortened by whole multiples of the other two, for as long as
   that helps. `basis` keeps track of what they have become.
3. Their duals give an atom's coordinates, and the cell's width along each axis its bins.

Until the last step the record's `dual` holds the vectors themselves. Only that record is written.
Tests are often of the form `not x <= limit`, which NaN fails too.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.compiling import compiled_brief, compiled_inner
from framefeed.jit.records import FARTHEST, FEW_ATOMS, FLATTEST, MOST_IMAGES, SLACK, Fault, Records

Vector: TypeAlias = tuple[float, float, float]

_MOST_ROUNDS = 200  # A cell that is left partly reduced is only slower.
_SHORTER = 0.999  # Keeps rounding errors from swapping two vectors of one length for ever.


@compiled_inner
def _row(matrix: Array, k: int) -> Vector:
    """Return row `k` of a 3 x 3 matrix."""
    return matrix[k, 0], matrix[k, 1], matrix[k, 2]


@compiled_inner
def _dot(a: Vector, b: Vector) -> float:
    """Return the scalar product."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compiled_inner
def _cross(a: Vector, b: Vector) -> Vector:
    """Return the vector product."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compiled_inner
def row_times_matrix(a: Any, b: Any, c: Any, matrix: Array) -> tuple[Any, Any, Any]:
    """Return the row `(a, b, c)` times a 3 x 3 matrix, of integers or of floats."""
    return (
        a * matrix[0, 0] + b * matrix[1, 0] + c * matrix[2, 0],
        a * matrix[0, 1] + b * matrix[1, 1] + c * matrix[2, 1],
        a * matrix[0, 2] + b * matrix[1, 2] + c * matrix[2, 2],
    )


@compiled_inner
def _set_row(matrix: Array, k: int, vector: Vector, divisor: float) -> None:
    """Set row `k` of a 3 x 3 matrix to `vector / divisor`."""
    for x in range(3):
        matrix[k, x] = vector[x] / divisor


@compiled_inner
def _fill_open_axes(vectors: Array, is_periodic: Array) -> None:
    """Replace the zero vectors of open axes by unit vectors at right angles to all others."""
    for k in range(3):
        if is_periodic[k]:
            continue
        a, b = _row(vectors, (k + 1) % 3), _row(vectors, (k + 2) % 3)
        if _dot(a, a) == 0:
            a, b = b, a
        if _dot(a, a) == 0:
            a = 0.0, 0.0, 1.0
        if _dot(b, b) == 0:
            b = (1.0, 0.0, 0.0) if abs(a[0]) < abs(a[1]) else (0.0, 1.0, 0.0)
        normal = _cross(a, b)
        _set_row(vectors, k, normal, math.sqrt(_dot(normal, normal)))


@compiled_inner
def _is_flat(vectors: Array) -> bool:
    """Return whether three vectors lie in one plane, or too nearly so to be a cell."""
    a, b, c = _row(vectors, 0), _row(vectors, 1), _row(vectors, 2)
    lengths = math.sqrt(_dot(a, a) * _dot(b, b) * _dot(c, c))
    return not abs(_dot(a, _cross(b, c))) > FLATTEST * lengths


@compiled_inner
def _shorten(vectors: Array, basis: Array, k: int, p: float, q: float) -> bool:
    """Take `p` times the next vector and `q` times the one after it from vector `k`.

    It does so only if that makes it shorter, and returns whether it did.
    """
    m, n = (k + 1) % 3, (k + 2) % 3
    a, b, c = _row(vectors, k), _row(vectors, m), _row(vectors, n)
    new = a[0] - p * b[0] - q * c[0], a[1] - p * b[1] - q * c[1], a[2] - p * b[2] - q * c[2]
    if not _dot(new, new) < _SHORTER * _dot(a, a):
        return False
    for x in range(3):
        vectors[k, x] = new[x]
        basis[k, x] -= int(p) * basis[m, x] + int(q) * basis[n, x]
    return True


@compiled_inner
def _reduce(vectors: Array, basis: Array) -> None:
    """Make the vectors short. Those of open axes, at right angles to the rest, play no part."""
    for _ in range(_MOST_ROUNDS):
        changed = False
        for k in range(3):
            a, b, c = _row(vectors, k), _row(vectors, (k + 1) % 3), _row(vectors, (k + 2) % 3)
            ab, ac, bb, bc, cc = _dot(a, b), _dot(a, c), _dot(b, b), _dot(b, c), _dot(c, c)
            area = bb * cc - bc * bc
            # The nearest whole numbers to the projection of `a` on the plane of the other two.
            p, q = np.rint((ab * cc - ac * bc) / area), np.rint((ac * bb - ab * bc) / area)
            changed |= (
                _shorten(vectors, basis, k, np.rint(ab / bb), 0.0)
                or _shorten(vectors, basis, k, 0.0, np.rint(ac / cc))
                or _shorten(vectors, basis, k, p, q)
            )
        if not changed:
            return


@compiled_inner
def _choose_bins(grid: Any, is_periodic: Array, atoms: int, cutoff: float) -> Fault:
    """Turn the reduced vectors, which are in `dual`, into their duals, and choose the bins.

    Returns `CROWDED` if the cell is so small that too many of its images are in reach.
    """
    a, b, c = _row(grid.dual, 0), _row(grid.dual, 1), _row(grid.dual, 2)
    normals = _cross(b, c), _cross(c, a), _cross(a, b)
    volume = _dot(a, normals[0])
    is_divided = atoms > FEW_ATOMS
    bins_in_reach = 1.0
    for k in range(3):
        _set_row(grid.dual, k, normals[k], volume)
        # The distance between the cell's two faces, in cutoffs.
        widths = abs(volume) / math.sqrt(_dot(normals[k], normals[k])) / (cutoff * (1 + SLACK))
        if is_periodic[k]:
            grid.scale[k] = max(np.floor(widths), 1.0) if is_divided else 1.0
            reach = np.ceil(grid.scale[k] / widths)
        else:
            grid.scale[k] = widths if is_divided else 0.0
            reach = 1.0 if is_divided else 0.0
        bins_in_reach *= 2 * reach + 1
        if not bins_in_reach <= MOST_IMAGES:
            return Fault.CROWDED
        grid.bins[k] = int(grid.scale[k]) if is_periodic[k] else 0
        grid.reach[k] = int(reach)
    return Fault.NONE


@compiled_inner
def _make_grid(grid: Any, cell: Array, is_periodic: Array, atoms: int, cutoff: float) -> Fault:
    """Fill in the grid of a frame with so many atoms, and return any fault of its cell."""
    for k in range(3):
        for x in range(3):
            grid.cell[k, x] = grid.dual[k, x] = cell[k, x] if is_periodic[k] else 0.0
            grid.basis[k, x] = is_periodic[k] and k == x
            if not abs(grid.cell[k, x]) <= FARTHEST * cutoff:
                return Fault.BAD_CELL
    _fill_open_axes(grid.dual, is_periodic)
    if _is_flat(grid.dual):
        return Fault.SINGULAR
    _reduce(grid.dual, grid.basis)
    return _choose_bins(grid, is_periodic, atoms, cutoff)


@compiled_brief
def make_grids(
    grids: Records, cells: Array, pbc: Array, atom_ptr: Ints, cutoff: float
) -> tuple[int, Fault]:
    """Check that `atom_ptr` rises, and fill in the grid of each frame that has atoms.

    `cells` is `(frames, 3, 3)`, and `pbc` is `(frames, 3)`. Returns the first frame that has a
    fault, and that fault; or `Fault.NONE`.
    """
    for frame in range(len(grids)):
        first, stop = atom_ptr[frame], atom_ptr[frame + 1]
        if stop < first:
            return frame, Fault.BAD_BOUNDS
        if stop > first:
            fault = _make_grid(grids[frame], cells[frame], pbc[frame], stop - first, cutoff)
            if fault != Fault.NONE:
                return frame, fault
    return 0, Fault.NONE
