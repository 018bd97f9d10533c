"""What the keys of atomistic data mean.

There are two public vocabularies: `ATOMS`, which `open_atoms` delivers, and `DEEPMD`, which
`open_deepmd` delivers. Code that serves both reads its keys from an `AtomSchema`. A dataset's is
`Contents.schema`, which its opener sets. Code that has only a batch calls `find_schema`.

Both openers also ask `guess_label_kind` whether a label that no schema names is per atom.
"""

from collections.abc import Collection, Container
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from framefeed.base.dtypes import Shape, dtype_name
from framefeed.base.errors import check_choice

IS_VIRTUAL = "is_virtual"
"""The field of `open_atoms` that is true for each virtual atom, in data that has any."""
FIXED = "fixed"
"""Its field that is true for each atom that may not move, in data that says so of any."""
_TENSOR_SHAPES = ((1,), (3,), (6,), (9,), (3, 3))


@dataclass(frozen=True, eq=False, kw_only=True)
class AtomSchema:
    """One vocabulary: the keys of a structure and its labels, and how gaps in them are marked.

    There are only the two in `SCHEMAS`, so compare them with `is`. A dataset or batch need not
    have every key that its schema names.
    """

    name: str
    """Of the constant in this module that holds it."""
    positions: str
    species: str
    """The key of each atom's kind."""
    cell: str
    pbc: str = "pbc"
    energy: str = "energy"
    forces: str
    virial: str = "virial"
    stress: str | None
    """None if the vocabulary has no such label."""
    type_counts: str | None
    """The key of a frame's number of atoms of each type, if the vocabulary has one."""
    species_are_atomic_numbers: bool
    """Otherwise they are places in the dataset's `type_map`."""
    virtual_species: int | None
    """The species that marks a virtual atom, which only fills up a frame. None if none does."""
    per_atom: frozenset[str]
    """The standard keys that have a row for each atom."""
    flag_prefix: str = ""
    flag_suffix: str = ""
    """These two turn a label's key into that of its flag, which is zero in frames that lack it."""
    flags_every_label: bool
    """Otherwise a label has a flag only if some frames lack it, or the user asks for one."""

    def __reduce__(self) -> str:
        # Pickled and copied by name, so that `is` holds in other processes too.
        return self.name

    def __repr__(self) -> str:
        return self.name

    @property
    def structure(self) -> tuple[str, ...]:
        """The keys that describe the atoms and their cell, and so are no labels."""
        keys = self.positions, self.species, self.cell, self.pbc, self.type_counts
        return tuple(key for key in keys if key is not None)

    def flag_key(self, label: str) -> str:
        """Return the key that says which frames have a label: `find_<label>` or `<label>_mask`."""
        return f"{self.flag_prefix}{label}{self.flag_suffix}"

    def flagged_label(self, key: str) -> str | None:
        """Return the label whose flag would have this key, or None if it is not spelt as a flag."""
        if key.startswith(self.flag_prefix) and key.endswith(self.flag_suffix):
            return key.removeprefix(self.flag_prefix).removesuffix(self.flag_suffix)
        return None


ATOMS = AtomSchema(
    name="ATOMS",
    positions="positions",
    species="atomic_numbers",
    cell="cell",
    forces="forces",
    stress="stress",
    type_counts=None,
    species_are_atomic_numbers=True,
    virtual_species=None,  # See `IS_VIRTUAL`. Number 0 may also be a real atom of no element.
    per_atom=frozenset({"positions", "atomic_numbers", "forces", IS_VIRTUAL}),
    flag_suffix="_mask",
    flags_every_label=False,
)
DEEPMD = AtomSchema(
    name="DEEPMD",
    positions="coord",
    species="atype",
    cell="box",
    forces="force",
    stress=None,
    type_counts="real_natoms_vec",
    species_are_atomic_numbers=False,
    virtual_species=-1,
    per_atom=frozenset(
        {"coord", "atype", "force", "force_mag", "spin", "aparam", "drdq", "efield"}
        | {"atom_ener", "atom_pref", "atom_ener_coeff", "atom_weight", "atom_population"}
        | {"atom_dipole", "atom_polarizability", "atom_dos"}
    ),
    flag_prefix="find_",
    flags_every_label=True,
)
SCHEMAS = ATOMS, DEEPMD


def find_schema(
    keys: Container[str], by: Literal["positions", "species"] = "positions"
) -> AtomSchema | None:
    """Return the schema of a batch or of fields that no atomistic opener made, if it has one.

    Users may mix the vocabularies, so `by` names the key that the caller cannot do without. The
    result's key for that is among `keys`. If both are, `positions` beats `coord`, and `atype`
    beats `atomic_numbers`.
    """
    if by == "positions":
        if ATOMS.positions in keys:
            return ATOMS
        return DEEPMD if DEEPMD.positions in keys else None
    if DEEPMD.species in keys:
        return DEEPMD
    return ATOMS if ATOMS.species in keys else None


def find_flag(label: str, keys: Container[str]) -> str | None:
    """Return the one of `keys` that says which frames have a label, in either vocabulary."""
    for schema in (DEEPMD, ATOMS):
        if schema.flag_key(label) in keys:
            return schema.flag_key(label)
    return None


class LabelKind(Enum):
    """What the shapes of a label's values say about it."""

    PER_ATOM = auto()
    NOT_PER_ATOM = auto()
    AMBIGUOUS = auto()
    """It has a row for each atom, but all its frames have one size, so that may be chance."""


def guess_label_kind(shapes: Collection[Shape], *, rows_match: bool, declared: bool) -> LabelKind:
    """Return whether a label that no schema names is per atom, or that its shapes cannot tell.

    The openers settle an ambiguous case in different ways, each with `could_be_tensor`.

    Args:
        shapes: Those that a frame's value has, in any of the files.
        rows_match: Whether in every frame the first axis is as long as the frame has atoms.
        declared: Whether a file stores it as a value of each atom.
    """
    has_rows = all(len(shape) > 0 for shape in shapes)
    if not rows_match or not has_rows or len({shape[1:] for shape in shapes}) != 1:
        return LabelKind.NOT_PER_ATOM
    if declared or len(set(shapes)) > 1:
        return LabelKind.PER_ATOM
    return LabelKind.AMBIGUOUS


def could_be_tensor(shape: Shape) -> bool:
    """Return whether a frame's value has the shape of a scalar, vector or 3 x 3 tensor."""
    return shape in _TENSOR_SHAPES


def check_precision(dtype: object) -> str:
    """Return the name of an opener's `dtype`, which atomistic floats are delivered as."""
    return check_choice("dtype", dtype_name(dtype), ("float64", "float32", "float16", "bfloat16"))
