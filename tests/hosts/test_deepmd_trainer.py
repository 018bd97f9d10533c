"""`framefeed dp` beside `dp`, each as its own program."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.datasets.deepmd.systems import to_hdf5, write_molecules
from tests.hosts.test_deepmd_lmdb import write_lmdb

pytestmark = pytest.mark.hosts

STOCK, OURS = ["-m", "deepmd"], ["-m", "framefeed", "dp"]


def config_for(systems, steps=24, **training_data):
    return {
        "model": {
            "type_map": ["O", "H", "C"],
            "descriptor": {
                "type": "se_e2_a",
                "sel": [8, 8, 8],
                "rcut": 4.0,
                "rcut_smth": 0.5,
                "neuron": [4, 8],
                "axis_neuron": 2,
                "seed": 1,
            },
            "fitting_net": {"neuron": [8], "seed": 1},
        },
        "learning_rate": {"type": "exp", "start_lr": 0.01, "stop_lr": 0.001, "decay_steps": 10},
        "loss": {"type": "ener", "start_pref_v": 1, "limit_pref_v": 1},
        "training": {
            "training_data": {"systems": systems, "batch_size": 3, **training_data},
            "numb_steps": steps,
            "seed": 7,
            "disp_freq": 1,
            "save_freq": 1000,
        },
    }


def train(folder, program, config, *options, workers=0):
    """What the program printed, and its learning curve."""
    folder.mkdir()
    (folder / "input.json").write_text(json.dumps(config))
    done = subprocess.run(
        [sys.executable, *program, "--pt", "train", "input.json", *options],
        cwd=folder,
        env={**os.environ, "NUM_WORKERS": str(workers), "OMP_NUM_THREADS": "1", "DEVICE": "cpu"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert json.loads((folder / "input.json").read_text()) == config
    return done.stdout + done.stderr, (folder / "lcurve.out").read_text()


def assert_same_training(tmp_path, config, *options, workers=0):
    said, ours = train(tmp_path / "ours", OURS, config, *options, workers=workers)
    _, theirs = train(tmp_path / "theirs", STOCK, config, *options, workers=workers)
    assert "framefeed reads" in said and "own loader" not in said
    assert len(np.loadtxt(ours.splitlines())) >= config["training"]["numb_steps"]
    assert ours == theirs


def test_the_curve_is_deepmds_with_validation_and_neighbour_statistics(tmp_path):
    data = write_molecules(tmp_path / "data")
    config = config_for(str(data), batch_size="auto:20", auto_prob="prob_sys_size;0:1:0.6;1:3:0.4")
    config["training"]["validation_data"] = {"systems": [str(data / "b")], "numb_btch": 2}
    config["validating"] = {"full_validation": True, "validation_freq": 12, "full_val_start": 0}
    assert_same_training(tmp_path, config)
    assert (tmp_path / "ours/val.log").read_text() == (tmp_path / "theirs/val.log").read_text()


def test_the_curve_is_deepmds_with_forked_workers_and_hdf5(tmp_path):
    file = to_hdf5(write_molecules(tmp_path / "data"), tmp_path / "data.h5", compression="gzip")
    config = config_for(str(file), batch_size=[2, 3, 4], sys_probs=[0.5, -1, -1])
    assert_same_training(tmp_path, config, "--skip-neighbor-stat", workers=2)


def test_the_curve_is_deepmds_on_real_molecules(tmp_path, real_data):
    config = config_for(str(real_data / "deepmd/nopbc"), batch_size="max:40", min_pair_dist=0.9)
    config["training"]["training_data"]["auto_prob"] = "prob_uniform"
    assert_same_training(tmp_path, config, "--skip-neighbor-stat")


def test_the_curve_is_deepmds_on_lmdb_with_frames_of_unequal_size(tmp_path):
    data = str(write_lmdb(tmp_path / "data.lmdb"))
    config = config_for(data, batch_size="mix:24")
    config["training"]["validation_data"] = {"systems": data, "batch_size": 2}
    assert_same_training(tmp_path, config)


def test_the_curve_is_deepmds_on_a_real_lmdb(tmp_path, real_data):
    config = config_for(str(real_data / "atoms/water_training.lmdb"), steps=8)
    assert_same_training(tmp_path, config, "--skip-neighbor-stat")


def test_the_curve_from_a_bucket_is_deepmds_from_a_disk(tmp_path, server, monkeypatch):
    data = write_molecules(server.folder / "data")
    for key, value in server.options.items():
        monkeypatch.setenv(f"AWS_{key.upper()}", value)
    local = config_for(sorted(str(system) for system in data.iterdir()), steps=8)
    _, theirs = train(tmp_path / "theirs", STOCK, local, "--skip-neighbor-stat")
    remote = config_for(server.s3("data"), steps=8)
    _, ours = train(tmp_path / "ours", OURS, remote, "--skip-neighbor-stat")
    assert ours == theirs


def test_atom_prefactors_train(tmp_path):
    config = config_for(str(write_molecules(tmp_path / "data", atom_pref=1)), steps=3)
    config["loss"] |= {"start_pref_pf": 1, "limit_pref_pf": 1}
    _, curve = train(tmp_path / "ours", OURS, config, "--skip-neighbor-stat")
    column = curve.split("\n")[0].split()[1:].index("rmse_pf_trn")
    assert (np.loadtxt(curve.splitlines())[:, column] > 0).all()


RECORDING = """
import json, os, sys
import torch
from deepmd.pt.train import training
from deepmd.pt.train.training import Trainer
from framefeed.compat.deepmd import main

# DeePMD gives each rank a GPU. These lines let the same code run on the CPU.
start, parallel = torch.distributed.init_process_group, training.DDP.__init__
torch.distributed.init_process_group = lambda backend: start("gloo")
torch.cuda.set_device = lambda rank: None
training.DDP.__init__ = lambda *a, device_ids, output_device, **options: parallel(*a, **options)

get_data, seen = Trainer.get_data, []

def recording(self, *arguments, **options):
    batch = get_data(self, *arguments, **options)
    if options.get("is_train", True):
        seen.append(batch[2]["fid"])
    return batch

Trainer.get_data = recording
main(sys.argv[1:])
with open(f"seen{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_two_ranks_share_each_pass_and_every_pass_is_new(tmp_path, monkeypatch, workers):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    file = to_hdf5(write_molecules(tmp_path / "data", frames=(7, 5)), tmp_path / "data.h5")
    (tmp_path / "record.py").write_text(RECORDING)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={port}", str(tmp_path / "record.py")]
    config = config_for([f"{file}#/a"], steps=12)
    train(tmp_path / "run", launch, config, "--skip-neighbor-stat", workers=workers)
    seen = np.array([json.loads((tmp_path / f"run/seen{r}.json").read_text()) for r in (0, 1)])
    passes = seen.reshape(2, 6, 6).transpose(1, 0, 2).reshape(6, 12).tolist()
    assert all(sorted(frames) == list(range(12)) for frames in passes)
    assert len({tuple(frames) for frames in passes}) == 6
