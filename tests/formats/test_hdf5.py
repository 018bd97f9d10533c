"""HDF5 gives the values that were written, or names the part that is missing."""

import json
import os
import pickle
import resource
import subprocess
import sys

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import framefeed as ff
from framefeed.cli.main import app
from tests.formats.files import as_frames, frames_of
from tests.support import assert_same, load, noise, run_python

FRAMES = noise((6, 4, 5), "u2") + 1
HALF = (3, 4, 5)
UNLIMITED = h5py.h5s.UNLIMITED


def part(path, values, name="data", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values, **options)
    return path


def halves(folder, **options):
    return [part(folder / f"part{n}.h5", FRAMES[3 * n : 3 * n + 3], **options) for n in (0, 1)]


def virtual(path, sources, **links):
    """Three frames from each (file, address)."""
    layout = h5py.VirtualLayout((3 * len(sources), 4, 5), "u2")
    for number, (name, address) in enumerate(sources):
        layout[3 * number : 3 * number + 3] = h5py.VirtualSource(str(name), address, HALF)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)
        file.update(links)
    return f"{path}#data"


def unlimited(path, mappings):
    """A virtual dataset from (file, address, its hyperslab along axis 0, the source's)."""

    def space(slab):
        result = h5py.h5s.create_simple(HALF, (UNLIMITED, 4, 5))
        start, stride, count, block = slab
        result.select_hyperslab((start, 0, 0), (count, 1, 1), (stride, 1, 1), (block, 4, 5))
        return result

    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for name, address, target, source in mappings:
        settings.set_virtual(space(target), name.encode(), address.encode(), space(source))
    with h5py.File(path, "a") as file:
        whole = h5py.h5s.create_simple(HALF, (UNLIMITED, 4, 5))
        h5py.h5d.create(file.id, b"data", h5py.h5t.NATIVE_UINT16, whole, dcpl=settings)
    return f"{path}#data"


def series(path, name, address):
    return unlimited(path, [(name, address, (0, 3, UNLIMITED, 3), (0, 1, 1, 3))])


def linked(folder, addresses, target="/data", **more):
    links = {f"link{n}": h5py.ExternalLink(f"part{n}.h5", target) for n in (0, 1)}
    return virtual(folder / "scan.h5", [(".", address) for address in addresses], **links, **more)


def nested(folder):
    virtual(folder / "inner.h5", [("part1.h5", "data")])
    return virtual(folder / "scan.h5", [("part0.h5", "data"), ("inner.h5", "data")])


VIRTUAL = {
    "relative": lambda p: virtual(p / "scan.h5", [(f"part{n}.h5", "data") for n in (0, 1)]),
    "moved": lambda p: virtual(p / "scan.h5", [(f"/gone/part{n}.h5", "data") for n in (0, 1)]),
    "links": lambda p: linked(p, ["link0", "link1"]),
    "linked groups": lambda p: linked(p, ["/link0/data", "/link1/data"], "/"),
    "soft links": lambda p: linked(p, ["link0", "soft"], soft=h5py.SoftLink("/link1")),
    "nested": nested,
}


@pytest.mark.parametrize("damage", ["deleted", "renamed inside", "short"])
@pytest.mark.parametrize("layout", VIRTUAL)
def test_a_virtual_dataset_names_the_source_that_fails_it(tmp_path, layout, damage):
    _, second = halves(tmp_path)
    address = VIRTUAL[layout](tmp_path)
    opened = ff.open_frames(address)
    assert_same(load(pickle.loads(pickle.dumps(opened)))["frames"], FRAMES)
    second.unlink()
    if damage != "deleted":
        part(second, FRAMES[3:5], "data" if damage == "short" else "other")
    with pytest.raises((ff.DataError, FileNotFoundError), match="part1.h5"):
        ff.open_frames(address)
    with pytest.raises(ff.DataError, match="part1.h5"):
        load(opened)


@pytest.mark.parametrize("missing", [0, 1])
def test_a_numbered_series_of_files_has_no_gap(tmp_path, missing):
    parts = halves(tmp_path)
    address = series(tmp_path / "scan.h5", "part%b.h5", "data")
    assert_same(frames_of(address), FRAMES)
    part(tmp_path / "part2.h5", FRAMES[:3])
    parts[missing].unlink()
    with pytest.raises(FileNotFoundError, match=f"part{missing}.h5"):
        ff.open_frames(address)


def test_a_numbered_series_of_datasets_has_no_gap(tmp_path):
    for number in 0, 1:
        part(tmp_path / "100%.h5", FRAMES[3 * number : 3 * number + 3], f"d{number}")
    address = series(tmp_path / "scan.h5", "100%%.h5", "d%b")
    assert_same(frames_of(address), FRAMES)
    part(tmp_path / "100%.h5", FRAMES[:3], "d3")
    with pytest.raises(ff.DataError, match="d2 in .*100%.h5, which lacks it"):
        ff.open_frames(address)


def test_growing_sources_that_take_turns_must_keep_up(tmp_path):
    growing = {"maxshape": (None, 4, 5)}
    parts = [part(tmp_path / f"part{n}.h5", FRAMES[n::2], **growing) for n in (0, 1)]
    turns = [(f"part{n}.h5", "data", (n, 2, UNLIMITED, 1), (0, 1, 1, UNLIMITED)) for n in (0, 1)]
    address = unlimited(tmp_path / "scan.h5", turns)
    assert_same(frames_of(address), FRAMES)
    with h5py.File(parts[0], "a") as file:
        file["data"].resize(2, 0)
    with pytest.raises(ff.DataError, match="60 values from .*part0.h5.* only 40"):
        ff.open_frames(address)


@pytest.mark.parametrize("frames_last", [False, True])
def test_more_sources_than_descriptors_give_values_or_name_the_limit(tmp_path, frames_last):
    values = noise((300, 4, 5), "u2") + 1
    sources = [(part(tmp_path / f"{n}.h5", x), "data") for n, x in enumerate(np.split(values, 100))]
    dataset = ff.open_frames(virtual(tmp_path / "scan.h5", sources), frames_last=frames_last)
    dataset[0]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
    try:
        if frames_last:  # Each frame then takes a row from every file.
            with pytest.raises(ff.DataError, match="scan.h5#/data needs more files.*ulimit -n"):
                load(dataset)
        else:
            assert_same(load(dataset)["frames"], values)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_virtual_dataset_that_includes_itself_is_refused(tmp_path):
    with pytest.raises(ff.DataError, match="scan.h5#.*includes itself"):
        ff.open_frames(virtual(tmp_path / "scan.h5", [(".", "data")]))


@pytest.mark.parametrize("name", ["part0.h5", "/gone/part0.h5"])
def test_a_source_in_the_working_directory_survives_a_change_of_it(tmp_path, monkeypatch, name):
    halves(tmp_path)
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path)
    dataset = ff.open_frames(virtual("below/scan.h5", [(name, "data")]))
    monkeypatch.chdir("/")
    assert_same(load(dataset)["frames"], FRAMES[:3])


def test_a_source_is_not_looked_for_where_hdf5_would_not(tmp_path):
    halves(tmp_path)
    with pytest.raises(FileNotFoundError, match="raw/part0.h5"):
        ff.open_frames(virtual(tmp_path / "scan.h5", [("raw/part0.h5", "data")]))


@pytest.mark.extras
@pytest.mark.slow
def test_the_filters_of_sources_are_loaded_in_every_process(tmp_path):
    import hdf5plugin

    halves(tmp_path, chunks=(1, 4, 5), **hdf5plugin.Bitshuffle())
    (tmp_path / "pickled").write_bytes(pickle.dumps(ff.open_frames(nested(tmp_path))))
    code = "import sys, pickle; print(pickle.load(open(sys.argv[1], 'rb'))[4]['frames'].tolist())"
    assert run_python(code, tmp_path / "pickled").stdout.strip() == str(FRAMES[4].tolist())


@pytest.mark.parametrize("member", ["", "#entry", "#entry/data_2"])
def test_a_link_that_could_have_been_the_data_must_lead_somewhere(tmp_path, member):
    halves(tmp_path)[1].unlink()
    with h5py.File(master := tmp_path / "master.h5", "w") as file:
        for number in 0, 1:
            file[f"entry/data_{number + 1}"] = h5py.ExternalLink(f"part{number}.h5", "/data")
    with pytest.raises(FileNotFoundError, match="master.h5#/entry/data_2 .*part1.h5"):
        ff.open(f"{master}{member}")
    assert_same(frames_of(f"{master}#entry/data_1"), FRAMES[:3])


@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize("place", ["absolute", "beside", "working directory"])
def test_external_storage_is_found_and_must_be_whole(tmp_path, monkeypatch, pieces, place):
    (home := tmp_path / "home").mkdir()
    folder = home if place == "beside" else tmp_path
    raws = [folder / f"pixels{number}.bin" for number in range(pieces)]
    for raw, values in zip(raws, np.split(FRAMES, pieces), strict=True):
        raw.write_bytes(b"odd" + values.tobytes())
    names = [str(raw) if place == "absolute" else raw.name for raw in raws]
    sizes = [FRAMES.nbytes // 2, h5py.h5f.UNLIMITED][-pieces:]
    with h5py.File(path := home / "scan.h5", "w") as file:
        external = [(name, 3, size) for name, size in zip(names, sizes, strict=True)]
        file.create_dataset("data", FRAMES.shape, "u2", external=external)
    monkeypatch.chdir(tmp_path)
    opened = ff.open_frames(path)
    monkeypatch.chdir("/")
    assert_same(load(opened)["frames"], FRAMES)
    monkeypatch.chdir(tmp_path)
    os.truncate(raws[-1], raws[-1].stat().st_size - 1)
    with pytest.raises(ff.DataError, match=f"{raws[-1].name} went from"):
        load(opened)
    with pytest.raises(ff.DataError, match=f"{raws[-1].name} has .* bytes, but .*scan.h5"):
        ff.open_frames(path)
    raws[0].unlink()
    with pytest.raises(FileNotFoundError, match="scan.h5.*pixels0.bin"):
        ff.open_frames(path)


@pytest.mark.slow
def test_external_storage_behind_a_virtual_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    part("part.h5", FRAMES[:3], external="pixels.bin")
    address = virtual(tmp_path / "scan.h5", [("part.h5", "data")])
    assert_same(frames_of(address), FRAMES[:3])
    monkeypatch.chdir("/")
    with pytest.raises(ff.DataError, match="part.h5.*pixels.bin.*HDF5_EXTFILE_PREFIX"):
        ff.open(address)
    code = "import sys, framefeed as ff; print(ff.open(sys.argv[1])[2]['frames'].tolist())"
    done = run_python(code, address, env={"HDF5_EXTFILE_PREFIX": "${ORIGIN}"})
    assert done.stdout.strip() == str(FRAMES[2].tolist())
    os.truncate(tmp_path / "pixels.bin", 10)
    with pytest.raises(ff.DataError, match="pixels.bin has 10 bytes"):
        ff.open(address)


@pytest.mark.parametrize("options", [{}, {"chunks": (2,), "compression": "gzip"}])
@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
def test_elements_that_are_arrays_give_their_axes(tmp_path, dtype, options):
    values = FRAMES.astype(dtype)
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file.create_dataset("data", (6,), np.dtype((dtype, (4, 5))), **options)[...] = values
    for frame_ndim in range(4):
        for last in False, True:
            frames = frames_of(path, frame_ndim=frame_ndim, frames_last=last)
            assert_same(frames, as_frames(values, frame_ndim, last))


@pytest.mark.parametrize("size", [512, 2 << 20, 64 << 20])
def test_a_user_block_of_any_size_is_skipped(tmp_path, size):
    with h5py.File(path := tmp_path / "scan.h5", "w", userblock_size=size) as file:
        file["plain"] = FRAMES
        file.create_dataset("gzip", data=FRAMES, compression="gzip")
    for member in "plain", "gzip":
        assert_same(frames_of(f"{path}#{member}"), FRAMES)


@pytest.mark.parametrize("sides", [[5, 4, 0], [0, 0]])
def test_an_empty_matlab_array_adds_no_frames(tmp_path, sides):
    with h5py.File(path := part(tmp_path / "run.mat", np.array(sides, "u8")), "a") as file:
        file["data"].attrs.update(MATLAB_class=np.bytes_("uint16"), MATLAB_empty=np.uint8(1))
    assert len(ff.open(path)) == 0
    assert_same(frames_of([path, FRAMES]), FRAMES)


def test_a_locked_file_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    _, second = halves(tmp_path)
    sources = tmp_path / "part*.h5", nested(tmp_path), linked(tmp_path, ["link1"])
    hold = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, second], **pipes) as writer:
        writer.stdout.readline()
        for source in (*sources, tmp_path / "inner.h5"):
            with pytest.raises(OSError, match="locked.*part1.h5"):
                ff.open(source)


def test_what_is_not_numbers_is_called_by_its_name(tmp_path):
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file["strings"] = ["first", "second"]
        file.create_dataset("rows", (2,), h5py.vlen_dtype("f4"))
        file.create_dataset("references", (2,), h5py.ref_dtype)
        file.create_dataset("records", (2,), [("name", h5py.string_dtype()), ("x", "f4")])
        file.create_dataset("raw bytes", (2,), "V7")
    for kind in "strings", "rows", "references", "records", "raw bytes":
        with pytest.raises(ff.DataError, match=f"scan.h5#/{kind} holds {kind}"):
            ff.open(f"{path}#{kind}")


def errors_of(address):
    result = CliRunner().invoke(app, ["check", "--json", str(address)])
    errors = json.loads(result.stdout)["errors"]
    assert result.exit_code == bool(errors)
    return "\n".join(errors)


def test_check_fails_on_a_missing_or_short_part(tmp_path):
    _, second = halves(tmp_path)
    sound = nested(tmp_path), series(tmp_path / "series.h5", "part%b.h5", "data")
    external = part(tmp_path / "raw.h5", FRAMES, external=str(tmp_path / "pixels.bin"))
    assert not any(map(errors_of, (*sound, external)))
    with h5py.File(master := tmp_path / "master.h5", "w") as file:
        file.update({f"data{n}": h5py.ExternalLink(f"part{n}.h5", "/data") for n in (0, 1)})
    second.unlink()
    os.truncate(tmp_path / "pixels.bin", 100)
    assert "part1.h5" in errors_of(sound[0]) and "part1.h5" in errors_of(master)
    assert "pixels.bin" in errors_of(external)


def test_check_reports_what_was_never_written(tmp_path):
    with h5py.File(path := tmp_path / "part.h5", "w") as file:
        file.create_dataset("whole", data=FRAMES, chunks=(4, 3, 5))
        file.create_dataset("plain", HALF, "u2")
        cut = file.create_dataset("cut", HALF, "u2", chunks=(1, 2, 5))
        cut[0], cut[1, :2] = 1, 1
        layout = h5py.VirtualLayout(FRAMES.shape, "u2")
        layout[:2] = h5py.VirtualSource(file["whole"])[:2]
        layout[5] = h5py.VirtualSource(file["whole"])[5]
        file.create_virtual_dataset("holes", layout)
    assert not errors_of(f"{path}#whole")
    assert "part.h5#/plain: its values were never written" in errors_of(f"{path}#plain")
    assert "part.h5#/holes: indices 2 to 4 of axis 0" in errors_of(f"{path}#holes")
    for address in f"{path}#cut", virtual(tmp_path / "scan.h5", [("part.h5", "cut")]):
        expected = "part.h5#/cut: 3 of 6 blocks were never written, the first at index 1"
        assert expected in errors_of(address)
