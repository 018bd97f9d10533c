"""`framefeed mace` trains as `mace_run_train` does: with heads, restarts, fine-tuning and ranks."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from itertools import chain
from pathlib import Path

import pytest

import framefeed as ff
from framefeed.compat.mace_train import main
from tests.hosts.mace_runs import (
    error_tables,
    inside,
    log_of,
    losses,
    made_up,
    ours,
    stock,
    train,
    write,
    write_hdf5,
)

pytestmark = pytest.mark.hosts

CONFIG = """
max_num_epochs: 3
valid_fraction: 0.2
E0s: average
loss: universal
ema: true
swa: true
start_swa: 2
heads:
  alloys:
    train_file: {alloys}
    test_file: {alloys}
  mixed:
    train_file: ../mixed.xyz
    test_file: ../tests.xyz
    test_dir: ../more
    config_type_weights: "{{'bulk': 2.5}}"
"""


def assert_same_training(folder, *arguments):
    """Return the steps, once both loaders have given the same losses and tables of errors."""
    mine, theirs = folder / "ours", folder / "stock"
    steps = train(ours, mine, *arguments)
    assert steps and steps == train(stock, theirs, *arguments)
    assert losses(mine) == pytest.approx(losses(theirs), rel=1e-6)
    assert error_tables(mine) == error_tables(theirs) != []
    return steps


@pytest.fixture(scope="module")
def alloys(real_data, tmp_path_factory):
    import ase.io

    frames = ase.io.read(real_data / "atoms/au_alloys_ref_keys.xyz", "::5")
    return write(tmp_path_factory.mktemp("alloys") / "alloys.xyz", frames)


@pytest.fixture(scope="module")
def on_alloys(alloys):
    return "--train_file", alloys, "--E0s=average"


@pytest.fixture(scope="module")
def foundation(tmp_path_factory):
    """The path of a model of hydrogen and oxygen."""
    folder = tmp_path_factory.mktemp("foundation")
    path = write(folder / "a.xyz", made_up(10))
    options = "--model=ScaleShiftMACE", "--num_interactions=2", "--radial_MLP=[4, 4, 4]"
    train(ours, folder, "--train_file", path, "--E0s=average", "--max_num_epochs=1", *options)
    return folder / "run.model"


def test_a_config_with_heads_and_test_sets_gives_maces_losses_and_tables(tmp_path, alloys):
    write(tmp_path / "mixed.xyz", made_up(14, H=-1.0, O=-2.0))
    write(tmp_path / "tests.xyz", made_up(9, 1))
    (tmp_path / "more").mkdir()
    write_hdf5(tmp_path / "more/stored_test.h5", made_up(3, 2))
    (tmp_path / "run.yaml").write_text(CONFIG.format(alloys=alloys))
    assert_same_training(tmp_path, "--config=../run.yaml")
    tables = "".join(error_tables(tmp_path / "ours"))
    assert "mixed_bulk_mixed" in tables and "mixed_stored_test" in tables


def test_lbfgs_takes_maces_steps(tmp_path):
    path = write(tmp_path / "a.xyz", made_up(7))
    options = "--train_file", path, "--E0s=average", "--lbfgs", "--max_num_epochs=1"
    train(ours, tmp_path / "ours", *options)
    train(stock, tmp_path / "stock", *options)
    assert losses(tmp_path / "ours") == pytest.approx(losses(tmp_path / "stock"), rel=1e-5)


def test_a_restart_goes_on_with_the_order_of_an_unbroken_run(tmp_path, on_alloys):
    options = *on_alloys, "--save_all_checkpoints", "--restart_latest"
    whole = train(stock, tmp_path / "whole", *options, "--max_num_epochs=4")
    train(ours, tmp_path / "broken", *options, "--max_num_epochs=3")
    rest = train(ours, tmp_path / "broken", *options, "--max_num_epochs=4", "--plot=True")
    # MACE does the epoch of its checkpoint again.
    assert rest == whole[len(whole) // 2 :] != whole[: len(whole) // 2]
    assert list((tmp_path / "broken/results").glob("*.png"))


def test_edges_per_batch_fills_batches_with_every_frame_and_resumes(tmp_path, on_alloys):
    (tmp_path / "run.yaml").write_text("edges_per_batch: 400")
    options = *on_alloys, "--config=run.yaml", "--save_all_checkpoints", "--restart_latest"
    steps = train(ours, tmp_path, *options, "--max_num_epochs=2")
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    frames = [sorted(chain(*(step["energies"] for step in epoch))) for epoch in (first, second)]
    assert first != second and frames[0] == frames[1] and len(set(frames[0])) == 18
    assert 300 < max(step["edges"] for step in steps) <= 400
    assert train(ours, tmp_path, *options, "--max_num_epochs=2") == second
    with pytest.raises(ff.DataError, match=r"alloys\.xyz has \d+ edges .* at least that, not 5\."):
        train(ours, tmp_path, *options, "--edges_per_batch=5")


@pytest.mark.parametrize("replay", ["../replay.xyz", "mp"])
def test_fine_tuning_with_a_replayed_head_gives_maces_losses(
    tmp_path, foundation, replay, monkeypatch
):
    from ase.calculators.singlepoint import SinglePointCalculator

    replayed = made_up(12, 2)
    write(tmp_path / "replay.xyz", replayed)
    # In place of the frames that MACE would download.
    for atoms in replayed:
        labels = {"forces": -atoms.positions, "stress": atoms.cell.cellpar() / 100}
        atoms.calc = SinglePointCalculator(atoms, energy=atoms.info["REF_energy"], **labels)
    (tmp_path / "mace").mkdir()
    write(tmp_path / "mp.xyz", replayed).rename(tmp_path / "mace/mp_traj_combinedxyz")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delattr(urllib.request, "urlretrieve")
    steps = assert_same_training(
        tmp_path,
        *("--train_file", write(tmp_path / "own.xyz", made_up(5, 3)), "--E0s=estimated"),
        *("--foundation_model", foundation, "--pt_train_file", replay, "--num_samples_pt=12"),
        *("--real_pt_data_ratio_threshold=0.8", "--max_num_epochs=1"),
    )
    assert len(steps) == (11 + 3 * 4) // 4  # The head of four frames comes three times.


def test_it_stands_aside_for_pseudolabels(tmp_path, foundation):
    path = write(tmp_path / "a.xyz", made_up(6))
    with pytest.warns(UserWarning, match="--pseudolabel_replay .* own loader"):
        train(
            main,
            tmp_path,
            *("--train_file", path, "--pt_train_file", path, "--foundation_model", foundation),
            *("--E0s=foundation", "--pseudolabel_replay=True", "--dry_run"),
        )
    assert "Pseudolabeling for pt_head" in log_of(tmp_path)


def run_rank(alloys):
    """Be one rank of three runs: with MACE's loader, with ours, and with ours by edges."""
    import torch.distributed

    from framefeed.cli.main import app

    def command(arguments):
        app(["mace", *arguments], standalone_mode=False)

    options = "--train_file", alloys, "--test_file", alloys, "--E0s=average", "--max_num_epochs=2"
    options += "--distributed", "--launcher=torchrun", "--valid_fraction=0.25"
    with inside(Path.cwd()) as patch:
        patch.setattr(torch.distributed, "destroy_process_group", lambda: None)  # They share one.
        steps = {
            "stock": train(stock, Path("stock"), *options),
            "ours": train(command, Path("ours"), *options),
            "edges": train(command, Path("edges"), *options, "--edges_per_batch=400"),
        }
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(steps))
    torch.distributed.destroy_process_group()


def test_two_ranks_take_maces_batches_or_equally_many_by_edges(tmp_path, alloys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": ":".join(paths)}
    code = f"from {__name__} import run_rank; run_rank({str(alloys)!r})"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code], cwd=tmp_path, env=shared | {"RANK": n, "LOCAL_RANK": n}
        )
        for n in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"rank{n}.json").read_text()) for n in "01")
    assert first["ours"] == first["stock"] != second["stock"] == second["ours"]
    mine, theirs = tmp_path / "ours", tmp_path / "stock"
    assert "framefeed reads" in log_of(mine) and "without framefeed" not in log_of(mine)
    assert sorted(losses(mine)) == pytest.approx(sorted(losses(theirs)), rel=1e-6)
    assert error_tables(mine) == error_tables(theirs) != []
    assert len(first["edges"]) == len(second["edges"])
    energies = [each for step in first["edges"] + second["edges"] for each in step["energies"]]
    assert len(energies) == 2 * len(set(energies)) == 2 * 15
