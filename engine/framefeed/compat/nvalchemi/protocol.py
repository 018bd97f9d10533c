"""nvalchemi's `BatchDatasetProtocol`, over a Feed that packs graphs. Both datasets build on it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from framefeed import Feed, Neighbors
from framefeed.base.indices import selected_frames
from framefeed.compat.nvalchemi.batches import (
    ATOM_LEVEL,
    EDGE_LEVEL,
    NEIGHBOR_LIST,
    SYSTEM_LEVEL,
    BatchBuilder,
    Level,
    offsets_key,
)
from framefeed.compat.nvalchemi.internals import require_cutoff_attribute
from framefeed.datasets.atoms.schema import DEEPMD, IS_VIRTUAL
from framefeed.datasets.columns import from_columns
from framefeed.devices.executor import Batch
from framefeed.loading.placement import get_placement
from framefeed.loading.stats import Stats
from framefeed.plan.column import Column, internal_axis

_SHIFTS = "neighbor_list_shifts"


class GraphDataset:
    """Loads graphs from columns, and gives them as nvalchemi's batches. Thread-safe.

    Args:
        levels: Each level's fields. One whose name is "" only gives its level's numbers of rows.
        schema: nvalchemi's `LevelSchema`, which knows every level.
        data_class: The subclass of `AtomicData` that single graphs have, if there is one.
        hidden: Columns with a value for each graph, which reach `_to_batch` but are no fields.
        neighbors: The search that fills the edge level, in place of any stored edge fields.
        feed_options: For the Feed.
    """

    _feed_class = Feed

    def __init__(
        self,
        levels: Mapping[str, Mapping[str, Column]],
        schema: Any,
        *,
        data_class: type | None = None,
        hidden: Mapping[str, Column] = {},
        neighbors: Neighbors | None,
        feed_options: Mapping[str, Any],
    ) -> None:
        options = dict(feed_options)
        columns = {key: replace(column, axis=None) for key, column in hidden.items()}
        collate = dict.fromkeys(hidden, "stack")
        batch_levels = []
        self._column_by_level: dict[str, Column] = {}  # Any of its columns tells a level's rows.
        for level in schema.level_names:
            if level == EDGE_LEVEL and neighbors is not None:
                _check_neighbors(neighbors)
                periodic = "pbc" in levels.get(SYSTEM_LEVEL, ())
                fields = [NEIGHBOR_LIST, _SHIFTS] if periodic else [NEIGHBOR_LIST]
                batch_levels.append(Level(level, fields, offsets_key(level)))
                search = [_before_search, neighbors, _after_search]
                options["batch_transforms"] = [*(options.get("batch_transforms") or ()), *search]
            elif levels.get(level):
                segmented = schema.is_segmented_group(level)
                for name, column in levels[level].items():
                    shift_by = "positions" if (level, name) == (EDGE_LEVEL, NEIGHBOR_LIST) else None
                    key = name or f"{level} rows"
                    columns[key] = replace(column, axis=internal_axis(level), shift_by=shift_by)
                    collate[key] = "pack" if segmented else "stack"
                    self._column_by_level[level] = columns[key]
                fields = [name for name in levels[level] if name]
                batch_levels.append(Level(level, fields, offsets_key(level) if segmented else None))
        cutoff = None if neighbors is None else neighbors.cutoff
        self._builder = BatchBuilder(batch_levels, schema, data_class, cutoff)
        self._feed = self._feed_class(from_columns(columns, "graphs"), collate=collate, **options)
        self._field_names = [field for level in batch_levels for field in level.fields]

    def _to_batch(self, tensors: Batch) -> Any:
        """Return one of the Feed's batches as nvalchemi's `Batch`. Subclasses add to this."""
        return self._builder.build(tensors)

    def __len__(self) -> int:
        return len(self._feed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} graphs, device={self.target_device})"

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        """Return one graph as `AtomicData`, and an empty dict of metadata."""
        return self.load_batches([[index]])[0].get_data(0), {}

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        return map(self.__getitem__, range(len(self)))

    @property
    def target_device(self) -> torch.device:
        """The device that the next batch would be on."""
        return get_placement(self._feed).device

    @property
    def field_names(self) -> list[str]:
        """The names of the fields that are read or searched for, without added defaults."""
        return list(self._field_names)

    @property
    def stats(self) -> Stats:
        """What has been loaded so far, and by which routes, as for `ff.Feed`."""
        return self._feed.stats

    def get_metadata(self, index: int) -> tuple[int, int]:
        """Return a graph's numbers of atoms and of stored edges.

        Nothing is read, so the edges that `neighbors` would find are not counted.

        Args:
            index: The graph's number.
        """
        graph = selected_frames([index], len(self))

        def rows(level: str) -> int:
            column = self._column_by_level.get(level)
            return 0 if column is None else int(column.rows(graph)[0])

        return rows(ATOM_LEVEL), rows(EDGE_LEVEL)

    def load_batches(self, batch_index_lists: Iterable[Any], stream: Any = None) -> list[Any]:
        """Load one `Batch` for each list of indices, now. The queue is left alone.

        Args:
            batch_index_lists: For each batch, its graphs as a list, range, array or tensor.
            stream: A CUDA stream on which the batches may be used, beside the current one.

        Raises:
            IndexError: An index is out of range.
            ValueError: A list is empty.
        """
        return list(map(self._to_batch, self._feed.load_batches(batch_index_lists, stream)))

    def prefetch(self, index: int, stream: Any = None) -> None:
        """Do nothing: a single graph is loaded when it is asked for.

        Args:
            index: The graph that nvalchemi will ask for.
            stream: The CUDA stream that nvalchemi would load it on.
        """

    def prefetch_fused_batches(self, batch_index_lists: Iterable[Any], stream: Any = None) -> None:
        """Queue these batches as one chunk, for `get_fused_batches`.

        Args:
            batch_index_lists: For each batch, its graphs as a list, range, array or tensor.
            stream: A CUDA stream on which the batches may be used, beside the current one.

        Raises:
            RuntimeError: Two chunks are queued already.
        """
        self._feed.prefetch_fused_batches(batch_index_lists, stream)

    def get_fused_batches(self) -> Iterator[Any]:
        """Iterate over the oldest queued chunk, which leaves the queue when iteration begins.

        Raises:
            RuntimeError: No chunk is queued.
        """
        return map(self._to_batch, self._feed.get_fused_batches())

    def has_pending_fused_batches(self) -> bool:
        """Return whether a chunk is queued."""
        return self._feed.has_pending_fused_batches()

    @property
    def prefetch_count(self) -> int:
        """The number of queued chunks."""
        return self._feed.prefetch_count

    def cancel_prefetch(self, index: int | None = None) -> None:
        """Drop every queued chunk.

        Args:
            index: Naming one graph leaves the queue as it is, since `prefetch` queues nothing.
        """
        if index is None:
            self._feed.cancel_prefetch()

    def close(self) -> None:
        """Stop the threads, and release files and buffers. Batches already taken stay valid."""
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_neighbors(neighbors: object) -> None:
    """Raise unless this is a search whose list nvalchemi's models would use rightly."""
    if not isinstance(neighbors, Neighbors):
        raise TypeError(f"neighbors must be like ff.Neighbors(6.0), not {neighbors!r:.80}.")
    require_cutoff_attribute()


def _before_search(tensors: Batch) -> dict[str, Any]:
    """Return the keys that `ff.Neighbors` reads, with the whole batch set aside under `graphs`."""
    keys = ["positions", "frame_index", IS_VIRTUAL]
    if "pbc" in tensors:  # As in nvalchemi, a cell counts only beside `pbc`.
        keys += ["cell", "pbc"]
    structures = {key: tensors[key] for key in keys if key in tensors}
    # DeePMD's types become atomic numbers only later, so -1 still marks a virtual atom.
    structures[DEEPMD.species] = tensors["atomic_numbers"]
    return {**structures, "atom_ptr": tensors[offsets_key(ATOM_LEVEL)], "graphs": tensors}


def _after_search(found: dict[str, Any]) -> Batch:
    """Return the batch that was set aside, with the list in nvalchemi's COO form."""
    pairs = found["edge_index"].T.to(torch.int32, memory_format=torch.contiguous_format)
    return {
        **found["graphs"],
        NEIGHBOR_LIST: pairs,
        _SHIFTS: found["unit_shifts"],
        offsets_key(EDGE_LEVEL): found["edge_ptr"],
    }
