"""ff.statistics against NumPy in float64."""

import warnings

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.support import noise, saved, write_system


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


@pytest.mark.parametrize("atoms", [3, 5], ids=["stacked", "rows"])
@pytest.mark.parametrize("joined", [False, True], ids=["opened", "concat"])
def test_absent_labels_and_boxes_are_left_out(tmp_path, atoms, joined):
    write_system(tmp_path / "a", [0] * atoms, (4,), periodic=False)
    stored = write_system(tmp_path / "b", [0] * 3, (2, 4), energy=1, force=9)
    parts = [ff.open_deepmd(tmp_path / name) for name in "ab"]
    dataset = ff.concat(parts) if joined else ff.open_deepmd(tmp_path)
    stored["force"] = stored["force"].reshape((-1, 3, 3) if atoms == 3 else (-1, 3))
    for field in ("energy", "box", "force"):
        assert_statistics(ff.statistics(dataset, field), stored[field])
    assert_statistics(ff.statistics(dataset.subset([9, 0, 4]), "energy"), stored["energy"][[5, 0]])
    with pytest.raises(ff.DataError, match="'energy' has no values"):
        ff.statistics(dataset.subset([0, 1]), "energy")


def test_virtual_atoms_are_left_out(tmp_path):
    force = write_system(tmp_path / "a", [0] * 4, (3,), ["H"], force=12)["force"].reshape(3, 4, 3)
    types = np.array([[0, -1, 0, -1], [0, 0, -1, -1], [0, 0, 0, -1]])
    saved(tmp_path / "a/set.000/real_atom_types.npy", types)
    saved(tmp_path / "a/set.000/force.npy", np.where(types[..., None] < 0, np.nan, force))
    found = ff.statistics(ff.open_deepmd(tmp_path), "force")
    for atom in range(3):
        real = force[types[:, atom] == 0, atom].astype("f8")
        np.testing.assert_allclose([found.mean[atom], found.std[atom]], [real.mean(0), real.std(0)])
    assert found.mean[3].isnan().all()
    assert (found.min, found.max) == (force[types == 0].min(), force[types == 0].max())

    write_system(tmp_path / "b", [0] * 2, (3,), ["H"])
    saved(tmp_path / "b/set.000/real_atom_types.npy", np.zeros((3, 2), int))
    assert_statistics(ff.statistics(ff.open_deepmd(tmp_path), "force"), force[types == 0])


def test_atoms_that_a_label_for_selected_types_lacks_are_left_out(tmp_path):
    some = write_system(tmp_path / "a", [1, 0, 1], (4,), atom_dipole=3)["atom_dipole"]
    every = write_system(tmp_path / "b", [0, 0], (2,), seed=1, atom_dipole=6)["atom_dipole"]
    label = ff.Label("atom_dipole", 3, atomic=True, type_sel=[0], output_natoms_for_type_sel=True)
    found = ff.statistics(ff.open_deepmd(tmp_path, fields=[label]), "atom_dipole")
    assert_statistics(found, np.concatenate([some, every.reshape(-1, 3)]))


def test_values_that_a_reader_lacks_are_left_out():
    dataset = ff.from_reader([{"x": 1.0, "y": [1.0, 5]}, {"z": 0}, {"x": 4.0, "y": [2.0, 3]}])
    for each in (dataset, dataset.subset([2, 1, 0])):
        assert_statistics(ff.statistics(each, "x"), np.array([1, 4]))
        assert_statistics(ff.statistics(each, "y"), np.array([[1, 5], [2, 3]]))


def test_empty_frames_are_not_walked_through():
    empty, rows = ff.synthetic(2**50, {"x": (0, 2)}), noise((3, 4, 2))
    with pytest.raises(ff.DataError, match="no values"):
        ff.statistics(empty, "x")
    both = ff.concat([empty, ff.open_frames({"x": rows})])
    assert_statistics(ff.statistics(both, "x"), rows.reshape(-1, 2))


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


def assert_over_axes(found, values, axes):
    """Against NumPy's functions that skip NaN. `axes` are those of `values`."""
    values = values.astype(np.promote_types(values.dtype, "f8"))
    extremes = abs(values) if values.dtype.kind == "c" else values
    with warnings.catch_warnings(action="ignore"):
        mean, std = np.nanmean(values, axes), np.nanstd(values, axes)
        least, greatest = np.nanmin(extremes), np.nanmax(extremes)
    np.testing.assert_allclose(found.mean.numpy(), mean, rtol=1e-12, strict=True)
    np.testing.assert_allclose(found.std.numpy(), std, rtol=1e-8, strict=True)
    np.testing.assert_allclose([found.min, found.max], [least, greatest], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "c8", "u2"])
def test_statistics_over_axes_equal_numpys(dtype):
    array = noise((40, 3, 5, 4), dtype)
    for axes in (1, 2), [-1, 0], 1, (0, 1, 2), (), np.array([2]):
        found = ff.statistics(ff.open_frames(array), "frames", axes=axes)
        assert_over_axes(found, array, (0, *(np.ravel(axes).astype(int) % 3 + 1)))


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_nan_is_skipped_only_on_request(dtype):
    array = noise((3000, 3, 10, 10), dtype) + np.float32(1e7)
    array[noise(array.shape, seed=1) < 30] = np.nan
    array[:1000], array[:, 2], array[:, :, 0, 0] = np.nan, np.nan, np.nan
    array[2000:, :2, 1:] = 1e7
    dataset = ff.open_frames(array)
    assert ff.statistics(dataset, "frames", axes=(1, 2)).mean.isnan().all()
    assert_over_axes(ff.statistics(dataset, "frames", skip_nan=True), array, 0)
    found = ff.statistics(dataset, "frames", axes=(1, 2), skip_nan=True)
    assert_over_axes(found, array, (0, 2, 3))
    assert_over_axes(ff.statistics(dataset.subset([0]), "frames", skip_nan=True), array[:1], 0)


def test_infinity_is_not_skipped():
    array = np.array([[[np.inf, 1], [np.nan, 2]], [[3, 4], [4, 6]]], "f4")
    assert_over_axes(
        ff.statistics(ff.open_frames(array), "frames", axes=1, skip_nan=True), array, (0, 2)
    )


def test_axes_count_the_ragged_one():
    rows = noise((11, 3, 2))
    rows[4, 1] = np.nan
    dataset = ff.open_frames(ff.Ragged(rows, [0, 4, 4, 11]))
    for axes, of_rows in (0, 0), (2, (0, 2)), ((0, 1), (0, 1)):
        assert_over_axes(ff.statistics(dataset, "frames", axes=axes, skip_nan=True), rows, of_rows)


def test_images_of_unlike_sizes_have_statistics_by_channel():
    images = [noise((2, 3, *size), seed=n) + 50 * n for n, size in enumerate([(4, 5), (6, 2)])]
    dataset = ff.from_reader([{"x": image} for pair in images for image in pair])
    pixels = np.concatenate([pair.reshape(2, 3, -1) for pair in images], axis=2)
    assert_over_axes(ff.statistics(dataset, "x", axes=(1, 2)), pixels, (0, 2))
    with pytest.raises(ff.DataError, match=r"'x' has no mean frame.*axes=\(1, 2\)"):
        ff.statistics(dataset, "x", axes=1)


def test_virtual_atoms_and_nan_are_both_left_out_over_axes(tmp_path):
    force = write_system(tmp_path / "a", [0] * 4, (3,), ["H"], force=12)["force"].reshape(3, 4, 3)
    types = np.array([[0, -1, 0, -1], [0, 0, -1, -1], [0, 0, 0, -1]])
    force[0, 0, 1] = np.nan
    saved(tmp_path / "a/set.000/real_atom_types.npy", types)
    saved(tmp_path / "a/set.000/force.npy", force)
    found = ff.statistics(ff.open_deepmd(tmp_path), "force", axes=0, skip_nan=True)
    assert_over_axes(found, force[types == 0], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": 2}, r"axes has 2, but a frame of 'frames' has 2 axes: \(3, 4\)"),
        ({"axes": (0, -3)}, "axes has -3"),
        ({"axes": (1, -1)}, "twice"),
        ({"axes": "1"}, "whole number"),
        ({"skip_nan": "no"}, "True or False"),
    ],
)
def test_wrong_axes_and_flags_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ff.statistics(ff.open_frames(noise((2, 3, 4))), "frames", **options)


def test_fields_without_statistics_are_named():
    with pytest.raises(ff.DataError, match="'frames' has no values"):
        ff.statistics(ff.open_frames(noise((0, 3))), "frames")
    with pytest.raises(ValueError, match="Did you mean 'frames'"):
        ff.statistics(ff.open_frames(noise((2, 3))), "frame")
