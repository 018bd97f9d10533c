"""Reading byte ranges whose bounds come from the file itself, and so may be wrong."""

import io
import os


class Ranges(io.FileIO):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptor = self.fileno()
        self._size = os.fstat(self._descriptor).st_size
        self.bytes_read = 0

    def at(self, start: int, length: int) -> bytes:
        """Exactly these bytes, or a ValueError."""
        if 0 <= start <= start + length <= self._size:
            found = os.pread(self._descriptor, length, start)
            if len(found) == length:
                self.bytes_read += length
                return found
        raise ValueError(
            f"it needs {length:,} bytes from byte {start:,}, and the file has {self._size:,}"
        )

    def integer(self, start: int) -> int:
        """A little-endian uint64."""
        return int.from_bytes(self.at(start, 8), "little")
