"""The field `fixed`, which is true for each atom that may not move in any direction.

Files say that in three ways: by ASE's constraints, by a `move_mask`, or by a `fixed` of their own.
While a file is parsed, `note_constraints` adds a key for the first two. When it is opened,
`with_fixed_atoms` joins that key with the third.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from framefeed.datasets.atoms.atom_file import AtomFile, FileKey
from framefeed.datasets.atoms.field_columns import FieldForm, field_column
from framefeed.datasets.atoms.readers.ase_json import decode_json
from framefeed.datasets.atoms.readers.record_values import to_array
from framefeed.datasets.atoms.readers.records import parse_errors
from framefeed.datasets.atoms.schema import FIXED
from framefeed.datasets.atoms.table import FrameTable, KeyValues, TableReader
from framefeed.datasets.contents import ATOM
from framefeed.datasets.ragged import concatenated_ranges

_CONSTRAINED = "\0fixed"
"""The key that `note_constraints` adds, under a name that no file has."""
_MOVE_MASK = "move_mask"
_FORM = FieldForm(ATOM, (), "bool")


def note_constraints(
    reader: TableReader, path: str, name: str, threads: int
) -> Iterator[FrameTable]:
    """Yield a reader's tables, with a key of the fixed atoms for the frames that hold any still."""
    first = 0
    with closing(reader(path, name, threads)) as tables:  # type: ignore[type-var]
        for table in tables:
            yield _with_constrained_key(table, name, first)
            first += len(table.counts)


def _with_constrained_key(table: FrameTable, name: str, first: int) -> FrameTable:
    """Return a table with that key. `first` is the number of its first frame, for messages."""
    counts = table.counts
    found = _flags_from_constraints(table, name, first)
    for values in table.values:
        if values.key in (_MOVE_MASK, FIXED) and values.per_atom:
            is_held = (values.data == 0) if values.key == _MOVE_MASK else (values.data != 0)
            if is_held.shape[1:] in ((), (3,)):
                found.append(values._replace(data=is_held.all(1) if is_held.ndim > 1 else is_held))
    if not found:
        return table
    starts = np.cumsum(counts) - counts
    is_fixed = np.zeros(counts.sum(), np.bool_)
    for _, frames, flags, _ in found:
        is_fixed[concatenated_ranges(starts[frames], counts[frames])] |= flags
    frames = np.unique(np.concatenate([values.frames for values in found]))
    flags = is_fixed[concatenated_ranges(starts[frames], counts[frames])]
    return table._replace(values=[*table.values, KeyValues(_CONSTRAINED, frames, flags, True)])


def _flags_from_constraints(table: FrameTable, name: str, first: int) -> list[KeyValues]:
    """Return the flags of the frames whose text `constraints` is ASE's JSON, if any has that."""
    counts = table.counts.tolist()
    known: dict[tuple[str, int], list[int] | None] = {}
    by_frame = {}
    for frame, text in sorted(table.texts.get("constraints", {}).items()):
        key = text, counts[frame]
        if key not in known and text.startswith('[{"'):
            with parse_errors(name, f"the constraints of frame {first + frame:,}"):
                known[key] = _fixed_by(decode_json(text), counts[frame])
        if (fixed := known.get(key)) is not None:
            by_frame[frame] = fixed
    if not by_frame:
        return []
    frames = np.array(list(by_frame))
    sizes, lengths = table.counts[frames], list(map(len, by_frame.values()))
    atoms = np.fromiter(chain.from_iterable(by_frame.values()), np.int64)
    flags = np.zeros(sizes.sum(), np.bool_)
    flags[np.repeat(sizes.cumsum() - sizes, lengths) + atoms % np.repeat(sizes, lengths)] = True
    return [KeyValues(FIXED, frames, flags, per_atom=True)]


def _fixed_by(constraints: list[dict[str, Any]], atoms: int) -> list[int] | None:
    """Return the atoms that ASE's constraints fix, or None if none is of a kind that could."""
    fixed: list[int] = []
    # The directions of one kind add up, but those of two kinds may be the same.
    axes_held: dict[tuple[str, int], set[int]] = defaultdict(set)
    has_any = False
    for constraint in constraints:
        kind = str(constraint.get("name")).rpartition(".")[2]  # Old files name the module too.
        if kind not in ("FixAtoms", "FixCartesian", "FixScaled"):
            continue
        has_any, given = True, constraint["kwargs"]
        chosen = _as_list(given["indices" if kind == "FixAtoms" else "a"])
        if chosen and not -atoms <= min(chosen) <= max(chosen) < atoms:
            raise ValueError(f"{kind} has the atoms {chosen!s:.80}, but there are {atoms:,}")
        if kind == "FixAtoms":
            fixed += chosen
        else:
            axes = np.flatnonzero(_as_list(given.get("mask", [True] * 3))).tolist()
            for atom in chosen:
                axes_held[kind, atom % atoms].update(axes)
    fixed += [atom for (_, atom), axes in axes_held.items() if len(axes) == 3]
    return fixed if has_any else None


def _as_list(value: Any) -> list[Any]:
    """Return a decoded list, array or single number as a list."""
    return value if isinstance(value, list) else list(to_array(value).reshape(-1))


def with_fixed_atoms(files: Sequence[AtomFile], requested: Collection[str] = ()) -> list[AtomFile]:
    """Return the files with a key `fixed` in every frame, if any has one or it is `requested`.

    A frame that says nothing has no fixed atoms, so the key needs no mask. Any other key of that
    name, such as a flag of the whole frame, then becomes `file_fixed`.
    """
    keys = [stored for file in files for stored in file.keys]
    is_asked_for = FIXED in requested and all(stored.key != FIXED for stored in keys)
    if not is_asked_for and not any(map(_marks_atoms, keys)):
        return list(files)
    return [replace(file, keys=_keys_with_fixed(file)) for file in files]


def _marks_atoms(stored: FileKey) -> bool:
    """Return whether a key says of each atom whether it is fixed."""
    has_one_each = stored.matches_atom_count and len(stored.column.shape) == 1
    return stored.key in (FIXED, _CONSTRAINED) and has_one_each


def _keys_with_fixed(file: AtomFile) -> list[FileKey]:
    """Return a file's keys, with one `fixed` in place of those that mark its atoms."""
    # A frame's last key counts. The one that parsing has added takes in a column `fixed` as well.
    marks = sorted(filter(_marks_atoms, file.keys), key=lambda stored: stored.key == _CONSTRAINED)
    if marks and marks[-1].n_present == file.frames:
        marks = marks[-1:]  # Then no index has to choose between them.
    column = field_column(file, FIXED, marks, _FORM)
    others = [
        stored._replace(key=f"file_{FIXED}") if stored.key == FIXED else stored
        for stored in file.keys
        if not _marks_atoms(stored)
    ]
    return [*others, FileKey(FIXED, column, "atom", matches_atom_count=True, n_present=file.frames)]
