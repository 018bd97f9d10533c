"""Text values, absent labels and shared offsets, through subsets and joins of atomistic data."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import framefeed as ff
from tests.support import load

KINDS = ["bulk", "", "surface é", "bulk", "dimer", "bulk"]


def opened(path, comments, forces=False):
    """Frame `i` has `1 + i % 3` atoms."""
    columns = "Properties=species:S:1:pos:R:3" + ":forces:R:3" * forces
    atom = "H 0 0 0" + " 1 2 3" * forces + "\n"
    frames = (f"{1 + i % 3}\n{columns} {c}\n" + atom * (1 + i % 3) for i, c in enumerate(comments))
    path.write_text("".join(frames), "utf-8")
    return ff.open_atoms(path)


@pytest.fixture
def kinds(tmp_path):
    return opened(tmp_path / "kinds.xyz", [f'config_type="{k}"' if k else "" for k in KINDS])


def test_texts_follow_subsets_splits_and_joins(kinds, tmp_path):
    assert kinds.metadata("config_type").tolist() == KINDS
    bulk = kinds.subset(kinds.metadata("config_type") == "bulk")
    assert bulk.source_index(slice(None)).tolist() == [0, 3, 5]
    for side in kinds.split([4, 2, 0]):
        wanted = [KINDS[frame] for frame in side.source_index(slice(None))]
        assert side.metadata("config_type").tolist() == wanted
    other = opened(tmp_path / "other.xyz", ["method=pbe"] * 2)
    joined = ff.concat([kinds.subset(slice(None, None, -2)), other, bulk]).subset([0, 1, 2, 3, 5])
    joined = pickle.loads(pickle.dumps(joined))
    assert joined.metadata("config_type").tolist() == ["bulk", "bulk", "", "", "bulk"]
    assert joined.metadata("method").tolist() == ["", "", "", "pbe", ""]


def test_an_unknown_key_gets_advice(kinds):
    with pytest.raises(ValueError, match=r"no text value 'config_typ'.*'config_type'"):
        kinds.metadata("config_typ")
    with pytest.raises(ValueError, match="That is a field"):
        kinds.metadata("cell")
    with pytest.raises(ValueError, match="no text values at all"):
        ff.synthetic(3, {"x": ()}).metadata("name")


def test_a_label_that_a_member_lacks_is_zero_and_masked(tmp_path):
    some = opened(tmp_path / "some.xyz", ["energy=1", ""])
    every = opened(tmp_path / "every.xyz", ["energy=2", "energy=3"], forces=True)
    none = opened(tmp_path / "none.xyz", ["", ""])
    batch = load(ff.concat([some, every, none.subset([1])]), collate="pack")
    assert batch["energy"].tolist() == [1, 0, 2, 3, 0]
    assert batch["energy_mask"].tolist() == [True, False, True, True, False]
    assert batch["forces"][:, 2].tolist() == [0, 0, 0, 3, 3, 3, 0, 0]
    assert batch["forces_mask"].tolist() == [False, False, True, True, False]
    assert batch["atom_ptr"].tolist() == [0, 1, 3, 4, 6, 8]


def test_statistics_leave_out_the_frames_that_lack_a_label(tmp_path):
    some = opened(tmp_path / "some.xyz", ["energy=-4", "", "energy=-2"])
    dataset = ff.concat([some, opened(tmp_path / "forces.xyz", ["", ""], forces=True)])
    energy, forces = (ff.statistics(dataset, label) for label in ("energy", "forces"))
    assert (energy.mean, energy.std, energy.max) == (-3, 1, -2)
    assert (forces.mean.tolist(), forces.min) == ([1, 2, 3], 1)


def test_fields_and_texts_add_no_memory_to_a_split_of_joined_files(tmp_path):
    part = opened(tmp_path / "a.xyz", ["energy=1 config_type=a method=b"] * 20_000, forces=True)
    ff.concat([part, part]).split([0.5, 0.5])
    tracemalloc.start()
    try:
        whole = ff.concat([part] * 5)
        sides = whole.split([0.9, 0.1])
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 21 * sum(map(len, sides))
    np.testing.assert_array_equal(
        sides[1].sizes(slice(None)), 1 + sides[1].source_index(slice(None)) % 20_000 % 3
    )
