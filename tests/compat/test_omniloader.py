"""The stand-in for omniloader's folder dataset, against the original."""

import pickle

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.compat.omniloader import NpyFolderDataset
from tests.datasets.samples import clips, write_folder
from tests.support import assert_same, noise, saved

omniloader = pytest.importorskip("omniloader")


@pytest.fixture
def root(tmp_path):
    samples = clips()
    del samples[2]["video"], samples[3]["score"]
    samples[0]["video_mask"] = np.array([True, False, True])
    samples[1] |= {"score": np.int64(2**60 + 1), "only_here": noise((2,))}
    samples[4]["video"] = np.asfortranarray(samples[4]["video"])
    return write_folder(tmp_path, samples)


def assert_same_item(ours, theirs):
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        if isinstance(value, torch.Tensor):
            assert_same(ours[key], value)
        else:
            assert ours[key] == value


@pytest.mark.parametrize("keys", [None, ["video", "only_here", "score"]])
def test_items_are_omniloaders(root, keys):
    ours, theirs = NpyFolderDataset(root, keys, mmap=False), omniloader.NpyFolderDataset(root, keys)
    assert (len(ours), ours.keys, ours.sample_dirs) == (5, theirs.keys, theirs.sample_dirs)
    for index in range(-5, 5):
        assert_same_item(ours[index], theirs[index])
    for item, index in zip(
        pickle.loads(pickle.dumps(ours)).__getitems__([3, 1]), [3, 1], strict=True
    ):
        assert_same_item(item, theirs[index])


def test_any_file_name_or_rank_will_do(tmp_path):
    write_folder(tmp_path, [{"key": noise(()), "frame_index": noise((2,))}, {"key": noise((2, 2))}])
    for ours, theirs in zip(
        NpyFolderDataset(tmp_path), omniloader.NpyFolderDataset(tmp_path), strict=True
    ):
        assert_same_item(ours, theirs)


@pytest.mark.parametrize("pad_features", [True, False])
def test_it_works_inside_omniloader(root, pad_features):
    spec = omniloader.TensorSpec
    schema = omniloader.DatasetSchema([spec("video", feature_dim=4, time_dim=4)], [spec("score")])
    loaders = []
    for kind in (NpyFolderDataset, omniloader.NpyFolderDataset):
        mixed = omniloader.OmniLoader(
            [kind(root), kind(root)], [schema] * 2, pad_features=pad_features
        )
        collate = (
            omniloader.unified_collate if pad_features else omniloader.DynamicCollator(mixed.schema)
        )
        loaders.append(torch.utils.data.DataLoader(mixed, 4, collate_fn=collate))
    assert len(loaders[0]) == 3
    for ours, theirs in zip(*loaders, strict=True):
        assert_same_item(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_dataloader_workers(tmp_path):
    dataset = NpyFolderDataset(write_folder(tmp_path, clips([2] * 6)))
    expected = torch.utils.data.DataLoader(omniloader.NpyFolderDataset(tmp_path), 4)
    for ours, theirs in zip(
        torch.utils.data.DataLoader(dataset, 4, num_workers=1), expected, strict=True
    ):
        assert_same_item(ours, theirs)


def test_an_item_is_the_callers_own(root):
    dataset = NpyFolderDataset(root)
    first, second = dataset.__getitems__([0, 0])
    first["video"].zero_()
    assert_same(second["video"], clips()[0]["video"])
    assert_same(dataset[0]["video"], clips()[0]["video"])


def test_hidden_directories_and_big_endian_files_do_no_harm(tmp_path):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    saved(tmp_path / "a/x.npy", array := noise((3,), ">f4"))
    (item,) = NpyFolderDataset(tmp_path)
    assert_same(item["x"], array)


def test_mistakes_are_errors(root):
    with pytest.raises(IndexError):
        NpyFolderDataset(root)[5]
    with pytest.raises(TypeError):
        NpyFolderDataset(root)[:2]
    with pytest.raises(ff.DataError, match="Did you mean 'video'"):
        NpyFolderDataset(root, ["vidoe"])
    for path in (root / "nowhere", root / "s000"):
        with pytest.raises(FileNotFoundError):
            NpyFolderDataset(path)


def test_a_folder_in_a_bucket_gives_its_files_values(server):
    arrays = {name: np.arange(6.0).reshape(-1, len(name)) for name in ("a", "bb", "ccc")}
    for name, array in arrays.items():
        (server.folder / "set" / name).mkdir(parents=True)
        np.save(server.folder / "set" / name / "x.npy", array)
    dataset = NpyFolderDataset(server.s3("set/"), storage_options=server.options)
    assert dataset.sample_dirs == [server.s3(f"set/{name}") for name in arrays]
    for item, (name, array) in zip(dataset.__getitems__(range(3)), arrays.items(), strict=True):
        assert item["key"] == name
        np.testing.assert_array_equal(item["x"], array)
