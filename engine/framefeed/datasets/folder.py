"""Feature folders: one directory for each sample, one .npy file for each value."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from framefeed.base.dtypes import Element, name_of, stored_element
from framefeed.base.errors import DataError, did_you_mean
from framefeed.base.warn import warn
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.fields import common_type
from framefeed.datasets.runs import absent_run, conversion, frame_runs, reshaped_run
from framefeed.formats.arrays import StoredArray, require_frame
from framefeed.formats.headers import scan_headers
from framefeed.jit.records import CONSTANTS
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, Run, column_of
from framefeed.read import paths
from framefeed.read.openings import Opening, current_opening, resumed
from framefeed.read.sources import Memory, Source
from framefeed.read.stores import File

_NOTHING = np.empty(0)


def open_folder(
    root: str | os.PathLike[str],
    *,
    keys: Iterable[str] | None = None,
    stored_dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open the directories in `root`, in code-point order, as samples; `dataset.names` lists them.

    `keys` picks values by file name, without `.npy`; None takes every one that any sample has.
    `stored_dtype` names the type of the files that were saved as void, or is a dict by key.
    The files' headers are read when fields or batches are first asked for.
    """
    with paths.opening(storage_options):
        root, chosen = paths.name_of(root), None if keys is None else key_list(keys)
        if not paths.is_folder(root) and paths.is_file(root):
            raise DataError(
                f"{root} is a file, but a folder with a directory for each sample was expected."
            )
        if not (names := sample_names(root)):
            raise DataError(f"{root} has no directories, but one for each sample was expected.")
        require_keys(root, names, chosen)
        if isinstance(stored_dtype, Mapping):
            require_keys(root, names, list(stored_dtype))
            stored_dtype = {key: _type_name(dtype) for key, dtype in stored_dtype.items()}
        else:
            stored_dtype = _type_name(stored_dtype)
        find = _columns if paths.is_local(root) else partial(_remote_columns, current_opening())
    columns = partial(find, paths.absolute(root), names, chosen, stored_dtype)
    return Dataset(Contents(columns, (root,), Membership.from_lengths([len(names)]), names=names))


def _type_name(stored_dtype: Any) -> str | None:
    return None if stored_dtype is None else name_of(stored_dtype, "stored_dtype")


def key_list(keys: Iterable[str]) -> list[str]:
    """The argument `keys`, checked and without repeats."""
    chosen = list(dict.fromkeys([keys] if isinstance(keys, str) else keys))
    if not chosen:
        raise ValueError("keys is empty. Name at least one value, or pass None for all of them.")
    if not all(isinstance(key, str) for key in chosen):
        raise TypeError(f"keys must be file names without .npy, not {chosen!r:.80}.")
    return chosen


def sample_names(root: str) -> tuple[str, ...]:
    entries = paths.scan(root)
    visible = (e for e in entries if e.name[0] != "." and e.name not in ("__MACOSX", "__pycache__"))
    return tuple(sorted(entry.name for entry in visible if entry.is_dir()))


def keys_in(root: str, names: Iterable[str]) -> Iterator[str]:
    """Each key of these samples when it is first seen, so that a caller can stop early."""
    seen = set()
    for name in names:
        for file in paths.names_in(f"{root}/{name}"):
            is_new = file not in seen and file.endswith(".npy") and file[0] != "."
            if is_new and not paths.is_folder(f"{root}/{name}/{file}"):
                seen.add(file)
                yield file.removesuffix(".npy")


def require_keys(root: str, names: Sequence[str], keys: list[str] | None) -> None:
    """Look at only as many samples as it takes to see every key once."""
    found = set()
    for key in keys_in(root, names):
        found.add(key)
        if found.issuperset(keys or ()):
            return
    if not found:
        raise DataError(f"None of the {len(names):,} directories in {root} holds an .npy file.")
    missing = next(key for key in keys or () if key not in found)
    raise DataError(f"No sample in {root} has {missing}.npy. {did_you_mean(missing, found)}")


def _columns(
    root: str, names: Sequence[str], keys: list[str] | None, stored_dtype: Any
) -> dict[str, Column]:
    columns, types = {}, set()
    for key in keys or sorted(keys_in(root, names)):
        scan = Scan(root, names, key, stored_dtype)
        columns[key] = scan.column(common_type(scan.dtypes or ["float32"]))
        types.update(scan.dtypes)
    if isinstance(stored_dtype, str) and stored_dtype not in types:
        warn(
            f"No value in {root} was saved as void, so stored_dtype is not used. For one saved as "
            f"unsigned integers, name it: stored_dtype={{key: torch.{stored_dtype}}}."
        )
    return columns


def _remote_columns(known: Opening, root: str, *choices: Any) -> dict[str, Column]:
    with resumed(known):
        sample_names(root)  # After pickling, the listing has to be made again.
        return _columns(root, *choices)


class Scan:
    """The headers of one value's files. Files that differ only in path are of one kind, which is
    worked out once."""

    def __init__(self, root: str, names: Sequence[str], key: str, stored_dtype: Any = None) -> None:
        self._sources: list[File | Memory] = []
        """A missing file is an empty array with its name, for error messages."""
        self._models: list[tuple[StoredArray, Element] | None] = []
        """The first file of each kind; None for the samples that lack the value."""
        files, kinds = [f"{root}/{name}/{key}.npy" for name in names], []
        ids: dict[int, int] = {}
        for path, found in zip(files, scan_headers(files), strict=True):
            source, model = found or (_missing(path), None)
            if id(model) not in ids:
                ids[id(model)] = len(self._models)
                self._models.append(model and (model, _element(model, key, stored_dtype)))
            self._sources.append(source)
            kinds.append(ids[id(model)])
        self._kinds = np.array(kinds, np.int64)
        self.dtypes = sorted({model[1].name for model in self._models if model})
        """The stored types."""

    def column(self, dtype: str, *, only_stored: bool = False) -> Column:
        """The values as `dtype`. With `only_stored`, files of other types count as missing."""
        models = [
            m if m and (m[1].name == dtype or not only_stored) else None for m in self._models
        ]
        runs = [_run(*model, dtype) if model else absent_run(1, dtype) for model in models]
        kinds = column_of(runs)
        rows, sources = kinds.runs.take(self._kinds), list[Source](self._sources)
        rows["source"] = np.arange(1, len(rows) + 1)
        for kind, (model, run) in enumerate(zip(models, runs, strict=True)):
            if model is None and self._models[kind] is not None:
                rows["source"][self._kinds == kind] = CONSTANTS
            elif model is not None and not isinstance(run.source, File):
                for sample in np.flatnonzero(self._kinds == kind).tolist():
                    file = self._sources[sample]
                    own = _run(model[0]._replace(name=file.name, holder=file), model[1], dtype)
                    sources[sample] = cast(Source, own.source)  # A decoder of this one file.
        return replace(kinds, starts=np.arange(len(rows) + 1), runs=rows, sources=(None, *sources))


def _missing(path: str) -> Memory:
    """A value that a sample lacks. A broken link, or a sample that is gone, is an error."""
    if os.path.lexists(path) or not paths.is_folder(os.path.dirname(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return Memory(path, _NOTHING)


def _element(array: StoredArray, key: str, stored_dtype: Any) -> Element:
    """A lone `stored_dtype` is for void files only, since a folder has labels of other types."""
    require_frame(array.name, array.shape)
    if isinstance(stored_dtype, Mapping):
        stored_dtype = stored_dtype.get(key)
    elif array.dtype.kind != "V" or array.known_as:
        stored_dtype = None
    try:
        return stored_element(array.dtype, array.name, stored_dtype or array.known_as)
    except DataError as error:
        raise DataError(f"{error} To leave it out, name the other values in keys.") from None


def _run(array: StoredArray, element: Element, dtype: str) -> Run:
    """A whole file as one frame. A matrix in Fortran order is transposed by a kernel."""
    recipe = conversion(element, dtype)
    if array.fortran and len(array.shape) == 2:
        return frame_runs(array, (), array.shape, True, recipe)[0]
    return reshaped_run(array, 1, array.shape, recipe)
