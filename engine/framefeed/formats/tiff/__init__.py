"""TIFF images and stacks. `#n` picks one of several stacks, from 0 and without thumbnails.

tifffile parses the file, and is not asked for pixels. In its words, a file has *pages*, which it
groups into *series* by the *description* on the first, and a *keyframe* is the page whose tags
stand for others like it.

- `pages.py` checks that the pages are all there. `tifffile_internals.py` finds them sooner.
- `stacks.py` finds the stacks, and holds the description to the pages.
- `pixels.py` says where a stack's pixels are.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from framefeed.base.dtypes import Shape
from framefeed.base.optional import require
from framefeed.base.warn import warn
from framefeed.formats.arrays import StoredArray, damage_reported
from framefeed.formats.images import choose_image, number_images
from framefeed.formats.tiff.pages import TiffFile, require_whole
from framefeed.formats.tiff.pixels import describe_stack
from framefeed.formats.tiff.stacks import list_stacks
from framefeed.storage.file import File

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def recognises(path: str, head: bytes) -> bool:
    """Return whether the file starts as a TIFF or a BigTIFF, in either byte order."""
    return head.startswith(_SIGNATURES)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """Describe the stack that `member` numbers, or else the only one."""
    file = File.stat(path)
    with _open_tiff(path, file) as tiff:
        stacks = list_stacks(path, tiff)
        number, name = choose_image(path, member, (stack.shape for stack in stacks))
        stack = stacks[number]
        found = describe_stack(name, file, stack)
    if stack.planned > stack.frames:
        warn(
            f"{name} has {stack.frames:,} of the {stack.planned:,} images that its description "
            "counts. If the others are in further files, pass a glob of them all."
        )
    return found


def members(path: str) -> dict[str, Shape]:
    """Return the shape of each stack, by its number."""
    with _open_tiff(path, File.stat(path)) as tiff:
        return number_images(stack.shape for stack in list_stacks(path, tiff))


@contextmanager
def _open_tiff(path: str, file: File) -> Iterator[TiffFile]:
    """Open the file by itself, and check that it is whole. Errors within become `DataError`s.

    A description that spreads a series over several files is not followed.
    """
    tifffile = require("tifffile")
    flags = {"is_mmstack": False, "is_ndtiff": False}
    if file.size < 1 << 32 and b"+" not in file.read(2, 2):
        # Unless offsets have overflowed, tifffile need not guess where ScanImage's pages are.
        flags["is_scanimage"] = False
    with (
        # tifffile has no one error for bad content.
        damage_reported(f"{path} is a truncated or damaged TIFF file", Exception),
        file.open() as stream,
        tifffile.TiffFile(stream, **flags) as tiff,
    ):
        if len(set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or ""))) > 1:
            tiff.is_ome = False
        require_whole(path, tiff)
        yield tiff
