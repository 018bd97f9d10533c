"""What an array's `.zarray` (version 2) or `zarr.json` (version 3) says.

The JSON may hold anything. The parsers here index it as if it were right, and `parse_metadata`
turns whatever that raises into a `DataError`.
"""

import math
import re
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from framefeed.base.dtypes import NAMES, UNKNOWN_TO_NUMPY, Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import as_data_error, require_shape
from framefeed.formats.blocks.array import block_grid
from framefeed.formats.blocks.codecs import Codec
from framefeed.formats.zarr.keys import KeyNaming

_PLAIN_CODECS = ("blosc", "crc32c", "fletcher32", "gzip", "lz4", "zlib", "zstd")
_PARSING_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
# The fields and options of version 3. Any other may change what the stored bytes mean.
_GROUP_FIELDS = {"zarr_format", "node_type", "attributes", "consolidated_metadata"}
_ARRAY_FIELDS = {
    *("zarr_format", "node_type", "attributes", "shape", "data_type", "fill_value", "codecs"),
    *("chunk_grid", "chunk_key_encoding", "storage_transformers", "dimension_names"),
}
_OPTIONS = {
    "regular": {"chunk_shape"},
    "default": {"separator"},
    "v2": {"separator"},
    "bytes": {"endian"},
    "transpose": {"order"},
    "sharding_indexed": {"chunk_shape", "codecs", "index_codecs", "index_location"},
}


class ShardLayout(NamedTuple):
    """The layout of files that hold several blocks, and an index of them."""

    blocks: Shape
    """How many a shard has along each axis."""
    index_first: bool
    """Whether the index is at the start of the file, and not at its end."""
    index_dtype: str
    has_checksum: bool
    """Whether a CRC-32C follows the index."""


class ZarrMetadata(NamedTuple):
    """An array's metadata, in either version. The first six fields are as in `BlockArray`."""

    shape: Shape
    dtype: np.dtype[Any]
    block: Shape
    codecs: tuple[Codec, ...]
    order: tuple[int, ...] | None
    fill: Any
    """None if the array declares none."""
    naming: KeyNaming
    version: int
    shards: ShardLayout | None = None

    @property
    def file_grid(self) -> Shape:
        """The number of files along each axis: of shards if it has any, and else of blocks."""
        grid = block_grid(self.shape, self.block)
        return block_grid(grid, self.shards.blocks) if self.shards else grid


class _UnsupportedError(Exception):
    """Names a feature of the format that is not decoded."""


def parse_metadata(document: dict[str, Any], name: str) -> ZarrMetadata:
    """Parse an array's JSON. A damaged one, or a feature that is not decoded, is a `DataError`."""
    try:
        with as_data_error(partial(damage_message, name), *_PARSING_ERRORS):
            shape = parse_shape(document, name)
            version = document["zarr_format"]
            if version == 2:
                return _parse_version_2(document, shape)
            if version == 3:
                return _parse_version_3(document, shape)
            raise _UnsupportedError(f"version {version!r:.20} of the format")
    except _UnsupportedError as feature:
        raise DataError(
            f"{name} uses {feature}, which framefeed does not decode. Pass the array from "
            "zarr.open_array instead."
        ) from None


def parse_shape(document: dict[str, Any], name: str) -> Shape:
    """Return the shape in an array's JSON. A damaged one is a `DataError`."""
    with as_data_error(partial(damage_message, name), *_PARSING_ERRORS):
        shape = _parse_sides(document["shape"], least=0)
    require_shape(name, shape)
    return shape


def require_plain_group(document: dict[str, Any], name: str) -> None:
    """Refuse the `zarr.json` of a group that has an extension which a reader must understand."""
    if unknown := _unknown_fields(document, _GROUP_FIELDS):
        raise DataError(
            f"{name} uses the extension {unknown[0]!r:.40}, which framefeed does not know. If its "
            "arrays do not depend on that, name one after a #."
        )


def damage_message(name: str, error: Exception) -> str:
    """Return the message for metadata whose parsing has raised this error."""
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return f"{name} has damaged Zarr metadata: {cause:.200}."


def numeric_shape(document: dict[str, Any]) -> Shape | None:
    """Return the shape of an array of numbers, whatever its codecs. None for anything else."""
    try:
        _parse_dtype(document)
        return _parse_sides(document["shape"], least=0)
    except (_UnsupportedError, *_PARSING_ERRORS):
        return None


def _parse_version_2(document: dict[str, Any], shape: Shape) -> ZarrMetadata:
    """Parse the rest of a `.zarray`."""
    dtype = _parse_dtype(document)
    block = _parse_block(document["chunks"], shape)
    codecs: list[Codec] = []
    for step in [*(document.get("filters") or ()), document["compressor"]]:
        if step is not None:
            codecs += _parse_codec(step["id"], step, dtype, block)
    fortran = _one_of(document["order"], "C", "F") == "F"
    separator = _one_of(document.get("dimension_separator") or ".", ".", "/")
    return ZarrMetadata(
        shape,
        dtype,
        block,
        tuple(codecs),
        order=tuple(reversed(range(len(shape)))) if fortran else None,
        fill=_parse_fill(document, dtype),
        naming=KeyNaming((), separator),
        version=2,
    )


def _parse_version_3(document: dict[str, Any], shape: Shape) -> ZarrMetadata:
    """Parse the rest of a `zarr.json`.

    With shards, the grid is that of the shards, and the one codec has the blocks and their codecs.
    """
    _one_of(document.get("node_type", "array"), "array")
    if unknown := _unknown_fields(document, _ARRAY_FIELDS):
        raise _UnsupportedError(f"the extension {unknown[0]!r:.40}")
    if document.get("storage_transformers"):
        raise _UnsupportedError("storage transformers")
    grid_kind, grid_options = _name_and_options(document["chunk_grid"])
    if grid_kind != "regular":
        raise _UnsupportedError(f"a grid of the kind {grid_kind!r:.40}")
    block = _parse_block(grid_options["chunk_shape"], shape)
    steps = list(map(_name_and_options, document["codecs"]))
    shards = None
    if [kind for kind, _ in steps] == ["sharding_indexed"]:
        _, options = steps[0]
        shard = block
        block = _parse_block(options["chunk_shape"], shape)
        shards = _parse_shards(options, shard, block)
        steps = list(map(_name_and_options, options["codecs"]))
    dtype, order, codecs = _parse_pipeline(steps, _parse_dtype(document), block)
    naming = _parse_key_encoding(document["chunk_key_encoding"])
    fill = _parse_fill(document, dtype)
    return ZarrMetadata(shape, dtype, block, codecs, order, fill, naming, version=3, shards=shards)


def _unknown_fields(entries: dict[str, Any], known: set[str]) -> list[str]:
    """Return the other fields than those `known`, unless they say that they may be ignored."""
    return [
        field
        for field, value in entries.items()
        if field not in known
        and not (isinstance(value, dict) and value.get("must_understand") is False)
    ]


def _parse_pipeline(
    steps: list[tuple[str, Any]], dtype: np.dtype[Any], block: Shape
) -> tuple[np.dtype[Any], tuple[int, ...], tuple[Codec, ...]]:
    """Return the type with its byte order, the order of a block's axes, and the real codecs.

    Version 3 counts the first two among its codecs, as `bytes` and `transpose`.
    """
    endians = [options.get("endian", "little") for kind, options in steps if kind == "bytes"]
    dtype = dtype.newbyteorder(_byte_order(endians[0] if endians else "little"))
    order = tuple(range(len(block)))
    codecs: list[Codec] = []
    for kind, options in steps:
        if kind == "transpose" and not codecs:
            axes = _parse_sides(options["order"], least=0)
            if sorted(axes) != sorted(order):
                raise ValueError(f"{axes} is no order of its axes")
            order = tuple(order[axis] for axis in axes)
        elif kind != "bytes":
            codecs += _parse_codec(kind.removeprefix("numcodecs."), options, dtype, block)
    if len(endians) != 1:
        raise ValueError("its codecs must include 'bytes' once")
    return dtype, order, tuple(codecs)


def _parse_codec(kind: Any, options: Any, dtype: np.dtype[Any], block: Shape) -> list[Codec]:
    """Return the one codec that a step stands for, or none if there is nothing to undo."""
    if kind in _PLAIN_CODECS and options.get("location") in (None, "end"):
        return [Codec(kind)]
    if kind == "shuffle":
        (itemsize,) = _parse_sides([options.get("elementsize", 4)], least=0)
        return [Codec("shuffle", itemsize)] if itemsize > 1 else []
    if kind == "delta" and dtype.kind in "iu" and dtype.isnative:
        if {np.dtype(options.get(key) or dtype) for key in ("dtype", "astype")} == {dtype}:
            return [Codec("delta", dtype=dtype.str, row=(math.prod(block), 1))]
    if kind == "bitround":  # It only zeroes bits.
        return []
    if kind == "sharding_indexed":
        raise _UnsupportedError("shards within shards, or within another codec")
    raise _UnsupportedError(f"the codec {kind!r:.40}")


def _parse_shards(options: Any, shard: Shape, block: Shape) -> ShardLayout:
    """Parse the options of the sharding codec. `shard` and `block` are shapes in elements."""
    if any(side % n for side, n in zip(shard, block, strict=True)):
        raise ValueError(f"its shards of {shard} are not whole blocks of {block}")
    steps = list(map(_name_and_options, options["index_codecs"]))
    kinds = [kind for kind, _ in steps]
    if kinds not in (["bytes"], ["bytes", "crc32c"]):
        raise _UnsupportedError(f"a shard index with the codecs {kinds!s:.80}")
    _, bytes_options = steps[0]
    return ShardLayout(
        blocks=block_grid(shard, block),
        index_first=_one_of(options.get("index_location", "end"), "start", "end") == "start",
        index_dtype=_byte_order(bytes_options.get("endian", "little")) + "u8",
        has_checksum="crc32c" in kinds,
    )


def _parse_key_encoding(entry: Any) -> KeyNaming:
    """Return the prefix and the separator of keys: `c/0/1` by default, or `0.1` as in version 2."""
    kind, options = _name_and_options(entry)
    if kind not in ("default", "v2"):
        raise _UnsupportedError(f"the key encoding {kind!r:.40}")
    prefix, separator = (("c",), "/") if kind == "default" else ((), ".")
    return KeyNaming(prefix, _one_of(options.get("separator", separator), ".", "/"))


def _parse_dtype(document: dict[str, Any]) -> np.dtype[Any]:
    """Return the array's type, if it is a number or a boolean that NumPy has."""
    text = document["dtype" if document["zarr_format"] == 2 else "data_type"]
    if isinstance(text, str) and text not in UNKNOWN_TO_NUMPY:
        if text in NAMES or re.fullmatch(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)", text):
            return np.dtype(text)
    raise _UnsupportedError(f"the data type {text!r:.60}")


def _parse_fill(document: dict[str, Any], dtype: np.dtype[Any]) -> Any:
    """Return the fill value as a NumPy scalar, or None. A complex one is stored as a pair."""
    value = document.get("fill_value")
    if value is None:
        return None
    if not value and not isinstance(value, float):  # A float keeps the sign of -0.0.
        value = 0
    with np.errstate(all="ignore"):
        if dtype.kind == "c" and isinstance(value, list):
            real, imaginary = (_parse_float(part, dtype.itemsize // 2) for part in value)
            value = complex(real, imaginary)
        elif dtype.kind in "fc":
            value = _parse_float(value, dtype.itemsize)
        elif not isinstance(value, int | float) or np.array(value).astype(dtype) != value:
            raise ValueError(f"its fill value {value!r:.40} is no {dtype.name}")
        return dtype.type(value)


def _parse_float(value: Any, itemsize: int) -> float:
    """Return a float that is given as a number, as "NaN" or "Infinity", or as its bits in hex."""
    if isinstance(value, str) and value.startswith("0x"):
        return float(np.frombuffer(bytes.fromhex(value[2:]), f">f{itemsize}").item())
    return float(value)


def _name_and_options(entry: Any) -> tuple[str, Any]:
    """Split an entry of version 3, which is a bare name or has a name and a configuration."""
    if isinstance(entry, str):
        return entry, {}
    name, options = entry["name"], entry.get("configuration", {})
    if name in _OPTIONS and (unknown := _unknown_fields(options, _OPTIONS[name])):
        raise _UnsupportedError(f"the option {unknown[0]!r:.40} of {name!r}")
    return name, options


def _parse_block(sides: Any, shape: Shape) -> Shape:
    """Return the shape of a block or a shard, for an array of this shape."""
    block = _parse_sides(sides, least=1)
    if len(block) != len(shape) or math.prod(block) >= 1 << 56:
        raise ValueError(f"blocks of {block!s:.80} do not fit its shape {shape}")
    return block


def _parse_sides(sides: Any, least: int) -> Shape:
    """Return a list of whole numbers, each at least `least`, as a tuple."""
    if not isinstance(sides, list) or any(type(n) is not int or n < least for n in sides):
        raise ValueError(f"{sides!r:.80} is not a list of whole numbers from {least}")
    return tuple(sides)


def _byte_order(endian: Any) -> Literal["<", ">"]:
    """Return NumPy's sign for "little" or "big"."""
    return "<" if _one_of(endian, "little", "big") == "little" else ">"


def _one_of(value: Any, *choices: str) -> str:
    """Return the value, which has to be one of the choices."""
    if value not in choices:
        raise ValueError(f"it has {value!r:.40} in place of {' or '.join(map(repr, choices))}")
    return str(value)
