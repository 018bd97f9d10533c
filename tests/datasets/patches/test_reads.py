"""Only the bytes that a box needs are read, those that boxes share once, and an array held once."""

import os
from unittest import mock

import h5py
import numpy as np
import pytest

import framefeed as ff
from framefeed.formats.spans import reader
from framefeed.loading import resident_boxes
from framefeed.routes import direct
from framefeed.storage.file import File
from tests.datasets.patches.cutting import (
    STORAGES,
    Indexable,
    assert_patches,
    bytes_read,
    cut,
    grid,
    narrowed,
    numbered,
)
from tests.support import assert_same, load, saved

STEPS = numbered((12, 6, 16, 32), "float32")
PLANE = STEPS[0, 0].nbytes


@pytest.fixture
def steps(tmp_path):
    return saved(tmp_path / "steps.npy", STEPS)


def test_only_the_chosen_channels_are_read(steps):
    dataset = ff.open_patches(steps, ([0, 6],), select=np.s_[:, [0, 3, 5]])
    assert bytes_read(dataset, [2]) == {"pread": 2 * 3 * PLANE}
    assert bytes_read(dataset, [2], io="mmap") == {"mmap": 2 * 3 * PLANE}


@pytest.mark.parametrize("side", [8, 128])
def test_steps_that_windows_share_are_read_once(tmp_path, side):
    array, starts = numbered((40, side, side)), [30, 1, 12, 2, 20, 35, 6]
    dataset = ff.open_patches(saved(tmp_path / "x.npy", array), (3,))
    assert_same(load(dataset, starts, io="pread")["frames"], cut(array, (3,), np.c_[starts]))
    assert bytes_read(dataset, starts) == {"pread": 19 * array[0].nbytes}


def test_a_cube_reads_only_the_rows_that_it_crosses(steps):
    assert bytes_read(ff.open_patches(steps, (2, 1, 4, 8)), [77])["pread"] <= 2 * PLANE / 4


@pytest.mark.parametrize("channels", [slice(None), [0, 3]])
def test_a_bucket_is_asked_once_for_what_patches_share(server, channels):
    array = numbered((12, 5, 128, 256))
    saved(server.folder / "x.npy", array)
    select, options = np.s_[:, channels], {"storage_options": server.options}
    dataset = ff.open_patches(server.s3("x.npy"), (3,), select=select, **options)
    with mock.patch.object(File, "read_into", autospec=True, side_effect=File.read_into) as reads:
        batch = load(dataset, [1, 0, 2, 1])
    assert_same(batch["frames"], cut(array[select], (3,), [[1], [0], [2], [1]]))
    assert sum(len(call.args[2]) for call in reads.call_args_list) == array[:5, channels].nbytes


@pytest.mark.parametrize("where", [{"step": (5, 4)}, {"at": [[11, 1], [0, 2], [7, 0]]}], ids=str)
def test_a_window_of_whole_frames_takes_the_direct_route(simulated, monkeypatch, steps, where):
    monkeypatch.setattr(direct, "LEAST_BYTES", 1)
    dataset, corners = ff.open_patches(steps, (1, 3), **where), grid(STEPS.shape, (1, 3), (5, 4))
    corners = np.array(where.get("at", corners))
    options = {"device": "cuda", "backend": "native", "io": "direct"}
    assert_patches(dataset, STEPS, (1, 3), corners, **options)
    read = bytes_read(dataset, range(len(dataset)), **options)
    planes = {(step, first + k) for step, first in corners.tolist() for k in range(3)}
    assert read == {"direct": len(planes) * PLANE}


def test_a_chunk_with_more_spans_than_fit_at_once_is_read_in_parts(monkeypatch, steps):
    monkeypatch.setattr(reader, "_WAVE_BYTES", 3000)
    monkeypatch.setattr(reader, "_MOST_SPANS", 50)
    shape = (3, [0, 4], 12, 20)
    corners = grid(STEPS.shape, shape, 3)
    assert_patches(ff.open_patches(steps, shape, step=3), STEPS, shape, corners, io="pread")


def test_an_object_is_asked_once_for_what_patches_share_and_not_for_what_lies_between():
    source = Indexable(array := numbered((40, 8, 64, 256)))
    dataset = ff.open_patches(source, (3,), select=np.s_[:, [1, 6]])
    assert_same(load(dataset, [30, 0, 1])["frames"], cut(array[:, [1, 6]], (3,), [[30], [0], [1]]))
    assert sum(array[key].size for key in source.keys) == 7 * 2 * 64 * 256


def test_patches_in_one_block_of_an_object_share_a_read():
    source = Indexable(numbered((64, 64)), chunks=(16, 16))
    load(ff.open_patches(source, (2, 2), at=[[1, 1], [50, 50], [12, 9], [60, 55]]))
    assert len(source.keys) == 2


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("slice_bytes", [40, 700])
def test_a_resident_array_is_loaded_in_slices_and_not_read_again(
    monkeypatch, tmp_path, storage, slice_bytes
):
    monkeypatch.setattr(resident_boxes, "_SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(resident_boxes, "_MOST_LAYER_BYTES", 2 * slice_bytes)
    array, select = numbered((8, 7, 9)), np.s_[1:, [6, 0, 1, 3, 3], ::2]
    dataset = ff.open_patches(STORAGES[storage](tmp_path, array), (3, 2), select=select)
    left = narrowed(array, select)
    with ff.Feed(dataset, device="cpu", resident=True) as feed:
        for path in tmp_path.iterdir():
            path.unlink()
        (batch,) = feed.load_batches([range(len(dataset))])
    assert_same(batch["frames"], cut(left, (3, 2), grid(left.shape, (3, 2))))


def test_fields_of_one_array_hold_what_is_selected_once(executor, steps):
    dataset = ff.open_patches({"x": steps, "y": steps}, (4, 1, 8, 8), select=np.s_[:10, :2])
    labelled = dataset.with_fields({"label": np.arange(len(dataset))}).subset([9, 500, 9])
    with ff.Feed(labelled, resident=True, **executor) as feed:
        assert sum(feed.stats.bytes_by_route.values()) == STEPS[:10, :2].nbytes + 2 * 8
        (batch,) = feed.load_batches([range(3)])
    corners = grid((10, 2, 16, 32), (4, 1, 8, 8))[[9, 500, 9]]
    assert_same(batch["y"], cut(STEPS, (4, 1, 8, 8), corners))
    assert_same(batch["patch_start"], corners)
    assert batch["label"].tolist() == [9, 500, 9]


@pytest.mark.parametrize("io", ["pread", "mmap"])
def test_a_file_that_has_changed_is_refused(steps, io):
    with ff.Feed(ff.open_patches(steps, (2, 2, 2)), device="cpu", io=io) as feed:
        feed.load_batches([[0]])
        os.truncate(steps, 1000)
        with pytest.raises(ff.DataError, match="steps.npy"):
            feed.load_batches([[500]])


@pytest.mark.parametrize("kind", ["h5py", "virtual"])
def test_a_part_that_was_never_written_is_refused(tmp_path, kind):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("h5py", (8, 4, 4), "i4", chunks=(2, 2, 2))[:5] = 1
        layout = h5py.VirtualLayout((8, 4, 4), "i4")
        layout[:6] = h5py.VirtualSource(file["h5py"])[:6]
        file.create_virtual_dataset("virtual", layout)
    with h5py.File(tmp_path / "x.h5") as file:
        source = file["h5py"] if kind == "h5py" else f"{tmp_path}/x.h5#virtual"
        dataset = ff.open_patches(source, (2, 3, 3), at=[[3, 1, 0], [5, 0, 1]])
        assert dataset[0]["frames"].all()
        with pytest.raises(ff.DataError, match=r"\[5:7, 0:3, 1:4\] in .* never written.*select"):
            dataset[1]
