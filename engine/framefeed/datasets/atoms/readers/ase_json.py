"""What ASE's databases and trajectories share: their JSON, and the names of their results."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from framefeed.datasets.atoms.readers.record_values import Packed, packed

PER_ATOM = frozenset(
    {"momenta", "masses", "tags", "charges", "magmoms", "stresses", "born_effective_charges"}
    | {"initial_magmoms", "initial_charges"}
)


def decoder(
    array: Callable[[list[int], str, Any], Packed], lifted: Iterator[Packed] | None = None
) -> Callable[[str], Any]:
    """A function that decodes JSON text, and calls `array` with the three items of each array.

    `lifted` gives the arrays that were taken out of the text.
    """

    def restored(value: dict[str, Any]) -> Any:
        if "__ndarray__" in value:
            items = value["__ndarray__"]
            return (items == 0 and lifted and next(lifted, None)) or array(*items)
        if "__complex__" in value:
            return complex(*value["__complex__"])
        return value.get("__datetime__", value)

    return json.JSONDecoder(object_hook=restored).decode


def listed_array(shape: list[int], dtype: str, items: list[Any]) -> Packed:
    if dtype == "bool":
        return dtype, tuple(shape), bytes(map(bool, items))
    if dtype.startswith("complex"):
        return "c16", tuple(shape), packed(items, np.float64)[2]
    if dtype == "object":
        raise ValueError("an array holds Python objects")
    return dtype, tuple(shape), np.array(items, dtype).tobytes()


decode = decoder(listed_array)


def decode_binary(blob: bytes) -> Any:
    """Decode a blob: where its JSON starts, the bytes of its arrays, and the JSON."""

    def stored_array(shape: list[int], dtype: str, start: int) -> Packed:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return dtype, tuple(shape), blob[start : start + nbytes]

    return decoder(stored_array)(blob[int.from_bytes(blob[:8], "little") :].decode())
