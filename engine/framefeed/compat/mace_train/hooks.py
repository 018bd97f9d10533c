"""Replace the names in MACE that read and load data. It has no hook for a loader.

`internals` lists these names. Whether a run is covered may show only in its files, which MACE opens
in the middle of its set-up. That is then given up, and starts again with nothing replaced.
"""

import argparse
import copy
import logging
from functools import partial
from typing import Any

from mace import data, modules, tools
from mace.cli import run_train
from mace.tools import multihead_tools
from mace.tools.torch_geometric import dataloader

from framefeed import DataError
from framefeed.base.dtypes import Array
from framefeed.compat.mace_train.internals import NotCovered, replaced, warn_of_own_loader
from framefeed.compat.mace_train.loader import GraphLoader, Graphs, find_graphs, loader_by_edges
from framefeed.compat.mace_train.sets import FrameSet, read_hdf5, read_sets
from framefeed.compat.mace_train.statistics import (
    count_pairs,
    fit_reference_energies,
    in_model_type,
    measure_scales,
)


def run_command() -> None:
    """Run `mace_run_train` on `sys.argv`, with our option and our loader."""
    hooks: dict[tuple[object, str], object] = {
        (tools, "build_default_arg_parser"): partial(_parser, tools.build_default_arg_parser),
        (run_train, "run"): partial(_run, run_train.run),
    }
    with replaced(hooks):
        run_train.main()


def _parser(stock: Any) -> Any:
    """Return MACE's parser with our option, which a `--config` file can then hold too."""
    parser = stock()
    parser.add_argument(
        "--edges_per_batch",
        type=int,
        help="framefeed: fill each rank's training batches with up to this many edges, in place of "
        "--batch_size frames",
    )
    return parser


def _run(stock: Any, args: argparse.Namespace) -> None:
    """Do as MACE's `run`, on our loader if that covers the run, or else on MACE's."""
    log = logging.getLogger()
    handlers = list(log.handlers)
    try:
        if args.data_aug_magmom:
            raise NotCovered("--data_aug_magmom rotates the frames one by one")
        with replaced(_data_hooks(args)):
            stock(copy.deepcopy(args))  # MACE changes them.
        return
    except NotCovered as error:
        reason = str(error)
    if args.edges_per_batch is not None:
        raise DataError(f"{reason}, so MACE's own loader is needed. Leave out --edges_per_batch.")
    warn_of_own_loader(reason)
    if added := set(log.handlers) - set(handlers):
        logging.warning(f"{reason}, so the set-up starts again without framefeed.")
    for handler in added:  # MACE is about to add them again.
        log.removeHandler(handler)
        handler.close()
    stock(args)


def _data_hooks(args: argparse.Namespace) -> dict[tuple[object, str], object]:
    """Return what is to replace each of MACE's names. A partial function gets the original."""
    return {
        (run_train, "get_dataset_from_xyz"): read_sets,
        (multihead_tools, "get_dataset_from_xyz"): read_sets,
        (run_train, "load_dataset_for_path"): _load_dataset,
        (data.AtomicData, "from_config"): partial(_from_config, data.AtomicData.from_config),
        (dataloader, "DataLoader"): partial(_data_loader, dataloader.DataLoader),
        (data, "compute_average_E0s"): _average_energies,
        (data, "estimate_e0s_from_foundation"): partial(
            _estimate_energies, data.estimate_e0s_from_foundation
        ),
        (modules, "compute_avg_num_neighbors"): _mean_neighbors,
        (modules, "scaling_classes"): {
            "std_scaling": partial(_scaling, by_forces=False),
            "rms_forces_scaling": partial(_scaling, by_forces=True),
        },
        (tools, "train"): partial(_train, tools.train, args),
    }


def _load_dataset(
    file_path: Any,
    r_max: float,
    z_table: Any,
    heads: list[str],
    head_config: Any,
    collection: FrameSet | None = None,
) -> Graphs:
    """Return the graphs of a set that has been read, or else of an HDF5 file or folder."""
    if collection is None:
        collection = read_hdf5(file_path, head_config.head_name, heads)
    return Graphs.of(collection, z_table, r_max, heads)


def _from_config(stock: Any, config: Any, *arguments: Any, **options: Any) -> Any:
    """Return the graphs of a whole set, or the one graph of a configuration of MACE's."""
    make = Graphs.of if isinstance(config, FrameSet) else stock
    return make(config, *arguments, **options)


def _data_loader(stock: Any, dataset: Any, **options: Any) -> Any:
    """Return our loader for our graphs, and MACE's for its own, as of a `--test_dir`."""
    members = find_graphs(dataset)
    return GraphLoader(Graphs.joined(members), **options) if members else stock(dataset, **options)


def _average_energies(frames: FrameSet, z_table: Any) -> dict[int, float]:
    return fit_reference_energies(frames.dataset, z_table.zs)


def _estimate_energies(stock: Any, collections_train: FrameSet, **options: Any) -> Any:
    """Leave the estimate to MACE, which runs the foundation model on one frame after another."""
    return stock(collections_train=collections_train.configurations(), **options)


def _mean_neighbors(loader: GraphLoader) -> float:
    found = count_pairs(loader.frames_of_a_pass(), loader.dataset.cutoff)
    return float(in_model_type(found.mean_neighbors or float("nan")))  # NaN if there is no pair.


def _scaling(loader: GraphLoader, references: Array, by_forces: bool) -> tuple[Array, Array]:
    """Return each head's shift and scale, in the shapes that MACE gives them."""
    elements = loader.dataset.elements
    if references.shape[1] != len(elements):
        raise NotCovered(f"There are {references.shape[1]} E0s for {len(elements)} elements")
    found = measure_scales(loader.frames_of_a_pass(), elements, references)
    scale = in_model_type(found.force_rms if by_forces else found.energy_std.squeeze())
    if (scale == 0).any():
        logging.warning("A head's scale is zero, so it is taken as 1")
        scale[scale == 0] = 1
    return in_model_type(found.energy_mean.squeeze()), scale


def _train(
    stock: Any, args: Any, train_loader: GraphLoader, start_epoch: int, **options: Any
) -> None:
    """Train from an epoch on, on the batches that an unbroken run would have had."""
    if args.edges_per_batch is None:
        if start_epoch:
            logging.info(f"framefeed goes on with the order of epoch {start_epoch}")
        train_loader.skip_epochs(start_epoch)
        stock(train_loader=train_loader, start_epoch=start_epoch, **options)
        return
    with loader_by_edges(train_loader, args.edges_per_batch, args.seed) as loader:
        loader.set_epoch(start_epoch)
        stock(train_loader=loader, start_epoch=start_epoch, **options)
