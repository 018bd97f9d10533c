"""A framefeed dataset, or a Zarr store, as nvalchemi's graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from nvalchemi.data.level_storage import LevelSchema

import framefeed as ff
from framefeed.compat.nvalchemi import fields
from framefeed.compat.nvalchemi.batches import ATOMS, LEVELS, NEIGHBOURS, SYSTEM, Level
from framefeed.compat.nvalchemi.fields import NUMBERS
from framefeed.compat.nvalchemi.protocol import Graphs
from framefeed.compat.nvalchemi.stores import Store, address_of, open_store
from framefeed.loading.internal import Batch, Column, as_dataset, columns_of, did_you_mean, one_of

_DEFAULTS = ("atomic_masses", "atom_categories", "velocities")


class Dataset(Graphs):
    """Streams graphs as nvalchemi's batches.

    `dataset` is from `ff.open_atoms` or `ff.open_deepmd`, or any with nvalchemi's field names; or
    one of nvalchemi's Zarr stores, as its address or its reader. `atomic_numbers` gives each DeePMD
    type its element, where the type map does not. `field_levels` puts other fields at the level
    "atom", "edge" or "system". `neighbors` fills in the neighbour list. Unless `skip_validation` is
    set, floats take the positions' type, and masses, categories and velocities are added, as in
    nvalchemi. Other `options` are `ff.Feed`'s.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        device: str | torch.device | None = None,
        skip_validation: bool = False,
        atomic_numbers: Sequence[int] | None = None,
        field_levels: Mapping[str, str] | None = None,
        neighbors: ff.Neighbors | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._tables: dict[str, torch.Tensor] = {}
        if (address := address_of(dataset)) is None:
            store = self._as_store(as_dataset(dataset), atomic_numbers, field_levels or {})
        elif atomic_numbers is None and field_levels is None:
            store = open_store(dataset, address, storage_options)
        else:
            raise ValueError("A store has its own atomic_numbers and field_levels.")
        fields.require_graphs(store.columns)
        precision = store.columns["positions"].dtype
        levels = _by_level(store, None if skip_validation else precision)
        self._numeric = {name: f"{name} is numeric" for name in store.numeric}
        hidden = {self._numeric[name]: column for name, column in store.numeric.items()}
        options["device"] = "auto" if device is None else device
        super().__init__(levels, store.schema, None, hidden, neighbors, **options)

        absent = [name for name in _DEFAULTS if name not in store.columns]
        self._added = [] if skip_validation else absent
        atoms, *others = self._form.levels
        with_defaults = Level(ATOMS, [*atoms.fields, *self._added], atoms.offsets)
        self._form = replace(self._form, levels=[with_defaults, *others])
        self._tables["masses"] = fields.every_element(getattr(torch, precision)).atomic_masses

    def _as_store(
        self, dataset: ff.Dataset, numbers: Sequence[int] | None, field_levels: Mapping[str, str]
    ) -> Store:
        columns = columns_of(dataset)
        deepmd = "atype" in columns and "positions" not in columns
        if deepmd:
            self._tables[NUMBERS] = fields.elements(dataset.type_map, numbers)
        elif numbers is not None:
            raise ValueError("atomic_numbers translates DeePMD's types, but this is other data.")
        columns, known = fields.renamed(columns, fields.known_levels(), deepmd)
        for name, level in field_levels.items():
            if name not in columns:
                raise ValueError(
                    f"field_levels names the unknown field {name!r}. {did_you_mean(name, columns)}"
                )
            known[name] = LEVELS[one_of(f"field_levels[{name!r}]", level, LEVELS)]
        levels = {}
        for name, column in columns.items():
            varies = column.shape[:1] == (None,)
            levels[name] = known.get(name, f"{name}_rows" if varies else SYSTEM)
            if levels[name] == SYSTEM:
                columns[name] = fields.one_row(name, column, deepmd)
        return Store(columns, levels, LevelSchema(), {})

    def _looked_up(self, table: str, indices: torch.Tensor) -> torch.Tensor:
        values = self._tables[table] = self._tables[table].to(indices.device)
        return values[indices.long()]

    def _batch(self, tensors: Batch) -> Any:
        if NUMBERS in self._tables:
            tensors[NUMBERS] = self._looked_up(NUMBERS, tensors[NUMBERS])
        if "pbc" in tensors and tensors["pbc"].shape[1:] == (1,):
            tensors["pbc"] = tensors["pbc"].repeat(1, 3)
        for level in self._form.levels if self._numeric else ():
            for name in self._numeric.keys() & level.fields:
                _restore_nan(tensors[name], tensors[self._numeric[name]], tensors, level)
        if "atomic_masses" in self._added:
            tensors["atomic_masses"] = self._looked_up("masses", tensors[NUMBERS])
        if "atom_categories" in self._added:
            tensors["atom_categories"] = torch.zeros_like(tensors[NUMBERS], dtype=torch.int64)
        if "velocities" in self._added:
            tensors["velocities"] = torch.zeros_like(tensors["positions"])
        return self._form.batch(tensors)


def _restore_nan(values: torch.Tensor, numeric: torch.Tensor, tensors: Batch, level: Level) -> None:
    if level.offsets is not None:
        numeric = numeric.repeat_interleave(tensors[level.offsets].diff(), output_size=len(values))
    values.masked_fill_(~numeric.view(-1, *[1] * (values.ndim - 1)), torch.nan)


def _by_level(store: Store, precision: str | None) -> dict[str, dict[str, Column]]:
    """Each level's fields, with floats in `precision`. They are entered in the schema."""
    levels: dict[str, dict[str, Column]] = {}
    schema = store.schema
    for name, column in store.columns.items():
        level = store.levels[name]
        if precision and "float" in column.dtype:
            column = column.transformed(ff.Cast(precision), name)
        if name == NEIGHBOURS and column.dtype != "int32":  # Offsets overflow a narrow type.
            column = column.transformed(ff.Cast("int64"), name)
        levels.setdefault(level, {})[name] = column
        segmented = level not in schema.level_names or schema.is_segmented_group(level)
        schema.set(name, level, is_segmented=segmented)
    for level, own in levels.items():
        if schema.is_segmented_group(level):
            fields.require_equal_rows(level, own)
    return levels
