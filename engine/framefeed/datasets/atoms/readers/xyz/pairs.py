"""The second pass over XYZ: splitting comment lines into keys and values, in compiled code.

The result is a `PAIR` record for each key of each frame, which points into one of two stores:

- Keys and texts are *words*. Each distinct word is kept once, and is known by its number, so that
  the next pass can group pairs by sorting integers, and Python decodes a word only once.
- Numbers and booleans lie end to end in `integers` and `floats`. Each is written at the same index
  of both, since an array's kind is known only after its last number.

The line `energy=-1.5 name="a b" pbc="T T F" relaxed` of frame 0 gives:

    key  kind      length  value      words     ["energy", "name", "a b", "pbc", "relaxed"]
    0    FLOATS    SCALAR  0          floats    [-1.5, _, _, _]
    1    TEXT      SCALAR  2          integers  [_, 1, 1, 0]
    3    BOOLEANS  3       1
    4    FLAG      SCALAR  (unused)

An array needs no quotes: in `pbc=T T F`, the value runs on while more of its kind follow.

Inside the kernel, the words lie in `letters`, each followed by a newline. Every key and value is
first copied behind the last of them, without its quotes and escapes. The copy stays only if it is a
key or a text that is new; otherwise the next copy overwrites it.
"""

from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.datasets.atoms.readers.scanning import (
    NEWLINE,
    PADDING,
    REAL,
    WHOLE,
    eight_bytes,
    is_space,
    read_number,
    read_truth,
    skip_blanks,
    word_as_int,
)
from framefeed.datasets.atoms.readers.xyz.pieces import TextPiece
from framefeed.jit.compiling import compiled, compiled_inner

INTEGERS, FLOATS, BOOLEANS, FLAG, TEXT, NESTED, UNCLEAR = range(7)
"""The kinds of value. Those before `FLAG` are numbers, and those after it are words.

A `FLAG` is a key with no equals sign. A `NESTED` value is `_JSON`, or brackets within brackets,
with no string in it. It may be an array of numbers, which the next pass finds out. An `UNCLEAR`
value is two numbers without quotes, of which the second may as well be free text.
"""
SCALAR = -1
"""The `length` of a pair whose value is not an array."""

PAIR = np.dtype(
    [
        ("frame", np.int32),  # Counted from the piece's first.
        ("key", np.int32),  # The number of a word.
        ("kind", np.int32),
        ("length", np.int32),  # How many numbers, or SCALAR.
        ("value", np.int32),  # The index of the first number, or the number of a word.
        ("start", np.int32),  # Where the value is in the piece's text, with any quotes.
        ("stop", np.int32),
    ]
)

_EQUALS, _BACKSLASH, _QUOTE, _APOSTROPHE, _BRACKET, _END_BRACKET, _BRACE = b"=\\\"'[]{"
_CLOSERS = np.zeros(256, np.uint8)  # For each byte, the quote or bracket that closes it, or 0.
_CLOSERS[list(b"\"'[{")] = list(b"\"']}")
_IS_SEPARATOR = np.isin(np.arange(256), list(b", \t\n\v\f\r"))
# A backslash escapes these in a word without quotes. Before others it is a letter, as in C/C=C\C.
_IS_ESCAPED = np.isin(np.arange(256), list(b" \t\"'=\\"))
_JSON = word_as_int(b"_JSON ")
_UID = word_as_int(b"uid\n")


class CommentPairs(NamedTuple):
    """The pairs of a piece's comment lines."""

    records: Array
    """`PAIR` records, frame by frame. A key that a frame repeats has one, with its last value."""
    words: list[str]
    """Every distinct key and text, by number. A byte that is not UTF-8 is a lone surrogate."""
    integers: Ints
    """The values of `INTEGERS` and `BOOLEANS` pairs. Other elements hold anything."""
    floats: Array
    """The values of `FLOATS` pairs. Other elements hold anything."""


def split_comments(piece: TextPiece) -> CommentPairs:
    """Split a piece's comment lines. An unclosed quote is a DataError."""
    starts, stops = piece.frames["comment"].copy(), piece.frames["atoms"]
    # The kernel checks no bounds, so every array has room for the worst case: a pair, a number or
    # a new word takes two bytes at least, with what ends it.
    most = int((stops - starts).sum()) // 2 + 2
    records = np.empty(most, PAIR)
    integers = np.empty(most, np.int64)
    floats = np.empty(most)
    letters = np.empty(2 * most + PADDING, np.uint8)
    word_starts = np.empty(most + 1, np.int64)
    slots = np.zeros(1 << most.bit_length(), np.int32)
    latest_pair = np.empty(most, np.int32)
    pair_count, letter_count, unclosed = _split_lines(
        piece.text, starts, records, integers, floats, letters, word_starts, slots, latest_pair
    )
    if unclosed >= 0:
        raise piece.error(unclosed, f"the quote in {piece.quote(unclosed + 1)!r} is not closed.")
    words = letters[:letter_count].tobytes().decode(errors="surrogateescape").split("\n")
    return CommentPairs(records[:pair_count], words, integers, floats)


@compiled_inner
def _copy_quoted(text: Array, at: int, letters: Array, to: int) -> Any:
    """Copy what the quote or bracket at `at` encloses to `letters[to:]`, without its escapes.

    Returns the ends in the text and in `letters`. The first is -1 if there is no quote or bracket
    at `at`, or if the line does not close it.
    """
    opener, closer = text[at], _CLOSERS[text[at]]
    depth = 1
    while closer:
        at += 1
        byte = text[np.uint64(at)]
        if byte == closer:
            depth -= 1
            if depth == 0:
                # Brackets that open a longer word, as in [Na+].[Cl-], are its letters.
                after = text[at + 1]
                ends_word = opener == _QUOTE or _IS_SEPARATOR[after] or after == _EQUALS
                return at + 1 if ends_word else -1, to
        elif byte == opener:
            depth += 1
        elif byte == _BACKSLASH and text[at + 1] in (opener, closer, byte):
            at += 1
            byte = text[at]
        if byte == NEWLINE:
            break
        letters[np.uint64(to)] = byte
        to += 1
    return -1, to


@compiled_inner
def _copy_word(text: Array, at: int, letters: Array, to: int, is_key: bool | np.bool_) -> Any:
    """Copy the word at `at` to `letters[to:]`, without its quotes and escapes, and add a newline.

    Unless it is quoted, it ends at white space, or at an equals sign if it `is_key`. Returns its
    end in the text, and the offset of that newline.
    """
    end, stop = _copy_quoted(text, at, letters, to)
    if end < 0:
        end, stop = at, to
        while True:
            byte = text[np.uint64(end)]
            if is_space(byte) or (is_key and byte == _EQUALS):
                break
            if byte == _BACKSLASH and _IS_ESCAPED[text[end + 1]]:
                end += 1
            letters[np.uint64(stop)] = text[np.uint64(end)]
            end += 1
            stop += 1
    letters[stop] = NEWLINE
    return end, stop


@compiled_inner
def _starts_with_json(letters: Array, at: int) -> Any:
    """Return whether the word at `at` starts with `_JSON `, which is how ASE marks JSON."""
    return eight_bytes(letters, at) & 0xFFFFFFFFFFFF == _JSON


@compiled_inner
def _copy_value(text: Array, at: int, letters: Array, to: int, is_spaced: bool) -> Any:
    """Copy the value that follows an equals sign to `letters[to:]`, as `_copy_word` does.

    `at` is just after the sign, and `is_spaced` says whether a blank stands before it. Returns the
    value's end in the text, or -1 if its quote is not closed; its end in `letters`; and whether it
    looks like a nested array.
    """
    start = skip_blanks(text, at)
    may_be_key = start > at and not is_spaced  # ASE writes an empty `a` as `a= b=2`.
    end, stop = _copy_word(text, start, letters, to, may_be_key)
    if may_be_key and text[end] == _EQUALS:
        letters[to] = NEWLINE
        return start, to, False
    if text[start] == _QUOTE:
        # In `a="1 2 b="3 4"`, the quote that seems to close `a` opens the value of `b`.
        opens_next = text[end - 2] == _EQUALS and not _IS_SEPARATOR[text[end]]
        if text[end - 1] != _QUOTE or end == start + 1 or opens_next:
            return -1, to, False
    has_two_brackets = text[start] == _BRACKET and text[skip_blanks(text, start + 1)] == _BRACKET
    if not has_two_brackets and not _starts_with_json(letters, to):
        return end, stop, False
    # With a string in it, it is no array of numbers, and need not be decoded.
    quote_at = to
    while quote_at < stop and letters[quote_at] != _QUOTE:
        quote_at += 1
    return end, stop, quote_at == stop


@compiled_inner
def _intern_word(letters: Array, stop: int, word_starts: Ints, slots: Array, words: int) -> Any:
    """Return the number of the word that was copied last, and the new count of `words`.

    The copy runs from `word_starts[words]` to its newline at `stop`, and is kept if it is new.
    `slots` is a hash table with linear probing, which holds a word's number plus one, or 0.
    """
    start, slot = word_starts[words], 0
    for at in range(start, stop):
        slot = (slot ^ letters[np.uint64(at)]) * 0x01000193 & 0xFFFFFFFF  # FNV's prime.
    while True:
        slot &= len(slots) - 1
        word = slots[slot] - 1
        if word < 0:
            slots[slot] = words + 1
            word_starts[words + 1] = stop + 1
            return words, words + 1
        # The newline is compared too, so a word does not match a longer one.
        at, other = start, word_starts[word]
        while at <= stop and letters[np.uint64(at)] == letters[np.uint64(other)]:
            at += 1
            other += 1
        if at > stop:
            return word, words
        slot += 1


@compiled_inner
def _read_values(letters: Array, at: int, stop: int, integers: Ints, floats: Array, to: int) -> Any:
    """Read `letters[at:stop]` as numbers or as booleans, and store them from index `to` on.

    Returns the pair's kind and length. The kind is `TEXT` if it holds anything else, or both.
    """
    is_json = _starts_with_json(letters, at)
    if is_json:
        if letters[at + 6] != _BRACKET or letters[stop - 1] != _END_BRACKET:
            return TEXT, SCALAR
        at, stop = at + 7, stop - 1
    count = wholes = truths = 0
    while at < stop:
        if _IS_SEPARATOR[letters[at]]:
            at += 1
            continue
        kind, end, integer, real = read_number(letters, at)
        if kind == WHOLE:
            wholes += 1
        elif kind != REAL:
            integer, end = read_truth(letters, at)
            if integer < 0:
                return TEXT, SCALAR
            truths += 1
        if end < stop and not _IS_SEPARATOR[letters[end]]:
            return TEXT, SCALAR
        integers[to + count] = integer
        floats[to + count] = real
        count += 1
        at = end
    if count == 0 or 0 < truths < count:
        return TEXT, SCALAR
    length = SCALAR if count == 1 and not is_json else count
    if truths:
        return BOOLEANS, length
    return INTEGERS if wholes == count else FLOATS, length


@compiled_inner
def _end_of_unquoted(
    text: Array, at: int, kind: int, integers: Ints, floats: Array, to: int
) -> Any:
    """Return the end of a value of this `kind` that has no quotes. Its first word ends at `at`.

    It takes the words that are numbers, or booleans, as that one is, and are no keys. `integers`
    and `floats` are scratch from index `to` on.
    """
    while True:
        start = at
        while text[start] != NEWLINE and _IS_SEPARATOR[text[start]]:
            start += 1
        end = start
        while not is_space(text[end]) and text[end] != _EQUALS:
            end += 1
        if text[skip_blanks(text, end)] == _EQUALS:
            return at
        found, _ = _read_values(text, start, end, integers, floats, to)
        if found == TEXT or (found == BOOLEANS) != (kind == BOOLEANS):
            return at
        at = end


@compiled_inner
def _copy_verbatim(text: Array, start: int, end: int, letters: Array, to: int) -> Any:
    """Copy `text[start:end]` to `letters[to:]`, add a newline, and return the offset of that."""
    for n in range(end - start):
        letters[np.uint64(to + n)] = text[np.uint64(start + n)]
    letters[to + end - start] = NEWLINE
    return to + end - start


@compiled
def copy_spellings(text: Array, starts: Ints, stops: Ints, lengths: Ints, letters: Array) -> int:
    """Copy values from the text to `letters`, end to end and without their quotes.

    Fills `lengths` with the bytes of each, and returns their sum. `letters` needs one to spare.
    """
    to: Any = np.int64(0)
    for index in range(len(starts)):
        start, stop = starts[index], stops[index]
        if text[start] == _QUOTE or text[start] == _APOSTROPHE:
            start, stop = start + 1, stop - 1
        to = _copy_verbatim(text, start, stop, letters, to)
        lengths[index] = stop - start
    return to  # type: ignore[no-any-return]


@compiled
def _split_lines(
    text: Array,
    starts: Ints,
    pairs: Array,
    integers: Ints,
    floats: Array,
    letters: Array,
    word_starts: Ints,
    slots: Array,
    latest_pair: Array,
) -> Any:
    """Fill `pairs`, `integers`, `floats` and `letters` from the comment lines at `starts`.

    The last three arrays are scratch. Word `n` starts at `letters[word_starts[n]]`, `slots` finds
    its number, and it was last the key of `pairs[latest_pair[n]]`.

    Returns the number of pairs, that of letters, and -1. If a quote is not closed, the last is the
    offset of the equals sign before it.
    """
    zero: Any = np.int64(0)  # With a plain 0, each callee would be compiled for that value too.
    count = words = numbers = zero  # The pairs, words and numbers so far.
    word_starts[0] = 0
    for frame in range(len(starts)):
        first_pair = count
        at = skip_blanks(text, starts[frame])
        while text[at] != NEWLINE:
            # The key.
            end, stop = _copy_word(text, at, letters, word_starts[words], np.bool_(True))
            key, words = _intern_word(letters, stop, word_starts, slots, words)
            at = skip_blanks(text, end)

            # Its value, if it has one.
            kind, length = FLAG, SCALAR
            value, start = numbers, end
            if text[at] == _EQUALS:
                start = skip_blanks(text, at + 1)
                to = word_starts[words]
                end, stop, is_nested = _copy_value(text, at + 1, letters, to, at > end)
                if end < 0:
                    return count, 0, at
                kind, length = _read_values(letters, to, stop, integers, floats, numbers)
                if eight_bytes(letters, word_starts[key]) & 0xFFFFFFFF == _UID:
                    # As in ASE, a uid is text even if it looks like a number.
                    kind, length = TEXT, SCALAR
                    is_nested = False
                if kind < FLAG and not _CLOSERS[text[start]]:
                    last = _end_of_unquoted(
                        text, end, kind, integers, floats, numbers + abs(length)
                    )
                    if last > end:
                        end, stop = last, _copy_verbatim(text, start, last, letters, to)
                        kind, length = _read_values(letters, to, stop, integers, floats, numbers)
                        kind = UNCLEAR if length == 2 else kind
                if kind > FLAG:
                    # In a text, brackets and braces are letters.
                    if text[start] == _BRACKET or text[start] == _BRACE:
                        stop = _copy_verbatim(text, start, end, letters, to)
                    kind, length = NESTED if is_nested else kind, SCALAR
                    value, words = _intern_word(letters, stop, word_starts, slots, words)
                else:
                    numbers += 1 if length == SCALAR else length
                at = skip_blanks(text, end)

            # Its record. `latest_pair` starts out as garbage, so an entry has to prove itself.
            index = latest_pair[key]
            is_repeated = first_pair <= index < count and pairs[index].key == key
            if not is_repeated:
                latest_pair[key] = count
                count += 1
            elif kind == FLAG:  # A bare word does not replace a value.
                continue
            pair = pairs[latest_pair[key]]
            pair.frame = frame
            pair.key = key
            pair.kind = kind
            pair.length = length
            pair.value = value
            pair.start = start
            pair.stop = end
    return count, word_starts[words], -1
