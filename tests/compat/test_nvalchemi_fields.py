"""How framefeed's fields become nvalchemi's."""

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.compat.graphs import Reader, assert_same_batch, graphs, pipes
from tests.datasets.samples import write_folder
from tests.support import assert_same, load, noise, write_system

compat = pytest.importorskip("framefeed.compat.nvalchemi")


def test_deepmd_files_equal_the_same_frames_converted_for_nvalchemi(tmp_path, target):
    samples = []
    for name, numbers, periodic in ("a", [1, 8, 1], True), ("b", [6, 1, 1, 8, 1], False):
        atoms, types = len(numbers), [[1, 6, 8].index(number) for number in numbers]
        arrays = write_system(
            tmp_path / name,
            types,
            (2,),
            ["H", "C", "O"],
            periodic,
            force=3 * atoms,
            energy=1,
            virial=9,
        )
        for frame in range(2):
            row = {key: torch.from_numpy(array[frame]).double() for key, array in arrays.items()}
            samples.append(
                {
                    "atomic_numbers": torch.tensor(numbers),
                    "positions": row["coord"].view(-1, 3),
                    "forces": row["force"].view(-1, 3),
                    "energy": row["energy"][None],
                    "virial": row["virial"].view(1, 3, 3),
                    "cell": row.get("box", torch.zeros(9).double()).view(1, 3, 3),
                    "pbc": torch.full((1, 3), periodic),
                }
            )
    theirs = pipes.Dataset(Reader(samples), device="cpu")
    with compat.Dataset(ff.open_deepmd(tmp_path, sort_atoms=False), **target) as ours:
        assert set(ours.field_names) == set(theirs.field_names)
        assert_same_batch(*(dataset.load_batches([[3, 0, 2, 1]])[0] for dataset in (ours, theirs)))


def test_torchs_subset_of_deepmd_data_is_taken(tmp_path):
    arrays = write_system(tmp_path / "a", [0, 0, 1], (3,), ["H", "O"], True)
    subset = torch.utils.data.Subset(ff.open_deepmd(tmp_path), [2, 0])
    with compat.Dataset(subset, device="cpu") as ours:
        (batch,) = ours.load_batches([[0, 1]])
    assert batch.atomic_numbers.tolist() == [1, 1, 8] * 2
    np.testing.assert_array_equal(batch.positions, arrays["coord"][[2, 0]].reshape(-1, 3))


def test_real_water_runs_through_its_dataloader(real_data):
    system = real_data / "deepmd/water/data_0"
    dataset = compat.Dataset(ff.open_deepmd(system, dtype=torch.float32), device="cpu")
    epoch = list(pipes.DataLoader(dataset, batch_size=32))
    forces = np.load(system / "set.000/force.npy").reshape(-1, 3)
    assert_same(torch.cat([batch.forces for batch in epoch]), forces)
    assert epoch[-1].atomic_numbers.tolist() == ([8] * 64 + [1] * 128) * 16
    assert dataset.get_metadata(5) == (192, 0)


@pytest.mark.parametrize(
    ("system", "ours", "theirs"),
    [
        ("spin", "spin", "atom_spin"),
        ("hessian", "hessian", "hessian"),
        ("type-sel", "atom_dipole", "atom_dipole"),
        ("mixed-type", "coord", "positions"),
        ("nopbc", "force", "forces"),
    ],
)
def test_real_systems_keep_every_label(real_data, system, ours, theirs):
    source = ff.open_deepmd(real_data / "deepmd" / system)
    numbers = range(1, len(source.type_map) + 1)
    graph, _ = compat.Dataset(source, device="cpu", atomic_numbers=numbers)[-1]
    assert_same(graph[theirs].flatten(), source[-1][ours].flatten())
    assert_same(graph.atomic_numbers, source[-1]["atype"].long() + 1)


def test_a_label_that_some_frames_lack_keeps_its_flag(tmp_path):
    write_system(tmp_path / "a", [0], (1,), ["He"], force=3, energy=1)
    write_system(tmp_path / "b", [0, 0], (1,), ["He"], energy=1)
    (batch,) = compat.Dataset(ff.open_deepmd(tmp_path), device="cpu").load_batches([[1, 0]])
    assert batch.find_forces.tolist() == [[0], [1]]
    assert not batch.forces[:2].any()
    assert "find_energy" not in batch


def test_a_folder_with_plain_shapes_and_narrow_indices_gives_the_same_graphs(tmp_path, executor):
    samples = graphs([200, 3, 100])
    stored = [
        {key: value.numpy() for key, value in graph.items()}
        | {key: graph[key].numpy().squeeze() for key in ("energy", "charge", "cell", "pbc")}
        | {"neighbor_list": np.asfortranarray(graph["neighbor_list"].numpy().astype("uint8"))}
        for graph in samples
    ]
    ours = compat.Dataset(ff.open_folder(write_folder(tmp_path, stored)), **executor)
    theirs = pipes.Dataset(Reader(samples), device="cpu")
    assert_same_batch(*(dataset.load_batches([[2, 0, 1, 0]])[0] for dataset in (ours, theirs)))


def test_other_fields_go_to_the_level_given_or_to_one_of_their_own():
    samples = [
        graph | {"tags": noise((len(graph["positions"]),)), "peaks": noise((i, 2)), "id": i}
        for i, graph in enumerate(graphs())
    ]
    source = ff.from_reader(samples)
    (batch,) = compat.Dataset(source, device="cpu", field_levels={"tags": "atom"}).load_batches(
        [[2, 3]]
    )
    assert "tags" in batch.keys["node"]
    assert batch.id.tolist() == [[2], [3]]
    assert batch.level_ptr("peaks_rows").tolist() == [0, 2, 5]
    assert_same(batch[1].peaks, load(source, [3])["peaks"][0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": None}, "needs the field 'positions'"),
        ({"atomic_numbers": np.ones(3)}, "'atomic_numbers' must be integers"),
        ({"neighbor_list": np.zeros((2, 6), int)}, r"must be integers of shape \(None, 2\)"),
        ({"forces": np.zeros((4, 3))}, "Graph 0 has 3 atoms in .*, but 4 in 'forces'"),
        ({"shifts": np.zeros((1, 3))}, "Graph 0 has 6 edges in .*, but 1 in 'shifts'"),
        ({"charges": 0.5}, "'charges' has no axis"),
    ],
)
def test_what_is_not_a_graph_is_refused_at_once(change, message):
    with pytest.raises(ff.DataError, match=message):
        compat.Dataset(ff.from_reader([graphs()[0] | change]), device="cpu")


def test_types_that_name_no_element_are_refused(tmp_path):
    write_system(tmp_path / "a", [0, 1])
    with pytest.raises(ff.DataError, match="no type map"):
        compat.Dataset(ff.open_deepmd(tmp_path))
    named = ff.open_deepmd(tmp_path, type_map=["Ow", "H"])
    with pytest.raises(ff.DataError, match="'Ow' is not an element. Pass atomic_numbers"):
        compat.Dataset(named)
    with pytest.raises(ValueError, match="for each of"):
        compat.Dataset(named, atomic_numbers=[8])
    with pytest.raises(ValueError, match="unknown field 'nothing'"):
        compat.Dataset(named, atomic_numbers=[8, 1], field_levels={"nothing": "atom"})
