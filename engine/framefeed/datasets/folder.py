"""`ff.open_folder`: feature folders, with a directory for each sample and a file for each value."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.base.dtypes import Element, dtype_name, element_size, stored_element
from framefeed.base.errors import DataError, did_you_mean
from framefeed.base.redaction import quoted
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.fields import common_type
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.runs import (
    FrameAxes,
    absent_run,
    conversion_recipe,
    frame_runs,
    reshaped_run,
)
from framefeed.formats.arrays import StoredArray, require_frame
from framefeed.formats.npy import scan_headers
from framefeed.jit.records import CONSTANTS
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import Column, Run, column_from_runs
from framefeed.routes.sources import MissingFile, Source
from framefeed.storage import paths
from framefeed.storage.session import StorageSession, current_session, use_session

_StoredDtype: TypeAlias = str | Mapping[str, str | None] | None
"""The option `stored_dtype`, with each type given by its name."""

_NOT_SAMPLES = "__MACOSX", "__pycache__"


def open_folder(
    root: str | os.PathLike[str],
    *,
    keys: Iterable[str] | None = None,
    stored_dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a folder that has a directory for each sample, with a .npy file for each value.

    Each directory is a frame, in code-point order, and `dataset.names` lists them. Each file name,
    without `.npy`, is a field, which some samples may lack. The files' headers are read when fields
    or batches are first asked for. See docs/formats.md#feature-folders.

    Args:
        root: The path of the folder, or its URL in a bucket.
        keys: The fields to open. By default, all that any sample has.
        stored_dtype: The type of the files that NumPy saved as void, such as `torch.bfloat16`; or a
            dict of types by field.
        storage_options: The settings and keys for a bucket. See docs/bucket-access.md#credentials.

    Returns:
        A `Dataset` of one part.

    Raises:
        DataError: `root` is a file or holds no samples, or no sample has one of `keys`.

    Example:
        >>> import os
        >>> for name, steps in [("a", 3), ("b", 5)]:
        ...     os.makedirs(f"clips/{name}")
        ...     np.save(f"clips/{name}/video.npy", np.ones((steps, 8), np.float32))
        >>> clips = ff.open_folder("clips")
        >>> clips.names, clips.fields["video"].shape
        (['a', 'b'], (None, 8))
    """
    with paths.storage_session(storage_options):
        root = paths.normalize(root)
        chosen = None if keys is None else key_list(keys)
        if not paths.is_folder(root) and paths.is_file(root):
            raise DataError(
                f"{root} is a file, but a folder with a directory for each sample was expected."
            )
        names = sample_names(root)
        if not names:
            raise DataError(f"{root} has no directories, but one for each sample was expected.")
        require_keys(root, names, chosen)
        if isinstance(stored_dtype, Mapping):
            require_keys(root, names, list(stored_dtype))
            stored_dtype = {key: _type_name(dtype) for key, dtype in stored_dtype.items()}
        else:
            stored_dtype = _type_name(stored_dtype)
        find = partial(_remote_columns, current_session()) if paths.is_remote(root) else _columns
    columns = partial(find, paths.absolute(root), names, chosen, stored_dtype)
    parts = RunLabels.from_lengths([len(names)])
    return Dataset(Contents(columns, (root,), parts, names=names, file_order=FileOrder.of([root])))


def _type_name(stored_dtype: Any) -> str | None:
    """Return the name of a type that was given as `stored_dtype`, if one was."""
    return None if stored_dtype is None else dtype_name(stored_dtype, "stored_dtype")


def key_list(keys: Iterable[str]) -> list[str]:
    """Return the argument `keys`, checked and without repeats."""
    chosen = list(dict.fromkeys([keys] if isinstance(keys, str) else keys))
    if not chosen:
        raise ValueError("keys is empty. Name at least one value, or pass None for all of them.")
    if not all(isinstance(key, str) for key in chosen):
        raise TypeError(f"keys must be file names without .npy, not {quoted(chosen):.80}.")
    return chosen


def sample_names(root: str) -> tuple[str, ...]:
    """Return the sorted names of the directories in `root`, but for hidden ones and tools' own."""
    visible = (e for e in paths.scan(root) if e.name[0] != "." and e.name not in _NOT_SAMPLES)
    return tuple(sorted(entry.name for entry in visible if entry.is_dir()))


def keys_in(root: str, names: Iterable[str]) -> Iterator[str]:
    """Yield each key of these samples when it is first seen, so that a caller can stop early."""
    seen = set()
    for name in names:
        for file in paths.names_in(f"{root}/{name}"):
            is_new = file not in seen and file.endswith(".npy") and file[0] != "."
            if is_new and not paths.is_folder(f"{root}/{name}/{file}"):
                seen.add(file)
                yield file.removesuffix(".npy")


def require_keys(root: str, names: Sequence[str], keys: list[str] | None) -> None:
    """Raise a `DataError` unless each of `keys` is in some sample. For None, any one key will do.

    This looks at only as many samples as it takes to see them all.
    """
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
    root: str, names: Sequence[str], keys: list[str] | None, stored_dtype: _StoredDtype
) -> dict[str, Column]:
    """Read the headers of every sample's files, and return a column for each key."""
    columns = {}
    key_by_dtype: dict[str, str] = {}
    for key in keys or sorted(keys_in(root, names)):
        scan = KeyFiles(root, names, key, stored_dtype)
        columns[key] = scan.column(
            common_type(scan.dtypes or ["float32"], f"The files {key}.npy in {root}")
        )
        key_by_dtype |= dict.fromkeys(scan.dtypes, key)
    if isinstance(stored_dtype, str) and stored_dtype not in key_by_dtype:
        # Integers of its size could be the bits that were meant, or labels.
        bits = 8 * element_size(stored_dtype)
        if key := key_by_dtype.get(f"uint{bits}") or key_by_dtype.get(f"int{bits}", ""):
            raise DataError(
                f"No value in {root} was saved as void, so it is not clear which are "
                f"{stored_dtype}. Name them, as in stored_dtype={{{key!r}: torch.{stored_dtype}}}, "
                "or leave it out."
            )
    return columns


def _remote_columns(
    session: StorageSession,
    root: str,
    names: Sequence[str],
    keys: list[str] | None,
    stored_dtype: _StoredDtype,
) -> dict[str, Column]:
    """Return `_columns` of a folder in a bucket, with the credentials that it was opened with."""
    with use_session(session):
        sample_names(root)  # After pickling, the listing has to be made again.
        return _columns(root, names, keys, stored_dtype)


class _FileKind(NamedTuple):
    """How some files are stored, which differ only in their paths and their values."""

    array: StoredArray
    """The first of those files."""
    element: Element


class KeyFiles:
    """The headers of one key's files, in all samples.

    A folder may have a million files, but they are of few kinds. So a run is worked out once for
    each kind, and then copied for each sample.

    Args:
        root: The folder.
        names: Its samples.
        key: The files' name, without `.npy`.
        stored_dtype: As for `open_folder`.

    Attributes:
        dtypes: The types that the files hold, sorted.
    """

    def __init__(
        self, root: str, names: Sequence[str], key: str, stored_dtype: _StoredDtype = None
    ) -> None:
        self._sources: list[Source] = []
        """Each sample's file, or a `MissingFile`."""
        self._kinds: list[_FileKind | None] = []
        """None is the kind of the samples that lack the file."""
        files = [f"{root}/{name}/{key}.npy" for name in names]
        kind_ids: dict[int, int] = {}  # By the identity of the array that files of a kind share.
        sample_kinds = []
        for path, found in zip(files, scan_headers(files), strict=True):
            source, first = found or (_missing_file(path), None)
            if id(first) not in kind_ids:
                kind_ids[id(first)] = len(self._kinds)
                self._kinds.append(None if first is None else _file_kind(first, key, stored_dtype))
            self._sources.append(source)
            sample_kinds.append(kind_ids[id(first)])
        self._sample_kinds = np.array(sample_kinds, np.int64)
        self.dtypes = sorted({kind.element.name for kind in self._kinds if kind is not None})

    def column(self, dtype: str, *, only_stored: bool = False) -> Column:
        """Return the values as `dtype`. With `only_stored`, other types count as missing."""
        sources = list(self._sources)
        source_ids = np.arange(1, len(sources) + 1)
        runs = []
        for kind_id, kind in enumerate(self._kinds):
            if kind is None:
                run = absent_run(1, dtype)
            elif only_stored and kind.element.name != dtype:
                run = absent_run(1, dtype)
                source_ids[self._sample_kinds == kind_id] = CONSTANTS
            else:
                run = _file_run(kind.array, kind.element, dtype)
                if run.decoder is not None:  # It reads one file, so each sample needs its own.
                    for sample in np.flatnonzero(self._sample_kinds == kind_id).tolist():
                        file = sources[sample]
                        array = kind.array._replace(name=file.name, storage=file)
                        decoder = _file_run(array, kind.element, dtype).decoder
                        assert decoder is not None
                        sources[sample] = decoder
            runs.append(run)
        by_kind = column_from_runs(runs)
        records = by_kind.runs.take(self._sample_kinds)
        records["source"] = source_ids
        starts = np.arange(len(records) + 1)
        return replace(by_kind, starts=starts, runs=records, sources=(None, *sources))


def _missing_file(path: str) -> MissingFile:
    """Return the source for a file that a sample lacks. A broken link or a lost sample raises."""
    if os.path.lexists(path) or not paths.is_folder(os.path.dirname(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return MissingFile(path)


def _file_kind(array: StoredArray, key: str, stored_dtype: _StoredDtype) -> _FileKind:
    """Check a file's shape and type, and return its kind.

    A lone `stored_dtype` is for void files only, since a folder has labels of other types.
    """
    require_frame(array.name, array.shape)
    if isinstance(stored_dtype, Mapping):
        stored_dtype = stored_dtype.get(key)
    elif array.dtype.kind != "V" or array.logical_dtype:
        stored_dtype = None
    try:
        element = stored_element(array.dtype, array.name, stored_dtype or array.logical_dtype)
    except DataError as error:
        raise DataError(f"{error} To leave it out, name the other values in keys.") from None
    return _FileKind(array, element)


def _file_run(array: StoredArray, element: Element, dtype: str) -> Run:
    """Return a run of one frame, the whole file. A kernel transposes a Fortran-order matrix."""
    recipe = conversion_recipe(element, dtype)
    if array.fortran and len(array.shape) == 2:
        return frame_runs(array, FrameAxes((), array.shape, frames_last=True), recipe)[0]
    return reshaped_run(array, 1, array.shape, recipe)
