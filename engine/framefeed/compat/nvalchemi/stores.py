"""nvalchemi's Zarr stores as columns, with the names, types, shapes and levels that they store."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from nvalchemi.data.level_storage import LevelSchema

from framefeed import Cast, DataError
from framefeed.compat.nvalchemi.batches import LEVELS, NEIGHBOURS
from framefeed.loading.internal import Column, File, atom_files, paths, stored_arrays


class Store(NamedTuple):
    columns: dict[str, Column]
    levels: dict[str, str]
    schema: Any
    numeric: dict[str, Column]
    """For a field that is all NaN in some graphs, which the cache holds as zeros: the others."""


def address_of(source: Any) -> str | None:
    """The store that a path or one of nvalchemi's Zarr readers names; None for anything else."""
    store = getattr(source, "store", source)
    if store is not source and not isinstance(store, str | os.PathLike):
        raise TypeError(f"The reader's store must be a path, not {type(store).__name__}.")
    return os.fspath(store) if isinstance(store, str | os.PathLike) else None


def open_store(source: Any, address: str, storage_options: Mapping[str, Any] | None) -> Store:
    with paths.opening(storage_options):
        name = paths.name_of(address).rstrip("/")
        if [found.format for found in atom_files.find(name)] != ["nvalchemi Zarr"]:
            raise DataError(f"{name} is not one of nvalchemi's stores. Open it with ff.open_atoms.")
        (opened,) = atom_files.open_all(name, None)
        with File.at(f"{name}/zarr.json").open() as stream:
            attributes = json.load(stream)["attributes"]
        wanted = None if isinstance(source, str | os.PathLike) else source.field_names
        keys = [stored for stored in opened.keys if wanted is None or stored.key in wanted]
        columns = {stored.key: stored.column for stored in keys}
        if NEIGHBOURS in columns.keys() & attributes["fields"].get("core", ()):
            (pairs,) = stored_arrays(f"{name}#core/{NEIGHBOURS}", NEIGHBOURS)
            columns[NEIGHBOURS] = columns[NEIGHBOURS].transformed(Cast(pairs.dtype), NEIGHBOURS)
    levels = {
        key: LEVELS.get(level, level)
        for group in attributes["fields"].values()
        for key, level in group.items()
        if key in columns
    }
    schema = _schema(attributes.get("levels", {}).get("definitions", {}))
    for level in set(levels.values()):
        if bare := set(schema.product_parents.get(level, ())) - set(levels.values()):
            raise DataError(
                f"In {name}, the level {level!r} is made from {bare.pop()!r}, which has no field. "
                "That cannot be streamed: use InMemoryDataset(reader=...)."
            )
    numeric = {stored.key: stored.mask for stored in keys if stored.mask is not None}
    return Store(columns, levels, schema, numeric)


def _schema(definitions: Mapping[str, Mapping[str, str]]) -> Any:
    schema = LevelSchema()
    for name, level in definitions.items():
        if level["kind"] == "product":
            schema.add_product_level(name, left=level["left"], right=level["right"])
        else:
            schema.add_level(name, segmented=level["kind"] == "segmented")
    return schema
