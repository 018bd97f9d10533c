"""`framefeed cache`: the entries that atomistic files have been parsed into."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import framefeed as ff
from framefeed.cli.arguments import Json
from framefeed.cli.output import amount, say, say_json, show, table
from framefeed.loading.internal import atom_cache, inspection, paths

Folder = Annotated[
    Path | None,
    typer.Option(
        "--cache", metavar="DIR", help="Left out: FRAMEFEED_CACHE, or the user's cache directory."
    ),
]


def list_entries(cache: Folder = None, as_json: Json = False) -> int:
    """Show each entry's source, size and state."""
    folder, entries = atom_cache.folder_of(cache), list(map(_described, atom_cache.entries(cache)))
    lines = [f"{folder}: {_total(entries)}"]
    if entries:
        lines += ["", *table([("source", "format", "frames", "size", ""), *map(_row, entries)])]
    show({"folder": str(folder), "entries": entries}, lines, as_json)
    return 0


def clear(
    sources: Annotated[
        list[str] | None, typer.Argument(help="Only the entries of these files or directories.")
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Only those that will not be used again.")
    ] = False,
    cache: Folder = None,
    as_json: Json = False,
) -> int:
    """Delete entries. A job that is reading one stops with an error."""
    removed: list[dict[str, Any]] = []
    busy: list[dict[str, Any]] = []
    for entry in list(atom_cache.entries(cache)):
        named = not sources or any(_is_within(entry.source, source) for source in sources)
        if named and (not stale or entry.is_stale()):
            described = _described(entry)
            (removed if atom_cache.clear(entry) else busy).append(described)
    lines = [f"Removed {_total(removed)}.", *(f"Left {e['folder']}: being built." for e in busy)]
    show({"removed": removed, "being_built": busy}, lines, as_json)
    return 0


def build(
    sources: Annotated[list[str], typer.Argument(help="Files, globs, directories or addresses.")],
    cache: Folder = None,
    as_json: Json = False,
) -> int:
    """Parse files ahead of a job."""
    built = []
    # One by one, so that their units may differ.
    for source in (path for given in sources for path in inspection.atom_paths(given)):
        built.append({"source": source, "frames": len(ff.open_atoms(source, cache=cache))})
        if not as_json:
            say(f"{source}: {built[-1]['frames']:,} frames are ready.")
    if as_json:
        say_json({"folder": str(atom_cache.folder_of(cache)), "built": built})
    return 0


def _is_within(source: str | None, place: str) -> bool:
    if source is None:
        return False
    source, place = (os.path.realpath(p) if paths.is_local(p) else p for p in (source, place))
    return f"{source}/".startswith(f"{place.rstrip('/')}/")


def _described(entry: atom_cache.Entry) -> dict[str, Any]:
    state = "incomplete" if entry.source is None else "stale" if entry.is_stale() else "ready"
    about = {"source": entry.source, "format": entry.format, "frames": entry.frames}
    return {"folder": str(entry.folder), **about, "bytes": entry.nbytes, "state": state}


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    frames = "" if entry["frames"] is None else f"{entry['frames']:,}"
    source = entry["source"] or os.path.basename(entry["folder"])
    return source, entry["format"] or "", frames, amount(entry["bytes"]), entry["state"]


def _total(entries: Sequence[dict[str, Any]]) -> str:
    size = amount(sum(entry["bytes"] for entry in entries))
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {size}"
