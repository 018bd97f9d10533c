"""`inspect` and `check` on containers, blocks and scans."""

import re
import zipfile

import h5py
import numpy as np
import pytest
import tifffile

from tests.cli.test_commands import as_json, framefeed
from tests.formats.test_signals import master, nxdata, written
from tests.formats.test_zarr import version_2, zipped
from tests.support import noise, saved

FRAMES = noise((24, 8, 8), "u2")


def compressed(path, frames_in_a_block=1, **options):
    """The file, and where each block is."""
    with h5py.File(path, "w") as file:
        data = file.create_dataset("data", data=FRAMES, chunks=(frames_in_a_block, 8, 8), **options)
        return path, [data.id.get_chunk_info(i) for i in range(data.id.get_num_chunks())]


def test_inspect_lists_members_whether_or_not_one_is_the_default(tmp_path):
    path = written(tmp_path / "a.nxs", nxdata("a", FRAMES))
    members = [{"selector": "#/a/counts", "shape": [24, 8, 8]}, {"selector": "#/a/x", "shape": [2]}]
    report = as_json("inspect", path)
    assert (report["frames"], report["members"]) == (24, members)
    written(path, nxdata("a", FRAMES) | nxdata("b", FRAMES[:3]))
    np.savez(tmp_path / "a.npz", x=FRAMES, y=FRAMES[:3])
    for series in FRAMES, FRAMES[:3]:
        tifffile.imwrite(tmp_path / "a.tif", series, append=True, photometric="minisblack")
    containers = {path: "#/b/counts", tmp_path / "a.npz": "#y", tmp_path / "a.tif": "#1"}
    for container, selector in containers.items():
        text = framefeed("inspect", container).stdout
        assert re.search(rf"{selector} +\(3, 8, 8\)", text) and "Name one of" in text
        assert as_json("inspect", f"{container}{selector}")["frames"] == 3
        framefeed("inspect", f"{container}#absent", code=2)
        framefeed("inspect", container, "--plot", tmp_path / "a.png", code=2)


def test_inspect_shows_blocks_codecs_and_the_compression_ratio(tmp_path):
    path, blocks = compressed(tmp_path / "a.h5", 2, compression="gzip", shuffle=True)
    stored = sum(block.size for block in blocks)
    report = as_json("inspect", path)
    (found,) = report["blocks"]
    assert (found["shape"], found["codecs"][0], len(found["codecs"])) == ([2, 8, 8], "shuffle", 2)
    assert (found["stored_bytes"], found["decoded_bytes"]) == (stored, FRAMES.nbytes)
    assert (report["files"], report["file_bytes"]) == (1, path.stat().st_size)
    assert f"{FRAMES.nbytes / stored:.1f} to 1" in framefeed("inspect", path).stdout


def test_a_zarr_in_a_deflated_zip_is_one_file(tmp_path):
    path = zipped(version_2(tmp_path / "a.zarr"), zipfile.ZIP_DEFLATED)
    report = as_json("inspect", path)
    assert (report["files"], report["file_bytes"]) == (1, path.stat().st_size)
    framefeed("bench", path, "--cold", "--seconds", 0.01, "--device", "cpu")


def test_inspect_shows_a_masters_scan_and_data_files(tmp_path):
    written(tmp_path / "scan.h5", {"STEM Metadata": {"NumPixelsX": 6, "NumPixelsY": 4}})
    text = framefeed("inspect", master(tmp_path, FRAMES)).stdout
    assert "24 frames, a scan of 4 x 6" in text and "in 3 file(s)" in text


@pytest.mark.extras
def test_the_bright_field_image_sums_the_disc_without_its_bad_pixels(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    disc = np.hypot(*np.mgrid[-8:8, -8:8]) < 4.3
    transmitted = noise((4, 6), "u2") + 500
    scan = np.where(disc, transmitted[..., None, None], noise((4, 6, 16, 16))).astype("u2")
    scan[..., 8, 8], scan[..., 1, 1] = 65535, 30000
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    framefeed("inspect", saved(tmp_path / "a.npy", scan), "--frame-ndim", 2, "--plot", "a.png")
    (axes,) = (a for a in figures[0].axes if a.get_title() == "Virtual bright field")
    pixels = axes.images[0].get_array() / transmitted
    np.testing.assert_allclose(pixels, pixels[0, 0])
    assert 0.85 * disc.sum() < pixels[0, 0] < disc.sum()


@pytest.mark.parametrize(("frames_in_a_block", "damaged"), [(1, [2, 3, 17]), (3, [1, 2, 7])])
def test_check_names_every_frame_of_every_damaged_block(tmp_path, frames_in_a_block, damaged):
    path, blocks = compressed(tmp_path / "a.h5", frames_in_a_block, compression="gzip")
    content = bytearray(path.read_bytes())
    for number in damaged:
        content[blocks[number].byte_offset + 20] ^= 0xFF
    path.write_bytes(content)
    frames = [i for i in range(24) if i // frames_in_a_block in damaged]
    report = as_json("check", path, code=1)
    assert report["damaged"] == [{"source": f"{path}#/data", "frames": frames}]
    assert report["frames_read"] == 24 - len(frames)
    spans = {1: "2 to 3, 17", 3: "3 to 8, 21 to 23"}[frames_in_a_block]
    assert f"cannot read frame(s) {spans}\n" in framefeed("check", path, code=1).stdout


@pytest.mark.extras
def test_the_commands_take_a_zarr_folder(tmp_path):
    import zarr

    path = tmp_path / "scan.zarr"
    zarr.open_group(path).create_array("a", data=FRAMES, chunks=(1, 8, 8))
    report = as_json("inspect", path)
    assert (report["layout"], report["frames"], report["files"]) == ("frames", 24, 24)
    assert report["blocks"][0]["codecs"] == ["zstd"]
    (path / "a/c/5/0/0").write_bytes(b"not zstd")
    assert as_json("check", path, code=1)["damaged"][0]["frames"] == [5]
    zarr.open_group(path).create_array("b", data=FRAMES)
    assert len(as_json("inspect", path)["members"]) == 2
