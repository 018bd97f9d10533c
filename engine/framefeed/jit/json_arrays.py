"""Inflating ASE's JSON rows, and taking the numbers of their arrays out of the text.

An array is `{"__ndarray__": [shape, type, items]}`. Its items are most of a row, and what is left
is quick to decode in Python.
"""

from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints
from framefeed.jit.codecs import undo
from framefeed.jit.compiling import compiled, compiled_inner
from framefeed.jit.intrinsics import call
from framefeed.jit.records import Records
from framefeed.jit.text import REAL, SPACE, WHOLE, ZERO, eight_bytes, packed, read_number

_QUOTE, _COMMA, _OPEN, _CLOSE = b'",[]'
_KEY_START, _KEY_END = packed(b'"__ndarr'), packed(b'rray__":')
_FLOATS, _INTEGERS = packed(b'float64"'), packed(b'"int64",')
_LONGEST_HEAD = 128


@compiled
def inflate_rows(steps: Records, stored: Array, ends: Ints, text: Array, room: int) -> int:
    """Inflate rows that lie end to end, and put a comma after each.

    Gives the size of the text, or -1 if a row is damaged or the room is too small. `text` has 8
    bytes more.
    """
    source: Any = np.int64(stored.ctypes.data)
    target: Any = np.int64(text.ctypes.data)
    step = steps[0]
    step.context = call(step.create, ())
    start, size = 0, 0
    for end in ends:
        length = undo(step, source + start, end - start, target + size, room - size, target + room)
        if length < 0 or size + length == room:
            size = -1
            break
        text[size + length] = _COMMA
        start, size = end, size + length + 1
    call(step.destroy, (step.context,))
    return size


@compiled_inner
def _next(text: Array, at: int, size: int, byte: int) -> int:
    while at < size and text[at] != byte:
        at += 1
    return at


@compiled_inner
def _read_items(text: Array, at: int, whole: bool, floats: Array, count: int) -> Any:
    """Append the list at `at`. Gives its end and the new count, or -1 if it is not of numbers."""
    integers = floats.view(np.int64)
    while True:
        at += 1 + (text[at + 1] == SPACE)
        kind, at, integer, value = read_number(text, at)
        if whole and kind == WHOLE:
            integers[count] = integer
        elif not whole and kind in (WHOLE, REAL):
            floats[count] = value
        else:
            return -1, count
        count += 1
        if text[at] != _COMMA:
            return at + 1 if text[at] == _CLOSE else -1, count


@compiled_inner
def _read_array(text: Array, at: int, size: int, numbers: Array, count: int) -> Any:
    """Append the array that follows its key at `at`. Gives where its items start, its end and the
    new count. The end is -1 for an array of another type, or in another spelling."""
    limit = min(size, at + _LONGEST_HEAD)
    name = _next(text, at, limit, _QUOTE)
    items, whole = _next(text, name, limit, _OPEN), eight_bytes(text, name) == _INTEGERS
    if items == limit or not (whole or eight_bytes(text, name + 1) == _FLOATS):
        return items, -1, count
    end, total = _read_items(text, items, whole, numbers, count)
    return items, end + 1 if end >= 0 and text[end] == _CLOSE else -1, total


@compiled
def lift_arrays(
    text: Array, size: int, heads: Array, numbers: Array, ends: Ints
) -> tuple[int, int, int]:
    """Take float64 and int64 arrays out of the text, and leave `{"__ndarray__":0}` for each.

    The text before an array's items goes to `heads`, with a zero after it. The items go to
    `numbers`, and `ends` notes where they end. Gives the sizes of the text, `heads` and `ends`.
    The text is followed by 32 zeros. The others have room for `size`, a half and a 16th of it.
    """
    at = kept = noted = count = arrays = 0
    key_end = -1
    while at < size:
        byte = text[at]
        if at == key_end:
            items, end, total = _read_array(text, at, size, numbers, count)
            if end >= 0:
                for letter in range(at, items + 1):
                    heads[noted] = text[letter] if letter < items else 0
                    noted += 1
                ends[arrays] = count = total
                arrays += 1
                at, byte = end - 1, ZERO
        elif byte == _QUOTE and eight_bytes(text, at) == _KEY_START:
            key_end = at + 14 if eight_bytes(text, at + 6) == _KEY_END else -1
        text[kept] = byte
        at, kept = at + 1, kept + 1
    return kept, noted, arrays
