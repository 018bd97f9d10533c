"""A framefeed dataset as nvalchemi's graphs: its names, shapes, levels and default fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import periodictable  # type: ignore[import-not-found, import-untyped, unused-ignore]
import torch
from nvalchemi.data import AtomicData
from nvalchemi.data.level_storage import LevelSchema

import framefeed as ff
from framefeed import Cast, DataError
from framefeed.compat.nvalchemi.batches import ATOMS, EDGES, NEIGHBOURS, SYSTEM, Level
from framefeed.compat.nvalchemi.protocol import Graphs
from framefeed.loading.internal import (
    ATOM,
    Batch,
    Column,
    Shape,
    columns_of,
    did_you_mean,
    is_atomistic,
    one_of,
    whole_number,
)

_NUMBERS = "atomic_numbers"
_FROM_DEEPMD = {"coord": "positions", "atype": _NUMBERS, "force": "forces", "box": "cell"}
_LEVELS = {"atom": ATOMS, "edge": EDGES, "system": SYSTEM}
_SYSTEM_SHAPES: dict[str, Shape] = {
    **dict.fromkeys(["cell", "stress", "virial"], (3, 3)),
    **dict.fromkeys(["pbc", "dipole"], (3,)),
    **dict.fromkeys(["energy", "charge", "spin"], (1,)),
}
_DEFAULTS = ("atomic_masses", "atom_categories", "velocities")
_ELEMENTS = 119


class Dataset(Graphs):
    """Streams DeePMD data, or any dataset with nvalchemi's field names, as nvalchemi's batches.

    `atomic_numbers` gives each DeePMD type its element, where the type map does not. `field_levels`
    puts other fields at the level "atom", "edge" or "system". Unless `skip_validation` is set,
    floats take the positions' type, and masses, categories and velocities are added, as in
    nvalchemi. Other `options` are `ff.Feed`'s.
    """

    def __init__(
        self,
        dataset: ff.Dataset,
        *,
        device: str | torch.device | None = None,
        skip_validation: bool = False,
        atomic_numbers: Sequence[int] | None = None,
        field_levels: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        columns, known = dict(columns_of(dataset)), _known_levels()
        self._tables: dict[str, torch.Tensor] = {}
        deepmd = is_atomistic(columns)
        if deepmd:
            columns, known = _renamed(columns, known)
            self._tables[_NUMBERS] = _elements(dataset.type_map, atomic_numbers)
        elif atomic_numbers is not None:
            raise ValueError("atomic_numbers translates DeePMD's types, but this is other data.")
        for name, level in (field_levels or {}).items():
            if name not in columns:
                raise ValueError(
                    f"field_levels names the unknown field {name!r}. {did_you_mean(name, columns)}"
                )
            known[name] = _LEVELS[one_of(f"field_levels[{name!r}]", level, _LEVELS)]
        _require_graphs(columns)

        schema, precision = LevelSchema(), columns["positions"].dtype
        levels: dict[str, dict[str, Column]] = {}
        for name, column in columns.items():
            varies = column.shape[:1] == (None,)
            level = known.get(name, f"{name}_rows" if varies else SYSTEM)
            if "float" in column.dtype and not skip_validation:
                column = column.transformed(Cast(precision), name)
            if name == NEIGHBOURS and column.dtype != "int32":  # Offsets overflow a narrow type.
                column = column.transformed(Cast("int64"), name)
            if level == SYSTEM:
                column = _one_row(name, column, deepmd)
            levels.setdefault(level, {})[name] = column
            schema.set(name, level, is_segmented=level != SYSTEM)
        for level, fields in levels.items():
            if level != SYSTEM:
                _require_equal_rows(level, fields)
        super().__init__(levels, schema, device="auto" if device is None else device, **options)

        self._added = [] if skip_validation else [name for name in _DEFAULTS if name not in columns]
        atoms, *others = self._form.levels
        with_defaults = Level(ATOMS, [*atoms.fields, *self._added], atoms.offsets)
        self._form = replace(self._form, levels=[with_defaults, *others])
        self._tables["masses"] = _graph(getattr(torch, precision)).atomic_masses

    def _looked_up(self, table: str, indices: torch.Tensor) -> torch.Tensor:
        values = self._tables[table] = self._tables[table].to(indices.device)
        return values[indices.long()]

    def _batch(self, tensors: Batch) -> Any:
        if _NUMBERS in self._tables:
            tensors[_NUMBERS] = self._looked_up(_NUMBERS, tensors[_NUMBERS])
        if "pbc" in tensors and tensors["pbc"].shape[1] == 1:
            tensors["pbc"] = tensors["pbc"].repeat(1, 3)
        if "atomic_masses" in self._added:
            tensors["atomic_masses"] = self._looked_up("masses", tensors[_NUMBERS])
        if "atom_categories" in self._added:
            tensors["atom_categories"] = torch.zeros_like(tensors[_NUMBERS], dtype=torch.int64)
        if "velocities" in self._added:
            tensors["velocities"] = torch.zeros_like(tensors["positions"])
        return self._form.batch(tensors)


def _graph(dtype: torch.dtype = torch.float32) -> Any:
    """One atom of each element, from which to learn nvalchemi's defaults."""
    return AtomicData(
        atomic_numbers=torch.arange(_ELEMENTS, device="cpu"),
        positions=torch.zeros(_ELEMENTS, 3, dtype=dtype, device="cpu"),
    )


def _known_levels() -> dict[str, str]:
    """The level of each field that nvalchemi has a name for."""
    known, graph = dict(LevelSchema().attr_to_group), _graph()
    for keys, level in (
        ("__node_keys__", ATOMS),
        ("__edge_keys__", EDGES),
        ("__system_keys__", SYSTEM),
    ):
        known |= dict.fromkeys(getattr(graph, keys, ()), level)
    return known


def _renamed(
    columns: Mapping[str, Column], known: Mapping[str, str]
) -> tuple[dict[str, Column], dict[str, str]]:
    """DeePMD's fields under nvalchemi's names, and their levels."""
    names = dict(_FROM_DEEPMD)
    for name, column in columns.items():
        if column.axis == ATOM and known.get(name) == SYSTEM:
            names[name] = f"atom_{name}"  # DeePMD's spin is per atom, and nvalchemi's is not.
    names |= {f"find_{old}": f"find_{new}" for old, new in names.items()}
    renamed = {
        names.get(name, name): column
        for name, column in columns.items()
        if not (name.startswith("find_") and column.is_never_zero())
    }
    per_atom = [name for name, column in renamed.items() if column.axis == ATOM]
    return renamed, {**known, **dict.fromkeys(per_atom, ATOMS)}


def _elements(type_map: Sequence[str] | None, given: Sequence[int] | None) -> torch.Tensor:
    """The atomic number of each type, then 0 for type -1, a virtual atom."""
    if type_map is None:
        raise DataError(
            "The systems have no type map, so their elements are unknown. Name the types, as in "
            'ff.open_deepmd(systems, type_map=["O", "H"]).'
        )
    if given is None:
        symbols = {element.symbol: element.number for element in periodictable.elements}
        for name in type_map:
            if name not in symbols:
                raise DataError(
                    f"The type {name!r} is not an element. Pass atomic_numbers, with one number "
                    f"for each of {list(type_map)}."
                )
        given = [symbols[name] for name in type_map]
    numbers = [whole_number("Each of atomic_numbers", number, 0) for number in given]
    if len(numbers) != len(type_map) or max(numbers) >= _ELEMENTS:
        raise ValueError(
            f"atomic_numbers needs a number under {_ELEMENTS} for each of {list(type_map)}, but is "
            f"{numbers}."
        )
    return torch.tensor([*numbers, 0], device="cpu")


def _require_graphs(columns: Mapping[str, Column]) -> None:
    for name in ("positions", _NUMBERS):
        if name not in columns:
            raise DataError(
                f"A graph needs the field {name!r}, but the dataset has only {', '.join(columns)}."
            )
    for name, tail, whole in (
        ("positions", (3,), False),
        (_NUMBERS, (), True),
        (NEIGHBOURS, (2,), True),
    ):
        if (column := columns.get(name)) is None:
            continue
        fits = ("int" if whole else "float") in column.dtype
        if not fits or not column.shape or column.shape[1:] != tail:
            raise DataError(
                f"{name!r} must be {'integers' if whole else 'floats'} of shape {(None, *tail)}, "
                f"but is {column.dtype} of shape {column.shape}."
            )


def _one_row(name: str, column: Column, deepmd: bool) -> Column:
    """A system field in the shape of one row of a batch. nvalchemi stores that row with its
    axis."""

    def row(shape: Shape) -> Shape:
        if name in _SYSTEM_SHAPES and math.prod(shape) == math.prod(_SYSTEM_SHAPES[name]):
            return _SYSTEM_SHAPES[name]
        if shape[:1] == (1,) and not deepmd and name != "pbc":
            return shape[1:]
        return shape or (1,)

    return replace(column, shapes=tuple(None if s is None else row(s) for s in column.shapes))


def _require_equal_rows(level: str, fields: Mapping[str, Column]) -> None:
    (first, model), *_ = fields.items()
    for name, column in fields.items():
        if not column.shape:
            raise DataError(f"{name!r} has no axis, but needs a row for each of a graph's {level}.")
        if column is model or column.axis == model.axis == ATOM:
            continue
        graphs = np.arange(len(column))
        rows, expected = column.rows(graphs), model.rows(graphs)
        for graph in np.flatnonzero(rows != expected)[:1]:
            source = column.source_name(column.run_of(graphs[[graph]])[0])
            raise DataError(
                f"Graph {graph} has {expected[graph]} {level} in {first!r}, but {rows[graph]} in "
                f"{name!r}{f' ({source})' if source else ''}."
            )
