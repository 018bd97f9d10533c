"""Element types: the ones that both a file and a torch tensor can hold."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from framefeed.base.errors import DataError

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Shape: TypeAlias = tuple[int, ...]

INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
COMPLEX = ("complex64", "complex128")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
NARROW_FLOATS = ("float16", "bfloat16", *FLOAT8)
NAMES = ("bool", *INTEGERS, "float32", "float64", *COMPLEX, *NARROW_FLOATS)
UNKNOWN_TO_NUMPY = ("bfloat16", *FLOAT8)


class Element(NamedTuple):
    """A stored type: torch's name for it, and whether its bytes are in the other order."""

    name: str
    swapped: bool = False

    @property
    def size(self) -> int:
        return size_of(self.name)


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def size_of(name: str) -> int:
    return torch_dtype(name).itemsize


def bits_of(name: str) -> str:
    """A type of the same size whose copies keep every bit."""
    return name if name in COMPLEX else f"uint{8 * size_of(name)}"


def carrier(name: str) -> np.dtype[Any]:
    """The NumPy type that carries values of `name`: itself, or an integer of its size."""
    return np.dtype(bits_of(name) if name in UNKNOWN_TO_NUMPY else name)


def name_of(dtype: Any, argument: str = "dtype") -> str:
    """The name of a type given as a torch dtype, a NumPy dtype or a string."""
    name = str(dtype).removeprefix("torch.")
    if name not in NAMES and dtype is not None:
        with suppress(TypeError):
            name = np.dtype(dtype).name
    if name not in NAMES:
        raise TypeError(f"{argument} must be one of {', '.join(NAMES)}, not {dtype!r}.")
    return name


def to_numpy(tensor: torch.Tensor) -> Array:
    """A tensor's values on the host, in their carrier type."""
    name = name_of(tensor.dtype)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (tensor.view(torch_dtype(bits_of(name))) if name in UNKNOWN_TO_NUMPY else tensor).numpy()


def address_of(array: Array) -> int:
    address: int = array.ctypes.data
    return address


def stored_element(dtype: np.dtype[Any], where: str, stored_dtype: Any = None) -> Element:
    """The element type of the array `where`. `stored_dtype` names one that was saved as void."""
    name = dtype.name
    if stored_dtype is not None:
        name = name_of(stored_dtype, "stored_dtype")
        opaque = dtype.kind in "Vu" and dtype.names is None
        if dtype.itemsize != size_of(name) or not (opaque or dtype.name == name):
            raise DataError(
                f"{where} holds {dtype}, which cannot be read as stored_dtype={name}. That option "
                "names a type saved as void; to convert values, use ff.Cast."
            )
    elif name not in NAMES:
        raise DataError(f"{where} {_why_unreadable(dtype)}")
    return Element(name, not dtype.isnative)


def _why_unreadable(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None:
        return (
            f"holds records with the fields {', '.join(dtype.names[:8])}, which torch has no type "
            "for. Open each field as its own array: {name: records[name]}."
        )
    if dtype.kind == "V" and dtype.itemsize <= 2:
        example = "bfloat16" if dtype.itemsize == 2 else "float8_e4m3fn"
        return (
            f"holds untyped {dtype.itemsize}-byte values, which is how NumPy saves bfloat16 and "
            f"float8. Name the type to ff.open_frames or ff.open_folder, as in "
            f"stored_dtype=torch.{example}."
        )
    if dtype.kind == "O":
        return f"holds {_objects(dtype.metadata or {})}. Save a numeric array."
    kinds = dict.fromkeys("SUT", "strings") | {"M": "dates", "m": "time spans", "V": "raw bytes"}
    what = kinds.get(dtype.kind, "long doubles")
    return f"holds {what} ({dtype}), which torch has no type for. Save it as a plain numeric type."


def _objects(notes: Mapping[str, Any]) -> str:
    """What an array of objects holds. h5py notes it in the type."""
    if "vlen" in notes:
        what = "strings" if isinstance(notes["vlen"], type) else "rows of varying length"
        return f"{what}, which torch has no type for"
    if "ref" in notes:
        return "references to other HDF5 objects, as in a MATLAB cell array"
    return "pickled Python objects, which are never loaded"
