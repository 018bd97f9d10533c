"""Packed and missing values: what an array's attributes say that its stored numbers mean.

These are the conventions of NetCDF and CF, which HDF5 and Zarr files share. A value is
`stored * scale_factor + add_offset`, or NaN where the stored number is `_FillValue` or one of
`missing_value`. `_Unsigned` says that integers were stored in a type of the other signedness. The
type of the result is the one that xarray picks.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import INTEGERS, Array
from framefeed.base.errors import DataError

PACKING_ATTRIBUTES = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
NETCDF_FILLS = {
    "int8": -127,
    "int16": -32767,
    "int32": -(2**31) + 1,
    "int64": -(2**63) + 2,
    "uint8": 255,
    "uint16": 65535,
    "uint32": 2**32 - 1,
    "uint64": 2**64 - 2,
    **dict.fromkeys(["float32", "float64"], 9.969209968386869e36),
}
"""What NetCDF stores where nothing was written, unless the user has set a `_FillValue`."""
_REMEDY = "Correct or delete the attribute."


class Packing(NamedTuple):
    """How an array's stored numbers become its values."""

    stored: str
    """The type that the stored bits have, with the signedness that `_Unsigned` gives."""
    dtype: str
    """The type of the values. It is `stored` for integers whose only attribute is `_Unsigned`."""
    scale: float = 1.0
    offset: float = -0.0
    """The default changes no value: adding 0.0 would take the sign from -0.0."""
    missing: tuple[int | float, ...] = ()
    """The stored numbers that stand for NaN. The type `stored` holds each of them exactly."""

    @property
    def work(self) -> str | None:
        """The type in which the values are worked out, or None if the stored bits are theirs."""
        return None if self.dtype in INTEGERS else _float_that_holds(np.dtype(self.dtype))


def read_packing(name: str, attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> Packing | None:
    """Return how an array is packed, or None if its stored numbers are its values.

    Args:
        name: What messages call the array.
        attributes: Its attributes, as h5py or JSON gives them. Only `PACKING_ATTRIBUTES` count.
        dtype: Its type as stored.
    """
    if dtype.kind not in "biufc":
        return None  # It is refused for its type, if it is opened.
    scale, offset = (_factor(name, attributes, key) for key in ("scale_factor", "add_offset"))
    fills = [_numbers(name, attributes, key) for key in ("_FillValue", "missing_value")]
    declared = [number for found in fills if found is not None for number in found.tolist()]
    numbers = [number for number in declared if not np.isnan(number * 1.0)]
    is_scaled = scale is not None or offset is not None
    stored = _signed_as_declared(name, attributes, dtype)

    if not is_scaled and not numbers:
        return None if stored.name == dtype.name else Packing(stored.name, stored.name)
    if dtype.kind in "bc" or any(isinstance(number, complex) for number in numbers):
        raise DataError(
            f"{name} holds {dtype.name} and has a scale_factor, add_offset, _FillValue or "
            f"missing_value, but only real numbers can be packed or missing. {_REMEDY}"
        )

    if not is_scaled:
        result = stored.name if stored.kind == "f" else _float_that_holds(stored)
    elif stored.kind == "f" and declared and not numbers:
        result = _float_that_holds(stored)  # xarray keeps the type of floats whose fill is NaN.
    else:
        result = _scaled_type(stored, scale, offset)
    held = (_as_stored(number, stored, dtype) for number in numbers)
    return Packing(
        stored=stored.name,
        dtype=result,
        scale=1.0 if scale is None else float(scale),
        offset=-0.0 if offset is None else float(offset),
        missing=tuple(sorted({number for number in held if number is not None})),
    )


def _numbers(name: str, attributes: Mapping[str, Any], key: str) -> Array | None:
    """Return the numbers of an attribute in one row, or None if there is no such attribute."""
    if key not in attributes or attributes[key] is None:
        return None
    value = attributes[key]
    try:
        numbers = np.ravel(value)
        if numbers.dtype.kind in "SUO":  # JSON spells NaN as text, and some writers any number.
            numbers = np.array([_parse_number(item) for item in numbers.tolist()])
        if numbers.dtype.kind in "iufc":
            return numbers
    except (ValueError, TypeError):
        pass
    raise DataError(f"{name} has {key} = {value!r:.80}, which is not a number. {_REMEDY}")


def _parse_number(item: Any) -> int | float:
    """Return the number that text spells. A whole number of up to 64 bits keeps every digit."""
    text = item.decode() if isinstance(item, bytes) else str(item)
    is_whole = text.strip().lstrip("+-").isdigit() and -(2**63) <= int(text) < 2**64
    return int(text) if is_whole else float(text)


def _factor(name: str, attributes: Mapping[str, Any], key: str) -> np.number[Any] | None:
    """Return `scale_factor` or `add_offset` in its own type, or None if the array has none."""
    numbers = _numbers(name, attributes, key)
    if numbers is None:
        return None
    if len(numbers) != 1 or numbers.dtype.kind == "c" or not np.isfinite(numbers[0]):
        raise DataError(
            f"{name} has {key} = {attributes[key]!r:.80}, but it must be one finite real number. "
            f"{_REMEDY}"
        )
    factor: np.number[Any] = numbers[0]
    return factor


def _signed_as_declared(
    name: str, attributes: Mapping[str, Any], dtype: np.dtype[Any]
) -> np.dtype[Any]:
    """Return the stored type in this machine's byte order, signed or not as `_Unsigned` says."""
    if dtype.kind not in "iu" or "_Unsigned" not in attributes:
        return dtype.newbyteorder("=")
    value = attributes["_Unsigned"]
    items = np.ravel(np.asarray(value, object)).tolist()
    words = [(item.decode("latin-1") if isinstance(item, bytes) else str(item)) for item in items]
    kind = {"true": "u", "false": "i"}.get(" ".join(words).lower())
    if kind is None:
        raise DataError(
            f'{name} has _Unsigned = {value!r:.80}, but it must be "true" or "false". {_REMEDY}'
        )
    return np.dtype(f"{kind}{dtype.itemsize}")


def _float_that_holds(stored: np.dtype[Any]) -> str:
    """Return float32 if it holds every number of a type, and otherwise float64."""
    return np.promote_types(stored, np.float32).name


def _scaled_type(
    stored: np.dtype[Any], scale: np.number[Any] | None, offset: np.number[Any] | None
) -> str:
    """Return the type of scaled values: float32 where the attributes ask for no more."""
    if not isinstance(scale, np.float32 | np.float16):
        return "float64"
    if offset is None:
        return "float32"
    has_32_bit_integers = stored.kind in "iu" and stored.itemsize == 4
    is_single = isinstance(scale, np.float32) and isinstance(offset, np.float32)
    return "float32" if is_single and not has_32_bit_integers else "float64"


def _as_stored(
    number: int | float, stored: np.dtype[Any], declared: np.dtype[Any]
) -> int | float | None:
    """Return the stored number that a missing value names, or None if no stored number is it.

    `declared` is the array's type before `_Unsigned` is heeded, in which the value may be given.
    """
    if stored.kind == "f":
        # A writer may give 1e20 as a double, and store the nearest float32.
        with np.errstate(over="ignore"):
            nearest = float(stored.type(number))
        return None if math.isinf(nearest) and not math.isinf(number) else nearest
    if math.isinf(number) or number != int(number):
        return None
    for kind in (stored, declared.newbyteorder("=")):
        if np.iinfo(kind).min <= int(number) <= np.iinfo(kind).max:
            return int(np.array(int(number), kind).view(stored))
    return None
