"""What comment lines say: the values of each key, gathered by their form."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape
from framefeed.datasets.atoms.readers.xyz import pairs as kinds
from framefeed.datasets.atoms.readers.xyz.pairs import Pairs, split_comments
from framefeed.datasets.atoms.readers.xyz.pieces import Piece

# A name that is not the start of a SMILES string, such as the CC of CC=O.
_NAME = re.compile(r"(?![BCNOPSFIclnoprs\d]+$)[^\W\d][\w ./-]*")
_NEVER_FLAGS = {"energy", "forces", "stress", "virial", "lattice", "properties"}


class Form(NamedTuple):
    """A key's values of one type and shape. Texts are an array of objects."""

    key: str
    frames: Ints
    data: Array

    @property
    def is_text(self) -> bool:
        return bool(self.data.dtype == object)

    def only(self, chosen: Array) -> "Form":
        return Form(self.key, self.frames[chosen], self.data[chosen])


class Comments(NamedTuple):
    forms: list[Form]
    extended: Array
    """For each frame, whether it names `Properties` or a `Lattice`."""


def read_comments(piece: Piece) -> Comments:
    pairs = split_comments(piece)
    extended = np.zeros(len(piece.frames), bool)
    named = _with_key(pairs, pairs.records["kind"] != kinds.FLAG, "(?i)properties|lattice")
    extended[pairs.records["frame"][named]] = True
    records = pairs.records
    if not extended.all():
        records = records[extended[records["frame"]] | _not_prose(pairs)]
    words = np.array(pairs.words, object)
    forms = [form for group in _by_form(records) for form in _gather(pairs, words, group)]
    return Comments(forms, extended)


def _with_key(pairs: Pairs, among: Array, pattern: str | re.Pattern[str]) -> Array:
    """Which of the pairs `among` have a key that matches."""
    keys, matches = pairs.records["key"], np.zeros(len(pairs.words), bool)
    matches[keys[among]] = True
    distinct = map(pairs.words.__getitem__, np.flatnonzero(matches).tolist())
    matches[matches] = list(map(bool, map(re.compile(pattern).fullmatch, distinct)))
    chosen: Array = among & matches[keys]
    return chosen


def _not_prose(pairs: Pairs) -> Array:
    """Which pairs are meant as such, even in the comment of a plain XYZ file."""
    kind = pairs.records["kind"]
    numeric = _with_key(pairs, kind < kinds.FLAG, r"[^\W\d].*")
    return numeric | _with_key(pairs, kind > kinds.FLAG, _NAME)


def _by_form(records: Array) -> list[Array]:
    if not len(records):
        return []
    code = records["key"].astype(np.int64) << 35 | records["kind"].astype(np.int64) << 32
    code += records["length"] - kinds.SCALAR
    order = np.argsort(code, kind="stable")
    return np.split(records.take(order), np.flatnonzero(np.diff(code[order])) + 1)


def _gather(pairs: Pairs, words: Array, group: Array) -> Iterator[Form]:
    _, word, kind, length, _ = group[0].tolist()
    key, frames, at = words[word], group["frame"].astype(np.int64), group["value"]
    if not key:
        return
    if kind == kinds.FLAG:
        if key.lower() not in _NEVER_FLAGS and re.search(r"\w", key):
            yield Form(key, frames, np.ones(len(frames), bool))
    elif kind == kinds.TEXT:
        yield Form(key, frames, words[at])
    elif kind == kinds.NESTED:
        yield from _unnest(Form(key, frames, words[at]))
    else:
        numbers = pairs.floats if kind == kinds.FLOATS else pairs.integers
        data = numbers[at if length == kinds.SCALAR else at[:, None] + np.arange(length)]
        yield Form(key, frames, data.astype(bool) if kind == kinds.BOOLEANS else data)


def _unnest(nested: Form) -> Iterator[Form]:
    """Regular arrays of numbers become such. Anything else stays text."""
    found: dict[tuple[str, Shape], list[tuple[int, Array | str]]] = defaultdict(list)
    for frame, text in zip(nested.frames.tolist(), nested.data, strict=True):
        array = _numbers_in(text[6:] if text.startswith("_JSON ") else f"[{text}]")
        if array is None:
            found["O", ()].append((frame, text))
        else:
            found[array.dtype.str, array.shape].append((frame, array))
    for (dtype, _), entries in found.items():
        frames, values = zip(*entries, strict=True)
        yield Form(nested.key, np.array(frames), np.array(values, dtype))


def _numbers_in(source: str) -> Array | None:
    if "T" in source or "F" in source:
        source = re.sub(r"\bF\b", "false", re.sub(r"\bT\b", "true", source))
    try:
        array = np.array(json.loads(source))
    except (ValueError, RecursionError):
        return None
    return array if array.dtype.kind in "ifb" and array.size else None
