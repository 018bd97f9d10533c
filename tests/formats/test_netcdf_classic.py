"""Classic NetCDF files, against what was written and against the peers."""

import pickle

import numpy as np
import pytest

import framefeed as ff
from tests.formats.classic_netcdf import CODES, classic
from tests.formats.damage import assert_frames_or_data_error, mutants
from tests.formats.files import as_frames, frames_of, written
from tests.support import assert_same, load, noise

AXES = "time", "y", "x"
STORED = noise((5, 3, 3), "i2")
PACKED = {"scale_factor": 0.5, "add_offset": 100.0, "_FillValue": STORED[1, 1, 1]}
VALUES = np.where(STORED[1, 1, 1] == STORED, np.nan, STORED * 0.5 + 100)
WEATHER = {
    "time": (("time",), np.arange(5.0), {"bounds": "limits"}),
    "limits": (("time", "end"), noise((5, 2), "f8"), {}),
    "lat": (("y", "x"), noise((3, 3)), {}),
    "t": (AXES, STORED, PACKED | {"coordinates": "lat", "units": "K"}),
    "station": (("y", "end"), np.full((3, 2), b"a"), {}),
    "crs": ((), np.array(7, "i4"), {}),
}
NUMBERS = [dtype for dtype in CODES if dtype != "S1"]


def of_every_type(version):
    """Fixed and record variables whose slabs need padding."""
    return {
        f"{kind}_{dtype}": (axes, noise(shape, dtype, seed), {})
        for seed, dtype in enumerate(NUMBERS if version == 5 else NUMBERS[:5])
        for kind, axes, shape in [("record", AXES, (5, 3, 3)), ("fixed", AXES[1:], (3, 3))]
    }


@pytest.mark.parametrize("version", [1, 2, 5])
@pytest.mark.parametrize("streaming", [False, True])
def test_fixed_and_record_variables_of_every_type_are_read(tmp_path, version, streaming):
    variables = of_every_type(version)
    path = classic(tmp_path / "x.nc", variables, version, streaming)
    for name, (_, values, _) in variables.items():
        assert_same(frames_of(f"{path}#{name}"), values)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("records", [0, 1, 5])
def test_a_lone_record_variable_has_no_padding(tmp_path, records, streaming):
    values = noise((records, 3, 3), "i1")
    path = classic(tmp_path / "x.nc", {"v": (AXES, values, {})}, streaming=streaming)
    for content in path.read_bytes(), path.read_bytes() + bytes(-values.size % 4):
        dataset = ff.open(written(path, content))
        assert [dataset[i]["frames"].tolist() for i in range(len(dataset))] == values.tolist()


def test_streamed_records_of_under_four_bytes_are_all_counted(tmp_path):
    values = np.array([7, 0], "i2")
    path = classic(tmp_path / "x.nc", {"v": (["time"], values, {})}, streaming=True)
    assert_same(frames_of(path), values)


def test_the_only_data_is_unpacked_on_every_target(tmp_path, target):
    dataset = pickle.loads(pickle.dumps(ff.open(classic(tmp_path / "x.nc", WEATHER))))
    assert_same(load(dataset, [4, 1, 2], **target)["frames"], VALUES[[4, 1, 2]])


@pytest.mark.parametrize(
    ("frame_ndim", "frames_last"), [(0, False), (1, False), (3, False), (1, True), (3, True)]
)
def test_any_axes_of_a_record_variable_count_frames(tmp_path, frame_ndim, frames_last):
    path = classic(tmp_path / "x.nc", WEATHER)
    found = frames_of(path, frame_ndim=frame_ndim, frames_last=frames_last)
    assert_same(found, as_frames(VALUES, frame_ndim, frames_last))


def test_a_record_variable_is_cut_by_offsets_and_into_patches(tmp_path):
    path = classic(tmp_path / "x.nc", WEATHER)
    ragged = pickle.loads(pickle.dumps(ff.open_frames(ff.Ragged(path, [0, 3, 3, 5]))))
    assert_same(load(ragged, [2, 1, 0], collate="pack")["frames"], VALUES[[3, 4, 0, 1, 2]])
    assert_same(ff.open_patches(path, (3,))[1]["frames"], VALUES[1:4])
    assert_same(ff.open_patches(path, ([0, 2], 2))[3]["frames"], VALUES[[1, 3], 1:])


def test_files_in_a_bucket_are_each_unpacked_by_their_own_scale(server):
    classic(server.folder / "a.nc", WEATHER)
    classic(server.folder / "b.nc", WEATHER | {"t": (AXES, STORED, {"scale_factor": 2.0})}, 2)
    dataset = ff.open(server.s3("*.nc#t"), storage_options=server.options)
    assert_same(load(dataset)["frames"], np.concatenate([VALUES, STORED * 2.0]))


def test_unsigned_bytes_and_the_default_fill_of_floats(tmp_path):
    floats = np.array([1, 9.969209968386869e36], "f4")
    variables = {
        "bytes": (("x",), np.array([1, -2], "i1"), {"_Unsigned": "true\0"}),
        "floats": (("x",), floats, {}),
    }
    path = classic(tmp_path / "x.nc", variables)
    assert_same(frames_of(f"{path}#bytes"), np.array([1, 254], "u1"))
    assert_same(frames_of(f"{path}#/floats"), np.array([1, np.nan], "f4"))


def test_a_name_that_is_not_utf_8_opens_as_the_error_lists_it(tmp_path):
    variables = {"tex": (AXES, STORED, {}), "u": (AXES[:1], np.zeros(5), {})}
    path = classic(tmp_path / "x.nc", variables)
    path.write_bytes(path.read_bytes().replace(b"tex", "téx".encode("latin-1")))
    with pytest.raises(ff.DataError, match="as in") as caught:
        ff.open(path)
    assert_same(frames_of(str(caught.value).split('"')[1]), STORED)


def test_text_and_single_numbers_are_named(tmp_path):
    path = classic(tmp_path / "x.nc", WEATHER)
    for member, message in ("station", "holds strings"), ("crs", "holds a single number"):
        with pytest.raises(ff.DataError, match=f"x.nc#{member} {message}"):
            ff.open(f"{path}#{member}")


@pytest.mark.parametrize("version", [1, 5])
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, version):
    content = classic(path := tmp_path / "x.nc", WEATHER, version).read_bytes()
    for size in range(4, len(content) - 2, 7):
        with pytest.raises(ff.DataError, match="x.nc is truncated"):
            ff.open_frames(f"{written(path, content[:size])}#lat")
    content = classic(path, WEATHER, version, streaming=True).read_bytes()
    with pytest.raises(ff.DataError, match="x.nc is truncated"):
        ff.open_frames(written(path, content[:-9]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"y\0\0\0\0\0\0\3", b"y\0\0\0\0\0\0\2", "gives 'lat' 36 bytes for float32 of shape"),
        (b"y\0\0\0\0\0\0\3", b"y\0\0\0\0\0\0\0", "unlimited dimension of 't' is not its first"),
        (b"\0\0\0\x0b\0\0\0\6", b"\0\0\0\x0b\x7f\0\0\6", "the name at byte"),
        (b"\0\0\0\5\0\0\0\x24\0\0\2", b"\0\0\0\5\0\0\0\x24\0\0\1", "'lat' overlap the header"),
    ],
)
def test_a_damaged_header_is_refused_by_what_is_wrong(tmp_path, old, new, message):
    content = classic(path := tmp_path / "x.nc", WEATHER).read_bytes()
    with pytest.raises(ff.DataError, match=f"x.nc has a damaged NetCDF header: .*{message}"):
        ff.open(written(path, content.replace(old, new)))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 5])
def test_any_damage_gives_frames_or_a_data_error(tmp_path, version):
    path = classic(tmp_path / "x.nc", WEATHER, version)
    assert_frames_or_data_error(path, path, mutants(path.read_bytes(), 300))


@pytest.mark.parametrize("counted", [0, 3, 4])
def test_records_that_the_header_does_not_count_are_refused(tmp_path, counted):
    content = classic(path := tmp_path / "x.nc", WEATHER).read_bytes()
    stale = content[:7] + bytes([counted]) + content[8:-2]  # The last record lacks its padding.
    with pytest.raises(ff.DataError, match=f"x.nc .* 5 records, .* counts {counted},") as caught:
        ff.open(written(path, stale))
    assert_same(frames_of(f"{path}#lat"), WEATHER["lat"][1])
    size = int(str(caught.value).split()[-2].replace(",", ""))
    assert len(ff.open(written(path, stale[:size]))) == counted


def test_an_uncounted_record_that_starts_with_many_zeros_is_refused(tmp_path):
    values = np.zeros((2, 1, 300_000), "i4")
    values[1, 0, -1] = 1
    content = classic(path := tmp_path / "x.nc", {"v": (AXES, values, {})}).read_bytes()
    with pytest.raises(ff.DataError, match="x.nc has the bytes of 2 records"):
        ff.open(written(path, content[:7] + b"\1" + content[8:]))


@pytest.mark.parametrize("spare", [bytes(512), b"\r\r\n\3"], ids=["zeros", "footer"])
def test_zeros_and_a_footer_that_is_too_short_for_a_frame_are_passed_over(tmp_path, spare):
    content = classic(path := tmp_path / "x.nc", WEATHER).read_bytes()
    assert_same(frames_of(written(path, content + spare)), VALUES)


@pytest.mark.extras
@pytest.mark.parametrize("version", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("lone", [False, True])
def test_what_the_netcdf_library_writes_is_read_as_xarray_reads_it(tmp_path, version, lone):
    import netCDF4
    import xarray

    variables = {"t": (AXES, STORED, PACKED)}
    if not lone:
        variables |= of_every_type(5 if version == "64BIT_DATA" else 1) | {
            "single": (AXES, STORED, {"scale_factor": np.float32(-0.25)}),
            "unsigned": (AXES, -STORED, {"_Unsigned": "true", "missing_value": -STORED[0, 0]}),
        }
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format=f"NETCDF3_{version}") as file:
        for axis, side in zip(AXES, (None, 3, 3), strict=True):
            file.createDimension(axis, side)
        for name, (axes, values, attributes) in variables.items():
            others = {key: value for key, value in attributes.items() if key != "_FillValue"}
            made = file.createVariable(
                name, values.dtype, axes, fill_value=attributes.get("_FillValue")
            )
            made[:] = values
            made.setncatts(others)
    with xarray.open_dataset(path, drop_variables="unsigned") as peer:
        for name in variables.keys() - {"unsigned"}:
            assert_same(frames_of(f"{path}#{name}"), peer[name].values)
    if not lone:
        is_missing = np.isin(STORED, STORED[0, 0])
        expected = np.where(is_missing, np.nan, (-STORED).view("u2")).astype("f4")
        assert_same(frames_of(f"{path}#unsigned"), expected)


@pytest.mark.extras
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
@pytest.mark.parametrize("records", [0, 5])
def test_what_scipy_writes_is_read(tmp_path, version, names, records):
    from scipy.io import netcdf_file

    with netcdf_file(path := tmp_path / "x.nc", "w", version=version) as file:
        for axis, side in zip(AXES, (None, 3, 3), strict=True):
            file.createDimension(axis, side)
        file.createVariable("x", "f8", ["x"])[:] = 1, 2, 3
        for number, name in enumerate(names):
            file.createVariable(name, "i2", AXES)[:records] = STORED[:records] + number
    for number, name in enumerate(names):
        dataset = ff.open(f"{path}#{name}")
        found = [dataset[i]["frames"].tolist() for i in range(len(dataset))]
        assert found == (STORED[:records] + number).tolist()


@pytest.mark.extras
def test_only_the_variable_that_scipy_overwrites_with_a_single_number_is_refused(tmp_path):
    from scipy.io import netcdf_file

    with netcdf_file(path := tmp_path / "x.nc", "w") as file:
        for axis, side in zip(AXES, (None, 3, 3), strict=True):
            file.createDimension(axis, side)
        for name in "ab":
            file.createVariable(name, "i2", AXES)[:] = STORED
        file.createVariable("height", "f8", [])[...] = 2
    with netcdf_file(path, mmap=False) as file:
        assert not np.array_equal(file.variables["a"][:], STORED)
    with pytest.raises(ff.DataError, match="x.nc#a is damaged: the variable 'height'"):
        ff.open(f"{path}#a")
    assert_same(frames_of(f"{path}#b"), STORED)
