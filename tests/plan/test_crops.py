"""A `Crop` that comes first narrows the read, and changes no value."""

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.datasets.patches.cutting import bytes_read, in_hdf5, numbered
from tests.support import assert_same, load, saved

CROP = ff.Crop((5, 9, 20, 28))
CHAINS = {
    "alone": ([CROP], lambda x: x[..., 5:9, 20:28]),
    "one column": ([ff.Crop((5, 9, 20, 21))], lambda x: x[..., 5:9, 20:21]),
    "turned": (
        [ff.Orient(True, True, True), ff.Crop((20, 28, 5, 9)), ff.Orient(flip_rows=True)],
        lambda x: x[..., ::-1, ::-1].swapaxes(-1, -2)[..., 20:28, 5:9][..., ::-1, :],
    ),
    "binned": (
        [CROP, ff.Bin(4)],
        lambda x: x[..., 5:9, 20:28].reshape(*x.shape[:-2], 1, 4, 2, 4).sum((-3, -1), "f4"),
    ),
    "scaled first": (
        [ff.Scale(2), CROP, ff.Pad((1, 0, 0, 0))],
        lambda x: np.insert(2 * x[..., 5:9, 20:28], 0, 0, axis=-2),
    ),
}


@pytest.mark.parametrize("frame", [(64, 256), (3, 64, 256), (16, 8192)], ids=str)
@pytest.mark.parametrize("chain", CHAINS)
def test_frames_are_read_only_around_the_window(executor, tmp_path, frame, chain):
    ops, model = CHAINS[chain]
    frames = numbered((5, *frame), "f4")
    paths = [saved(tmp_path / "a.npy", frames[:3]), saved(tmp_path / "b.npy", frames[3:])]
    dataset = ff.open_frames(paths).subset(slice(None, None, -2)).transform("frames", *ops)
    for io in ("pread", "mmap"):
        assert_same(load(dataset, **executor | {"io": io})["frames"], model(frames[::-2]))
    assert bytes_read(dataset, [1])["pread"] <= frames[0].nbytes / 16


@pytest.mark.parametrize("shape", [(1,), (2,), (2, 40, 100)], ids=str)
@pytest.mark.parametrize("resident", [False, True])
def test_patches_are_read_only_around_the_window(tmp_path, shape, resident):
    array = numbered((4, 64, 256), "f4")
    whole = ff.open_patches(saved(tmp_path / "a.npy", array), shape, step=30)
    cropped = whole.transform("frames", CROP)
    expected = load(whole)["frames"][..., 5:9, 20:28]
    assert_same(load(cropped, resident=resident)["frames"], expected)
    assert bytes_read(cropped, [1])["pread"] <= bytes_read(whole, [1])["pread"] / 8


@pytest.mark.parametrize("opener", [ff.open_frames, lambda path: ff.open_patches(path, (1,))])
def test_only_the_blocks_of_the_window_are_read(tmp_path, opener):
    array = numbered((3, 64, 64), "f4")
    whole = opener(in_hdf5(tmp_path, array, chunks=(1, 16, 16), compression="gzip"))
    cropped = whole.transform("frames", CROP)
    assert_same(load(cropped)["frames"].reshape(3, 4, 8), array[:, 5:9, 20:28])
    assert bytes_read(cropped, [1])["pread"] <= bytes_read(whole, [1])["pread"] / 8


def test_packed_fortran_and_ragged_frames_keep_their_values(tmp_path):
    stored = numbered((3, 128, 256), "i2")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = stored
        file["x"].attrs["scale_factor"] = np.float32(0.5)
    fortran = saved(tmp_path / "f.npy", np.asfortranarray(stored.transpose(1, 2, 0)))
    rows = ff.Ragged(saved(tmp_path / "r.npy", stored.reshape(-1, 256)), [0, 128, 256, 384])
    for dataset, values in (
        (ff.open_frames(tmp_path / "x.h5"), stored * np.float32(0.5)),
        (ff.open_frames(fortran, frames_last=True), stored),
        (ff.open_frames(rows), stored),
    ):
        cropped = dataset.transform("frames", CROP)
        assert_same(load(cropped, io="pread")["frames"], values[:, 5:9, 20:28])
        assert bytes_read(cropped, [1])["pread"] <= stored[0].nbytes / 8


@pytest.mark.parametrize(("side", "window"), [(32, (0, 2, 0, 2)), (256, (8, 248, 8, 248))])
def test_frames_stay_whole_where_little_would_be_saved(tmp_path, side, window):
    frames = numbered((4, side, side))
    dataset = ff.open_frames(saved(tmp_path / "a.npy", frames)).transform("frames", ff.Crop(window))
    assert bytes_read(dataset, range(4)) == {"pread": frames.nbytes}


def test_a_state_does_not_depend_on_the_crop(tmp_path):
    dataset = ff.open_frames(saved(tmp_path / "a.npy", numbered((4, 64, 256))))
    state = ff.Loader(dataset, 2, device="cpu").state_dict()
    assert ff.Loader(dataset.transform("frames", CROP), 2, device="cpu").state_dict() == state
