"""The header of a classic NetCDF file, which says where each variable's values are.

It lists the dimensions, the file's attributes and the variables. Every number is big-endian, and
every text or row of numbers is padded to four bytes. Version 2 has offsets of 64 bits, and version
5 has counts of 64 bits too, and more types.
"""

import math
from collections.abc import Collection
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.storage.file import File

SIGNATURES = b"CDF\1", b"CDF\2", b"CDF\5"
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12  # The tags that start the lists.
_TYPE_NAMES = "i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"
_TYPES = dict(enumerate(_TYPE_NAMES, 1))
# The limits of the NetCDF library. Garbage soon breaks one, however large the file is.
_MOST_NAME_BYTES = 256
_MOST_AXES = 1024
_MOST_ATTRIBUTE_BYTES = 1 << 20


class Variable(NamedTuple):
    """A variable as the header lists it."""

    dimensions: tuple[str, ...]
    has_records: bool
    """Whether its first dimension is the unlimited one."""
    slab: Shape
    """The shape of the values that lie together: one record's, or else all of them."""
    dtype: np.dtype[Any]
    attributes: dict[str, Any]
    stated_bytes: int
    """What the header gives as the size of a slab. It is wrong where 32 bits cannot hold that."""
    offset: int
    """Of the first slab."""

    @property
    def slab_bytes(self) -> int:
        """The size of a slab, without its padding."""
        return math.prod(self.slab) * self.dtype.itemsize


class Header(NamedTuple):
    """What a header says. Its offsets and sizes have not been checked."""

    records: int | None
    """None if the writer could not go back to count them, as when it wrote to a pipe."""
    attributes: dict[str, Any]
    variables: dict[str, Variable]
    size: int
    """Its own bytes."""


def padded(nbytes: int) -> int:
    """Return a size rounded up to four bytes."""
    return nbytes + -nbytes % 4


def read_header(path: str, file: File, attribute_names: Collection[str]) -> Header:
    """Parse a file's header. Attributes with other names than these are passed over."""
    with file.open() as stream:
        header = _Parser(path, stream, file.size, attribute_names).header()
    file.check_stream_unchanged()
    return header


def damage_error(path: str, finding: str) -> DataError:
    """Return the error for a header that cannot be right."""
    return DataError(f"{path} has a damaged NetCDF header: {finding}. Copy or write it again.")


class _Parser:
    """Reads a header's items in turn. Each method takes its item from the stream."""

    def __init__(
        self, path: str, stream: BinaryIO, file_bytes: int, attribute_names: Collection[str]
    ) -> None:
        self._path = path
        self._stream = stream
        self._file_bytes = file_bytes
        self._attribute_names = attribute_names
        self._position = 0
        version = self._bytes(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def header(self) -> Header:
        """Read all that follows the signature."""
        records = self._count()
        is_streamed = records == 256**self._count_bytes - 1
        dimensions = [(self._name(), self._count()) for _ in self._list(_DIMENSIONS)]
        attributes = self._attributes()
        variables = {}
        for _ in self._list(_VARIABLES):
            name = self._name()
            if name in variables:
                raise damage_error(self._path, f"it lists the variable {name!r} twice")
            variables[name] = self._variable(name, dimensions)
        return Header(None if is_streamed else records, attributes, variables, self._position)

    def _variable(self, name: str, dimensions: list[tuple[str, int]]) -> Variable:
        """Read what follows a variable's name. A dimension of length 0 is the unlimited one."""
        rank = self._count()
        if rank > _MOST_AXES:
            raise damage_error(self._path, f"{name!r} has {rank:,} dimensions")
        numbers = [self._count() for _ in range(rank)]
        if numbers and max(numbers) >= len(dimensions):
            finding = f"{name!r} has dimension number {max(numbers):,}, of {len(dimensions):,}"
            raise damage_error(self._path, finding)
        sides = tuple(dimensions[number][1] for number in numbers)
        if 0 in sides[1:]:
            raise damage_error(self._path, f"the unlimited dimension of {name!r} is not its first")
        has_records = sides[:1] == (0,)
        return Variable(
            dimensions=tuple(dimensions[number][0] for number in numbers),
            has_records=has_records,
            slab=sides[1:] if has_records else sides,
            attributes=self._attributes(),
            dtype=self._type(),
            stated_bytes=self._count(),
            offset=self._number(self._offset_bytes),
        )

    def _attributes(self) -> dict[str, Any]:
        """Read a list of attributes, and return the wanted ones as text or rows of numbers."""
        attributes: dict[str, Any] = {}
        for _ in self._list(_ATTRIBUTES):
            name, dtype = self._name(), self._type()
            nbytes = self._count() * dtype.itemsize
            if name not in self._attribute_names:
                self._advance(padded(nbytes))
                self._stream.seek(self._position)
            elif nbytes > _MOST_ATTRIBUTE_BYTES:
                raise damage_error(self._path, f"an attribute {name} has {nbytes:,} bytes")
            elif dtype.kind == "S":
                attributes[name] = self._text(nbytes)
            else:
                attributes[name] = np.frombuffer(self._bytes(nbytes), dtype)
        return attributes

    def _list(self, expected_tag: int) -> range:
        """Read the start of a list, and return a range over its items. An empty one has no tag."""
        tag, count = self._number(4), self._count()
        if tag != expected_tag and (tag or count):
            finding = f"a list before byte {self._position:,} has the tag {tag}, not {expected_tag}"
            raise damage_error(self._path, finding)
        return range(count)

    def _name(self) -> str:
        """Read the name of a dimension, attribute or variable."""
        nbytes = self._count()
        if not 0 < nbytes <= _MOST_NAME_BYTES:
            finding = f"the name at byte {self._position:,} has {nbytes:,} bytes"
            raise damage_error(self._path, finding)
        return self._text(nbytes)

    def _text(self, nbytes: int) -> str:
        """Read text, without the final NUL that C programs may write."""
        return self._bytes(nbytes).rstrip(b"\0").decode(errors="replace")

    def _type(self) -> np.dtype[Any]:
        """Read the code of a type."""
        code = self._number(4)
        if code not in _TYPES:
            finding = f"the type before byte {self._position:,} has the unknown code {code}"
            raise damage_error(self._path, finding)
        return np.dtype(_TYPES[code])

    def _count(self) -> int:
        """Read a count, whose width depends on the version."""
        return self._number(self._count_bytes)

    def _number(self, nbytes: int) -> int:
        """Read an unsigned integer."""
        return int.from_bytes(self._bytes(nbytes), "big")

    def _bytes(self, nbytes: int) -> bytes:
        """Read bytes, and move past their padding."""
        self._advance(padded(nbytes))
        return self._stream.read(padded(nbytes))[:nbytes]

    def _advance(self, nbytes: int) -> None:
        """Count the bytes of the next item, which the file must have."""
        self._position += nbytes
        if self._position > self._file_bytes:
            raise DataError(
                f"{self._path} is truncated or damaged: it has {self._file_bytes:,} bytes, but its "
                f"NetCDF header needs at least {self._position:,}. Copy or write it again."
            )
