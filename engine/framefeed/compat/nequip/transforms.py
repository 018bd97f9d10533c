"""Batch transforms that do what a list of NequIP's transforms does to each frame.

Its neighbour list becomes `Neighbors`. Its transforms that treat a batch as they would its frames
are called on the batch. Any other is called on each frame.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from nequip.data import AtomicDataDict
from nequip.data import transforms as theirs

from framefeed.base.warn import warn
from framefeed.compat.nequip.batches import ToNequip, atom_ptr_of, padded, split_frames, with_edges
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.atoms.pad_graphs import PadGraphs
from framefeed.datasets.atoms.schema import ATOMS
from framefeed.devices.executor import Batch
from framefeed.loading.transforms import Transform
from framefeed.plan.spec import FRAME_INDEX

# Types are compared exactly, since a subclass may do anything.
_FOR_BATCHES = (
    theirs.AddNaNStressTransform,
    theirs.ChemicalSpeciesToAtomTypeMapper,
    theirs.NeighborListPruneTransform,
    theirs.StressSignFlipTransform,
    theirs.VirialToStressTransform,
)
_BACKENDS = ("alchemiops", "ase", "matscipy", "vesin")
"""NequIP's own, which all list every pair within the cutoff."""


def _is_plain_list(transform: Any) -> bool:
    """Return whether a transform lists the pairs that `Neighbors` does."""
    return type(transform) is theirs.NeighborListTransform and transform.backend in _BACKENDS


def find_cutoff(transforms: Sequence[Any]) -> float:
    """Return the cutoff of the one neighbour list among the transforms."""
    lists = [each for each in transforms if isinstance(each, theirs.NeighborListTransform)]
    if len(lists) != 1:
        raise ValueError(
            "The loader needs one nequip.data.transforms.NeighborListTransform, but the transforms "
            f"are {[type(each).__name__ for each in transforms]}. Put it in the dataset's "
            "transforms, or for data from framefeed.open_atoms in the loader's, after the "
            "ChemicalSpeciesToAtomTypeMapper. For edges from elsewhere, keep torch's DataLoader."
        )
    return float(lists[0].r_max)


def batch_transforms(
    to_nequip: ToNequip,
    transforms: Sequence[Any],
    collate_fn: Callable[..., Any] | None,
    pad: PadGraphs | None,
) -> list[Transform]:
    """Return a loader's transforms, which give what NequIP's and its `collate_fn` would."""
    cutoff = find_cutoff(transforms)
    slow = [
        each for each in transforms if type(each) not in _FOR_BATCHES and not _is_plain_list(each)
    ]
    last: list[Transform] = []
    if collate_fn not in (None, AtomicDataDict.batched_from_list):
        slow.append(collate_fn)
        last.append(partial(_collate_again, collate_fn))
    if pad is not None:
        last.append(partial(padded, pad, cutoff))
    if slow:
        names = ", ".join(getattr(each, "__name__", type(each).__name__) for each in slow)
        warn(f"Batches are taken apart into frames for {names}, which is several times slower.")

    at = next((at for at, each in enumerate(transforms) if _is_plain_list(each)), None)
    if at is None:
        return [to_nequip, *_on_batches(transforms), *last]
    earlier, listing, later = transforms[:at], transforms[at], list(transforms[at + 1 :])
    if listing.per_edge_type_cutoff is not None:
        cutoffs, names = listing.per_edge_type_cutoff, listing.type_names
        later.insert(0, theirs.NeighborListPruneTransform(cutoff, cutoffs, names))
    if all(type(each) in _FOR_BATCHES for each in earlier):
        # Those move no atom, and a search that comes first is shared among batches.
        return [Neighbors(cutoff), to_nequip, *_on_batches([*earlier, *later]), *last]
    before_search = partial(_before_search, [to_nequip, *_on_batches(earlier)])
    return [before_search, Neighbors(cutoff), _after_search, *_on_batches(later), *last]


def _on_batches(transforms: Sequence[Any]) -> list[Transform]:
    """Return functions that apply the transforms to one of NequIP's batches."""
    functions: list[Transform] = []
    for takes_batches, group in groupby(transforms, lambda each: type(each) in _FOR_BATCHES):
        alike = list(group)
        functions += alike if takes_batches else [partial(_frame_by_frame, alike)]
    return functions


def _in_turn(functions: Sequence[Transform], data: Batch) -> Batch:
    """Return what the functions make of `data`, one after the other."""
    for function in functions:
        data = function(data)
    return data


def _frame_by_frame(transforms: Sequence[Transform], data: Batch) -> Batch:
    """Return a batch whose frames have each been through the transforms."""
    frames = [_in_turn(transforms, frame) for frame in split_frames(data)]
    batch: Batch = AtomicDataDict.batched_from_list(frames)
    return batch


def _collate_again(collate_fn: Transform, data: Batch) -> Any:
    """Return what a user's function makes of a batch's frames."""
    return collate_fn(split_frames(data))


def _before_search(functions: Sequence[Transform], batch: Batch) -> Batch:
    """Return what the functions make of a packed batch, with the keys that `Neighbors` reads."""
    data = _in_turn(functions, batch)
    data[ATOMS.positions], data["atom_ptr"] = data["pos"], atom_ptr_of(data)
    data[FRAME_INDEX] = batch[FRAME_INDEX]  # An error names the frame by it.
    return data


def _after_search(batch: Batch) -> Batch:
    """Return a batch from `_before_search` and `Neighbors` with only NequIP's keys."""
    ours = ATOMS.positions, "atom_ptr", FRAME_INDEX, "unit_shifts", "edge_ptr"
    return with_edges({key: tensor for key, tensor in batch.items() if key not in ours}, batch)
