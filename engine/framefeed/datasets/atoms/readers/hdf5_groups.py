"""The readers of HDF5 files with a group for each molecule (SPICE, ANI) or each frame (MACE)."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.atom_file import AtomFile
from framefeed.datasets.atoms.labels import label_for_spelling
from framefeed.datasets.atoms.readers.conformers import (
    Conformers,
    LazyArray,
    collect_conformers,
    rows_error,
)
from framefeed.datasets.atoms.table import FrameTable, decode_text, merge_small_tables
from framefeed.datasets.atoms.units import describe_units
from framefeed.formats.hdf5.files import node_at, open_hdf5
from framefeed.formats.hdf5.unwritten import require_whole

_SPECIES_KEYS = ("atomic_numbers", "species")
_MACE_GROUP = re.compile(r"config_(batch_)?\d+")
_GROUPS_TO_TRY, _DEPTH_TO_TRY = 8, 3
_HIGH_ENERGY_KEYS = ("coordinatesHE", "energiesHE")  # ANI-1 keeps these out of its training set.

_Group: TypeAlias = Any
"""An h5py group or file."""
_GroupContents: TypeAlias = tuple[Conformers, Mapping[str, str | list[str]]]
"""A group's frames, and their texts."""


class GroupConvention(NamedTuple):
    """How one family of HDF5 files keeps frames in groups."""

    positions_key: str
    """What a group calls its positions."""
    read_group: Callable[[_Group, str, str], _GroupContents]
    """It is given a group, `positions_key`, and what messages call the group."""
    groups_are_frames: bool = False
    """Whether each group is one frame, with its number in its name."""

    def recognises(self, path: str) -> bool:
        """Return whether an HDF5 file follows this convention, by its first group of positions."""
        with open_hdf5(path) as file:
            first = next(self._find_groups(file, only_sample=True), None)
            if first is None:
                return False
            group, _ = first
            shape = getattr(group.get(self.positions_key), "shape", None) or ()
            if self.groups_are_frames:
                return group != file and _has_species(group)
            return (len(shape) == 3 or shape == (0,)) and _has_species(group)

    def tables(self, path: str, name: str, threads: int) -> Iterator[FrameTable]:
        """Yield the tables of all the groups."""
        return merge_small_tables(self._group_tables(path, name))

    def _group_tables(self, path: str, name: str) -> Iterator[FrameTable]:
        """Yield one or more tables for each group that has frames."""
        first: Conformers | None = None
        with open_hdf5(path) as file:
            for group, progress in self._find_groups(file):
                where = f"{name}#{group.name}"
                if self.positions_key not in group or not _has_species(group):
                    raise DataError(
                        f"{where} needs both {self.positions_key} and {_SPECIES_KEYS[0]}."
                    )
                if group[self.positions_key].shape[:1] != (0,) or self.groups_are_frames:
                    conformers, texts = self.read_group(group, self.positions_key, where)
                    first = first or conformers
                    if conformers.units != first.units:
                        raise DataError(
                            f"{first.name} is in {first.units}, but {where} is in "
                            f"{conformers.units}. Save them in the same units, or in two files."
                        )
                    yield from conformers.tables(texts, progress)

    def _find_groups(
        self,
        group: _Group,
        only_sample: bool = False,
        progress: tuple[float, float] = (0, 1),
        ancestors: tuple[_Group, ...] = (),
    ) -> Iterator[tuple[_Group, tuple[float, float]]]:
        """Yield each group that holds atoms, with the fractions of the file before and after it.

        Args:
            group: Where to start. It may hold atoms itself.
            only_sample: Whether to look only at the first few groups of the top few levels, and
                only for positions. Otherwise species suffice, so that the caller sees the damage.
            progress: The two fractions for `group`, which its members share evenly.
            ancestors: The groups above it. A link back to one of those is not followed.
        """
        if self.positions_key in group or (not only_sample and _has_species(group)):
            yield group, progress
            return
        if group in ancestors or (only_sample and len(ancestors) == _DEPTH_TO_TRY):
            return
        keys = list(islice(group, _GROUPS_TO_TRY if only_sample else None))
        if self.groups_are_frames:
            # Shorter names first, so that config_10 follows config_9.
            keys = sorted(filter(_MACE_GROUP.fullmatch, keys), key=lambda key: (len(key), key))
        bounds = np.linspace(progress[0], progress[1], len(keys) + 1).tolist()
        for key, share in zip(keys, pairwise(bounds), strict=True):
            member = node_at(group, key)
            if hasattr(member, "keys"):
                yield from self._find_groups(member, only_sample, share, (*ancestors, group))


def _has_species(group: _Group) -> bool:
    """Return whether a group says which elements its atoms are."""
    return any(key in group for key in _SPECIES_KEYS)


def _decode_name(key: str | bytes, where: str) -> str:
    """Return a dataset's name, or refuse it: h5py gives bytes if it is not UTF-8."""
    return decode_text(key, where) if isinstance(key, bytes) else key


def _datasets(group: _Group, where: str) -> dict[str, LazyArray]:
    """Return a group's datasets by name, without those that have no shape. Refuse lost ones."""
    datasets = {}
    for stored_key, node in group.items():
        key = _decode_name(stored_key, where)
        if node is None:
            raise DataError(f"{where}/{key} is a link that leads nowhere. Mend it, or remove it.")
        if getattr(node, "shape", None) is not None:
            require_whole(node)
            datasets[key] = node
    return datasets


def _to_text(value: Any) -> str:
    """Return a dataset's value as one string. ANI-1 stores a string as an array of its letters."""
    items = np.ravel(value).tolist()
    if all(isinstance(item, bytes) for item in items):
        return b"".join(items).decode(errors="surrogateescape")
    return "".join(map(str, items))


def _is_text(node: LazyArray) -> bool:
    """Return whether a dataset holds strings, and not other objects, such as unequal rows."""
    return node.dtype.kind == "S" or (node.dtype.metadata or {}).get("vlen") in (str, bytes)


def _read_molecule(group: _Group, positions_key: str, where: str) -> _GroupContents:
    """Return the frames of a group that has a molecule's arrays, each with a row for each frame."""
    nodes = _datasets(group, where)
    species = next(nodes.pop(key) for key in _SPECIES_KEYS if key in nodes)
    arrays = {"positions": nodes.pop(positions_key), "atomic_numbers": species}
    texts: dict[str, str | list[str]] = {"group": group.name[1:]}
    scalars = {}
    frames = arrays["positions"].shape[:1]
    for key, node in nodes.items():
        is_number = node.dtype.kind in "biuf" and not node.shape
        # ANI-1 stores its SMILES as letters, which may by chance be as many as the frames.
        is_letters = node.dtype == "S1" and (node.shape != frames or key == "smiles")
        if is_letters or (node.dtype.kind in "SO" and node.size == 1):
            texts[key] = _to_text(node[()])
        elif _is_text(node) and node.shape == frames and not label_for_spelling(key):
            texts[key] = list(map(_to_text, node[()]))
        elif is_number and (frames == (1,) or not label_for_spelling(key)):
            scalars[key] = np.asarray(node[()])  # Not a label, which differs by frame.
        elif node.size and key not in _HIGH_ENERGY_KEYS:
            arrays[key] = node
    _, per_frame, shared, _ = collect_conformers(where, arrays)
    for key in arrays.keys() - per_frame.keys() - shared.keys():
        if arrays[key].dtype.kind in "biuf":
            raise rows_error(where, key, arrays[key], len(per_frame["positions"]))
    return Conformers(where, per_frame, shared | scalars), texts


def _read_spice_molecule(group: _Group, positions_key: str, where: str) -> _GroupContents:
    """Do as `_read_molecule`, and give the negated gradient as `forces`, and the units."""
    conformers, texts = _read_molecule(group, positions_key, where)
    if "dft_total_gradient" in conformers.per_frame:
        conformers.per_frame["forces"] = -conformers.per_frame.pop("dft_total_gradient")[()]
    units = describe_units(
        length=_stated_unit(group, positions_key) or "bohr",
        energy=_stated_unit(group, "dft_total_energy") or "hartree",
        forces=_stated_unit(group, "dft_total_gradient"),
    )
    return conformers._replace(units=units), texts


def _stated_unit(group: _Group, key: str) -> str | None:
    """Return the attribute `units` of a group's dataset, if there is one."""
    unit = group[key].attrs.get("units") if key in group else None
    return None if unit is None else _to_text(unit)


def _read_mace_frame(group: _Group, positions_key: str, where: str) -> _GroupContents:
    """Return the one frame of a group of MACE's, which writes the text `None` for what it lacks."""
    nodes = _datasets(group, where) | _datasets(group.get("properties", {}), where)
    for key, node in _datasets(group.get("property_weights", {}), where).items():
        nodes[f"{key}_weight"] = node
    # If no numbers replace these two, `collect_conformers` refuses their shape.
    arrays = dict.fromkeys([positions_key, _SPECIES_KEYS[0]], np.zeros(()))
    texts = {}
    for key, node in nodes.items():
        value = np.asarray(node[()])
        if value.dtype.kind in "biuf":
            arrays[key] = value[None]
        else:
            text = _to_text(value)
            if text != "None":
                texts[key] = text
            elif key == "pbc":  # To MACE that is not periodic, whatever the cell.
                arrays[key] = np.zeros((1, 3), np.bool_)
    return collect_conformers(where, arrays), texts


def open_mace_file(path: str, from_cache: Callable[[], AtomFile]) -> AtomFile:
    """Open a file of MACE's, with each weight also under the key that it has in MACE's XYZ files.

    In other formats MACE reads no key called `weight`, so only the longer names say what they are.
    """
    opened = from_cache()
    keys = {stored.key for stored in opened.keys}
    weights = [
        stored._replace(key=f"config_{stored.key}")
        for stored in opened.keys
        if re.fullmatch(r"(.+_)?weight", stored.key) and f"config_{stored.key}" not in keys
    ]
    return replace(opened, keys=[*opened.keys, *weights])


SPICE = GroupConvention("conformations", _read_spice_molecule)
ANI = GroupConvention("coordinates", _read_molecule)
MACE = GroupConvention("positions", _read_mace_frame, groups_are_frames=True)
