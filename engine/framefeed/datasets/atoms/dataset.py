"""`open_atoms`, which makes one dataset of atomistic files in any mix of formats.

`registry` opens each file under its own keys. `labels` says which keys supply each field, and
`field_columns` brings those to one shape and type.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from framefeed.base.errors import DataError, did_you_mean
from framefeed.base.redaction import quoted
from framefeed.base.warn import warn
from framefeed.datasets.atoms.atom_file import AtomFile, FileKey
from framefeed.datasets.atoms.cells import with_cell_and_pbc
from framefeed.datasets.atoms.counters import drop_counters
from framefeed.datasets.atoms.field_columns import (
    FieldForm,
    choose_form,
    field_column,
    keep_large_integers,
    label_mask_column,
)
from framefeed.datasets.atoms.fixed_atoms import with_fixed_atoms
from framefeed.datasets.atoms.labels import (
    STANDARD_FIELDS,
    KeysByField,
    keys_by_field,
    label_for_spelling,
)
from framefeed.datasets.atoms.readers.ase_atoms import Atoms
from framefeed.datasets.atoms.readers.lammps_dump import check_elements
from framefeed.datasets.atoms.registry import Location, find_files, open_files
from framefeed.datasets.atoms.schema import ATOMS, IS_VIRTUAL, check_precision
from framefeed.datasets.atoms.text_values import (
    collect_texts,
    drop_flags_that_mean_absent,
    require_numbers,
)
from framefeed.datasets.atoms.units import common_units, standard_units
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset
from framefeed.datasets.file_order import FileOrder
from framefeed.formats.numeric_order import TextOrder
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import OWN_AXIS, Column, join_fields
from framefeed.storage.paths import storage_session

_NO_LABELS = (*ATOMS.structure, IS_VIRTUAL)
"""The fields that come whatever `fields` says, and whose zeros need no mask."""


def open_atoms(
    paths: Location | Atoms | Iterable[Location | Atoms],
    *,
    fields: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    dtype: Any = torch.float64,
    cache: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    lammps_elements: Sequence[str] | None = None,
) -> Dataset:
    r"""Open atomistic files of any mix of formats, under one set of keys.

    Frames have `positions`, `atomic_numbers`, `cell` and `pbc`, and labels such as `energy`,
    `forces`, `stress` and `virial`. A label that some frames lack is zero there, and comes with
    `<label>_mask`. Text and record formats are parsed once, into a cache on disk. The rules are in
    docs/atoms.md, and docs/potentials.md shows them in use.

    Args:
        paths: A file, a glob, a directory, or a list of these. Formats may be mixed. A directory
            gives every atomistic file below it, and its links are followed. Files come in numeric
            order; see docs/formats.md#the-order-of-files. A list may also hold `ase.Atoms`, which
            are copied.
        fields: The labels to deliver, by their names after `rename`. By default, all that can be
            batched. Name `<label>_mask` to have that mask even if no frame lacks the label.
        rename: A dict from a file's key to the name that it is to have. Only the keys that it
            names then supply that field, in all the files.
        dtype: The type of floats. `energy` is always float64.
        cache: The directory of the parse cache; see docs/atoms.md#the-parse-cache. By default
            `FRAMEFEED_CACHE`, or else the user's cache directory.
        storage_options: The settings and keys for a bucket, as in
            docs/bucket-access.md#credentials.
        lammps_elements: The element of each atom type, from type 1 on, for LAMMPS dumps that do not
            name them, as in `["O", "H"]`.

    Returns:
        A dataset in which each file, DeePMD system or list of `Atoms` is one part.

    Raises:
        DataError: A file is damaged, the files' units are known to differ, or `fields` or `rename`
            names something that no file has.
        ImportError: The output of VASP, LAMMPS or Quantum ESPRESSO is to be parsed, and ASE is not
            installed.

    Example:
        >>> with open("toy.xyz", "w") as file:
        ...     print(2, "dft_energy=-31.7", "H 0 0 0", "H 0 0 0.74", sep="\n", file=file)
        ...     print(1, "config_type=atom", "O 0 0 0", sep="\n", file=file)
        >>> dataset = ff.open_atoms("toy.xyz", rename={"dft_energy": "energy"}, cache="parsed")
        >>> batch = next(iter(ff.Loader(dataset, 2, collate="pack")))
        >>> batch["atomic_numbers"].tolist(), batch["atom_ptr"].tolist()
        ([1, 1, 8], [0, 2, 3])
        >>> batch["energy"].tolist(), batch["energy_mask"].tolist()
        ([-31.7, 0.0], [True, False])
    """
    precision = check_precision(dtype)
    requested = _check_fields(fields)
    rename = _check_rename(rename)
    elements = check_elements(lammps_elements)
    with storage_session(storage_options):
        found = find_files(paths)
        text_orders = [file.text_order for file in found]
        files = open_files(found, cache, elements)
        if warnings := [file.warning for file in files if file.warning]:
            others = f" {len(warnings) - 1:,} more files are like it." if warnings[1:] else ""
            warn(warnings[0] + others)
        return _dataset_from_files(files, text_orders, requested, rename, precision)


def _check_fields(fields: Iterable[str] | None) -> list[str] | None:
    """Return the argument `fields` as a list of names, or None for the default."""
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else list(fields)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"fields must be a list of names, not {quoted(names):.200}.")
    return names


def _check_rename(rename: Mapping[str, str] | None) -> Mapping[str, str]:
    """Return the argument `rename` as a mapping, if it leaves every frame its structure."""
    if rename is None:
        return {}
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) for pair in rename.items() for name in pair
    ):
        raise TypeError(
            f'rename must be like {{"REF_energy": "energy"}}, not {quoted(rename):.200}.'
        )
    lost = sorted((rename.keys() & set(ATOMS.structure)) - set(rename.values()))
    if lost:
        raise ValueError(f"rename takes away {lost[0]!r}, which every frame has under that name.")
    return rename


def _dataset_from_files(
    files: Sequence[AtomFile],
    text_orders: Sequence[TextOrder | None],
    requested: Sequence[str] | None,
    rename: Mapping[str, str],
    precision: str,
) -> Dataset:
    """Return the dataset of opened files. One with no frames is a part, but has no other say."""
    with_frames = drop_counters([file for file in files if file.frames])
    with_frames = drop_flags_that_mean_absent(with_frames, rename)
    # A name that `rename` gives to another key must not be taken from that.
    with_frames = with_fixed_atoms(with_frames, set(requested or ()) - set(rename.values()))
    if not with_frames:
        raise DataError(f"There are no frames in {_describe_files(files)}.")
    _require_renamed_keys(with_frames, rename)
    keys_by_file = []
    for file, keys in zip(with_frames, keys_by_field(with_frames, rename), strict=True):
        _check_structure(file.name, keys)
        require_numbers(file, keys, rename, requested)
        keys_by_file.append(with_cell_and_pbc(file, keys, rename))
    columns = join_fields(_columns_by_field(with_frames, keys_by_file, requested, precision))
    part_names, lengths = zip(*(part for file in files for part in file.parts), strict=True)
    return Dataset(
        Contents(
            columns,
            part_names,
            RunLabels.from_lengths(lengths),
            texts=collect_texts(with_frames),
            units=_common_units(with_frames),
            field_units=_field_units(with_frames, keys_by_file, rename, columns),
            schema=ATOMS,
            file_order=FileOrder.of(part_names, text_orders),
        )
    )


def _describe_files(files: Sequence[AtomFile]) -> str:
    """Return what a message calls these files, where none of them has something."""
    return f"{files[0].name} or the other files" if len(files) > 1 else files[0].name


def _check_structure(name: str, keys: KeysByField) -> None:
    """Refuse the file `name` if it has no atoms."""
    for field in (ATOMS.positions, ATOMS.species):
        if not keys.get(field):
            raise DataError(f"{name} has no {field}, which every frame needs.")


def _require_renamed_keys(files: Sequence[AtomFile], rename: Mapping[str, str]) -> None:
    """Refuse a name in `rename` that is neither a key of the files nor a field that they supply."""
    keys = {stored.key for file in files for stored in file.keys}
    for key in rename.keys() - keys:
        if not any(fields.get(key) for fields in keys_by_field(files, {})):
            raise DataError(
                f"rename names {key!r}, but there are no numbers under that key in "
                f"{_describe_files(files)}. {did_you_mean(key, keys)}"
            )


def _common_units(files: Sequence[AtomFile]) -> str | None:
    """Return the files' units, or None unless all state them. Units that differ are an error."""
    # In reverse, so that the first file with each set of units is the one that is named.
    file_by_units = {file.units: file.name for file in reversed(files)}
    stated = [(name, units) for units, name in file_by_units.items() if units]
    if len(stated) > 1:
        first, first_units = stated[-1]
        second, second_units = stated[-2]
        raise DataError(
            f"{first} is in {first_units}, but {second} is in {second_units}. Open them apart, "
            "bring them to the same units with transform and ff.Scale, and join them with "
            "ff.concat."
        )
    return files[0].units if len(file_by_units) == 1 else None


def _field_units(
    files: Sequence[AtomFile],
    keys_by_file: Sequence[KeysByField],
    rename: Mapping[str, str],
    delivered: Collection[str],
) -> dict[str, str]:
    """Return the unit of each delivered field that has a stated one. Refuse those that differ."""
    members = []
    for file, keys in zip(files, keys_by_file, strict=True):
        supplied = {field: keys[field] for field in delivered if keys.get(field)}
        units = standard_units(file.units)
        labels = {key: file.aliases.get(key) or label_for_spelling(key) or key for key in rename}
        renamed = {rename[key]: units[label] for key, label in labels.items() if label in units}
        units = renamed | units | _units_of_keys(file, supplied)
        members.append((file.name, {field: units[field] for field in supplied if field in units}))
    return common_units(members, "Open them apart, and before ff.concat convert the latter")


def _units_of_keys(file: AtomFile, supplied: KeysByField) -> dict[str, str]:
    """Return the unit of each field whose key has one in the file's `key_units`."""
    keys = {stored.key for stored in file.keys}
    by_key = {
        f"data.{key}" if f"data.{key}" in keys else key: unit
        for key, unit in file.key_units.items()
    }
    return {
        field: by_key[stored.key]
        for field, own in supplied.items()
        for stored in own
        if stored.key in by_key
    }


def _columns_by_field(
    files: Sequence[AtomFile],
    keys_by_file: Sequence[KeysByField],
    requested: Sequence[str] | None,
    precision: str,
) -> dict[str, list[Column]]:
    """Return each delivered field's column in each file, and likewise for the labels' masks."""
    requested_names = set(requested or ())
    # The structure is always there. A standard label that no file has can be asked for by its mask.
    all_keys: dict[str, list[FileKey]] = {
        field: []
        for field in STANDARD_FIELDS
        if field in ATOMS.structure or ATOMS.flag_key(field) in requested_names
    }
    for file_keys in keys_by_file:
        for field, keys in file_keys.items():
            if keys:
                all_keys.setdefault(field, []).extend(keys)
    forms = {field: choose_form(field, keys, precision) for field, keys in all_keys.items()}
    frames = sum(file.frames for file in files)
    columns = {}
    for field in _choose_fields(forms, requested, files):
        form = keep_large_integers(field, all_keys[field], forms[field])
        mask = ATOMS.flag_key(field)
        files_and_keys = [
            (file, file_keys.get(field, []))
            for file, file_keys in zip(files, keys_by_file, strict=True)
        ]
        columns[field] = [field_column(file, field, keys, form) for file, keys in files_and_keys]
        some_lack_it = sum(stored.n_present for stored in all_keys[field]) < frames
        # A field with lengths of its own needs no mask, as it has length zero where it is absent.
        needs_mask = some_lack_it and field not in _NO_LABELS and form.axis != OWN_AXIS
        if needs_mask and mask in forms:
            raise DataError(
                f"Some frames lack {field!r}, but its mask would hide the key {mask} of "
                f"{_describe_files(files)}. Give that another name with rename."
            )
        if needs_mask or (mask in requested_names and mask not in forms):
            columns[mask] = [label_mask_column(file, keys) for file, keys in files_and_keys]
    return columns


def _choose_fields(
    forms: Mapping[str, FieldForm], requested: Sequence[str] | None, files: Sequence[AtomFile]
) -> list[str]:
    """Return the fields to deliver, in order and without their masks.

    By default they are the standard ones, then the others by name, but for those that have lengths
    of their own. A request for a mask stands for its label too.
    """
    if requested is None:
        others = sorted(
            field for field in forms.keys() - STANDARD_FIELDS if forms[field].axis != OWN_AXIS
        )
        return [field for field in STANDARD_FIELDS if field in forms] + others
    labels = [name if name in forms else name.removesuffix(ATOMS.flag_suffix) for name in requested]
    for label in labels:
        if label not in forms:
            is_text = any(label in file.texts for file in files)
            advice = "It is text: use metadata." if is_text else did_you_mean(label, forms)
            raise DataError(f"There is no label {label!r} in {_describe_files(files)}. {advice}")
    structure = [field for field in _NO_LABELS if field in forms]
    return list(dict.fromkeys([*structure, *labels]))
