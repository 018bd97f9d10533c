"""Steps of DeePMD's real trainer: a small network, 7 to 10 atom molecules, batch 32, no workers.

One process makes three trainers from the same input file: with DeePMD's loader, with framefeed's,
and with framefeed's batches recorded beforehand and replayed from memory. They take the same steps
in interleaved rounds, each through the trainer's own loop, and must end with equal weights.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

from bench.harness import Median, Result, Rival, main, race, same
from bench.hosts import ROOT, hosts_python

STEPS, ROUNDS = 25, 7
CONFIG = {
    "model": {
        "type_map": ["C", "H", "O"],
        "descriptor": {
            "type": "se_e2_a",
            "sel": [4, 4, 4],
            "rcut": 4.0,
            "rcut_smth": 0.5,
            "neuron": [10, 20],
            "axis_neuron": 4,
            "seed": 1,
        },
        "fitting_net": {"neuron": [32, 32], "seed": 1},
    },
    "learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-4, "decay_steps": 10},
    "loss": {"type": "ener"},
    "optimizer": {"type": "Adam"},
    "training": {
        "training_data": {"systems": "molecules", "batch_size": 32},
        "numb_steps": STEPS,
        "seed": 1,
        "disp_training": False,
        "time_training": False,
    },
}


def write(root, frames=1600):
    rng = np.random.default_rng(0)
    for atoms in range(7, 11):
        system = root / str(atoms)
        (system / "set.000").mkdir(parents=True)
        np.savetxt(system / "type.raw", np.arange(atoms) % 3, "%d")
        (system / "type_map.raw").write_text("C\nH\nO\n")
        (system / "nopbc").touch()
        for key, width in {"coord": 3 * atoms, "force": 3 * atoms, "energy": 1}.items():
            np.save(system / f"set.000/{key}.npy", 4 * rng.random((frames, width), np.float32))


def measure():
    """Runs where the trainer is installed, in the folder of the data."""
    from deepmd.pt.entrypoints.main import get_trainer
    from deepmd.utils.argcheck import normalize

    from framefeed.compat.deepmd.hooks import install

    def stepping(name):
        trainer = trainers[name] = get_trainer(normalize(CONFIG))
        trainer.save_model = lambda path, **_: Path(path).touch()  # Saving is no part of a step.
        state = torch.get_rng_state()
        if name == "memory":
            batches = [next(trainer.training_data) for _ in range(STEPS * (ROUNDS + 1))]
            trainer.training_data = iter(batches)

        def work():
            nonlocal state
            torch.set_rng_state(state)
            trainer.run()
            state = torch.get_rng_state()
            return STEPS

        return work

    trainers = {}
    contenders = {"stock": stepping("stock")}
    install()
    contenders |= {name: stepping(name) for name in ("ours", "memory")}
    times = race(contenders, ROUNDS)
    for ours, *others in zip(*(t.model.parameters() for t in trainers.values()), strict=True):
        for other in others:
            same(ours.detach(), other.detach())
    Path("times.json").write_text(json.dumps({n: t.rounds for n, t in times.items()}))


def run(folder):
    folder = folder / "trainer"
    write(folder / "molecules")
    subprocess.run(
        [hosts_python(), "-c", "from bench.deepmd.trainer import measure; measure()"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "NUM_WORKERS": "0", "DEVICE": "cpu"},
        check=True,
    )
    rounds = json.loads((folder / "times.json").read_text())
    times = {name: Median.of([t / 1000 for t in each]) for name, each in rounds.items()}
    label, ours = "dp --pt train, 7 to 10 atoms, batch 32", times["ours"]
    yield Result(label, "batches already in memory", ours, times["memory"], 1 / 1.15, "ms/step")
    yield Result(label, "DeePMD's loader", ours, times["stock"], unit="ms/step", rival=Rival.PEER)


if __name__ == "__main__":
    main(run)
