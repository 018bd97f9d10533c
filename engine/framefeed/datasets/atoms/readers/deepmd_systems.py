"""DeePMD systems, which are read in place, with their atoms in stored order."""

from collections.abc import Sequence

import numpy as np
import torch

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.stored import Opened, Stored, with_nan_masked
from framefeed.datasets.constants import flag_column
from framefeed.datasets.contents import ATOM
from framefeed.datasets.dataset import contents
from framefeed.datasets.deepmd.dataset import TYPE_COUNTS, dataset_of
from framefeed.datasets.deepmd.systems import System, find_systems, has_systems
from framefeed.ops import Clip
from framefeed.read import paths

_NAMES = {"coord": "positions", "atype": "atomic_numbers", "box": "cell"}


def recognises(path: str) -> bool:
    if paths.is_folder(path):
        return paths.is_file(f"{path}/type.raw")
    return paths.is_file(path) and has_systems(path, None)


def opened(addresses: Sequence[str]) -> Opened:
    """All at once, as it takes systems of several sizes to tell which labels are per atom."""
    systems = list(map(_with_symbols, find_systems(addresses, lambda _: True)))
    # With this map, a type is an atomic number.
    columns = dict(contents(dataset_of(systems, SYMBOLS, None, False, torch.float64)).columns)
    if any(system.mixed for system in systems):  # A virtual atom has type -1.
        columns["atype"] = columns["atype"].transformed(Clip(min=0), "atomic_numbers")
    sets = [frame_set for system in systems for frame_set in system.sets]
    lengths = [frame_set.frames for frame_set in sets]
    parts = [(system.name, system.frames) for system in systems]
    columns["pbc"] = flag_column([[s.periodic] * 3 for s in systems], [s.frames for s in systems])
    keys = []
    for key, column in columns.items():
        if key == TYPE_COUNTS or key.removeprefix("find_") in columns.keys() - {key}:
            continue
        has = [key in s.arrays or f"find_{key}" not in columns for s in sets]
        having, per_atom = int(np.dot(has, lengths)), column.axis == ATOM
        mask = None if all(has) else flag_column(has, lengths)
        layout = "atom" if per_atom else "frame"
        stored = Stored(_NAMES.get(key, key), column, layout, per_atom, having, mask)
        keys.append(with_nan_masked(stored))
    return Opened(systems[0].name, parts, keys, units="Å, eV")


def _with_symbols(system: System) -> System:
    """Its types' names as the symbols of elements, which they may spell in any case."""
    if system.type_map is None:
        problem = "has no type_map.raw, so its elements are unknown. Add that file"
    elif others := [name for name in system.type_map if name.capitalize() not in SYMBOLS]:
        problem = f"has the type {others[0]!r}, which is not an element. Change type_map.raw"
    else:
        return system._replace(type_map=tuple(map(str.capitalize, system.type_map)))
    raise DataError(f"{system.name} {problem}, or use ff.open_deepmd.")
