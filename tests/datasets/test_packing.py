"""Packed and missing values: each array is decoded by its own attributes."""

import pickle

import h5py
import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.datasets.columns import dataset_columns, from_columns
from framefeed.datasets.host_read import read_rows, read_whole
from framefeed.datasets.runs import reshaped_run
from framefeed.formats.packing import read_packing
from framefeed.formats.resolve import stored_arrays
from framefeed.formats.user_arrays import describe_user_array
from framefeed.ops.stages import Rows
from framefeed.plan.column import column_from_runs
from tests.support import assert_same, load, noise, saved

F4 = np.float32
STORED = noise((5, 6, 20), "i2") - 50
STORED[1, 2, 3], STORED[4, 5, 19] = -999, 777
ATTRIBUTES = {"scale_factor": F4(0.1), "add_offset": F4(273.15), "missing_value": [-999, 777]}
VALUES = np.where(abs(STORED) > 100, np.nan, STORED * F4(0.1) + F4(273.15))


def packed(source, **attributes):
    """What a format hands over for an array or a .npy file that has these attributes."""
    is_array = isinstance(source, np.ndarray)
    (array,) = [describe_user_array(source, "era.nc")] if is_array else stored_arrays(source, "")
    return array._replace(packing=read_packing(array.name, attributes, array.dtype))


def frames_of(source, **options):
    return load(ff.open_frames(source), **options)["frames"]


def test_each_file_is_decoded_by_its_own_attributes(target, tmp_path):
    sources = [
        packed(saved(tmp_path / "a.npy", STORED), **ATTRIBUTES),
        packed(saved(tmp_path / "b.npy", STORED), scale_factor=F4(2), _FillValue=777),
        saved(tmp_path / "plain.npy", STORED),
    ]
    expected = np.concatenate([VALUES, np.where(STORED == 777, np.nan, STORED * F4(2)), STORED])
    dataset, order = ff.open_frames(sources), [9, 1, 14, 4, 6]
    assert_same(load(dataset, order, **target)["frames"], expected[order])
    with ff.Loader(dataset.subset(order), 5, resident=True, **target) as loader:
        assert_same(next(iter(loader))["frames"], expected[order])


def test_files_with_scales_of_their_own_share_one_launch(simulated):
    parts = [ff.open_frames(packed(STORED[:1], scale_factor=F4(n))) for n in range(1, 41)]
    dataset = ff.concat(parts).transform("frames", ff.Crop((0, 2, 0, 3)))
    expected = STORED[:1, :2, :3] * np.arange(1, 41, dtype=F4)[:, None, None]
    with ff.Feed(dataset, device="cuda") as feed:
        simulated.launches.clear()
        assert_same(feed.load_batches([range(40)])[0]["frames"], expected)
    assert [launch[0].kernel for launch in simulated.launches].count("image") == 1


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        # As floats, all three would equal the missing value.
        (
            np.array([2**62, 2**62 + 1, 2**62 + 2]),
            {"_FillValue": 2**62 + 1},
            np.array([2.0**62, np.nan, 2.0**62]),
        ),
        (
            np.array([-1, -2, 3], ">i2"),
            {"_Unsigned": b"true", "_FillValue": np.int16(-1)},
            F4([np.nan, 65534, 3]),
        ),
        (np.array([-1, 3], "i1"), {"_Unsigned": "true"}, np.array([255, 3], "u1")),
        (F4([1e20, -0.0, np.nan]), {"missing_value": 1e20}, F4([np.nan, -0.0, np.nan])),
        (np.array([-9, 2], "f2"), {"missing_value": "-9"}, np.array([np.nan, 2], "f2")),
        # No int16 is any of these, though they would wrap or be truncated to one.
        (np.array([1, 2], "i2"), {"missing_value": [65537, 2.5, np.inf]}, F4([1, 2])),
    ],
    ids=["exact", "unsigned fill", "unsigned", "double for a float", "text", "never stored"],
)
def test_missing_values_are_those_that_the_attributes_name(executor, stored, attributes, expected):
    found = frames_of(packed(stored, **attributes), **executor)
    assert_same(found, expected)
    assert np.array_equal(np.signbit(found.numpy()), np.signbit(expected))


@pytest.mark.parametrize("fill", [np.nan, "NaN", np.array([np.nan], "f4"), None])
def test_floats_whose_fill_is_nan_are_only_copied(fill):
    assert read_packing("x", {"_FillValue": fill}, np.dtype("f4")) is None


@pytest.mark.parametrize(
    ("ops", "passes"),
    [
        ([ff.Cast("int16")], 1),
        ([ff.Cast("int16"), ff.Cast("float32")], 2),
        ([ff.Orient(True, True, True), ff.Clip(270, 275), ff.Scale(2, 1), ff.Pad((1, 0, 0, 2))], 1),
        ([ff.Mask(np.isnan(VALUES[1])), ff.Bin(2), ff.Scale(0.5)], 1),
        ([ff.Cast("int16"), ff.Bin(2)], 2),
    ],
    ids=["cast", "two casts", "image", "bins", "integer bins"],
)
@pytest.mark.slow
def test_ops_work_on_the_values_in_the_pass_that_unpacks(executor, ops, passes):
    dataset = ff.open_frames(packed(STORED, **ATTRIBUTES)).transform("frames", *ops)
    expected = load(ff.open_frames(VALUES).transform("frames", *ops))["frames"]
    assert_same(load(dataset, **executor)["frames"], expected)
    assert len(dataset_columns(dataset)["frames"].recipes[0]) == passes


def test_large_frames_are_unpacked_piece_by_piece():
    stored = np.resize(STORED, (4, 600, 1000))
    assert_same(frames_of(packed(stored, **ATTRIBUTES)), np.resize(VALUES, stored.shape))


def test_ragged_values_are_decoded_and_padded_with_zeros(executor):
    offsets = packed(np.array([0, 2, 2, 5]), _FillValue=-1)
    dataset = ff.open_frames(ff.Ragged(packed(STORED, **ATTRIBUTES), offsets))
    assert_same(load(dataset, collate="pack", **executor)["frames"], VALUES)
    padded = np.zeros((3, 3, 6, 20), F4)
    padded[0, :2], padded[2] = VALUES[:2], VALUES[2:]
    assert_same(load(dataset, collate="pad", **executor)["frames"], padded)
    with pytest.raises(ff.DataError, match=r"era\.nc has missing"):
        ff.open_frames(ff.Ragged(STORED, packed(np.array([0, 2, 5]), _FillValue=2)))


@pytest.mark.parametrize("shape", [(6, 20, 5), (2, 3, 20, 5)])
def test_frames_that_a_kernel_reorders_are_decoded(executor, shape, tmp_path):
    stored = np.asfortranarray(np.moveaxis(STORED, 0, -1).reshape(shape))
    source = packed(saved(tmp_path / "x.npy", stored), **ATTRIBUTES)
    found = load(ff.open_frames(source, frames_last=True), **executor)["frames"]
    assert_same(found, VALUES.reshape(5, *shape[:-1]))


def test_rows_are_picked_after_they_are_unpacked(executor):
    array, order = packed(STORED, **ATTRIBUTES), np.array([2, 0, 5], np.int32)
    run = reshaped_run(array, 5, (3, 20), (Rows(array.element(), "float32", width=20),), order)
    dataset = from_columns({"x": column_from_runs([run])}, "sorted")
    assert_same(load(dataset, **executor)["x"], VALUES[:, order])


def test_every_way_of_reading_gives_the_values(tmp_path):
    array = packed(saved(tmp_path / "x.npy", STORED), **ATTRIBUTES)
    dataset = ff.synthetic(5, {"x": ()}).with_fields({"t": array})
    assert dataset.fields["t"] == (torch.float32, (6, 20))
    assert_same(pickle.loads(pickle.dumps(dataset))[1]["t"], VALUES[1])
    mean = ff.statistics(dataset, "t").mean
    np.testing.assert_allclose(mean, VALUES.mean(0, float))
    np.testing.assert_array_equal(read_whole(array), VALUES, strict=True)
    np.testing.assert_array_equal(read_rows(array, 1, 3), VALUES[1:3], strict=True)
    assert read_rows(array, 1, 1).dtype == F4


def test_a_state_from_before_the_values_were_decoded_still_loads():
    with ff.Loader(ff.open_frames(STORED), 2, device="cpu") as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ff.Loader(ff.open_frames(packed(STORED, **ATTRIBUTES)), 2, device="cpu") as loader:
        loader.load_state_dict(state)
        assert_same(next(iter(loader))["frames"], VALUES[2:4])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scale_factor", "a tenth"),
        ("scale_factor", [0.1, 0.2]),
        ("scale_factor", np.nan),
        ("scale_factor", True),
        ("add_offset", []),
        ("add_offset", 1j),
        ("_FillValue", {"value": 1}),
        ("missing_value", [[1], [2, 3]]),
        ("missing_value", b"\xff"),
        ("_Unsigned", "maybe"),
    ],
)
def test_a_malformed_attribute_is_refused_by_name(key, value):
    with pytest.raises(ff.DataError, match=f"era.nc has {key} = .*Correct or delete"):
        packed(STORED, **{key: value})


def test_values_that_cannot_be_packed_are_refused():
    with pytest.raises(ff.DataError, match="only real numbers"):
        packed(np.zeros(2, "c8"), scale_factor=2.0)
    with pytest.raises(ff.DataError, match="Leave out stored_dtype"):
        ff.open_frames(packed(np.zeros(2, "u2"), _FillValue=0), stored_dtype="bfloat16")


@pytest.mark.extras
@pytest.mark.slow
def test_values_and_types_are_those_of_xarray(tmp_path):
    import h5netcdf
    import xarray

    factors = [
        (),
        (F4(0.1),),
        (0.1,),
        (None, F4(3.3)),
        (F4(0.1), F4(3.3)),
        (F4(0.1), 3.3),
        (0.1, 3.3),
    ]
    with h5netcdf.File(tmp_path / "a.nc", "w") as file:
        file.dimensions = {"t": 3, "x": 40}
        for dtype in ("i1", "i2", "i4", "f4", "f8"):
            stored = noise((3, 40), dtype) - np.array(20, dtype)
            stored[0, :2] = -7, 9
            for fill in (None, -7):
                for number, pair in enumerate(factors):
                    name = f"{dtype}_{fill}_{number}"
                    variable = file.create_variable(name, ("t", "x"), data=stored, fillvalue=fill)
                    for key, factor in zip(("scale_factor", "add_offset"), pair, strict=False):
                        if factor is not None:
                            variable.attrs[key] = factor
                    if dtype == "i1":
                        variable.attrs["_Unsigned"] = "true"
    with xarray.open_dataset(tmp_path / "a.nc", engine="h5netcdf") as expected:
        fields = {name: f"{tmp_path}/a.nc#{name}" for name in expected.data_vars}
        batch = load(ff.open_frames(fields))
        for name in fields:
            np.testing.assert_array_equal(batch[name], expected[name].values, name, strict=True)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3, 20), "compression": "gzip"}])
def test_hdf5_files_are_decoded_however_they_are_stored(executor, options, tmp_path):
    for month in (1, 2):
        with h5py.File(tmp_path / f"{month}.nc", "w") as file:
            array = file.create_dataset("t", data=STORED, **options)
            array.attrs.update({**ATTRIBUTES, "add_offset": np.array([month], F4)})
    scaled = np.where(np.isnan(VALUES), np.nan, STORED * F4(0.1))
    found = frames_of(f"{tmp_path}/*.nc", **executor)
    assert_same(found, np.concatenate([scaled + 1, scaled + 2]))


def test_a_deepmd_label_is_decoded_and_sorted_with_its_atoms(tmp_path):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file["system/type.raw"] = [1, 0] * 20
        file["system/nopbc"] = True
        file["system/set.000/coord.npy"] = VALUES.reshape(5, 120)
        file["system/set.000/force.npy"] = STORED.reshape(5, 120)
        file["system/set.000/force.npy"].attrs.update(ATTRIBUTES)
    batch = load(ff.open_deepmd(tmp_path / "data.hdf5"))
    assert batch["atype"][0].tolist() == [0] * 20 + [1] * 20
    assert_same(batch["force"], batch["coord"])


def test_a_missing_label_is_not_cast_to_class_zero():
    labels = np.array([2, -1, 0], "i2")
    marked = ff.open_frames([labels, packed(labels, _FillValue=-1)])
    with pytest.raises(ff.DataError, match=r"missing value.*nan_to_num\(-1\)"):
        marked.transform("frames", ff.Cast(torch.int64))
    assert load(marked)["frames"].nan_to_num(-1).long().tolist() == [2, -1, 0] * 2
    unsigned = ff.open_frames(packed(labels, _Unsigned="true"))
    assert load(unsigned.transform("frames", ff.Cast("int64")))["frames"].tolist() == [2, 65535, 0]
