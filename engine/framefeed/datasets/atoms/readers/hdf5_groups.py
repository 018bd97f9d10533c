"""HDF5 files with a group for each molecule (SPICE, ANI), or for each frame (MACE)."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.labels import label_spelt
from framefeed.datasets.atoms.readers.conformers import Molecule, merged, misfit, molecule_of
from framefeed.datasets.atoms.table import Table
from framefeed.formats.hdf5.files import node_at, reading

_SPECIES = ("atomic_numbers", "species")
_MACE_GROUP = re.compile(r"config_(batch_)?\d+")
_GROUPS_TO_TRY, _DEPTH_TO_TRY = 8, 3
_SIDE_FRAMES = ("coordinatesHE", "energiesHE")  # ANI-1 keeps these out of its training set.

_Contents = tuple[Molecule, dict[str, str]]
"""With the texts that all its frames have."""


class Layout(NamedTuple):
    positions: str
    """What a group calls them."""
    contents: Callable[[Any, str, str], _Contents]
    is_frames: bool = False
    """Whether the groups are numbered frames."""

    def recognises(self, path: str) -> bool:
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
                    molecule, texts = self.contents(group, self.positions, where)
                    yield from molecule.tables(texts, shares)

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


def _datasets(group: Any) -> dict[str, Any]:
    return {key: node for key, node in group.items() if getattr(node, "shape", None) is not None}


def _text(value: Any) -> str:
    """ANI-1 stores a string as an array of its letters."""
    pieces = np.ravel(value).tolist()
    return "".join(p.decode(errors="replace") if isinstance(p, bytes) else str(p) for p in pieces)


def _molecule(group: Any, positions_key: str, name: str) -> _Contents:
    nodes, texts, scalars = _datasets(group), {"group": group.name[1:]}, {}
    species = next(nodes.pop(key) for key in _SPECIES if key in nodes)
    arrays = {"positions": nodes.pop(positions_key), "atomic_numbers": species}
    is_one_frame = arrays["positions"].shape[:1] == (1,)
    for key, node in nodes.items():
        is_number = node.dtype.kind in "biuf" and not node.shape
        if node.dtype.kind in "SO" and (node.size == 1 or node.dtype == "S1"):
            texts[key] = _text(node[()])
        elif is_number and (is_one_frame or not label_spelt(key)):  # A label differs by frame.
            scalars[key] = np.asarray(node[()])
        elif node.size and key not in _SIDE_FRAMES:
            arrays[key] = node
    _, own, shared = molecule_of(name, arrays)
    for key in arrays.keys() - own.keys() - shared.keys():
        if arrays[key].dtype.kind in "biuf":
            raise misfit(name, key, arrays[key], len(own["positions"]))
    return Molecule(name, own, shared | scalars), texts


def _spice_molecule(group: Any, positions_key: str, name: str) -> _Contents:
    molecule, texts = _molecule(group, positions_key, name)
    if "dft_total_gradient" in molecule.own:
        molecule.own["forces"] = -molecule.own.pop("dft_total_gradient")[()]
    return molecule, texts


def _frame(group: Any, positions_key: str, name: str) -> _Contents:
    """MACE writes the text `None` for what a frame lacks."""
    nodes = _datasets(group) | _datasets(group.get("properties", {}))
    nodes |= {f"{k}_weight": v for k, v in _datasets(group.get("property_weights", {})).items()}
    arrays, texts = dict.fromkeys([positions_key, _SPECIES[0]], np.zeros(())), {}
    for key, node in nodes.items():
        value = np.asarray(node[()])
        if value.dtype.kind in "biuf":
            arrays[key] = value[None]
        elif (text := _text(value)) != "None":
            texts[key] = text
    return molecule_of(name, arrays), texts


SPICE = Layout("conformations", _spice_molecule)
ANI = Layout("coordinates", _molecule)
MACE = Layout("positions", _frame, is_frames=True)
