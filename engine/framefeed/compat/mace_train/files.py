"""Open one file with the frames, labels and weights that MACE would read from it.

`ff.open_atoms` finds a label under any of its usual names, while MACE takes exactly the key that it
is told, as ASE hands it over. So the fields are made here, from the file's own keys, and have the
names that `ToMace` looks for. A file that MACE might read otherwise raises `NotCovered`.
"""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from ase.calculators.calculator import all_properties
from ase.io.extxyz import per_config_properties

from framefeed import DataError
from framefeed.base.dtypes import Array, Shape
from framefeed.compat.mace import PROPERTIES
from framefeed.compat.mace_train.ase_text import require_same_as_in_ase
from framefeed.compat.mace_train.internals import NotCovered
from framefeed.datasets.atoms.atom_file import STRUCTURE, AtomFile, FileKey
from framefeed.datasets.atoms.field_columns import (
    FieldForm,
    choose_form,
    field_column,
    label_mask_column,
)
from framefeed.datasets.atoms.registry import find_files, open_files
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.datasets.contents import ATOM, Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.host_read import ValueReader
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import NO_AXIS, Column, frame_slices

_FROM_CALCULATOR = ("energy", "forces", "stress")
"""The labels that MACE fetches from ASE's calculator, if their keys have these same names."""


class XyzFile(NamedTuple):
    """The frames of an XYZ file, and the `config_type` of each."""

    dataset: Dataset
    config_types: Array


def open_xyz(path: str, keys: Any, type_weights: Mapping[Any, float] | None) -> XyzFile:
    """Open an XYZ file, by MACE's `KeySpecification` and its weights by `config_type`."""
    file = _open_file(path, "XYZ")
    columns = _structure(file)
    wanted = keys.info_keys | keys.arrays_keys
    weight_keys = ["config_weight", *(f"config_{name}_weight" for name in wanted)]
    require_same_as_in_ase(file, [*wanted.values(), *weight_keys], wanted["forces"] == "forces")
    for per_atom, names in (False, keys.info_keys), (True, keys.arrays_keys):
        for name, key in names.items():
            if name != "head":  # MACE overwrites it.
                columns |= _xyz_property(file, name, key, per_atom)
    config_types = _config_types(file)
    dataset = _dataset(file, columns)
    weights = _frame_weights(file, config_types, type_weights or {})
    if weights is not None:
        dataset = dataset.with_fields({"config_weight": weights})
    return XyzFile(dataset, config_types)


def open_hdf5(path: str) -> Dataset | None:
    """Open one of the files that `mace_prepare_data` writes. Return None if it has no frames."""
    with h5py.File(path, "r") as stored:
        if list(stored) != ["config_batch_0"]:
            raise NotCovered(f"{path} does not have the one group that mace_prepare_data writes")
        if not len(stored["config_batch_0"]):
            return None
    file = _open_file(path, "MACE HDF5")
    columns = _structure(file) | _field(file, "config_weight", _find_key(file, "weight"), ())
    known = {*STRUCTURE, *PROPERTIES}
    for key in (stored.key for stored in file.keys):
        if key not in known and not key.endswith("weight"):
            raise NotCovered(f"{path} has the property {key!r}, which is none of MACE's own")
    for name, spec in PROPERTIES.items():
        found = _find_key(file, name)
        # The stored weight counts, whether or not a frame has the label.
        is_masked = spec.weight_shape is None
        if found or not is_masked:
            columns |= _field(file, name, found, spec.shape, spec.per_atom, is_masked)
            columns |= _label_weight(file, name)
        if (found is None or found.mask is not None) and f"config_{name}_weight" in columns:
            weights = _read_all(columns[f"config_{name}_weight"]).reshape(file.frames, -1)
            is_lacking = ~found.present() if found else True
            if frames := int((weights.any(1) & is_lacking).sum()):
                raise NotCovered(
                    f"{frames:,} frames of {path} have a weight for {name} but no value, and MACE "
                    "trains them towards zero"
                )
    return _dataset(file, columns)


def _open_file(path: str, format_name: str) -> AtomFile:
    """Open a file that is to have this format, under its own keys."""
    if not os.path.isfile(path):
        raise NotCovered(f"{path} is no file")
    try:
        found = find_files(path)
        if found[0].format not in (format_name, ""):  # The latter is damaged, as opening will say.
            raise NotCovered(f"{path} is neither XYZ nor MACE's HDF5, but {found[0].format}")
        (file,) = open_files(found, None)
    except (DataError, OSError) as error:
        raise NotCovered(f"framefeed cannot read {path} ({error})") from None
    if not file.frames:
        raise NotCovered(f"{path} has no frames")
    return file


def _dataset(file: AtomFile, columns: Mapping[str, Column]) -> Dataset:
    """Return the dataset of a file's columns."""
    parts = RunLabels.from_lengths([file.frames])
    return Dataset(Contents(columns, (file.name,), parts, schema=ATOMS))


def _structure(file: AtomFile) -> dict[str, Column]:
    """Return a file's positions, elements, cells and periodic axes."""
    columns = {}
    for name in STRUCTURE:
        keys = [stored for stored in file.keys if stored.key == name]
        columns[name] = field_column(file, name, keys, choose_form(name, keys, "float64"))
    cells, periodic = ValueReader(columns["cell"]), ValueReader(columns["pbc"])
    for frames in frame_slices(file.frames):
        if not columns["positions"].rows(frames).all():
            raise NotCovered(f"{file.name} has a frame with no atoms")
        is_flat = ~cells.read(frames).reshape(-1, 3).any(1) & periodic.read(frames)
        if is_flat.any():
            frame = frames[is_flat.argmax() // 3]
            raise NotCovered(f"Frame {frame:,} of {file.name} is periodic along a zero vector")
    return columns


def _xyz_property(file: AtomFile, name: str, key: str, per_atom: bool) -> dict[str, Column]:
    """Return the columns of one of MACE's properties, with its mask and its weight."""
    is_fetched = key == name and name in _FROM_CALCULATOR
    # ASE moves these to a calculator, where MACE does not look. Its column `charge` is `charges`.
    moved = [*all_properties, "charge"] if per_atom else per_config_properties
    stored = _find_key(file, key, per_atom) if is_fetched or key not in moved else None
    if is_fetched and (frames := file.frames - (stored.n_present if stored else 0)):
        raise NotCovered(
            f"{frames:,} frames of {file.name} have no {name}, and under --{name}_key={name} MACE "
            "trains them towards zero"
        )
    if stored is None:
        return {}
    spec = PROPERTIES.get(name)
    if spec is None or spec.per_atom != per_atom:
        raise NotCovered(f"{file.name} has {key!r} for {name}, which is none of MACE's properties")
    return _field(file, name, stored, spec.shape, per_atom) | _label_weight(file, name)


def _read_all(column: Column) -> Array:
    """Return the values of all frames, end to end."""
    reader = ValueReader(column)
    return np.concatenate([reader.read(frames) for frames in frame_slices(len(column))])


def _label_weight(file: AtomFile, name: str) -> dict[str, Column]:
    """Return the columns of the weight of one of MACE's properties, if the file has one."""
    key, shape = f"config_{name}_weight", PROPERTIES[name].weight_shape
    stored = None if shape is None else _find_key(file, key, per_atom=False)
    return {} if stored is None else _field(file, key, stored, shape or ())


def _find_key(file: AtomFile, key: str, per_atom: bool | None = None) -> FileKey | None:
    """Return a key of numbers, which is a column of atoms or not, or either if that is None."""
    if key in file.texts and not per_atom:
        raise NotCovered(f"{file.name} has text under {key!r}")
    found = (stored for stored in file.keys if stored.key == key and stored.n_present)
    return next((each for each in found if per_atom in (None, each.layout == "atom")), None)


def _field(
    file: AtomFile,
    name: str,
    stored: FileKey | None,
    shape: Shape,
    per_atom: bool = False,
    is_masked: bool = True,
) -> dict[str, Column]:
    """Return a field of floats, which is zero where a frame lacks the key, and perhaps its mask."""
    keys = [stored] if stored else []
    if stored and not _fits(stored, name, shape, per_atom):
        raise NotCovered(
            f"{file.name} has {stored.column.dtype} of shape {stored.column.shape} under "
            f"{stored.key!r}, where MACE needs numbers of shape {shape} for each "
            f"{'atom' if per_atom else 'frame'}"
        )
    form = FieldForm(ATOM if per_atom else NO_AXIS, shape, "float64")
    # Under that name, six values are made a matrix.
    columns = {name: field_column(file, "virial" if name == "virials" else name, keys, form)}
    if is_masked and (not stored or stored.n_present < file.frames):
        columns[ATOMS.flag_key(name)] = label_mask_column(file, keys)
    return columns


def _fits(stored: FileKey, name: str, shape: Shape, per_atom: bool) -> bool:
    """Return whether a key has numbers that can be brought to this shape."""
    shapes = [each or () for each in stored.column.shapes]
    if stored.column.dtype == "bool":
        return False
    if per_atom:
        return stored.matches_atom_count and all(each[1:] == shape for each in shapes)
    sizes = {math.prod(shape)}
    if name in ("stress", "virials"):
        sizes |= {0, 6}  # Where the sizes vary, a frame that lacks the key has no values.
    elif name.endswith("_weight"):
        sizes.add(1)
    return set(map(math.prod, shapes)) <= sizes


def _config_types(file: AtomFile) -> Array:
    """Return each frame's `config_type`, as objects that equal texts share."""
    if any(stored.key == "config_type" for stored in file.keys):
        raise NotCovered(f"{file.name} has a config_type that is no text")
    if "config_type" not in file.texts:
        return np.broadcast_to(np.array("Default", object), file.frames)
    types = file.texts["config_type"](np.arange(file.frames))
    for name in set(types):
        if re.search(r"""[][{}\\'"]""", name):
            raise NotCovered(f"{file.name} has the config_type {name}, which ASE spells otherwise")
    types[types == ""] = "Default"
    return types


def _frame_weights(file: AtomFile, types: Array, type_weights: Mapping[Any, float]) -> Array | None:
    """Return each frame's `config_weight` times that of its type, or None if all are 1."""
    weights = np.ones(file.frames)
    if stored := _find_key(file, "config_weight", per_atom=False):
        own = _read_all(_field(file, "config_weight", stored, ())["config_weight"])
        weights = np.where(stored.present(), own, 1.0)
    for name, weight in type_weights.items():
        weights[types == name] *= weight
    return weights if (weights != 1).any() else None
