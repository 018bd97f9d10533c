"""The batches and statistics of NequIP's data modules, with our targets and with its own."""

import numpy as np
import pytest
import torch

import framefeed as ff
from framefeed.compat import nequip as ours
from tests import test_api
from tests.datasets.atoms.structures import MIXED, write_extxyz
from tests.support import saved, write_system

pytestmark = pytest.mark.hosts

LOADER, MODULE = "framefeed.compat.nequip.loader", "framefeed.compat.nequip.data_module"
THEIR_LOADER, THEIR_MODULE = "torch.utils.data.DataLoader", "nequip.data.datamodule.ASEDataModule"
CUTOFF, NAMES = 4.0, ["O", "H", "C", "N"]
DFT = {"dft_energy": "total_energy", "dft_forces": "forces", "dft_stress": "stress"}


@pytest.fixture(autouse=True)
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture
def mixed(tmp_path):
    return str(write_extxyz(tmp_path / "mixed.xyz", MIXED))


@pytest.fixture
def molecules(real_data):
    return f"{real_data}/atoms/3bpa_train_300K.xyz@:30"


def transform(name, **arguments):
    return {"_target_": f"nequip.data.transforms.{name}", **arguments}


def usual(names=NAMES, **listing):
    mapper = transform("ChemicalSpeciesToAtomTypeMapper", model_type_names=names)
    return [mapper, transform("NeighborListTransform", r_max=CUTOFF, **listing)]


def made(config):
    from hydra.utils import instantiate

    return instantiate(config, _convert_="all")


def module_of(target, loader, **arguments):
    from hydra.utils import instantiate

    loading = {"_target_": loader, "batch_size": 4, **arguments.pop("loading", {})}
    loaders = {f"{stage}_dataloader": loading for stage in ("train", "val", "test")}
    return instantiate({"_target_": target, "seed": 3, **loaders, **arguments}, _recursive_=False)


def train_batches(target, loader, path, **arguments):
    split = {"file_path": path, "train": 0.8, "val": 0.2}
    module = module_of(target, loader, split_dataset=split, **arguments)
    module.setup("fit")
    return list(module.train_dataloader())


def assert_equal_batches(found, expected):
    def in_order(batch):
        shifts = batch.get("edge_cell_shift", batch["edge_index"].T)
        order = np.lexsort([*shifts.T, *batch["edge_index"]])
        edges = {"edge_index": batch["edge_index"][:, order], "edge_cell_shift": shifts[order]}
        return {key: edges.get(key, tensor) for key, tensor in batch.items()}

    found, expected = list(map(in_order, found)), list(map(in_order, expected))
    assert expected
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-14, equal_nan=True)


def elements_in(path):
    from ase.data import chemical_symbols

    numbers = ff.open_atoms(path.partition("@")[0]).read("atomic_numbers")
    return [chemical_symbols[number] for number in numbers.unique().flip(0)]


REAL = {
    "3bpa_train_300K.xyz@5:45:2": {"exclude_keys": ["forces"], "ase_args": {"format": "extxyz"}},
    "mptrj_small.extxyz": {"exclude_keys": ["magmoms"]},
    "10_mptraj_systems.db": {"exclude_keys": ["magmoms"]},
    "janus_train.xyz": {"key_mapping": DFT, "more": ["AddNaNStress", "StressSignFlip"]},
    # REF_stress is no label unless it is mapped.
    "au_alloys_ref_keys.xyz": {
        "key_mapping": {"REF_energy": "total_energy"},
        "more": ["AddNaNStress"],
    },
    "SPICE_small_with_charges.xyz": {"include_keys": ["charge", "spin"]},
}


@pytest.mark.parametrize("name", REAL)
def test_batches_of_real_files_equal_nequips_own(real_data, name):
    path, arguments = f"{real_data}/atoms/{name}", dict(REAL[name])
    more = [transform(f"{each}Transform") for each in arguments.pop("more", [])]
    arguments["transforms"] = [*usual(elements_in(path)), *more]
    expected = train_batches(THEIR_MODULE, THEIR_LOADER, path, **arguments)
    for targets in ((THEIR_MODULE, LOADER), (MODULE, LOADER), (MODULE, THEIR_LOADER)):
        assert_equal_batches(train_batches(*targets, path, **arguments), expected)


@pytest.mark.parametrize("target", [THEIR_MODULE, MODULE])
def test_type_names_and_cutoffs_by_type_are_honoured(mixed, target):
    cutoffs = {"H": 2.0, "C": {"H": 3.0, "O": 2.5}}
    steps = usual(per_edge_type_cutoff=cutoffs, type_names=NAMES)
    steps += [
        transform("AddNaNStressTransform"),
        transform("DatasetIndexTransform", dataset_index=2),
    ]
    expected = train_batches(THEIR_MODULE, THEIR_LOADER, mixed, transforms=steps)
    assert_equal_batches(train_batches(target, LOADER, mixed, transforms=steps), expected)
    with pytest.raises(KeyError, match="chemical species that was not specified"):
        train_batches(target, LOADER, mixed, transforms=usual(["H", "C"]))


@pytest.mark.parametrize("place", [0, 2], ids=["before the list", "after it"])
def test_a_users_transform_gets_single_frames(molecules, place):
    steps = usual()
    steps.insert(place, {"_target_": "tests.hosts.nequip_support.stretch", "_partial_": True})
    expected = train_batches(THEIR_MODULE, THEIR_LOADER, molecules, transforms=steps)
    with pytest.warns(UserWarning, match="taken apart into frames"):
        found = train_batches(MODULE, LOADER, molecules, transforms=steps)
    assert_equal_batches(found, expected)


def test_a_users_collate_fn_gets_the_frames(mixed):
    with pytest.warns(UserWarning, match="taken apart into frames for len"):
        assert list(ours.loader(ours.dataset(mixed, made(usual())), 3, collate_fn=len)) == [3, 2]


def their_batches(dataset, batch_size):
    from nequip.data.AtomicDataDict import batched_from_list

    return torch.utils.data.DataLoader(dataset, batch_size, collate_fn=batched_from_list)


def test_nequips_other_datasets_and_mixtures_of_them_are_taken(real_data, molecules):
    from nequip.data.dataset import ASEDataset, NPZDataset, SubsetByRandomSlice

    ethanol = NPZDataset(f"{real_data}/atoms/ethanol.npz", made(usual()))
    members = [
        ASEDataset(molecules, made([transform("DatasetIndexTransform", dataset_index=n), *usual()]))
        for n in range(2)
    ]
    for whole in (ethanol, torch.utils.data.ConcatDataset(members)):
        some = SubsetByRandomSlice(SubsetByRandomSlice(whole, 2, 20, seed=1), 3, 9, seed=2)
        assert_equal_batches(ours.loader(some, 4), their_batches(some, 4))
    members[1].transforms[2].r_max = 5.0
    with pytest.raises(ValueError, match="Dataset 1 of the ConcatDataset has other transforms"):
        ours.loader(torch.utils.data.ConcatDataset(members))


def test_open_atoms_is_a_target_if_the_loader_has_the_transforms(mixed):
    steps = [*usual(), transform("AddNaNStressTransform")]
    split = {"dataset": {"_target_": "framefeed.open_atoms", "paths": mixed}, "train": 4, "val": 1}
    base = "nequip.data.datamodule.NequIPDataModule"
    module = module_of(base, LOADER, split_dataset=split, loading={"transforms": steps})
    module.setup("fit")
    expected = train_batches(THEIR_MODULE, THEIR_LOADER, mixed, transforms=steps)
    assert_equal_batches(module.train_dataloader(), expected)
    with pytest.raises(ValueError, match="needs one .*NeighborListTransform"):
        ours.loader(ff.open_atoms(mixed))


def test_virtual_atoms_are_left_out(tmp_path):
    write_system(path := tmp_path / "s", [0] * 3, (2,), ["O", "H"], periodic=False, force=9)
    saved(path / "set.000/real_atom_types.npy", np.array([[-1, 0, 1], [1, 1, 0]]))
    (batch,) = ours.loader(ff.open_atoms(path), 2, transforms=made(usual()))
    assert batch["atom_types"].tolist() == [0, 1, 1, 1, 0] and len(batch["forces"]) == 5
    assert batch["num_atoms"].tolist() == [2, 3]


def test_what_cannot_be_honoured_is_refused(tmp_path, mixed):
    (path := tmp_path / "a.xyz").write_text(
        "1\nenergy=1 dft=2 gap=3 charge=1\nH 0 0 0\n1\nenergy=1 dft=2 gap=3\nH 0 0 0\n"
    )
    for arguments, message in [
        ({"key_mapping": {"dft": "total_energy"}}, "has both .* exclude_keys"),
        ({"include_keys": ["gap"]}, "gap .*register_fields"),
        ({"include_keys": ["charge"]}, "Some frames .* lack charge"),
        ({"ase_args": {"format": "xyz"}}, "not read by ASE"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.loader(ours.dataset(path, made(usual()), **arguments))
    chosen = ours.dataset(path, key_mapping={"dft": "total_energy"}, exclude_keys=["energy"])
    assert chosen[0]["total_energy"].tolist() == [[2]]
    for options in ({"sampler": [0]}, {"device": "cuda"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ours.loader(ours.dataset(mixed, made(usual())), **options)


PAD = {"_target_": "framefeed.PadGraphs", "atoms": 120, "edges": 2000, "frames": 6}


def test_statistics_equal_nequips_on_every_rank_and_with_padding(molecules, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    manager = {"_target_": "nequip.data.CommonDataStatisticsManager", "type_names": NAMES}
    common = {"train_file_path": molecules, "val_file_path": molecules, "transforms": usual()}
    common["stats_manager"] = manager | {"dataloader_kwargs": {"batch_size": 7}}
    expected = module_of(THEIR_MODULE, THEIR_LOADER, **common).get_statistics()
    loading = {"shuffle": True, "num_workers": 5, "pin_memory": True, "pad": PAD}
    found = module_of(MODULE, LOADER, loading=loading, **common).get_statistics()
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)


def test_a_budget_on_edges_needs_no_field(molecules):
    limits = [{"_target_": "framefeed.Budget", "n": 900, "field": "edges"}, 5]
    loading = {"batch_size": limits, "shuffle": True}
    batches = train_batches(MODULE, LOADER, molecules, transforms=usual(), loading=loading)
    assert 600 < max(batch["edge_index"].shape[1] for batch in batches) <= 900
    assert sum(len(batch["num_atoms"]) for batch in batches) == 24


@pytest.fixture
def global_state():
    """NequIP's settings for the process. With those for e3nn left on, MACE cannot copy a model."""
    import e3nn
    from nequip.utils.global_state import set_global_state

    before = e3nn.get_optimization_defaults()
    set_global_state()
    yield
    e3nn.set_optimization_defaults(**before)


@pytest.mark.filterwarnings("ignore")
def test_padding_changes_neither_the_loss_nor_its_gradients(mixed, global_state):
    from nequip.model import NequIPGNNModel
    from nequip.train import EnergyForceStressLoss

    model = NequIPGNNModel(
        seed=1, model_dtype="float64", type_names=NAMES, r_max=CUTOFF, l_max=0, num_layers=2,
        num_features=4, radial_mlp_depth=1, radial_mlp_width=4, avg_num_neighbors=10.0,
    )  # fmt: skip
    labels, results = ["total_energy", "forces", "stress"], []
    frames = ours.dataset(mixed, made(usual()))
    for pad in (None, ff.PadGraphs(30, 900, 8)):
        (batch,) = ours.loader(torch.utils.data.Subset(frames, [0, 2, 4]), 3, pad=pad)
        loss = EnergyForceStressLoss(ignore_nan=dict.fromkeys(labels, True))
        value = loss(model(batch.copy()), batch)["weighted_sum"]
        results.append([value, *torch.autograd.grad(value, list(model.parameters()))])
    assert (len(batch["batch"]), len(batch["edge_cell_shift"]), len(batch["stress"])) == (
        30,
        900,
        8,
    )
    torch.testing.assert_close(*results)


def test_only_training_resumes_within_an_epoch(molecules):
    def module(**loading):
        files = {"train_file_path": molecules, "val_file_path": molecules, "transforms": usual()}
        return module_of(MODULE, LOADER, loading={"shuffle": True, **loading}, **files)

    def resumed(state, **loading):
        other = module(**loading)
        other.load_state_dict(state)
        other.setup("fit")
        return list(other.train_dataloader()), list(other.val_dataloader()[0])

    first = module()
    first.setup("fit")
    train, valid = iter(first.train_dataloader()), iter(first.val_dataloader()[0])
    for batches in (train, train, valid, valid):
        next(batches)
    rest, validation = resumed(first.state_dict())
    assert_equal_batches(rest, train)
    assert (len(rest), len(validation)) == (6, 8)
    assert len(resumed(first.state_dict(), batch_size=10)[0]) == 3


def test_the_private_names_of_nequip_are_there():
    from nequip import data

    assert {"_CARTESIAN_TENSOR_FIELDS", "_LONG_FIELDS"} <= set(data.__all__)
    assert hasattr(data.dataset.AtomicDataset, "_get_data_list")


def test_a_nequip_that_takes_its_statistics_elsewhere_is_refused(monkeypatch):
    monkeypatch.delattr("nequip.data.datamodule.NequIPDataModule.get_statistics")
    with pytest.raises(ImportError, match="lacks .*get_statistics"):
        ours.loader([])


@pytest.mark.parametrize("name", ours.__all__)
def test_the_examples_give_what_they_show(name, tmp_path, monkeypatch):
    test_api.run_examples(f"compat.nequip.{name}", tmp_path, monkeypatch)
