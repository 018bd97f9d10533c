"""The examples in pipelines/: they run through DALI, deliver the right values, and learn."""

import importlib
import re
import runpy
import sys
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, pad

import framefeed as ff
from tests.formats.classic_netcdf import classic
from tests.real import EIGER, eiger_frames, everywhere, options_for, water_arrays
from tests.support import ROOT, assert_same, load

pytestmark = [pytest.mark.extras, pytest.mark.needs("nvidia.dali")]


def script(name):
    return importlib.import_module(f"pipelines.{name}")


@pytest.fixture(autouse=True)
def one_thread():
    """One torch thread: the models are tiny, and tests run side by side."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs a pipeline as a script, and gives the losses that it prints."""

    def run(name, *arguments, **options):
        flags = [f"--{option}={value}" for option, value in options.items()]
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), *flags])
        runpy.run_path(str(ROOT / "pipelines" / f"{name}.py"), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    return run


@pytest.fixture
def losses(run_script, device):
    """Runs a script on the CPU or a card."""
    return partial(run_script, device=device)


@pytest.mark.parametrize("name", ["ptychography", "atomistic", "features", "synthetic", "forecast"])
@pytest.mark.slow
def test_the_loss_falls_on_data_that_the_pipeline_makes(name, losses):
    first, *_, last = losses(name)
    assert last < 0.8 * first


@pytest.mark.slow
def test_the_forecast_learns_from_netcdf_files_with_missing_values(tmp_path, losses):
    values = script("forecast").waves()[:, 1]
    values[:, :3, :5] = np.nan
    for year, part in enumerate(np.split(values, 2)):
        classic(tmp_path / f"{year}.nc", {"sst": (("time", "y", "x"), part, {})})
    first, *_, last = losses("forecast", tmp_path / "*.nc#sst")
    assert last < 0.8 * first


def test_the_forecast_has_under_60_lines():
    assert len((ROOT / "pipelines/forecast.py").read_text().splitlines()) < 60


@pytest.mark.slow
def test_the_loss_falls_on_the_siemens_star(siemens_star, losses):
    first, *_, last = losses("ptychography", f"{siemens_star}#data", "--epochs", 3)
    assert last < 0.8 * first


def assert_patterns_are_prepared(path, stored, options):
    """Assert that an epoch of the ptychography pipeline is `stored`, prepared by torch."""
    seen = []
    with script("ptychography").pipeline(path, **options) as batches:
        for batch in batches:
            seen += (frames := batch["frame_index"].tolist())
            patterns = torch.from_numpy(stored[frames].astype("float32"))
            rows, columns = (side // 4 for side in patterns.shape[1:])
            padded = pad(patterns, (columns, columns, rows, rows))[:, None]
            large = interpolate(padded, scale_factor=2, mode="bilinear")[:, 0] / 4
            amplitude = large.clamp_(min=0).sqrt_()
            deviation, mean = torch.std_mean(amplitude, (1, 2), correction=0, keepdim=True)
            expected = amplitude.sub_(mean).div_(deviation)
            torch.testing.assert_close(batch["frames"].cpu(), expected, rtol=1e-3, atol=1e-3)
    assert sorted(seen) == list(range(len(stored)))


@pytest.mark.slow
@everywhere
def test_star_patterns_are_padded_resampled_and_normalised(siemens_star, place, request):
    stored = np.load(siemens_star)["data"][0]
    assert_patterns_are_prepared(f"{siemens_star}#data", stored, options_for(place, request))


@pytest.mark.slow
@pytest.mark.needs("hdf5plugin")
@everywhere
def test_the_eiger_frame_is_padded_resampled_and_normalised(real_data, place, request):
    stored = eiger_frames(real_data)
    assert_patterns_are_prepared(real_data / EIGER, stored, options_for(place, request))


@everywhere
def test_water_frames_are_centred_and_keep_their_forces(real_data, place, request):
    options = options_for(place, request)
    atomistic, expected = script("atomistic"), water_arrays(real_data)
    seen = []
    with atomistic.pipeline(
        atomistic.open_systems(real_data / "deepmd/water"), **options
    ) as batches:
        for batch in batches:
            seen += (frames := batch["frame_index"].tolist())
            coord = expected["coord"][frames].reshape(len(frames), -1, 3)
            centred = coord - coord.mean(1, np.float64, keepdims=True)
            np.testing.assert_allclose(batch["coord"].cpu(), centred, atol=1e-4)
            for key in ("force", "box"):
                assert_same(batch[key].flatten(1), expected[key][frames])
    assert sorted(seen) == list(range(len(expected["coord"])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data"), [("atomistic", "{real}/deepmd/water"), ("ptychography", "{star}#data")]
)
@everywhere
def test_a_script_prints_the_same_loss_on_real_data_everywhere(
    name, data, real_data, siemens_star, place, request, run_script
):
    options = options_for(place, request)
    path = data.format(real=real_data, star=siemens_star)
    (loss,) = run_script(name, path, epochs=1, **options)
    assert loss == pytest.approx(loss_on_the_cpu(name, path), rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["features", "synthetic"])
def test_the_scripts_without_real_data_learn_on_the_simulated_gpu(name, simulated, run_script):
    first, *_, last = run_script(name, device="cuda")
    assert last < 0.8 * first
    assert simulated.launches


@cache
def loss_on_the_cpu(name, path):
    return next(script(name).train(path, "cpu", epochs=1, backend="native"))


@pytest.mark.parametrize(("system", "epochs"), [("water", 2), ("type-sel", 6), ("nopbc", 3)])
@pytest.mark.slow
def test_the_loss_falls_on_real_systems(real_data, losses, system, epochs):
    first, *_, last = losses("atomistic", real_data / "deepmd" / system, "--epochs", epochs)
    assert last < 0.99 * first


def test_selected_atoms_get_their_dipoles_and_frames_are_centred(real_data, device):
    atomistic, system = script("atomistic"), real_data / "deepmd/type-sel"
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
    synthetic = script("synthetic")
    torch.manual_seed(0)
    model = synthetic.Model()
    whole = load(ff.synthetic(64, synthetic.FIELDS, seed=43))
    particles = torch.stack([whole["pt"], whole["eta"], whole["phi"]], 1)
    expected = model({"particle": particles, "image": whole["image"] - 0.5}).detach()
    outputs = synthetic.infer(model, rows, 32, device)
    torch.testing.assert_close(outputs, expected[:rows], rtol=1e-3, atol=1e-3)
