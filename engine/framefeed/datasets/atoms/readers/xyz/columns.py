"""The lines of atoms: the columns that `Properties` declares, and their values."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.datasets.atoms.elements import SYMBOLS
from framefeed.datasets.atoms.labels import label_spelt
from framefeed.datasets.atoms.readers.xyz.pieces import Piece
from framefeed.datasets.atoms.stored import STRUCTURE
from framefeed.datasets.atoms.table import Values
from framefeed.jit.compiling import compiled
from framefeed.jit.text import (
    NEWLINE,
    NO_NUMBER,
    SPACE,
    WHOLE,
    is_space,
    next_line,
    packed,
    read_number,
    read_truth,
    skip_blanks,
)

FLOAT, INTEGER, ATOMIC_NUMBER, BOOLEAN, SKIPPED, SYMBOL = range(6)

_KINDS = {"R": FLOAT, "I": INTEGER, "L": BOOLEAN, "S": SKIPPED}
_EXPECTED = ("a number", "a whole number", "an atomic number", "T or F", "a word", "an element")


class Column(NamedTuple):
    key: str
    kind: int
    width: int


Layout = tuple[Column, ...]


def own_key(key: str) -> str:
    """A file's key, kept apart from those of the structure."""
    return f"file_{key}" if key in STRUCTURE else key


def _element_numbers() -> Array:
    """By the one or two bytes of a symbol, in any letter case. -1 where they are no symbol."""
    numbers = np.full(1 << 16, -1, np.int8)
    for number, symbol in enumerate(SYMBOLS):
        for spelling in symbol, symbol.lower(), symbol.upper(), symbol.swapcase():
            numbers[packed(spelling.encode())] = number
    return numbers


_ELEMENT_NUMBERS = _element_numbers()


@lru_cache(256)
def parse_layout(properties: str) -> Layout:
    """The columns of a `Properties` value. Raises a ValueError that says what is wrong with it."""
    if not re.fullmatch(r"([^:]+:[RILSrils]:0*[1-9][0-9]{0,8}(:|$))+", properties):
        raise ValueError("is not a list of name:type:width, with the types R, I, S and L")
    parts = properties.split(":")
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=False)
    columns = [Column(name, _KINDS[kind.upper()], int(width)) for name, kind, width in triples]
    if len({column.key for column in columns}) < len(columns):
        raise ValueError("names a column twice")
    for key, kind, _ in columns:
        if kind == SKIPPED and label_spelt(key):
            raise ValueError(f"declares {key} as text (S), but a label is numbers (R)")
    positions = _find(columns, 3, "pos", "positions")
    numbers, symbols = _find(columns, 1, "Z", "numbers"), _find(columns, 1, "species", "symbols")
    layout = [column._replace(key=own_key(column.key)) for column in columns]
    if positions is None:
        raise ValueError("has no positions (pos:R:3)")
    layout[positions] = Column("positions", FLOAT, 3)
    if numbers is not None:
        layout[numbers] = Column("atomic_numbers", ATOMIC_NUMBER, 1)
    elif symbols is not None:
        layout[symbols] = Column("atomic_numbers", SYMBOL, 1)
    else:
        raise ValueError("has no elements (species:S:1 or Z:I:1)")
    return tuple(layout)


def _find(columns: list[Column], width: int, *names: str) -> int | None:
    """The column of this width with one of these names, or else with one in capitals."""
    for spell in str, str.lower:
        for name in names:
            for index, column in enumerate(columns):
                if spell(column.key) == name and column.width == width:
                    return index
    return None


def read_columns(
    piece: Piece, starts: Ints, counts: Ints, layouts: Mapping[Layout, Ints]
) -> tuple[list[Values], str]:
    """Read `counts` lines from each of `starts`. `layouts` gives the frames that have each.

    With the values comes a warning, if lines have more columns than their layout.
    """
    holders: dict[Column, Array] = {}
    for layout, frames in layouts.items():
        # A value takes two bytes at least. This keeps a false width from claiming memory.
        if sum(column.width for column in layout) * int(counts[frames].sum()) > len(piece.text):
            first = starts[frames[counts[frames] > 0][0]]
            raise piece.error(first, "the atoms have fewer columns than Properties declares.")
        for column in layout:
            holders.setdefault(_stored(column), np.zeros(len(counts), bool))[frames] = True
    places, size = {}, 0
    for column, held in holders.items():
        sizes = counts * held * (0 if column.kind == SKIPPED else column.width)
        places[column] = np.cumsum(np.concatenate([[size], sizes]))
        size = places[column][-1]
    cells = np.empty(size, np.int64)
    warning = ""
    for layout, frames in layouts.items():
        targets = np.stack([places[_stored(column)][frames] for column in layout], axis=1)
        own = _read_layout(piece, starts[frames], counts[frames], layout, targets, cells)
        warning = warning or own
    values = [
        Values(column.key, np.flatnonzero(held), _typed(column, cells, places[column]), True)
        for column, held in holders.items()
        if column.kind != SKIPPED
    ]
    return values, warning


def _stored(column: Column) -> Column:
    return column._replace(kind=INTEGER) if column.kind in (SYMBOL, ATOMIC_NUMBER) else column


def _typed(column: Column, cells: Ints, places: Ints) -> Array:
    data: Array = cells[places[0] : places[-1]]
    if column.kind != INTEGER:
        data = data.view(np.float64) if column.kind == FLOAT else data.astype(bool)
    return data if column.width == 1 else data.reshape(-1, column.width)


def _read_layout(
    piece: Piece, starts: Ints, counts: Ints, layout: Layout, targets: Ints, cells: Ints
) -> str:
    _, kinds, widths = map(np.array, zip(*layout, strict=True))
    outputs = targets, cells, cells.view(np.float64)
    at, index = _read_lines(piece.text, starts, counts, kinds, widths, _ELEMENT_NUMBERS, *outputs)
    if at < 0:
        return ""
    if index == len(layout):
        return (
            f"line {piece.line_of(at)}: {piece.rest_of_line(at)!r} is not read, as the frame "
            f"declares only {widths.sum()} columns. If these are labels, name them on the comment "
            "line, as in Properties=species:S:1:pos:R:3:forces:R:3."
        )
    column, word = layout[index], re.split("[ \t]", piece.rest_of_line(at))[0]
    found = repr(word) if word else f"the end of the line. Each atom needs {widths.sum()} columns"
    if column.kind == SYMBOL and word.isdigit():
        found += ". If these are atomic numbers, say so with Properties=Z:I:1:pos:R:3"
    raise piece.error(at, f"expected {_EXPECTED[column.kind]} for {column.key}, but found {found}.")


_ELEMENTS = len(SYMBOLS)


@compiled
def _read_lines(
    text: Array,
    starts: Ints,
    counts: Ints,
    kinds: Ints,
    widths: Ints,
    element_numbers: Array,
    targets: Ints,
    integers: Ints,
    floats: Array,
) -> Any:
    """Store each frame's columns from its `targets` on. Give the place and the column of the first
    wrong value, else of the first beyond the columns, else -1."""
    surplus = -1
    for frame in range(len(starts)):
        at = starts[frame]
        for row in range(counts[frame]):
            for column in range(len(kinds)):
                kind, to = kinds[column], targets[frame, column] + row * widths[column]
                for cell in range(to, to + widths[column]):
                    start = at = skip_blanks(text, at)
                    if kind >= SKIPPED:
                        while text[at] > SPACE:
                            at += 1
                        good = at > start
                        if kind == SYMBOL and good:
                            second = text[start + 1] * (at - start == 2)
                            integers[cell] = element_numbers[text[start] | second << 8]
                            good = at - start <= 2 and integers[cell] >= 0
                    else:
                        found, at, whole, real = read_number(text, at)
                        if kind == FLOAT:
                            floats[np.uint64(cell)], good = real, found != NO_NUMBER
                        else:
                            good = found == WHOLE
                            if kind == BOOLEAN:
                                if not good:
                                    whole, at = read_truth(text, start)
                                good = 0 <= whole <= 1
                            elif kind == ATOMIC_NUMBER:
                                good = good and 0 <= whole < _ELEMENTS
                            integers[cell] = whole
                    if not (good and is_space(text[np.uint64(at)])):
                        return start, column
            if text[at] != NEWLINE:
                at = skip_blanks(text, at)
                if surplus < 0 and text[at] != NEWLINE:
                    surplus = at
            at = at + 1 if text[at] == NEWLINE else next_line(text, at, len(text))
    return surplus, len(kinds)
