"""`ff.Neighbors` under nvalchemi's keys: its neighbour list in COO form."""

from collections.abc import Callable
from typing import Any

import torch

from framefeed import Neighbors
from framefeed.compat.nvalchemi.batches import ATOMS, EDGES, NEIGHBOURS, Level, offsets_of
from framefeed.loading.internal import Batch

_SHIFTS = "neighbor_list_shifts"


def found_edges(neighbors: Neighbors, periodic: bool) -> tuple[Level, list[Callable[[Any], Any]]]:
    """The level that the edges make, and the batch transforms that fill it."""
    if not isinstance(neighbors, Neighbors):
        raise TypeError(f"neighbors must be like ff.Neighbors(6.0), not {neighbors!r:.80}.")
    level = Level(EDGES, [NEIGHBOURS, _SHIFTS] if periodic else [NEIGHBOURS], offsets_of(EDGES))
    return level, [_structures, neighbors, _with_edges]


def _structures(tensors: Batch) -> dict[str, Any]:
    """As in nvalchemi, a cell counts only beside `pbc`."""
    keys = ["positions", "frame_index", *(["cell", "pbc"] if "pbc" in tensors else [])]
    own = {key: tensors[key] for key in keys if key in tensors}
    own["atype"] = tensors["atomic_numbers"]  # Still DeePMD's types, where -1 is a virtual atom.
    return {**own, "atom_ptr": tensors[offsets_of(ATOMS)], "graphs": tensors}


def _with_edges(found: dict[str, Any]) -> Batch:
    pairs = found["edge_index"].T.to(torch.int32, memory_format=torch.contiguous_format)
    edges = {NEIGHBOURS: pairs, _SHIFTS: found["unit_shifts"], offsets_of(EDGES): found["edge_ptr"]}
    return {**found["graphs"], **edges}
