"""`Dataset.filter` and `Dataset.read`."""

import threading

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.samples import assert_collated, clips, packed, write_folder
from tests.storage.distant import installed
from tests.support import assert_same, load, noise, saved, write_system


def numbers(dataset):
    return dataset.source_index(slice(None)).tolist()


@pytest.fixture
def atoms(tmp_path):
    frames = (f"{n}\n{f'energy=-{n}' * (n != 2)} kind=a\n" + f"H 0 0 {n}\n" * n for n in (3, 1, 2))
    (tmp_path / "a.xyz").write_text("".join(frames))
    return ff.open_atoms(tmp_path / "a.xyz")


def test_many_frames_are_filtered_and_read_after_their_ops(tmp_path):
    values = noise((30_000, 2), "uint8")
    dataset = ff.open_frames({"x": saved(tmp_path / "x.npy", values), "n": np.arange(30_000)})
    dataset = dataset.transform("x", ff.Cast("int16")).subset(slice(None, None, -1))
    kept = dataset.filter(lambda batch: batch["x"][batch["x_ptr"][:-1]] > 50)
    wanted = np.flatnonzero(values[:, 0] > 50)[::-1]
    assert numbers(kept) == kept.read("n").tolist() == wanted.tolist()
    assert_same(kept.read("x"), values[wanted].astype(np.int16))


def test_large_frames_come_few_at_a_time():
    dataset = ff.concat([ff.synthetic(2000, {"x": (1,)}), ff.synthetic(24, {"x": (1 << 20,)})])
    largest = []

    def keep(batch):
        largest.append(batch["x"].nbytes)
        return batch["x_ptr"].diff() > 1

    assert numbers(dataset.filter(keep)) == list(range(2000, 2024))
    assert max(largest) <= 48 << 20


@pytest.mark.parametrize("kind", ["folder", "reader"])
def test_frames_of_unequal_length_are_packed(tmp_path, kind):
    samples = clips()
    folder = write_folder(tmp_path, samples)
    dataset = ff.open_folder(folder) if kind == "folder" else ff.from_reader(samples)

    def keep(batch):
        assert_collated(batch, samples, "pack")
        batch["frame_index"].zero_()
        return [length > 2 for length in batch["video_ptr"].diff().tolist()]

    assert numbers(dataset.filter(keep)) == [0, 2, 4]
    values, offsets = packed([sample["video"] for sample in samples])
    assert_same(dataset.read("video"), values)
    assert_same(dataset.read("video_ptr"), offsets)
    assert_same(dataset.subset([2]).read("video"), samples[2]["video"])


def test_frames_that_cannot_share_a_batch_are_filtered_apart_and_not_read(tmp_path):
    images = [noise((2, width), seed=n) for n, width in enumerate([3, 4, 3, 5, 4, 3])]
    dataset = ff.open_folder(write_folder(tmp_path, [{"x": image} for image in images]))
    kept = dataset.filter(lambda batch: (batch["frame_index"] > 0) & (batch["x"].shape[1] < 5))
    assert numbers(kept) == [1, 2, 4, 5]
    with pytest.raises(ff.DataError, match=r"'x' has frames of shape \(2, 3\) and \(2, 4\)"):
        dataset.read("x")
    assert_same(dataset.subset([1, 4]).read("x"), np.stack([images[1], images[4]]))


def test_masks_and_offsets_tell_which_values_are_absent(atoms, tmp_path):
    for key, tensor in load(atoms, collate="pack").items():
        if key != "frame_index":
            assert_same(atoms.read(key), tensor)
    assert atoms.read("energy_mask").tolist() == [True, True, False]
    assert numbers(atoms.filter(lambda batch: batch["energy_mask"] & (batch["energy"] > -2))) == [1]
    samples = clips([2, 2])
    del samples[0]["video"], samples[1]["score"]
    folder = ff.open_folder(write_folder(tmp_path / "clips", samples))
    assert folder.read("score").tolist() == [samples[0]["score"], 0]
    assert folder.read("score_mask").tolist() == folder.read("video_mask").tolist()[::-1] == [1, 0]
    assert_same(folder.read("video"), samples[1]["video"])
    assert folder.subset([0]).read("video").shape == (0, 4)


def test_deepmd_systems_are_filtered_and_read(tmp_path):
    systems = [write_system(tmp_path / f"s{n}", [0] * n, energy=1, seed=n) for n in (2, 3)]
    dataset = ff.open_deepmd(tmp_path)
    energies = np.concatenate([system["energy"] for system in systems]).ravel()
    kept = dataset.filter(lambda batch: batch["energy"] > 50)
    assert numbers(kept) == np.flatnonzero(energies > 50).tolist()
    assert_same(dataset.read("coord"), load(dataset, collate="pack")["coord"])


def test_compressed_frames_in_a_bucket_are_filtered(monkeypatch):
    values = noise((12, 3))
    dataset = installed(monkeypatch.setitem).compressed(values, frames=4)
    kept = dataset.filter(lambda batch: batch["frames"][::3] > 50)
    assert_same(kept.read("frames"), values[values[:, 0] > 50])


def test_what_is_read_is_a_copy_in_the_fields_type():
    values = torch.arange(6, dtype=torch.bfloat16).reshape(3, 2)
    dataset = ff.open_frames({"x": values})
    dataset.read("x").zero_()
    assert_same(dataset.read("x"), torch.arange(6, dtype=torch.bfloat16).reshape(3, 2))


def test_nothing_kept_is_a_dataset_with_no_frames(atoms):
    none = atoms.filter(lambda batch: batch["energy"] > 1)
    assert len(none) == len(none.filter(pytest.fail)) == 0
    assert (none.read("positions").shape, none.read("cell").shape) == ((0, 3), (0, 3, 3))
    assert none.read("atom_ptr").tolist() == [0]


@pytest.mark.parametrize(
    ("keep", "error", "message"),
    [
        (lambda batch: batch["energy"], TypeError, "a bool for each frame.*float64"),
        (lambda batch: None, TypeError, "a bool for each frame.*None"),
        (lambda batch: True, ValueError, r"batch's 3 frames, but it gave the shape \(\)"),
        (lambda batch: batch["atomic_numbers"] > 0, ValueError, r"shape \(6,\).*atom_ptr"),
        (lambda batch: batch["pbc"], ValueError, r"shape \(3, 3\)"),
        (lambda batch: batch["nothing"], KeyError, "nothing"),
        ([True, False, True], TypeError, "For a mask, use subset"),
    ],
)
def test_keep_has_to_give_a_bool_for_each_frame(atoms, keep, error, message):
    before = set(threading.enumerate())
    with pytest.raises(error, match=message):
        atoms.filter(keep)
    assert set(threading.enumerate()) <= before


def test_a_name_that_is_no_field_gets_advice(atoms):
    with pytest.raises(ValueError, match="Did you mean 'energy'"):
        atoms.read("energi")
    with pytest.raises(ValueError, match=r"Use dataset.metadata\('kind'\)"):
        atoms.read("kind")
    with pytest.raises(TypeError, match="one field"):
        atoms.read(["energy", "forces"])
