"""The examples in pipelines/: they run through DALI, deliver the right values, and learn."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.support import ROOT, assert_same, load

pytest.importorskip("nvidia.dali")

from pipelines import atomistic, ptychography, synthetic


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One torch thread: the models are tiny, and tests run side by side."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield request.param
    torch.set_num_threads(threads)


@pytest.fixture
def losses(device, monkeypatch, capsys):
    """Runs a pipeline as a script, and gives the losses that it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--device", device])
        runpy.run_path(str(ROOT / "pipelines" / f"{name}.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    return run


@pytest.mark.parametrize("name", ["ptychography", "atomistic", "features", "synthetic"])
def test_the_loss_falls_on_data_that_the_pipeline_makes(name, losses):
    first, *_, last = losses(name)
    assert last < 0.8 * first


def test_the_loss_falls_on_the_siemens_star(siemens_star, losses):
    first, *_, last = losses("ptychography", f"{siemens_star}#data", "--epochs", 3)
    assert last < 0.8 * first


def test_star_patterns_are_padded_resampled_and_normalised(siemens_star, device):
    with ptychography.pipeline(f"{siemens_star}#data", device) as batches:
        batch = next(iter(batches))
    patterns = torch.from_numpy(np.load(siemens_star)["data"][0])[batch["frame_index"].cpu()]
    padded = torch.nn.functional.pad(patterns, (32,) * 4)[:, None]
    large = torch.nn.functional.interpolate(padded, scale_factor=2, mode="bilinear")[:, 0] / 4
    amplitude = large.clamp(min=0).sqrt()
    deviation, mean = torch.std_mean(amplitude, (1, 2), correction=0, keepdim=True)
    expected = (amplitude - mean) / deviation
    torch.testing.assert_close(batch["frames"].cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("system", "epochs"), [("water", 2), ("type-sel", 6), ("nopbc", 3)])
def test_the_loss_falls_on_real_systems(real_data, losses, system, epochs):
    first, *_, last = losses("atomistic", real_data / "deepmd" / system, "--epochs", epochs)
    assert last < 0.99 * first


def test_selected_atoms_get_their_dipoles_and_frames_are_centred(real_data, device):
    system = real_data / "deepmd/type-sel"
    with atomistic.pipeline(atomistic.open_systems(system), device) as batches:
        (batch,) = batches
    frames = batch["frame_index"].cpu().numpy()
    dipoles, coord = (
        np.load(system / f"set.000/{key}.npy")[frames].reshape(10, -1, 3).astype("float32")
        for key in ("atomic_dipole", "coord")
    )
    assert_same(batch["atom_dipole"], dipoles)
    assert batch["find_atom_dipole"].all()
    np.testing.assert_allclose(
        batch["coord"].cpu(), coord - coord.mean(1, keepdims=True), atol=1e-5
    )


@pytest.mark.parametrize("rows", [0, 1, 35, 64])
def test_mini_batched_inference_equals_one_pass_over_the_collection(rows, device):
    torch.manual_seed(0)
    model = synthetic.Model()
    whole = load(ff.synthetic(64, synthetic.FIELDS, seed=43))
    particles = torch.stack([whole["pt"], whole["eta"], whole["phi"]], 1)
    expected = model({"particle": particles, "image": whole["image"] - 0.5}).detach()
    outputs = synthetic.infer(model, rows, 32, device)
    torch.testing.assert_close(outputs, expected[:rows], rtol=1e-3, atol=1e-3)
