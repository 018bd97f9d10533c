"""Opening atomistic files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from framefeed.base.errors import DataError, did_you_mean
from framefeed.base.warn import warn
from framefeed.datasets.atoms.labels import KNOWN, suppliers
from framefeed.datasets.atoms.registry import Address, open_all
from framefeed.datasets.atoms.shaping import Target, column_in, mask_in, target_of
from framefeed.datasets.atoms.stored import STRUCTURE, Opened, Stored
from framefeed.datasets.atoms.words import require_numbers, texts_of, without_hidden_flags
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.deepmd.dataset import precision_of
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, join_fields
from framefeed.read.paths import opening

_Suppliers = Mapping[str, Sequence[Stored]]


def open_atoms(
    paths: Address | Sequence[Address],
    *,
    fields: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    dtype: Any = torch.float64,
    cache: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open atomistic files: a path, a glob, a directory or a list, of any mix of formats.

    Frames have `positions`, `atomic_numbers`, `cell` and `pbc`, and the labels that the files
    hold, or those in `fields`. `rename` maps a file's keys to field names, as in
    `{"REF_energy": "energy"}`. A label that some frames lack is zero there, and comes with
    `<label>_mask`. Floats are delivered as `dtype`, but `energy` always as float64.

    Text and record formats are parsed once, into the directory `cache`.
    """
    precision = precision_of(dtype)
    asked = None if fields is None else [fields] if isinstance(fields, str) else list(fields)
    if not all(isinstance(name, str) for name in asked or ()):
        raise TypeError(f"fields must be a list of names, not {asked!r:.200}.")
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) for pair in rename.items() for name in pair
    ):
        raise TypeError(f'rename must be like {{"REF_energy": "energy"}}, not {rename!r:.200}.')
    if lost := sorted(rename.keys() & {*STRUCTURE} - {*rename.values()}):
        raise ValueError(f"rename takes away {lost[0]!r}, which every frame has under that name.")
    with opening(storage_options):
        return _dataset_of(open_all(paths, cache), asked, rename, precision)


def _dataset_of(
    files: Sequence[Opened], asked: Sequence[str] | None, rename: Mapping[str, str], precision: str
) -> Dataset:
    filled = without_hidden_flags([opened for opened in files if opened.frames], rename)
    if not filled:
        raise DataError(f"There are no frames in {_label(files)}.")
    _require_renamed_keys(filled, rename)
    supplied = suppliers(filled, rename)
    for opened, own in zip(filled, supplied, strict=True):
        _check_structure(opened.name, own)
        require_numbers(opened, own, rename)
    names, lengths = zip(*(part for opened in files for part in opened.parts), strict=True)
    return Dataset(
        Contents(
            join_fields(_columns(filled, supplied, asked, precision)),
            names,
            Membership.from_lengths(lengths),
            texts=texts_of(filled),
            units=_common_units(filled),
        )
    )


def _label(files: Sequence[Opened]) -> str:
    return files[0].name + " or the other files" * (len(files) > 1)


def _check_structure(name: str, supplied: _Suppliers) -> None:
    if lacking := [field for field in STRUCTURE[:2] if not supplied.get(field)]:
        raise DataError(f"{name} has no {lacking[0]}, which every frame needs.")
    if supplied.get("cell") and not supplied.get("pbc"):
        warn(
            f"{name} has a cell but no pbc, so its frames are taken as not periodic. To say which "
            "axes are, store three flags called pbc beside the cell."
        )


def _require_renamed_keys(files: Sequence[Opened], rename: Mapping[str, str]) -> None:
    keys = {stored.key for opened in files for stored in opened.keys}
    for key in rename.keys() - keys:
        if not any(own.get(key) for own in suppliers(files, {})):
            raise DataError(
                f"rename names {key!r}, but there are no numbers under that key in "
                f"{_label(files)}. {did_you_mean(key, keys)}"
            )


def _common_units(files: Sequence[Opened]) -> str | None:
    named = {opened.units: opened.name for opened in reversed(files)}
    known = [(name, units) for units, name in named.items() if units]
    if len(known) > 1:
        (second, theirs), (first, ours) = known[-2:]
        raise DataError(
            f"{first} is in {ours}, but {second} is in {theirs}. Open them apart, bring them to "
            "the same units with transform and ff.Scale, and join them with ff.concat."
        )
    return files[0].units if len(named) == 1 else None


def _columns(
    files: Sequence[Opened],
    supplied: Sequence[_Suppliers],
    asked: Sequence[str] | None,
    precision: str,
) -> dict[str, list[Column]]:
    """Each field's column in each file."""
    # A usual label that no file has can still be asked for by its mask.
    wanted = [field for field in KNOWN if field in STRUCTURE or f"{field}_mask" in (asked or ())]
    found: dict[str, list[Stored]] = {field: [] for field in wanted}
    for own in supplied:
        for field, keys in own.items():
            if keys:
                found.setdefault(field, []).extend(keys)
    targets = {field: target_of(field, keys, precision) for field, keys in found.items()}
    frames, columns = sum(opened.frames for opened in files), {}
    for field in _chosen(targets, asked, files):
        pairs = [(opened, own.get(field, ())) for opened, own in zip(files, supplied, strict=True)]
        columns[field] = [column_in(opened, field, keys, targets[field]) for opened, keys in pairs]
        lacked = sum(stored.having for stored in found[field]) < frames
        has_mask = lacked and field not in STRUCTURE and targets[field].axis != ""
        if has_mask and f"{field}_mask" in targets:
            raise DataError(
                f"Some frames lack {field!r}, but its mask would hide the key {field}_mask of "
                f"{_label(files)}. Give that another name with rename."
            )
        if has_mask or f"{field}_mask" in {*(asked or ())} - targets.keys():
            columns[f"{field}_mask"] = [mask_in(*pair) for pair in pairs]
    return columns


def _chosen(
    targets: Mapping[str, Target], asked: Sequence[str] | None, files: Sequence[Opened]
) -> list[str]:
    if asked is None:
        regular = sorted(field for field in targets.keys() - KNOWN if targets[field].axis != "")
        return [field for field in KNOWN if field in targets] + regular
    labels = [name if name in targets else name.removesuffix("_mask") for name in asked]
    for label in labels:
        if label not in targets:
            is_text = any(label in opened.texts for opened in files)
            advice = "It is text: use metadata." if is_text else did_you_mean(label, targets)
            raise DataError(f"There is no label {label!r} in {_label(files)}. {advice}")
    return list(dict.fromkeys([*STRUCTURE, *labels]))
