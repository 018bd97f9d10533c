"""How ops are fused and refused. Their values are checked with the kernels."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import framefeed as ff
from framefeed.datasets.dataset import contents
from tests.support import assert_near, assert_same, load, noise, saved

X = noise((4, 12, 10), "u2")


@pytest.mark.parametrize("fortran", [False, True])
def test_ptyrads_usual_chain_is_one_pass(executor, tmp_path, fortran):
    template = noise((11, 12))
    path = saved(tmp_path / "x.npy", np.asfortranarray(np.moveaxis(X, 0, 2)) if fortran else X)
    dataset = ff.open_frames(path, frames_last=fortran).transform(
        "frames",
        ff.Cast(torch.float32),
        ff.Orient(flip_rows=True, transpose=True),
        ff.Crop((1, 9, 2, 10)),
        ff.Scale(offset=-20),
        ff.Clip(min=0),
        ff.Scale(0.25),
        ff.Pad((1, 2, 3, 1), template),
        ff.Resample(1.5, conserve_intensity=True),
    )
    assert [len(recipe) for recipe in contents(dataset).column("frames").recipes] == [1]
    canvas = np.tile(template, (4, 1, 1))
    canvas[:, 1:9, 3:11] = (X[:, ::-1].transpose(0, 2, 1)[:, 1:9, 2:10] - 20.0).clip(0) / 4
    expected = interpolate(torch.from_numpy(canvas)[:, None], scale_factor=1.5, mode="bilinear")
    assert_near(load(dataset, **executor)["frames"], expected[:, 0] / 2.25)


def test_ops_keep_their_own_copy_of_an_array():
    gain = noise((12, 10))
    expected, dataset = X * gain, ff.open_frames(X).transform("frames", ff.Scale(gain))
    gain[:] = 0
    assert_same(load(pickle.loads(pickle.dumps(dataset)))["frames"], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ff.Cast("U3"), "Cast's dtype must be one of"),
        (lambda: ff.Cast(torch.float8_e5m2), "not to it"),
        (lambda: ff.Crop((0, 4)), r"Crop's window must be \(top, bottom, left, right\)"),
        (lambda: ff.Crop((4, 4, 0, 2)), "Crop's window .* is empty"),
        (lambda: ff.Pad((1, 1, -1, 1)), "Pad's margins must be at least 0"),
        (lambda: ff.Pad((1, 1, 1.5, 1)), "Pad's margins must be a whole number"),
        (lambda: ff.Scale("2"), "Scale's gain must be a number"),
        (lambda: ff.Clip(3, 2), "Clip's min .* is above"),
        (lambda: ff.Clip(float("nan")), "Clip's min must be a real number"),
        *((lambda s=s: ff.Resample(s), "Resample's scale") for s in (0, np.inf, 2 + 1j, (1, 2, 3))),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("array", "op", "cause"),
    [
        (X, ff.Crop((0, 13, 0, 10)), "reaches outside the frame"),
        (X, ff.Pad((1, 1, 1, 1), np.zeros((14, 13))), r"padded shape, \(14, 12\)"),
        (X, ff.Pad((1, 1, 1, 1), 0.5), "uint16 cannot hold the fill"),
        (X, ff.Pad((1, 1, 1, 1), -1), "uint16 cannot hold the fill"),
        (X, ff.Scale(np.ones((10, 12))), "must have the frame's shape"),
        (X, ff.Resample(0.09), "leave 1 x 0 pixels"),
        (X, ff.Clip(max=-1), "uint16 holds no value in that range"),
        (X[:, 0], ff.Orient(), "needs two axes"),
        (X.astype("c8"), ff.Clip(0), "no order"),
        (X.astype("c8"), ff.Cast("float32"), "drop the imaginary part"),
        (X, ff.Resample(1e308), "the limits are"),
        (X, ff.Pad((2**30, 0, 2**30, 0)), "the limits are"),
        (X, ff.Pad((2**62 - 1, 2**62 - 1, 0, 0)), "the limits are"),
    ],
)
def test_an_op_that_does_not_fit_is_refused_at_once(tmp_path, array, op, cause):
    with pytest.raises(ff.DataError, match=f"{type(op).__name__}.* of .*x.npy.*{cause}"):
        ff.open_frames(saved(tmp_path / "x.npy", array)).transform("frames", op)
