"""A TIFF's chain of pages: whether it is whole, and what each page really says.

Each page links to the next, and the last link is zero. tifffile stops at a bad link or page without
an error, and gives the pages before it.
"""

import math
import re
import struct
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats.tiff.tifffile_internals import skip_even_pages

# tifffile's classes. It is optional, and imported on use.
TiffFile: TypeAlias = Any
Page: TypeAlias = Any

PADDING_BYTES = 16
"""The most that writers add to align what comes next."""
_PAGES_UNCHECKED = 2048
_BLANK_BYTES = 4096
_DESCRIPTION_TAG = 270
_STATED_SHAPE = re.compile(r'(?:"shape":\s*\[|^shape=\()([\d\s,]*)')
# The tags that say how pixels are stored: sizes, type, codecs, and the shape of a strip or tile.
_LAYOUT_TAGS = (256, 257, 258, 259, 266, 277, 278, 284, 317, 322, 323, 339)


def require_whole(path: str, tiff: TiffFile) -> None:
    """Raise unless the pages lead to a last one, which was written to its end."""
    if not tiff.pages:
        raise DataError(f"{path} is truncated, or holds no images.")
    skip_even_pages(tiff)
    _refuse_circular_pages(path, tiff)
    if tiff.is_scanimage and not tiff.is_bigtiff:
        return  # Its links have overflowed, and tifffile finds the pages by their spacing.
    handle, variant = tiff.filehandle, tiff.tiff
    handle.seek(tiff.pages.next_page_offset)
    link = handle.read(variant.offsetsize)
    if link != bytes(variant.offsetsize):
        is_cut = len(link) < variant.offsetsize
        is_cut = is_cut or struct.unpack(variant.offsetformat, link)[0] >= handle.size
        # ImageJ puts all pixels before the second page, and reads them without the later pages.
        if not (is_cut and tiff.is_imagej and _has_all_imagej_pixels(tiff)):
            raise ends_early(path, len(tiff.pages))
        return
    last = full_page(tiff, len(tiff.pages) - 1)
    if not last.shape or not last.dataoffsets or _begins_blank_end(last):
        raise ends_early(path, len(tiff.pages) - 1)


def _begins_blank_end(last: Page) -> bool:
    """Return whether the page is last only because the file is zeros from some point in it on.

    A copy that was given its size and then stopped is so. Zeros that are no more than padding leave
    no room for another image, either after the page or between its pixels and it.
    """
    handle, link = last.parent.filehandle, last.parent.pages.next_page_offset
    if handle.size - link <= 2 * PADDING_BYTES or (rest := bytes_after(last)) <= PADDING_BYTES:
        return False
    if not any(last.dataoffsets):
        return True
    handle.seek(link)
    if any(handle.read(_BLANK_BYTES)):
        return False
    stored = sum(last.databytecounts)
    return bool(max(rest, last.offset - last.dataoffsets[0] - stored) >= stored)


def _refuse_circular_pages(path: str, tiff: TiffFile) -> None:
    """Raise if the pages lead to each other in a circle.

    tifffile would follow a circle of over 100 pages until memory ran out. Pages usually lie in
    order, and in a circle they cannot, so only a few need a look.
    """
    pages = tiff.pages
    count = _PAGES_UNCHECKED
    with suppress(IndexError):  # The last page was reached.
        while True:
            if pages[count].offset <= pages[count // 2].offset:
                if len({pages[number].offset for number in range(count)}) < count:
                    raise DataError(f"{path} is damaged: its pages lead to each other in a circle.")
            count *= 2


def _has_all_imagej_pixels(tiff: TiffFile) -> bool:
    """Return whether the images that ImageJ counts lie end to end, before any second page."""
    first = tiff.pages.first
    images = stated_count(tiff) // planes(first)
    return images > 1 and lie_together(first, images)


def ends_early(path: str, pages: int) -> DataError:
    """Return the error for a file that has only this many whole pages."""
    return DataError(
        f"{path} is truncated or damaged: it breaks off after {pages:,} of its pages. Copy or save "
        "it again."
    )


def stated_count(tiff: TiffFile) -> int:
    """Return the images that a description by tifffile or ImageJ counts, or 0 if there is none."""
    first = tiff.pages.first
    if stated := _STATED_SHAPE.search(first.shaped_description or ""):
        shape = tuple(map(int, re.findall(r"\d+", stated[1])))
        return math.prod(shape[:-2]) if shape[-2:] == image_shape(first) else 0
    count = (tiff.imagej_metadata or {}).get("images", 0) if tiff.is_imagej else 0
    return count if isinstance(count, int) else 0


def full_page(tiff: TiffFile, number: int) -> Page:
    """Return a page with all of its own tags, which are parsed only once."""
    return tiff.pages.get(number, cache=True, aspage=True)


def image_shape(page: Page) -> Shape:
    """Return a page's rows and columns."""
    return int(page.keyframe.imagelength), int(page.keyframe.imagewidth)


def planes(page: Page) -> int:
    """Return the images on one page: its planes of samples, times its depth."""
    return int(math.prod(page.keyframe.shaped[:2]))


def lie_together(first: Page, count: int) -> bool:
    """Return whether `count` pages' worth of plain pixels lie end to end, from those of `first`.

    They do if no page lies among them, and the pages that follow point to their shares. A large
    stack may have no such pages. Only the second and the last are looked at.
    """
    if not first.is_contiguous or 0 < sum(first.databytecounts) < first.nbytes:
        return False
    tiff, start = first.parent, first.dataoffsets[0]
    pixels = range(start, start + count * first.nbytes)
    if not start or pixels.stop > tiff.filehandle.size or first.offset in pixels:
        return False
    own = own_pages(first, count)
    after = min(own, len(tiff.pages) - first.index - 1)
    for step in {min(1, own - 1), own - 1, after} - {0}:
        page = full_page(tiff, first.index + step)
        if step < own:
            fits = page.hash == first.hash and page.dataoffsets[0] == start + step * first.nbytes
        else:
            fits = not any(offset in pixels for offset in page.dataoffsets[:1])
        if not fits or page.offset in pixels:
            return False
    return True


def own_pages(first: Page, count: int) -> int:
    """Return how many pages stand for `count` pages' worth of pixels from those of `first` on."""
    present = min(count, len(first.parent.pages) - first.index)
    if present > 1:
        next_start = full_page(first.parent, first.index + 1).dataoffsets[:1]
        if list(next_start) != [first.dataoffsets[0] + first.nbytes]:
            return 1
    return present


def bytes_after(page: Page, pixels_end: int = 0) -> int:
    """Return the bytes of the file after all that belongs to a page, and to the first page.

    The first counts because a description that is written last is put at the file's end. One
    that is blank was never written.
    """
    tiff = page.parent
    variant, ends = tiff.tiff, [pixels_end]
    for own in (tiff.pages.first, page.aspage()):
        ends.append(own.offset + variant.tagnosize + len(own.tags) * variant.tagsize)
        tags = (tag for tag in own.tags if tag.code != _DESCRIPTION_TAG or tag.value)
        ends += (tag.valueoffset + tag.valuebytecount for tag in tags)
        ends += map(sum, zip(own.dataoffsets, own.databytecounts, strict=False))
    return int(tiff.filehandle.size - max(ends))


def with_own_tags(pages: list[Page]) -> list[Page]:
    """Return the pages, with those whose pixels are not stored as their keyframe's parsed in full.

    tifffile takes that for granted, after a look at a few of them.
    """
    handle, variant = pages[0].parent.filehandle, pages[0].parent.tiff
    codes = {struct.pack(f"{variant.byteorder}H", code) for code in _LAYOUT_TAGS}
    size = variant.tagsize

    def layout(page: Page) -> list[bytes]:
        handle.seek(page.offset)
        (count,) = struct.unpack(variant.tagnoformat, handle.read(variant.tagnosize))
        tags = handle.read(count * size)
        return [
            tags[at : at + size] for at in range(0, len(tags), size) if tags[at : at + 2] in codes
        ]

    keyframe_layout = cache(layout)

    def is_right(page: Page) -> bool:
        if page is page.keyframe or page.is_virtual:
            return True
        return layout(page) == keyframe_layout(page.keyframe)

    return [page if is_right(page) else page.aspage() for page in pages]
