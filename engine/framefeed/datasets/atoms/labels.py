"""Which of a file's keys supplies each field."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.stored import Opened, Stored


class Known(NamedTuple):
    """A field whose shape is the same in all formats."""

    shape: Shape
    """Of a frame's value, or of an atom's."""
    per_atom: bool = False
    dtype: str | None = None
    """None for the precision that the user chose."""
    sizes: tuple[int, ...] = ()
    """How many values a file may hold for a frame."""

    def fits(self, stored: Stored) -> bool:
        shapes = [shape or () for shape in stored.column.shapes]
        if stored.column.dtype == "bool" != self.dtype:
            return False
        if self.per_atom:
            return stored.follows and all(shape[1:] == self.shape for shape in shapes)
        allowed = {*self.sizes, 0} if stored.layout == "other" else {*self.sizes}
        return stored.layout != "atom" and set(map(math.prod, shapes)) <= allowed

    def wanted(self) -> str:
        if self.per_atom:
            return f"{math.prod(self.shape)} numbers for each atom"
        noun = "number" if self.sizes == (1,) else "numbers"
        return f"{' or '.join(map(str, self.sizes))} {noun} for each frame"


KNOWN = {
    "positions": Known((3,), per_atom=True),
    "atomic_numbers": Known((), per_atom=True, dtype="int64"),
    "cell": Known((3, 3), sizes=(9,)),
    "pbc": Known((3,), dtype="bool", sizes=(3,)),
    "energy": Known((), dtype="float64", sizes=(1,)),
    "forces": Known((3,), per_atom=True),
    "stress": Known((3, 3), sizes=(6, 9)),
    "virial": Known((3, 3), sizes=(6, 9)),
}
SPELLINGS = {
    "energy": ("energy", "energies"),
    "forces": ("forces", "force"),
    "stress": ("stress", "stresses"),
    "virial": ("virial", "virials"),
}
"""In lower case, and in order of preference."""
_BATCH_KEYS = ("frame_index", "atom_ptr", "atom_mask")


def label_spelt(key: str) -> str | None:
    """The label that a key is named like, if any."""
    return next((label for label, names in SPELLINGS.items() if key.lower() in names), None)


def suppliers(files: Sequence[Opened], rename: Mapping[str, str]) -> list[dict[str, list[Stored]]]:
    """The keys behind each field, in each file. Where there are several, no frame has two."""
    of_frames = {stored.key for opened in files for stored in opened.keys if not stored.follows}
    return [_renamed(opened, _distinct_keys(opened, of_frames), rename) for opened in files]


def _renamed(
    opened: Opened, keys: Mapping[str, Stored], rename: Mapping[str, str]
) -> dict[str, list[Stored]]:
    """A label's name in `rename` stands for its aliases, if the file has no such key."""
    for label in rename.keys() & SPELLINGS.keys() - keys.keys():
        aliases = _fields(opened, keys, {}).get(label, [])
        rename = {stored.key: rename[label] for stored in aliases} | dict(rename)
    return _fields(opened, keys, rename)


def _fields(
    opened: Opened, keys: Mapping[str, Stored], rename: Mapping[str, str]
) -> dict[str, list[Stored]]:
    fields: dict[str, list[Stored]] = defaultdict(list)
    for key, stored in keys.items():
        if key in rename:
            if _overlaps(stored, others := fields[rename[key]]):
                raise DataError(
                    f"rename gives {others[0].key!r} and {key!r} the name {rename[key]!r}, but "
                    f"frames of {opened.name} have both."
                )
            others.append(stored)
    free = {key: stored for key, stored in keys.items() if key not in rename and key not in fields}
    for label in SPELLINGS.keys() - fields.keys():
        for key in _candidates(label, free, opened.aliases):
            if not _overlaps(free[key], fields[label]):
                fields[label].append(free.pop(key))
    return dict(fields) | {key: [stored] for key, stored in free.items()}


def _distinct_keys(opened: Opened, of_any_frames: set[str]) -> dict[str, Stored]:
    """Each key under its own name, unless that is taken.

    A per-atom `charge` is `atom_charge` if frames of any file have a `charge`, and a per-atom
    `energy` is always `atom_energy`. A key that batches use otherwise starts with `file_`.
    """
    of_frames = of_any_frames | {stored.key for stored in opened.keys if stored.layout != "atom"}
    of_frames |= {label for label, known in KNOWN.items() if not known.per_atom}
    of_atoms = {stored.key for stored in opened.keys if stored.layout == "atom"}
    taken = {*_BATCH_KEYS, *(f"{key}_mask" for key in (*of_frames, *of_atoms, *SPELLINGS))}
    named: dict[str, Stored] = {}
    for stored in opened.keys:
        key = stored.key
        if key in KNOWN and KNOWN[key].per_atom:
            key = f"file_{key}" if key in of_atoms and stored.layout != "atom" else key
        elif stored.layout == "atom" and key in of_frames:
            key = f"atom_{key}"
        while key in taken or key in named:
            key = f"file_{key}"
        named[key] = stored
    return named


def _candidates(label: str, free: Mapping[str, Stored], aliases: Mapping[str, str]) -> list[str]:
    """The exact name, then other spellings that have the label's shape, then the format's key."""
    spelt = [
        key
        for spelling in SPELLINGS[label]
        for key, stored in free.items()
        if key.lower() == spelling and key != label and KNOWN[label].fits(stored)
    ]
    return [label] * (label in free) + spelt + [key for key in free if aliases.get(key) == label]


def _overlaps(stored: Stored, others: Sequence[Stored]) -> bool:
    return any(
        stored.having + other.having > len(stored.column)
        or (stored.present() & other.present()).any()
        for other in others
    )
