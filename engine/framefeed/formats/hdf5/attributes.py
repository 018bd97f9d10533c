"""What a dataset's attributes and settings say: its packing, its fill value, and if it is an axis.

NetCDF-4 files are HDF5 files, so their conventions are here too.
"""

import posixpath
from collections import ChainMap
from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.formats.hdf5.library import H5Dataset, H5Node, H5Properties, h5py
from framefeed.formats.members import COORDINATE_LISTS
from framefeed.formats.packing import NETCDF_FILLS, Packing, read_packing

_NETCDF_FILE_MARKS = "_NCProperties", "_nc3_strict"
_NETCDF_VARIABLE_MARKS = "_Netcdf4Coordinates", "_Netcdf4Dimid", "DIMENSION_LIST"
_PLACEHOLDER_NAME = "This is a netCDF dimension but not a netCDF variable"


def attribute_text(node: H5Node, name: str) -> str:
    """Return an attribute of one string or number as text, however it is written; else ""."""
    with suppress(OSError, TypeError):  # h5py cannot read every type.
        if node is not None and h5py.h5a.exists(node.id, name.encode()):  # Quicker than `in`.
            value = node.attrs[name]
            if np.size(value) == 1:
                item = np.asarray(value).item()
                return item.decode(errors="replace") if isinstance(item, bytes) else str(item)
    return ""


def has_attributes(dataset: H5Dataset) -> bool:
    """Return whether a dataset has any attribute. Most have none, and this is quick to ask."""
    return bool(h5py.h5a.get_num_attrs(dataset.id))


def own_packing(dataset: H5Dataset, name: str, dtype: np.dtype[Any]) -> Packing | None:
    """Return how a dataset's attributes say that its values, of this type, are packed."""
    if not has_attributes(dataset):
        return None
    attributes = dataset.attrs
    # NetCDF stores its mark in the unwritten part of a block or of a contiguous variable. That is
    # a missing value wherever the values are floats, but not in bytes, which have none to spare.
    is_scaled = "scale_factor" in attributes or "add_offset" in attributes
    if (dtype.kind == "f" or is_scaled) and dtype.itemsize > 1:
        if _has_netcdf_default_fill(dataset):
            attributes = ChainMap(attributes, {"_FillValue": NETCDF_FILLS[dtype.name]})
    return read_packing(name, attributes, dtype)


def declares_fill_value(dataset: H5Dataset) -> bool:
    """Return whether the writer chose a value for HDF5 to give where nothing was written."""
    return gives_own_fill(dataset.id.get_create_plist()) and not _has_netcdf_default_fill(dataset)


def gives_own_fill(settings: H5Properties) -> bool:
    """Return whether HDF5 reads what is unwritten as a value from the file, and not as zeros."""
    is_defined = settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return bool(is_defined and settings.get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def _has_netcdf_default_fill(dataset: H5Dataset) -> bool:
    """Return whether the fill value is only the one that NetCDF sets unasked."""
    default = NETCDF_FILLS.get(dataset.dtype.name)
    if default is None or not gives_own_fill(dataset.id.get_create_plist()):
        return False
    if dataset.fillvalue.item() != default or "_FillValue" in dataset.attrs:
        return False
    # Other programs choose the same integers, as detectors do the largest for bad pixels.
    return (
        dataset.dtype.kind == "f"
        or any(mark in dataset.attrs for mark in _NETCDF_VARIABLE_MARKS)
        or any(mark in dataset.file.attrs for mark in _NETCDF_FILE_MARKS)
    )


def is_placeholder(dataset: H5Dataset) -> bool:
    """Return whether a dataset only records the length of a NetCDF dimension, and has no values."""
    return has_attributes(dataset) and attribute_text(dataset, "NAME").startswith(_PLACEHOLDER_NAME)


def coordinate_keys(datasets: dict[str, H5Dataset]) -> set[str]:
    """Return the keys of the axes among these datasets, and of what they name as coordinates."""
    keys = set()
    for key, dataset in datasets.items():
        if not has_attributes(dataset):
            continue
        if attribute_text(dataset, "CLASS") == "DIMENSION_SCALE":
            keys.add(key)
        for attribute in COORDINATE_LISTS:
            names = attribute_text(dataset, attribute).split()
            named = {posixpath.normpath(posixpath.join(key, "..", name)) for name in names}
            keys |= named - {key}
    return keys
