"""Atom types: translating them by name, and the order in which atoms are delivered."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import DataError
from framefeed.datasets.deepmd.systems import System


class Atoms:
    """The atoms of a system. Systems with the same types and names share one object."""

    def __init__(self, system: System, type_map: tuple[str, ...] | None, sort: bool) -> None:
        self.count, self.mixed = len(system.types), system.mixed
        self.translation = _translation(system, type_map)
        """The delivered type for each stored one; None where they have no names."""
        self.types = system.types
        """Translated, in stored order. In a system of mixed type they are placeholders."""
        self.order: Array | None = None
        """The stored position of each delivered atom, unless it is the same."""
        if not self.mixed:
            if self.translation is not None:
                self.types = self.translation[_within(system, len(self.translation))]
            if sort and (self.types[1:] < self.types[:-1]).any():
                self.order = np.argsort(self.types, kind="stable").astype(np.int32)

    @property
    def delivered_types(self) -> Array:
        return self.types if self.order is None else self.types[self.order]

    def selected(self, type_sel: Sequence[int]) -> Array:
        """A mask over the stored atoms."""
        return np.isin(self.types, type_sel)

    def rows(
        self, type_sel: Sequence[int], stored_all: bool, deliver_all: bool
    ) -> tuple[int, Array | None]:
        """How many rows a label for some types has, and the stored row of each (-1: zeros).

        The file and the result each hold either all atoms or only the selected ones.
        """
        chosen = self.selected(type_sel)
        every = np.arange(self.count)
        stored = every if stored_all else np.where(chosen, np.cumsum(chosen) - 1, -1)
        order = every if self.order is None else self.order
        index_map = stored[order if deliver_all else order[chosen[order]]].astype(np.int32)
        is_as_stored = np.array_equal(index_map, np.arange(len(index_map)))
        return len(index_map), None if is_as_stored else index_map


def atoms_of(
    systems: Sequence[System], type_map: tuple[str, ...] | None, sort: bool
) -> list[Atoms]:
    shared: dict[tuple[int, int, bool], Atoms] = {}
    keys = [(id(system.types), id(system.type_map), system.mixed) for system in systems]
    for key, system in zip(keys, systems, strict=True):
        if key not in shared:
            shared[key] = Atoms(system, type_map, sort)
    return [shared[key] for key in keys]


def choose_type_map(
    given: Sequence[str] | None, systems: Sequence[System]
) -> tuple[str, ...] | None:
    """The map given, else the systems' own, else, where they differ, the sorted union of names."""
    if given is not None and len(given):
        if isinstance(given, str) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"type_map must be a list of names, such as ['O', 'H'], not {given!r}.")
        return tuple(map(str, given))
    own = {system.type_map: system for system in systems}
    nameless = own.pop(None, None)
    if len(own) > 1 and nameless is not None:
        raise DataError(
            f"{nameless.name} has no type_map.raw and the other systems' maps differ, so its type "
            "numbers have no clear meaning. Add that file, or pass type_map."
        )
    if len(own) > 1:
        return tuple(sorted({name for names in own for name in names or ()}))
    return next(iter(own), None)


def _translation(system: System, type_map: tuple[str, ...] | None) -> Array | None:
    if type_map is None:
        if system.mixed:
            raise DataError(
                f"{system.name} is of mixed type but has no type_map.raw. Add it, or pass type_map."
            )
        return None
    try:
        return _numbers(system.type_map or type_map, type_map)
    except ValueError:
        unknown = [name for name in system.type_map or () if name not in type_map]
        raise DataError(
            f"{system.name}/type_map.raw names {', '.join(unknown[:20])}, which the type map "
            f"{list(type_map)} lacks. Add {'them' if len(unknown) > 1 else 'it'} to type_map."
        ) from None


@lru_cache(maxsize=256)
def _numbers(names: tuple[str, ...], type_map: tuple[str, ...]) -> Array:
    numbers = range(len(names)) if names == type_map else map(type_map.index, names)
    return np.fromiter(numbers, np.int32)


def _within(system: System, known: int) -> Array:
    if (largest := int(system.types.max())) >= known:
        names = "the type map" if system.type_map is None else "type_map.raw"
        raise DataError(
            f"{system.name}/type.raw has the type {largest}, but {names} names only {known} "
            f"(types 0 to {known - 1}). Is a name missing, or do the types start at 1?"
        )
    return system.types
