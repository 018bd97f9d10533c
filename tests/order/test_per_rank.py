"""Blocks with `per_rank`: ranks keep to their own windows, and still resume exactly."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest

import framefeed as ff
from tests.order.test_order import epoch_of, flat, numbered, ragged
from tests.support import order_of, write_system

OWN = ff.Blocks(16, 4, per_rank=True)


def by_rank(dataset, batch_size, ranks, shuffle=OWN, **options):
    return [
        epoch_of(dataset, batch_size, shuffle=shuffle, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]


def extents(frames):
    """How many reads these frames take, if neighbours merge."""
    return 1 + int((np.diff(np.unique(frames)) > 1).sum())


@pytest.mark.parametrize(("length", "ranks"), [(1000, 3), (1024, 4), (77, 2), (9, 5)])
def test_every_frame_comes_once_and_each_window_is_a_few_whole_runs(length, ranks):
    shares = [flat(batches) for batches in by_rank(numbered(length), 8, ranks, even=False)]
    assert sorted(flat(shares)) == list(range(length))
    for frames in shares:
        for first in range(0, len(frames), 64):
            # A run may be cut at the window's ends, and another by the end of the data.
            assert extents(frames[first : first + 64]) <= 4 + 2
    assert length < 100 or extents(shares[0][:8]) > 4, "A batch is mixed from its whole window."


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 42), (True, 41)])
def test_ranks_take_equally_many_batches(drop_last, steps):
    shares = by_rank(numbered(997), 8, 3, drop_last=drop_last)
    assert list(map(len, shares)) == [steps] * 3
    assert len(set(flat(flat(shares)))) == (3 * 41 * 8 if drop_last else 997)


def test_each_epoch_gives_a_rank_other_frames():
    first, second = (set(flat(by_rank(numbered(2048), 8, 4, epoch=e)[0])) for e in (0, 1))
    assert len(first & second) < len(first) / 2


def test_one_rank_has_the_order_that_it_has_without():
    assert by_rank(numbered(300), 8, 1) == by_rank(numbered(300), 8, 1, ff.Blocks(16, 4))


@pytest.mark.parametrize("weights", [None, [1, 2, 1], [0, 1, 5]])
def test_groups_and_weights_keep_their_draws_and_their_runs(weights, tmp_path):
    for name, atoms, frames in (("a", 2, 500), ("b", 3, 300), ("c", 2, 200)):
        write_system(tmp_path / name, [0] * atoms, (frames,))
    dataset, wide = ff.open_deepmd(tmp_path), ff.Blocks(50, 20, per_rank=True)
    shares = by_rank(dataset, 8, 3, wide, weights=weights, even=False)
    (alone,) = by_rank(dataset, 8, 1, wide, weights=weights)
    ours, theirs = (np.bincount(flat(b), minlength=1000) for b in (flat(shares), alone))
    for part in dataset.parts:
        assert Counter(ours[part.start : part.stop]) == Counter(theirs[part.start : part.stop])
    assert all(extents(flat(batches)) <= 20 for batches in shares)


def test_under_a_budget_ranks_share_only_the_windows_where_they_meet():
    lengths = np.random.default_rng(0).integers(1, 9, 1500)
    dataset, options = ragged(lengths), {"collate": "pack", "even": False}
    shares = by_rank(dataset, ff.Budget(40), 3, **options)
    assert flat(shares) == epoch_of(dataset, ff.Budget(40), shuffle=ff.Blocks(16, 4), **options)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_no_two_ranks_fetch_the_same_bytes(server):
    values = np.zeros((1024, 64))
    np.save(server.folder / "x.npy", values)
    dataset = ff.open_frames(server.s3("x.npy"), storage_options=server.options)
    server.requests()
    by_rank(dataset, 8, 4)
    assert values.nbytes <= sum(r.nbytes for r in server.requests()) < 1.1 * values.nbytes


def loaders(ranks, state=None):
    for rank in range(ranks):
        options = {"rank": rank, "world_size": ranks, "even": False, "device": "cpu"}
        with ff.Loader(numbered(200), 8, shuffle=OWN, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            yield loader


def run(ranks, steps, state=None):
    """Each rank's batches, and the state after them, which all ranks agree on."""
    taken = [
        (order_of(itertools.islice(loader, steps)), loader.state_dict())
        for loader in loaders(ranks, state)
    ]
    assert all(state == taken[0][1] for _, state in taken)
    return [batches for batches, _ in taken], taken[0][1]


def test_a_resume_from_every_step_is_exact():
    whole, _ = run(3, None)
    for step in range(8):
        rest, _ = run(3, None, run(3, step)[1])
        assert rest == [batches[step:] for batches in whole]


def test_other_ranks_finish_the_epoch_as_it_began_and_then_get_their_own_windows():
    first, state = run(3, 2)
    second, state = run(2, 3, state)
    third, state = run(5, None, state)
    assert sorted(flat(flat(first + second + third))) == list(range(200))
    assert run(5, None, state)[0] == by_rank(numbered(200), 8, 5, even=False, epoch=1)


def test_a_resumed_loader_pickles_with_the_epoch_as_it_began():
    for loader in loaders(2, run(3, 2)[1]):
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert order_of(copy) == order_of(loader)


def test_a_state_saved_after_the_ranks_are_gone_still_names_them(monkeypatch):
    with ff.Loader(numbered(200), 8, shuffle=OWN, device="cpu") as loader:
        with monkeypatch.context() as patch:
            patch.setenv("RANK", "0")
            patch.setenv("WORLD_SIZE", "3")
            next(iter(loader))
        assert loader.state_dict()["ranks"] == 3


def test_states_with_and_without_are_told_apart():
    with ff.Loader(numbered(200), 8, shuffle=ff.Blocks(16, 4), device="cpu") as loader:
        assert loader.state_dict()["shuffle"] == {"size": 16, "window": 4}
        assert "ranks" not in loader.state_dict()
        with pytest.raises(ValueError, match="'per_rank': True"):
            loader.load_state_dict(run(1, 2)[1])
    with pytest.raises(TypeError, match="per_rank must be True or False"):
        ff.Blocks(16, 4, "yes")
