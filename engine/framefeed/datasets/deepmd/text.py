"""The text files of a system: its types and their names, however typed, and its frames."""

import io
import json
import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.base.locks import without_warnings
from framefeed.formats.arrays import StoredArray
from framefeed.formats.memory import in_memory
from framefeed.read import paths
from framefeed.read.stores import File

MAX_TEXT_BYTES = 64 << 20
"""Room for ten million atoms and more."""
_USUAL_TEXT_BYTES = 1 << 14
_MAX_TYPE = 1 << 20
_COMMENT = re.compile(r"#[^\r\n]*")
_SEPARATORS = str.maketrans(
    dict.fromkeys(",;|[]()\"'\u2018\u2019\u201c\u201d\ufeff\u200b\x1a", " ")
)
_WINDOWS_1252 = dict(enumerate(bytes(range(128, 256)).decode("cp1252", "replace"), 0xDC80))
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"(\s*\d+,0+\s*[\r\n]){2,}\s*(\d+,0+\s*)?")


def read_text(path: str) -> bytes:
    if paths.is_local(path) and len(content := _start_of(path)) < _USUAL_TEXT_BYTES:
        return content
    if (file := File.at(path)).size > MAX_TEXT_BYTES:
        raise DataError(f"{path} has {file.size:,} bytes; the limit is {MAX_TEXT_BYTES:,}.")
    return file.read(0, file.size)


def _start_of(path: str) -> bytes:
    """With bare descriptors, as file objects make opening thousands of systems a tenth slower."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, _USUAL_TEXT_BYTES)
    except IsADirectoryError:
        raise DataError(f"{path} is a directory, but a text file was expected.") from None
    finally:
        os.close(descriptor)


def _text(content: bytes) -> str:
    text = content.decode(json.detect_encoding(content), errors="surrogateescape")
    return _COMMENT.sub("", text).translate(_WINDOWS_1252)


def parsed(parse: Callable[[bytes], Any], content: bytes, name: str) -> Any:
    """`parse` on the content of the file `name`. Systems with the same file get the same object."""
    try:
        return _remembered(parse, content) if len(content) < _USUAL_TEXT_BYTES else parse(content)
    except ValueError as error:
        raise DataError(f"{name} {error}") from None


@lru_cache(maxsize=4096)
def _remembered(parse: Callable[[bytes], Any], content: bytes) -> Any:
    return parse(content)


def type_names(content: bytes) -> tuple[str, ...]:
    names = tuple(_text(content).translate(_SEPARATORS).split())
    if not names:
        raise ValueError("is empty, but it should name each atom type. Fill it in or delete it.")
    if not all(name.isprintable() for name in names):
        raise ValueError("is not text, but it should name each atom type.")
    return _by_number(names) or names


def _by_number(entries: tuple[str, ...]) -> tuple[str, ...] | None:
    """The names of a map that gives each one's number, as in `0 O` or `O: 0`."""
    words = re.sub("[:={}]|->", " ", " ".join(entries)).split()
    numbers = [float(word) for word in words if _NUMBER.fullmatch(word)]
    names = [word for word in words if not _NUMBER.fullmatch(word)]
    # Names may all be numbers, such as atomic numbers, and so may a stray one after the first.
    if not names or not numbers or (len(numbers) == 1 < len(names) and words[0] == names[0]):
        return None
    if sorted(numbers) != list(range(len(names))):
        raise ValueError(
            f"mixes names and numbers ({' '.join(words):.60}), which are not one type from 0 for "
            "each name. Write only the names, in the order of their types."
        )
    return tuple(name for _, name in sorted(zip(numbers, names, strict=True)))


def type_numbers(content: bytes) -> Array:
    """A read-only int32 array."""
    text = _text(content)
    first_lines = text[:4096].rpartition("\n")[0] + "\n" if len(text) > 4096 else text
    if "," in text and _DECIMAL_COMMA.fullmatch(first_lines):
        raise ValueError(
            f"has lines like {text.split()[0]!r}, which could be one type with a decimal comma or "
            "two types. Write whole numbers."
        )
    words = text.translate(_SEPARATORS).split()
    if not words:
        raise ValueError("is empty, but it should list the type of each atom.")
    types = np.fromiter(map(_type_number, words), np.int32, len(words))
    types.flags.writeable = False
    return types


@lru_cache(maxsize=1024)
def _type_number(word: str) -> int:
    try:
        value = float(word.replace("\u2212", "-").replace("D", "e").replace("d", "e"))
    except ValueError:
        raise ValueError(
            f"has {word[:40]!r} where a type number should be. Names belong in type_map.raw."
        ) from None
    if not (0 <= value < _MAX_TYPE and value.is_integer()):
        raise ValueError(
            f"has the type {word[:40]}, but types are whole numbers from 0 to {_MAX_TYPE - 1:,}."
        )
    return int(value)


def text_array(path: str) -> StoredArray:
    """A file such as `coord.raw`, parsed into memory: float64, with a row for each line."""
    file = File.at(path)
    stream = file.open() if paths.is_local(path) else io.BytesIO(file.read(0, file.size))
    with stream, without_warnings():  # NumPy warns of an empty file.
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        try:
            values = np.loadtxt(io.TextIOWrapper(stream, encoding, "replace"), ndmin=2)
        except ValueError as error:
            raise DataError(
                f"{path} should have a line of numbers for each frame, with spaces between them: "
                f"{str(error).partition(';')[0].rstrip('.'):.200}. If it is no label, move it or "
                "name the labels in fields."
            ) from None
    return in_memory(values, path)
