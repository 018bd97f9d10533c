"""Epochs of a given size, which take turns along one endless order."""

import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import framefeed as ff
from tests.generated import given, st
from tests.order.test_limits import LIMITS, fits, graphs
from tests.order.test_order import epoch_of, flat, numbered, rows
from tests.support import order_of, saved, write_system

OWN = ff.Blocks(4, 2, per_rank=True)
SHUFFLES = [False, True, ff.Blocks(3, 2)]


def epochs_of(dataset, batch_size, count, **options):
    """Return the batches of the first epochs, which all have to be of the loader's length."""
    with ff.Loader(dataset, batch_size, device="cpu", **options) as loader:
        length, epochs = len(loader), [order_of(loader) for _ in range(count)]
    assert list(map(len, epochs)) == [length] * count
    return epochs


def repeats_early(frames, count):
    """Return whether one of `count` frames comes again before all have come."""
    passes = (frames[first : first + count] for first in range(0, len(frames), count))
    return any(len(set(each)) < len(each) for each in passes)


@pytest.fixture(scope="module")
def systems(tmp_path_factory):
    """Frames 0-29 and 43-49 have two atoms, frames 30-41 have three, and frame 42 has four."""
    folder = tmp_path_factory.mktemp("systems")
    for name, atoms, frames in (("a", 2, 30), ("b", 3, 12), ("c", 4, 1), ("d", 2, 7)):
        write_system(folder / name, [0] * atoms, (frames,))
    return ff.open_deepmd(folder)


@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 9), st.sampled_from(SHUFFLES))
def test_epochs_take_turns_along_the_epochs_that_there_are_without(length, size, batch, shuffle):
    dataset = numbered(length)
    endless = flat(flat(epochs_of(dataset, 64, 3 * size // length + 1, shuffle=shuffle)))
    turns = [endless[first : first + size] for first in (0, size, 2 * size)]
    expected = [[turn[i : i + batch] for i in range(0, size, batch)] for turn in turns]
    options = {"shuffle": shuffle, "epoch_size": size}
    assert epochs_of(dataset, batch, 3, **options) == expected
    assert (
        epoch_of(dataset, batch, epoch=2, drop_last=True, **options) == expected[2][: size // batch]
    )


@pytest.mark.parametrize(
    ("size", "shuffle"), [*zip([17, 131, 3, 100, 25], SHUFFLES * 2, strict=False), (17, True)]
)
@pytest.mark.parametrize("batch_size", [4, ff.Budget(9)])
def test_stacked_frames_of_several_sizes_all_come_before_any_repeats(
    systems, batch_size, size, shuffle
):
    epochs = epochs_of(systems, batch_size, 3 + 60 // size, shuffle=shuffle, epoch_size=size)
    assert {len(flat(batches)) for batches in epochs} == {size}
    assert not repeats_early(flat(flat(epochs)), 50)
    assert all(len(set(systems.sizes(batch))) == 1 and len(batch) <= 4 for batch in flat(epochs))


@pytest.mark.parametrize("shuffle", [*SHUFFLES, OWN])
def test_stacked_frames_take_turns_by_whole_batches_under_drop_last(systems, shuffle):
    epochs = epochs_of(systems, 4, 8, shuffle=shuffle, epoch_size=22, drop_last=True)
    assert {tuple(map(len, batches)) for batches in epochs} == {(4,) * 5}
    assert not repeats_early(flat(flat(epochs)), 36 + 12)
    assert epoch_of(systems, 38, shuffle=shuffle, epoch_size=99, drop_last=True) == []


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_weights_give_each_part_its_share_and_all_its_frames_in_turn(shuffle):
    dataset = ff.concat([numbered(7), numbered(200), numbered(5), numbered(3)])
    epochs = epochs_of(dataset, 7, 12, shuffle=shuffle, weights=[1, 2, 0, 0], epoch_size=30)
    for frames in map(flat, epochs):
        assert np.histogram(frames, [0, 7, 207, 215])[0].tolist() == [10, 20, 0]
    frames = np.array(flat(flat(epochs)))
    assert not repeats_early(frames[frames < 7], 7) and not repeats_early(frames[frames >= 7], 200)
    assert (frames[frames < 7][:7].tolist() == frames[frames < 7][7:14].tolist()) == (not shuffle)


@pytest.mark.parametrize(
    ("options", "shuffle"),
    [*zip([{}, {"epoch_size": 20}, {"drop_last": True}], SHUFFLES, strict=True)],
)
def test_a_size_that_is_due_less_than_one_draw_comes_at_its_rate(systems, options, shuffle):
    weights = [100, 59, 1, 40]
    frames = flat(flat(epochs_of(systems, 2, 20, shuffle=shuffle, weights=weights, **options)))
    assert len(frames) == 20 * options.get("epoch_size", 50)
    drawn = np.histogram(frames, [0, 30, 42, 43, 50])[0]
    assert drawn[2] and drawn == pytest.approx(np.multiply(weights, len(frames) / 200), abs=2)


def test_an_older_state_goes_on_without_that_size_and_warns(systems):
    with ff.Loader(systems, 50, weights=[0, 199, 1, 0], device="cpu") as loader:
        loader.load_state_dict(state := loader.state_dict())
        with pytest.warns(UserWarning, match="1 frames never come"):
            loader.load_state_dict(state | {"algorithm": "feistel-1"})
        assert order_of(loader) == [[30 + draw % 12 for draw in range(50)]]


@pytest.mark.parametrize(
    ("size", "shuffle"), [*zip([101, 240, 30], SHUFFLES, strict=True), (300, True)]
)
@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_limits_give_one_length_and_the_frames_of_a_plain_batch_size(size, shuffle, weights):
    options = {"shuffle": shuffle, "weights": weights, "epoch_size": size, "collate": "pack"}
    epochs = epochs_of(graphs(), LIMITS, 10, **options)
    assert list(map(flat, epochs)) == list(map(flat, epochs_of(graphs(), 500, 10, **options)))
    assert all(map(fits, flat(epochs)))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize(
    ("lengths", "collate"),
    [([1] * 190 + [19] * 10, "pack"), ([10] * 40 + [1, 19] * 20 + [11] * 10, "pad")],
)
def test_a_budgets_length_allows_for_the_costliest_frames(lengths, shuffle, collate):
    epochs_of(rows(lengths), ff.Budget(20), 40, shuffle=shuffle, epoch_size=13, collate=collate)


def test_one_length_costs_large_epochs_little_fill():
    costs = np.random.default_rng(0).integers(100, 1400, 30_000)
    dataset, budget = numbered(30_000).with_fields({"edges": costs}), ff.Budget(20_000, "edges")
    batches = epoch_of(dataset, budget, shuffle=True, epoch_size=10_000)
    assert costs[flat(batches)].sum() / len(batches) > 0.94 * 20_000


@pytest.fixture(
    params=["plain", "weights", "limits", "stacked", "stacked whole", "stacked weights"]
)
def case(request, systems):
    """A dataset, and options for it."""
    return {
        "plain": (numbered(50), {"batch_size": 4}),
        "weights": (systems, {"batch_size": 4, "weights": [1, 2, 0, 1], "collate": "pack"}),
        "limits": (systems, {"batch_size": [ff.Budget(9), 3], "collate": "pack"}),
        "stacked": (systems, {"batch_size": 4}),
        "stacked whole": (systems, {"batch_size": 1, "drop_last": True}),
        "stacked weights": (systems, {"batch_size": 3, "weights": [1, 2, 1, 1]}),
    }[request.param]


@pytest.mark.parametrize(("shuffle", "size"), [(True, 39), (OWN, 39), (OWN, 150)])
def test_any_number_of_ranks_share_the_same_frames_in_equal_steps(case, shuffle, size):
    dataset, options = case[0], case[1] | {"shuffle": shuffle, "epoch_size": size}
    shares = [epochs_of(dataset, count=3, rank=r, world_size=3, **options) for r in range(3)]
    assert len({len(epochs[0]) for epochs in shares}) == 1
    for alone, *together in zip(epochs_of(dataset, count=3, **options), *shares, strict=True):
        assert sorted(flat(flat(together))) == sorted(flat(alone))


def test_each_rank_reads_whole_runs_of_its_own():
    options = {"shuffle": ff.Blocks(16, 4, per_rank=True), "epoch_size": 384, "world_size": 3}
    for rank in range(3):
        frames = np.sort(flat(epoch_of(numbered(10_000), 8, rank=rank, epoch=5, **options)))
        assert (np.diff(frames) > 1).sum() <= 8


@pytest.mark.parametrize("shuffle", [True, OWN])
def test_a_resume_is_exact_also_on_other_ranks(case, shuffle):
    dataset, options = case[0], case[1] | {"shuffle": shuffle, "epoch_size": 37, "device": "cpu"}
    with ff.Loader(dataset, **options) as loader:
        loader.set_epoch(1)
        batches = iter(loader)
        order_of(itertools.islice(batches, 3))
        state = json.loads(json.dumps(loader.state_dict()))
        rest, following = order_of(batches), order_of(loader)
    with ff.Loader(dataset, **options) as loader:
        loader.load_state_dict(state)
        copy = pickle.loads(pickle.dumps(loader))
        assert (order_of(copy), order_of(copy)) == (rest, following)
    with ff.Loader(dataset, rank=1, world_size=2, even=False, **options) as loader:
        loader.load_state_dict(state)
        assert order_of(loader) == rest[1::2]


@pytest.mark.parametrize("other", [None, 6])
def test_a_state_of_another_epoch_size_is_refused_both_ways(other):
    loaders = [ff.Loader(numbered(5), epoch_size=size, device="cpu") for size in (5, other)]
    for saving, loading in itertools.permutations(loaders):
        with pytest.raises(ValueError, match="epoch_size is"):
            loading.load_state_dict(saving.state_dict())
    assert ("epoch_size" in loaders[1].state_dict()) == (other is not None)


def test_a_loop_that_is_left_moves_on_even_without_a_shuffle():
    with ff.Loader(numbered(20), 2, epoch_size=6, device="cpu") as loader:
        order_of(itertools.islice(loader, 2))
        assert order_of(loader) == [[6, 7], [8, 9], [10, 11]]


def test_epochs_that_get_a_head_start_have_the_right_values(target, tmp_path):
    dataset = ff.open_frames(saved(tmp_path / "a.npy", np.arange(50)))
    with ff.Loader(dataset, 4, epoch_size=22, **target) as loader:
        values = [batch["frames"].tolist() for _ in range(6) for batch in loader]
    assert flat(values) == [draw % 50 for draw in range(132)]


@pytest.mark.parametrize("shuffle", [False, True, ff.Blocks(64, 8), ff.Blocks(64, 8, True)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": [1, 3]},
        {"epoch_size": 1000},
        {"epoch_size": 3 * 10**10 + 1},
        {"epoch_size": 1000, "weights": [1, 3]},
        {"epoch_size": 1000, "batch_size": [ff.Budget(96), 40]},
    ],
)
def test_ten_billion_frames_need_no_table(shuffle, options):
    def last_batches(length):
        dataset = ff.concat([ff.synthetic(count, {"x": (3,)}) for count in (length, 9 * length)])
        with ff.Loader(
            dataset, **{"batch_size": 32, "shuffle": shuffle, **options}, device="cpu"
        ) as loader:
            place = {"epoch": 12_345_678, "position": len(loader) - 2, "ranks": 1}
            loader.load_state_dict(loader.state_dict() | place)
            return flat(order_of(loader))

    last_batches(100)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        frames = last_batches(10**9)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(set(frames)) == len(frames) > 32 and peak < 1_000_000


def test_a_state_tells_subsets_of_billions_of_frames_apart():
    even, odd = (numbered(10**10).subset(slice(first, None, 2)) for first in (0, 1))
    state = ff.Loader(even, epoch_size=9, device="cpu").state_dict()
    ff.Loader(even, epoch_size=9, device="cpu").load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        ff.Loader(odd, epoch_size=9, device="cpu").load_state_dict(state)


@pytest.mark.parametrize(
    ("length", "options", "error", "message"),
    [
        (5, {"epoch_size": 0}, ValueError, "epoch_size must be at least 1"),
        (5, {"epoch_size": 1e3}, TypeError, "epoch_size must be a whole number"),
        (5, {"epoch_size": True}, TypeError, "epoch_size must be a whole number"),
        (0, {"epoch_size": 3}, ValueError, "no frames to draw"),
        (5, {"epoch_size": 3, "batch_sampler": [[0]]}, ValueError, "combined with epoch_size"),
        (10**10, {"batch_size": ff.Budget(9)}, ValueError, "Pass a smaller epoch_size"),
    ],
)
def test_an_impossible_epoch_is_refused(length, options, error, message):
    with pytest.raises(error, match=message):
        ff.Loader(numbered(length), device="cpu", **options)
