"""HDF5 files with a group for each molecule (SPICE, ANI), or for each frame (MACE)."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.conformers import frames_of, merged, require_structure
from framefeed.datasets.atoms.table import Table
from framefeed.formats.hdf5.files import node_at, reading
from framefeed.formats.registry import recognised
from framefeed.read import paths

_SPECIES = ("atomic_numbers", "species")
_MACE_GROUP = re.compile(r"config_(batch_)?\d+")
_GROUPS_TO_TRY, _DEPTH_TO_TRY = 8, 3
_SIDE_FRAMES = ("coordinatesHE", "energiesHE")  # ANI-1 keeps these out of its training set.

_Contents = tuple[dict[str, Any], dict[str, str]]
"""Arrays with a row for each frame, and texts."""


class Layout(NamedTuple):
    positions: str
    """What a group calls them."""
    contents: Callable[[Any, str, str], _Contents]
    is_frames: bool = False
    """Whether the groups are numbered frames."""

    def recognises(self, path: str) -> bool:
        if not paths.is_file(path) or recognised(path) != "hdf5":
            return False
        with reading(path) as handle:
            for group, _ in self._groups(handle, sampled=True):
                shape = getattr(group.get(self.positions), "shape", None) or ()
                fits = group != handle if self.is_frames else len(shape) == 3 or shape == (0,)
                return fits and any(key in group for key in _SPECIES)
        return False

    def tables(self, path: str, name: str, threads: int) -> Iterator[Table]:
        return merged(self._tables(path, name))

    def _tables(self, path: str, name: str) -> Iterator[Table]:
        with reading(path) as handle:
            for group, shares in self._groups(handle):
                where = f"{name}#{group.name}"
                if self.positions not in group or not any(key in group for key in _SPECIES):
                    raise DataError(f"{where} needs both {self.positions} and {_SPECIES[0]}.")
                if group[self.positions].shape[:1] != (0,) or self.is_frames:
                    arrays, texts = self.contents(group, self.positions, where)
                    yield from frames_of(where, arrays, _rows, texts, shares)

    def _groups(
        self,
        group: Any,
        sampled: bool = False,
        shares: tuple[float, float] = (0, 1),
        above: tuple[Any, ...] = (),
    ) -> Iterator[tuple[Any, tuple[float, float]]]:
        """Those that hold atoms, each with the shares of the file before and after it."""
        if self.positions in group or (not sampled and any(key in group for key in _SPECIES)):
            yield group, shares
        elif group not in above and not (sampled and len(above) == _DEPTH_TO_TRY):
            keys = list(islice(group, _GROUPS_TO_TRY if sampled else None))
            if self.is_frames:
                keys = sorted(filter(_MACE_GROUP.fullmatch, keys), key=lambda k: (len(k), k))
            bounds = np.linspace(*shares, len(keys) + 1).tolist()
            for key, *own in zip(keys, bounds, bounds[1:], strict=False):
                if hasattr(child := node_at(group, key), "keys"):
                    yield from self._groups(child, sampled, tuple(own), (*above, group))


def _rows(array: Any, start: int, stop: int) -> Array:
    rows: Array = array[start:stop]
    return rows


def _datasets(group: Any) -> dict[str, Any]:
    return {key: node for key, node in group.items() if getattr(node, "shape", None) is not None}


def _text(value: Any) -> str:
    """ANI-1 stores a string as an array of its letters."""
    pieces = np.ravel(value).tolist()
    return "".join(p.decode(errors="replace") if isinstance(p, bytes) else str(p) for p in pieces)


def _molecule(group: Any, positions_key: str, name: str) -> _Contents:
    nodes = _datasets(group)
    positions = nodes.pop(positions_key)
    species = next(nodes.pop(key) for key in _SPECIES if key in nodes)
    require_structure(name, positions.shape, species.shape)
    if species.ndim == 1:
        species = np.broadcast_to(species[()], positions.shape[:2])
    arrays, texts = {"positions": positions, "atomic_numbers": species}, {"group": group.name[1:]}
    for key, node in nodes.items():
        if node.dtype.kind in "SO" and (node.size == 1 or node.dtype == "S1"):
            texts[key] = _text(node[()])
        elif node.dtype.kind not in "biuf" or key in _SIDE_FRAMES:
            continue
        elif node.shape[:1] == positions.shape[:1]:
            arrays[key] = node
        elif not node.shape:
            arrays[key] = np.full(len(positions), node[()])
        elif node.size:
            raise DataError(
                f"{name}/{key} has {len(node):,} rows, but the group has {len(positions):,} frames."
            )
    return arrays, texts


def _spice_molecule(group: Any, positions_key: str, name: str) -> _Contents:
    arrays, texts = _molecule(group, positions_key, name)
    if "dft_total_gradient" in arrays:
        arrays["forces"] = -arrays.pop("dft_total_gradient")[()]
    return arrays, texts


def _frame(group: Any, positions_key: str, name: str) -> _Contents:
    """MACE writes the text `None` for what a frame lacks."""
    nodes = _datasets(group) | _datasets(group.get("properties", {}))
    nodes |= {f"{k}_weight": v for k, v in _datasets(group.get("property_weights", {})).items()}
    arrays, texts = {}, {}
    for key, node in nodes.items():
        value = np.asarray(node[()])
        if value.dtype.kind in "biuf":
            arrays[key] = value[None]
        elif (text := _text(value)) != "None":
            texts[key] = text
    shapes = (np.shape(arrays.get(key, 0)) for key in (positions_key, _SPECIES[0]))
    require_structure(name, *shapes)
    return arrays, texts


SPICE = Layout("conformations", _spice_molecule)
ANI = Layout("coordinates", _molecule)
MACE = Layout("positions", _frame, is_frames=True)
