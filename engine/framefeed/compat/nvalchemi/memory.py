"""Graphs that are gathered from the tensors of one large `Batch`, where they lie."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from nvalchemi.data import AtomicData, datapipes

import framefeed as ff
from framefeed.compat.nvalchemi.batches import ATOMS, EDGES, NEIGHBOURS
from framefeed.compat.nvalchemi.protocol import Graphs
from framefeed.loading.internal import (
    Array,
    Batch,
    Column,
    GatheringFeed,
    Ints,
    columns_of,
    ragged_columns,
    to_numpy,
)

_GROUPS = "group_idx"
_STEP_GRAPHS = 1024


class InMemoryDataset(Graphs):
    """Takes the arguments of nvalchemi's `InMemoryDataset`, and gives equal batches.

    The batch's tensors are copied, unless they are in shared memory. `neighbors` fills in the
    neighbour list. Other `options` are `ff.Feed`'s: `resident=True` keeps the graphs on the GPU.
    """

    _feed_class = GatheringFeed

    def __init__(
        self,
        in_memory_batch: Any = None,
        *,
        reader: Any = None,
        chunk_size: int = 4096,
        device: str | torch.device | None = None,
        skip_validation: bool = False,
        batch_transforms: Sequence[Callable[[Any], Any]] | None = None,
        neighbors: ff.Neighbors | None = None,
        **options: Any,
    ) -> None:
        # nvalchemi reads, validates and transforms, once, so that all three mean what they do
        # there.
        original = datapipes.InMemoryDataset(
            in_memory_batch,
            reader=reader,
            chunk_size=chunk_size,
            skip_validation=skip_validation,
            batch_transforms=batch_transforms,
        )
        batch = original.in_memory_batch
        if not batch.num_graphs or "positions" not in batch:
            raise ValueError("The batch needs at least one graph, with positions.")
        device = batch.device if device is None else device
        options.setdefault("resident", batch.device.type == "cuda" and str(device) != "cpu")
        schema, data_class = batch.get_level_schema(), getattr(batch, "_data_class", AtomicData)
        subclass = None if data_class is AtomicData else data_class
        levels = _levels(batch, schema)
        super().__init__(levels, schema, subclass, neighbors=neighbors, device=device, **options)
        self._group_sizes = np.bincount(to_numpy(batch[_GROUPS])) if _GROUPS in batch else None

    @property
    def field_names(self) -> list[str]:
        """Every name that a graph has, absent fields included, as in nvalchemi."""
        return [name for name in self[0][0].to_dict() if not name.startswith("__")]

    def _batch(self, tensors: Batch) -> Any:
        batch = self._form.batch(tensors)
        if self._group_sizes is not None:
            groups, graphs = to_numpy(tensors[_GROUPS]), to_numpy(tensors["frame_index"])
            firsts = np.flatnonzero(np.diff(groups, prepend=-1))
            whole = np.diff(firsts, append=len(groups)) == self._group_sizes[groups[firsts]]
            if not whole.all() or len(np.unique(graphs)) < len(graphs):
                raise ValueError("A batch of grouped graphs must hold whole groups, each once.")
            batch.set_group_layout(tensors[_GROUPS])
        return batch

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        """One graph as `AtomicData`, even from a group, and an empty dict of metadata."""
        return self._form.batch(self._feed.load_batches([[index]])[0]).get_data(0), {}

    def close(self) -> None:
        """Drop the queue. As in nvalchemi, the dataset can still be used."""
        self.cancel_prefetch()


def _levels(batch: Any, schema: Any) -> dict[str, dict[str, Column]]:
    levels, held = {}, batch.level_keys
    parents = {p for level, pair in schema.product_parents.items() if held.get(level) for p in pair}
    for level, names in held.items():
        starts = _starts(batch, level)
        tensors = {name: tensor.contiguous() for name, tensor in batch if name in names}
        if not schema.is_segmented_group(level):
            levels[level] = dict(columns_of(ff.open_frames(tensors))) if tensors else {}
            continue
        arrays = {}
        for name, tensor in tensors.items():
            array, dtype = (
                np.ascontiguousarray(to_numpy(tensor)),
                str(tensor.dtype).removeprefix("torch."),
            )
            arrays[name] = array, dtype, dtype
            if (level, name) == (EDGES, NEIGHBOURS):
                array = _local(array, starts, _starts(batch, ATOMS))
                arrays[name] = array, array.dtype.name, dtype
        if not arrays and (starts[-1] or level in parents):
            arrays[""] = np.empty((starts[-1], 0), np.uint8), "uint8", "uint8"
        levels[level] = ragged_columns(arrays, starts)
    return levels


def _starts(batch: Any, level: str) -> Ints:
    return to_numpy(batch.level_ptr(level)).astype(np.int64)


def _local(neighbours: Array, edge_starts: Ints, atom_starts: Ints) -> Array:
    """The neighbour list, counted from each graph's first atom, in the narrowest type that fits."""
    local: Array = np.empty((edge_starts[-1], *neighbours.shape[1:]), np.uint8)
    for first in range(0, len(edge_starts) - 1, _STEP_GRAPHS):
        edges = edge_starts[first : first + _STEP_GRAPHS + 1]
        firsts = np.repeat(atom_starts[first : first + len(edges) - 1], np.diff(edges))
        part = neighbours[edges[0] : edges[-1]] - firsts[:, None]
        low, high = part.min(initial=0), part.max(initial=0)
        fitting = next(
            dtype
            for dtype in (np.uint8, np.int16, np.int32, np.int64)
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
        )
        local = local.astype(np.promote_types(local.dtype, fitting), copy=False)
        local[edges[0] : edges[-1]] = part
    return local
