"""What the CPU's and the GPU's neighbour lists share.

A pair is listed if `(positions[j] - positions[i]) + shift @ cell`, worked out in float64 in that
order and with no fused operation, is shorter than the cutoff. Everything else only finds the pairs
to try, and so cannot make the two devices differ:

1. Each frame gets a grid. Its periodic vectors are reduced, so that a skewed cell costs no more
   than an upright one, and its open axes are set at right angles to them.
2. Atoms are wrapped into the reduced cell and put in bins at least a cutoff wide, or as wide as the
   cell. Bins are found through a hash table, so empty space costs nothing.
3. The atoms of the bins in reach, with their images, are an atom's candidates. A quick estimate of
   the distance settles all but those within `SLACK` of the cutoff.

The nearest neighbours are the first by distance, then by `j`, then by shift.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from framefeed.base.dtypes import Array
from framefeed.jit.records import MOST_NEIGHBORS, Fault


class Structures(NamedTuple):
    """Packed frames. Every tensor is contiguous, and on one device."""

    positions: torch.Tensor
    """float32 or float64 `(N, 3)`."""
    atom_ptr: torch.Tensor
    cells: torch.Tensor | None = None
    """float32 or float64, nine numbers for each frame."""
    pbc: torch.Tensor | None = None
    """bool, one or three for each frame."""
    types: torch.Tensor | None = None
    """int32. An atom of negative type is virtual, and in no pair."""


class Rule(NamedTuple):
    cutoff: float
    limit: float
    """On squared distances: the least number whose rounded square root is not below the cutoff."""
    most: int
    """The neighbours to keep for each atom."""


class Edges(NamedTuple):
    edge_index: torch.Tensor
    unit_shifts: torch.Tensor
    edge_ptr: torch.Tensor


class FrameError(Exception):
    """The frame at this place in the batch has no list."""

    def __init__(self, frame: int, fault: int) -> None:
        self.frame, self.fault = frame, Fault(fault)


def in_order(edges: Edges) -> Array:
    """Rows of `i`, `j` and shift, sorted: the devices list an atom's pairs in different orders."""
    rows = np.column_stack([edges.edge_index.cpu().numpy().T, edges.unit_shifts.cpu().numpy()])
    return rows.take(np.lexsort(rows.T[::-1]), axis=0)


def rule_of(cutoff: float, most: int | None) -> Rule:
    limit = cutoff * cutoff
    while math.sqrt(lower := math.nextafter(limit, 0)) >= cutoff:
        limit = lower
    return Rule(cutoff, limit, min(most or MOST_NEIGHBORS, MOST_NEIGHBORS))
