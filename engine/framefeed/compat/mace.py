"""Batches for MACE's models and losses. MACE itself is not imported."""

from collections.abc import Iterable
from typing import Any, Self

import torch

from framefeed import DataError
from framefeed.compat.graphs import atom_bounds, frame_of_each, incoming_edges
from framefeed.loading.internal import Batch, whole_number

__all__ = ["ToMace"]

_LABELS = {"energy": "energy", "forces": "forces", "stress": "stress", "virials": "virial"}
"""MACE's names, and ours."""


class MaceBatch(dict[str, torch.Tensor]):
    """The dict that a model takes, with the members that MACE's losses and trainer use."""

    def __getattr__(self, key: str) -> torch.Tensor:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"The batch has no {key}, only {list(self)}.") from None

    @property
    def num_graphs(self) -> int:
        return len(self["ptr"]) - 1

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        return type(self)({k: v.to(device, non_blocking=non_blocking) for k, v in self.items()})

    def to_dict(self) -> Batch:
        return dict(self)


class ToMace:
    """A batch transform that follows `ff.Neighbors`, and gives what MACE's own loader gives.

    `elements` are the model's `atomic_numbers`, in its order, and `dtype` is its type: by default
    torch's. A label that a frame lacks has weight zero. Other keys are passed on.
    """

    def __init__(self, elements: Iterable[int], *, dtype: torch.dtype | None = None) -> None:
        numbers = [whole_number("An element", number, 0) for number in elements]
        if len(set(numbers)) != len(numbers):
            raise ValueError(f"elements must all differ, but they are {numbers}.")
        self._elements = torch.tensor(numbers, device="cpu")
        self._dtype = dtype or torch.get_default_dtype()

    def __call__(self, batch: Batch) -> MaceBatch:
        ptr = atom_bounds(batch, "ToMace", "positions", "atomic_numbers", "edge_index")
        positions = batch["positions"].to(self._dtype)
        atoms, frames = len(positions), len(ptr) - 1
        zeros, ones = positions.new_zeros, positions.new_ones(frames)
        cell = batch["cell"].to(self._dtype) if "cell" in batch else zeros(frames, 3, 3)
        cell = _with_volume(cell.reshape(frames, 3, 3))
        graph = MaceBatch(batch, ptr=ptr, batch=frame_of_each(ptr, atoms), cell=cell.reshape(-1, 3))
        # The model turns on the gradient of positions, which may be a view of a whole chunk.
        graph.update(incoming_edges(batch, cell), positions=positions.detach())
        graph["node_attrs"] = self._one_hot(batch, graph["batch"])
        graph["head"] = batch.get("head", ptr.new_zeros(frames)).long().reshape(frames)
        if "pbc" in batch:
            graph["pbc"] = batch["pbc"].reshape(frames, -1).expand(frames, 3).contiguous()
        graph["weight"] = self._weight(batch, ones, "config_weight")
        graph["magforces_weight"] = absent = zeros(frames)  # Some losses ask for it regardless.
        shapes = {"energy": (frames,), "forces": (atoms, 3)}
        for theirs, ours in _LABELS.items():
            shape = shapes.get(theirs, (frames, 3, 3))
            if ours in batch:
                graph[theirs] = batch[ours].to(self._dtype).reshape(shape)
                weight = self._weight(batch, ones, f"{ours}_mask", f"config_{theirs}_weight")
            else:
                graph[theirs], weight = zeros(shape), absent
            graph[f"{theirs}_weight"] = weight
        return graph

    def _weight(self, batch: Batch, weight: torch.Tensor, *factors: str) -> torch.Tensor:
        """The product of those factors that the batch has. One that a frame lacks is 1."""
        for key in filter(batch.__contains__, factors):
            factor = batch[key].to(self._dtype).reshape(weight.shape)
            mask = batch.get(f"{key}_mask")
            weight = weight * (factor if mask is None else factor.where(mask, 1))
        return weight

    def _one_hot(self, batch: Batch, frame_of: torch.Tensor) -> torch.Tensor:
        numbers = batch["atomic_numbers"]
        self._elements = self._elements.to(numbers.device)
        matches = numbers[:, None] == self._elements
        if matches.count_nonzero() != len(numbers):
            atom = matches.sum(1).argmin()
            frame = (
                batch["frame_index"][frame_of[atom]] if "frame_index" in batch else frame_of[atom]
            )
            raise DataError(
                f"Frame {int(frame)} has an atom of number {int(numbers[atom])}, but the model's "
                f"elements are {self._elements.tolist()}."
            )
        return matches.to(self._dtype)


def _with_volume(cell: torch.Tensor) -> torch.Tensor:
    """Unit vectors for zero ones, which no shift uses. Older MACE releases divide virials by a
    molecule's volume too, and zero would make every gradient of the batch NaN."""
    units = torch.eye(3, dtype=cell.dtype, device=cell.device)
    return cell.where(cell.any(2, keepdim=True), units)
