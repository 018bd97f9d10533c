"""A list of limits on a batch, which all hold."""

import itertools
import json
import pickle

import numpy as np
import pytest

import framefeed as ff
from tests.generated import given, st
from tests.order.test_order import epoch_of, flat, rows
from tests.support import order_of, write_system

ATOMS = np.random.default_rng(0).integers(1, 30, 240)
EDGES = ATOMS * np.random.default_rng(1).integers(0, 20, 240)
LIMITS = [ff.Budget(64), ff.Budget(700, "edges"), 5]
ORDERS = [
    {"shuffle": True},
    {"shuffle": ff.Blocks(4, 2)},
    {"shuffle": ff.Blocks(4, 2, per_rank=True)},
    {"shuffle": True, "weights": [1, 5]},
    {"weights": [5, 1]},
]


def graphs(atoms=ATOMS, edges=EDGES):
    halves = np.array_split(atoms, 2) if len(atoms) > 1 else [atoms]
    return ff.concat([rows(half) for half in halves]).with_fields({"edges": edges})


def fits(batch):
    return ATOMS[batch].sum() <= 64 and EDGES[batch].sum() <= 700 and len(batch) <= 5


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=40),
    st.tuples(st.integers(9, 30), st.integers(9, 30), st.integers(1, 6)),
    st.sampled_from(["pack", "pad"]),
)
def test_a_batch_ends_where_the_next_frame_would_pass_any_limit(sizes, most, collate):
    atoms, edges = np.array(sizes).T
    expected = [[]]
    for frame in range(len(sizes)):
        batch = [*expected[-1], frame]
        taken = atoms[batch].sum() if collate == "pack" else len(batch) * atoms[batch].max()
        if (np.array([taken, edges[batch].sum(), len(batch)]) > most).any():
            expected.append([])
        expected[-1].append(frame)
    limits = (most[2], ff.Budget(most[1], "edges"), ff.Budget(most[0]))
    assert epoch_of(graphs(atoms, edges), limits, collate=collate) == expected


@pytest.mark.parametrize("options", ORDERS)
def test_epochs_and_ranks_have_one_length_and_keep_to_every_limit(options):
    options = {"collate": "pack", "device": "cpu", "world_size": 3, **options}
    loaders = [ff.Loader(graphs(), LIMITS, rank=rank, **options) for rank in range(3)]
    length = len(loaders[0])
    for _ in range(12):
        shares = [order_of(loader) for loader in loaders]
        assert list(map(len, shares)) == [length] * 3
        assert all(map(fits, flat(shares))) and len(flat(flat(shares))) == 240
        assert "weights" in options or sorted(flat(flat(shares))) == list(range(240))


@pytest.mark.parametrize("options", ORDERS)
def test_a_resume_is_exact_on_other_ranks_and_with_the_list_in_any_order(options):
    options = {"collate": "pack", "device": "cpu", "even": False, **options}
    with ff.Loader(graphs(), LIMITS, **options) as loader:
        batches = iter(loader)
        order_of(itertools.islice(batches, 7))
        state, rest = json.loads(json.dumps(loader.state_dict())), order_of(batches)
    for rank in range(2):
        with ff.Loader(graphs(), LIMITS[::-1], rank=rank, world_size=2, **options) as loader:
            loader.load_state_dict(state)
            assert order_of(pickle.loads(pickle.dumps(loader))) == rest[rank::2]


@pytest.mark.parametrize(
    ("dataset", "limits"),
    [
        (graphs(), [*LIMITS[:2], 4]),
        (graphs(), LIMITS[:2]),
        (graphs(), LIMITS[0]),
        (graphs(), 5),
        (graphs(edges=EDGES // 2), LIMITS),
    ],
)
def test_a_state_of_other_limits_or_costs_is_refused_both_ways(dataset, limits):
    options = {"collate": "pack", "device": "cpu"}
    loaders = ff.Loader(graphs(), LIMITS, **options), ff.Loader(dataset, limits, **options)
    for saving, loading in itertools.permutations(loaders):
        with pytest.raises(ValueError, match="batch_size is"):
            loading.load_state_dict(saving.state_dict())


@pytest.mark.parametrize(
    ("limits", "alone"),
    [*(([each], each) for each in LIMITS), ([9, 7], 7), (LIMITS[:1] * 2, LIMITS[0])],
)
def test_a_list_of_one_limit_is_that_limit(limits, alone):
    options = {"shuffle": True, "drop_last": True, "collate": "pack", "device": "cpu"}
    listed, plain = (ff.Loader(graphs(), size, **options) for size in (limits, alone))
    assert order_of(listed) == order_of(plain) and listed.state_dict() == plain.state_dict()


def test_three_limits_fill_the_edges_and_keep_64_ranks_busy():
    random = np.random.default_rng(0)
    atoms = random.integers(6, 25, 50_000)
    edges = atoms * random.integers(20, 90, 50_000)
    limits = [ff.Budget(640), ff.Budget(30_000, "edges"), 48]
    batches = epoch_of(graphs(atoms, edges), limits, shuffle=True, collate="pack", epoch=9)
    totals = np.array([edges[batch].sum() for batch in batches])
    steps = totals[: len(totals) // 64 * 64].reshape(-1, 64)
    assert totals.mean() > 0.97 * 30_000 and steps.mean() > 0.97 * steps.max(1).mean()


def test_stacked_batches_keep_to_one_size_and_to_every_limit(tmp_path):
    write_system(tmp_path / "a", [0] * 2, (9,))
    write_system(tmp_path / "b", [0] * 5, (4,))
    systems = ff.open_deepmd(tmp_path)
    batches = epoch_of(systems, [ff.Budget(10), 3], shuffle=True)
    assert (
        sorted(systems.sizes(batch).tolist() for batch in batches) == [[2] * 3] * 3 + [[5] * 2] * 2
    )


def test_a_budget_on_edges_that_were_never_counted_says_how_to_count_them(tmp_path):
    write_system(tmp_path / "a", [0, 0])
    with pytest.raises(ValueError, match=r"no field 'edges'.*with_fields.*atom_statistics"):
        ff.Loader(ff.open_deepmd(tmp_path), LIMITS, device="cpu")


@pytest.mark.parametrize(
    ("limits", "error", "message"),
    [
        ([ff.Budget(8), ff.Budget(9, "edges")], ValueError, "Frame 1 .* 9 in 'frames'.* of 8"),
        ([ff.Budget(9), ff.Budget(6, "edges")], ValueError, "Frame 2 .* 7 in 'edges'.* of 6"),
        ([], ValueError, "empty list"),
        ([ff.Budget(9), 0], ValueError, "at least 1"),
        ([ff.Budget(9), True], TypeError, "not True"),
        ([ff.Budget(9), None], TypeError, "not None"),
        ([[2]], TypeError, r"not \[2\]"),
        ("32", TypeError, "not '32'"),
    ],
)
def test_a_bad_list_is_refused(limits, error, message):
    with pytest.raises(error, match=message):
        ff.Loader(graphs([1, 9, 1], np.array([1, 1, 7])), limits, collate="pack", device="cpu")


def test_a_budget_that_could_mean_several_fields_is_refused_at_once():
    with pytest.raises(ValueError, match="Name the field"):
        ff.Loader(ff.synthetic(4, {"a": (2,), "b": (3,)}), [ff.Budget(9), 2], device="cpu")
