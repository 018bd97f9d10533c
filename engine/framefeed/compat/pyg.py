"""Batches for PyTorch Geometric (PyG).

This is the only module that uses PyG's private names, which `_PRIVATE_NAMES` lists.
"""

from typing import Any

import torch

from framefeed.compat.graphs import atom_offsets, incoming_edges, row_frames
from framefeed.datasets.atoms.batch_axes import EDGE, known_axes
from framefeed.datasets.atoms.schema import ATOMS, DEEPMD, find_schema
from framefeed.datasets.contents import ATOM
from framefeed.devices.executor import Batch

try:
    from torch_geometric import data as pyg
except ImportError as error:
    raise ImportError("framefeed.compat.pyg needs PyG: pip install torch-geometric.") from error

__all__ = ["to_pyg"]

_RENAMED = {ATOMS.positions: "pos", DEEPMD.positions: "pos", ATOMS.species: "z"}
_PRIVATE_NAMES = "_num_graphs", "_slice_dict", "_inc_dict"
"""What `Batch.from_data_list` records, so that a batch can be indexed and taken apart."""


def _require_private_names() -> None:
    """Raise unless PyG's own batches have the attributes that `to_pyg` sets."""
    trial = pyg.Batch.from_data_list([pyg.Data(pos=torch.zeros(1, 3, device="cpu"))])
    missing = [name for name in _PRIVATE_NAMES if not hasattr(trial, name)]
    if missing:
        raise ImportError(
            f"framefeed.compat.pyg needs PyG's Batch.{missing[0]}, which this release lacks: "
            "pip install 'torch-geometric==2.8.*'."
        )


_require_private_names()


def to_pyg(batch: Batch) -> Any:
    """Turn a batch of packed atoms, with or without a neighbour list, into a PyG `Batch`.

    Use it as a batch transform. The result can be indexed, and taken apart with `to_data_list`.
    Positions become `pos` and atomic numbers `z`, and other keys keep their names. Edges run from
    the neighbour to the atom, and an edge's vector is `pos[target] - pos[source] + shifts`. PyG has
    no weights, so after `ff.PadGraphs`, weigh a loss by the masks, which are passed on. It is
    tested with PyG 2.8. See docs/potentials.md#feed-pytorch-geometric.

    Args:
        batch: One that was loaded with `collate="pack"`, and perhaps passed to `ff.Neighbors`.

    Raises:
        ValueError: The batch is not packed, or has a field called `pos`, `z`, `batch` or `ptr`.

    Example:
        >>> from framefeed.compat.pyg import to_pyg
        >>> with open("hydroxyl.xyz", "w") as file:
        ...     print(2, "", "O 0 0 0", "H 0 0 1", sep="\\n", file=file)
        >>> atoms = ff.open_atoms("hydroxyl.xyz", cache="cache")
        >>> steps = [ff.Neighbors(4.0), to_pyg]
        >>> (graph,) = ff.Loader(atoms, 1, collate="pack", device="cpu", batch_transforms=steps)
        >>> graph.z.tolist(), graph.edge_index.tolist()
        ([8, 1], [[1, 0], [0, 1]])
    """
    ptr = atom_offsets(batch, "to_pyg", (find_schema(batch) or ATOMS).positions)
    names = ["batch", "ptr", *(_RENAMED.get(key, key) for key in batch)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"to_pyg needs the name {max(names, key=names.count)!r} for one of PyG's own keys, but "
            f"the batch has {list(batch)}. Rename that field, or leave it out."
        )
    values = {
        _RENAMED.get(key, key): tensor for key, tensor in batch.items() if not key.endswith("_ptr")
    }
    positions, frames = values["pos"], len(ptr) - 1
    if "edge_index" in batch:
        cell = batch.get(ATOMS.cell, batch.get(DEEPMD.cell))
        cell = positions.new_zeros(frames, 9) if cell is None else cell.to(positions.dtype)
        values |= incoming_edges(batch, cell.reshape(frames, 3, 3))
    graph = pyg.Batch(**values, batch=row_frames(ptr, len(positions)), ptr=ptr)
    graph._num_graphs = frames
    graph._slice_dict = _offsets_by_key(batch, values, ptr)
    # What batching has added to each frame's values, which PyG subtracts again.
    nothing = torch.zeros(frames, dtype=torch.int64, device="cpu")
    graph._inc_dict = {key: ptr[:-1] if key == "edge_index" else nothing for key in values}
    return graph


def _offsets_by_key(batch: Batch, values: Batch, ptr: torch.Tensor) -> Batch:
    """Return each frame's first row in each of `values`, given that `ptr` has its first atom.

    A key that is not known goes by its number of rows, and is left out if that tells nothing.
    """
    offsets = {}
    one_row_each = torch.arange(len(ptr), device="cpu")
    frames, atoms = len(ptr) - 1, len(values["pos"])
    edges = len(batch.get("unit_shifts", ()))
    axes = {_RENAMED.get(key, key): axis for key, axis in known_axes(batch).items()}
    if "edge_index" in batch:
        axes["shifts"] = EDGE
    for key, tensor in values.items():
        if f"{key}_ptr" in batch:
            offsets[key] = batch[f"{key}_ptr"]
        elif axes.get(key) == EDGE:
            offsets[key] = batch["edge_ptr"]
        elif axes.get(key) == ATOM:
            offsets[key] = ptr
        elif not tensor.ndim:
            continue
        elif len(tensor) == frames:
            offsets[key] = one_row_each
        elif len(tensor) == atoms:
            offsets[key] = ptr
        elif len(tensor) == edges and "edge_ptr" in batch:
            offsets[key] = batch["edge_ptr"]
    return offsets
