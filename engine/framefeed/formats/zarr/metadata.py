"""What an array's `.zarray` (version 2) or `zarr.json` (version 3) says."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import NAMES, UNKNOWN_TO_NUMPY, Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import require_shape
from framefeed.formats.blocks import grid_of
from framefeed.formats.codecs import Codec

_PLAIN_CODECS = ("blosc", "crc32c", "fletcher32", "gzip", "lz4", "zlib", "zstd")
_BYTE_ORDERS = {"little": "<", "big": ">"}
_MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class Shards(NamedTuple):
    """Files that hold several blocks, and an index of them."""

    blocks: Shape
    """How many a shard has along each axis."""
    index_first: bool
    index_type: str
    has_checksum: bool


class Metadata(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    block: Shape
    codecs: tuple[Codec, ...]
    order: tuple[int, ...] | None
    fill: Any
    key_start: tuple[str, ...]
    separator: str
    shards: Shards | None = None

    def key(self, place: Shape) -> str:
        """The name of the file at this place in the grid."""
        return self.separator.join([*self.key_start, *map(str, place)]) or "0"


class _UnsupportedError(Exception):
    """Names a feature of the format that is not decoded."""


def numeric_shape(document: dict[str, Any]) -> Shape | None:
    """The shape of an array of numbers, whatever its codecs. None for anything else."""
    try:
        _dtype(document)
        return _sides(document["shape"], 0)
    except (_UnsupportedError, *_MISSHAPEN):
        return None


def parse(document: dict[str, Any], name: str) -> Metadata:
    try:
        shape = _sides(document["shape"], 0)
        require_shape(name, shape)
        if (version := document["zarr_format"]) not in (2, 3):
            raise _UnsupportedError(f"version {version!r:.20} of the format")
        return (_version_2 if version == 2 else _version_3)(document, shape)
    except DataError:
        raise
    except _UnsupportedError as feature:
        raise DataError(
            f"{name} uses {feature}, which framefeed does not decode. Pass the array from "
            "zarr.open_array instead."
        ) from None
    except _MISSHAPEN as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(f"{name} has damaged Zarr metadata: {cause:.200}.") from None


def _version_2(document: dict[str, Any], shape: Shape) -> Metadata:
    dtype, block = _dtype(document), _block(document["chunks"], shape)
    steps = [*(document.get("filters") or ()), document["compressor"]]
    steps = [step for step in steps if step is not None]
    codecs = tuple(c for step in steps for c in _codec(step["id"], step, dtype, block))
    fortran = _one_of(document["order"], "C", "F") == "F"
    order = tuple(reversed(range(len(shape)))) if fortran else None
    separator = _one_of(document.get("dimension_separator") or ".", ".", "/")
    return Metadata(shape, dtype, block, codecs, order, _fill(document, dtype), (), separator)


def _version_3(document: dict[str, Any], shape: Shape) -> Metadata:
    if document.get("storage_transformers"):
        raise _UnsupportedError("storage transformers")
    grid, options = _named(document["chunk_grid"])
    if grid != "regular":
        raise _UnsupportedError(f"a grid of the kind {grid!r:.40}")
    block, steps = _block(options["chunk_shape"], shape), list(map(_named, document["codecs"]))
    shards = None
    if [kind for kind, _ in steps] == ["sharding_indexed"]:
        ((_, options),) = steps
        shard, block = block, _block(options["chunk_shape"], shape)
        shards, steps = _shards(options, shard, block), list(map(_named, options["codecs"]))
    dtype = _dtype(document)
    dtype, order, codecs = _pipeline(steps, dtype, block)
    keys = _key_encoding(document["chunk_key_encoding"])
    return Metadata(shape, dtype, block, codecs, order, _fill(document, dtype), *keys, shards)


def _pipeline(
    steps: list[tuple[str, Any]], dtype: np.dtype[Any], block: Shape
) -> tuple[np.dtype[Any], tuple[int, ...], tuple[Codec, ...]]:
    """Version 3 counts the order of the axes and that of the bytes among the codecs."""
    order, codecs = tuple(range(len(block))), list[Codec]()
    endians = [options.get("endian", "little") for kind, options in steps if kind == "bytes"]
    dtype = dtype.newbyteorder(_byte_order(endians[0] if endians else "little"))
    for kind, options in steps:
        if kind == "transpose" and not codecs:
            if sorted(axes := _sides(options["order"], 0)) != sorted(order):
                raise ValueError(f"{axes} is no order of its axes")
            order = tuple(order[axis] for axis in axes)
        elif kind != "bytes":
            codecs += _codec(kind.removeprefix("numcodecs."), options, dtype, block)
    if len(endians) != 1:
        raise ValueError("its codecs must include 'bytes' once")
    return dtype, order, tuple(codecs)


def _codec(kind: Any, options: Any, dtype: np.dtype[Any], block: Shape) -> list[Codec]:
    if kind in _PLAIN_CODECS and options.get("location") in (None, "end"):
        return [Codec(kind)]
    if kind == "shuffle":
        (itemsize,) = _sides([options.get("elementsize", 4)], 0)
        return [Codec("shuffle", itemsize)] if itemsize > 1 else []
    if kind == "delta" and dtype.kind in "iu" and dtype.isnative:
        if {np.dtype(options.get(key) or dtype) for key in ("dtype", "astype")} == {dtype}:
            return [Codec("delta", dtype=dtype.str, row=(math.prod(block), 1))]
    if kind == "bitround":  # It only zeroes bits, so there is nothing to undo.
        return []
    if kind == "sharding_indexed":
        raise _UnsupportedError("shards within shards, or within another codec")
    raise _UnsupportedError(f"the codec {kind!r:.40}")


def _shards(options: Any, shard: Shape, block: Shape) -> Shards:
    if any(side % n for side, n in zip(shard, block, strict=True)):
        raise ValueError(f"its shards of {shard} are not whole blocks of {block}")
    steps = list(map(_named, options["index_codecs"]))
    if (kinds := [kind for kind, _ in steps]) not in (["bytes"], ["bytes", "crc32c"]):
        raise _UnsupportedError(f"a shard index with the codecs {kinds!s:.80}")
    return Shards(
        grid_of(shard, block),
        _one_of(options.get("index_location", "end"), "start", "end") == "start",
        _byte_order(steps[0][1].get("endian", "little")) + "u8",
        "crc32c" in kinds,
    )


def _key_encoding(entry: Any) -> tuple[tuple[str, ...], str]:
    kind, options = _named(entry)
    if kind not in ("default", "v2"):
        raise _UnsupportedError(f"the key encoding {kind!r:.40}")
    start, separator = (("c",), "/") if kind == "default" else ((), ".")
    return start, _one_of(options.get("separator", separator), ".", "/")


def _dtype(document: dict[str, Any]) -> np.dtype[Any]:
    text = document["dtype" if document["zarr_format"] == 2 else "data_type"]
    if isinstance(text, str) and text not in UNKNOWN_TO_NUMPY:
        if text in NAMES or re.fullmatch(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)", text):
            return np.dtype(text)
    raise _UnsupportedError(f"the data type {text!r:.60}")


def _fill(document: dict[str, Any], dtype: np.dtype[Any]) -> Any:
    """A float may be spelt "NaN", "Infinity", or as its bits; a complex number is a pair."""
    value = document.get("fill_value")
    value = value if isinstance(value, float) else value or 0  # Which keeps the sign of -0.0.
    with np.errstate(all="ignore"):
        if dtype.kind == "c" and isinstance(value, list):
            real, imaginary = (_float(part, dtype.itemsize // 2) for part in value)
            value = complex(real, imaginary)
        elif dtype.kind in "fc":
            value = _float(value, dtype.itemsize)
        elif not isinstance(value, int | float) or np.array(value).astype(dtype) != value:
            raise ValueError(f"its fill value {value!r:.40} is no {dtype.name}")
        return dtype.type(value)


def _float(value: Any, itemsize: int) -> float:
    if isinstance(value, str) and value.startswith("0x"):
        return float(np.frombuffer(bytes.fromhex(value[2:]), f">f{itemsize}").item())
    return float(value)


def _named(entry: Any) -> tuple[str, Any]:
    return (
        (entry, {}) if isinstance(entry, str) else (entry["name"], entry.get("configuration", {}))
    )


def _block(sides: Any, shape: Shape) -> Shape:
    if len(block := _sides(sides, 1)) != len(shape) or math.prod(block) >= 1 << 56:
        raise ValueError(f"blocks of {block!s:.80} do not fit its shape {shape}")
    return block


def _sides(sides: Any, least: int) -> Shape:
    if not isinstance(sides, list) or any(type(n) is not int or n < least for n in sides):
        raise ValueError(f"{sides!r:.80} is not a list of whole numbers from {least}")
    return tuple(sides)


def _byte_order(endian: Any) -> Any:
    return _BYTE_ORDERS[_one_of(endian, *_BYTE_ORDERS)]


def _one_of(value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"it has {value!r:.40} in place of {' or '.join(map(repr, choices))}")
    return str(value)
