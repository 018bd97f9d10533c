"""The one use of a private name of tifffile: the list of the pages that it has found so far.

tifffile follows the links from page to page in Python, which for a plain stack takes a quarter as
long as reading all its pixels. Without the name, it still does.
"""

import struct
from typing import Any

import numpy as np

_MOST_SPACING = 4096  # Pages that lie further apart have pixels between them, which are not read.
_MOST_PAGES = 1 << 12  # In one read.


def skip_even_pages(tiff: Any) -> None:
    """Follow the links of pages that lie at even steps from the second on, all at once.

    Writers leave them so behind pixels that lie end to end. Each link is checked, so tifffile gets
    the pages that it would have found, and goes on from the last.
    """
    found = getattr(tiff.pages, "_offsets", None)
    if not isinstance(found, list) or len(found) != 1:
        return
    try:
        tiff.pages[2]
    except IndexError:
        return
    handle, variant, spacing = tiff.filehandle, tiff.tiff, found[2] - found[1]
    handle.seek(found[1])
    (tags,) = struct.unpack(variant.tagnoformat, handle.read(variant.tagnosize))
    link_at = variant.tagnosize + tags * variant.tagsize
    if not link_at + variant.offsetsize <= spacing <= _MOST_SPACING:
        return
    formats = [variant.tagnoformat, variant.offsetformat]
    page = np.dtype(
        {
            "names": ["tags", "link"],
            "formats": formats,
            "offsets": [0, link_at],
            "itemsize": spacing,
        }
    )
    while True:
        handle.seek(found[-1])
        stored = handle.read(_MOST_PAGES * spacing)
        pages = np.frombuffer(stored, page, len(stored) // spacing)
        following = found[-1] + spacing * np.arange(1, len(pages) + 1)
        is_even = (pages["tags"] == tags) & (pages["link"] == following) & (following < handle.size)
        count = int(np.logical_and.accumulate(is_even).sum())
        found += following[:count].tolist()
        if count < _MOST_PAGES:
            return
