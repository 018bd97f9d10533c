"""A Loader's saved state. Every later release has to accept what this one writes."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from framefeed.base.dtypes import Array
from framefeed.base.errors import whole_number
from framefeed.base.indices import as_array
from framefeed.base.threads import ALONE
from framefeed.datasets.dataset import Contents
from framefeed.devices.cpu.executor import CpuExecutor
from framefeed.loading.resident import stored_bytes
from framefeed.loading.schedule import Ordering, size_runs
from framefeed.order import ALGORITHM
from framefeed.order.budget import Budget
from framefeed.order.epoch import Order
from framefeed.order.request import Request
from framefeed.plan.chunk import Plan
from framefeed.plan.spec import BatchSpec

VERSION = 1
_DIGEST_STEP = 1 << 18  # A slice's frames are a range, which must not become one table.


def _digest(*arrays: Array | range) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        for first in range(0, len(array), _DIGEST_STEP):
            piece = as_array(array[first : first + _DIGEST_STEP])
            digest.update(piece.astype(piece.dtype.newbyteorder("<")).tobytes())
        digest.update(b"|")
    return digest.hexdigest()


def _fingerprint(data: Contents) -> str:
    """Of the parts' lengths, the frames that a subset picks, and the stored bytes of two frames of
    the first field. Paths, file times and ops are left out."""
    arrays = [*data.membership, *(data.origin or ())[:1]]
    if len(data):
        spec = BatchSpec({"bytes": stored_bytes(next(iter(data.columns.values())))}, "pack")
        plan = Plan(spec, Request.of([np.array([len(data) // 2, len(data) - 1])]))
        chunk = CpuExecutor(spec, "native", "pread", keep=0).load(plan, ALONE)
        arrays.append(next(chunk.batches)["bytes"].numpy())
    return _digest(*arrays)


def _budget(budget: Budget, data: Contents, order: Order) -> dict[str, Any]:
    """Batches are cut by the frames' sizes, which ops can change."""
    sizes = size_runs(data, budget.field or data.sized_field())
    return {**asdict(budget), "padded": order.padded, "sizes": _digest(*sizes)}


def identity(ordering: Ordering, data: Contents, order: Order) -> dict[str, Any]:
    """What has to be the same for a position to mean the same batch."""
    batch_size, shuffle, weights = ordering.batch_size, ordering.shuffle, ordering.weights
    if weights is not None and len(weights) > 16:
        weights = _digest(np.array(weights))  # type: ignore[assignment]
    return {
        "algorithm": ALGORITHM,
        "frames": len(data),
        "dataset": _fingerprint(data),
        "batch_size": batch_size
        if isinstance(batch_size, int)
        else _budget(batch_size, data, order),
        "shuffle": shuffle if isinstance(shuffle, bool) else asdict(shuffle),
        "seed": ordering.seed,
        "drop_last": ordering.drop_last,
        "weights": weights,
        "stackable_groups": len(order.pools.first_of_group) - 1,
    }


def save(known: Mapping[str, Any], epoch: int, position: int) -> dict[str, Any]:
    return {"version": VERSION, "epoch": epoch, "position": position, **copy.deepcopy(dict(known))}


def restore(state: Any, known: Mapping[str, Any]) -> tuple[int, int]:
    """The epoch and position of a saved state, which has to agree with `known`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"This is not the state of a framefeed Loader: {state!r:.120}")
    if state["version"] != VERSION:
        raise ValueError(
            f"The state has format version {state['version']!r}, but this release reads version "
            f"{VERSION}. Upgrade framefeed."
        )
    differences = [
        f"{key} is {state.get(key)!r} in the state, but {value!r} here"
        for key, value in known.items()
        if state.get(key) != value
    ]
    if state.get("dataset") != known["dataset"]:
        differences.append("that covers two frames of the first field, which may not be random")
    if differences:
        raise ValueError(
            f"The state was saved with other data or settings: {'; '.join(differences)}."
        )
    epoch, position = (
        whole_number(f"The state's {key}", state.get(key), 0) for key in ("epoch", "position")
    )
    return epoch, position
