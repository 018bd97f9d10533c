"""Wildcards after a `#`, and the array that an error suggests."""

from functools import partial

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.cli.test_commands import as_json
from tests.formats.classic_netcdf import classic
from tests.formats.files import frames_of
from tests.formats.test_zarr import json_file, version_2, zipped
from tests.support import assert_same, load, noise, write_system

RUNS = {number: noise((2 + number % 3, 3, 4), "u2", number) for number in (1, 2, 10)}
JOINED = np.concatenate(list(RUNS.values()))


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def npz(path, arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)
    return path


def zarr(path, arrays):
    json_file(path / ".zgroup", zarr_format=2)
    for key, values in arrays.items():
        version_2(path / key, values)
    return path


def zipped_zarr(path, arrays):
    return zipped(zarr(path.with_suffix(".zarr"), arrays))


def netcdf(path, arrays):
    variables = {
        key: ([f"n{side}" for side in values.shape], values, {}) for key, values in arrays.items()
    }
    return classic(path, variables, version=5)


TREES = [hdf5, npz, zarr, zipped_zarr]


@pytest.mark.parametrize("write", TREES)
def test_each_match_is_a_part_in_numeric_order(tmp_path, write):
    arrays = {f"run{number}/data": values for number, values in RUNS.items()}
    arrays |= {f"run{number}/grid/x": JOINED[:1] for number in RUNS} | {"mean": JOINED}
    path = write(tmp_path / "x", arrays)
    for pattern in "*/data", "/run*/d?ta/", "run[0-9]*/data", "**/data":
        dataset = ff.open(f"{path}#{pattern}")
        assert [part.name.split("run")[-1] for part in dataset.parts] == [f"{n}/data" for n in RUNS]
        assert_same(load(dataset)["frames"], JOINED)
    assert len(ff.open(f"{path}#run?/data").parts) == 2
    assert len(ff.open(f"{path}#**").parts) == 7
    with pytest.raises(ff.DataError, match=r"has no array that matches '/?\*/dada'. Name one of"):
        ff.open(f"{path}#*/dada")


@pytest.mark.parametrize("write", [*TREES, netcdf])
def test_a_name_that_exists_is_no_pattern(tmp_path, write):
    path = write(tmp_path / "x", {"T[12]": RUNS[10], "T1": RUNS[1], "T2": RUNS[2]})
    assert_same(frames_of(f"{path}#T[12]"), RUNS[10])
    assert_same(frames_of(f"{path}#T[21]"), np.concatenate([RUNS[1], RUNS[2]]))
    assert_same(frames_of(f"{path}#T*"), np.concatenate(list(RUNS.values())))


def test_a_group_with_brackets_needs_no_escaping(tmp_path):
    path = hdf5(tmp_path / "x.h5", {f"Si[110]/{n}": v for n, v in RUNS.items()} | {"Si1/3": JOINED})
    assert_same(frames_of(f"{path}#Si[110]/*"), JOINED)


@pytest.mark.parametrize("write", [hdf5, npz, zarr, netcdf])
def test_files_come_in_order_and_then_their_members_in_any_store(server, write):
    write(server.folder / "f10.x", {"u1": RUNS[10]})
    write(server.folder / "f9.x", {"u10": RUNS[2], "u9": RUNS[1], "v9": JOINED})
    for location in server.folder / "f*.x#u*", server.s3("f*.x#u*"):
        assert_same(frames_of(location, storage_options=server.options), JOINED)
    assert len(ff.open(server.s3("f9.x#u?*"), storage_options=server.options).parts) == 2
    if write is not zarr:  # A plain server lists no folders.
        assert len(ff.open(server.http("f9.x") + "#u?*").parts) == 2


@pytest.mark.parametrize("opener", [ff.open_frames, partial(ff.open_patches, shape=(1,))])
def test_fields_pair_up_by_what_their_wildcards_matched(tmp_path, opener):
    arrays = {f"{n}/{name}": RUNS[1] + n for n in (1, 2, 3) for name in "uv"}
    path = hdf5(tmp_path / "x.h5", arrays)
    fields = {name: f"{path}#*/{name}" for name in "uv"}
    batch = load(opener(fields))
    assert_same(batch["u"], batch["v"])
    batch = load(opener({"u": f"{path}#[12]/u", "next": f"{path}#[23]/u"}))
    assert_same(batch["next"], batch["u"].numpy() + 1)
    del arrays["3/u"]
    hdf5(path, arrays)
    with pytest.raises(ff.DataError, match="'u' has nothing more where 'v' has .*x.h5#/3/v"):
        opener(fields)
    del arrays["2/v"]
    hdf5(path, arrays)
    with pytest.raises(ff.DataError, match="'u' has .*x.h5#/2/u where 'v' has .*x.h5#/3/v"):
        opener(fields)


def test_added_fields_pair_up_by_what_their_wildcards_matched(tmp_path):
    keys = "1/u", "2/u", "1/w", "2/w", "1/v", "3/v"
    path = hdf5(tmp_path / "x.h5", {key: np.full(2, int(key[0])) for key in keys})
    u, v, w = (f"{path}#*/{name}" for name in "uvw")
    for dataset in ff.open(u), ff.open_patches(u, 1), ff.concat([ff.open(u)]):
        assert dataset.with_fields({"w": w}).read("w").tolist() == [1, 1, 2, 2]
        for source in v, ff.open(v):
            with pytest.raises(ff.DataError, match="x.h5#/2/u where 'v' has .*x.h5#/3/v"):
                dataset.with_fields({"v": source})
    with pytest.raises(ff.DataError, match="'u' has .*x.h5#/2/u where 'v' has"):
        ff.open_frames(np.arange(4)).with_fields({"u": u, "v": v})
    first_u, first_v = (ff.open(each).subset(range(2)) for each in (u, v))
    assert first_u.with_fields({"v": first_v}).read("v").tolist() == [1, 1]


def test_matches_that_pair_up_have_equally_many_frames(tmp_path):
    path = npz(tmp_path / "x", {"u1": RUNS[1], "u2": RUNS[2], "v1": RUNS[2], "v2": RUNS[1]})
    with pytest.raises(ff.DataError, match="x#u1 has 3 frames, but .*x#v1 has 4"):
        ff.open_frames({"u": f"{path}#u*", "v": f"{path}#v*"})
    with pytest.raises(ff.DataError, match="x#u1 has 3 frames, but .*x#v1 has 4"):
        ff.open_frames(f"{path}#u*").with_fields({"v": f"{path}#v*"})


def test_a_wildcard_leaves_out_coordinates_unless_only_they_match(tmp_path):
    variables = {f"t{n}": (["time"], np.arange(3.0) + n, {}) for n in (1, 2)}
    path = classic(tmp_path / "x.nc", variables | {"time": (["time"], np.zeros(3), {})})
    with h5py.File(other := tmp_path / "x.h5", "w") as file:
        file.update({name: values for name, (_, values, _) in variables.items()})
        file.create_dataset("time", data=np.zeros(3)).make_scale()
    for each in path, other:
        assert frames_of(f"{each}#t*").tolist() == [1, 2, 3, 2, 3, 4]
        assert frames_of(f"{each}#ti*").tolist() == [0, 0, 0]


def test_links_are_followed_and_a_broken_one_is_not_passed_over(tmp_path):
    other = hdf5(tmp_path / "other.h5", {"data": RUNS[2]})
    links = {"2": h5py.ExternalLink("other.h5", "/"), "10": h5py.SoftLink("/.old")}
    path = hdf5(tmp_path / "x.h5", {"1/data": RUNS[1], ".old/data": RUNS[10]} | links)
    assert_same(frames_of(f"{path}#*/data"), JOINED)
    other.unlink()
    with pytest.raises(FileNotFoundError, match="x.h5#/2 links to"):
        ff.open(f"{path}#*/data")

    path = zarr(tmp_path / "x.zarr", {"1/data": RUNS[1], "10/data": RUNS[10]})
    (path / "2").symlink_to(zarr(tmp_path / "other.zarr", {"data": RUNS[2]}))
    assert_same(frames_of(f"{path}#*/data"), JOINED)
    (tmp_path / "other.zarr").rename(tmp_path / "moved.zarr")
    with pytest.raises(ff.DataError, match="x.zarr/2 is a link"):
        ff.open(f"{path}#*/data")


def test_check_goes_on_after_a_damaged_match(tmp_path):
    long = noise((500, 3, 4), "u2")
    path = npz(tmp_path / "x.npz", {"u1": RUNS[1], "u2": np.array(["text"]), "u3": long})
    path.write_bytes(path.read_bytes().replace(long.tobytes(), long[::-1].tobytes()))
    report = as_json("check", f"{path}#u*", code=1)
    assert report["frames_read"] == 503
    assert [error.split()[0][-3:] for error in report["errors"]] == ["#u2", "#u3"]


def test_a_circle_of_links_is_refused(tmp_path):
    path = hdf5(tmp_path / "x.h5", {"a/data": JOINED, "a/up": h5py.SoftLink("/")})
    with pytest.raises(ff.DataError, match="x.h5#a/up/a/up.* circle"):
        ff.open_frames(f"{path}#**/data")


def test_deepmd_systems_are_picked_by_a_wildcard(tmp_path):
    arrays = {}
    for name, frames in ("a1", 1), ("a2", 2), ("b", 4):
        coord = write_system(tmp_path / name, [0], (frames,), periodic=False)["coord"]
        arrays |= {f"{name}/set.000/coord.npy": coord, f"{name}/type.raw": [0], f"{name}/nopbc": 1}
        arrays[f"{name}/type_map.raw"] = np.array([b"H"])
    path = hdf5(tmp_path / "x.h5", arrays)
    for opener in ff.open, ff.open_deepmd, ff.open_atoms:
        assert len(opener(f"{path}#a*")) == 3


LINE = noise((500,), "u2")
LAYOUTS = {
    "tensor": {"t-coordinate": LINE, "tensor": JOINED, "x-coordinate": LINE},
    "0000/data": {
        f"000{n}/{name}": values
        for n in range(3)
        for name, values in {"data": JOINED, "grid/t": LINE, "coordinates": noise((40, 40))}.items()
    },
    "t0_fields/density": {
        "boundary_conditions/x_periodic/mask": LINE[:4],
        "dimensions/time": LINE,
        "scalars/Ma": LINE[:4],
        "t0_fields/density": JOINED,
    },
}


@pytest.mark.parametrize("write", [hdf5, npz, zarr])
@pytest.mark.parametrize("data", LAYOUTS)
def test_an_error_suggests_the_data(tmp_path, write, data):
    path = write(tmp_path / "x", LAYOUTS[data])
    for member in "", "#wrong":
        with pytest.raises(ff.DataError, match=f'as in "[^"]*#/?{data}"'):
            ff.open(f"{path}{member}")


def test_an_error_suggests_a_wildcard_for_numbered_groups(tmp_path):
    with pytest.raises(ff.DataError, match=r"all 3 of that name, end the path in #/\*/data$"):
        ff.open(hdf5(tmp_path / "x.h5", LAYOUTS["0000/data"]))


def test_only_a_slip_of_the_pen_leads_to_a_coordinate(tmp_path):
    variables = {name: (["time"], np.zeros(3), {}) for name in ("u10", "t2m")}
    variables["time"] = ["time"], np.zeros(3), {"bounds": "edges"}
    path = classic(tmp_path / "x.nc", variables | {"edges": (["time", "n"], np.zeros((3, 2)), {})})
    for member, example in {"": "t2m", "#tide": "t2m", "#times": "time", "#u1": "u10"}.items():
        with pytest.raises(ff.DataError, match=f'as in ".*x.nc#{example}"'):
            ff.open(f"{path}{member}")
