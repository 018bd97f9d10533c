"""DeePMD systems for `open_atoms`: an adapter over what `open_deepmd` makes of them.

They are read in place, so they have no tables and no cache entry. Atoms stay in stored order.
"""

from collections.abc import Sequence

import numpy as np
import torch

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.atom_file import AtomFile, FileKey, mask_nan_frames
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.schema import ATOMS, DEEPMD, IS_VIRTUAL
from framefeed.datasets.contents import ATOM
from framefeed.datasets.dataset import contents
from framefeed.datasets.deepmd.dataset import dataset_from_systems
from framefeed.datasets.deepmd.systems import System, find_systems, has_systems
from framefeed.datasets.host_read import ValueReader
from framefeed.datasets.runs import flag_column
from framefeed.ops import Cast, Clip
from framefeed.plan.column import Column, row_count
from framefeed.storage import paths

_STRUCTURE_KEYS = {
    DEEPMD.positions: ATOMS.positions,
    DEEPMD.species: ATOMS.species,
    DEEPMD.cell: ATOMS.cell,
}
_ATOMS_AT_ONCE = 1 << 20


def recognises(path: str) -> bool:
    """Return whether a path is the folder of one system, or a file that holds systems."""
    if paths.is_folder(path):
        return paths.is_file(f"{path}/type.raw")
    return paths.is_file(path) and has_systems(path, None)


def open_as_one_file(locations: Sequence[str]) -> AtomFile:
    """Open systems as one file, since it takes several sizes to tell which labels are per atom."""
    systems = list(map(_with_symbols, find_systems(locations, lambda _: True)))
    columns = _system_columns(systems)
    sets = [frame_set for system in systems for frame_set in system.sets]
    lengths = [frame_set.frames for frame_set in sets]
    keys = []
    for key, column in columns.items():
        if key == DEEPMD.type_counts or DEEPMD.flagged_label(key) in columns:
            continue
        is_label = DEEPMD.flag_key(key) in columns
        in_set = [key in frame_set.arrays or not is_label for frame_set in sets]
        per_atom = column.axis == ATOM
        stored = FileKey(
            key=_STRUCTURE_KEYS.get(key, key),
            column=column,
            layout="atom" if per_atom else "frame",
            matches_atom_count=per_atom,
            n_present=int(np.dot(in_set, lengths)),
            mask=None if all(in_set) else flag_column(in_set, lengths),
        )
        keys.append(mask_nan_frames(stored))
    parts = [(system.name, system.frames) for system in systems]
    return AtomFile(systems[0].name, parts, keys, units="Å, eV")


def _system_columns(systems: Sequence[System]) -> dict[str, Column]:
    """Return the columns that `open_deepmd` gives, with atomic numbers for types, and `pbc`."""
    # With all the elements as the type map, a type is an atomic number.
    dataset = dataset_from_systems(systems, SYMBOLS, None, sort_atoms=False, dtype=torch.float64)
    columns = dict(contents(dataset).columns)
    if any(system.mixed for system in systems):  # A virtual atom has type -1, and gets number 0.
        types = columns[DEEPMD.species]
        columns[DEEPMD.species] = types.with_op(Clip(min=0), ATOMS.species)
        if _has_virtual_atoms(types):
            negative = types.with_op(Clip(max=0), IS_VIRTUAL)
            columns[IS_VIRTUAL] = negative.with_op(Cast("bool"), IS_VIRTUAL)
    flags = [[system.periodic] * 3 for system in systems]
    columns[ATOMS.pbc] = flag_column(flags, [system.frames for system in systems])
    return columns


def _has_virtual_atoms(types: Column) -> bool:
    """Return whether any type is negative. It reads them until it finds one."""
    reader = ValueReader(types)
    step = max(_ATOMS_AT_ONCE // max(map(row_count, types.shapes)), 1)
    steps = (np.arange(at, min(at + step, len(types))) for at in range(0, len(types), step))
    return any((reader.read(frames) < 0).any() for frames in steps)


def _with_symbols(system: System) -> System:
    """Return a system with its types named as elements are. It may spell them in any case."""
    others = [name for name in system.type_map or () if name.capitalize() not in SYMBOLS]
    if system.type_map is None:
        problem = "has no type_map.raw, so its elements are unknown. Add that file"
    elif others:
        problem = f"has the type {others[0]!r}, which is not an element. Change type_map.raw"
    else:
        return system._replace(type_map=tuple(map(str.capitalize, system.type_map)))
    raise DataError(f"{system.name} {problem}, or use ff.open_deepmd.")
