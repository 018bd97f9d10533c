"""What the attributes of an array and of its neighbours say: how it is packed, and its axes."""

import base64
import posixpath
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.formats.arrays import StoredArray
from framefeed.formats.images import MIXED_AXES, hyperspy_frame_axes
from framefeed.formats.members import COORDINATE_LISTS
from framefeed.formats.packing import Packing, read_packing
from framefeed.formats.zarr.metadata import ZarrMetadata
from framefeed.formats.zarr.trees import ZarrTree

_HYPERSPY_SIGNAL = re.compile("(.*/)?Experiments/[^/]+/data")
_BASE64_DOUBLE = re.compile("[A-Za-z0-9+/]{11}=")


def array_attributes(tree: ZarrTree, key: str, document: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of the array at `key`, given the JSON of its metadata."""
    if document["zarr_format"] == 3:
        return _attributes_in(document)
    extent = tree.find(posixpath.join(key, ".zattrs"))
    return extent.read_json() if extent else {}


def leaves_out_zeros(document: dict[str, Any], attributes: dict[str, Any]) -> bool:
    """Return whether absent blocks are zeros, although the array's fill value is null.

    To xarray, null says that no value is missing. It writes through zarr-python, which since its
    version 3 leaves out blocks of zeros, and always states the separator.
    """
    return "_ARRAY_DIMENSIONS" in attributes and "dimension_separator" in document


def stored_packing(
    name: str, tree: ZarrTree, key: str, attributes: dict[str, Any], metadata: ZarrMetadata
) -> Packing | None:
    """Return how the array at `key` is packed."""
    if metadata.version == 3:
        return zarr_packing(name, attributes, metadata.dtype, None)
    fill = metadata.fill
    # OME-Zarr's images have xarray's attribute too, and their zeros are dark pixels.
    if fill == 0 and "_ARRAY_DIMENSIONS" in attributes:
        if "multiscales" in _read_attributes_beside(tree, key, ""):
            fill = None
    return zarr_packing(name, attributes, metadata.dtype, fill)


def zarr_packing(
    name: str, attributes: Mapping[str, Any], dtype: np.dtype[Any], version_2_fill: Any
) -> Packing | None:
    """Do as `read_packing`, with `_FillValue` where xarray puts it.

    In version 2 that is the array's fill value, if the array has xarray's names for its axes. In
    version 3 it is an attribute, in which a float is spelled in base64.
    """
    missing = _decode_floats(attributes.get("_FillValue"))
    if version_2_fill is not None and "_ARRAY_DIMENSIONS" in attributes and dtype.kind in "iuf":
        missing = version_2_fill if missing is None else [version_2_fill, missing]
    return read_packing(name, {**attributes, "_FillValue": missing}, dtype)


def _decode_floats(value: Any) -> Any:
    """Return a value with each float that is spelled in base64 as a number."""
    if isinstance(value, list):
        return [_decode_floats(part) if isinstance(part, str) else part for part in value]
    if isinstance(value, str) and _BASE64_DOUBLE.fullmatch(value):
        return struct.unpack("<d", base64.b64decode(value))[0]
    return value


def coordinate_keys(tree: ZarrTree, key: str, document: dict[str, Any]) -> set[str]:
    """Return the keys of an array's coordinates and bounds, and its own if it is an axis."""
    attributes = array_attributes(tree, key, document)
    axes = document.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
    own_name = posixpath.basename(key)
    names = [own_name] if axes == [own_name] else []
    for attribute in COORDINATE_LISTS:
        names += str(attributes.get(attribute, "")).split()
    return {posixpath.normpath(posixpath.join(key, "..", name)) for name in names}


def is_hyperspy_signal(tree: ZarrTree, key: str) -> bool:
    """Return whether a key is where a zspy keeps a signal. The tree may begin inside the zspy."""
    return _HYPERSPY_SIGNAL.fullmatch(tree.whole_path(key)) is not None


def with_hyperspy_axes(array: StoredArray, tree: ZarrTree, key: str) -> StoredArray:
    """Add what a frame is to the description of a zspy signal, if every axis has its flag."""
    groups = [f"axis-{axis}" for axis in range(len(array.shape))]
    flags = tree.map(lambda name: _read_attributes_beside(tree, key, name).get("navigate"), groups)
    if not all(isinstance(flag, bool) for flag in flags):
        return array
    frame_ndim, frames_last = hyperspy_frame_axes(list(map(bool, flags)))
    doubt = MIXED_AXES if frame_ndim is None else ""
    return array._replace(frame_ndim=frame_ndim, frames_last=frames_last, axes_in_doubt=doubt)


def _read_attributes_beside(tree: ZarrTree, key: str, name: str) -> dict[str, Any]:
    """Read the attributes of a neighbour of `key`, or with no `name` those of its group."""
    if key:
        return read_attributes(tree, posixpath.join(posixpath.dirname(key), name))
    with suppress(PermissionError):  # The user may have rights to the array alone.
        if outer := tree.parent():
            return read_attributes(outer, name)
    return {}


def read_attributes(tree: ZarrTree, key: str) -> dict[str, Any]:
    """Read the attributes of a group or array, in either version."""
    extent = tree.find_first(key, (".zattrs", "zarr.json"))
    if extent is None:
        return {}
    name, found = extent
    return found.read_json() if name == ".zattrs" else _attributes_in(found.read_json())


def _attributes_in(document: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes in a `zarr.json`."""
    attributes = document.get("attributes")
    return attributes if isinstance(attributes, dict) else {}
