"""Merlin .mib files, in which every frame has a text header. A .hdr file may give the scan."""

import os
import re
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray
from framefeed.formats.images import count_in, plain_images, refuse_member
from framefeed.formats.merlin_packed import QUAD, QUAD_STORED, STORED_BITS, Packed
from framefeed.formats.unknown import text_of
from framefeed.read import paths
from framefeed.read.stores import File

_MAGIC = b"MQ1,"
_MOST_HEADER_BYTES = 1 << 16
_TYPES = {"U08": "u1", "U16": ">u2", "U32": ">u4", "U64": ">u8"}


class _Header(NamedTuple):
    length: int
    chips: int
    width: int
    height: int
    kind: str
    layout: str
    depth: int
    """The counter's bits; 0 if the header does not say."""


def recognises(path: str, lead: bytes) -> bool:
    return lead.startswith(_MAGIC)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    refuse_member(path, member)
    file = File.at(path)
    header = _header_at(file, 0)
    array = (_packed if header.kind == "R64" else _plain)(path, file, header)
    return [array._replace(scan_shape=_scan_shape(path))]


def _plain(path: str, file: File, header: _Header) -> StoredArray:
    if header.kind not in _TYPES:
        raise DataError(
            f"{path} has Merlin pixels of type {header.kind!r}, which framefeed does not decode."
        )
    dtype, frame = np.dtype(_TYPES[header.kind]), (header.height, header.width)
    frames = _count(file, header, header.height * header.width * dtype.itemsize)
    return plain_images(path, (frames, *frame), dtype, file, header.length, header.length)


def _packed(path: str, file: File, header: _Header) -> StoredArray:
    frame, bits = (header.height, header.width), STORED_BITS.get(header.depth)
    is_quad = header.chips == 4 and header.layout.startswith("2x2") and frame == QUAD_STORED
    if bits is None or header.width % 64 or not (header.chips == 1 or is_quad):
        raise DataError(
            f"{path} is in Merlin's raw mode (R64), with a counter depth of "
            f"{header.depth or 'unknown'} bits and {header.chips} chips as {header.layout}. "
            "framefeed decodes depths 1, 6 and 12, from one chip or a whole quad."
        )
    frames = _count(file, header, header.height * header.width * bits // 8)
    packed = Packed(file, (frames, *(QUAD if is_quad else frame)), header.length, bits, is_quad)
    return StoredArray(path, packed.shape, packed.dtype, packed, frame_ndim=2)


def _header_at(file: File, offset: int) -> _Header:
    with file.open() as stream:
        stream.seek(offset)
        raw = stream.read(_MOST_HEADER_BYTES)
    fields = raw.decode("latin-1").split(",", 8)
    if raw.startswith(_MAGIC) and len(fields) > 8:
        length, chips, width, height = map(count_in, fields[2:6])
        if width and height and len(",".join(fields[:8])) < length <= _MOST_HEADER_BYTES:
            depth = re.search(rb"ns,(\d\d?),", raw[:length])  # It follows the exposure time.
            kind, layout = fields[6].strip()[:16], fields[7].strip()[:16]
            return _Header(
                length, chips, width, height, kind, layout, int(depth[1]) if depth else 0
            )
    raise DataError(f"{file.name} has a damaged Merlin header at byte {offset:,}: {raw[:48]!r}.")


def _count(file: File, header: _Header, frame_bytes: int) -> int:
    """The number of frames. The last header confirms that they are all of one size."""
    stride = header.length + frame_bytes
    frames, rest = divmod(file.size, stride)
    if rest:
        raise DataError(
            f"{file.name} is truncated or damaged: its {file.size:,} bytes are {frames:,} frames "
            f"of {stride:,} bytes ({header.height} x {header.width} {header.kind} and a header) "
            f"and {rest:,} more."
        )
    if (last := _header_at(file, file.size - stride)) != header:
        raise DataError(f"{file.name} has unlike frames: the first has {header}, the last {last}.")
    return frames


def _scan_shape(path: str) -> Shape | None:
    """What the .hdr file says. Older ones give at most the frames of a line, one for a trigger."""
    entries = _side_entries(path)
    rows, columns = entries.get("scany"), entries.get("scanx")
    if rows and columns:
        return rows, columns
    total, line = entries.get("frames in acquisition", 0), entries.get("frames per trigger", 0)
    return (total // line, line) if 1 < line < total and total % line == 0 else None


def _side_entries(path: str) -> dict[str, int]:
    """The counts in lines such as `Frames per Trigger (Number):  256`, by lower-case name."""
    for suffix in (".hdr", ".HDR"):
        side = os.path.splitext(path)[0] + suffix
        if paths.is_readable(side):
            lines = text_of(File.at(side).read(0, _MOST_HEADER_BYTES)).lower().splitlines()
            pairs = (line.partition(":") for line in lines)
            return {key.partition("(")[0].strip(): count_in(value) for key, _, value in pairs}
    return {}
