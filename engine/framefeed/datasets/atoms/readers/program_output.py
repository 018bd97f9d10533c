"""What the readers of VASP's, LAMMPS's and Quantum ESPRESSO's output share.

Each cuts its file into steps, and hands ASE the text of one step at a time. ASE's readers would
hold a whole run in memory, and take a file that is cut short for a shorter one. Given only text and
the name of its format, ASE also opens no other file, and guesses no format.
"""

import codecs
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from framefeed.base.errors import DataError
from framefeed.base.optional import require
from framefeed.datasets.atoms.readers.ase_atoms import Atoms, atoms_tables
from framefeed.datasets.atoms.readers.compression import decompressed
from framefeed.datasets.atoms.table import FrameTable
from framefeed.formats.arrays import damage_reported
from framefeed.storage.file import File

COMPRESSION = r"(\.(gz|bz2|xz))?"
"""The pattern of the suffix that any of these files may have last."""
_DAMAGE = zlib.error, lzma.LZMAError
_HEAD_BYTES = 8192  # A job's own messages may come first.


class _Text(io.StringIO):
    """Text for ASE, which looks for other files in the folder of its name. This has no folder."""

    name = f"{os.devnull}/text"


def text_head(path: str) -> bytes:
    """Return the start of a file's text, as far as that can be decompressed."""
    head = b""
    with File.stat(path).open() as file, suppress(DataError), damage_reported(path, *_DAMAGE):
        text = decompressed(cast(io.BufferedReader, file))
        while piece := text.read1(_HEAD_BYTES - len(head)):
            head += piece
    return head.removeprefix(codecs.BOM_UTF8)


@contextmanager
def open_text(path: str, name: str) -> Iterator[tuple[io.TextIOWrapper, io.BufferedReader]]:
    """Give the text of a local file that may be compressed, and the file itself."""
    with (
        open(path, "rb") as file,
        damage_reported(f"{name} is cut short or damaged", *_DAMAGE),
        io.TextIOWrapper(cast(BinaryIO, decompressed(file)), "utf-8-sig", "replace") as text,
    ):
        yield text, file


def output_tables(
    frames: Callable[[io.TextIOWrapper], Iterator[Atoms]], path: str, name: str
) -> Iterator[FrameTable]:
    """Yield the tables of the `frames` that are found in a file's text. There must be some."""
    require("ase.io")
    table = None
    with open_text(path, name) as (text, file):
        for table in atoms_tables(frames(text), name):
            yield table._replace(progress=file.tell() / os.path.getsize(path))
    if table is None:
        raise DataError(f"{name} holds no finished step. Remove it, or list the other files.")


def read_step(text: str, ase_format: str, name: str, where: str, **options: bool) -> Atoms:
    """Return the last frame of a text, as ASE's reader of this name gives it."""
    read = require("ase.io").read
    with damage_reported(f"{name} is damaged in {where}, which ASE cannot read", Exception):
        return read(_Text(text), -1, format=ase_format, parallel=False, **options)


def unfinished_step(name: str, first: int, last: int) -> DataError:
    """Return the error for a step that has these lines, counted from 1, and does not end."""
    remedy = f"To use the steps before it, delete those lines, as sed {first},{last}d does."
    if first == 1:
        remedy = "It is the first, so remove the file, or list the other files."
    return DataError(
        f"{name} is cut short: the step in lines {first} to {last} does not end, as when its job "
        f"was killed or is still running. {remedy}"
    )
