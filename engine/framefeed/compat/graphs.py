"""What the transforms for graph models share."""

from collections.abc import Mapping

import numpy as np
import torch

from framefeed.loading.internal import Batch


def atom_bounds(batch: Batch, user: str, positions: str, *keys: str) -> torch.Tensor:
    """Each frame's first atom. If the batch lacks a key, say which option would supply it."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"{user} takes a dict of tensors, not a {type(batch).__name__}.")
    fixes = {"atom_ptr": 'Use collate="pack".', "edge_index": f"Put ff.Neighbors before {user}."}
    # Arrays that `open_frames` joins have bounds of their own.
    bounds = next(filter(batch.__contains__, ("atom_ptr", f"{positions}_ptr")), "atom_ptr")
    for key in (positions, bounds, *keys):
        if key not in batch:
            fix = fixes.get(key, "Open the data with ff.open_atoms.")
            raise ValueError(f"{user} needs {key}, but the batch has {list(batch)}. {fix}")
    return batch[bounds]


def frame_of_each(bounds: torch.Tensor, rows: int) -> torch.Tensor:
    """The frame of each packed row. Being told their number saves a GPU a wait."""
    return torch.repeat_interleave(bounds.diff(), output_size=rows)


def incoming_edges(batch: Batch, cell: torch.Tensor) -> Batch:
    """The pairs turned round, since models sum messages at the second row, and a list that is cut
    to the nearest is cut for the first. Shifts have the type of `cell`, which is `(B, 3, 3)`."""
    index, steps, bounds = batch["edge_index"], batch["unit_shifts"], batch["edge_ptr"]
    if cell.is_cuda or cell.requires_grad or cell.dtype not in (torch.float32, torch.float64):
        unit_shifts = steps.neg().to(cell.dtype)
        shifts = (unit_shifts[:, :, None] * cell[frame_of_each(bounds, len(steps))]).sum(1)
        return {"edge_index": index.flip(0), "unit_shifts": unit_shifts, "shifts": shifts}
    # A product for each frame is several times quicker on a CPU than a cell for each edge, and
    # NumPy starts no threads beside the loader's.
    cells, ends = cell.numpy(), bounds.tolist()
    unit = np.negative(steps.numpy(), out=np.empty(steps.shape, cells.dtype))
    moved = np.empty_like(unit)
    for vectors, first, stop in zip(cells, ends, ends[1:], strict=False):
        np.matmul(unit[first:stop], vectors, out=moved[first:stop])
    arrays = {"edge_index": index.numpy()[::-1].copy(), "unit_shifts": unit, "shifts": moved}
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
