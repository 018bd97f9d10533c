"""The files of a cache entry while they are written."""

import io
import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array, Ints, Shape

_HEADER_BYTES = 4096  # Values start at a block, as direct reads like.


class Npy:
    """An .npy file that grows. It is opened for each write, so a deleted one is noticed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_bytes(bytes(_HEADER_BYTES))

    def append(self, *arrays: Array) -> None:
        with self.path.open("r+b") as stream:
            stream.seek(0, os.SEEK_END)
            for array in arrays:
                stream.write(array.reshape(-1).view(np.uint8).data)

    def reading(self) -> io.BufferedReader:
        stream = self.path.open("rb")
        stream.seek(_HEADER_BYTES)
        return stream

    def finish(self, dtype: Any, shape: Shape) -> str:
        """Write the header, and wait for the disk. Gives the file's name."""
        text = repr({"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
        lead = np.lib.format.magic(1, 0) + (_HEADER_BYTES - 10).to_bytes(2, "little")
        with self.path.open("r+b") as stream:
            stream.write((lead + text.encode()).ljust(_HEADER_BYTES - 1) + b"\n")
            stream.flush()
            os.fsync(stream.fileno())
        return self.path.name


def read_values(stream: io.BufferedReader, dtype: Any, count: int) -> Array:
    return np.frombuffer(stream.read(count * np.dtype(dtype).itemsize), dtype, count)


class Counts:
    """The atoms in each frame, table by table. The file holds their running total."""

    def __init__(self, path: Path) -> None:
        self.file, self.atoms, self.bounds = Npy(path), 0, [0]
        self.file.append(np.zeros(1, np.int64))

    @property
    def frames(self) -> int:
        return self.bounds[-1]

    def add(self, counts: Ints) -> None:
        self.file.append(self.atoms + np.cumsum(counts, dtype=np.int64))
        self.atoms += int(counts.sum())
        self.bounds.append(self.frames + len(counts))

    def __iter__(self) -> Iterator[Ints]:
        with self.file.reading() as stream:
            for start, stop in pairwise(self.bounds):
                stream.seek(_HEADER_BYTES + 8 * start)
                yield np.diff(read_values(stream, np.int64, stop - start + 1))


class Text:
    """One key's texts as UTF-8, end to end, and the length of each frame's."""

    def __init__(self, stem: Path) -> None:
        self._bytes = Npy(stem.with_suffix(".text.npy"))
        self._lengths = Npy(stem.with_suffix(".lengths.npy"))
        self._frames = self._size = 0

    def add(self, first: int, texts: Mapping[int, str]) -> None:
        frames = sorted(texts)
        encoded = [texts[frame].encode(errors="backslashreplace") for frame in frames]
        lengths = np.zeros(max(frames, default=-1) + 1, np.int32)
        lengths[frames] = list(map(len, encoded))
        self._skip_to(first)
        self._lengths.append(lengths)
        self._bytes.append(np.frombuffer(b"".join(encoded), np.uint8))
        self._frames, self._size = first + len(lengths), self._size + int(lengths.sum())

    def _skip_to(self, frame: int) -> None:
        os.truncate(self._lengths.path, _HEADER_BYTES + 4 * frame)

    def finish(self, frames: int) -> dict[str, str]:
        self._skip_to(frames)
        values = self._bytes.finish(np.uint8, (self._size,))
        return {"values": values, "lengths": self._lengths.finish(np.int32, (frames,))}
