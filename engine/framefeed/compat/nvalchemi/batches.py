"""Wrap packed tensors in nvalchemi's `Batch`, with no copy.

The constructors of its storage cost ten times as much as making the objects by hand, and wait for
the GPU to check lengths. Where the release is a known one, and a trial gives the very objects that
they give, they are bypassed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import nvalchemi
import torch
from nvalchemi.data import AtomicData, Batch
from nvalchemi.data.level_storage import (
    LevelSchema,
    MultiLevelStorage,
    SegmentedLevelStorage,
    UniformLevelStorage,
)
from tensordict import TensorDict

ATOMS, EDGES, SYSTEM = "atoms", "edges", "system"
LEVELS = {"atom": ATOMS, "edge": EDGES, "system": SYSTEM}
NEIGHBOURS = "neighbor_list"
_KNOWN_RELEASES = ("0.4.",)

Tensors = Mapping[str, torch.Tensor]


def offsets_of(level: str) -> str:
    """The key under which a Feed gives the first rows of a level. No field has a space."""
    return f"{level} _ptr"


class Level(NamedTuple):
    """Fields that have the same number of rows in each graph."""

    name: str
    fields: Sequence[str]
    offsets: str | None
    """The key of the graphs' first rows; None where each graph has one row."""


@dataclass(frozen=True)
class Form:
    """What all the batches of a dataset have in common."""

    levels: Sequence[Level]
    schema: Any
    data_class: type | None = None
    """The subclass of `AtomicData` that single graphs have, if there is one."""
    cutoff: float | None = None
    """Of the neighbour list, if it is known. nvalchemi's models shorten a list by it."""

    def batch(self, tensors: Tensors) -> Any:
        batch = (_bypassed if self._bypasses else _constructed)(self, tensors)
        if self.data_class is not None and hasattr(batch, "_data_class"):
            batch._data_class = self.data_class
        if self.cutoff is not None:
            batch._neighbor_list_cutoff = self.cutoff
        return batch

    @cached_property
    def _bypasses(self) -> bool:
        return _may_bypass()

    @cached_property
    def _fields(self) -> list[frozenset[str]]:
        fields = {level.name: level.fields for level in self.levels}
        return [frozenset(fields.get(name, ())) for name in (ATOMS, EDGES, SYSTEM)]

    def key_sets(self) -> dict[str, set[str]]:
        node, edge, system = self._fields
        return {"node": set(node), "edge": set(edge), "system": set(system)}


def _constructed(form: Form, tensors: Tensors) -> Any:
    device, schema, groups = tensors["positions"].device, form.schema.clone(), {}
    for name, fields, offsets in form.levels:
        data = {field: tensors[field] for field in fields} or None
        if offsets is None:
            groups[name] = UniformLevelStorage(data, device, schema, validate=False)
        else:
            lengths = tensors[offsets].diff()
            groups[name] = SegmentedLevelStorage(data, device, schema, lengths, validate=False)
    storage = MultiLevelStorage(groups, validate=False, attr_map=schema)
    return Batch(device=device, storage=storage, keys=form.key_sets())


def _made(kind: Any, attributes: dict[str, Any]) -> Any:
    made = object.__new__(kind)
    object.__setattr__(made, "__dict__", attributes)
    return made


def _segments(offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 offsets and lengths. On arrays this small, NumPy is several times quicker than
    torch."""
    if not offsets.is_cpu:
        return (offsets := offsets.int()), offsets.diff()
    starts = offsets.numpy().astype(np.int32)
    return torch.from_numpy(starts), torch.from_numpy(starts[1:] - starts[:-1])


def _bypassed(form: Form, tensors: Tensors) -> Any:
    device, schema, groups = tensors["positions"].device, form.schema.clone(), {}
    for name, fields, offsets in form.levels:
        data = {field: tensors[field] for field in fields}
        rows = data[fields[0]].shape[:1] if fields else torch.Size([0])
        state = {
            "_attr_map": schema,
            "device": device,
            "validate": False,
            "_data": TensorDict._new_unsafe(data, rows, device, nested=False),
        }
        if offsets is not None:
            starts, lengths = _segments(tensors[offsets])
            state |= {
                "segment_lengths": lengths,
                "_batch_ptr": starts,
                "_batch_idx": None,
                "_batch_ptr_capacity": None,
                "_batch_ptr_np": None,
                "_segment_indices": None,
            }
        groups[name] = _made(
            UniformLevelStorage if offsets is None else SegmentedLevelStorage, state
        )
    storage = _made(MultiLevelStorage, {"groups": groups, "attr_map": schema, "device": device})
    keys = form.key_sets()
    return _made(
        Batch, {"_storage": storage, "_data_class": AtomicData, "device": device, "keys": keys}
    )


def _may_bypass() -> bool:
    if not getattr(nvalchemi, "__version__", "").startswith(_KNOWN_RELEASES):
        return False
    levels = Level(ATOMS, ["positions"], "starts"), Level(SYSTEM, ["energy"], None)
    tensors = {
        "positions": torch.ones(3, 3, device="cpu"),
        "energy": torch.ones(2, 1, device="cpu"),
        "starts": torch.tensor([0, 1, 3], device="cpu"),
    }
    try:
        pair = [build(Form(levels, LevelSchema()), tensors) for build in (_bypassed, _constructed)]
        for batch in pair:
            batch.level_ptr(ATOMS)  # The constructors leave the offsets until they are asked for.
        return bool(_state(pair[0]) == _state(pair[1]))
    except Exception:  # Whatever has changed, the constructors still work.
        return False


def _state(value: Any) -> Any:
    """Everything that one of nvalchemi's objects holds, in a form that can be compared."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, TensorDict):
        return value.batch_size, value.device, _state(dict(value.items()))
    if isinstance(value, dict):
        return {key: _state(item) for key, item in value.items()}
    if type(value).__module__.startswith("nvalchemi."):
        return type(value), _state(vars(value))
    return value
