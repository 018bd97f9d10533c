"""Finding the tensors in whatever a batch transform returns."""

import gc
from types import FunctionType, ModuleType

import torch

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        [torch.sparse_csr, torch.sparse_bsr], ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        [torch.sparse_csc, torch.sparse_bsc], ("ccol_indices", "row_indices", "values")
    ),
}


def tensors_in(result: object, device: torch.device) -> list[torch.Tensor]:
    """The tensors on `device` that any kind of object holds."""
    tensors, seen, pending = [], {}, [result]
    while pending:
        thing = pending.pop()
        if id(thing) in seen or isinstance(thing, type | ModuleType | FunctionType):
            continue
        seen[id(thing)] = thing  # Held, so that no other object gets its id.
        if not isinstance(thing, torch.Tensor):
            pending += gc.get_referents(thing)
        elif thing.layout in _SPARSE_PARTS:  # These have no `record_stream` of their own.
            pending += [getattr(thing, part)() for part in _SPARSE_PARTS[thing.layout]]
        elif thing.device == device:
            tensors.append(thing)
    return tensors
