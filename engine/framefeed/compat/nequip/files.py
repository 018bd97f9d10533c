"""The stand-in for NequIP's `ASEDataset`, which streams a file under the same keys."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ase.calculators.calculator import all_properties
from nequip.data.dataset import AtomicDataset

from framefeed.base.errors import DataError
from framefeed.base.indices import frame_numbers
from framefeed.compat.nequip.batches import FIELD_NAMES, ToNequip, split_frames
from framefeed.datasets.atoms.dataset import open_atoms
from framefeed.datasets.atoms.registry import find_files, open_files
from framefeed.datasets.dataset import contents
from framefeed.datasets.host_read import FrameReader
from framefeed.devices.executor import Batch
from framefeed.storage.paths import storage_session

_DEFAULT_MAPPING = {"energy": "total_energy", "energies": "atomic_energy"}
_STRUCTURE = {"numbers", "positions", "pos", "cell", "pbc"}
"""NequIP takes these from the atoms, whatever the arguments say."""
_FORMATS = (None, "extxyz", "traj", "db", "aselmdb")
"""ASE's names of those that give the same values here."""
_SLICED = re.compile(r"(.+)@(-?\d*):(-?\d*)(?::(-?\d*))?")


class FileDataset(AtomicDataset):  # type: ignore[misc]
    """A file in the parse cache. Our loader streams it, and any other may index it.

    The arguments are those of `framefeed.compat.nequip.dataset`.

    Attributes:
        frames: The file's frames, with the fields that NequIP would read.
        required: Those fields that the arguments name.
    """

    def __init__(
        self,
        file_path: str | os.PathLike[str],
        *,
        transforms: Sequence[Any],
        ase_args: Mapping[str, Any],
        include_keys: Sequence[str],
        exclude_keys: Sequence[str],
        key_mapping: Mapping[str, str],
    ) -> None:
        super().__init__(transforms=transforms)
        if ase_args.keys() - {"format"} or ase_args.get("format") not in _FORMATS:
            raise ValueError(
                f"ase_args are {ase_args}, but {file_path} is not read by ASE here. Leave them "
                "out, or keep NequIP's own dataset and change only the loaders' _target_."
            )
        self.file_path = file_path
        path, chosen = _split_slice(os.fspath(file_path))
        named = {*include_keys, *key_mapping}
        wanted = (named | set(all_properties)) - _STRUCTURE - set(exclude_keys)
        mapping = _DEFAULT_MAPPING | dict(key_mapping)
        rename: dict[str, str] = {}
        self.required = []
        for key, stored in _stored_keys(path).items():
            if key in wanted:
                target = mapping.get(key, key)
                field = FIELD_NAMES.get(target, target)
                _require_one_source(path, rename, stored, field, target)
                rename[stored] = field
                if key in named:
                    self.required.append(field)
        frames = open_atoms(path, fields=list(rename.values()), rename=rename)
        self.frames = frames if chosen is None else frames.subset(range(len(frames))[chosen])

    def __len__(self) -> int:
        return len(self.frames)

    def _get_data_list(self, indices: Any) -> list[Batch]:
        """Return frames before their transforms. NequIP's datasets have to define this."""
        is_slice = isinstance(indices, slice)
        frames = frame_numbers(range(len(self))[indices] if is_slice else indices, len(self))
        if not len(frames):
            return []
        data = contents(self.frames)
        reader = FrameReader(data.columns, "pack")
        (batch,) = reader.load(reader.plan(frames, np.array([0, len(frames)])))
        return split_frames(ToNequip(data, self.required)(batch))


def _split_slice(location: str) -> tuple[str, slice | None]:
    """Return the path, and the frames that an ending such as `@:100` chooses, as it does in ASE."""
    match = _SLICED.fullmatch(location)
    if match is None:
        return location, None
    return match[1], slice(*(int(bound) if bound else None for bound in match.groups()[1:]))


def _stored_keys(path: str) -> dict[str, str]:
    """Return the keys under which a file has numbers, by the names that ASE gives them."""
    with storage_session(None):
        files = open_files(find_files(path), None)
    return {
        "charges" if (stored.key, stored.layout) == ("charge", "atom") else stored.key: stored.key
        for file in files
        for stored in file.keys
        if stored.n_present
    }


def _require_one_source(
    path: str, rename: Mapping[str, str], key: str, field: str, target: str
) -> None:
    """Refuse a second key for one field. NequIP would take the calculator's, whatever is mapped."""
    for earlier, earlier_field in rename.items():
        if earlier_field == field:
            raise DataError(
                f"{path} has both {earlier} and {key}, which would be NequIP's {target}. Put the "
                "one that you do not train on in exclude_keys."
            )
