"""Wrap packed tensors in nvalchemi's `Batch`, with no copy.

The constructors of its storage cost ten times as much as making the objects by hand, and wait for
the GPU to check lengths. Where the release is a known one, and a trial gives the very objects that
they give, they are bypassed.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from nvalchemi.data import Batch
from nvalchemi.data.level_storage import (
    LevelSchema,
    MultiLevelStorage,
    SegmentedLevelStorage,
    UniformLevelStorage,
)

from framefeed.base.locks import cached_property
from framefeed.compat.nvalchemi.internals import (
    assemble_batch,
    is_known_release,
    object_state,
    set_cutoff,
    set_data_class,
)
from framefeed.plan.column import internal_axis

ATOM_LEVEL, EDGE_LEVEL, SYSTEM_LEVEL = "atoms", "edges", "system"
LEVEL_NAMES = {"atom": ATOM_LEVEL, "edge": EDGE_LEVEL, "system": SYSTEM_LEVEL}
"""The built-in levels, by what `field_levels` and Zarr stores call them."""
NEIGHBOR_LIST = "neighbor_list"


def offsets_key(level: str) -> str:
    """Return the key under which a Feed gives each graph's first row in a segmented level."""
    return f"{internal_axis(level)}_ptr"


class Level(NamedTuple):
    """Fields that have the same number of rows in each graph."""

    name: str
    fields: Sequence[str]
    offsets_key: str | None
    """The key of the graphs' first rows; None where each graph has one row."""


@dataclass(frozen=True)
class BatchBuilder:
    """Holds what all the batches of a dataset have in common, and makes each from its tensors."""

    levels: Sequence[Level]
    schema: Any
    """nvalchemi's `LevelSchema`. Each batch gets a copy, since users may add fields to one."""
    data_class: type | None = None
    """The subclass of `AtomicData` that single graphs have, if there is one."""
    cutoff: float | None = None
    """Of the neighbour list, if it is known. nvalchemi's models shorten a list by it."""

    def build(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        """Return a `Batch` that holds the very tensors of a Feed's batch."""
        make = assemble_batch if self._bypasses_constructors else construct_batch
        node, edge, system = self._built_in_fields
        keys = {"node": set(node), "edge": set(edge), "system": set(system)}
        batch = make(self.levels, self.schema.clone(), keys, tensors)
        if self.data_class is not None:
            set_data_class(batch, self.data_class)
        if self.cutoff is not None:
            set_cutoff(batch, self.cutoff)
        return batch

    @cached_property
    def _bypasses_constructors(self) -> bool:
        """Whether batches are assembled by hand. The first batch settles that."""
        return is_known_release() and _assembling_matches_constructors()

    @cached_property
    def _built_in_fields(self) -> list[frozenset[str]]:
        """The names of the fields at the atom, edge and system levels."""
        fields = {level.name: level.fields for level in self.levels}
        return [frozenset(fields.get(name, ())) for name in (ATOM_LEVEL, EDGE_LEVEL, SYSTEM_LEVEL)]


def construct_batch(
    levels: Iterable[Level],
    schema: Any,
    keys: dict[str, set[str]],
    tensors: Mapping[str, torch.Tensor],
) -> Any:
    """Return a `Batch` made by nvalchemi's constructors. It takes over `schema` and `keys`."""
    device, groups = tensors["positions"].device, {}
    for level in levels:
        data = {field: tensors[field] for field in level.fields} or None
        if level.offsets_key is None:
            groups[level.name] = UniformLevelStorage(data, device, schema, validate=False)
        else:
            lengths = tensors[level.offsets_key].diff()
            groups[level.name] = SegmentedLevelStorage(
                data, device, schema, lengths, validate=False
            )
    storage = MultiLevelStorage(groups, validate=False, attr_map=schema)
    return Batch(device=device, storage=storage, keys=keys)


def _assembling_matches_constructors() -> bool:
    """Return whether a small batch comes out the same both ways, to the last attribute."""
    levels = Level(ATOM_LEVEL, ["positions"], "starts"), Level(SYSTEM_LEVEL, ["energy"], None)
    keys = {"node": {"positions"}, "edge": set(), "system": {"energy"}}
    tensors = {
        "positions": torch.ones(3, 3, device="cpu"),
        "energy": torch.ones(2, 1, device="cpu"),
        "starts": torch.tensor([0, 1, 3], device="cpu"),
    }
    try:
        assembled = assemble_batch(levels, LevelSchema(), deepcopy(keys), tensors)
        constructed = construct_batch(levels, LevelSchema(), keys, tensors)
        for batch in (assembled, constructed):
            batch.level_ptr(ATOM_LEVEL)  # The constructors make the offsets only when asked.
        return bool(object_state(assembled) == object_state(constructed))
    except Exception:  # Whatever has changed, the constructors still work.
        return False
