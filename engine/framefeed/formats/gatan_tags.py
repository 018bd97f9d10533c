"""The tree of tags that a Gatan dm3 or dm4 file consists of."""

from typing import BinaryIO, NamedTuple, TypeAlias

from framefeed.base.errors import DataError
from framefeed.read.stores import File

_GROUP, _VALUE = 20, 21
_RECORD, _STRING, _ARRAY = 15, 18, 20
_SCALAR_BYTES = {2: 2, 3: 4, 4: 2, 5: 4, 6: 4, 7: 8, 8: 1, 9: 1, 10: 1, 11: 8, 12: 8}
_MOST_DEPTH = 100
_MOST_TYPE_WORDS = 1024
_MOST_TAGS = 1 << 21
_SHORT_BYTES = 32


class Value(NamedTuple):
    offset: int
    nbytes: int
    content: bytes
    """Empty unless the value is short."""


Group: TypeAlias = dict[str | int, "Group | Value"]
"""Entries by name. Those of a list have none, and go by their position."""


class Tags:
    """A file's tags. Whatever is absent, or of another kind than is asked for, counts as empty."""

    def __init__(self, file: File) -> None:
        with file.open() as stream:
            parser = _Parser(file, stream)
            self.little_endian = parser.byte_order_mark()
            self.root = parser.group(0)

    def number(self, group: Group, *names: str | int) -> int | None:
        content = self._content(group, *names)
        order = "little" if self.little_endian else "big"
        return int.from_bytes(content, order) if content else None  # type: ignore[arg-type]

    def text(self, group: Group, *names: str | int) -> str:
        encoding = "utf-16-le" if self.little_endian else "utf-16-be"
        return self._content(group, *names).decode(encoding, errors="replace")

    def _content(self, group: Group, *names: str | int) -> bytes:
        value = group_at(group, *names[:-1]).get(names[-1])
        return value.content if isinstance(value, Value) else b""


def group_at(group: Group, *names: str | int) -> Group:
    for name in names:
        inner = group.get(name)
        group = inner if isinstance(inner, dict) else {}
    return group


class _Parser:
    """Every step moves forward in the file, so no count that it claims can make this loop."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._stream, self._tags = file, stream, 0
        self._is_dm4 = self._integer(4) == 4
        self._count_bytes = 8 if self._is_dm4 else 4

    def byte_order_mark(self) -> bool:
        self._count()  # The file's length, which writers disagree on.
        return bool(self._integer(4))

    def group(self, depth: int) -> Group:
        self._read(2)  # Whether it is sorted, and whether it is shown open.
        count = self._count()
        self._tags += count
        if depth > _MOST_DEPTH or self._tags > _MOST_TAGS:
            raise self._damaged(f"tags are limited to {_MOST_TAGS:,}, nested {_MOST_DEPTH} deep")
        entries: Group = {}
        for position in range(count):
            kind = self._integer(1)
            if kind not in (_GROUP, _VALUE):
                raise self._damaged(f"a tag is of the unknown kind {kind}")
            name = self._read(self._integer(2)).decode("latin-1")
            if self._is_dm4:
                self._count()  # The size of the body.
            entries[name or position] = self.group(depth + 1) if kind == _GROUP else self._value()
        return entries

    def _value(self) -> Value:
        if self._read(4) != b"%%%%" or (count := self._count()) > _MOST_TYPE_WORDS:
            raise self._damaged("a value does not start with its type")
        words = [self._count() for _ in range(count)]
        nbytes, offset = _size(words), self._stream.tell()
        if nbytes is None:
            raise self._damaged(f"a value has the unknown type {words[:8]}")
        if offset + nbytes > self._file.size:
            raise self._damaged(f"a value of {nbytes:,} bytes goes past the end")
        if nbytes <= _SHORT_BYTES:
            return Value(offset, nbytes, self._read(nbytes))
        self._stream.seek(offset + nbytes)
        return Value(offset, nbytes, b"")

    def _count(self) -> int:
        return self._integer(self._count_bytes)

    def _integer(self, nbytes: int) -> int:
        return int.from_bytes(self._read(nbytes), "big")

    def _read(self, nbytes: int) -> bytes:
        content = self._stream.read(nbytes)
        if len(content) < nbytes:
            raise self._damaged("it ends among its tags")
        return content

    def _damaged(self, cause: str) -> DataError:
        return DataError(
            f"{self._file.name} is a truncated or damaged Gatan file: {cause} (at byte "
            f"{self._stream.tell():,})."
        )


def _size(words: list[int]) -> int | None:
    """The bytes of a value with these type words, or None if they describe no type."""
    if len(words) > 2 and words[0] == _ARRAY:
        element = _element_size(words[1:-1])
        return None if element is None else element * words[-1]
    if len(words) == 2 and words[0] == _STRING:
        return words[1]
    return _element_size(words)


def _element_size(words: list[int]) -> int | None:
    if len(words) == 1:
        return _SCALAR_BYTES.get(words[0])
    if len(words) > 2 and words[0] == _RECORD and len(words) == 3 + 2 * words[2]:
        sizes = [_SCALAR_BYTES.get(word, 0) for word in words[4::2]]
        return sum(sizes) if all(sizes) else None
    return None
