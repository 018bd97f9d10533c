"""The standard fields of `open_atoms`, and which of a file's keys supplies each field.

A *key* is a name that a file uses, and a *field* is a name that the dataset delivers. The rules for
users are in docs/atoms.md#names.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.atom_file import AtomFile, FileKey
from framefeed.datasets.atoms.schema import ATOMS, IS_VIRTUAL

KeysByField: TypeAlias = dict[str, list[FileKey]]
"""The keys of one file that supply each field. Where there are several, no frame has two."""


class StandardField(NamedTuple):
    """A field whose shape is the same in all formats."""

    name: str
    shape: Shape
    """Of an atom's value if the field is per atom, and else of a frame's."""
    dtype: str | None = None
    """None for the precision that the user chose."""
    sizes: tuple[int, ...] = ()
    """How many values a file may hold for a frame, unless the field is per atom."""

    @property
    def per_atom(self) -> bool:
        """Whether it has a row for each atom."""
        return self.name in ATOMS.per_atom

    def has_wrong_type(self, stored: FileKey) -> bool:
        """Return whether a key holds booleans, but this field needs numbers."""
        return stored.column.dtype == "bool" and self.dtype != "bool"

    def fits(self, stored: FileKey) -> bool:
        """Return whether a key has a type and shapes that can supply this field."""
        if self.has_wrong_type(stored):
            return False
        shapes = [shape or () for shape in stored.column.shapes]
        if self.per_atom:
            return stored.matches_atom_count and all(shape[1:] == self.shape for shape in shapes)
        allowed = set(self.sizes)
        if stored.layout == "other":  # There, a frame that lacks the key has no values.
            allowed.add(0)
        return stored.layout != "atom" and set(map(math.prod, shapes)) <= allowed

    def describe_size(self) -> str:
        """Return what the field needs, for a message, such as "3 numbers for each atom"."""
        if self.per_atom:
            return f"{math.prod(self.shape)} numbers for each atom"
        noun = "number" if self.sizes == (1,) else "numbers"
        return f"{' or '.join(map(str, self.sizes))} {noun} for each frame"


STANDARD_FIELDS = {
    field.name: field
    for field in (
        StandardField("positions", (3,)),
        StandardField("atomic_numbers", (), dtype="int64"),
        StandardField("cell", (3, 3), sizes=(9,)),
        StandardField("pbc", (3,), dtype="bool", sizes=(3,)),
        StandardField(IS_VIRTUAL, (), dtype="bool"),
        StandardField("energy", (), dtype="float64", sizes=(1,)),
        StandardField("forces", (3,)),
        StandardField("stress", (3, 3), sizes=(6, 9)),
        StandardField("virial", (3, 3), sizes=(6, 9)),
    )
}
"""The standard fields by name, in the order that a dataset lists them."""
_SPELLINGS = {
    "energy": ("energy", "energies"),
    "forces": ("forces", "force"),
    "stress": ("stress", "stresses"),
    "virial": ("virial", "virials"),
}
"""The keys that stand for each standard label, in lower case and in order of preference."""
MACE_NAMES = {
    "REF_energy": "energy",
    "REF_forces": "forces",
    "REF_stress": "stress",
    "REF_virials": "virial",
}
"""MACE's default keys, and the labels that they supply where there are no others."""
_FRAME_RESULTS = ("free_energy", "dipole", "magmom", "polarization", "dielectric_tensor")
RESULTS = (*_SPELLINGS, *_FRAME_RESULTS, "charges", "magmoms", "born_effective_charges")
"""The labels that several keys may supply: the standard ones, and ASE's calculators' results."""
USER_SECTIONS = ("key_value_pairs", "data", "info")
"""Where ASE keeps the user's values of a frame."""
_PLACES = ("arrays", *USER_SECTIONS)
"""Those, and where an `Atoms` has its atoms' values, in order of preference after a calculator."""
SECTION_LABELS = {f"{place}.{label}": label for place in _PLACES for label in RESULTS}
"""The key that a label has in each of those, which tells it from its rivals in the others."""
_BATCH_KEYS = ("frame_index", "atom_ptr", "atom_mask")
"""The keys that the loader adds to batches, and that no field may therefore have."""


def label_for_spelling(key: str) -> str | None:
    """Return the standard label that a key is a spelling of, or MACE's name for, if any."""
    spelt = (label for label, names in _SPELLINGS.items() if key.lower() in names)
    label = next(spelt, MACE_NAMES.get(key) or SECTION_LABELS.get(key))
    return label if label in _SPELLINGS else None


def keys_by_field(files: Sequence[AtomFile], rename: Mapping[str, str]) -> list[KeysByField]:
    """Return, for each file, the keys that supply each field. `rename` is `open_atoms`' own.

    Every choice between keys is made for all the files together. Two keys may hold different levels
    of theory, so a frame's labels must not depend on which frames share its file.
    """
    frame_keys = {
        stored.key for file in files for stored in file.keys if not stored.matches_atom_count
    }
    supplied = set(map(SECTION_LABELS.get, frame_keys))
    frame_keys |= {label for label in _FRAME_RESULTS if label in supplied}
    named = [(file, _with_distinct_names(file, frame_keys)) for file in files]
    outranked = {key for file, keys in named for key in _outranked_keys(file, keys, rename)}
    usual = [_assign_keys(file, keys, {}, outranked) for file, keys in named]
    assigned = [
        _assign_keys(file, keys, _expand_rename(own, rename), outranked)
        for (file, keys), own in zip(named, usual, strict=True)
    ]
    for key, field in _fields_for_mace_names(usual, assigned, rename).items():
        for fields in assigned:
            # The key stays a field too, and comes first, so that the label is what it supplies.
            fields.pop(field, None)
            if numbers := [own for own in fields.get(key, []) if own.column.dtype != "bool"]:
                fields[field] = numbers
    return assigned


def _fields_for_mace_names(
    usual: Sequence[KeysByField], assigned: Sequence[KeysByField], rename: Mapping[str, str]
) -> dict[str, str]:
    """Return the field that each of `MACE_NAMES` is to supply.

    If one of them has a rival, the data holds two sets of labels, and none supplies anything.
    `assigned` has each file's keys so far, and `usual` those that it would have without `rename`.
    """
    fields = {}
    for key, label in MACE_NAMES.items():
        found = (stored for keys in assigned for stored in keys.get(key, []))
        if any(map(STANDARD_FIELDS[label].fits, found)):
            fields[key] = label if _is_supplied(label, usual) else rename.get(label, label)
    has_rival = any(_is_supplied(field, assigned) for field in fields.values())
    return {} if has_rival else fields


def _is_supplied(field: str, keys_by_file: Sequence[KeysByField]) -> bool:
    """Return whether any frame of any file has this field."""
    return any(stored.n_present for keys in keys_by_file for stored in keys.get(field, []))


def _with_distinct_names(file: AtomFile, frame_keys: set[str]) -> dict[str, FileKey]:
    """Return a file's keys, each under its own name unless that is taken.

    A per-atom `charge` is `atom_charge` if it is among `frame_keys`, which are those that any of
    the files has for whole frames. A per-atom `energy` is always `atom_energy`. A key that batches
    use otherwise, as they do a mask's, starts with `file_`.
    """
    of_frames = frame_keys | {stored.key for stored in file.keys if stored.layout != "atom"}
    of_frames |= {name for name, field in STANDARD_FIELDS.items() if not field.per_atom}
    of_atoms = {stored.key for stored in file.keys if stored.layout == "atom"}
    reserved = {*_BATCH_KEYS, *map(ATOMS.flag_key, (*of_frames, *of_atoms, *_SPELLINGS))}
    by_name: dict[str, FileKey] = {}
    for stored in file.keys:
        name = stored.key
        if name in ATOMS.per_atom:
            if name in of_atoms and stored.layout != "atom":
                name = f"file_{name}"
        elif stored.layout == "atom" and name in of_frames:
            name = f"atom_{name}"
        while name in reserved or name in by_name:
            name = f"file_{name}"
        by_name[name] = stored
    return by_name


def _outranked_keys(
    file: AtomFile, keys: Mapping[str, FileKey], rename: Mapping[str, str]
) -> set[str]:
    """Return the keys that could supply a label, but that a frame has beside a better one."""
    free = {key: stored for key, stored in keys.items() if key in RESULTS or key not in rename}
    left = _assign_keys(file, free, {}, ()).keys() - RESULTS
    return {
        key
        for label in RESULTS
        for key in _candidate_keys(label, free, file.aliases)
        if key in left
    }


def _expand_rename(usual: KeysByField, rename: Mapping[str, str]) -> Mapping[str, str]:
    """Return `rename`, and for each of `RESULTS` in it the keys that `usual` gives that label.

    So `{"energy": "y"}` also renames MD17's `E`.
    """
    labels = rename.keys() & RESULTS
    implied = {stored.key: rename[label] for label in labels for stored in usual.get(label, [])}
    return implied | dict(rename)


def _assign_keys(
    file: AtomFile,
    keys: Mapping[str, FileKey],
    rename: Mapping[str, str],
    outranked: Collection[str],
) -> KeysByField:
    """Give each key to a field: by `rename`, else to one of `RESULTS`, else to its own name.

    A key is left out if `rename` gives its name to another, even one that only other files have.
    The `outranked` keys supply none of those.
    """
    # The structure has no level of theory, so a file may keep its own.
    taken = (name for name in rename.values() if name not in ATOMS.structure)
    fields: KeysByField = defaultdict(list, {name: [] for name in taken})
    for key, stored in keys.items():
        if key in rename:
            earlier = fields[rename[key]]
            if _shares_a_frame(stored, earlier):
                raise DataError(
                    f"rename gives {earlier[0].key!r} and {key!r} the name {rename[key]!r}, but "
                    f"frames of {file.name} have both."
                )
            earlier.append(stored)
    free = {key: stored for key, stored in keys.items() if key not in rename and key not in fields}
    for label in [label for label in RESULTS if label not in fields]:
        for key in _candidate_keys(label, free, file.aliases):
            if key not in outranked and not _shares_a_frame(free[key], fields[label]):
                fields[label].append(free.pop(key))
    return dict(fields) | {key: [stored] for key, stored in free.items()}


def _candidate_keys(
    label: str, free: Mapping[str, FileKey], aliases: Mapping[str, str]
) -> list[str]:
    """Return those of the `free` keys that may supply one of `RESULTS`, best first.

    They are the exact name, other spellings that have the label's shape, and the format's own key.
    """
    in_sections = (f"{section}.{label}" for section in _PLACES)
    exact = [key for key in (label, *in_sections) if key in free]
    other_spellings = [
        key
        for spelling in _SPELLINGS.get(label, ())
        for key, stored in free.items()
        if key.lower() == spelling and key != label and STANDARD_FIELDS[label].fits(stored)
    ]
    of_format = [key for key in free if aliases.get(key) == label]
    return exact + other_spellings + of_format


def _shares_a_frame(stored: FileKey, others: Sequence[FileKey]) -> bool:
    """Return whether some frame has both this key and one of the others."""
    return any(
        # The counts may settle it without a mask being read.
        stored.n_present + other.n_present > len(stored.column)
        or (stored.present() & other.present()).any()
        for other in others
    )
