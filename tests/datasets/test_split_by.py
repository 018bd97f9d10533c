"""Splits that keep the frames of a key or a part together."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.samples import clips, write_folder
from tests.support import assert_same, load, noise, saved

RUNS = np.arange(600) // 3 - 100


def sides_of(dataset, by, sizes=(0.7, 0.3), seed=0):
    """Each frame's side, after a check that the sides cover the dataset once, in order."""
    found = np.full(len(dataset), -1)
    for number, side in enumerate(dataset.split(sizes, seed=seed, by=by)):
        frames = side.source_index(slice(None))
        assert (found[frames] == -1).all() and (np.diff(frames) > 0).all()
        found[frames] = number
    assert (found >= 0).all()
    return found


def by_keys(keys, **options):
    return sides_of(ff.synthetic(len(keys), {"x": ()}), keys, **options).tolist()


def xyz(path, comments):
    path.write_text("".join(f"1\n{comment}\nH 0 0 0\n" for comment in comments))
    return ff.open_atoms(path)


def test_a_key_keeps_its_side_whatever_the_other_frames_are():
    sides = np.array(by_keys(RUNS))
    assert (sides.reshape(-1, 3) == sides[::3, None]).all()
    order = np.random.default_rng(0).permutation(600)[:400]
    assert by_keys(np.append(RUNS[order], np.arange(500, 900)))[:400] == sides[order].tolist()
    assert by_keys(RUNS, sizes=[420, 180]) == sides.tolist() != by_keys(RUNS, seed=1)


def test_sides_are_near_their_fractions():
    for keys in np.arange(20_000), np.arange(20_000) / 7, [f"run{n}" for n in range(20_000)]:
        counts = np.bincount(by_keys(keys, sizes=[0.7, 0, 0.2, 0.1]))
        np.testing.assert_allclose(counts / 20_000, [0.7, 0, 0.2, 0.1], rtol=0.07)


def test_a_keys_side_is_the_same_in_every_process_and_release():
    keys = [0, 1, -5, 2**63 + 1, 0.25, "bulk", "é", "dimer", "surface", "md/1", 2**70, 3e30]
    assert by_keys(keys, sizes=[0.25] * 4) == [2, 3, 1, 1, 3, 1, 0, 2, 0, 3, 3, 1]


@pytest.mark.parametrize(
    "convert",
    [
        lambda keys: keys.astype(np.int8),
        lambda keys: keys.astype(">i4"),
        lambda keys: -(-keys.astype(np.float16) + 0),  # With -0.0.
        lambda keys: torch.tensor(keys, dtype=torch.bfloat16),
        lambda keys: keys.astype(str),
        lambda keys: keys.astype(bytes),
        lambda keys: keys.astype(float).astype(str).astype(object),
        lambda keys: keys.astype(float).tolist(),
        lambda keys: keys[:, None],
        lambda keys: list(torch.tensor(keys).float()),
        list,
    ],
)
def test_a_number_has_one_side_in_every_type(convert):
    assert by_keys(convert(RUNS)) == by_keys(RUNS)


def test_other_keys_have_one_side_in_every_type():
    names = [f"é{n}" for n in range(50)]
    assert by_keys(names) == by_keys([name.encode() for name in names])
    large = np.arange(50, dtype=np.uint64) + np.uint64(2**63 - 25)
    assert by_keys(large) == by_keys(large.tolist())
    floats = np.append(np.arange(50) / 7, [np.inf, -np.inf, 2.0**63, -(2.0**63), 2.0**64])
    assert by_keys(floats) == by_keys(floats.tolist())
    days = np.arange(50).astype("datetime64[D]")
    assert by_keys(days) == by_keys(days.astype("datetime64[ns]"))


def test_a_name_is_a_field_or_a_text_value(tmp_path):
    wanted = by_keys(RUNS)
    assert sides_of(ff.open_frames({"run": RUNS[:, None]}), "run").tolist() == wanted
    comments = [f"run={run}" for run in RUNS]
    assert sides_of(xyz(tmp_path / "a.xyz", comments), "run").tolist() == wanted
    # One name among the numbers makes the key text, which must move no other.
    assert sides_of(xyz(tmp_path / "b.xyz", [*comments, "run=x"]), "run")[:-1].tolist() == wanted
    with pytest.raises(ValueError, match="no field or text value 'rum'. Did you mean 'run'"):
        ff.open_atoms(tmp_path / "a.xyz").split([0.5, 0.5], by="rum")
    with pytest.raises(ValueError, match=r"'cell' has frames of shape \(3, 3\)"):
        ff.open_atoms(tmp_path / "a.xyz").split([0.5, 0.5], by="cell")


@pytest.mark.parametrize(("value", "method"), [("7", "read"), ("bulk", "metadata")])
def test_frames_that_lack_the_key_are_refused(tmp_path, value, method):
    dataset = xyz(tmp_path / "a.xyz", [f"run={value}", "", ""])
    with pytest.raises(ff.DataError, match=rf"Frame 1 \(.*a.xyz\).* 2 of the 3 .*{method}\('run"):
        dataset.split([1, 0], by="run")
    assert len(dataset.split([1, 0], by=getattr(dataset, method)("run"))[0]) == 3


@pytest.mark.parametrize("keys", [np.array([1, np.nan]), ["a", None], ["a", float("nan")]])
def test_a_key_that_is_no_value_is_refused(keys):
    with pytest.raises(ff.DataError, match="Frame 1 has the key (nan|None)"):
        by_keys(keys)


def test_keys_have_to_match_the_frames():
    scan = ff.open_frames(np.zeros((20, 30, 1)), frame_ndim=1)
    assert sides_of(scan, RUNS.reshape(20, 30)).tolist() == by_keys(RUNS)
    with pytest.raises(ff.DataError, match=r"by has the axes \(30, 20\)"):
        scan.split([0.5, 0.5], by=RUNS.reshape(30, 20))
    for by in RUNS[1:], 3, len:
        with pytest.raises(ValueError, match="a key for each of the 600 frames"):
            scan.split([0.5, 0.5], by=by)
    with pytest.raises(TypeError, match="numbers or text"):
        scan.split([0.5, 0.5], by=RUNS * 1j)


def test_a_side_that_gets_no_key_is_reported():
    with pytest.warns(UserWarning, match="no frames, since none of the 1 different keys"):
        assert len(set(by_keys([4] * 9))) == 1


def files(folder, lengths):
    return [saved(folder / f"{n}.npy", noise((size, 2), seed=n)) for n, size in enumerate(lengths)]


@pytest.mark.parametrize(
    ("lengths", "sizes", "wanted"),
    [
        ([5] * 10, [0.7, 0.2, 0, 0.1], [35, 10, 0, 5]),
        ([5, 0, 5, 5], [0.98, 0.01, 0.01], [5, 5, 5]),
        ([900, 50, 50], [0.01, 0.99], [50, 950]),
        ([10, 50, 10, 10, 10, 10], [80, 20], [80, 20]),
    ],
)
def test_whole_parts_come_near_the_sizes_and_leave_no_side_empty(tmp_path, lengths, sizes, wanted):
    dataset = ff.open_frames(files(tmp_path, lengths))
    splits = {tuple(sides_of(dataset, "part", sizes, seed)) for seed in range(8)}
    assert len(splits) > 1
    for sides in splits:
        assert np.bincount(sides).tolist() == wanted
        assert all(len(set(sides[part.start : part.stop])) < 2 for part in dataset.parts)


def test_a_side_of_parts_is_the_subset_of_its_frames(tmp_path):
    plain = ff.open_frames(files(tmp_path, [3, 4, 5, 6])).transform("frames", ff.Scale(2))
    folder = ff.open_folder(write_folder(tmp_path / "clips", clips()))
    atoms = [xyz(tmp_path / f"{n}.xyz", [f"name=f{n}{i}" for i in range(n)]) for n in (2, 3, 4)]
    mixed = plain.subset([17, 0, 8, 1, 4, 9, 16])
    for dataset in plain, mixed, ff.concat([folder] * 3), ff.concat(atoms):
        sides = pickle.loads(pickle.dumps(dataset.split([0.5, 0.5, 0], by="part")))
        assert sum(map(len, sides)) == len(dataset) and not len(sides[2])
        for side in sides[:2]:
            numbers = [each.source_index(slice(None)) for each in (dataset, side)]
            subset = dataset.subset(np.isin(*numbers))
            assert (side.parts, side.names) == (subset.parts, subset.names)
            for key, tensor in load(subset, collate="pack").items():
                assert_same(load(side, collate="pack")[key], tensor)
    assert side.metadata("name").tolist() == subset.metadata("name").tolist()


def test_a_split_by_part_takes_no_memory_for_each_frame():
    dataset = ff.concat([ff.synthetic(10**9, {"x": ()}, seed=n) for n in range(10)])
    tracemalloc.start()
    train, valid = dataset.split([0.7, 0.3], by="part")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(train), len(valid)) == (7 * 10**9, 3 * 10**9) and peak < 1 << 20
    assert valid[-1]["x"] == dataset[valid.source_index(-1)]["x"]


def test_fewer_parts_than_sides_are_refused():
    with pytest.raises(ff.DataError, match="each of the 2 sides, but .* in only 1"):
        ff.synthetic(9, {"x": ()}).split([0.5, 0.5], by="part")


@pytest.mark.parametrize("by", ["part", "x", []])
def test_no_frames_give_empty_sides(by):
    empty = ff.synthetic(9, {"x": ()}).subset([])
    assert list(map(len, empty.split([0.5, 0.5], by=by))) == [0, 0]


def test_a_path_has_the_side_of_its_text(tmp_path):
    dataset = ff.open_frames({"n": np.arange(40)})
    paths = [tmp_path / f"run{n}" for n in range(40)]
    by_path, by_text = (
        dataset.split([0.5, 0.5], by=by)[0] for by in (paths, list(map(str, paths)))
    )
    assert by_path.read("n").equal(by_text.read("n"))
