"""Opening text that may be compressed, in one stream or in many, as pbzip2 and `cat` write it."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

_Decompressor: TypeAlias = bz2.BZ2Decompressor | lzma.LZMADecompressor

_READ_BYTES = 1 << 16


def decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    """Return a stream of a file's text. Its first bytes say how it is compressed, if it is."""
    mark = file.peek(2)[:2]
    if mark == b"\x1f\x8b":
        return gzip.open(file)
    if mark == b"BZ":
        return io.BufferedReader(_Streams(file, bz2.BZ2Decompressor, is_padded=False))
    if mark == b"\xfd7":
        start = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
        return io.BufferedReader(_Streams(file, start, is_padded=True))
    return file


class _Streams(io.RawIOBase):
    """The text of all the streams in a file, with an error for any byte that belongs to none.

    `bz2.open` and `lzma.open` take a damaged later stream for the end of the file, and the latter
    cannot pass the padding between two.

    Args:
        file: The compressed file.
        start: Returns the decompressor for one stream.
        is_padded: Whether zeros may follow a stream, in multiples of four.
    """

    def __init__(
        self, file: io.BufferedReader, start: Callable[[], _Decompressor], is_padded: bool
    ) -> None:
        self._file = file
        self._start = start
        self._is_padded = is_padded
        self._stream = start()
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Put some of the text in the buffer, and return how many bytes: 0 only at the end."""
        text = b""
        while not text and not self._has_ended:
            data = b""
            if self._stream.eof:
                data = self._after_stream()
                self._has_ended = not data
                self._stream = self._start()
            elif self._stream.needs_input:
                data = self._file.read(_READ_BYTES)
                if not data:
                    raise EOFError("the file ends inside a stream")
            text = self._stream.decompress(data, len(buffer))
        buffer[: len(text)] = text
        return len(text)

    def _after_stream(self) -> bytes:
        """Return the first bytes after the stream that has ended and its padding, if it has any."""
        data = self._stream.unused_data or self._file.read(_READ_BYTES)
        padding = 0
        while self._is_padded and data.startswith(b"\0"):
            rest = data.lstrip(b"\0")
            padding += len(data) - len(rest)
            data = rest or self._file.read(_READ_BYTES)
        if padding % 4:
            raise ValueError(f"{padding:,} zeros follow a stream, which is no multiple of four")
        return data
