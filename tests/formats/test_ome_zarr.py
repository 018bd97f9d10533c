"""OME-Zarr images open at their finest level."""

import shutil

import numpy as np
import pytest

import framefeed as ff
from tests.formats.files import frames_of
from tests.formats.test_zarr import json_file, version_2, zipped
from tests.support import assert_same, load, noise

IMAGE = noise((2, 8, 8), "u2")


def group(path, **attributes):
    json_file(path / ".zgroup", zarr_format=2)
    json_file(path / ".zattrs", **attributes)
    return path


def image(path, values=IMAGE, levels=("full", "a_half")):
    version_2(path / "full", values)
    version_2(path / "a_half", values[:, ::2, ::2])
    return group(path, multiscales=[{"datasets": [{"path": level} for level in levels]}])


def labelled(path):
    image(group(path / "labels", labels=["cells"]) / "cells", IMAGE // 50)
    return image(path)


@pytest.mark.parametrize("packed", [lambda path: path, zipped])
def test_an_image_and_its_labels_open_at_the_finest_level(tmp_path, packed):
    path = packed(labelled(tmp_path / "x.ome.zarr"))
    assert_same(load(ff.open(path))["frames"], IMAGE)
    for member in "labels", "labels/cells":
        assert_same(frames_of(f"{path}#{member}"), IMAGE // 50)
    assert_same(frames_of(f"{path}#a_half"), IMAGE[:, ::2, ::2])


def test_the_finest_level_need_not_be_listed_first(tmp_path):
    assert_same(frames_of(image(tmp_path / "x.zarr", levels=("a_half", "full"))), IMAGE)


def test_a_missing_finest_level_is_not_replaced_by_a_coarser_one(tmp_path):
    shutil.rmtree(image(tmp_path / "x.zarr") / "full")
    with pytest.raises(ff.DataError, match="x.zarr lacks 'full', the finest level"):
        ff.open(tmp_path / "x.zarr")


@pytest.mark.parametrize("multiscales", [7, [], [{"datasets": [{"path": "../y"}]}], [{"a": 1}]])
def test_other_pyramids_are_plain_groups(tmp_path, multiscales):
    version_2(tmp_path / "y")
    with pytest.raises(ff.DataError, match="2 arrays. Name one of a_half, full"):
        ff.open(group(image(tmp_path / "x.zarr"), multiscales=multiscales))


def test_a_series_opens_if_it_has_one_image_in_any_store(server):
    path = group(server.folder / "x.zarr", **{"bioformats2raw.layout": 3})
    labelled(path / "0")
    locations = path, server.s3("x.zarr"), server.http("x.zarr")
    for location in locations:
        assert_same(frames_of(location, storage_options=server.options), IMAGE)
    image(path / "1", IMAGE + 1)
    for location in locations:
        with pytest.raises(ff.DataError, match="Name one of 0/full, 1/full,"):
            ff.open(location, storage_options=server.options)
    assert_same(frames_of(f"{path}#[0-9]*"), np.concatenate([IMAGE, IMAGE + 1]))


def test_a_plate_is_searched_without_a_listing(server):
    path = group(server.folder / "x.zarr", plate={"wells": [{"path": "A/1"}]})
    image(group(group(path / "A") / "1", well={"images": [{"path": "0"}]}) / "0")
    assert_same(frames_of(server.http("x.zarr")), IMAGE)


@pytest.mark.extras
def test_version_0_5_opens(tmp_path):
    import zarr

    ome = {"version": "0.5", "multiscales": [{"datasets": [{"path": "s0"}, {"path": "s1"}]}]}
    root = zarr.create_group(tmp_path / "x.zarr", attributes={"ome": ome})
    root.create_array("s0", data=IMAGE, chunks=(1, 4, 4), shards=(2, 8, 8))
    root.create_array("s1", data=IMAGE[:, ::2, ::2])
    assert_same(load(ff.open(tmp_path / "x.zarr"))["frames"], IMAGE)
