"""TIFF images and stacks. `#n` picks one of several series, from 0 and without thumbnails."""

import itertools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.base.optional import require
from framefeed.formats.arrays import StoredArray, damage_reported
from framefeed.formats.images import choose_image, numbered, plain_images
from framefeed.formats.tiff_pages import dtype_of, image_of, page_arrays
from framefeed.read.stores import File

_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PAGES_UNCHECKED = 2048


class _Stack(NamedTuple):
    shape: Shape
    series: list[Any]
    """Of tifffile's."""


def recognises(path: str, lead: bytes) -> bool:
    return lead.startswith(_MARKS)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    file = File.at(path)
    with _opened(path, file) as tiff:
        stacks = _stacks(tiff)
        number, name = choose_image(path, member, (stack.shape for stack in stacks))
        return _described(name, file, stacks[number])


def members(path: str) -> dict[str, Shape]:
    with _opened(path, File.at(path)) as tiff:
        return numbered(stack.shape for stack in _stacks(tiff))


@contextmanager
def _opened(path: str, file: File) -> Iterator[Any]:
    """The file by itself: metadata that spreads a series over several files is not followed."""
    tifffile = require("tifffile")
    with (
        # tifffile has no one error for bad content.
        damage_reported(f"{path} is a truncated or damaged TIFF file", Exception),
        file.open() as stream,
        tifffile.TiffFile(stream, is_mmstack=False, is_ndtiff=False) as tiff,
    ):
        if len(set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or ""))) > 1:
            tiff.is_ome = False
        _require_an_end(path, tiff.pages)
        _require_whole(path, tiff)
        yield tiff


def _require_an_end(path: str, pages: Any) -> None:
    """tifffile would follow a circle of over 100 pages until memory ran out.

    Pages usually lie in order, and in a circle they cannot, so only a few need a look.
    """
    count = _PAGES_UNCHECKED
    with suppress(IndexError):  # The last page was reached.
        while True:
            if pages[count].offset <= pages[count // 2].offset:
                if len({pages[number].offset for number in range(count)}) < count:
                    raise DataError(f"{path} is damaged: its pages lead to each other in a circle.")
            count *= 2


def _require_whole(path: str, tiff: Any) -> None:
    """Of a file that is cut short, tifffile gives the pages that are left."""
    handle, layout = tiff.filehandle, tiff.tiff
    handle.seek(tiff.pages.next_page_offset)
    (following,) = struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))
    found = sum(math.prod(_shape(series)[:-2]) for series in tiff.series)
    stated = (tiff.imagej_metadata or {}).get("images", 0) if tiff.is_imagej else 0
    # A large ImageJ stack has one page, which is followed by all the other images.
    lacks_images = found < stated and tiff.series[0].kind != "imagej"
    if lacks_images or (following >= handle.size and tiff.series[0].kind != "imagej"):
        raise DataError(f"{path} is truncated: it ends after {found:,} of its images.")


def _stacks(tiff: Any) -> list[_Stack]:
    """Pages that were written one at a time are series to tifffile, but one stack if alike."""
    every = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
    stacks = [_Stack(_shape(series), [series]) for series in every]
    loose = all(s.kind == "generic" or s.size == math.prod(image_of(s.keyframe)) for s in every)
    kinds = {(series.keyframe.shape, series.dtype) for series in every}
    if len(every) > 1 and loose and len(kinds) == 1:
        frames = sum(math.prod(stack.shape[:-2]) for stack in stacks)
        return [_Stack((frames, *stacks[0].shape[-2:]), every)]
    return stacks


def _shape(series: Any) -> Shape:
    """The axes that count images, then those of a page."""
    page, shape = series.keyframe, tuple(map(int, series.shape))
    image = image_of(page)
    if shape[-2:] == image:
        return shape
    return math.prod(shape) // max(math.prod(page.shaped[2:]), 1), *image


def _described(name: str, file: File, stack: _Stack) -> list[StoredArray]:
    for series in stack.series:
        _require_grey(name, series)
    first, *others = stack.series
    if not others and first.dataoffset is not None:
        dtype = dtype_of(name, first.keyframe)
        return [plain_images(name, stack.shape, dtype, file, int(first.dataoffset))]
    pages = [page for series in stack.series for page in series]
    if any(page is None for page in pages):
        raise DataError(f"{name} lacks some of the images that its metadata lists.")
    if others:
        pages.sort(key=lambda page: page.treeindex)
    alike = itertools.groupby(pages, lambda page: page.keyframe.hash)
    found = [array for _, group in alike for array in page_arrays(name, file, list(group))]
    frames, stated = sum(array.shape[0] for array in found), math.prod(stack.shape[:-2])
    if frames != stated:
        raise DataError(f"{name} has {frames:,} images, but its metadata lists {stated:,}.")
    return [array._replace(scan_shape=stack.shape[:-2]) for array in found]


def _require_grey(name: str, series: Any) -> None:
    """Given an array of three or four frames, tifffile stores them as the planes of one page."""
    page = series.keyframe
    if page.samplesperpixel > 1 and (page.shaped[-1] > 1 or series.kind != "shaped"):
        raise DataError(
            f"{name} holds colour images, of {page.samplesperpixel} samples a pixel, which "
            "framefeed does not decode. Pass the array from tifffile.imread, with frame_ndim=3."
        )
