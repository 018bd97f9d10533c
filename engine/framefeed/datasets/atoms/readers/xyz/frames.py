"""From a piece of text to its table: the keys that have a meaning in the format."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.xyz.columns import (
    FLOAT,
    SKIPPED,
    Column,
    Layout,
    own_key,
    parse_layout,
    read_columns,
)
from framefeed.datasets.atoms.readers.xyz.comments import Form, read_comments
from framefeed.datasets.atoms.readers.xyz.pieces import Piece
from framefeed.datasets.atoms.table import Table, Values

_PLAIN = "species:S:1:pos:R:3"
_VECTORS = (Column("VEC", SKIPPED, 1), Column("cell", FLOAT, 3))
_UPPER_TRIANGLE = np.array([[0, 1, 2], [1, 4, 5], [2, 5, 8]])


def parse(piece: Piece) -> Table:
    forms, extended = read_comments(piece)
    counts = piece.frames["atom_count"].copy()
    layouts = _layouts(piece, _take(forms, "Properties", lambda form: form.is_text))
    values, warning = read_columns(piece, piece.frames["atoms"], counts, layouts)
    cell, pbc = _cells(piece, _take(forms, "Lattice", _like_vectors))
    for form in _take(forms, "pbc", lambda form: True):
        if form.is_text or form.data.shape[1:] not in ((), (1,), (3,)):
            raise _refuse(piece, form, "T or F, once or for each of three axes")
        pbc[form.frames] = form.data.reshape(len(form.frames), -1)
    every = np.arange(len(counts))
    values += [Values("cell", every, cell, False), Values("pbc", every, pbc, False)]
    texts: dict[str, dict[int, str]] = defaultdict(dict)
    for form in forms:
        if form.is_text:
            _check_text(piece, form.only(extended[form.frames]))
            texts[form.key].update(zip(form.frames.tolist(), form.data.tolist(), strict=True))
        else:
            values.append(Values(own_key(form.key), form.frames, _as_ase_reads(form), False))
    return Table(counts, values, dict(texts), piece.done, warning)


def _take(forms: list[Form], key: str, fits: Callable[[Form], bool | Array]) -> list[Form]:
    """Remove the forms of `key`. Another letter case counts where it fits and `key` is absent."""
    taken = [form for form in forms if form.key == key]
    kept = []
    for form in forms:
        if form.key == key:
            continue
        if form.key.lower() == key.lower():
            supplied = np.concatenate([[-1], *(other.frames for other in taken)])
            counts = fits(form) & ~np.isin(form.frames, supplied)
            taken.append(form.only(counts))
            form = form.only(~counts)
        kept.append(form)
    forms[:] = [form for form in kept if len(form.frames)]
    return [form for form in taken if len(form.frames)]


def _like_vectors(form: Form) -> bool | Array:
    """Whether values are meant as a cell, even if damaged, unlike `lattice=fcc`."""
    return _matches(form, r"\d[\s,]+-?\d") if form.is_text else form.data.ndim > 1


def _matches(text: Form, pattern: str) -> Array:
    return np.fromiter(map(bool, map(re.compile(pattern).search, text.data)), bool)


def _refuse(piece: Piece, form: Form, expected: str) -> DataError:
    value = form.data[0]
    found = f"{value.size} values" if np.ndim(value) else repr(str(value)[:80])
    at = piece.frames["comment"][form.frames[0]]
    return piece.error(at, f"expected {expected} for {form.key}, but found {found}.")


def _layouts(piece: Piece, forms: list[Form]) -> dict[Layout, Ints]:
    """The frames that have each layout."""
    properties = np.full(len(piece.frames), _PLAIN, object)
    for form in forms:
        if not form.is_text:
            raise _refuse(piece, form, "a list of name:type:width")
        properties[form.frames] = form.data
    layouts: dict[Layout, Array] = {}
    for text in dict.fromkeys(properties.tolist()):
        held = properties == np.array(text, object)
        try:
            layout = parse_layout(text)
        except ValueError as error:
            at = piece.frames["comment"][held.argmax()]
            raise piece.error(at, f"Properties={text[:200]!r} {error}.") from None
        layouts[layout] = held | layouts.get(layout, False)
    return {layout: np.flatnonzero(held) for layout, held in layouts.items()}


def _cells(piece: Piece, lattices: list[Form]) -> tuple[Array, Array]:
    """Each frame's cell, and the axes for which it gives a vector."""
    cell, given = np.zeros((len(piece.frames), 3, 3)), np.zeros((len(piece.frames), 3), bool)
    for form in lattices:
        shape = form.data.shape[1:]
        if form.data.dtype.kind not in "if" or shape not in ((9,), (3, 3), (3,)):
            raise _refuse(piece, form, "9 numbers")
        if shape == (3,):
            cell.reshape(-1, 9)[form.frames, ::4] = form.data
        else:
            cell[form.frames] = form.data.reshape(-1, 3, 3)
        given[form.frames] = True
    counts = piece.frames["vector_count"]
    if counts.any():
        layouts: dict[Layout, Ints] = {_VECTORS: np.flatnonzero(counts)}
        (vectors,), _ = read_columns(piece, piece.frames["vectors"], counts, layouts)
        listed = np.arange(3) < counts[:, None]
        cell[listed], given[listed] = vectors.data, True
    return cell, given


def _check_text(piece: Piece, text: Form) -> None:
    """A damaged number would otherwise pass as text, and its frame as one without the label."""
    if text.key.lower() in ("energy", "stress", "virial"):
        wrong = text.only((text.data != "") & (text.data != "None"))
        if len(wrong.frames):
            raise _refuse(piece, wrong, "numbers")
    if "\xa0" in "".join(text.data):
        wrong = text.only(_matches(text, r"\xa0\w+=|^[-+.\deE\s]+$"))
        if len(wrong.frames):
            raise _refuse(piece, wrong, "ordinary spaces in place of no-break spaces")


def _as_ase_reads(form: Form) -> Array:
    """Nine values run column by column, and the upper triangle of a stress stands for both."""
    if form.key not in ("stress", "virial") or form.data.shape[1:] != (9,):
        return form.data
    rows = form.data.reshape(-1, 3, 3).transpose(0, 2, 1).reshape(-1, 9)
    return rows[:, _UPPER_TRIANGLE] if form.key == "stress" else rows.reshape(-1, 3, 3)
