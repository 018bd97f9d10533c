"""Feature folders: one directory for each sample, one .npy file for each value."""

import os
from collections.abc import Iterable, Sequence
from functools import partial

from framefeed.column import Column, Run, column_of
from framefeed.datasets.dataset import Contents, Dataset
from framefeed.datasets.fields import common_type
from framefeed.datasets.runs import absent_run, conversion, reshaped_run
from framefeed.elements import Element, stored_element
from framefeed.errors import DataError, did_you_mean
from framefeed.formats.npy import LEAD_BYTES, described, header_length, open_npy, parse_header
from framefeed.formats.sources import File, StoredArray, absolute
from framefeed.order.membership import Membership
from framefeed.read.files import read_leads
from framefeed.workers import Crew, default_threads, temporary_crew

_SCAN_STEP = 1 << 14


def open_folder(root: str | os.PathLike[str], *, keys: Iterable[str] | None = None) -> Dataset:
    """Open the directories in `root`, in code-point order, as samples; `dataset.names` lists them.

    `keys` picks values by file name, without `.npy`; None takes every one that any sample has.
    The files' headers are read when fields or batches are first asked for.
    """
    root = os.path.expanduser(os.fspath(root))
    if os.path.isfile(root):
        raise DataError(
            f"{root} is a file, but a folder with a directory for each sample was expected."
        )
    names = sample_names(root)
    if not names:
        raise DataError(f"{root} has no directories, but one for each sample was expected.")
    chosen = (
        None if keys is None else list(dict.fromkeys([keys] if isinstance(keys, str) else keys))
    )
    if chosen == []:
        raise ValueError("keys is empty. Name at least one value, or pass None for all of them.")
    _require_keys(root, names, chosen)
    columns = partial(_columns, absolute(root), names, chosen)
    return Dataset(Contents(columns, (root,), Membership.from_lengths([len(names)]), names=names))


def sample_names(root: str) -> tuple[str, ...]:
    with os.scandir(root) as entries:
        visible = (
            e for e in entries if e.name[0] != "." and e.name not in ("__MACOSX", "__pycache__")
        )
        return tuple(sorted(entry.name for entry in visible if entry.is_dir()))


def keys_in(directory: str) -> list[str]:
    return [name[:-4] for name in os.listdir(directory) if name.endswith(".npy") and name[0] != "."]


def _require_keys(root: str, names: Sequence[str], keys: list[str] | None) -> None:
    """Look at only as many samples as it takes to see every key once."""
    found: set[str] = set()
    for name in names:
        found.update(keys_in(f"{root}/{name}"))
        if found and found.issuperset(keys or ()):
            return
    if not found:
        raise DataError(f"None of the {len(names):,} directories in {root} holds an .npy file.")
    missing = next(key for key in keys or () if key not in found)
    raise DataError(f"No sample in {root} has {missing}.npy. {did_you_mean(missing, found)}")


def _columns(root: str, names: Sequence[str], keys: list[str] | None) -> dict[str, Column]:
    if keys is None:
        keys = sorted({key for name in names for key in keys_in(f"{root}/{name}")})
    with temporary_crew(default_threads()) as crew:
        return {key: _column([f"{root}/{name}/{key}.npy" for name in names], crew) for key in keys}


def _column(paths: list[str], crew: Crew) -> Column:
    # Files with the same first bytes and size are alike in all but their path.
    kinds: dict[tuple[bytes, int], StoredArray] = {}
    found: list[tuple[File, StoredArray] | None] = []
    for first in range(0, len(paths), _SCAN_STEP):
        part = paths[first : first + _SCAN_STEP]
        for path, entry in zip(part, read_leads(part, LEAD_BYTES, crew), strict=True):
            if entry is not None and (model := kinds.get((entry[1], entry[0].size))) is not None:
                found.append((entry[0], model))
            else:
                found.append(_describe(path, entry, kinds))
    models = {id(entry[1]): entry[1] for entry in found if entry is not None}
    elements = {key: stored_element(a.dtype, a.name, a.known_as) for key, a in models.items()}
    dtype = common_type(element.name for element in elements.values()) if elements else "float32"
    return column_of(
        absent_run(1, dtype) if entry is None else _run(*entry, elements[id(entry[1])], dtype)
        for entry in found
    )


def _describe(
    path: str, entry: tuple[File, bytes] | None, kinds: dict[tuple[bytes, int], StoredArray]
) -> tuple[File, StoredArray] | None:
    """A file of a kind not seen yet, or None if the sample lacks it."""
    if entry is not None:
        file, lead = entry
        if (length := header_length(lead[: file.size], path)) <= len(lead):
            header = parse_header(lead[: min(length, file.size)], path, file.size)
            return file, kinds.setdefault(
                (lead[:length], file.size), described(header, path, file, 0)
            )
    elif not os.path.lexists(path) and os.path.isdir(os.path.dirname(path)):
        return None
    array = open_npy(path)  # A long header, or a failure whose cause this raises.
    assert isinstance(array.holder, File)
    return array.holder, array


def _run(file: File, model: StoredArray, element: Element, dtype: str) -> Run:
    recipe, nbytes = conversion(element, dtype), model.size * model.dtype.itemsize
    if model.fortran:
        return reshaped_run(model._replace(name=file.name, holder=file), 1, model.shape, recipe)
    return Run(1, file, model.shape, recipe, model.offset, nbytes, nbytes)
