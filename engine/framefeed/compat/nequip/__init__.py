"""Targets for NequIP's configuration, which take the arguments of those that they replace.

NequIP is imported only once one of them is called. They are tested with NequIP 0.19.1.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from framefeed import Loader, PadGraphs

__all__ = ["data_module", "dataset", "loader"]


def loader(
    dataset: Any,
    batch_size: Any = 1,
    *,
    generator: torch.Generator | None = None,
    collate_fn: Callable[..., Any] | None = None,
    transforms: Iterable[Callable[..., Any]] = (),
    pad: PadGraphs | None = None,
    **options: Any,
) -> Loader:
    """Return a loader of NequIP's batches: the `_target_` for `train_dataloader` and its kin.

    It follows the dataset's `transforms`, but lists the neighbours itself, for whole batches and
    on threads. The batches are NequIP's own, on the CPU, but for the order of an atom's edges. See
    docs/nequip.md.

    Args:
        dataset: One of NequIP's, whose frames are copied into memory; or one from `dataset` or
            `ff.open_atoms`, which is streamed. torch's `Subset` and `ConcatDataset` may wrap it.
        batch_size: As for `ff.Loader`. The edges for an `ff.Budget(n, "edges")` are counted here.
        generator: The data module's. Its initial seed is the default for `seed`.
        collate_fn: The data module's. Any but NequIP's own is called on each batch's frames.
        transforms: NequIP's, to follow the dataset's own. Data from `ff.open_atoms` has none, so
            it needs the type mapper and the neighbour list here.
        pad: An `ff.PadGraphs`. Spare labels are NaN, so the metrics need `ignore_nan`. The data
            module's statistics are taken without it.
        **options: Those of `ff.Loader`, such as `shuffle`, `drop_last` and `threads`. Those of
            torch's `DataLoader` about workers and pinned memory are taken, and have no effect.

    Raises:
        ValueError: There is no neighbour list among the transforms, or an option cannot be kept.
        ff.DataError: A field does not have the form that NequIP has registered for its key.

    Example:
        >>> from nequip.data.dataset import ASEDataset
        >>> from nequip.data.transforms import NeighborListTransform
        >>> from framefeed.compat.nequip import loader
        >>> with open("hydroxyl.xyz", "w") as file:
        ...     print(2, "energy=-1.5", "O 0 0 0", "H 0 0 1", sep="\\n", file=file)
        >>> (batch,) = loader(ASEDataset("hydroxyl.xyz", [NeighborListTransform(4.0)]), 5)
        >>> batch["edge_index"].tolist(), batch["total_energy"].tolist()
        ([[0, 1], [1, 0]], [[-1.5]])
    """
    from framefeed.compat.nequip.loaders import make_loader

    return make_loader(dataset, batch_size, generator, collate_fn, list(transforms), pad, options)


def dataset(
    file_path: Any,
    transforms: Iterable[Callable[..., Any]] = (),
    ase_args: Mapping[str, Any] | None = None,
    include_keys: Iterable[str] | None = None,
    exclude_keys: Iterable[str] | None = None,
    key_mapping: Mapping[str, str] | None = None,
) -> Any:
    """Return a dataset that is streamed from the parse cache: the `_target_` for `ASEDataset`.

    It has the keys that NequIP's would have. A label that only some frames have is NaN in the
    others. See docs/nequip.md#keys.

    Args:
        file_path: A file that `ff.open_atoms` reads. It may end in ASE's `@start:stop`.
        transforms: NequIP's, such as its type mapper and its neighbour list.
        ase_args: It may name the `format`, which is told from the file in any case.
        include_keys: Keys to deliver beside ASE's standard properties.
        exclude_keys: Keys to leave out.
        key_mapping: A dict from a file's key to NequIP's.

    Raises:
        ValueError: `ase_args` has an argument that only ASE could follow.
        ff.DataError: Two of the file's keys would supply the same one of NequIP's.

    Example:
        >>> from framefeed.compat.nequip import dataset
        >>> with open("hydroxyl.xyz", "w") as file:
        ...     print(2, "dft=-1.5", "O 0 0 0", "H 0 0 1", sep="\\n", file=file)
        >>> dataset("hydroxyl.xyz", key_mapping={"dft": "total_energy"})[0]["total_energy"].tolist()
        [[-1.5]]
    """
    from framefeed.compat.nequip.files import FileDataset

    return FileDataset(
        file_path,
        transforms=list(transforms),
        ase_args=dict(ase_args or {}),
        include_keys=list(include_keys or ()),
        exclude_keys=list(exclude_keys or ()),
        key_mapping=dict(key_mapping or {}),
    )


def data_module(**arguments: Any) -> Any:
    """Return NequIP's `ASEDataModule`, with its files opened by `dataset`: the `_target_` for it.

    Its splits have the same frames as before. See docs/nequip.md.

    Args:
        **arguments: Those of `ASEDataModule`.

    Example:
        >>> from framefeed.compat.nequip import data_module
        >>> with open("hydroxyl.xyz", "w") as file:
        ...     print(2, "energy=-1.5", "O 0 0 0", "H 0 0 1", sep="\\n", file=file)
        >>> module = data_module(seed=1, test_file_path="hydroxyl.xyz")
        >>> module.setup("test")
        >>> len(module.test_dataset[0])
        1
    """
    from nequip.data.datamodule import ASEDataModule

    module = ASEDataModule(**arguments)
    for stage in ("train", "val", "test", "predict"):
        for config in getattr(module, f"{stage}_dataset_config"):
            whole = config.get("dataset", config)  # A split wraps the file's configuration.
            whole["_target_"] = f"{__name__}.{dataset.__name__}"
    return module
