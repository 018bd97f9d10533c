"""Batches for PyTorch Geometric."""

from typing import Any

import torch

from framefeed.compat.graphs import atom_bounds, frame_of_each, incoming_edges
from framefeed.loading.internal import Batch

try:
    from torch_geometric import data as pyg
except ImportError as error:
    raise ImportError("framefeed.compat.pyg needs PyG: pip install torch-geometric.") from error

__all__ = ["to_pyg"]

_RENAMED = {"positions": "pos", "coord": "pos", "atomic_numbers": "z"}
_PER_ATOM = "pos", "z", "atype", "forces", "force"
_PER_EDGE = "edge_index", "unit_shifts", "shifts"


def to_pyg(batch: Batch) -> Any:
    """A batch transform that turns packed atoms, with or without a list, into a PyG `Batch`.

    Positions become `pos` and atomic numbers `z`. Edges run from the neighbour to the atom, and
    an edge's vector is `pos[target] - pos[source] + shifts`. Other keys keep their names.
    """
    ptr = atom_bounds(batch, "to_pyg", "coord" if "coord" in batch else "positions")
    names = ["batch", "ptr", *(_RENAMED.get(key, key) for key in batch)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"to_pyg needs the name {max(names, key=names.count)!r} for one of PyG's own keys, but "
            f"the batch has {list(batch)}. Rename that field, or leave it out."
        )
    values = {_RENAMED.get(k, k): v for k, v in batch.items() if not k.endswith("_ptr")}
    positions, frames = values["pos"], len(ptr) - 1
    if "edge_index" in batch:
        cell = batch.get("cell", batch.get("box"))
        cell = positions.new_zeros(frames, 9) if cell is None else cell.to(positions.dtype)
        values |= incoming_edges(batch, cell.reshape(frames, 3, 3))
    graph = pyg.Batch(**values, batch=frame_of_each(ptr, len(positions)), ptr=ptr)
    # With these, as after `from_data_list`, a batch can be indexed and taken apart.
    graph._num_graphs = frames
    graph._slice_dict = _bounds(batch, values, ptr)
    unmoved = torch.zeros(frames, dtype=torch.int64, device="cpu")
    graph._inc_dict = {key: ptr[:-1] if key == "edge_index" else unmoved for key in values}
    return graph


def _bounds(batch: Batch, values: Batch, ptr: torch.Tensor) -> Batch:
    """Where each frame's rows are. Keys that are not known go by their number of rows."""
    bounds = {}
    each_frame = torch.arange(len(ptr), device="cpu")
    by_rows = {len(batch.get("unit_shifts", ())): batch.get("edge_ptr"), len(values["pos"]): ptr}
    for key, tensor in values.items():
        if key in _PER_EDGE or key in _PER_ATOM:
            bounds[key] = batch["edge_ptr"] if key in _PER_EDGE else ptr
        elif f"{key}_ptr" in batch:
            bounds[key] = batch[f"{key}_ptr"]
        elif tensor.ndim and len(tensor) == len(ptr) - 1:
            bounds[key] = each_frame
        elif tensor.ndim and (found := by_rows.get(len(tensor))) is not None:
            bounds[key] = found
    return bounds
