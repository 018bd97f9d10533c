"""`nequip-train` as its own program, on configurations that differ only in `_target_` lines."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.hosts.test_nequip_batches import LOADER, MODULE, NAMES, THEIR_LOADER, THEIR_MODULE, usual
from tests.support import ROOT

pytestmark = pytest.mark.hosts

TRAIN, VALID, TEST = 22, 7, 5


def config_for(real_data, module, loader, *, epochs, shuffle=False, devices=1):
    frames = f"{real_data}/atoms/3bpa_train_300K.xyz@:{TRAIN + VALID + TEST}"
    metrics = {"_target_": "nequip.train.EnergyForceMetrics"}
    return {
        "run": ["train", "test"],
        "data": {
            "_target_": module,
            "seed": 456,
            "split_dataset": {"file_path": frames, "train": TRAIN, "val": VALID, "test": TEST},
            "transforms": usual(),
            "train_dataloader": {"_target_": loader, "batch_size": 3, "shuffle": shuffle},
            "val_dataloader": {"_target_": loader, "batch_size": 1, "num_workers": 0},
            "test_dataloader": {"_target_": loader, "batch_size": 4},
            "stats_manager": {
                "_target_": "nequip.data.CommonDataStatisticsManager",
                "dataloader_kwargs": {"batch_size": 10},
                "type_names": NAMES,
            },
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            "accelerator": "cpu",
            "devices": devices,
            "max_epochs": epochs,
            "logger": False,
            "enable_progress_bar": False,
        },
        "training_module": {
            "_target_": "nequip.train.EMALightningModule",
            "loss": {"_target_": "nequip.train.EnergyForceLoss"},
            "val_metrics": metrics,
            "test_metrics": metrics,
            "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.01},
            "model": {
                "_target_": "nequip.model.NequIPGNNModel",
                "seed": 456,
                "model_dtype": "float64",
                "type_names": NAMES,
                "r_max": 4.0,
                "l_max": 0,
                "num_layers": 2,
                "num_features": 4,
                "radial_mlp_depth": 1,
                "radial_mlp_width": 4,
                "avg_num_neighbors": "${training_data_stats:num_neighbors_mean}",
                "per_type_energy_scales": "${training_data_stats:per_type_forces_rms}",
                "per_type_energy_shifts": "${training_data_stats:per_atom_energy_mean}",
            },
        },
    }


def train(folder, config, *, every=None, environments=({},)):
    """Run the program once for each environment, and return what each rank has recorded."""
    folder.mkdir()
    saving = {"dirpath": str(folder), "filename": "{step}", "save_top_k": -1}
    config["trainer"]["callbacks"] = [
        {"_target_": "tests.hosts.nequip_support.Recorder", "folder": str(folder)},
        {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", **saving}
        | {"every_n_train_steps": every},
    ]
    (folder / "config.yaml").write_text(json.dumps(config))
    common = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    common["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [Path(sys.executable).with_name("nequip-train"), "-cn", "config.yaml"]
    with open(folder / "log", "w") as log:
        ranks = [
            subprocess.Popen(
                command, cwd=folder, env=os.environ | common | own, stdout=log, stderr=log
            )
            for own in environments
        ]
        try:
            codes = [rank.wait(timeout=400) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert not any(codes), (folder / "log").read_text()[-5000:]
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def frames_in(ranks, stage, epoch=None):
    batches = (each for rank in ranks for at, each in rank[stage] if epoch in (None, at))
    return sorted(energy for batch in batches for energy in batch)


def numbers(rank):
    """The statistics that the model was built with, and the metrics."""
    names = "avg_num_neighbors", "per_type_energy_scales", "per_type_energy_shifts"
    metrics = {name: value for name, value in rank.items() if "_epoch/" in name}
    return [rank["model"][name] for name in names], metrics


@pytest.fixture(scope="module")
def stock(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nequip") / "stock"
    (rank,) = train(folder, config_for(real_data, THEIR_MODULE, THEIR_LOADER, epochs=2))
    assert {"test0_epoch/forces_mae", "val0_epoch/forces_mae"} <= rank.keys()
    return folder, rank


def test_other_loaders_alone_give_the_same_statistics_and_metrics(real_data, tmp_path, stock):
    (rank,) = train(tmp_path / "run", config_for(real_data, THEIR_MODULE, LOADER, epochs=2))
    torch.testing.assert_close(numbers(rank), numbers(stock[1]), rtol=1e-6, atol=0)


def test_a_checkpoint_from_nequips_own_loader_resumes(real_data, tmp_path, stock):
    folder, expected = stock
    config = config_for(real_data, MODULE, LOADER, epochs=2)
    (rank,) = train(tmp_path / "run", config | {"ckpt_path": str(folder / "step=8.ckpt")})
    assert rank["train"] == expected["train"][8:]
    torch.testing.assert_close(numbers(rank), numbers(expected), rtol=1e-6, atol=0)


def test_two_ranks_take_every_frame_once_and_resume_within_an_epoch(real_data, tmp_path, stock):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    config = config_for(real_data, MODULE, LOADER, epochs=2, shuffle=True, devices=2)
    # As under torchrun, each process knows its rank before the statistics are taken.
    environments = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = train(tmp_path / "whole", config, every=2, environments=environments)
    for stage, epoch in (("train", 0), ("train", 1), ("val", 0), ("val", 1), ("test", None)):
        assert frames_in(ranks, stage, epoch) == frames_in([stock[1]], stage, epoch)
    for rank in ranks:
        torch.testing.assert_close(numbers(rank)[0], numbers(stock[1])[0], rtol=1e-6, atol=0)
        assert len(rank["train"]) == 8 and rank["train"][0][1] != rank["train"][4][1]

    resumed = train(tmp_path / "rest", config | {"ckpt_path": str(tmp_path / "whole/step=2.ckpt")})
    for rank, whole in zip(resumed, ranks, strict=True):
        assert (rank["train"], rank["val"]) == (whole["train"][2:], whole["val"])
        torch.testing.assert_close(numbers(rank), numbers(whole), rtol=1e-6, atol=0)
