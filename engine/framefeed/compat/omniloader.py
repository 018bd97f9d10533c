"""A stand-in for omniloader's folder dataset. It does not import omniloader."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framefeed.loading.internal import folders, from_columns, paths

__all__ = ["NpyFolderDataset"]


class NpyFolderDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Items of `key`, the directory's name, and one CPU tensor for each of the sample's files.

    A tensor has its file's type and shape, and a value that the sample lacks is left out. `keys`
    defaults to the first sample's values. `mmap` is accepted, and changes nothing. For a bucket
    address, `root` and `sample_dirs` are strings, and a DataLoader's workers must not be forked.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        keys: Sequence[str] | None = None,
        mmap: bool = True,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.mmap = mmap
        with paths.opening(storage_options):
            name = paths.name_of(root)
            self.root = Path(root) if paths.is_local(name) else name.rstrip("/")
            self._open(paths.absolute(name).rstrip("/") or "/", keys)

    def _open(self, folder: str, keys: Sequence[str] | None) -> None:
        self._names = names = folders.sample_names(folder)
        if not names:
            raise FileNotFoundError(
                f"{self.root} has no directories, but one for each sample was expected."
            )
        if keys is None:
            folders.require_keys(folder, names, None)
            keys = next(filter(None, (sorted(folders.keys_in(folder, [name])) for name in names)))
        self.keys = folders.key_list(keys)
        folders.require_keys(folder, names, self.keys)

        # A field for each value and stored type, so that nothing is promoted.
        self._fields: dict[str, str] = {}
        columns, present = {}, []
        for key in self.keys:
            scan = folders.Scan(folder, names, key)
            for dtype in scan.dtypes:
                column, field = scan.column(dtype, only_stored=True), f"{key} {dtype}"
                present.append(column.present())
                shapes = tuple((0,) if shape is None else shape for shape in column.shapes)
                columns[field], self._fields[field] = replace(column, shapes=shapes), key
        self._present = np.stack(present, axis=1)
        self._dataset = from_columns(columns, folder)

    @property
    def sample_dirs(self) -> list[Path | str]:
        root = self.root
        return [root / name if isinstance(root, Path) else f"{root}/{name}" for name in self._names]

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several items in one read. torch's DataLoader calls this."""
        items = []
        for index, values in zip(indices, self._dataset.__getitems__(indices), strict=True):
            fields = zip(self._fields.items(), self._present[index].tolist(), strict=True)
            found = {key: values[field] for (field, key), present in fields if present}
            items.append({"key": self._names[index], **found})
        return items
