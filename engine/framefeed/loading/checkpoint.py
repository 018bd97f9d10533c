"""A Loader's saved state. Every later release has to accept what this one writes.

A state is a flat dict: a version, an epoch and a position, the data's fingerprint, and the
*identity* of the order. Those two have to be the same for that position to mean the same batch.

Some checkpointers load only the keys that a new loader's state has, and insist on all of them. So
a state gets no new keys: a batch sampler's bookmark is kept under `shuffle`, which it replaces, and
`epoch_size` is named only where it is set.
"""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from framefeed.base.errors import check_int
from framefeed.base.redaction import quoted
from framefeed.loading.fingerprint import Fingerprint, digest_arrays
from framefeed.loading.schedule import Schedule
from framefeed.order.budget import Budget
from framefeed.order.shuffle import Blocks

_VERSION = 1
_SAMPLER_ALGORITHM = "batch_sampler"
_MOST_LISTED_WEIGHTS = 16  # A state holds only the digest of more.


def order_identity(schedule: Schedule) -> dict[str, Any]:
    """Return what has to be the same for a position to mean the same batch, in JSON's types."""
    ordering, order = schedule.ordering, schedule.order
    shuffle: object = ordering.shuffle
    if isinstance(ordering.shuffle, Blocks):
        shuffle = _blocks_identity(ordering.shuffle, schedule.regions_digest)
    weights: object = ordering.weights
    if ordering.weights is not None and len(ordering.weights) > _MOST_LISTED_WEIGHTS:
        weights = digest_arrays(np.array(ordering.weights))
    return {
        "algorithm": schedule.algorithm,
        "frames": len(schedule.data),
        "batch_size": _batch_size_identity(schedule),
        "shuffle": shuffle,
        "seed": ordering.seed,
        "drop_last": ordering.drop_last,
        "weights": weights,
        "stackable_groups": order.pools.groups,
        **({"epoch_size": ordering.epoch_size} if ordering.epoch_size else {}),
    }


def sampler_identity(schedule: Schedule) -> dict[str, Any]:
    """Return the identity of a loader with a batch sampler. Its bookmark is checked apart."""
    identity = order_identity(schedule) | {"algorithm": _SAMPLER_ALGORITHM}
    del identity["shuffle"]
    return identity


def _batch_size_identity(schedule: Schedule) -> object:
    """Return the batch size's part of the identity. It covers the sizes, which ops can change."""
    given = schedule.ordering.batch_size
    if isinstance(given, int):
        return given
    limits = list(zip(schedule.order.limits, schedule.sizes_digests, strict=True))
    if isinstance(given, Budget):
        ((limit, sizes),) = limits
        return {"n": given.n, "field": given.field, "padded": limit.padded, "sizes": sizes}
    # Neither the order of a list nor the names of its fields change the batches.
    described = (f"{each.n}{' padded' if each.padded else ''} of {sizes}" for each, sizes in limits)
    return ", ".join(sorted(described))


def _blocks_identity(blocks: Blocks, regions: str | None) -> dict[str, Any]:
    """Return a `Blocks`' part of the identity.

    `per_rank` is named only where it is set, as states from before it existed do not have it, and
    the digest of the regions only for patches.
    """
    per_rank = {"per_rank": True} if blocks.per_rank else {}
    by_region = {"regions": regions} if regions else {}
    return {"size": blocks.size, "window": blocks.window, **per_rank, **by_region}


def _explain_regions(saved: object, ours: object) -> str:
    """Return a sentence for an error if two `Blocks` differ only in their regions, or else ""."""
    if not (isinstance(saved, Mapping) and isinstance(ours, Mapping)) or saved == ours:
        return ""
    if {**saved, "regions": None} != {**ours, "regions": None}:
        return ""
    return (
        " The regions of ff.Blocks follow from the patches and from the blocks that they are "
        "stored in. On a copy with other blocks, call loader.set_epoch in place of loading the "
        "state."
    )


def make_state(
    identity: Mapping[str, Any],
    fingerprint: Fingerprint,
    schedule: Schedule,
    epoch: int,
    position: float,
) -> dict[str, Any]:
    """Return the state to save, which shares nothing with the loader."""
    state: dict[str, Any] = {"version": _VERSION, "epoch": epoch, "position": position}
    state |= {"dataset": fingerprint.digest, **copy.deepcopy(dict(identity))}
    if schedule.per_rank:  # A position then also needs the number of ranks that its epoch began on.
        state["ranks"] = schedule.ranks_in(epoch) if position else None
    return state


def find_saved_schedule(state: object, schedule: Schedule) -> Schedule:
    """Return the schedule that a state was saved under, or the given one if none fits."""
    if not isinstance(state, Mapping) or state.get("algorithm") == _SAMPLER_ALGORITHM:
        return schedule
    budget = state.get("batch_size")
    named = budget.get("field") if isinstance(budget, Mapping) else None
    alternatives = schedule.alternatives(state.get("algorithm"), named)
    for candidate in chain([schedule], alternatives):
        if all(state.get(key) == value for key, value in order_identity(candidate).items()):
            return candidate
    return schedule


def restore_state(
    state: object, identity: Mapping[str, Any], fingerprint: Fingerprint, schedule: Schedule
) -> tuple[int, float]:
    """Return a saved state's epoch and position, and tell `schedule` the ranks that it began on.

    Raises:
        ValueError: It is no state, or is one of another version, data or identity.
    """
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"This is not the state of a framefeed Loader: {quoted(state):.120}")
    if state["version"] != _VERSION:
        raise ValueError(
            f"The state has format version {state['version']!r}, but this release reads version "
            f"{_VERSION}. Upgrade framefeed."
        )
    fingerprint.require_same_order(state.get("dataset"))
    differences = [
        f"{key} is {state.get(key)!r} in the state, but {value!r} here"
        for key, value in {"epoch_size": None, **identity}.items()
        if state.get(key) != value
    ]
    if differences:
        raise ValueError(
            f"The state was saved with other data or settings: {'; '.join(differences)}."
            f"{_explain_regions(state.get('shuffle'), identity.get('shuffle'))}"
        )
    fingerprint.require_same_frames(state.get("dataset"))
    epoch = check_int("The state's epoch", state.get("epoch"), 0)
    position: Any = state.get("position")
    is_within_batch = isinstance(position, float) and position > 0 and position % 1 > 0
    if not is_within_batch or identity["algorithm"] == _SAMPLER_ALGORITHM:
        position = check_int("The state's position", position, 0)
    if schedule.per_rank:
        ranks = check_int("The state's ranks", state.get("ranks"), 1) if position else None
        schedule.resume(epoch, ranks)
    return epoch, position
