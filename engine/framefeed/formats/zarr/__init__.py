"""Zarr arrays of versions 2 and 3, and HyperSpy's zspy, in a folder or in a zip archive."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from framefeed.base.dtypes import Shape
from framefeed.base.errors import DataError
from framefeed.formats import zips
from framefeed.formats.arrays import StoredArray, choose_member
from framefeed.formats.blocks import BlockArray
from framefeed.formats.images import hyperspy_frame
from framefeed.formats.zarr.blocks import list_blocks
from framefeed.formats.zarr.metadata import numeric_shape, parse
from framefeed.formats.zarr.trees import METADATA_NAMES, Archive, Content, Folder, Tree, each_in
from framefeed.read import paths
from framefeed.read.stores import File

_MOST_JSON_BYTES = 1 << 24
_MOST_DEPTH = 32
_NPZ_START = re.compile(rb"PK\x03\x04.{26}[^\0]{0,200}?\.npy", re.DOTALL)
_HYPERSPY_SIGNAL = re.compile("(.*/)?Experiments/[^/]+/data")


def recognises(path: str, lead: bytes) -> bool:
    if zips.is_zip(lead) and not _NPZ_START.match(lead):
        with suppress(DataError):
            keys = Archive(File.at(path)).entries
            return any(posixpath.basename(key) in METADATA_NAMES for key in keys)
    return False


def recognises_folder(path: str) -> bool:
    return any(paths.is_file(posixpath.join(path, name)) for name in METADATA_NAMES)


def arrays(path: str, member: str | None) -> list[StoredArray]:
    """The array at `member`, or else the only signal, or the only array, below that group."""
    tree, key = _tree(path), (member or "").strip("/")
    if _array_at(tree, key) is None:
        shapes = dict(_arrays_below(tree, key))
        signals = [inner for inner in shapes if _HYPERSPY_SIGNAL.fullmatch(inner)]
        if shapes:
            key = choose_member(path, None, signals or shapes)
        elif _array_at(tree, ""):
            raise DataError(f"{path} is one Zarr array, so it has no member {member!r}.")
        else:
            key = choose_member(path, key, members(path))
    return [_described(tree, key, f"{path}#{key}" if key else path)]


def members(path: str) -> dict[str, Shape]:
    return {key: shape for key, shape in _arrays_below(_tree(path), "") if key}


def _tree(path: str) -> Tree:
    return Folder(paths.absolute(path)) if paths.is_folder(path) else Archive(File.at(path))


def _arrays_below(tree: Tree, key: str) -> Iterator[tuple[str, Shape]]:
    """The arrays of numbers. The folder of an array, with all its blocks, is not entered."""
    if found := _array_at(tree, key):
        if shape := numeric_shape(found[1]):
            yield key, shape
    elif key.count("/") < _MOST_DEPTH:
        inner = [posixpath.join(key, name) for name in tree.groups_in(key)]
        yield from chain(*each_in(tree, lambda group: list(_arrays_below(tree, group)), inner))


def _array_at(tree: Tree, key: str) -> tuple[Content, dict[str, Any]] | None:
    """The metadata at `key`, unless it is a group or absent."""
    if content := tree.content(posixpath.join(key, "zarr.json")):
        document = _json(content)
        return None if document.get("node_type") == "group" else (content, document)
    content = tree.content(posixpath.join(key, ".zarray"))
    return content and (content, _json(content))


def _json(content: Content) -> dict[str, Any]:
    try:
        if content.size > _MOST_JSON_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_JSON_BYTES:,} bytes")
        if not isinstance(document := json.loads(content.read(0, content.size)), dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise DataError(f"{content.file.name} has damaged Zarr metadata: {error}.") from None
    return document


def _described(tree: Tree, key: str, name: str) -> StoredArray:
    found = _array_at(tree, key)
    assert found is not None
    content, metadata = found[0], parse(found[1], name)
    shape, dtype, block, codecs, order, fill, *_ = metadata
    listing = partial(list_blocks, replace(tree), key, metadata, content.file)
    blocks = BlockArray(name, shape, dtype, block, codecs, listing, order, fill)
    array = StoredArray(name, shape, dtype, blocks)
    return _with_axes(array, tree, key) if _HYPERSPY_SIGNAL.fullmatch(key) else array


def _with_axes(array: StoredArray, tree: Tree, key: str) -> StoredArray:
    groups = [f"{posixpath.dirname(key)}/axis-{axis}" for axis in range(len(array.shape))]
    counting = each_in(tree, lambda group: _attributes(tree, group).get("navigate"), groups)
    if not all(isinstance(flag, bool) for flag in counting):
        return array
    frame_ndim, frames_last = hyperspy_frame(list(map(bool, counting)))
    return array._replace(frame_ndim=frame_ndim, frames_last=frames_last)


def _attributes(tree: Tree, key: str) -> dict[str, Any]:
    if content := tree.content(f"{key}/.zattrs"):
        return _json(content)
    content = tree.content(f"{key}/zarr.json")
    attributes = content and _json(content).get("attributes")
    return attributes if isinstance(attributes, dict) else {}
