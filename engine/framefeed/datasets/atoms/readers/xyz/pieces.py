"""The first pass over XYZ: cutting a file into pieces that hold whole frames.

It reads each frame's count of atoms, and then only skips lines, so one thread feeds many parsers.
"""

import codecs
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.compression import decompressed
from framefeed.datasets.atoms.readers.scanning import (
    NEWLINE,
    NINE,
    PADDING,
    ZERO,
    eight_bytes,
    next_line,
    skip_blanks,
    word_as_int,
)
from framefeed.formats.arrays import damage_reported
from framefeed.jit.compiling import compiled
from framefeed.jit.records import int64_record

MOST_FRAME_BYTES = 256 << 20
"""Without this limit, one false count of atoms would draw the rest of the file into memory."""

FRAME_LINES = int64_record(
    "comment",  # The offset of the comment line in the piece's text.
    "atoms",  # That of the first atom's line, which is also the end of the comment.
    "vectors",  # That of the line after the atoms, where VEC1 to VEC3 may give cell vectors.
    "atom_count",
    "vector_count",
)
"""Where the lines of one frame are."""

_BYTE_ORDER_MARK = word_as_int(codecs.BOM_UTF8)
_VEC1 = word_as_int(b"VEC1")
_LEAST_FRAME_BYTES = len("0\n\n")
_MOST_COUNT_DIGITS = 18  # That an int64 always holds.
_QUOTED_BYTES = 60


@dataclass(frozen=True)
class TextPiece:
    """The text of some neighbouring frames, which one thread parses."""

    name: str
    """What messages call the file."""
    text: Array
    """Bytes, padded as `scanning.py` requires. The start of another frame may follow the last."""
    first_line: int
    """The number in the file, from 1, of the line with which the text starts."""
    frames: Array
    """A `FRAME_LINES` record for each whole frame."""
    progress: float
    """The fraction of the file that had been read when the piece was cut."""

    def line_number(self, at: int) -> int:
        """Return the number in the file of the line that has the byte at offset `at`."""
        return self.first_line + int(np.count_nonzero(self.text[:at] == NEWLINE))

    def error(self, at: int, problem: str) -> DataError:
        """Return an error that names the file, and the line of the byte at offset `at`."""
        return DataError(f"{self.name}, line {self.line_number(at)}: {problem}")

    def quote(self, at: int) -> str:
        """Return as much of a line, from `at` on, as a message can show. It may be any bytes."""
        line = self.text[at : at + _QUOTED_BYTES].tobytes().partition(b"\n")[0]
        return line.decode(errors="replace").strip(" \t\r")


def read_pieces(file: BufferedReader, name: str, piece_bytes: int) -> Iterator[TextPiece]:
    """Yield the pieces of a file, which may be compressed.

    The unfinished frame at the end of one piece's text is copied to the start of the next. If that
    is large, the next buffer has twice its size, so a frame longer than `piece_bytes` fits at last.
    """
    file_bytes = max(os.fstat(file.fileno()).st_size, 1)
    stream = decompressed(file)
    rest = np.empty(0, np.uint8)
    line = 1
    is_last = False
    while not is_last:
        room = max(piece_bytes, 2 * len(rest))
        text = np.empty(room + 1 + PADDING, np.uint8)
        text[: len(rest)] = rest
        verdict = f"{name}, after line {line}: the compressed data is cut short or damaged"
        with damage_reported(verdict, zlib.error, lzma.LZMAError):
            size = len(rest) + stream.readinto(text[len(rest) : room].data)
        is_last = size < room
        text[size] = NEWLINE  # It stops every scan, and is part of the text only in the next case.
        lacks_newline = is_last and size > 0 and text[size - 1] != NEWLINE
        if lacks_newline:
            size += 1
        frames = np.empty(size // _LEAST_FRAME_BYTES + 1, FRAME_LINES)
        found, used, lines, lacks_count = _find_frames(text, size, is_last, frames)
        piece = TextPiece(name, text, line, frames[:found].copy(), file.tell() / file_bytes)
        rest = text[used:size]
        line += lines
        if lacks_newline and found and used == size:
            _check_last_number(piece, size)
        if found:
            yield piece
        if lacks_count or (is_last and len(rest)) or len(rest) >= MOST_FRAME_BYTES:
            raise piece.error(used, _why_no_frame(piece.quote(used), rest, lacks_count, is_last))


def _why_no_frame(first_line: str, rest: Array, lacks_count: bool, is_last: bool) -> str:
    """Return the message for the text `rest`, which should start with a frame and does not."""
    if "\0" in first_line:  # As in UTF-16.
        return "the text is not UTF-8. Save it as UTF-8."
    if "\r" in first_line:
        return "lines end in a carriage return alone. Save the file with LF or CRLF line ends."
    if lacks_count:
        return f"expected the number of atoms, with which a frame starts, but found {first_line!r}."
    if is_last:
        lines = max(np.count_nonzero(rest == NEWLINE) - 2, 0)
        return (
            f"this frame is cut short: it has {first_line} atoms, but the file ends after {lines}."
        )
    return f"this frame of {first_line} atoms is past the limit of {MOST_FRAME_BYTES >> 20} MiB."


def _check_last_number(piece: TextPiece, size: int) -> None:
    """Refuse a file that stops in the middle of a number, as far as the lines above can tell.

    They can if there are two to eight of them, which all end with the same number of decimals, four
    or more, and the last line has fewer.
    """
    start = max(piece.frames[-1]["atoms"], size - 4096)
    lines = piece.text[start : size - 1].tobytes().split(b"\n")[-9:]
    fractions = [re.search(rb"(\.\S*)?\s*$", line) for line in lines]
    # The lengths include the point.
    *above, last = (len(fraction[1] or b"") if fraction else 0 for fraction in fractions)
    if len(above) > 1 and len(set(above)) == 1 and above[0] > max(last, 4):
        raise piece.error(
            size - 1,
            "the last number has fewer digits than those above it, so the file seems cut short. "
            "If it is whole, end it with a newline.",
        )


@compiled
def _find_frames(text: Array, size: int, is_last: bool, frames: Array) -> Any:
    """Fill `frames` with a record for each whole frame in the first `size` bytes of the text.

    Returns the number of frames; the bytes and the lines that they take, with any blank lines
    around them; and whether the next line is not a count of atoms. Unless this `is_last` of the
    file's pieces, a frame is whole only once enough follows it to rule out a further VEC line.
    """
    zero: Any = np.int64(0)  # With a plain 0, each callee would be compiled for that value too.
    found = used = lines = zero
    while used < size:
        # The count of atoms. Files that were joined have byte order marks in the middle.
        has_mark = eight_bytes(text, used) & 0xFFFFFF == _BYTE_ORDER_MARK and used + 3 <= size
        start = at = skip_blanks(text, used + 3 if has_mark else used)
        count = 0
        while ZERO <= text[at] <= NINE and at - start < _MOST_COUNT_DIGITS:
            count = 10 * count + text[at] - ZERO
            at += 1
        end = skip_blanks(text, at)
        if end == size:  # The line goes on in the next piece.
            break
        if text[end] != NEWLINE:
            # One or two bytes at the end of a piece may yet become a byte order mark.
            return found, used, lines, is_last or used + 3 <= size
        if at == start:  # A blank line.
            used = end + 1
            lines += 1
            continue

        # The comment and the atoms. From here on, a negative `at` means that the text has run out.
        frame = frames[found]
        frame.comment = end + 1
        frame.atom_count = count
        frame.atoms = at = next_line(text, end + 1, size)
        while count and at >= 0:
            at = next_line(text, at, size)
            count -= 1

        # The cell vectors.
        frame.vectors = at
        frame.vector_count = 0
        while 0 <= at < size:
            start = skip_blanks(text, at)
            word = eight_bytes(text, start) & 0xFFFFFFFF
            expected = _VEC1 + (frame.vector_count << 24)  # The digit is the fourth byte.
            if start + 4 > size and not is_last:
                at = -1
            elif word == expected and frame.vector_count < 3:
                at = next_line(text, at, size)
                frame.vector_count += 1
            else:
                break
        if at < 0 or (at == size and not is_last):
            break
        found += 1
        used = at
        lines += 2 + frame.atom_count + frame.vector_count
    return found, used, lines, False
