"""Looking up keys in an LMDB file.

The `lmdb` package is not used. It refuses a file that is open anywhere in the process, as in ASE or
DeePMD, and it maps the file, so that a cut one can end the process with a bus error.
"""

import struct
from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

from framefeed.datasets.atoms.readers.ranges import Ranges

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_HEADER_BYTES = {1: 16, 3: 24}  # Of a page, by the file's version: LMDB 0.9 and 1.0.
_META = struct.Struct("<4sI16xI44x32xQQ8xQ")
_NODE = struct.Struct("<IHH")
_BRANCH, _LEAF, _ON_OWN_PAGES = 1, 2, 1
_DEEPEST = 32
_PAGES_KEPT = 256


class _Meta(NamedTuple):
    """Each of the first two pages holds one. That of the later transaction is current."""

    magic: bytes
    version: int
    page_bytes: int
    entries: int
    root: int
    transaction: int


class _Branch(NamedTuple):
    keys: list[bytes]
    pages: list[int]
    """The page that holds the keys from each key up to the next."""


_Leaf = dict[bytes, bytes | tuple[int, int]]
"""Each key's value, or its start and length in the file."""


class Tree:
    """The main database of an LMDB file. Damage raises a ValueError or a struct.error."""

    def __init__(self, file: Ranges) -> None:
        self._file = file
        self._header = file.at(0, 32).find(_MAGIC)
        if self._header not in _HEADER_BYTES.values():
            raise ValueError("it does not start as a 64-bit little-endian LMDB file does")
        first = self._meta_at(0)
        self._meta = max(first, self._meta_at(first.page_bytes), key=lambda meta: meta.transaction)
        self.entries = self._meta.entries
        self._page = lru_cache(_PAGES_KEPT)(self._read_page)
        self._leaf: _Leaf = {}

    def get(self, key: bytes) -> bytes | None:
        if key not in self._leaf and self.entries:
            self._leaf = self._leaf_for(key)
        value = self._leaf.get(key)
        return self._file.at(*value) if isinstance(value, tuple) else value

    def __getitem__(self, key: bytes) -> bytes:
        if (value := self.get(key)) is None:
            raise ValueError(f"the key {key.decode()!r} is missing")
        return value

    def _leaf_for(self, key: bytes) -> _Leaf:
        number = self._meta.root
        for _ in range(_DEEPEST):
            if isinstance(page := self._page(number), dict):
                return page
            number = page.pages[bisect_right(page.keys, key, 1) - 1]  # The first key is unused.
        raise ValueError("its pages point to each other in a circle")

    def _meta_at(self, start: int) -> _Meta:
        meta = _Meta._make(_META.unpack(self._file.at(start + self._header, _META.size)))
        if meta.magic != _MAGIC or _HEADER_BYTES.get(meta.version) != self._header:
            raise ValueError(f"LMDB's versions 1 and 3 are known, and it gives {meta.version}")
        return meta

    def _read_page(self, number: int) -> _Branch | _Leaf:
        size, header, recent = self._meta.page_bytes, self._header, self._meta.version == 3
        page = self._file.at(number * size, size)
        flags, end = struct.unpack_from("<HH", page, header - 6)
        if int.from_bytes(page[:8], "little") != number or not flags & (_BRANCH | _LEAF):
            raise ValueError(f"page {number:,} is no page of keys")
        base = header if recent else 0  # What the positions in a page count from.
        branch = _Branch([], [])
        leaf: _Leaf = {}
        for (node,) in struct.iter_unpack("<H", page[header : base + end]):
            length, kind, key_bytes = _NODE.unpack_from(page, base + node)
            start = base + node + _NODE.size
            key = page[start : start + key_bytes]
            start += key_bytes + (key_bytes % 2 if recent else 0)
            if flags & _BRANCH:
                branch.keys.append(key)
                branch.pages.append(length | kind << 32)
            elif kind & _ON_OWN_PAGES:
                first_page = int.from_bytes(page[start : start + 8], "little")
                leaf[key] = first_page * size + header, length
            else:
                leaf[key] = page[start : start + length]
        return branch if flags & _BRANCH else leaf
