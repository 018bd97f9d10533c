"""Where a stack's pixels are: in plain extents, or else in strips and tiles, read as blocks."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.arrays import StoredArray, require_shape
from framefeed.formats.blocks.array import BlockArray, BlockListing, block_grid
from framefeed.formats.blocks.codecs import Codec, CodecName
from framefeed.formats.images import describe_images
from framefeed.formats.tiff.pages import Page, image_shape, planes
from framefeed.formats.tiff.stacks import ImageStack
from framefeed.storage.file import File

_PACKBITS = 32773
_NONE = 1  # As a compression or a predictor.
_COMPRESSIONS: dict[int, CodecName] = {
    5: "lzw",
    8: "zlib",
    32946: "zlib",
    _PACKBITS: "packbits",
    34926: "zstd",
    50000: "zstd",
}
_PREDICTORS: dict[int, CodecName] = {2: "delta", 3: "float delta"}


def describe_stack(name: str, file: File, stack: ImageStack) -> list[StoredArray]:
    """Describe a stack: as one array if its pixels lie together, and otherwise page by page."""
    first = stack.pages[0].keyframe
    _refuse_colour(name, first)
    if stack.is_contiguous:
        dtype = _pixel_dtype(name, first)
        return [describe_images(name, stack.shape, dtype, file, int(first.dataoffsets[0]))]
    found = []
    for _, alike in itertools.groupby(stack.pages, lambda page: page.keyframe.hash):
        found += _describe_pages(name, file, list(alike))
    if len(found) == 1 and found[0].is_contiguous:
        return [describe_images(name, stack.shape, found[0].dtype, file, found[0].offset)]
    return [array._replace(scan_shape=stack.shape[:-2], whole_shape=stack.shape) for array in found]


def _refuse_colour(name: str, page: Page) -> None:
    """Raise for colour images, but not for frames that only seem to be.

    Given an array of three or four frames, tifffile stores them as the colour planes of one page.
    """
    if page.samplesperpixel > 1 and (page.shaped[-1] > 1 or not page.is_shaped):
        raise DataError(
            f"{name} holds colour images, of {page.samplesperpixel} samples a pixel, which "
            "framefeed does not decode. Pass the array from tifffile.imread, with frame_ndim=3."
        )


def _pixel_dtype(name: str, page: Page) -> np.dtype[Any]:
    """Return the type of a page's pixels, in the file's byte order. Packed bits are refused."""
    if page.dtype is None or page.bitspersample != 8 * page.dtype.itemsize:
        raise _unsupported(name, f"pixels of {page.bitspersample} bits")
    if page.fillorder != 1:
        raise _unsupported(name, "its bits in reverse (FillOrder 2)")
    return np.dtype(f"{page.parent.byteorder}{page.dtype.char}")


def _describe_pages(name: str, file: File, pages: list[Page]) -> list[StoredArray]:
    """Describe pages that are encoded alike: an array for each even stretch, or one of blocks."""
    keyframe = pages[0].keyframe
    dtype = _pixel_dtype(name, keyframe)
    image = image_shape(keyframe)
    if keyframe.is_contiguous and all(_is_one_extent(page, keyframe.nbytes) for page in pages):
        offsets = [int(page.dataoffsets[0]) for page in pages]
        stretches = list(_even_stretches(offsets, keyframe.nbytes))
        # A gap follows each image, so there can be none between pages of several.
        if planes(keyframe) == 1 or not any(gap for _, _, gap in stretches):
            return [
                describe_images(name, (count * planes(keyframe), *image), dtype, file, offset, gap)
                for offset, count, gap in stretches
            ]
    shape = (len(pages) * planes(keyframe), *image)
    require_shape(name, shape)
    blocks = _describe_blocks(name, file, pages, shape, dtype)
    return [StoredArray(name, shape, dtype, blocks, frame_ndim=2)]


def _is_one_extent(page: Page, nbytes: int) -> bool:
    """Return whether a page's strips follow each other in the file, and hold `nbytes` or more."""
    starts, sizes = page.dataoffsets, page.databytecounts
    adjoin = all(a + size == b for a, size, b in zip(starts, sizes, starts[1:], strict=False))
    return adjoin and starts[0] > 0 and sum(sizes) >= nbytes


def _even_stretches(offsets: list[int], nbytes: int) -> Iterator[tuple[int, int, int]]:
    """Yield the first offset, the count and the gap of each stretch of evenly spaced pages."""
    first, count, gap = offsets[0], 1, 0
    for previous, offset in itertools.pairwise(offsets):
        space = offset - previous - nbytes
        if space >= 0 and (count == 1 or space == gap):
            count += 1
            gap = space
        else:
            yield first, count, gap
            first, count, gap = offset, 1, 0
    yield first, count, gap


def _describe_blocks(
    name: str, file: File, pages: list[Page], shape: Shape, dtype: np.dtype[Any]
) -> BlockArray:
    """Describe the pages' strips or tiles as the blocks of an array with this shape."""
    keyframe = pages[0].keyframe
    if keyframe.tiledepth > 1:
        raise _unsupported(name, "tiles of three axes")
    if keyframe.is_tiled:
        block = (1, int(keyframe.tilelength), int(keyframe.tilewidth))
    else:
        block = (1, min(int(keyframe.rowsperstrip), shape[1]), shape[2])
    offsets = np.array([offset for page in pages for offset in page.dataoffsets], np.uint64)
    sizes = np.array([size for page in pages for size in page.databytecounts], np.uint64)
    needed = math.prod(block_grid(shape, block))
    if len(offsets) != needed or len(sizes) != needed:
        raise DataError(f"{name} lists {len(sizes):,} strips or tiles, but needs {needed:,}.")
    end = int((offsets + sizes).max())
    if end > file.size:
        raise DataError(f"{name} is truncated: it needs {end:,} bytes, but has {file.size:,}.")
    written = np.flatnonzero(offsets | sizes)  # A sparse file leaves both at zero.
    if len(written) < needed and not (keyframe.is_tiled or "GDAL_NODATA" in keyframe.tags):
        raise DataError(
            f"{name} is unfinished: {needed - len(written):,} of its {needed:,} strips were never "
            "written. If they stand for zeros, pass the array from tifffile.imread."
        )
    list_blocks = partial(BlockListing, [file], written, offsets[written], sizes[written])
    codecs = _page_codecs(name, keyframe, dtype, block_width=block[2])
    return BlockArray(
        name, shape, dtype, block, codecs, list_blocks, fill=keyframe.nodata, short_edges=True
    )


def _page_codecs(
    name: str, page: Page, dtype: np.dtype[Any], block_width: int
) -> tuple[Codec, ...]:
    """Return a page's predictor and compression, as far as it has them."""
    codecs = []
    if page.compression not in (_NONE, *_COMPRESSIONS):
        raise _unsupported(name, f"the compression {_code_name(page.compression)}")
    if _has_predictor(name, page):
        if page.predictor not in _PREDICTORS:
            raise _unsupported(name, f"the predictor {_code_name(page.predictor)}")
        codecs.append(Codec(_PREDICTORS[page.predictor], dtype=dtype.str, row=(block_width, 1)))
    if page.compression != _NONE:
        codecs.append(Codec(_COMPRESSIONS[page.compression]))
    return tuple(codecs)


def _has_predictor(name: str, page: Page) -> bool:
    """Return whether a page's pixels are stored as differences.

    In libtiff, a predictor is part of some codecs, and its tag means nothing with the others. With
    PackBits tifffile does apply it, and its files have the pixels after their page.
    """
    if _NONE in (page.predictor, page.compression):
        return False
    if page.compression == _PACKBITS:
        first = page.parent.pages.first
        is_tifffiles = first.software.startswith("tifffile") or first.is_shaped
        if not (is_tifffiles and page.offset < max(page.dataoffsets)):
            raise DataError(
                f"{name} has a predictor with PackBits, which libtiff ignores and tifffile "
                "applies. Pass the array from the library that wrote it, or save it with deflate."
            )
    return True


def _code_name(code: int) -> str:
    """Return the name of one of tifffile's enums, or the number where it knows none."""
    return str(getattr(code, "name", code))


def _unsupported(name: str, variant: str) -> DataError:
    """Return the refusal of a variant of TIFF, with the way round it."""
    return DataError(
        f"{name} is a TIFF with {variant}, which framefeed does not decode. Pass the array from "
        "tifffile.imread, or save that again with tifffile.imwrite."
    )
