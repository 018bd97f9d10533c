"""What the adapters share: the frames of packed atoms, and edges as models want them."""

from collections.abc import Mapping

import numpy as np
import torch

from framefeed.base.dtypes import Array, Ints
from framefeed.datasets.atoms.batch_axes import ATOM_MASK, FRAME_MASK, atom_offsets_key, known_axes
from framefeed.datasets.atoms.schema import ATOMS, IS_VIRTUAL
from framefeed.datasets.contents import ATOM
from framefeed.devices.executor import Batch
from framefeed.jit.compiling import compiled

_FIXES = {
    "atom_ptr": 'Use collate="pack".',
    "edge_index": "Put ff.Neighbors before {transform}.",
}


def atom_offsets(batch: Batch, transform: str, positions_key: str, *keys: str) -> torch.Tensor:
    """Return each frame's first atom, and then the number of atoms.

    If the batch lacks those, the positions or one of `keys`, the error names the `transform` that
    needs it, and the option that would supply it.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"{transform} takes a dict of tensors, not a {type(batch).__name__}.")
    offsets_key = atom_offsets_key(batch, positions_key)
    for key in (positions_key, offsets_key, *keys):
        if key not in batch:
            fix = _FIXES.get(key, "Open the data with ff.open_atoms.").format(transform=transform)
            raise ValueError(f"{transform} needs {key}, but the batch has {list(batch)}. {fix}")
    return batch[offsets_key]


def row_frames(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """Return the frame of each packed row. Being told the number of rows saves a GPU a wait."""
    return torch.repeat_interleave(offsets.diff(), output_size=rows)


def without_virtual_atoms(batch: Batch, offsets: torch.Tensor) -> tuple[Batch, torch.Tensor]:
    """Return a batch of only its real atoms, and each frame's first of those, then the total.

    No pair has a virtual atom, so all pairs stay. A padded batch has to keep its shapes, so there
    they become spare atoms. A key of unknown axis is per atom if it has as many rows.
    """
    is_padded = FRAME_MASK in batch
    is_real = ~batch[IS_VIRTUAL] & batch[ATOM_MASK] if is_padded else ~batch[IS_VIRTUAL]
    real_before = torch.cat([offsets.new_zeros(1), is_real.cumsum(0)])
    kept = (~is_real).argsort(stable=True) if is_padded else is_real.nonzero()[:, 0]
    real, axes = dict(batch), known_axes(batch)
    for key, tensor in batch.items():
        has_other_rows = key in axes or key.endswith("_ptr") or f"{key}_ptr" in batch
        if axes.get(key) == ATOM or (tensor.shape[:1] == is_real.shape and not has_other_rows):
            real[key] = tensor[kept]
    if "edge_index" in batch:
        real["edge_index"] = real_before[batch["edge_index"]]
    real["atom_ptr"] = real_before[offsets]
    if is_padded:
        real[ATOM_MASK] = is_real[kept]
        real[ATOMS.species] = real[ATOMS.species].where(real[ATOM_MASK], batch[ATOMS.species][-1])
        real["atom_ptr"][1:] = real["atom_ptr"][1:].where(batch[FRAME_MASK], len(is_real))
    return real, real["atom_ptr"]


def incoming_edges(batch: Batch, cell: torch.Tensor) -> Batch:
    """Return `edge_index` with its rows swapped, `unit_shifts` negated, and `shifts` in space.

    Models sum messages at the second row, while `max_neighbors` limits the pairs of each atom in
    the first. `cell` has the shape `(frames, 3, 3)`, and both shifts take its type.
    """
    index, steps, offsets = batch["edge_index"], batch["unit_shifts"], batch["edge_ptr"]
    if cell.is_cuda or cell.requires_grad or cell.dtype not in (torch.float32, torch.float64):
        unit_shifts = steps.neg().to(cell.dtype)
        shifts = (unit_shifts[:, :, None] * cell[row_frames(offsets, len(steps))]).sum(1)
        return {"edge_index": index.flip(0), "unit_shifts": unit_shifts, "shifts": shifts}
    # On a CPU one compiled pass is several times quicker, and starts no threads of its own.
    cells, starts, pairs = np.ascontiguousarray(cell.numpy()), offsets.numpy(), index.shape[1]
    fits = len(starts) == len(cells) + 1 and (starts[0], starts[-1]) == (0, pairs)
    if not fits or (len(index), *steps.shape) != (2, pairs, 3) or (starts[1:] < starts[:-1]).any():
        raise ValueError(
            f"edge_ptr and unit_shifts do not fit the {pairs:,} pairs of edge_index. A transform "
            "that adds or drops pairs has to change all three."
        )
    swapped = np.empty((2, pairs), np.int64)
    negated, in_space = np.empty((pairs, 3), cells.dtype), np.empty((pairs, 3), cells.dtype)
    _reverse_pairs(index.numpy(), steps.numpy(), starts, cells, swapped, negated, in_space)
    return {
        "edge_index": torch.from_numpy(swapped),
        "unit_shifts": torch.from_numpy(negated),
        "shifts": torch.from_numpy(in_space),
    }


@compiled
def _reverse_pairs(
    index: Ints,
    steps: Array,
    starts: Ints,
    cells: Array,
    swapped: Ints,
    negated: Array,
    in_space: Array,
) -> None:
    """Fill the last three arrays with each pair as its second atom sees it."""
    for pair in range(index.shape[1]):
        swapped[0, pair] = index[1, pair]
        swapped[1, pair] = index[0, pair]
    for frame in range(len(cells)):
        a = cells[frame, 0, 0], cells[frame, 0, 1], cells[frame, 0, 2]
        b = cells[frame, 1, 0], cells[frame, 1, 1], cells[frame, 1, 2]
        c = cells[frame, 2, 0], cells[frame, 2, 1], cells[frame, 2, 2]
        # An unsigned index spares each access the test for a negative one.
        for pair in range(np.uint64(starts[frame]), np.uint64(starts[frame + 1])):
            for axis in range(3):
                negated[pair, axis] = -steps[pair, axis]
            i, j, k = negated[pair, 0], negated[pair, 1], negated[pair, 2]
            in_space[pair, 0] = i * a[0] + j * b[0] + k * c[0]
            in_space[pair, 1] = i * a[1] + j * b[1] + k * c[1]
            in_space[pair, 2] = i * a[2] + j * b[2] + k * c[2]
