"""The names in DeePMD that are replaced. It has no hook for a loader."""

from typing import Any

import numpy as np
from deepmd.pt.entrypoints import main as entrypoints
from deepmd.pt.train import training
from deepmd.pt.utils import dataloader
from deepmd.utils.data_system import process_sys_probs

from framefeed.compat.deepmd import _warn, buckets
from framefeed.compat.deepmd.loader_set import LoaderSet


class _Chooser:
    """Makes our loader set or DeePMD's. A class, because DeePMD uses the name in annotations."""

    def __new__(cls, *arguments: Any, modifier: Any = None, **options: Any) -> Any:
        if modifier is None:
            return LoaderSet(*arguments, **options)
        buckets.refuse(arguments[0], "DeePMD's loader is needed for a modifier", "Copy it to one")
        _warn("framefeed does not apply data modifiers")
        return dataloader.DpLoaderSet(*arguments, modifier=modifier, **options)


def install() -> None:
    stock_sampler = dataloader.get_sampler_from_params

    def sampler(data: Any, params: dict[str, Any]) -> Any:
        if isinstance(data, LoaderSet) and params.get("sys_probs") is not None:
            params = {**params, "sys_probs": _probabilities(data, params["sys_probs"])}
        return stock_sampler(data, params)

    buckets.install()
    entrypoints.DpLoaderSet = _Chooser
    training.get_sampler_from_params = sampler
    if hasattr(training, "LmdbBatchDataLoader"):  # Releases before 3.2 read no LMDB.
        from framefeed.compat.deepmd.lmdb_loader import LmdbLoader

        training.LmdbBatchDataLoader = LmdbLoader


def _probabilities(data: LoaderSet, given: list[float]) -> list[float]:
    """`sys_probs` for the systems that a `filter` rule has left, given for those or for all."""
    if len(given) == len(data):
        return given
    if len(given) != len(data.kept):
        left = f", of which {len(data):,} pass the filter" * (len(data) != len(data.kept))
        raise ValueError(
            f"sys_probs has {len(given):,} entries, but there are {len(data.kept):,} systems{left}."
        )
    shares = np.array(given, np.float64)[data.kept]
    if (shares >= 0).all():
        if not shares.any():
            raise ValueError("sys_probs is zero for every system that passes the filter.")
        shares /= shares.sum()
    return list(process_sys_probs(shares, data.index))
