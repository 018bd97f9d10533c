"""`ff.PadGraphs`, alone and before the adapters."""

import pickle

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.compat.mace import ToMace
from tests.compat.test_mace import every_kind_of_frame
from tests.datasets.atoms.structures import MIXED, Frame, dataset_of, write_extxyz
from tests.support import assert_same, load, noise, saved, write_system

CUTOFF, ELEMENTS = 4.0, [1, 6, 8]
ATOMS, EDGES, FRAMES = 40, 900, 7
NEIGHBORS, PAD = ff.Neighbors(CUTOFF), ff.PadGraphs(ATOMS, EDGES, FRAMES)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|e3nn|mace)")


@pytest.fixture
def mixed(tmp_path):
    return ff.open_atoms(write_extxyz(tmp_path / "mixed.xyz", MIXED))


def graphs(dataset, indices, *transforms, **options):
    steps = [NEIGHBORS, *transforms]
    return load(dataset, indices, collate="pack", batch_transforms=steps, **options)


def uncopied(dataset, indices, *transforms, device="cpu"):
    steps = [NEIGHBORS, *transforms]
    with ff.Feed(dataset, collate="pack", batch_transforms=steps, device=device) as feed:
        return feed.load_batches([indices])[0]


def shapes(batch):
    return {key: tuple(tensor.shape) for key, tensor in batch.items()}


def with_own_fields(tmp_path):
    atoms = ff.open_atoms(write_extxyz(tmp_path / "mixed.xyz", MIXED))
    offsets = np.cumsum([0, *(len(frame.positions) for frame in MIXED)])
    return atoms.with_fields({"q": ff.Ragged(noise((29, 2)), offsets), "gap": noise((5, 3))})


def deepmd(tmp_path, periodic=(True, False)):
    write_system(tmp_path / "s/a", [0, 1, 1], periodic=periodic[0], energy=1, force=9, fparam=3)
    write_system(tmp_path / "s/b", [1, 0], periodic=periodic[1], virial=9, atom_ener=2)
    return ff.open_deepmd(tmp_path / "s")


def bare_arrays(tmp_path):
    offsets = [0, 2, 5, 6, 10, 12]
    ragged = {key: ff.Ragged(noise((12, 3), "f8"), offsets) for key in ("positions", "dipoles")}
    return ff.open_frames(ragged | {"label": noise((5, 2))})


DATASETS = {
    "atoms": with_own_fields,
    "deepmd": deepmd,
    "no boxes": lambda folder: deepmd(folder, (False, False)),
    "packed cells": lambda folder: dataset_of(MIXED, "float32"),
    "no cells": bare_arrays,
}


@pytest.mark.parametrize("name", DATASETS)
def test_shapes_are_static_real_rows_come_first_and_spare_edges_are_long(tmp_path, name, executor):
    dataset, found = DATASETS[name](tmp_path), []
    near = ff.Neighbors(CUTOFF, max_neighbors=9)
    for indices in ([0], [3, 1], [4, 2, 1, 0, 3]):
        plain, padded = (
            load(dataset, indices, collate="pack", batch_transforms=steps, **executor)
            for steps in ([near], [near, PAD])
        )
        found.append(shapes(padded))
        for key, tensor in plain.items():
            assert_same(padded[key][tuple(map(slice, tensor.shape))], tensor)
        positions = padded.get("positions", padded.get("coord"))
        offsets = padded.get("atom_ptr", padded.get("positions_ptr"))
        atoms, edges, frames = int(offsets[len(indices)]), len(plain["unit_shifts"]), len(indices)
        assert offsets[frames + 1 :].tolist() == [ATOMS] * (FRAMES - frames)
        assert padded["edge_ptr"][frames + 1 :].tolist() == [EDGES] * (FRAMES - frames)
        assert_same(padded["atom_mask"], np.arange(ATOMS) < atoms)
        assert_same(padded["edge_mask"], np.arange(EDGES) < edges)
        assert_same(padded["frame_mask"], padded["frame_index"] >= 0)
        cells = padded.get("cell", padded.get("box")).view(FRAMES, 3, 3)
        i, j = padded["edge_index"][:, edges:]
        shifts = padded["unit_shifts"][edges:].to(cells) @ cells[frames]
        assert (positions[j] - positions[i] + shifts).norm(dim=1).min() > CUTOFF
        assert min(i.min(), j.min()) >= atoms
        for key in padded.keys() & {"atomic_numbers", "atype"}:
            assert set(padded[key].tolist()) == set(plain[key].tolist())
        for key in padded.keys() & {"stress_mask", "find_energy", "energy", "gap"}:
            assert not padded[key][frames:].any()
        for key in padded.keys() & {"q", "force", "atom_ener", "dipoles"}:
            assert len(padded[key]) == ATOMS
        for key in padded.keys() & {"cell_ptr", "label_ptr", "dipoles_ptr"}:
            assert padded[key][-1] == len(padded[key.removesuffix("_ptr")])
    assert found[0] == found[1] == found[2]


def test_a_loader_pads_as_a_call_does_whatever_batches_share_a_search(mixed):
    def loader(*transforms):
        options = {"collate": "pack", "device": "cpu", "batch_transforms": transforms}
        return ff.Loader(mixed.subset(np.arange(60) % 5), 2, shuffle=True, **options)

    for found, plain in zip(loader(NEIGHBORS, PAD), loader(NEIGHBORS), strict=True):
        torch.testing.assert_close(found, PAD(plain), rtol=0, atol=0)
        plain["positions"].requires_grad_()  # Padded by torch, as on a GPU.
        torch.testing.assert_close(found, PAD(plain), rtol=0, atol=0)


@pytest.mark.parametrize("indices", [[0, 1], [2, 2]], ids=["atoms=frames", "atoms=edges"])
def test_an_axis_is_known_where_lengths_are_equal(tmp_path, indices):
    frames = [Frame(np.zeros((1, 3)))] * 2 + [Frame(np.eye(3)[:2])]
    fields = {"q": ff.Ragged(np.arange(4.0), [0, 1, 2, 4]), "gap": np.arange(3.0)}
    atoms = ff.open_atoms(write_extxyz(tmp_path / "a.xyz", frames)).with_fields(fields)

    def copied(batch):
        return {key: tensor.clone() for key, tensor in batch.items()}

    with ff.Feed(atoms, collate="pack", device="cpu") as feed:
        outside_a_loader = PAD(NEIGHBORS(feed.load_batches([indices])[0]))
    for batch in (outside_a_loader, graphs(atoms, indices, copied, PAD)):
        assert (len(batch["q"]), len(batch["gap"])) == (ATOMS, FRAMES)


def test_a_key_that_a_transform_adds_has_to_be_named(mixed):
    def add(batch):
        lengths = torch.ones(len(batch["unit_shifts"]), dtype=torch.bfloat16)
        return batch | {"lengths": lengths, "turn": torch.eye(3), "step": torch.tensor(4)}

    with pytest.raises(ValueError, match="rows of 'lengths'.* per_edge"):
        graphs(mixed, [0, 1, 2], add, PAD)
    with pytest.raises(ValueError, match=r"'lengths' has the shape .* 16 atoms"):
        graphs(mixed, [0, 1, 2], add, ff.PadGraphs(ATOMS, EDGES, FRAMES, per_atom="lengths"))
    pad = ff.PadGraphs(ATOMS, EDGES, FRAMES, per_edge=["lengths"], unpadded=["turn"])
    batch = graphs(mixed, [0, 1, 2], add, pickle.loads(pickle.dumps(pad)))
    assert_same(batch["lengths"], batch["edge_mask"].bfloat16())
    assert (batch["turn"].shape, batch["step"].shape) == ((3, 3), ())


def test_a_field_with_lengths_of_its_own_is_refused_or_passed_on(mixed):
    atoms = mixed.with_fields({"peaks": ff.Ragged(np.arange(9.0), [0, 1, 2, 4, 8, 9])})
    with pytest.raises(ValueError, match="shape of 'peaks' varies"):
        graphs(atoms, [0, 1], PAD)
    batch = graphs(atoms, [2, 3], ff.PadGraphs(ATOMS, EDGES, 4, unpadded=["peaks"]))
    assert (len(batch["peaks"]), batch["peaks_ptr"].tolist()) == (6, [0, 2, 6, 6, 6])


def test_a_batch_that_does_not_fit_names_the_limit(mixed):
    edges = len(graphs(mixed, [0, 1])["unit_shifts"])
    assert graphs(mixed, [0, 1], ff.PadGraphs(15, edges, 3))["edge_mask"].all()
    for sizes, message in [
        ((14, edges, 3), r"14 atoms.* one has to be spare.* ff.Budget\(13\)"),
        ((15, edges - 1, 3), rf'ff.Budget\({edges - 1}, "edges"\)'),
        ((15, edges, 2), "2 frames.* put 1 among"),
    ]:
        with pytest.raises(ff.DataError, match=message):
            graphs(mixed, [0, 1], ff.PadGraphs(*sizes))


def test_a_wrong_order_of_transforms_is_explained(mixed):
    for steps, message in [
        ([PAD], "put ff.Neighbors before PadGraphs"),
        ([NEIGHBORS, PAD, PAD], "Pad only once"),
        ([NEIGHBORS, ToMace(ELEMENTS), PAD], "ToMace goes after PadGraphs"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(mixed, collate="pack", batch_transforms=steps)


def on_meta_device(batch):
    """Tensors with no values, so that whatever would wait for a GPU raises."""
    moved = {key: tensor.to("meta") for key, tensor in batch.items()}
    for key, tensor in batch.items():
        vars(moved[key]).update(vars(tensor))
    return moved


def test_no_value_is_looked_at_but_in_maces_check_of_the_elements(mixed, monkeypatch):
    batch = on_meta_device(uncopied(mixed, [0, 1, 4]))
    assert shapes(PAD(batch)) == shapes(graphs(mixed, [2], PAD))
    counts = []
    monkeypatch.setattr(torch.Tensor, "__int__", lambda count: counts.append(count) or ATOMS)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert ToMace(ELEMENTS)(PAD(batch)).cell.shape == (3 * FRAMES, 3) and len(counts) == 1


def test_maces_real_frames_are_as_without_it_and_spare_ones_have_no_weight(tmp_path, executor):
    atoms = ff.open_atoms(every_kind_of_frame(tmp_path / "a.xyz"), rename={"my_dipole": "dipole"})
    to_mace = ToMace(ELEMENTS, dtype=torch.float64)
    for indices in (range(11), [1, 2, 4]):  # In the second, every frame has every label.
        some = atoms.subset(list(indices))
        plain = graphs(some, None, to_mace, **executor)
        padded = graphs(some, None, ff.PadGraphs(ATOMS, EDGES, 14), to_mace, **executor)
        for key, tensor in plain.items():
            torch.testing.assert_close(padded[key][tuple(map(slice, tensor.shape))], tensor)
            if key.endswith("weight"):
                assert not padded[key][len(some) :].any()
        assert (padded["total_spin"][len(some) :] == 1).all()
        assert padded["shifts"][~padded["edge_mask"]].norm(dim=1).min() > CUTOFF


def test_for_mace_virtual_atoms_become_spare_ones(tmp_path, executor):
    write_system(path := tmp_path / "s", [0] * 3, (2,), ["O", "H"], periodic=False, force=9)
    saved(path / "set.000/real_atom_types.npy", np.array([[-1, 0, 1], [1, 1, -1]]))
    saved(path / "set.000/coord.npy", np.tile(np.eye(3).ravel(), (2, 1)))
    atoms, to_mace = ff.open_atoms(path), ToMace([1, 8])
    plain = graphs(atoms, None, to_mace, **executor)
    padded = graphs(atoms, None, ff.PadGraphs(8, 6, 4), to_mace, **executor)
    assert padded["ptr"].tolist() == [0, 2, 4, 8, 8]
    assert padded["atom_mask"].tolist() == [True] * 4 + [False] * 4
    assert padded["edge_index"][:, 4:].min() >= 4
    for key in ("positions", "forces", "node_attrs", "edge_index"):
        assert_same(padded[key][tuple(map(slice, plain[key].shape))], plain[key])


@pytest.mark.slow
def test_a_model_is_compiled_once(mixed):
    def model(batch):
        i, j = batch["edge_index"]
        pairs = (batch["positions"][i] - batch["positions"][j] + batch["shifts"]).norm(dim=1)
        return (pairs < CUTOFF).sum() + (batch["energy"] * batch["weight"]).sum()

    def run(*pad):
        compiled = []
        torch.compiler.reset()
        step = torch.compile(model, dynamic=False, backend=lambda g, _: compiled.append(g) or g)
        steps = [NEIGHBORS, *pad, ToMace(ELEMENTS)]
        with ff.Loader(mixed, 2, collate="pack", device="cpu", batch_transforms=steps) as loader:
            return torch.stack([step(batch) for batch in loader]), len(compiled)

    (expected, unpadded), (found, padded) = run(), run(PAD)
    assert (unpadded, padded) == (3, 1)
    torch.testing.assert_close(found, expected)


@pytest.mark.extras
@pytest.mark.slow
def test_a_mace_model_gives_the_same_and_its_losses_are_finite(mixed):
    from mace import modules

    from pipelines.mace import small_model

    model = small_model(ff.atom_statistics(mixed, cutoff=CUTOFF)).double()
    neighbors, to_mace = ff.Neighbors(float(model.r_max)), ToMace(ELEMENTS, dtype=torch.float64)
    with ff.Feed(mixed, collate="pack", device="cpu", batch_transforms=[neighbors]) as feed:
        (batch,) = feed.load_batches([range(5)])
    # One spare atom, for four spare frames.
    plain, padded = to_mace(batch), to_mace(ff.PadGraphs(30, 3000, 9)(batch))
    expected, found = (
        model(each.to_dict(), training=True, compute_stress=True) for each in (plain, padded)
    )
    for key in ("energy", "forces", "stress"):
        torch.testing.assert_close(found[key][: len(expected[key])], expected[key])
        assert found[key].isfinite().all()
    for loss, real_share in [
        (modules.WeightedEnergyForcesLoss(1, 0), 5 / 9),
        (modules.WeightedEnergyForcesLoss(0, 1), 29 / 30),
        (modules.WeightedEnergyForcesStressLoss(1, 0, 1), 5 / 9),
        (modules.WeightedEnergyForcesVirialsLoss(1, 0, 1), 5 / 9),
        (modules.UniversalLoss(1, 0, 1), 5 / 9),
        # These ignore the weights, but a spare atom has no force, and a spare frame no stress.
        (modules.WeightedEnergyForcesL1L2Loss(0, 1), 29 / 30),
        (modules.WeightedHuberEnergyForcesStressLoss(0, 0, 1), 5 / 9),
    ]:
        value = loss(padded, found)
        assert type(value) is torch.Tensor
        torch.testing.assert_close(value, real_share * loss(plain, expected))
        value.backward(retain_graph=True)
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    assert gradients and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.extras
def test_pygs_batch_comes_apart_with_its_masks(mixed):
    from framefeed.compat.pyg import to_pyg

    graph = uncopied(mixed, [0, 1], ff.PadGraphs(ATOMS, ATOMS * 9, 4), to_pyg)
    frames = graph.to_data_list()
    assert [len(frame.pos) for frame in frames] == [9, 5, ATOMS - 14, 0]
    assert [bool(frame.frame_mask) for frame in frames] == [True, True, False, False]
    assert frames[1].edge_mask.all() and not frames[2].atom_mask.any()
    assert frames[2].shifts.norm(dim=1).min() > CUTOFF
