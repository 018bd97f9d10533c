"""Run MACE's trainer in this process, with its own loader or with framefeed's."""

import importlib
import inspect
import json
import logging
import sys
import warnings
from contextlib import chdir, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

TINY = [
    *("--name=run", "--r_max=3.5", "--hidden_irreps=4x0e", "--max_ell=1", "--correlation=1"),
    *("--num_interactions=1", "--radial_MLP=[4]", "--num_radial_basis=4", "--plot=False"),
    *("--batch_size=4", "--valid_batch_size=3"),
]


def made_up(count, seed=0, elements=(1, 8), **isolated):
    """Return crystals, sheets and molecules with every label and weight, each in only some."""
    from ase import Atoms

    rng = np.random.default_rng(seed)
    frames = [
        Atoms(symbol, info={"config_type": "IsolatedAtom", "REF_energy": energy})
        for symbol, energy in isolated.items()
    ]
    for number in range(count):
        size, pbc = int(rng.integers(2, 7)), [(1, 1, 1), (1, 1, 0), (0, 0, 0)][number % 3]
        cell = (4 * np.eye(3) + rng.normal(0, 0.2, (3, 3))) * np.c_[list(pbc)]
        atoms = Atoms(rng.choice(elements, size), 4 * rng.random((size, 3)), cell=cell, pbc=pbc)
        shapes = {"REF_stress": [6, 9][number % 2], "REF_virials": (3, 3), "mu": 3, "alpha": 9}
        info = {key: rng.normal(size=shape) for key, shape in shapes.items()}
        info |= {"total_charge": -1, "total_spin": 3, "elec_temp": 0.5, "dipole": rng.random(3)}
        info |= {"config_type": ["bulk", "thin film"][size % 2], "config_weight": rng.random()}
        for label in "energy", "forces", "stress", "virials", "dipole":
            info[f"config_{label}_weight"] = rng.random()
        atoms.info = {key: value for key, value in info.items() if rng.random() < 0.6}
        atoms.info |= {"REF_energy": rng.normal(-size), "head": "unheeded", "Energy": 7.0}
        for key, shape in {"REF_forces": (size, 3), "REF_charges": size, "q": size}.items():
            if rng.random() < 0.8:
                atoms.new_array(key, rng.normal(size=shape))
        frames.append(atoms)
    return frames


def write(path, frames):
    import ase.io

    ase.io.write(path, frames)
    return path


def write_hdf5(path, frames):
    import h5py
    from mace import data

    keys = data.KeySpecification.from_defaults()
    with h5py.File(path, "w") as file:
        data.save_configurations_as_HDF5(data.config_from_atoms_list(frames, keys), 0, file)
    return path


def stock(arguments):
    from mace.cli import run_train

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["mace_run_train", *arguments])
        run_train.main()


def ours(arguments):
    """Run `framefeed mace`, and fail if it stands aside."""
    from framefeed.compat.mace_train import main

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*own loader")
        warnings.filterwarnings("ignore", "MACE v1.0")  # These are laid at the door of its caller.
        main(arguments)


@contextmanager
def inside(folder):
    """Work in a folder, and then undo what MACE has done to the process."""
    from mace.cli import run_train

    log, dtype = logging.getLogger(), torch.get_default_dtype()
    level, handlers = log.level, list(log.handlers)
    folder.mkdir(exist_ok=True)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "filters", [])
        patch.setattr(run_train, "jit", None)  # The export is slow, and may fail.
        try:
            yield patch
        finally:
            torch.set_default_dtype(dtype)
            log.setLevel(level)
            for handler in set(log.handlers) - set(handlers):
                log.removeHandler(handler)
                handler.close()


class _SetUpDone(Exception):
    pass


def set_up(program, folder, *arguments):
    """Return the local variables of MACE's `run`, once it has its loaders and its statistics."""
    from mace.cli import run_train
    from mace.tools import model_script_utils

    def stop(*_):
        raise _SetUpDone(SimpleNamespace(**inspect.currentframe().f_back.f_locals))

    with inside(folder) as patch, pytest.raises(_SetUpDone) as done:
        patch.setattr(model_script_utils, "_build_model", lambda *_: torch.nn.Linear(1, 1))
        patch.setattr(run_train, "get_params_options", stop)
        program([*TINY, *map(str, arguments)])
    return done.value.args[0]


def train(program, folder, *arguments):
    """Train to the end. Return the energies and the number of edges of each step's batch."""
    trainer, steps = importlib.import_module("mace.tools.train"), []
    take_step = trainer.take_step

    def noting(batch, **options):
        steps.append({"energies": batch.energy.tolist(), "edges": batch.edge_index.shape[1]})
        return take_step(batch=batch, **options)

    with inside(folder) as patch:
        patch.setattr(trainer, "take_step", noting)
        program([*TINY, *map(str, arguments)])
    return steps


def losses(folder):
    """Return every loss that a run has recorded, in training and in validation."""
    (results,) = folder.glob("results/*.txt")
    return [json.loads(line)["loss"] for line in results.read_text().splitlines()]


def log_of(folder):
    return (folder / "logs/run_run-123.log").read_text()


def error_tables(folder):
    return [line for line in log_of(folder).splitlines() if line.startswith("|")]


def assert_same_batch(mine, theirs, tolerance):
    """Every tensor of MACE's batch has to be in ours. The edges may come in another order."""
    mine, theirs = mine.to_dict(), theirs.to_dict()
    for batch in mine, theirs:
        rows = np.vstack([batch["edge_index"].numpy(), batch["unit_shifts"].numpy().T])
        order = np.lexsort(rows)
        batch["edge_index"] = batch["edge_index"][:, order]
        batch |= {key: batch[key][order] for key in ("shifts", "unit_shifts")}
    torch.testing.assert_close(
        {key: mine[key] for key in theirs}, theirs, rtol=tolerance, atol=tolerance
    )


def assert_same_set_up(mine, theirs):
    """The statistics have to agree, and so has every batch of every loader, in order."""
    dtype = getattr(torch, theirs.args.default_dtype)
    tolerance = 1e-9 if dtype == torch.float64 else 1e-4
    assert mine.heads == theirs.heads and mine.z_table.zs == theirs.z_table.zs
    assert mine.args.avg_num_neighbors == pytest.approx(theirs.args.avg_num_neighbors, tolerance)
    pairs = [(mine.args.mean, theirs.args.mean), (mine.args.std, theirs.args.std)]
    for ours_, expected in [*pairs, (mine.atomic_energies, theirs.atomic_energies)]:
        if expected is not None:
            np.testing.assert_allclose(ours_, expected, tolerance, tolerance, strict=True)
        assert (ours_ is None) == (expected is None)

    def loaders(run):
        of_heads = [head.train_loader for head in run.head_configs]
        return [run.train_loader, *of_heads, *run.valid_loaders.values()]

    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        for loader, expected in zip(loaders(mine), loaders(theirs), strict=True):
            assert len(loader) == len(expected)
            for batches in zip(loader, expected, strict=True):
                assert_same_batch(*batches, tolerance)
    finally:
        torch.set_default_dtype(before)
