"""The cells of MACE's batches, which have a volume even for molecules and sheets.

MACE's models divide the stress by that volume, and those with long-range terms sum over the
reciprocal cell. So the vectors that its loader makes up for open axes change their results.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch

from framefeed.base.dtypes import Array
from framefeed.jit.compiling import compiled_brief

_Values: TypeAlias = Any
"""NumPy's arrays on the host, where for so few numbers each of torch's calls costs more than all of
NumPy's. Otherwise tensors, of which no value is looked at, so that a GPU is not waited for."""

_LEAST_LENGTH = 1e-8  # What is left of a vector, if it is shorter than this, is rounding.


def fill_open_axes(
    cells: torch.Tensor,
    pbc: torch.Tensor,
    positions: torch.Tensor,
    atom_frames: torch.Tensor,
    cutoff: float | None,
    *,
    on_host: bool,
) -> torch.Tensor:
    """Return the cells with MACE's vectors for a molecule's axes, and for any other zero vector.

    Each is longer than the frame's atoms reach along it, by twice the cutoff and 1.

    Args:
        cells: `(frames, 3, 3)`.
        pbc: bool `(frames, 3)`.
        positions: `(atoms, 3)`.
        atom_frames: The frame of each atom.
        cutoff: Of the neighbour list, if it is known.
        on_host: Whether to look at the cells, and skip what they do not need. On a GPU that is a
            wait.
    """
    periodic: _Values = pbc.numpy(force=True) if on_host else pbc
    if on_host and periodic.all():
        return cells
    vectors: _Values = cells.double().numpy(force=True) if on_host else cells.double()
    is_molecule = periodic.sum(1) == 0
    is_made_up = is_molecule[:, None] | ~(periodic | vectors.any(2))
    if on_host and not is_made_up.any():
        return cells
    if cutoff is None:
        raise ValueError(
            "MACE sizes the box around a molecule by the cutoff, but these pairs are not the "
            "tensors that ff.Neighbors gave. Put both in batch_transforms, or state the cutoff, "
            'as in batch["edge_ptr"].neighbor_cutoff = 5.0.'
        )
    axes = np.eye(3) if on_host else torch.eye(3, dtype=torch.float64, device=cells.device)
    along = positions.detach().double()
    if on_host and not is_made_up[~is_molecule].any():
        directions = torch.as_tensor(axes, device=cells.device)
    else:
        directions = torch.as_tensor(_open_directions(vectors, periodic, axes), device=cells.device)
        along = (directions[atom_frames] * along[:, None]).sum(2)
    rows, empty = atom_frames[:, None].expand(-1, 3), along.new_zeros(len(cells), 3)
    highest, lowest = (
        empty.scatter_reduce(0, rows, along, end, include_self=False) for end in ("amax", "amin")
    )
    boxes = (highest - lowest + 2 * cutoff + 1)[:, :, None] * directions
    return boxes.where(torch.as_tensor(is_made_up, device=cells.device)[:, :, None], cells)


def _open_directions(cells: _Values, periodic: _Values, axes: _Values) -> _Values:
    """Return a unit vector for each open axis, at right angles to the periodic ones and each other.

    It is what is left of the Cartesian axis of the same number, or if nothing is, of x, y or z.
    `axes` has those three.
    """
    library: Any = np if isinstance(cells, np.ndarray) else torch
    free = library.zeros_like(cells) + axes  # Projects onto the directions that are left.

    def lengths_of(vectors: _Values) -> _Values:
        return (vectors * vectors).sum(-1)[..., None] ** 0.5

    def take(vectors: _Values, wanted: _Values) -> _Values:
        lengths = lengths_of(vectors)
        units = vectors / library.where(
            wanted[:, None] & (lengths > _LEAST_LENGTH), lengths, np.inf
        )
        free[:] -= units[:, :, None] * units[:, None]
        return units

    for axis in range(3):
        take((free * cells[:, axis, None]).sum(2), periodic[:, axis])
    directions = []
    for axis in range(3):
        is_left, chosen = lengths_of(free) > _LEAST_LENGTH, free[:, 2]
        for preferred in (1, 0, axis):
            chosen = library.where(is_left[:, preferred], free[:, preferred], chosen)
        directions.append(take(chosen, ~periodic[:, axis]))
    return library.stack(directions, 1)


def reciprocal_cells(
    cells: torch.Tensor, dtype: torch.dtype, *, on_host: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the reciprocal vectors, as rows that are zero for a flat cell, and the volumes."""
    cells = cells.double()
    if on_host:
        arrays = np.empty((len(cells), 3, 3)), np.empty(len(cells))
        _fill_reciprocal(np.ascontiguousarray(cells.numpy(force=True)), *arrays)
        rows, volumes = map(torch.from_numpy, arrays)
    else:
        normals = torch.linalg.cross(cells.roll(-1, 1), cells.roll(1, 1))
        volumes = (cells[:, 0] * normals[:, 0]).sum(1)
        rows = normals * (2 * math.pi / volumes.where(volumes != 0, math.inf))[:, None, None]
    return rows.reshape(-1, 3).to(cells.device, dtype), volumes.to(cells.device, dtype)


@compiled_brief
def _fill_reciprocal(cells: Array, rows: Array, volumes: Array) -> None:
    """Fill `rows` and `volumes` as `reciprocal_cells` says. NumPy would need a dozen calls."""
    for frame in range(len(cells)):
        volume = 0.0
        for row in range(3):
            b, c = (row + 1) % 3, (row + 2) % 3
            for x in range(3):
                y, z = (x + 1) % 3, (x + 2) % 3
                rows[frame, row, x] = (
                    cells[frame, b, y] * cells[frame, c, z]
                    - cells[frame, b, z] * cells[frame, c, y]
                )
        for x in range(3):
            volume += cells[frame, 0, x] * rows[frame, 0, x]
        volumes[frame] = volume
        scale = 2 * math.pi / volume if volume else 0.0
        for row in range(3):
            for x in range(3):
                rows[frame, row, x] *= scale
