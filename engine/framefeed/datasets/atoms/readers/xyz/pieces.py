"""Cutting a file into pieces that hold whole frames."""

import bz2
import gzip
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
from framefeed.jit.compiling import compiled
from framefeed.jit.records import int64_record
from framefeed.jit.text import (
    NEWLINE,
    NINE,
    PADDING,
    ZERO,
    eight_bytes,
    next_line,
    packed,
    skip_blanks,
)

MOST_FRAME_BYTES = 256 << 20

FRAME = int64_record(
    *("comment", "atoms", "vectors"),  # Where these lines start in the text.
    *("atom_count", "vector_count"),  # Cell vectors may follow the atoms, as VEC1 to VEC3.
)

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_BYTE_ORDER_MARK, _VEC1 = packed(b"\xef\xbb\xbf"), packed(b"VEC1")
_LEAST_FRAME_BYTES = len("0\n\n")


@dataclass(frozen=True)
class Piece:
    name: str
    text: Array
    first_line: int
    frames: Array
    done: float

    def line_of(self, at: int) -> int:
        return self.first_line + int(np.count_nonzero(self.text[:at] == NEWLINE))

    def error(self, at: int, problem: str) -> DataError:
        """An error that names the line of the byte `at`."""
        return DataError(f"{self.name}, line {self.line_of(at)}: {problem}")

    def rest_of_line(self, at: int) -> str:
        """As much of it as a message can show."""
        line = self.text[at : at + 60].tobytes().partition(b"\n")[0]
        return line.decode(errors="replace").strip(" \t\r")


def read_pieces(file: BufferedReader, name: str, piece_bytes: int) -> Iterator[Piece]:
    stored_bytes = max(os.fstat(file.fileno()).st_size, 1)
    stream = _OPENERS.get(file.peek(2)[:2], lambda plain: plain)(file)
    rest, line, last = np.empty(0, np.uint8), 1, False
    while not last:
        room = max(piece_bytes, 2 * len(rest))
        text = np.empty(room + 1 + PADDING, np.uint8)
        text[: len(rest)] = rest
        size = len(rest) + _fill(stream, text[len(rest) : room], f"{name}, after line {line}")
        last = size < room
        unended = last and size > 0 and text[size - 1] != NEWLINE
        text[size] = NEWLINE
        size += int(unended)
        frames = np.empty(size // _LEAST_FRAME_BYTES + 1, FRAME)
        found, used, lines, wrong = _find_frames(text, size, last, frames)
        piece = Piece(name, text, line, frames[:found].copy(), file.tell() / stored_bytes)
        rest, line = text[used:size], line + lines
        if unended and found and used == size:
            _check_last_number(piece, size)
        if found:
            yield piece
        if wrong or (last and len(rest)) or len(rest) >= MOST_FRAME_BYTES:
            raise piece.error(used, _why_no_frame(piece.rest_of_line(used), rest, wrong, last))


def _fill(stream: Any, target: Array, where: str) -> int:
    try:
        return int(stream.readinto(target))
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(
            f"{where}: the compressed data is cut short or damaged ({error})."
        ) from None


def _why_no_frame(first_line: str, rest: Array, wrong: bool, last: bool) -> str:
    if rest[:2].tobytes() in (b"\xff\xfe", b"\xfe\xff"):
        return "the text is UTF-16. Save it as UTF-8."
    if "\r" in first_line:
        return "lines end in a carriage return alone. Save the file with LF or CRLF line ends."
    if wrong:
        return f"expected the number of atoms, with which a frame starts, but found {first_line!r}."
    if last:
        lines = max(np.count_nonzero(rest == NEWLINE) - 2, 0)
        return (
            f"this frame is cut short: it has {first_line} atoms, but the file ends after {lines}."
        )
    return f"this frame of {first_line} atoms is past the limit of {MOST_FRAME_BYTES >> 20} MiB."


def _check_last_number(piece: Piece, size: int) -> None:
    """Refuse a file that stops in the middle of a number, as far as the lines above can tell."""
    start = max(piece.frames[-1]["atoms"], size - 4096)
    lines = piece.text[start : size - 1].tobytes().split(b"\n")[-9:]
    tails = [re.search(rb"(\.\S*)?\s*$", line) for line in lines]
    *above, decimals = (len(tail[1] or b"") if tail else 0 for tail in tails)
    if len(above) > 1 and len(set(above)) == 1 and above[0] > max(decimals, 4):
        raise piece.error(
            size - 1,
            "the last number has fewer digits than those above it, so the file seems cut short. "
            "If it is whole, end it with a newline.",
        )


@compiled
def _find_frames(text: Array, size: int, last: bool, frames: Array) -> Any:
    """Give the number of whole frames, their bytes and lines, and whether what follows is wrong."""
    zero: Any = np.int64(0)  # With a plain 0, each callee would be compiled for that value too.
    found = used = lines = zero
    while used < size:
        # Files that were joined have byte order marks in the middle.
        marked = eight_bytes(text, used) & 0xFFFFFF == _BYTE_ORDER_MARK and used + 3 <= size
        start = at = skip_blanks(text, used + 3 * marked)
        count = 0
        while ZERO <= text[at] <= NINE and at - start < 18:
            count = 10 * count + text[at] - ZERO
            at += 1
        end = skip_blanks(text, at)
        if end == size:
            break
        if text[end] != NEWLINE:
            return found, used, lines, last or used + 3 <= size
        if at == start:
            used, lines = end + 1, lines + 1
            continue
        frame = frames[found]
        frame.comment, frame.atom_count, frame.vector_count = end + 1, count, 0
        frame.atoms = at = next_line(text, end + 1, size)
        while count and at >= 0:
            at, count = next_line(text, at, size), count - 1
        frame.vectors = at
        while 0 <= at < size:
            start = skip_blanks(text, at)
            label = eight_bytes(text, start) & 0xFFFFFFFF
            if start + 4 > size and not last:
                at = -1
            elif label == _VEC1 + (frame.vector_count << 24) and frame.vector_count < 3:
                at = next_line(text, at, size)
                frame.vector_count += 1
            else:
                break
        if at < 0 or (at == size and not last):
            break
        found, used, lines = found + 1, at, lines + 2 + frame.atom_count + frame.vector_count
    return found, used, lines, False
