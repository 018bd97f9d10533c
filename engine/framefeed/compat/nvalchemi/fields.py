"""A dataset's fields under nvalchemi's names, shapes and levels, and the checks on them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import periodictable  # type: ignore[import-not-found, import-untyped, unused-ignore]
import torch
from nvalchemi.data import AtomicData
from nvalchemi.data.level_storage import LevelSchema

from framefeed import DataError
from framefeed.compat.nvalchemi.batches import ATOMS, EDGES, NEIGHBOURS, SYSTEM
from framefeed.loading.internal import ATOM, Column, Shape, whole_number

NUMBERS = "atomic_numbers"
_FROM_DEEPMD = {"coord": "positions", "atype": NUMBERS, "force": "forces", "box": "cell"}
_SYSTEM_SHAPES: dict[str, Shape] = {
    **dict.fromkeys(["cell", "stress", "virial"], (3, 3)),
    **dict.fromkeys(["pbc", "dipole"], (3,)),
    **dict.fromkeys(["energy", "charge", "spin"], (1,)),
}
_ELEMENTS = 119


def every_element(dtype: torch.dtype = torch.float32) -> Any:
    """One atom of each element, from which to learn nvalchemi's defaults."""
    return AtomicData(
        atomic_numbers=torch.arange(_ELEMENTS, device="cpu"),
        positions=torch.zeros(_ELEMENTS, 3, dtype=dtype, device="cpu"),
    )


def known_levels() -> dict[str, str]:
    """The level of each field that nvalchemi has a name for."""
    known, graph = dict(LevelSchema().attr_to_group), every_element()
    for keys, level in (
        ("__node_keys__", ATOMS),
        ("__edge_keys__", EDGES),
        ("__system_keys__", SYSTEM),
    ):
        known |= dict.fromkeys(getattr(graph, keys, ()), level)
    return known


def renamed(
    columns: Mapping[str, Column], known: Mapping[str, str], deepmd: bool
) -> tuple[dict[str, Column], dict[str, str]]:
    """The fields under nvalchemi's names, and their levels."""
    names = dict(_FROM_DEEPMD) if deepmd else {}
    for name, column in columns.items():
        if column.axis == ATOM and known.get(name) == SYSTEM:
            names[name] = f"atom_{name}"  # DeePMD's spin is per atom, and nvalchemi's is not.
    names |= {f"find_{old}": f"find_{new}" for old, new in names.items()}
    own = {
        names.get(name, name): column
        for name, column in columns.items()
        if not (deepmd and name.startswith("find_") and column.is_never_zero())
    }
    per_atom = [name for name, column in own.items() if column.axis == ATOM]
    return own, {**known, **dict.fromkeys(per_atom, ATOMS)}


def elements(type_map: Sequence[str] | None, given: Sequence[int] | None) -> torch.Tensor:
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


def require_graphs(columns: Mapping[str, Column]) -> None:
    for name in ("positions", NUMBERS):
        if name not in columns:
            raise DataError(
                f"A graph needs the field {name!r}, but the dataset has only {', '.join(columns)}."
            )
    for name, tail, whole in (
        ("positions", (3,), False),
        (NUMBERS, (), True),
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


def one_row(name: str, column: Column, deepmd: bool) -> Column:
    """A system field in the shape of one row of a batch. nvalchemi stores that row with its
    axis."""

    def row(shape: Shape) -> Shape:
        if name in _SYSTEM_SHAPES and math.prod(shape) == math.prod(_SYSTEM_SHAPES[name]):
            return _SYSTEM_SHAPES[name]
        if shape[:1] == (1,) and not deepmd and name != "pbc":
            return shape[1:]
        return shape or (1,)

    return replace(column, shapes=tuple(None if s is None else row(s) for s in column.shapes))


def require_equal_rows(level: str, fields: Mapping[str, Column]) -> None:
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
