"""Splitting comment lines into keys and values, in compiled code."""

from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.datasets.atoms.readers.xyz.pieces import Piece
from framefeed.jit.compiling import compiled, compiled_inner
from framefeed.jit.text import (
    NEWLINE,
    PADDING,
    REAL,
    WHOLE,
    eight_bytes,
    is_space,
    packed,
    read_number,
    read_truth,
    skip_blanks,
)

INTEGERS, FLOATS, BOOLEANS, FLAG, TEXT, NESTED = range(6)
"""Kinds of value. A flag is a bare word. A nested one is JSON, or brackets within brackets."""
SCALAR = -1

PAIR = np.dtype(
    [
        ("frame", np.int32),
        ("key", np.int32),  # The number of a word.
        ("kind", np.int32),
        ("length", np.int32),  # How many numbers, or SCALAR.
        ("value", np.int32),  # Where the numbers start, or the number of a word.
    ]
)

_EQUALS, _BACKSLASH, _QUOTE, _BRACKET, _END_BRACKET = b'=\\"[]'
_CLOSERS = np.zeros(256, np.uint8)
_CLOSERS[list(b"\"'[{")] = list(b"\"']}")
_SEPARATES = np.isin(np.arange(256), list(b", \t\n\v\f\r"))
_JSON, _UID = packed(b"_JSON "), packed(b"uid\n")


class Pairs(NamedTuple):
    """The pairs of a piece, in order. Of a key that a frame repeats, only the last is here."""

    records: Array
    words: list[str]
    """Every distinct key and text."""
    integers: Ints
    """Booleans too."""
    floats: Array


def split_comments(piece: Piece) -> Pairs:
    starts = piece.frames["comment"].copy()
    # A pair, a number or a new word takes two bytes at least, with what ends it.
    most = int((piece.frames["atoms"] - starts).sum()) // 2 + 2
    records, integers, floats = np.empty(most, PAIR), np.empty(most, np.int64), np.empty(most)
    letters = np.empty(2 * most + PADDING, np.uint8)
    bounds, latest = np.empty(most + 1, np.int64), np.empty(most, np.int32)
    slots = np.zeros(1 << most.bit_length(), np.int32)
    count, used, unclosed = _split(
        piece.text, starts, records, integers, floats, letters, bounds, slots, latest
    )
    if unclosed >= 0:
        raise piece.error(
            unclosed, f"the quote in {piece.rest_of_line(unclosed + 1)!r} is not closed."
        )
    words = letters[:used].tobytes().decode(errors="replace").split("\n")
    return Pairs(records[:count], words, integers, floats)


@compiled_inner
def _copy_quoted(text: Array, at: int, letters: Array, to: int) -> Any:
    """Copy what the quote or bracket at `at` encloses. Give both ends, or -1 if there is none."""
    opener, closer, depth = text[at], _CLOSERS[text[at]], 1
    while closer:
        at += 1
        byte = text[np.uint64(at)]
        if byte == closer:
            depth -= 1
            if depth == 0:
                # Brackets that open a longer word, as in [Na+].[Cl-], are its letters.
                ended = opener == _QUOTE or _SEPARATES[text[at + 1]] or text[at + 1] == _EQUALS
                return at + 1 if ended else -1, to
        elif byte == opener:
            depth += 1
        elif byte == _BACKSLASH:
            at += 1
            byte = text[at]
        if byte == NEWLINE:
            break
        letters[np.uint64(to)] = byte
        to += 1
    return -1, to


@compiled_inner
def _copy_word(text: Array, at: int, letters: Array, to: int, is_key: bool | np.bool_) -> Any:
    """Copy a word without its quotes and escapes, and end it with a newline. Give both ends."""
    end, stop = _copy_quoted(text, at, letters, to)
    if end < 0:
        end, stop = at, to
        while True:
            byte = text[np.uint64(end)]
            if is_space(byte) or (is_key and byte == _EQUALS):
                break
            if byte == _BACKSLASH and text[end + 1] != NEWLINE:
                end += 1
            letters[np.uint64(stop)] = text[np.uint64(end)]
            end, stop = end + 1, stop + 1
    letters[stop] = NEWLINE
    return end, stop


@compiled_inner
def _copy_value(text: Array, at: int, letters: Array, to: int, spaced: bool) -> Any:
    """Copy what follows an equals sign, which is `spaced` if a blank stands before it.

    Gives both ends, or -1 if a quote is not closed, and whether it looks like a nested array.
    """
    start = skip_blanks(text, at)
    may_be_key = start > at and not spaced  # ASE writes an empty `a` as `a= b=2`.
    end, stop = _copy_word(text, start, letters, to, may_be_key)
    if may_be_key and text[end] == _EQUALS:
        letters[to] = NEWLINE
        return start, to, False
    if text[start] == _QUOTE:
        opens_next = text[end - 2] == _EQUALS and not _SEPARATES[text[end]]
        if text[end - 1] != _QUOTE or end == start + 1 or opens_next:
            return -1, to, False
    json = eight_bytes(letters, to) & 0xFFFFFFFFFFFF == _JSON
    if not json and (text[start] != _BRACKET or text[skip_blanks(text, start + 1)] != _BRACKET):
        return end, stop, False
    at = to
    while at < stop and letters[at] != _QUOTE:
        at += 1
    return end, stop, at == stop


@compiled_inner
def _number_word(letters: Array, stop: int, bounds: Array, slots: Array, words: int) -> Any:
    """The number of the word that was copied last, and the new count of words.

    `slots` is a hash table of the numbers, plus one.
    """
    start, code = bounds[words], 0
    for at in range(start, stop):
        code = (code ^ letters[np.uint64(at)]) * 0x01000193 & 0xFFFFFFFF
    while True:
        code &= len(slots) - 1
        word = slots[code] - 1
        if word < 0:
            slots[code], bounds[words + 1] = words + 1, stop + 1
            return words, words + 1
        at, other = start, bounds[word]
        while at <= stop and letters[np.uint64(at)] == letters[np.uint64(other)]:
            at, other = at + 1, other + 1
        if at > stop:
            return word, words
        code += 1


@compiled_inner
def _read_values(letters: Array, at: int, stop: int, integers: Ints, floats: Array, to: int) -> Any:
    """Store the numbers or booleans that make up a value. Give its kind and length."""
    json = eight_bytes(letters, at) & 0xFFFFFFFFFFFF == _JSON
    if json:
        if letters[at + 6] != _BRACKET or letters[stop - 1] != _END_BRACKET:
            return TEXT, SCALAR
        at, stop = at + 7, stop - 1
    count = wholes = truths = 0
    while at < stop:
        if _SEPARATES[letters[at]]:
            at += 1
            continue
        kind, end, whole, real = read_number(letters, at)
        if kind != WHOLE and kind != REAL:
            whole, end = read_truth(letters, at)
            if whole < 0:
                return TEXT, SCALAR
            truths += 1
        if end < stop and not _SEPARATES[letters[end]]:
            return TEXT, SCALAR
        integers[to + count], floats[to + count] = whole, real
        at, count, wholes = end, count + 1, wholes + (kind == WHOLE)
    if count == 0 or 0 < truths < count:
        return TEXT, SCALAR
    kind = BOOLEANS if truths else INTEGERS if wholes == count else FLOATS
    return kind, SCALAR if count == 1 and not json else count


@compiled
def _split(
    text: Array,
    starts: Ints,
    pairs: Array,
    integers: Ints,
    floats: Array,
    letters: Array,
    bounds: Array,
    slots: Array,
    latest: Array,
) -> Any:
    """Give the number of pairs and of letters, and the place of an unclosed quote, or -1.

    Word `n` starts at `letters[bounds[n]]`, and was last the key of `pairs[latest[n]]`.
    """
    zero: Any = np.int64(0)  # With a plain 0, each callee would be compiled for that value too.
    count = words = numbers = zero
    bounds[0] = 0
    for frame in range(len(starts)):
        first, at = count, skip_blanks(text, starts[frame])
        while text[at] != NEWLINE:
            end, stop = _copy_word(text, at, letters, bounds[words], np.bool_(True))
            key, words = _number_word(letters, stop, bounds, slots, words)
            at = skip_blanks(text, end)
            kind, length, value = FLAG, SCALAR, numbers
            if text[at] == _EQUALS:
                to = bounds[words]
                end, stop, nested = _copy_value(text, at + 1, letters, to, at > end)
                if end < 0:
                    return count, 0, at
                kind, length = _read_values(letters, to, stop, integers, floats, numbers)
                if eight_bytes(letters, bounds[key]) & 0xFFFFFFFF == _UID:
                    kind, length, nested = TEXT, SCALAR, False
                if kind == TEXT:
                    kind = NESTED if nested else TEXT
                    value, words = _number_word(letters, stop, bounds, slots, words)
                else:
                    numbers += abs(length)
                at = skip_blanks(text, end)
            if not (first <= latest[key] < count and pairs[latest[key]].key == key):
                latest[key], count = count, count + 1
            elif kind == FLAG:
                continue
            pair = pairs[latest[key]]
            pair.frame, pair.key, pair.kind = frame, key, kind
            pair.length, pair.value = length, value
    return count, bounds[words], -1
