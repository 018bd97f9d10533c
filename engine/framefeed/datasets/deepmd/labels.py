"""Requests for labels, and what a bare name stands for."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from framefeed.base.dtypes import FLOAT8, name_of
from framefeed.base.errors import DataError, did_you_mean, one_of, whole_number
from framefeed.base.warn import warn
from framefeed.datasets.deepmd.atoms import Atoms
from framefeed.datasets.deepmd.systems import FrameSet, key_of
from framefeed.formats.arrays import StoredArray

Sets: TypeAlias = Sequence[tuple[FrameSet, Atoms]]
_Seen: TypeAlias = dict[tuple[Atoms, int], StoredArray]
"""Each distinct pairing of a system's atoms with values per frame, and a file that shows it."""

# Name: values per frame or atom (None: as the files have it), and whether it is per atom.
_KNOWN: dict[str, tuple[int | None, bool]] = {
    "energy": (1, False),
    "virial": (9, False),
    "dipole": (3, False),
    "hessian": (1, False),
    "polarizability": (9, False),
    "charge_spin": (2, False),
    "numb_copy": (1, False),
    "fparam": (None, False),
    "dos": (None, False),
    **dict.fromkeys(("force", "force_mag", "spin", "atom_dipole"), (3, True)),
    **dict.fromkeys(("atom_ener", "atom_pref", "atom_ener_coeff", "atom_weight"), (1, True)),
    **dict.fromkeys(("aparam", "atom_dos", "drdq", "atom_population"), (None, True)),
    "atom_polarizability": (9, True),
}
_HIGH_PRECISION = ("energy", "atom_population")
_FOR_SOME_TYPES = ("atom_dipole", "atom_polarizability")
_TENSOR_WIDTHS = (1, 3, 6, 9)
_MOST_TYPES_TO_GUESS = 12


@dataclass(frozen=True)
class Label:
    """DeePMD's request for an item, with DeePMD's option names.

    `reduce` names the per-atom label that this one sums.
    """

    name: str
    ndof: int
    _: KW_ONLY
    atomic: bool = False
    must: bool = False
    high_prec: bool = False
    type_sel: Sequence[int] | None = None
    output_natoms_for_type_sel: bool = False
    repeat: int = 1
    default: Any = 0.0
    dtype: Any = None
    reduce: str | None = None
    special_shape: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"A Label's name must be a string, not {self.name!r}.")
        for option in ("ndof", "repeat"):
            value = whole_number(f"{option} of {self.name!r}", getattr(self, option), 1)
            object.__setattr__(self, option, value)
        if self.type_sel is not None:
            chosen = (whole_number(f"Each type_sel of {self.name!r}", t, 0) for t in self.type_sel)
            object.__setattr__(self, "type_sel", tuple(chosen))
        if self.dtype is not None and name_of(self.dtype, f"dtype of {self.name!r}") in FLOAT8:
            raise TypeError(f"Label {self.name!r} cannot be delivered as {self.dtype}.")
        if self.special_shape is not None:
            one_of("special_shape", self.special_shape, ["hessian"])
        if self.repeat > 1 and (is_hessian(self) or self.reduce):
            raise ValueError(f"{self.name!r} is a Hessian or a sum, which cannot be repeated.")
        default = np.asarray(self.default)
        if default.dtype.kind not in "biuf":
            raise TypeError(f"The default of {self.name!r} must be numbers, not {self.default!r}.")
        object.__setattr__(
            self, "default", tuple(default.ravel().tolist()) if default.ndim else default.item()
        )


def is_hessian(label: Label) -> bool:
    return label.special_shape == "hessian" or label.name == "hessian"


def label_for(name: str, sets: Sets) -> Label:
    """The optional label that a bare name means: a known one, or what its files suggest."""
    key = key_of(name)
    if key == "numb_copy":
        return Label(key, 1, default=1, dtype="int64")
    ndof, atomic = _KNOWN.get(key, (None, None))
    seen: _Seen = {}
    for frame_set, own in sets:
        if (frames := frame_set.frames) and (array := frame_set.arrays.get(key)) is not None:
            seen[own, array.size // frames if ndof else _width(array, frames, own.count)] = array
    if not seen and ndof is None:
        present = {k for frame_set, _ in sets for k in frame_set.arrays}
        raise DataError(
            f"Neither {sets[0][0].name} nor any other set has {name}.npy, so its shape is "
            f"unknown; ff.Label({name!r}, ndof) would fill it with zeros. "
            f"{did_you_mean(name, present | set(_KNOWN) - {key})}"
        )
    if atomic is None:
        atomic = _is_per_atom(key, seen)
    if ndof is None:
        own, width = next(iter(seen))
        ndof = max(1, width // own.count if atomic else width)
    label = Label(key, ndof, atomic=atomic, high_prec=key in _HIGH_PRECISION)
    whole = [width == ndof * own.count for own, width in seen]
    if key not in _FOR_SOME_TYPES or all(whole):
        return label
    # Where some files hold every atom, selecting would drop their values.
    chosen = _selected_types(key, ndof, seen)
    return replace(label, type_sel=chosen, output_natoms_for_type_sel=any(whole))


def _width(array: StoredArray, frames: int, atoms: int) -> int:
    """The values per frame. A file with too many rows must not pass for a wider one."""
    rows = array.shape[0] if array.shape else 1
    if frames == 1 or rows in (1, frames, frames * atoms):
        return array.size // frames
    return array.size // rows if rows else 0


def _is_per_atom(key: str, seen: _Seen) -> bool:
    if key.startswith("atom_"):
        return True
    each = {width / own.count for own, width in seen}
    if len(each) > 1 or not each.pop().is_integer():
        return False
    (own, width), array = next(iter(seen.items()))
    if len({w for _, w in seen}) > 1 or (len(array.shape) > 2 and array.shape[1] == own.count > 3):
        return True
    # The width fits both readings, which differ in their values only if atoms are reordered.
    atomic = own.count > 1 and width not in _TENSOR_WIDTHS
    if any(own.order is not None for own, _ in seen):
        warn(
            f"{array.name} has {width} values for {own.count} atoms, and is taken as a label per "
            f"{'atom' if atomic else 'frame'}. To be sure, pass ff.Label({key!r}, ndof, "
            "atomic=...)."
        )
    return atomic


def _selected_types(key: str, ndof: int, seen: _Seen) -> tuple[int, ...] | None:
    """The one choice of types that explains files with fewer rows than atoms, if there is any."""
    narrow = [(own, width) for own, width in seen if width != ndof * own.count]
    present = sorted({t for own, _ in narrow for t in np.unique(own.types).tolist()})
    if len(present) > _MOST_TYPES_TO_GUESS:
        return None
    tallies = [(np.bincount(own.types, minlength=present[-1] + 1), width) for own, width in narrow]
    choices = [
        choice
        for count in range(1, len(present))
        for choice in itertools.combinations(present, count)
        if all(tally[list(choice)].sum() * ndof == width for tally, width in tallies)
    ]
    if len(choices) > 1:
        own, width = narrow[0]
        raise DataError(
            f"{seen[own, width].name} has values for {width // ndof} of {own.count} atoms, which "
            f"could be the types {list(choices[0])} or {list(choices[1])}. Say which: "
            f"ff.Label({key!r}, {ndof}, atomic=True, type_sel=[...])."
        )
    return choices[0] if choices else None
