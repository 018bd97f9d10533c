"""The loaders that NequIP's data module gets, which differ by what it wants them for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from nequip.data.datamodule import NequIPDataModule

from framefeed.base.redaction import quoted
from framefeed.compat.nequip.batches import ToNequip
from framefeed.compat.nequip.datasets import as_frames
from framefeed.compat.nequip.transforms import batch_transforms, find_cutoff
from framefeed.compat.peers import missing_names
from framefeed.datasets.atoms.neighbors import Neighbors
from framefeed.datasets.atoms.pad_graphs import PadGraphs
from framefeed.datasets.columns import with_only
from framefeed.datasets.dataset import Dataset, contents
from framefeed.loading.loader import Loader
from framefeed.order.budget import Budget

_STATISTICS = "get_statistics"
_EVALUATION = ("val_dataloader", "test_dataloader", "predict_dataloader")
_WORKER_OPTIONS = (
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
)
"""Those of torch's `DataLoader` that change only how fast its batches come."""
_REFUSED_OPTIONS = {
    "sampler": "Use shuffle, weights or epoch_size, or give a batch_sampler.",
    "worker_init_fn": "There are no worker processes.",
    "collate": "NequIP's batches are always packed.",
    "batch_transforms": "Use transforms, and pad for an ff.PadGraphs.",
}
_EDGES = "edges"
_COUNTING_BATCH = 256


class _TrainingLoader(Loader):
    """A loader that also resumes where torch's would: it needs a state only within an epoch."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state:  # NequIP saves this for its own loader. Lightning then sets the epoch.
            return
        if state.get("position") == 0 and self.batch_sampler is None:
            # Between epochs, the batch size or the data may be changed.
            state = self.state_dict() | {"epoch": state["epoch"], "position": 0}
        super().load_state_dict(state)


class _EvaluationLoader(Loader):
    """A loader that keeps no position, which Lightning's sanity check would leave mid-epoch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def make_loader(
    source: Any,
    batch_size: Any,
    generator: torch.Generator | None,
    collate_fn: Callable[..., Any] | None,
    transforms: Sequence[Any],
    pad: PadGraphs | None,
    given_options: Mapping[str, Any],
) -> Loader:
    """Return the loader for the arguments of `framefeed.compat.nequip.loader`."""
    if pad is not None and not isinstance(pad, PadGraphs):
        raise TypeError(f"pad must be an ff.PadGraphs, not {quoted(pad):.80}.")
    purpose = _calling_method()
    options = _loader_options(given_options, generator, is_whole=purpose == _STATISTICS)
    dataset, own_transforms, required = as_frames(source)
    transforms = [*own_transforms, *transforms]
    to_nequip = ToNequip(contents(dataset), required)

    if isinstance(batch_size, Sequence):
        batch_size = list(batch_size)  # Hydra gives one of OmegaConf's lists.
    limits = batch_size if isinstance(batch_size, list) else [batch_size]
    counted = [limit.field for limit in limits if isinstance(limit, Budget)]
    dataset = with_only(dataset, [*to_nequip.fields, *counted])
    if _EDGES in counted and _EDGES not in dataset.fields:
        dataset = dataset.with_fields({_EDGES: _count_edges(dataset, find_cutoff(transforms))})
    steps = batch_transforms(
        to_nequip, transforms, collate_fn, None if purpose == _STATISTICS else pad
    )
    options |= {"collate": "pack", "batch_transforms": steps}
    if purpose not in _EVALUATION:
        return _TrainingLoader(dataset, batch_size, **options)

    loader = _EvaluationLoader(dataset, batch_size, **options)
    ranks = options.get("world_size") or 1
    if ranks <= len(dataset) < ranks * len(loader) and "even" not in options:
        # Equal steps would repeat frames. Metrics are summed only at the end, so none are needed.
        loader.close()
        loader = _EvaluationLoader(dataset, batch_size, even=False, **options)
    return loader


def _calling_method() -> str | None:
    """Return the data module's method that is making a loader, if it is not for training.

    NequIP passes the same arguments for every purpose, so only the callers tell them apart.
    """
    # Under other names, statistics would be taken for training, and so from one rank's share.
    methods = (_STATISTICS, *_EVALUATION)
    if missing := missing_names(f"nequip.data.datamodule:NequIPDataModule.{m}" for m in methods):
        raise ImportError(
            f"This release of NequIP lacks {', '.join(missing)}, which framefeed's loader relies "
            "on. Install nequip==0.19.1, or keep torch's DataLoader."
        )
    for frame, _ in walk_stack(inspect.currentframe()):
        name = frame.f_code.co_name
        if name in methods:
            if isinstance(frame.f_locals.get("self"), NequIPDataModule):
                return name
    return None


def _loader_options(
    given: Mapping[str, Any], generator: torch.Generator | None, *, is_whole: bool
) -> dict[str, Any]:
    """Return `ff.Loader`'s options for those of a configuration. `is_whole` asks for all frames."""
    options = {
        name: value
        for name, value in given.items()
        if value is not None and name not in _WORKER_OPTIONS
    }
    for name, remedy in _REFUSED_OPTIONS.items():
        if name in options:
            raise ValueError(f"The loader for NequIP takes no {name}. {remedy}")
    if str(options.setdefault("device", "cpu")) != "cpu":
        raise ValueError(
            f"device is {options['device']!r}, but NequIP's transforms and statistics run on the "
            "CPU. Leave it out: Lightning moves each batch to the model."
        )
    if "batch_sampler" in options:
        return options
    if generator is not None:
        options.setdefault("seed", generator.initial_seed())
    if is_whole:
        options.pop("epoch_size", None)
        options |= {"rank": 0, "world_size": 1}
    elif "rank" not in options:
        # As with torch's loader, RANK in the environment shards nothing until Lightning has begun.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        options.setdefault(
            "world_size", torch.distributed.get_world_size() if is_distributed else 1
        )
    return options


def _count_edges(dataset: Dataset, cutoff: float) -> np.ndarray[Any, Any]:
    """Return the number of each frame's pairs within the cutoff."""
    counts = np.zeros(len(dataset), np.int64)
    steps = [Neighbors(cutoff)]
    with Loader(
        dataset, _COUNTING_BATCH, world_size=1, device="cpu", collate="pack", batch_transforms=steps
    ) as batches:
        for batch in batches:
            counts[batch["frame_index"].numpy()] = batch["edge_ptr"].diff().numpy()
    return counts
