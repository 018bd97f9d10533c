"""MRC images, movies and volumes, whose sections are the frames."""

import math
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.base.optional import require
from framefeed.formats.arrays import StoredArray
from framefeed.formats.images import plain_images, refuse_member
from framefeed.read import paths
from framefeed.read.stores import File

_HEADER_BYTES = 1024
_SUFFIXES = (".mrc", ".mrcs", ".map", ".st", ".ali", ".rec")
_REFUSED_MODES = {3: "complex 16-bit integers", 16: "RGB colour", 101: "4-bit pixels"}
_BIG_ENDIAN_STAMP = 0x11
# IMOD and SerialEM put a mark and flags into spare words of the header.
_IMOD_OFFSET, _IMOD_MARK = 152, int.from_bytes(b"IMOD", "little")
_IMOD_SIGNED, _IMOD_FOUR_BITS = 1, 16


def recognises(path: str, lead: bytes) -> bool:
    """Older files lack the mark."""
    return lead[208:212] in (b"MAP ", b"MAP\0") or paths.unnumbered(path).lower().endswith(
        _SUFFIXES
    )


def arrays(path: str, member: str | None) -> list[StoredArray]:
    refuse_member(path, member)
    file = File.at(path)
    raw = file.read(0, _HEADER_BYTES)
    if len(raw) < _HEADER_BYTES:
        raise DataError(f"{path} is truncated: it ends after {len(raw)} bytes, in its MRC header.")
    header = _header(raw, file.size)
    dtype = _dtype(path, header, raw)
    if header.nsymbt < 0:
        raise DataError(f"{path} claims an extended MRC header of {header.nsymbt} bytes.")
    return [plain_images(path, _shape(header), dtype, file, _HEADER_BYTES + int(header.nsymbt))]


def _header(raw: bytes, size: int) -> Any:
    """In the byte order that makes sense, since some writers leave a wrong stamp or none."""
    layout = require("mrcfile").dtypes.HEADER_DTYPE
    little, big = (np.frombuffer(raw, layout.newbyteorder(o)).view(np.recarray)[0] for o in "<>")
    headers = (big, little) if little.machst[0] == _BIG_ENDIAN_STAMP else (little, big)
    sensible = (h for h in headers if 0 <= h.mode < 256 and 0 < math.prod(_shape(h)) <= size)
    return next(sensible, headers[0])


def _shape(header: Any) -> Shape:
    sections, depth, image = int(header.nz), int(header.mz), (int(header.ny), int(header.nx))
    volumes = require("mrcfile").utils.spacegroup_is_volume_stack(header.ispg)
    if volumes and depth > 0 and sections % depth == 0:
        return sections // depth, depth, *image
    return sections, *image


def _dtype(path: str, header: Any, raw: bytes) -> np.dtype[Any]:
    mode, word = int(header.mode), header.dtype["mode"]
    mark, flags = np.frombuffer(raw, word, 2, _IMOD_OFFSET).tolist()
    if mode == 0 and mark == _IMOD_MARK:
        if not flags & _IMOD_FOUR_BITS:
            return np.dtype(np.int8 if flags & _IMOD_SIGNED else np.uint8)
        mode = 101
    if mode in _REFUSED_MODES:
        raise DataError(
            f"{path} holds {_REFUSED_MODES[mode]} (MRC mode {mode}), which framefeed does not "
            "decode. Convert it to another mode, as IMOD's newstack does."
        )
    try:
        dtype: np.dtype[Any] = require("mrcfile").utils.dtype_from_mode(mode)
    except ValueError:
        raise DataError(f"{path} is not an MRC file, or is damaged: its mode is {mode}.") from None
    return dtype.newbyteorder(word.byteorder)
