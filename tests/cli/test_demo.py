"""`framefeed demo`: it streams whatever it is given, and the batches that it times are right."""

import numpy as np
import pytest

import framefeed as ff
from tests.cli.test_commands import as_json, framefeed
from tests.real import EIGER, eiger_frames, everywhere, options_for, water_arrays
from tests.support import assert_same, noise, saved, write_system


@pytest.fixture
def streamed(monkeypatch):
    """The batches of the latest loader's first epoch, on the CPU."""
    batches = []

    class Watched(ff.Loader):
        def __iter__(self):
            if first := self.epoch == 0:
                batches.clear()
            for batch in super().__iter__():
                if first:
                    batches.append({name: tensor.cpu().clone() for name, tensor in batch.items()})
                yield batch

    monkeypatch.setattr(ff, "Loader", Watched)
    return batches


def assert_streams(path, expected, options, streamed, routes=("mmap", "pread", "direct")):
    (report,) = as_json("demo", *path, *(f"--{name}={value}" for name, value in options.items()))
    assert report["device"].startswith(options["device"])
    assert report["backend"] == options["backend"]
    assert report["route"] in routes
    assert streamed and report["frames_per_second"] > 0
    for batch in streamed:
        for key, array in expected.items():
            wanted = array[batch["frame_index"].numpy()]
            assert_same(batch[key].reshape(wanted.shape), wanted)


def test_with_no_path_it_streams_both_made_up_kinds_and_says_how():
    result = framefeed("demo", "--device", "cpu")
    assert result.stdout.count("device cpu, backend native, route ") == 2
    assert result.stdout.count("frames/s") == 2
    assert result.stderr.count("100%") == 2


@everywhere
def test_the_water_systems_equal_numpys(real_data, place, request, streamed):
    expected = {key: array.astype(float) for key, array in water_arrays(real_data).items()}
    assert_streams([real_data / "deepmd/water"], expected, options_for(place, request), streamed)


@everywhere
@pytest.mark.slow
def test_the_siemens_star_equals_numpys(siemens_star, place, request, streamed):
    expected = {"frames": np.load(siemens_star)["data"][0]}
    path = f"{siemens_star}#data", "--frame-ndim", 2
    assert_streams(path, expected, options_for(place, request), streamed)


@pytest.mark.extras
@pytest.mark.needs("hdf5plugin")
@everywhere
def test_the_eiger_frame_equals_h5pys(real_data, place, request, streamed):
    expected = {"frames": eiger_frames(real_data)}
    options = options_for(place, request)
    assert_streams([real_data / EIGER], expected, options, streamed, routes=["decoded"])


@pytest.mark.parametrize("widths", [1, 2])
def test_a_ragged_folder_with_missing_files_is_streamed_whole(tmp_path, streamed, widths):
    for number in range(6):
        saved(tmp_path / f"s{number}/x.npy", noise((number, 2)))
        saved(tmp_path / f"s{number}/image.npy", noise((3, 2 + number % widths)))
        saved(tmp_path / f"s{number}" / ("y.npy" if number % 3 else "z.npy"), np.float32(number))
    assert "frames/s" in framefeed("demo", tmp_path, "--device", "cpu").stdout
    assert sorted(i for batch in streamed for i in batch["frame_index"].tolist()) == [*range(6)]


def test_a_tree_of_unlike_systems_is_streamed_whole(tmp_path, streamed):
    write_system(tmp_path / "a/one", [1, 0], (3, 4), ["O", "H"], energy=1, hessian=36)
    write_system(tmp_path / "b", [0, 1, 1], (5,), ["C", "H"], periodic=False, force=9)
    framefeed("demo", tmp_path, "--device", "cpu")
    assert sorted(i for batch in streamed for i in batch["frame_index"].tolist()) == [*range(12)]


@pytest.mark.slow
def test_large_frames_come_in_small_batches(tmp_path, streamed):
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (3, 40 << 20)).flush()
    framefeed("demo", tmp_path / "sparse.npy", "--device", "cpu")
    assert max(len(batch["frames"]) for batch in streamed) == 2


def test_frames_of_no_bytes_are_streamed(tmp_path):
    (report,) = as_json("demo", saved(tmp_path / "x.npy", np.zeros((3, 0))), "--device", "cpu")
    assert report["frames_per_second"] > 0


def test_bad_arguments_are_named(tmp_path):
    empty, good = (saved(tmp_path / f"{count}.npy", np.zeros((count, 3))) for count in (0, 1))
    assert f"{empty} has no frames" in as_json("demo", empty, code=2)["error"]
    assert "backend must be" in as_json("demo", good, "--backend", "fast", code=2)["error"]
    assert "no PATH" in as_json("demo", "--frame-ndim", 2, code=2)["error"]
