"""`ff.open`."""

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.datasets.samples import clips, write_folder
from tests.support import assert_same, load, noise, saved, write_system


@pytest.mark.parametrize("address", ["a.npy", "*.npy", "b.npz", "b.npz#x", "c.h5", "c.h5#/scan/x"])
def test_array_files_are_frames(tmp_path, address):
    saved(tmp_path / "a.npy", array := noise((3, 2, 2)))
    np.savez(tmp_path / "b.npz", x=array)
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file["scan/x"] = array
    assert_same(load(ff.open(f"{tmp_path}/{address}"))["frames"], array)


@pytest.mark.parametrize(
    ("address", "frames"), [("", 7), ("deep", 7), ("deep/a", 3), ("deep/*", 7)]
)
def test_systems_are_found_at_any_depth(tmp_path, address, frames):
    write_system(tmp_path / "deep/a", [0, 1], (3,))
    write_system(tmp_path / "deep/b", [0, 1, 1], (2, 2))
    saved(tmp_path / "deep/a/weights.npy", np.ones(3))
    dataset = ff.open(tmp_path / address)
    assert (len(dataset), "atype" in dataset.fields) == (frames, True)


@pytest.mark.parametrize("name", ["water", "mixed-type", "one-frame", "one-system.hdf5"])
def test_real_systems_are_recognised(real_data, name):
    path = real_data / "deepmd" / name
    assert ff.open(path).fields == ff.open_deepmd(path).fields


@pytest.mark.parametrize("address", ["clips", "clips/", "cl*"])
def test_directories_of_npy_files_are_samples(tmp_path, address):
    write_folder(tmp_path / "clips", [{}, *clips([1, 2])])
    saved(tmp_path / "clips/mean.npy", np.zeros(4))
    dataset = ff.open(f"{tmp_path}/{address}")
    assert dataset.names == ["s000", "s001", "s002"]
    assert list(dataset.fields) == ["score", "tokens", "video"]


def test_a_folder_whose_first_samples_are_empty_is_still_one(tmp_path):
    assert len(ff.open(write_folder(tmp_path, [{}] * 40 + clips([1])))) == 41


def test_what_is_unclear_is_refused_with_a_way_out(tmp_path):
    with pytest.raises(FileNotFoundError):
        ff.open(tmp_path / "nowhere")
    with pytest.raises(ff.DataError, match="neither DeePMD systems"):
        ff.open(tmp_path)
    saved(tmp_path / "a.npy", np.zeros(2))
    with pytest.raises(ff.DataError, match=r"Pass a glob such as .*\*.npy"):
        ff.open(tmp_path)
    for name in "xy":
        write_folder(tmp_path / "splits" / name, clips([1]))
    with pytest.raises(ff.DataError, match="matches 2 .* ff.concat"):
        ff.open(tmp_path / "splits/*")


def test_options_go_to_the_opener_that_is_chosen(tmp_path):
    assert len(ff.open(saved(tmp_path / "scan.npy", noise((2, 3, 4, 4))), frame_ndim=2)) == 6
    folder = write_folder(tmp_path / "clips", clips([1, 2]))
    assert list(ff.open(folder, keys=["score"]).fields) == ["score"]
    write_system(tmp_path / "water", [0, 1], type_map=["O", "H"])
    assert ff.open(tmp_path / "water", type_map=["H", "O"]).type_map == ["H", "O"]
    with pytest.raises(TypeError, match="water holds DeePMD .* no option 'frame_ndim'.* type_map"):
        ff.open(tmp_path / "water", frame_ndim=2)


@pytest.mark.parametrize("address", ["v3_sharded.zarr", "v3_sharded.zarr/", "v3_*.zarr"])
def test_a_zarr_folder_is_frames(real_data, address):
    assert ff.open(f"{real_data}/scans/{address}", frame_ndim=1).scan_shape == (4, 4)
