"""Extended and plain XYZ. A file is cut into pieces of whole frames, which threads parse."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from framefeed.base.errors import DataError
from framefeed.datasets.atoms.readers.xyz.frames import parse
from framefeed.datasets.atoms.readers.xyz.pieces import read_pieces
from framefeed.datasets.atoms.table import Table

_MOST_THREADS = 8  # One thread cuts the pieces, and cannot feed more. Each costs memory.


def tables(path: str, name: str, threads: int, piece_bytes: int = 3 << 20) -> Iterator[Table]:
    """A table for each `piece_bytes` of text, or for a frame that is longer."""
    threads = min(threads, _MOST_THREADS)
    parsing: deque[Future[Table]] = deque()
    with open(path, "rb") as file, ThreadPoolExecutor(threads, "framefeed") as pool:
        try:
            for piece in read_pieces(file, name, piece_bytes):
                parsing.append(pool.submit(parse, piece))
                if len(parsing) > threads:
                    yield parsing[0].result()
                    parsing.popleft()
        except DataError:
            # A frame that lacks a line shows first in that frame, and only then in the next.
            for future in parsing:
                future.result()
            raise
        while parsing:
            yield parsing.popleft().result()
