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


@compiled
def lift_arrays(text: Array, size: int, numbers: Array, ends: Ints) -> tuple[int, int]:
    """Move the items of float64 and int64 arrays to `numbers`, and leave 0 in place of each list.

    Gives the new size of the text, and how many arrays' `ends` in `numbers` were noted. The text
    is followed by 32 zeros. `numbers` has room for `size // 2`, and `ends` for `size // 16`.
    """
    at = kept = count = arrays = 0
    items, whole = -1, False
    while at < size:
        byte = text[at]
        if at == items:
            end, total = _read_items(text, at, whole, numbers, count)
            if end >= 0:
                ends[arrays] = count = total
                arrays += 1
                at, byte = end - 1, ZERO
        elif byte == _QUOTE and eight_bytes(text, at) == _KEY_START:
            if eight_bytes(text, at + 6) == _KEY_END:
                name = _next(text, at + 14, size, _QUOTE)
                whole = eight_bytes(text, name) == _INTEGERS
                if whole or eight_bytes(text, name + 1) == _FLOATS:
                    items = _next(text, name, size, _OPEN)
        text[kept] = byte
        at, kept = at + 1, kept + 1
    return kept, arrays
