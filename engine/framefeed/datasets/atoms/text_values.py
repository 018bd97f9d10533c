"""Keys that hold numbers in some frames, and text or a bare word in others.

A reader sorts each value into numbers or text on its own. The rules here see all the files, and
`dataset.py` applies them: a bare word among values is an absent one, text among a label's numbers
is damage, and `metadata` gives numbers as they were written.
"""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.atom_file import AtomFile, FileKey, booleans_mean_absent
from framefeed.datasets.atoms.labels import SECTION_LABELS, STANDARD_FIELDS, label_for_spelling
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.datasets.atoms.table import MOST_FLAGS
from framefeed.datasets.host_read import ValueReader
from framefeed.datasets.texts import TextReader, TextValues

_STARTS_AS_NUMBER = re.compile(r"(_JSON )?\W*[\d*]")
# What no name looks like: Fortran's asterisks for a number that is too wide, a list whose numbers
# run together, a typographic minus, or a number with a second one after it and no quotes.
_BROKEN_NUMBERS = re.compile(
    r"(?=.*(\*\*|\s.*\.\d+-\d|\.\d+-\d.*\s|\u2212))[-+.,*\deE\s\u2212]+$"
    r"|([-+]?\d+(\.\d*)?([eE][-+]?\d+)?([,\s]+|$)){2}$"
)


def is_label_name(key: str) -> bool:
    """Return whether a key is named like a standard field, so that its numbers are no names."""
    return key.lower() in STANDARD_FIELDS or SECTION_LABELS.get(key) in STANDARD_FIELDS


def drop_flags_that_mean_absent(
    files: Sequence[AtomFile], rename: Mapping[str, str]
) -> list[AtomFile]:
    """Return the files without the keys that are single booleans throughout, and stand for None.

    They do where another file has floats or arrays under that key, or where `rename` makes it a
    standard field other than `pbc`. Bare words also do beside integers or text, and mean nothing
    where there are too many to be flags. Within one file, the cache's writer has done the same.
    """
    numeric_keys = [_keys_with_floats_or_arrays(opened) for opened in files]
    labels = {key for key, name in rename.items() if name in STANDARD_FIELDS and name != "pbc"}
    labels = labels.union(*numeric_keys)
    flags = _bare_words_that_are_flags(files) - labels
    cleaned = []
    for opened, own in zip(files, numeric_keys, strict=True):
        # A file that has both under one key has a column of atoms, and a true flag of frames.
        absent = labels - own
        keys = [
            stored
            for stored in opened.keys
            if not (stored.key in absent and _is_boolean(stored))
            and (stored.key in flags or not stored.is_bare)
        ]
        cleaned.append(replace(opened, keys=keys))
    return cleaned


def _bare_words_that_are_flags(files: Sequence[AtomFile]) -> set[str]:
    """Return the keys that mean true where they stand with no value."""
    keys = [stored for opened in files for stored in opened.keys]
    words = {stored.key for stored in keys if stored.is_bare}
    if len(words) > MOST_FLAGS:
        return set()
    words -= {stored.key for stored in keys if not _is_boolean(stored)}
    return words.difference(*(opened.texts for opened in files))


def _keys_with_floats_or_arrays(opened: AtomFile) -> set[str]:
    """Return the keys under which some frame of a file has a float or an array."""
    return {
        stored.key
        for stored in opened.keys
        if stored.n_present and booleans_mean_absent(stored.column.dtype, stored.column.shape)
    }


def _is_boolean(stored: FileKey) -> bool:
    """Return whether a key has a single boolean for each frame."""
    return stored.column.dtype == "bool" and not stored.column.shape


def require_numbers(
    opened: AtomFile,
    supplied: Mapping[str, Sequence[FileKey]],
    rename: Mapping[str, str],
    requested: Collection[str] | None = None,
) -> None:
    """Raise a DataError if a frame has text in place of a field's numbers.

    A damaged number would otherwise pass as text, and its frame as one that lacks the label. A key
    that supplies a standard field may hold no text but `None`, which is an absent value. One that
    is only named like a label may hold words, as `force=yes` does. Any other may hold names.

    Args:
        opened: The file.
        supplied: The keys behind each of its fields.
        rename: As for `open_atoms`.
        requested: Its `fields`. A label that is not delivered may hold anything.
    """
    # MACE's keys supply two fields. The later, which is the label, counts if it is delivered.
    by_delivery = sorted(supplied, key=lambda field: _is_delivered(field, requested))
    field_by_key = {stored.key: field for field in by_delivery for stored in supplied[field]}
    # Text in the place of `data.energy` is under `energy`.
    for key, label in SECTION_LABELS.items():
        if key in field_by_key:
            field_by_key.setdefault(label, field_by_key[key])
    for key, read in opened.texts.items():
        named = rename.get(key, field_by_key.get(key))
        field = named or label_for_spelling(key)
        if field is None or not _is_delivered(field, requested):
            continue
        texts = read(np.arange(opened.frames))
        is_damaged = (texts != "") & (texts != "None")
        if not named:
            for stored in supplied.get(field, ()):
                is_damaged &= ~stored.present()
        if named not in STANDARD_FIELDS:
            pattern = _BROKEN_NUMBERS if named else _STARTS_AS_NUMBER
            is_damaged[is_damaged] = list(map(bool, map(pattern.match, texts[is_damaged])))
        if is_damaged.any():
            frame = int(is_damaged.argmax())
            raise DataError(
                f"{key!r} supplies {field}, but in frame {frame:,} of {opened.name} it is the "
                f"text {texts[frame]!r:.80}. Correct it, write nan to mark it as absent, or leave "
                f"{field} out of fields."
            )


def _is_delivered(field: str, requested: Collection[str] | None) -> bool:
    """Return whether a field is delivered, given the argument `fields`."""
    if requested is None or field in ATOMS.structure:
        return True
    return field in requested or ATOMS.flag_key(field) in requested


def collect_texts(files: Sequence[AtomFile]) -> tuple[TextValues, ...]:
    """Return the texts of all the files, for `Dataset.metadata`.

    A frame's own numbers count as text too, since nothing in a file tells 007 from a name. Those of
    the standard fields do not.
    """
    texts = []
    first = 0
    for opened in files:
        numbers = {
            _text_key(opened, stored.key): partial(_spell_numbers, stored)
            for stored in opened.keys
            if _needs_spelling(opened, stored)
        }
        sources: list[Mapping[str, TextReader]] = [opened.texts, opened.spellings, numbers]
        for key in dict.fromkeys(key for source in sources for key in source):
            read = partial(_read_first, [source[key] for source in sources if key in source])
            only_numbers = key not in opened.texts
            texts.append(TextValues(key, first, opened.frames, read, only_numbers))
        first += opened.frames
    return tuple(texts)


def _text_key(opened: AtomFile, key: str) -> str:
    """Return what `metadata` calls a key: `magmom` for `data.magmom`, unless that has a rival."""
    label = SECTION_LABELS.get(key)
    if label is None:
        return key
    rivals = [other for other in opened.keys if SECTION_LABELS.get(other.key, other.key) == label]
    return key if len(rivals) > 1 else label


def _needs_spelling(opened: AtomFile, stored: FileKey) -> bool:
    """Return whether `metadata` gives a key's numbers, and the file's spellings may lack some."""
    if stored.layout == "atom" or stored.is_bare or is_label_name(stored.key):
        return False
    return bool(stored.column.shape) or stored.key not in opened.spellings


def _read_first(readers: Sequence[TextReader], frames: Ints) -> Array:
    """Return for each frame the text of the first of these readers that has one."""
    texts = readers[0](frames)
    for read in readers[1:]:
        is_empty = texts == ""
        if is_empty.any():
            texts[is_empty] = read(frames[is_empty])
    return texts


def _spell_numbers(stored: FileKey, frames: Ints) -> Array:
    """Return some frames' numbers as Python prints them, and their arrays as JSON."""
    texts = np.full(len(frames), "", object)
    present = stored.present()[frames]
    if not present.any():
        return texts
    column, frames = stored.column, frames[present]
    shapes = [shape or () for shape in column.shapes]
    if shapes == [()]:
        texts[present] = list(map(str, ValueReader(column).read(frames).tolist()))
        return texts
    if stored.layout == "other":  # Values that differ in their axes can be read only flat.
        column = replace(column, shapes=tuple((math.prod(shape),) for shape in shapes))
    own_shapes = [shapes[shape] for shape in column.runs["shape"][column.find_runs(frames)]]
    ends = np.cumsum(list(map(math.prod, own_shapes)))
    values = np.split(ValueReader(column).read(frames).reshape(-1), ends[:-1])
    arrays = map(np.reshape, values, own_shapes)
    texts[present] = [json.dumps(array.tolist()) for array in arrays]
    return texts
