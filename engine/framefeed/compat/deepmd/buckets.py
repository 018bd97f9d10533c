"""Systems in buckets. DeePMD's own code cannot read them, so what needs that is refused."""

from typing import Any

from deepmd.pt.entrypoints import main as entrypoints
from deepmd.pt.utils import env

from framefeed import DataError
from framefeed.loading.internal import paths, systems_at


def install() -> None:
    stock_systems, stock_data = entrypoints.process_systems, entrypoints.get_data

    def process_systems(systems: str | list[str], patterns: list[str] | None = None) -> Any:
        if not _remote(systems):
            return stock_systems(systems, patterns=patterns)
        if patterns is not None:
            refuse(systems, "rglob_patterns cannot search it", "Put the pattern in the address")
        if env.NUM_WORKERS:
            refuse(systems, "forked workers cannot fetch it", "Set NUM_WORKERS=0")
        found = []
        for address in _listed(systems):
            if paths.is_local(address):
                found += stock_systems(address)
            else:
                found += [system.name for system in systems_at([address], [], nested=True)]
        return found

    def get_data(params: dict[str, Any], *arguments: Any) -> Any:
        refuse(params["systems"], "DeePMD cannot scan it", "Pass --skip-neighbor-stat")
        return stock_data(params, *arguments)

    entrypoints.process_systems, entrypoints.get_data = process_systems, get_data
    if stock_is_lmdb := getattr(entrypoints, "is_lmdb", None):

        def is_lmdb(systems: str) -> bool:
            if found := bool(stock_is_lmdb(systems)):
                refuse(systems, "an LMDB has to be mapped into memory", "Copy it to a disk")
            return found

        entrypoints.is_lmdb = is_lmdb


def _listed(systems: str | list[str]) -> list[str]:
    return [systems] if isinstance(systems, str) else list(systems)


def _remote(systems: str | list[str]) -> list[str]:
    return [address for address in _listed(systems) if not paths.is_local(address)]


def refuse(systems: str | list[str], reason: str, fix: str) -> None:
    """Raise if any of the systems is in a bucket."""
    for address in _remote(systems):
        raise DataError(f"{paths.name_of(address)} is not on a disk, and {reason}. {fix}.")
