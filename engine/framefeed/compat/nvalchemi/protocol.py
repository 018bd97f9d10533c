"""nvalchemi's `BatchDatasetProtocol`, over a Feed that packs graphs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from framefeed import Feed, Neighbors
from framefeed.compat.nvalchemi.batches import (
    ATOMS,
    EDGES,
    NEIGHBOURS,
    SYSTEM,
    Form,
    Level,
    offsets_of,
)
from framefeed.compat.nvalchemi.edges import found_edges
from framefeed.loading.internal import Batch, Column, Stats, engine_of, from_columns, selection


class Graphs:
    """What both datasets are. Thread-safe."""

    _feed_class = Feed

    def __init__(
        self,
        levels: Mapping[str, Mapping[str, Column]],
        schema: Any,
        data_class: type | None = None,
        hidden: Mapping[str, Column] = {},
        neighbors: Neighbors | None = None,
        **options: Any,
    ) -> None:
        """`levels` holds each level's fields. One with no name only gives its level's lengths.

        `hidden` columns have a value for each graph, and reach `_batch` but are no fields.
        """
        columns = {key: replace(column, axis=None) for key, column in hidden.items()}
        collate, form, self._sized = dict.fromkeys(hidden, "stack"), [], {}
        for level in schema.level_names:
            if level == EDGES and neighbors is not None:
                found, transforms = found_edges(neighbors, "pbc" in levels.get(SYSTEM, ()))
                options["batch_transforms"] = [
                    *(options.get("batch_transforms") or ()),
                    *transforms,
                ]
                form.append(found)
            elif levels.get(level):
                packed = schema.is_segmented_group(level)
                for name, column in levels[level].items():
                    shift_by = "positions" if (level, name) == (EDGES, NEIGHBOURS) else None
                    key = name or f"{level} rows"
                    columns[key] = replace(column, axis=f"{level} ", shift_by=shift_by)
                    collate[key] = "pack" if packed else "stack"
                    self._sized[level] = columns[key]
                fields = list(filter(None, levels[level]))
                form.append(Level(level, fields, offsets_of(level) if packed else None))
        self._form = Form(form, schema, data_class, neighbors.cutoff if neighbors else None)
        self._feed = self._feed_class(from_columns(columns, "graphs"), collate=collate, **options)
        self.target_device = engine_of(self._feed).settings.device
        self._field_names = [field for level in form for field in level.fields]

    def _batch(self, tensors: Batch) -> Any:
        return self._form.batch(tensors)

    def __len__(self) -> int:
        return len(self._feed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} graphs, device={self.target_device})"

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        """One graph as `AtomicData`, and an empty dict of metadata."""
        return self.load_batches([[index]])[0].get_data(0), {}

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        return map(self.__getitem__, range(len(self)))

    @property
    def field_names(self) -> list[str]:
        return list(self._field_names)

    @property
    def stats(self) -> Stats:
        return self._feed.stats

    def get_metadata(self, index: int) -> tuple[int, int]:
        """A graph's numbers of atoms and stored edges. Nothing is read."""
        graph = selection([index], len(self))
        atoms, edges = (
            int(self._sized[level].rows(graph)[0]) if level in self._sized else 0
            for level in (ATOMS, EDGES)
        )
        return atoms, edges

    def load_batches(self, batch_index_lists: Iterable[Any], stream: Any = None) -> list[Any]:
        """One `Batch` for each list of indices, now. The queue is left alone."""
        return list(map(self._batch, self._feed.load_batches(batch_index_lists, stream)))

    def prefetch(self, index: int, stream: Any = None) -> None:
        """Does nothing: a single graph is loaded when it is asked for."""

    def prefetch_fused_batches(self, batch_index_lists: Iterable[Any], stream: Any = None) -> None:
        """Queue these batches as one chunk. Two chunks may be queued."""
        self._feed.prefetch_fused_batches(batch_index_lists, stream)

    def get_fused_batches(self) -> Iterator[Any]:
        """The batches of the oldest queued chunk."""
        return map(self._batch, self._feed.get_fused_batches())

    def has_pending_fused_batches(self) -> bool:
        return self._feed.has_pending_fused_batches()

    @property
    def prefetch_count(self) -> int:
        return self._feed.prefetch_count

    def cancel_prefetch(self, index: int | None = None) -> None:
        """Drop every queued chunk. Naming one graph leaves them, since it has no prefetch."""
        if index is None:
            self._feed.cancel_prefetch()

    def close(self) -> None:
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
