"""Fetching a dataset's index of blocks level by level, where HDF5 would ask for node after node.

This is only a guess at what HDF5 will read, so a wrong one costs time and nothing else. It knows
the B-tree of HDF5's default format. The newer indices lie in a few long stretches.
"""

import os
import re
import struct
from typing import Any, NamedTuple

from framefeed.read.errands import overlapped
from framefeed.read.stores import File

_HEADER_BYTES = 1024  # The start of a dataset's header, which holds its layout.
_NODE = struct.Struct("<5sBH16x")  # Signature and kind, level, children.
_MOST_CHILDREN = 64


class Index(NamedTuple):
    root: int
    base: int
    """Where the file's addresses count from."""
    key_bytes: int


def index_of(dataset: Any, file: File) -> Index | None:
    base, rank = dataset.file.userblock_size, len(dataset.chunks)
    with file.open() as stream:
        stream.seek(base + dataset.file.id.links.get_info(os.fsencode(dataset.name)).u)
        header = stream.read(_HEADER_BYTES)
    before, after = bytes([3, 2, rank + 1]), struct.pack(f"<{rank}I", *dataset.chunks)
    layout = re.search(re.escape(before) + b"(.{8})" + re.escape(after), header, re.DOTALL)
    return layout and Index(int.from_bytes(layout[1], "little"), base, 8 * (rank + 2))


def nodes_of(index: Index, file: File) -> dict[int, bytes]:
    """By their offsets."""
    step, nodes, level = index.key_bytes + 8, dict[int, bytes](), {index.base + index.root}
    nbytes = _NODE.size + _MOST_CHILDREN * step + index.key_bytes
    while level:
        fetched = overlapped(lambda offset: (offset, file.read(offset, nbytes)), level)
        nodes.update(fetched)
        level = set()
        for _, node in fetched:
            mark, height, children = _NODE.unpack_from(node.ljust(nbytes))
            if mark == b"TREE\1" and height and len(node) == nbytes:
                ends = range(_NODE.size + step, nbytes, step)[:children]
                level |= {index.base + int.from_bytes(node[e - 8 : e], "little") for e in ends}
        level -= nodes.keys()
    return nodes
