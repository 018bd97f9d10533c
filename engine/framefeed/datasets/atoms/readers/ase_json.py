"""What ASE's databases and trajectories share: their JSON, and the names of their results."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array

PER_ATOM = frozenset(
    {"positions", "forces", "momenta", "masses", "tags", "charges", "magmoms", "energies"}
    | {"stresses", "born_effective_charges", "initial_magmoms", "initial_charges"}
)
_VECTORS = ("positions", "forces", "momenta")


def _restored(make_array: Callable[..., Array], value: dict[str, Any]) -> Any:
    if "__ndarray__" in value:
        return make_array(*value["__ndarray__"])
    if "__complex__" in value:
        return complex(*value["__complex__"])
    return value.get("__datetime__", value)


def _listed_array(shape: list[int], dtype: str, items: list[Any]) -> Array:
    if dtype.startswith("complex"):
        return np.array(items, np.float64).view(np.complex128).reshape(shape)
    return np.array(items, dtype).reshape(shape)


decode = json.JSONDecoder(object_hook=partial(_restored, _listed_array)).decode
"""JSON text as Python values, with the arrays that it lists."""


def decode_binary(blob: bytes) -> Any:
    """The same for a blob: where its JSON starts, the bytes of its arrays, and the JSON."""

    def stored_array(shape: list[int], dtype: str, start: int) -> Array:
        return np.frombuffer(blob, dtype, math.prod(shape), start).reshape(shape)

    text = blob[int.from_bytes(blob[:8], "little") :]
    return {} if text == b"{}" else json.loads(text, object_hook=partial(_restored, stored_array))


def split_results(
    numbers: Any, values: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Values under ASE's own names, as those with a row for each atom and the others."""
    count = len(numbers)
    per_atom = {"atomic_numbers": np.asarray(numbers) if count else np.zeros(0, np.int64)}
    others = {}
    for key, value in values.items():
        if key not in PER_ATOM:
            others[key] = value
        elif key in _VECTORS:
            per_atom[key] = np.asarray(value, np.float64).reshape(-1, 3)
        elif len(rows := np.asarray(value)) == count:
            per_atom[key] = rows
        elif key.endswith("magmoms") and rows.size == 3 * count:  # SQLite keeps no shape.
            per_atom[key] = rows.reshape(count, 3)
        elif key == "energies":  # Some calculators give the terms of the energy this name.
            others[key] = value
        else:
            raise ValueError(f"{key} has {len(rows)} rows, for {count} atoms")
    return per_atom, others
