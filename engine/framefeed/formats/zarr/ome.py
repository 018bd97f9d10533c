"""OME-Zarr: groups that hold one image at several resolutions, and collections of such images.

Up to version 0.4 its entries are a group's own attributes, and from 0.5 they are under `ome`.
"""

import posixpath
from itertools import takewhile
from typing import Any

from framefeed.formats.zarr.attributes import read_attributes
from framefeed.formats.zarr.trees import ZarrTree

_MOST_SERIES = 1 << 12  # A server may answer for every name.


def ome_entries(tree: ZarrTree, key: str) -> dict[str, Any]:
    """Read the attributes of a group, in which OME's entries are looked up."""
    try:
        attributes = read_attributes(tree, key)
    except PermissionError:  # A group need not have any, and some servers refuse a missing name.
        return {}
    inner = attributes.get("ome")
    return inner if isinstance(inner, dict) else attributes


def level_keys(key: str, entries: dict[str, Any]) -> list[str]:
    """Return the keys of an image's levels, which should have the finest first; or none.

    Of several pyramids of one image, the specification takes the first.
    """
    pyramids = entries.get("multiscales")
    first = pyramids[0] if isinstance(pyramids, list) and pyramids else None
    return [posixpath.join(key, path) for path in _listed_paths(first, "datasets")]


def listed_names(tree: ZarrTree, key: str, entries: dict[str, Any]) -> list[str]:
    """Return the paths in a plate, well, series or group of labels, for a tree with no listing."""
    names = (
        _listed_paths(entries.get("plate"), "wells")
        or _listed_paths(entries.get("well"), "images")
        or _listed_paths(entries, "labels")
    )
    if names or "bioformats2raw.layout" not in entries:
        return names
    if series := _listed_paths(ome_entries(tree, posixpath.join(key, "OME")), "series"):
        return series
    numbers = map(str, range(_MOST_SERIES))
    return list(takewhile(lambda name: ome_entries(tree, posixpath.join(key, name)), numbers))


def _listed_paths(entry: Any, name: str) -> list[str]:
    """Return the paths in an entry's list, whose items are paths or have one.

    The JSON may hold anything. A list that has other items, or leads out of its group, gives none.
    """
    items = entry.get(name) if isinstance(entry, dict) else None
    if not isinstance(items, list):
        return []
    paths = []
    for item in items:
        path = item.get("path") if isinstance(item, dict) else item
        if not isinstance(path, str) or "\0" in path:
            return []
        paths.append(posixpath.normpath(path.strip("/")))
    return [] if any(path.split("/")[0] in (".", "..") for path in paths) else paths
