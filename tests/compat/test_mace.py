"""Batches and statistics for MACE, against MACE's own."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.compat.mace import ToMace
from framefeed.compat.mace_cells import reciprocal_cells
from tests.datasets.atoms.structures import MIXED, Frame, squares_of, write_extxyz
from tests.support import ROOT, assert_same, load

CUTOFF, ELEMENTS = 4.0, [1, 6, 8]
REAL = {"mptrj_small.extxyz": "", "au_alloys_ref_keys.xyz": "REF_", "janus_train.xyz": "dft_"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|e3nn|mace)")


@pytest.fixture(autouse=True)
def float64_on_one_thread():
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    yield
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)


@pytest.fixture
def mixed(tmp_path):
    return write_extxyz(tmp_path / "mixed.xyz", MIXED)


def ours(dataset, *transforms, device="cpu"):
    with ff.Feed(dataset, collate="pack", device=device, batch_transforms=transforms) as feed:
        return feed.load_batches([range(min(len(dataset), 6))])[0]


class Peer:
    """A file as MACE's trainer reads it, and as we do."""

    def __init__(self, path, prefix):
        from mace import data, tools

        labels = {label: prefix + label for label in ("energy", "forces", "stress")}
        keys = data.KeySpecification.from_defaults().update(
            {label: labels[label] for label in ("energy", "stress")}, {"forces": labels["forces"]}
        )
        self.isolated, self.configs = data.load_from_xyz(
            str(path), keys, extract_atomic_energies=True
        )
        self.table = tools.get_atomic_number_table_from_zs(
            z for config in self.configs for z in config.atomic_numbers
        )
        self.graphs = [data.AtomicData.from_config(c, self.table, CUTOFF) for c in self.configs]
        renamed = {stored: label for label, stored in labels.items() if prefix}
        self.whole = self.dataset = ff.open_atoms(path, rename=renamed)
        if self.isolated:
            self.dataset = self.whole.subset(self.whole.metadata("config_type") != "IsolatedAtom")

    def loader(self):
        from mace.tools.torch_geometric.dataloader import DataLoader

        return DataLoader(self.graphs, batch_size=6)


@pytest.fixture(params=["mixed", *REAL])
def peer(request, mixed):
    if request.param == "mixed":
        return Peer(mixed, "")
    return Peer(request.getfixturevalue("real_data") / "atoms" / request.param, REAL[request.param])


@pytest.mark.extras
@pytest.mark.slow
def test_the_statistics_equal_maces(peer):
    from mace.data import compute_average_E0s
    from mace.modules import utils

    stats = ff.atom_statistics(peer.whole, cutoff=CUTOFF)
    by_element = peer.isolated or compute_average_E0s(peer.configs, peer.table)
    references = np.array([by_element[z] for z in peer.table.zs])
    assert stats.elements.tolist() == list(peer.table.zs)
    np.testing.assert_allclose(stats.reference_energies, references, rtol=1e-8, atol=1e-9)
    neighbors, mean, rms = utils.compute_statistics(peer.loader(), references)
    _, std = utils.compute_mean_std_atomic_inter_energy(peer.loader(), references)
    found = stats.mean_neighbors, stats.energy_mean, stats.force_rms, stats.energy_std
    expected = neighbors, mean.item(), rms.item(), std.item()
    assert found == pytest.approx(expected, rel=1e-6, abs=1e-9)
    edges = stats.edges[peer.dataset.source_index(slice(None))]
    assert edges.tolist() == [graph.edge_index.shape[1] for graph in peer.graphs]


def every_kind_of_frame(path):
    """Each kind of cell, with all of MACE's properties, with weights, or with few of either."""
    tilted = np.array([[3.0, 0.5, 1], [0, 3, -1], [0, 0, 0]])
    cells = [
        *((frame.cell, frame.pbc) for frame in MIXED),
        (np.diag([9.0, 9, 9]), (0, 0, 0)),
        (np.array([[3.0, 0, 0], [0, 0, 3], [0, 0, 0]]), (1, 1, 0)),
        (tilted, (1, 1, 0)),
        (tilted[[2, 0, 2]], (0, 1, 0)),
        (tilted[[1, 2, 0]], (0, 0, 1)),
        (-3 * np.eye(3), (1, 1, 1)),
    ]
    rng, lines = np.random.default_rng(0), []
    sizes = {"REF_stress": 6, "REF_virials": 9, "polarizability": 9, "total_charge": 1}
    sizes |= {"total_spin": 1, "elec_temp": 1, "weight": 1, "energy_weight": 1}
    weights = ["energy", "forces", "stress", "virials", "charges", "magforces", "polarizability"]
    for number, (cell, pbc) in enumerate(cells):
        values = {"Lattice": cell, "pbc": ["FT"[bool(flag)] for flag in pbc], "REF_energy": number}
        columns = {"pos": 3, "REF_forces": 3}
        if number % 3:
            values |= {key: rng.random(size) for key, size in sizes.items()}
            values["my_dipole"] = rng.random(3)
            columns |= {"REF_charges": 1, "REF_magmom": 3, "REF_magforces": 3}
        if number % 2:
            values |= {f"config_{label}_weight": rng.random() for label in weights}
            values |= {"config_weight": 2.5, "config_dipole_weight": rng.random(number % 4)}
        declared = "".join(f":{key}:R:{width}" for key, width in columns.items())
        pairs = (f'{key}="{" ".join(map(str, np.ravel(v)))}"' for key, v in values.items())
        rows = 2 * rng.random((1 + number % 4, sum(columns.values())))
        lines += [str(len(rows)), f"Properties=species:S:1{declared} {' '.join(pairs)}"]
        lines += [" ".join([rng.choice(["H", "C", "O"]), *map(str, row)]) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


def sorted_edges(batch):
    rows = torch.cat([batch["edge_index"].T, batch["unit_shifts"], batch["shifts"]], 1)
    return rows[np.lexsort(rows[:, :5].T.numpy())]


@pytest.mark.extras
@pytest.mark.slow
@pytest.mark.parametrize("container", ["xyz", "hdf5"])
def test_every_key_equals_that_of_maces_loader(tmp_path, container):
    import h5py
    from mace import data, tools
    from mace.tools.torch_geometric.dataloader import DataLoader

    path, table = every_kind_of_frame(tmp_path / "a.xyz"), tools.AtomicNumberTable(ELEMENTS)
    # ASE hides a key called dipole from MACE, as a calculator's result.
    keys = data.KeySpecification.from_defaults().update({"dipole": "my_dipole"})
    _, configs = data.load_from_xyz(str(path), keys)
    graphs = [data.AtomicData.from_config(config, table, CUTOFF) for config in configs]
    dataset = ff.open_atoms(path, rename={"my_dipole": "dipole"})
    if container == "hdf5":
        configs[0].pbc = None
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            data.save_configurations_as_HDF5(configs, 0, file)
        stored = data.HDF5Dataset(path, CUTOFF, table)
        graphs, dataset = [stored[i] for i in range(len(stored))], ff.open_atoms(path)
    (theirs,) = DataLoader(graphs, batch_size=len(graphs))
    found = load(dataset, collate="pack", batch_transforms=[ff.Neighbors(CUTOFF), ToMace(ELEMENTS)])
    torch.testing.assert_close(sorted_edges(found), sorted_edges(theirs))
    compared = set(theirs.keys) - {"edge_index", "unit_shifts", "shifts"}
    expected = {key: theirs[key] for key in compared}
    torch.testing.assert_close({key: found[key] for key in compared}, expected)


def test_every_device_gives_the_same_batch(tmp_path, executor):
    atoms = ff.open_atoms(every_kind_of_frame(tmp_path / "a.xyz"), rename={"my_dipole": "dipole"})
    options = {"collate": "pack", "batch_transforms": [ff.Neighbors(CUTOFF), ToMace(ELEMENTS)]}
    found, expected = load(atoms, **options, **executor), load(atoms, **options)
    for batch in (found, expected):
        batch |= dict.fromkeys(["edge_index", "unit_shifts", "shifts"], sorted_edges(batch))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("on_host", [True, False], ids=["on the host", "as on a GPU"])
def test_reciprocal_cells_equal_numpys_and_are_zero_for_a_flat_cell(on_host):
    cells = np.random.default_rng(0).normal(size=(5, 3, 3))
    expected = 2 * np.pi * np.linalg.inv(cells).transpose(0, 2, 1)
    cells[2, 1] = expected[2] = 0
    rows, volumes = reciprocal_cells(torch.tensor(cells), torch.float64, on_host=on_host)
    np.testing.assert_allclose(rows, expected.reshape(-1, 3))
    np.testing.assert_allclose(volumes, np.linalg.det(cells))


def one_frame_each(path, *comments, columns="forces"):
    head = f"2\nProperties=species:S:1:pos:R:3:{columns}:R:3"
    path.write_text("".join(f"{head} {c}\nH 0 0 0 0 0 1\nH 0 0 1 0 0 -1\n" for c in comments))
    return ours(ff.open_atoms(path), ff.Neighbors(CUTOFF), ToMace(ELEMENTS))


def test_a_frame_is_a_neutral_singlet_unless_it_says_otherwise(tmp_path):
    batch = one_frame_each(tmp_path / "a.xyz", "total_spin=3 total_charge=-1 magmom=2.0", "")
    assert (batch.total_spin.tolist(), batch.total_charge.tolist()) == ([3, 1], [-1, 0])
    assert_same(batch.magmom, np.zeros((4, 3)))


def test_a_key_with_no_value_leaves_the_default(tmp_path):
    batch = one_frame_each(tmp_path / "a.xyz", "total_charge dipole")
    assert (batch.total_charge.tolist(), batch.dipole_weight.tolist()) == ([0], [[0, 0, 0]])


@pytest.mark.parametrize(
    ("comments", "columns", "message"),
    [
        (["energy=1", "REF_energy=2"], "forces", "has REF_energy but no energy.*rename="),
        (["energy=1 REF_energy=2"], "REF_forces", "has REF_forces but no forces"),
        (["dipole=1.5"], "forces", r"needs dipole of shape \(3,\) for each frame"),
    ],
)
def test_a_label_that_would_be_lost_is_refused(tmp_path, comments, columns, message):
    with pytest.raises(ff.DataError, match=message):
        one_frame_each(tmp_path / "a.xyz", *comments, columns=columns)


def test_pairs_from_elsewhere_need_their_cutoff_for_a_molecules_box(mixed):
    def copied(batch):
        return {key: tensor.clone() for key, tensor in batch.items()}

    def stated(batch):
        batch["edge_ptr"].neighbor_cutoff = CUTOFF
        return batch

    atoms, neighbors = ff.open_atoms(mixed), ff.Neighbors(CUTOFF)
    with pytest.raises(ValueError, match="state the cutoff, as in .*neighbor_cutoff = "):
        ToMace(ELEMENTS)(ours(atoms, neighbors, copied))
    batch = ToMace(ELEMENTS)(stated(ours(atoms, neighbors, copied)))
    assert_same(batch.cell[9:12], (2 * CUTOFF + 1) * np.eye(3))


def test_a_loader_keeps_the_cutoff_past_a_transform_that_drops_pairs(mixed, executor):
    def one_way(batch):
        kept = batch["edge_index"][0] < batch["edge_index"][1]
        before = torch.nn.functional.pad(kept.cumsum(0), (1, 0))
        return batch | {
            "edge_index": batch["edge_index"][:, kept],
            "unit_shifts": batch["unit_shifts"][kept],
            "edge_ptr": before[batch["edge_ptr"]],
        }

    steps = [ff.Neighbors(CUTOFF), one_way, ToMace(ELEMENTS)]
    batch = load(ff.open_atoms(mixed), collate="pack", batch_transforms=steps, **executor)
    assert (batch["edge_index"][0] > batch["edge_index"][1]).all()
    assert_same(batch["cell"][9:12], (2 * CUTOFF + 1) * np.eye(3))


def cut_to_nearest(batch, most):
    """MACE's batch with the nearest senders of each receiver."""
    sender, receiver = batch.edge_index.numpy()
    rows = np.column_stack([receiver, sender, -batch.unit_shifts.int(), np.arange(len(sender))])
    kept = []
    for number, cell in enumerate(batch.cell.view(-1, 3, 3).numpy()):
        own = rows[batch.batch.numpy()[receiver] == number]
        # Symmetric crystals are full of ties, so distances are worked out as the list defines them.
        squares = squares_of(Frame(batch.positions.numpy(), cell), own)
        own = own[np.lexsort((*own.T[4:0:-1], squares, own[:, 0]))]
        kept += own[np.arange(len(own)) - own[:, 0].searchsorted(own[:, 0]) < most, 5].tolist()
    batch.edge_index = batch.edge_index[:, kept]
    batch.shifts, batch.unit_shifts = batch.shifts[kept], batch.unit_shifts[kept]


@pytest.mark.extras
@pytest.mark.slow
def test_a_model_gives_the_energies_forces_stress_and_loss_of_maces_loader(peer):
    from mace import modules

    from pipelines.mace import small_model

    stats = ff.atom_statistics(peer.dataset, cutoff=CUTOFF)
    model, energies = small_model(stats), []
    losses = modules.WeightedEnergyForcesStressLoss(), modules.UniversalLoss()
    for most in (None, 5):
        theirs = next(iter(peer.loader()))
        cut_to_nearest(theirs, most or np.inf)
        neighbors = ff.Neighbors(CUTOFF, max_neighbors=most)
        batch = ours(peer.dataset, neighbors, ToMace(model.atomic_numbers))
        assert batch.num_graphs == theirs.num_graphs
        found, expected = (
            model(each.to("cpu").to_dict(), training=True, compute_stress=True)
            for each in (batch, theirs)
        )
        for key in ("energy", "forces", "stress"):
            torch.testing.assert_close(found[key], expected[key], rtol=1e-9, atol=1e-11)
        for loss in losses:
            torch.testing.assert_close(
                loss(batch, found), loss(theirs, expected), rtol=1e-9, atol=0
            )
        losses[0](batch, found).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
        energies.append(found["energy"])
    assert not torch.allclose(*energies, rtol=1e-12, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_receiver_has_its_nearest_senders_and_absent_labels_no_weight(mixed, device):
    to_mace = pickle.loads(pickle.dumps(ToMace([8, 1, 6], dtype=torch.float32)))
    neighbors = ff.Neighbors(CUTOFF, max_neighbors=3)
    plain = ours(ff.open_atoms(mixed), neighbors, device=device)
    batch = ours(ff.open_atoms(mixed), neighbors, to_mace, device=device).to("cpu")
    assert_same(plain["edge_index"], batch.edge_index.flip(0))
    assert_same(-plain["unit_shifts"].float(), batch.unit_shifts)
    cells = batch.cell.view(-1, 3, 3)[batch.batch[batch.edge_index[0]]]
    torch.testing.assert_close(batch.shifts, torch.einsum("ea,eax->ex", batch.unit_shifts, cells))
    assert_same(
        plain["atomic_numbers"].float(), batch.node_attrs @ torch.tensor([8.0, 1, 6]).float()
    )
    assert batch.weight.tolist() == [1, 2.5, 1, 1, 1] and batch.energy.dtype == torch.float32
    assert batch.stress_weight.tolist() == [1, 0, 1, 0, 1] and not batch.virials_weight.any()


def test_a_molecule_has_a_volume_to_divide_by_and_a_crystal_keeps_its_cell(mixed):
    cells = ours(ff.open_atoms(mixed), ff.Neighbors(CUTOFF), ToMace(ELEMENTS)).cell.view(-1, 3, 3)
    assert cells.det().abs().min() >= 1
    assert_same(cells[::2], ours(ff.open_atoms(mixed))["cell"][::2])


@pytest.mark.extras
@pytest.mark.slow
def test_mace_finds_a_stress_for_a_slab_whose_third_vector_is_zero(tmp_path):
    from mace.modules.utils import stress_from_virials

    slab = Frame(np.eye(3), np.diag([3.0, 3, 0]), pbc=(1, 1, 0))
    atoms = ff.open_atoms(write_extxyz(tmp_path / "slab.xyz", [slab]))
    batch, virials = ours(atoms, ff.Neighbors(CUTOFF), ToMace(ELEMENTS)), torch.ones(1, 3, 3)
    assert not stress_from_virials(virials, ours(atoms)["cell"], batch.pbc).any()
    assert stress_from_virials(virials, batch.cell, batch.pbc).all()


def test_a_users_own_arrays_give_what_their_file_gives(mixed):
    transforms = ff.Neighbors(CUTOFF), ToMace(ELEMENTS)
    atoms = ff.open_atoms(mixed).subset([0, 1, 2])
    packed, expected = ours(atoms), ours(atoms, *transforms)
    bounds = packed["atom_ptr"].numpy()
    arrays = {k: ff.Ragged(packed[k].numpy(), bounds) for k in ("positions", "atomic_numbers")}
    arrays |= {"cell": packed["cell"], "pbc": packed["pbc"][:, 0], "energy": packed["energy"]}
    arrays["config_weight"] = expected.weight.view(3, 1, 1)
    found = ours(ff.open_frames(arrays), *transforms)
    for key in ("ptr", "edge_index", "shifts", "cell", "pbc", "node_attrs", "energy", "weight"):
        assert_same(found[key], expected[key])


def test_an_element_that_the_model_lacks_is_named(mixed):
    with pytest.raises(ff.DataError, match=r"Frame 0 has an atom of number 8, .* are \[1, 6\]"):
        ours(ff.open_atoms(mixed), ff.Neighbors(CUTOFF), ToMace([1, 6]))


def test_pairs_that_were_dropped_without_their_offsets_are_refused(mixed):
    def fewer(batch):
        index, shifts = batch["edge_index"], batch["unit_shifts"]
        return batch | {"edge_index": index[:, 1:], "unit_shifts": shifts[1:]}

    with pytest.raises(ValueError, match="edge_ptr and unit_shifts do not fit"):
        ours(ff.open_atoms(mixed), ff.Neighbors(CUTOFF), fewer, ToMace(ELEMENTS))


def test_a_batch_without_a_list_is_refused(mixed):
    with pytest.raises(ValueError, match="Put ff.Neighbors before ToMace"):
        ours(ff.open_atoms(mixed), ToMace(ELEMENTS))


@pytest.mark.extras
@pytest.mark.slow
def test_the_pipeline_learns_a_real_file(real_data):
    script = ROOT / "pipelines/mace.py"
    command = [sys.executable, script, real_data / "atoms/3bpa_train_300K.xyz", "--epochs", "2"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.8 * first


@pytest.mark.extras
@pytest.mark.slow
def test_the_pipeline_takes_maces_own_names(real_data, capsys):
    from pipelines.mace import train

    train(real_data / "atoms/au_alloys_ref_keys.xyz", "cpu", 1)
    assert np.isfinite(float(capsys.readouterr().out.split()[-1]))
