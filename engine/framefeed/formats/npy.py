"""The .npy header, in every version and as other languages' writers spell it."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from io import BufferedIOBase
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype

from framefeed.base.dtypes import UNKNOWN_TO_NUMPY, Shape, size_of
from framefeed.base.errors import DataError
from framefeed.base.locks import without_warnings
from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.formats.deflated import Deflated
from framefeed.formats.unknown import diagnosis
from framefeed.read.stores import File

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 20
# The text that is parsed, without its padding. Only records with hundreds of fields are longer.
_MAX_TEXT_BYTES = 1 << 14
LEAD_BYTES = 128
"""The length of most headers."""
_PREFIX_BYTES = 12
_LEAST_ARRAY_BYTES = 64
_USUAL_HEADER_BYTES = 4096  # Longer ones are not remembered.
_PARSING_ERRORS = (ValueError, TypeError, SyntaxError, LookupError, OverflowError, RecursionError)


class Header(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    fortran: bool
    known_as: str | None
    length: int
    """Bytes before the payload."""
    payload: int


def recognises(path: str, lead: bytes) -> bool:
    return lead.startswith(MAGIC)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """The file's array, and those like it that were saved after it. `#n` picks one, from 0."""
    file, found = File.at(path), []
    for number, array in enumerate(_saved_arrays(file, path)):
        if member == str(number):
            return [array]
        found.append(array)
    if member:
        held = "one array" if len(found) == 1 else f"the arrays #0 to #{len(found) - 1}"
        raise DataError(f"{path} is an .npy file with {held}, so it has no member {member!r}.")
    if len({(array.shape[1:], bool(array.shape), array.dtype) for array in found}) > 1:
        warn(
            f"{path} holds {len(found):,} arrays of unlike shapes or types, and only the first is "
            f'read. Name the one that you want, as in "{path}#0" or "{path}#1".'
        )
        return found[:1]
    _warn_of_rest(found[-1], file)
    return found


def open_npy(path: str) -> StoredArray:
    """The array of a file that should hold one."""
    file = File.at(path)
    with file.open() as stream:
        array = described(read_header(stream, path, file.size), path, file, 0)
    _warn_of_rest(array, file)
    return array


def _saved_arrays(file: File, path: str) -> Iterator[StoredArray]:
    """Each `np.save` into one open file adds a header and its values."""
    with file.open() as stream:
        start = 0
        for number in itertools.count():
            name = f"{path}#{number}" if number else path
            header = read_header(stream, name, file.size - start)
            yield described(header, name, file, start)
            start = stream.seek(start + header.length + header.payload)
            if start == file.size or stream.read(len(MAGIC)) != MAGIC:
                return
            stream.seek(start)


def _warn_of_rest(array: StoredArray, file: File) -> None:
    """Bytes after the values are harmless unless they could hold a frame or another array."""
    rest = file.size - array.offset - array.size * array.dtype.itemsize
    frame_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    if rest and rest >= min(frame_bytes, _LEAST_ARRAY_BYTES) and not array.dtype.hasobject:
        warn(
            f"{array.name} has {rest:,} bytes after its array of shape {array.shape}, which are "
            "not read. If frames or arrays were appended, save them all as one array."
        )


def read_header(stream: IO[bytes] | BufferedIOBase, name: str, size: int) -> Header:
    """The header of the .npy content that fills the stream's next `size` bytes."""
    lead = stream.read(min(size, LEAD_BYTES))
    length = header_length(lead, name)
    lead += stream.read(max(min(size, length) - len(lead), 0))
    return parse_header(lead[:length], name, size)


def described(header: Header, name: str, holder: File | Deflated, start: int) -> StoredArray:
    """The array whose header is at byte `start` of `holder`."""
    offset = start + header.length
    return StoredArray(
        name, header.shape, header.dtype, holder, offset, header.fortran, header.known_as
    )


def header_length(lead: bytes, name: str) -> int:
    """The bytes before the payload, given at least the first twelve."""
    if not lead:
        raise DataError(f"{name} is empty (0 bytes), but an .npy file was expected.")
    if not (lead.startswith(MAGIC) or MAGIC.startswith(lead)):
        raise DataError(f"{name} is not an .npy file: {diagnosis(name, lead)}.")
    if len(lead) < _PREFIX_BYTES:
        raise DataError(f"{name} is truncated: it ends after {len(lead)} bytes, in its header.")
    if lead[6] not in (1, 2, 3):
        raise DataError(f"{name} has .npy version {lead[6]}.{lead[7]}; versions 1 to 3 exist.")
    end = 10 if lead[6] == 1 else 12
    length = end + int.from_bytes(lead[8:end], "little")
    if length > MAX_HEADER_BYTES:
        raise DataError(
            f"{name} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}."
        )
    return length


def parse_header(raw: bytes, name: str, size: int) -> Header:
    """Parse a whole header, and check it against the `size` of the content that it begins."""
    length = header_length(raw.ljust(_PREFIX_BYTES), name)
    if len(raw) < length:
        raise DataError(f"{name} is truncated: it ends after {size:,} bytes, in its header.")
    try:
        header = (_parse_usual if length <= _USUAL_HEADER_BYTES else _parse)(raw)
    except _PARSING_ERRORS as error:
        text, cause = raw[10 if raw[6] == 1 else 12 :][:120].strip(), str(error).rstrip(".")
        raise DataError(f"{name} has a damaged .npy header ({cause:.300}): {text!r}") from None
    if header.length + header.payload > size:
        raise DataError(
            f"{name} is truncated: shape {header.shape} of {header.dtype} needs "
            f"{header.payload:,} bytes after the header, but there are {size - header.length:,}."
        )
    return header


def _parse(raw: bytes) -> Header:
    text = raw[10 if raw[6] == 1 else 12 :].decode("utf-8" if raw[6] == 3 else "latin-1")
    text = text.strip(" \t\r\n\0")
    if len(text) > _MAX_TEXT_BYTES:
        raise ValueError(f"its text is over the limit of {_MAX_TEXT_BYTES:,} characters")
    with without_warnings():
        try:
            entries = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))  # Python 2 wrote 2L.
        except MemoryError:  # How Python's parser reports very deep nesting.
            raise ValueError("it is nested too deeply") from None
        if not isinstance(entries, dict) or entries.keys() != {"descr", "fortran_order", "shape"}:
            raise ValueError("its keys must be descr, fortran_order and shape")
        dtype, known_as = _dtype(entries["descr"])
    shape, fortran = entries["shape"], entries["fortran_order"]
    if not isinstance(shape, tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError("the shape must be a tuple of whole numbers")
    require_shape("it", shape)
    if not isinstance(fortran, bool):
        raise ValueError("fortran_order must be True or False")
    payload = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
    fortran = fortran and payload > 0 and sum(n > 1 for n in shape) > 1
    return Header(shape, dtype, fortran, known_as, len(raw), payload)


_parse_usual = lru_cache(maxsize=1024)(_parse)


def _dtype(descr: Any) -> tuple[np.dtype[Any], str | None]:
    name = "float8_e5m2" if descr in ("<f1", "|f1") else descr  # As ml_dtypes writes it.
    if name in UNKNOWN_TO_NUMPY:
        return np.dtype(f"V{size_of(name)}"), name
    return descr_to_dtype(descr), None
