"""ff.statistics against NumPy in float64."""

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.support import noise, saved


def assert_statistics(found, values):
    values = values.astype(np.promote_types(values.dtype, "f8"))
    extremes = abs(values) if values.dtype.kind == "c" else values
    assert (found.mean.numpy().dtype, found.mean.shape) == (values.dtype, values.shape[1:])
    np.testing.assert_allclose(found.mean, values.mean(0), rtol=1e-12)
    np.testing.assert_allclose(found.std, values.std(0), rtol=1e-9)
    np.testing.assert_allclose([found.min, found.max], [extremes.min(), extremes.max()], rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((700, 37, 41), "u2"), ((50, 3, 2), "c8"), ((9,), "f4"), ((1, 5), "f2"), ((20, 4), "b1")],
)
def test_statistics_equal_numpys(tmp_path, shape, dtype):
    array = noise(shape, dtype)
    assert_statistics(
        ff.statistics(ff.open_frames(saved(tmp_path / "x.npy", array)), "frames"), array
    )


def test_statistics_follow_subsets_and_ops():
    array = noise((30, 8, 6), "u2")
    dataset = ff.open_frames({"x": array, "other": np.arange(30)}).subset([4, 4, 29, 7])
    dataset = dataset.transform("x", ff.Crop((1, 5, 0, 3)), ff.Scale(2, -9))
    assert_statistics(ff.statistics(dataset, "x"), array[[4, 4, 29, 7], 1:5, :3] * 2.0 - 9)


def test_a_large_mean_does_not_swamp_a_small_spread():
    array = noise((300_000, 2)) + np.float32(1e7)
    assert_statistics(ff.statistics(ff.open_frames(array), "frames"), array)


def test_rows_are_averaged_where_their_number_varies():
    parts = [noise((3, 4, 2)), noise((2, 7, 2), seed=1)]
    rows = np.concatenate([part.reshape(-1, 2) for part in parts])
    assert_statistics(ff.statistics(ff.open_frames(parts), "frames"), rows)


@pytest.mark.parametrize("frame", [0, 3])
def test_nan_and_infinity_stay_in_their_pixels(frame):
    array = np.ones((5, 3), "f4")
    array[frame, :2] = np.nan, np.inf
    found = ff.statistics(ff.open_frames(array), "frames")
    np.testing.assert_array_equal(found.mean, [np.nan, np.inf, 1])
    np.testing.assert_array_equal(found.std, [np.nan, np.nan, 0])
    assert np.isnan(found.min) and np.isnan(found.max)


def test_the_bar_counts_frames_and_is_off_in_logs(capsys):
    dataset = ff.open_frames(torch.ones(17, 2))
    ff.statistics(dataset, "frames")
    assert not capsys.readouterr().err.strip()
    ff.statistics(dataset, "frames", progress=True)
    assert "17/17" in capsys.readouterr().err


def test_fields_without_statistics_are_named():
    with pytest.raises(ff.DataError, match="'frames' has no values"):
        ff.statistics(ff.open_frames(noise((0, 3))), "frames")
    with pytest.raises(ValueError, match="Did you mean 'frames'"):
        ff.statistics(ff.open_frames(noise((2, 3))), "frame")
