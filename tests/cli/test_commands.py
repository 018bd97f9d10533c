"""The command line, as users run it."""

import json
import os

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

from framefeed.cli.main import app
from tests.support import noise, run_python, saved, write_system

HOSTILE = "[bold]\x1b[31m$x^$"


def framefeed(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(*arguments, code=0):
    return json.loads(framefeed(*arguments, "--json", code=code).stdout)


@pytest.fixture
def systems(tmp_path):
    write_system(tmp_path / "data/a", [1, 0], (3, 4), ["O", "H"], energy=1, force=6)
    write_system(tmp_path / "data/b", [0, 1, 1], (5, 2), ["O", "H"], energy=1, force=9)
    return tmp_path / "data"


@pytest.fixture
def folder(tmp_path):
    for number in range(4):
        saved(tmp_path / f"folder/s{number}/x.npy", noise((number + 1, 2)))
        saved(tmp_path / f"folder/s{number}/y.npy", np.float32(number))
    return tmp_path / "folder"


def spoil(path, index, value):
    array = np.load(path)
    array[index] = value
    np.save(path, array)


@pytest.mark.parametrize("command", ["demo", "inspect", "check", "bench", "doctor"])
def test_every_command_has_help_and_json(command):
    assert command in framefeed("--help").stdout
    assert "--json" in framefeed(command, "--help").stdout


@pytest.mark.parametrize("command", ["inspect", "check", "bench"])
def test_a_missing_path_is_a_usage_error(command):
    assert "Missing argument" in framefeed(command, code=2).output


def test_inspect_describes_a_scan(tmp_path):
    path = saved(tmp_path / "scan.npy", noise((3, 4, 8, 8), ">u2"))
    assert "--frame-ndim 2" in framefeed("inspect", path).stdout
    report = as_json("inspect", path, "--frame-ndim", 2)
    assert (report["layout"], report["frames"], report["file_bytes"]) == ("frames", 12, 128 + 1536)
    assert report["fields"]["frames"] == {
        "dtype": "uint16",
        "stored_as": ["uint16 (byte-swapped)"],
        "shape": [8, 8],
        "lengths": [8, 8],
        "stored_bytes": 1536,
        "missing_from": 0,
    }


def test_inspect_describes_systems_and_folders(systems, folder):
    text = framefeed("inspect", systems).stdout
    assert all(words in text for words in ("14 frames", "Atom types: O H", "(2 to 3, 3)", "data/b"))
    (folder / "s2/y.npy").unlink()
    report = as_json("inspect", folder)
    assert (report["layout"], report["fields"]["y"]["missing_from"]) == ("folder", 1)


@pytest.mark.extras
def test_plots_are_drawn_for_every_layout_and_for_awkward_values(tmp_path, systems, folder):
    from matplotlib import image

    spoil(systems / "a/set.000/force.npy", 0, np.nan)
    saved(folder / "s0" / f"{HOSTILE}.npy", np.float32(1))
    scans = [
        saved(tmp_path / "z.npy", np.zeros((1, 8, 8), np.float32)),
        saved(tmp_path / "c.npy", noise((9, 2, 8, 8), "complex64")),
    ]
    for number, path in enumerate([*scans, systems, folder]):
        framefeed("inspect", path, "--plot", picture := tmp_path / f"{number}.png")
        assert image.imread(picture).std() > 0.05


def test_check_passes_good_data(systems, folder):
    assert framefeed("check", systems).stdout == "Read 14 frames: no problems.\n"
    assert as_json("check", folder)["frames_read"] == 4


def test_check_reports_every_value_that_is_not_finite_by_file_and_frame(systems):
    spoil(systems / "a/set.001/force.npy", ([0, 0, 3], [1, 2, 0]), [np.nan, np.inf, np.nan])
    spoil(systems / "b/set.000/energy.npy", 4, -np.inf)
    found = as_json("check", systems, code=1)["not_finite"]
    assert [
        (os.path.relpath(f["source"], systems), f["frame"], f["nan"], f["infinite"]) for f in found
    ] == [
        ("a/set.001/force.npy", 0, 1, 1),
        ("a/set.001/force.npy", 3, 1, 0),
        ("b/set.000/energy.npy", 4, 0, 1),
    ]


def test_check_reports_every_bad_file_and_still_reads_the_good_ones(systems):
    for name in ("a/set.000/force.npy", "a/set.001/coord.npy"):
        os.truncate(systems / name, 140)
    for name in ("b/set.000/force.npy", "b/set.001/force.npy"):
        saved(systems / name, np.load(systems / name)[:, :6])
    spoil(systems / "a/set.001/energy.npy", 1, np.nan)
    spoil(systems / "b/set.001/energy.npy", 0, np.nan)
    report = as_json("check", systems, code=1)
    named = sorted(os.path.relpath(error.split()[0], systems) for error in report["errors"])
    assert named == [
        "a/set.000/force.npy",
        "a/set.001/coord.npy",
        "b/set.000/force.npy",
        "b/set.001/force.npy",
    ]
    assert [item["frame"] for item in report["not_finite"]] == [1, 0]


def test_check_reports_each_file_of_a_glob_and_of_a_folder(tmp_path, folder):
    for number in range(4):
        saved(
            tmp_path / f"part{number}.npy",
            np.full((2, 3), np.nan if number == 3 else 0, np.float32),
        )
    for path in (
        tmp_path / "part0.npy",
        tmp_path / "part2.npy",
        folder / "s1/x.npy",
        folder / "s3/y.npy",
    ):
        path.write_bytes(b"")
    report = as_json("check", tmp_path / "part*.npy", code=1)
    assert (len(report["errors"]), len(report["not_finite"]), report["frames_read"]) == (2, 2, 4)
    assert framefeed("check", folder, code=1).stdout.count("is empty") == 2


def test_check_reports_every_frame_with_a_bad_atom_type(tmp_path):
    write_system(tmp_path / "s", [0, 0], (6,), ["O"])
    saved(tmp_path / "s/set.000/real_atom_types.npy", np.array([[0, 0], [0, 7], [0, 0]] * 2))
    report = as_json("check", tmp_path / "s", code=1)
    assert (len(report["errors"]), report["frames_read"]) == (2, 4)


@pytest.mark.parametrize("flags", [[], ["--cold"]])
def test_bench_times_every_route_beside_a_plain_read(systems, flags):
    arguments = "bench", systems, "--seconds", 0.03, "--device", "cpu", *flags
    report = as_json(*arguments)
    settings = [route["setting"] for route in report["routes"]]
    assert settings == [{}, {"io": "pread"}, {"io": "mmap"}]
    assert report["use"] in settings
    assert min(route["frames_per_second"] for route in report["routes"]) > 0
    assert framefeed(*arguments).stdout.splitlines()[-1].startswith("Use ")


@pytest.mark.parametrize("command", ["demo", "inspect", "check", "bench"])
def test_bad_input_gets_one_line_and_exit_code_two(tmp_path, command):
    result = framefeed(command, tmp_path / "absent.npy", code=2)
    assert result.stderr == f"error: {tmp_path}/absent.npy: No such file or directory\n"
    assert "holds neither" in as_json(command, tmp_path, code=2)["error"]


def test_names_from_files_are_printed_as_text(tmp_path):
    saved(tmp_path / "f/s" / f"{HOSTILE}.npy", np.float32("nan"))
    (bad := tmp_path / os.fsdecode(b"\xff\n.npy")).write_bytes(b"\x1b[2Jnot an array")
    outputs = [framefeed("inspect", tmp_path / "f"), framefeed("check", tmp_path / "f", code=1)]
    assert all(r"[bold]\x1b[31m$x^$" in result.output for result in outputs)
    error = framefeed("inspect", bad, code=2).stderr
    assert (error.count("\n"), "\x1b" in error) == (1, False)


@pytest.mark.slow
def test_the_real_program_prints_no_traceback(tmp_path):
    (tmp_path / "a.npy").write_text("hello")
    done = run_python(
        "import runpy; runpy.run_module('framefeed', run_name='__main__')",
        "inspect",
        tmp_path / "a.npy",
        check=False,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "a.npy is not an .npy file" in done.stderr


def test_check_reads_the_good_files_next_to_a_damaged_one(tmp_path):
    values = noise((10, 500))
    values[[1, 8], 0] = np.nan
    for name in "abc":
        np.savez_compressed(tmp_path / f"{name}.npz", values)
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[-2000] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    report = as_json("check", tmp_path / "*.npz", code=1)
    assert (len(report["errors"]), len(report["not_finite"]), report["frames_read"]) == (1, 4, 20)


def test_flags_say_which_axes_count_the_frames(tmp_path, systems):
    with h5py.File(path := tmp_path / "a.emd", "w") as file:
        file["Data/Image/abc/Data"] = np.zeros((8, 5, 3))  # Velox stores its frames last.
    np.save(plain := tmp_path / "a.npy", np.zeros((8, 5, 3)))
    assert [as_json("inspect", name)["frames"] for name in (path, plain)] == [3, 8]
    assert as_json("inspect", path, "--frames-first")["frames"] == 8
    assert as_json("inspect", plain, "--frames-last")["frames"] == 3
    assert "--frames-last is for" in as_json("inspect", systems, "--frames-last", code=2)["error"]
