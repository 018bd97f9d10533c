"""Reading the records of a database or trajectory, one for each frame, a table at a time."""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any, TypeVar

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.table import TABLE_BYTES, TABLE_FRAMES, Table

_Record = TypeVar("_Record")

# What parsing raises when bytes are missing, or when a value is not of the type that was expected.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
    *(SyntaxError, struct.error, zlib.error),
)


@contextmanager
def blaming(name: str, part: str) -> Iterator[None]:
    """Turn a failure to parse into an error that names the file and this part of it."""
    try:
        yield
    except _DAMAGE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise DataError(f"{name} is cut short or damaged in {part}: {cause}.") from error


def gathered(
    name: str,
    noun: str,
    numbers: Iterable[int],
    total: int,
    read: Callable[[int], tuple[_Record, int]],
    convert: Callable[[Any], Table],
    start: Callable[[list[_Record]], Any] = list,
) -> Iterator[Table]:
    """Tables of the records with these `total` numbers. Messages call one `noun number`.

    `read` gives a record and its size in bytes, and `convert` makes a table of neighbouring
    records. They pass through `start` one table earlier, which may hand work to threads.
    """
    done, pieces = 0, _pieces(name, noun, numbers, read)
    started = ((piece, start(list(piece.values()))) for piece in pieces)
    for (piece, records), _ in pairwise(chain(started, [({}, None)])):
        try:
            table = convert(records)
        except _DAMAGE:
            for number, record in piece.items():
                with blaming(name, f"{noun} {number}"):
                    convert(start([record]))
            with blaming(name, f"{noun}s {min(piece)} to {max(piece)}"):
                raise
        done += len(piece)
        yield table._replace(done=done / max(total, done))


def _pieces(
    name: str, noun: str, numbers: Iterable[int], read: Callable[[int], tuple[_Record, int]]
) -> Iterator[dict[int, _Record]]:
    piece: dict[int, _Record] = {}
    nbytes = 0
    for number in numbers:
        try:
            if number in piece:
                raise ValueError("its number comes twice")
            piece[number], size = read(number)
        except _DAMAGE:
            with blaming(name, f"{noun} {number}"):
                raise
        nbytes += size
        if len(piece) == TABLE_FRAMES or nbytes > TABLE_BYTES:
            yield piece
            piece, nbytes = {}, 0
    if piece:
        yield piece
