"""Where the pixels of tifffile's pages are: plain extents, or else strips and tiles as blocks."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.formats.blocks import BlockArray, Listing, grid_of
from framefeed.formats.codecs import Codec, Name
from framefeed.formats.images import plain_images
from framefeed.read.stores import File

_NONE = 1
_COMPRESSIONS: dict[int, Name] = {
    5: "lzw",
    8: "zlib",
    32946: "zlib",
    32773: "packbits",
    34926: "zstd",
    50000: "zstd",
}
_PREDICTORS: dict[int, Name] = {2: "delta", 3: "float delta"}


def image_of(page: Any) -> Shape:
    return int(page.imagelength), int(page.imagewidth)


def dtype_of(name: str, page: Any) -> np.dtype[Any]:
    if page.dtype is None or page.bitspersample != 8 * page.dtype.itemsize:
        raise _refused(name, f"pixels of {page.bitspersample} bits")
    if page.fillorder != 1:
        raise _refused(name, "its bits in reverse (FillOrder 2)")
    return np.dtype(f"{page.parent.byteorder}{page.dtype.char}")


def page_arrays(name: str, file: File, pages: list[Any]) -> list[StoredArray]:
    """The frames of pages that are all encoded alike."""
    model = pages[0].keyframe
    dtype, image = dtype_of(name, model), image_of(model)
    planes = math.prod(model.shaped[:2])
    if model.is_final and planes == 1 and all(_lies_together(p, model.nbytes) for p in pages):
        stretches = _even_stretches([int(page.dataoffsets[0]) for page in pages], model.nbytes)
        return [
            plain_images(name, (count, *image), dtype, file, offset, gap)
            for offset, count, gap in stretches
        ]
    shape = (len(pages) * planes, *image)
    require_shape(name, shape)
    return [StoredArray(name, shape, dtype, _blocks(name, file, pages, shape, dtype), frame_ndim=2)]


def _lies_together(page: Any, nbytes: int) -> bool:
    starts, sizes = page.dataoffsets, page.databytecounts
    joined = all(a + size == b for a, size, b in zip(starts, sizes, starts[1:], strict=False))
    return joined and starts[0] > 0 and sum(sizes) >= nbytes


def _even_stretches(offsets: list[int], nbytes: int) -> Iterator[tuple[int, int, int]]:
    """The first offset, the count and the gap of each stretch of evenly spaced pages."""
    first, count, gap = offsets[0], 1, 0
    for previous, offset in zip(offsets, offsets[1:], strict=False):
        space = offset - previous - nbytes
        if space >= 0 and (count == 1 or space == gap):
            count, gap = count + 1, space
        else:
            yield first, count, gap
            first, count, gap = offset, 1, 0
    yield first, count, gap


def _blocks(
    name: str, file: File, pages: list[Any], shape: Shape, dtype: np.dtype[Any]
) -> BlockArray:
    model = pages[0].keyframe
    if model.tiledepth > 1:
        raise _refused(name, "tiles of three axes")
    strip = min(int(model.rowsperstrip), shape[1]), shape[2]
    block = (1, int(model.tilelength), int(model.tilewidth)) if model.is_tiled else (1, *strip)
    offsets = np.array([n for page in pages for n in page.dataoffsets], np.uint64)
    sizes = np.array([n for page in pages for n in page.databytecounts], np.uint64)
    needed = math.prod(grid_of(shape, block))
    if not len(offsets) == len(sizes) == needed:
        raise DataError(f"{name} lists {len(sizes):,} strips or tiles, but needs {needed:,}.")
    if (end := int((offsets + sizes).max())) > file.size:
        raise DataError(f"{name} is truncated: it needs {end:,} bytes, but has {file.size:,}.")
    written = np.flatnonzero(offsets | sizes)  # A sparse file leaves both at zero.
    listing = partial(Listing, [file], written, offsets[written], sizes[written])
    codecs = _codecs(name, model, dtype, block[2])
    return BlockArray(
        name, shape, dtype, block, codecs, listing, fill=model.nodata, short_edges=True
    )


def _codecs(name: str, page: Any, dtype: np.dtype[Any], width: int) -> tuple[Codec, ...]:
    codecs = []
    if page.compression not in (_NONE, *_COMPRESSIONS):
        raise _refused(name, f"the compression {_label(page.compression)}")
    if page.predictor != _NONE:
        if page.predictor not in _PREDICTORS:
            raise _refused(name, f"the predictor {_label(page.predictor)}")
        codecs.append(Codec(_PREDICTORS[page.predictor], dtype=dtype.str, row=(width, 1)))
    if page.compression != _NONE:
        codecs.append(Codec(_COMPRESSIONS[page.compression]))
    return tuple(codecs)


def _label(code: Any) -> str:
    return str(getattr(code, "name", code))


def _refused(name: str, variant: str) -> DataError:
    return DataError(
        f"{name} is a TIFF with {variant}, which framefeed does not decode. Pass the array from "
        "tifffile.imread, or save that again with tifffile.imwrite."
    )
