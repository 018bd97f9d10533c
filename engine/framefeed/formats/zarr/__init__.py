"""Zarr arrays of versions 2 and 3, OME-Zarr and HyperSpy's zspy, in a folder or a zip archive.

The zarr package is not used. A hierarchy is a tree of files, each with a *key*: its path from the
root (`trees.py`). This module finds the array that a path means.

- `metadata.py` parses its JSON, and `attributes.py` says how it is packed and what a frame is.
- `ome.py` reads which arrays are the levels of an image.
- `keys.py` tells which files are its blocks, and `files.py` finds them.
- `blocks.py` lists the blocks in those files. `unlisted.py` stands in where they are too many.
"""

import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats import zips
from framefeed.formats.arrays import StoredArray
from framefeed.formats.blocks.array import BlockArray
from framefeed.formats.members import choose_member
from framefeed.formats.wildcards import MemberMatch, match_members, without_coordinates
from framefeed.formats.zarr.attributes import (
    array_attributes,
    coordinate_keys,
    is_hyperspy_signal,
    leaves_out_zeros,
    stored_packing,
    with_hyperspy_axes,
)
from framefeed.formats.zarr.blocks import block_lister
from framefeed.formats.zarr.files import ArrayFolder
from framefeed.formats.zarr.metadata import (
    numeric_shape,
    parse_metadata,
    parse_shape,
    require_plain_group,
)
from framefeed.formats.zarr.ome import level_keys, listed_names, ome_entries
from framefeed.formats.zarr.trees import METADATA_NAMES, ZarrTree, ZipTree, open_tree
from framefeed.storage import paths
from framefeed.storage.file import File
from framefeed.storage.urls import is_http

_MOST_DEPTH = 32
_NPZ_HEAD = re.compile(rb"PK\x03\x04.{26}[^\0]{0,200}?\.npy", re.DOTALL)
_UNWRITTEN_ADVICE = (
    "If its absent blocks hold zeros, pass the array from zarr.open_array, or give it a fill_value."
)


class _ArrayDocument(NamedTuple):
    """An array's metadata, as the JSON has it, and the file that it was read from."""

    entries: dict[str, Any]
    file: File


def recognises(path: str, head: bytes) -> bool:
    """Return whether this is a zip archive with Zarr's metadata in it.

    One whose first member is an .npy file is left to npz, without reading its directory.
    """
    if zips.is_zip(head) and not _NPZ_HEAD.match(head):
        with suppress(DataError):
            keys = ZipTree(File.stat(path)).entries
            return any(posixpath.basename(key) in METADATA_NAMES for key in keys)
    return False


def recognises_folder(path: str) -> bool:
    """Return whether the folder has the metadata of a Zarr array or group."""
    # An HTTP server may refuse a name that is missing.
    look = paths.is_readable if is_http(path) else paths.is_file
    return any(look(paths.inside(path, name)) for name in METADATA_NAMES)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """Describe the array at `member`, or else the only signal, image or array below that group."""
    with paths.storage_session():  # So that one listing answers for all the files in a bucket.
        tree = open_tree(path)
        key = (member or "").strip("/")
        if _array_at(tree, key) is None:
            key = _choose_array(path, tree, key)
        return [_describe(tree, key, f"{path}#{key}" if key else path)]


def _choose_array(path: str, tree: ZarrTree, key: str) -> str:
    """Return the key of the only signal, image or array below `key`, at which there is no array."""
    if key and _array_at(tree, ""):
        raise DataError(f"{path} is one Zarr array, so it has no member {key!r}.")
    if group := tree.find_if_file(posixpath.join(key, "zarr.json")):
        require_plain_group(group.read_json(), group.file.name)
    if shapes := dict(_data_below(path, tree, key)):
        signals = {inner: shapes[inner] for inner in shapes if is_hyperspy_signal(tree, inner)}
        choices = signals or shapes
        return choose_member(path, None, choices, _coordinates(tree, list(choices)))
    if not tree.can_list and not tree.children(""):
        raise DataError(
            f"{path} has no array at {key or '/'!r}, and no consolidated metadata. Plain HTTP has "
            f'no listing, so name an array by its whole key, as in "{path}#group/array".'
        )
    shapes = members(path)
    return choose_member(path, key, shapes, _coordinates(tree, list(shapes)))


def _data_below(path: str, tree: ZarrTree, key: str) -> list[tuple[str, Shape]]:
    """Do as `_arrays_below`, but of an OME-Zarr image give only its finest level, and no labels."""
    if document := _array_at(tree, key):
        shape = numeric_shape(document.entries)
        return [(key, shape)] if shape else []
    if key.count("/") >= _MOST_DEPTH:
        return []
    entries = ome_entries(tree, key)
    if finest := _finest_level(path, tree, level_keys(key, entries)):
        return [finest]
    names = tree.children(key) or listed_names(tree, key, entries)
    found = tree.map(lambda name: _data_below(path, tree, posixpath.join(key, name)), names)
    return list(chain.from_iterable(found))


def _finest_level(path: str, tree: ZarrTree, levels: list[str]) -> tuple[str, Shape] | None:
    """Return the key and shape of the largest of an image's levels, whichever is listed first.

    None means that there are no levels, or that they are groups, as in other kinds of pyramid.
    """
    if not levels:
        return None
    documents = tree.map(lambda level: _array_at(tree, level), levels)
    if documents[0] is None:
        if tree.find_first(levels[0], METADATA_NAMES):
            return None
        raise DataError(
            f"{path} lacks {levels[0]!r}, the finest level of its OME-Zarr image. Copy it again, "
            "or name a coarser level after a #."
        )
    shapes = {
        level: parse_shape(document.entries, f"{path}#{level}")
        for level, document in zip(levels, documents, strict=True)
        if document is not None
    }
    return max(shapes.items(), key=lambda item: math.prod(item[1]))


def _coordinates(tree: ZarrTree, keys: list[str]) -> set[str]:
    """Return the keys of what xarray has marked as coordinates, among or by these arrays."""

    def named_by(key: str) -> set[str]:
        document = _array_at(tree, key)
        return coordinate_keys(tree, key, document.entries) if document else set()

    return set(chain.from_iterable(tree.map(named_by, keys))) if len(keys) > 1 else set()


def matching_members(path: str, pattern: str) -> list[MemberMatch]:
    """Return the arrays and groups that a pattern matches. Links are followed."""
    tree = open_tree(path)

    def names_in(key: str) -> list[str]:
        return [] if _array_at(tree, key) else tree.children_and_links(key)

    found = match_members(path, pattern, lambda keys: tree.map(names_in, keys))
    return without_coordinates(found, _coordinates(tree, [match.key for match in found]))


def members(path: str) -> dict[str, Shape]:
    """Return the shape of each array of numbers below the root, by its key."""
    return {key: shape for key, shape in _arrays_below(open_tree(path), "") if key}


def _arrays_below(tree: ZarrTree, key: str) -> Iterator[tuple[str, Shape]]:
    """Yield the key and shape of each array of numbers at or below `key`.

    The folder of an array, with all its blocks, is not entered.
    """
    if document := _array_at(tree, key):
        if shape := numeric_shape(document.entries):
            yield key, shape
    elif key.count("/") < _MOST_DEPTH:
        inner = [posixpath.join(key, name) for name in tree.children(key)]
        found = tree.map(lambda child: list(_arrays_below(tree, child)), inner)
        yield from chain.from_iterable(found)


def _array_at(tree: ZarrTree, key: str) -> _ArrayDocument | None:
    """Read the metadata of the array at `key`; None if a group or nothing is there."""
    found = tree.find_first(key, METADATA_NAMES)
    if found is None or found[0] == ".zgroup":
        return None
    _, extent = found
    entries = extent.read_json()
    return None if entries.get("node_type") == "group" else _ArrayDocument(entries, extent.file)


def _describe(tree: ZarrTree, key: str, name: str) -> StoredArray:
    """Describe the array that is known to be at `key`."""
    document = _array_at(tree, key)
    assert document is not None
    metadata = parse_metadata(document.entries, name)
    attributes = array_attributes(tree, key, document.entries)
    packing = stored_packing(name, tree, key, attributes, metadata)
    has_fill = metadata.fill is not None or leaves_out_zeros(document.entries, attributes)
    kept_tree = tree.for_later(document.file)
    folder = ArrayFolder(name, kept_tree, key, metadata.naming, metadata.file_grid, document.file)
    blocks = BlockArray(
        name,
        metadata.shape,
        metadata.dtype,
        block=metadata.block,
        codecs=metadata.codecs,
        list_blocks=block_lister(folder, metadata),
        order=metadata.order,
        fill=0 if metadata.fill is None else metadata.fill,
        unwritten_advice="" if has_fill else _UNWRITTEN_ADVICE,
    )
    array = StoredArray(name, metadata.shape, metadata.dtype, blocks, packing=packing)
    return with_hyperspy_axes(array, tree, key) if is_hyperspy_signal(tree, key) else array
