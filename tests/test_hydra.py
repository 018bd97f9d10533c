"""Hydra puts the objects that it makes for a list into one of OmegaConf's."""

import numpy as np
import pytest

import framefeed as ff
from framefeed.compat.mace import ToMace
from tests.support import load, write_system

pytestmark = pytest.mark.extras


def configured(*objects):
    from omegaconf import OmegaConf

    return OmegaConf.create(list(objects), flags={"allow_objects": True})


def test_batch_transforms_stay_what_they_are(tmp_path):
    (tmp_path / "a.xyz").write_text("2\n\nH 0 0 0\nH 0 0 1\n")
    steps = configured(ff.Neighbors(2.0), ToMace(configured(8, 1), dtype="float64"))
    batch = load(ff.open_atoms(tmp_path / "a.xyz"), collate="pack", batch_transforms=steps)
    assert batch["node_attrs"].tolist() == [[0, 1]] * 2 and batch["edge_index"].shape == (2, 2)


def test_labels_keep_their_options(tmp_path):
    write_system(tmp_path / "a", [0, 1], q=1)
    labels = configured(ff.Label("q", 1, atomic=True, type_sel=[1]), ff.Label("r", 2, default=3))
    frame = ff.open_deepmd(tmp_path / "a", fields=labels)[0]
    assert frame["q"].shape == (1, 1) and frame["r"].tolist() == [3, 3]


def test_a_list_of_limits_stays_what_it_is():
    rows = ff.open_frames(ff.Ragged(np.zeros(9), [0, 1, 2, 3, 9]))
    loader = ff.Loader(rows, configured(ff.Budget(6), 2), collate="pack", device="cpu")
    assert [batch["frame_index"].tolist() for batch in loader] == [[0, 1], [2], [3]]


def test_ops_stay_what_they_are():
    ops = configured(ff.Crop((0, 1, 0, 2)), ff.Scale(2.0))
    frames = ff.open_frames(np.ones((1, 2, 2))).transform("frames", *ops)
    assert frames[0]["frames"].tolist() == [[2, 2]]
