"""What the CPU's and the GPU's neighbour searches share: the method, its input and its result.

A *pair* `(i, j, shift)` is listed if `(positions[j] - positions[i]) + shift @ cell`, worked out in
float64 in that order and with no fused operation, is shorter than the cutoff. An atom makes no pair
with itself at shift zero. Everything else only finds the pairs to try, and so cannot make the two
devices differ:

1. Each frame gets a *grid*. Its periodic vectors are *reduced*: replaced by short whole-number
   combinations that span the same lattice, so that a skewed cell costs no more than an upright one.
   Its *open* axes, those that are not periodic, are set at right angles to them.
2. Each atom is moved into the reduced cell; its *wrap* is the cell vectors that were taken off. It
   is put in a *bin* at least a cutoff wide, or as wide as the cell. Bins are found through the
   *slots* of a hash table, so empty space costs nothing.
3. The bins within a grid's *reach* of an atom's own may lie in other *images*, or periodic copies,
   of the cell. Their atoms are its *candidates*. A quick estimate of the distance settles all but
   those within `SLACK` of the cutoff, for which the formula above decides.

The nearest neighbours are the first by distance, then by `j`, then by shift. On one device, a
frame's pairs and their order depend on nothing but that frame.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from framefeed.base.dtypes import Array
from framefeed.jit.records import MOST_NEIGHBORS, Fault

EDGE_BYTES = 28
"""What a pair takes in a list: two int64 and three int32."""

_Tensor = TypeVar("_Tensor", torch.Tensor, torch.Tensor | None)


class Structures(NamedTuple):
    """The packed frames of one batch. A search takes them as `prepare_structures` returns them.

    Attributes:
        positions: float32 or float64, `(atoms, 3)`.
        atom_ptr: int64: each frame's first atom, then the total.
        cells: float32 or float64, nine numbers for each frame.
        pbc: bool, one or three for each frame. Without it, every axis is open.
        types: int32. An atom of negative type is virtual, and in no pair.
    """

    positions: torch.Tensor
    atom_ptr: torch.Tensor
    cells: torch.Tensor | None = None
    pbc: torch.Tensor | None = None
    types: torch.Tensor | None = None


class PairRule(NamedTuple):
    """Which pairs are listed.

    Attributes:
        cutoff: The distance that they are shorter than.
        limit: The same for squared distances: the least number whose rounded square root is not
            below the cutoff.
        most: The neighbours to keep for each atom; `MOST_NEIGHBORS` to keep all.
    """

    cutoff: float
    limit: float
    most: int


class Edges(NamedTuple):
    """A batch's neighbour list, sorted by `i`.

    Attributes:
        edge_index: int64 `(2, pairs)`: `i` and `j`, counted from the batch's first atom.
        unit_shifts: int32 `(pairs, 3)`, in cell vectors.
        edge_ptr: int64: each frame's first pair, then the total.
    """

    edge_index: torch.Tensor
    unit_shifts: torch.Tensor
    edge_ptr: torch.Tensor


class Counted(Protocol):
    """A search that has counted the pairs of some batches, and holds what it takes to list them."""

    def bytes_to_write(self, batch: int) -> int:
        """Return the memory that writing a batch's list takes."""


_Counted = TypeVar("_Counted", bound=Counted)


class Search(Protocol[_Counted]):
    """One device's search. It takes what `prepare_structures` gives, and is thread-safe.

    A list's length is not known beforehand, so its pairs are first counted and then written.
    """

    def __call__(self, structures: Structures) -> Edges:
        """Return the list of one batch."""
        return self.write(self.count([structures]), 0, 1)[0]

    def bytes_to_count(self, structures: Structures) -> int:
        """Return about how much scratch memory a batch adds to a search."""

    def count(self, batches: Sequence[Structures]) -> _Counted:
        """Count the pairs of these batches in one search.

        Raises:
            FrameError: A frame has no list. Frames are numbered through all the batches.
        """

    def write(self, counted: _Counted, first: int, stop: int) -> list[Edges]:
        """Return the lists of the batches from `first` to `stop`. Each may be written once."""


class FrameError(Exception):
    """A frame has no neighbour list. `ff.Neighbors` turns this into a message for the user.

    Args:
        frame: Its position in the batch.
        fault: The value of a `Fault`.
    """

    def __init__(self, frame: int, fault: int) -> None:
        self.frame, self.fault = frame, Fault(fault)


def pair_rule(cutoff: float, most: int | None) -> PairRule:
    """Return the rule for a cutoff and for the `most` nearest neighbours, or with None for all."""
    limit = cutoff * cutoff
    while math.sqrt(math.nextafter(limit, 0)) >= cutoff:
        limit = math.nextafter(limit, 0)
    return PairRule(cutoff, limit, min(most or MOST_NEIGHBORS, MOST_NEIGHBORS))


def prepare_structures(structures: Structures) -> Structures:
    """Return the tensors contiguous, detached, on the positions' device and of a search's types.

    Only those that are not so already are copied.
    """
    device, floats = structures.positions.device, (torch.float64, torch.float32)
    return Structures(
        positions=_plain(structures.positions, device, floats),
        atom_ptr=_plain(structures.atom_ptr, device, (torch.int64,)),
        cells=_plain(structures.cells, device, floats),
        pbc=_plain(structures.pbc, device, (torch.bool,)),
        types=_plain(structures.types, device, (torch.int32,)),
    )


def _plain(tensor: _Tensor, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> _Tensor:
    """Return a contiguous tensor on the device, of the first of `dtypes` unless it has another."""
    if tensor is None:
        return None
    if tensor.requires_grad or tensor.dtype not in dtypes or tensor.device != device:
        dtype = tensor.dtype if tensor.dtype in dtypes else dtypes[0]
        return tensor.detach().to(device, dtype).contiguous()
    return tensor.contiguous()


def sorted_pairs(edges: Edges) -> Array:
    """Return sorted rows of `i`, `j` and shift, by which two lists can be compared.

    The devices list an atom's pairs in different orders.
    """
    rows = np.column_stack([edges.edge_index.cpu().numpy().T, edges.unit_shifts.cpu().numpy()])
    return rows.take(np.lexsort(rows.T[::-1]), axis=0)
