"""Other people's files, through `ff.open`, against ASE, h5py and NumPy."""

import shutil

import h5py
import numpy as np
import pytest
import torch

import framefeed as ff
from tests.support import assert_same, load

READ_BY_ASE = (
    "3bpa_train_300K.xyz SPICE_small_with_charges.xyz mptrj_small.extxyz au_alloys_ref_keys.xyz "
    "janus_train.xyz 10_mptraj_systems.db HeAlO.traj alexandria.aselmdb"
)


@pytest.mark.extras
@pytest.mark.parametrize("name", READ_BY_ASE.split())
def test_every_number_that_ase_reads_is_delivered(real_data, tmp_path, name):
    import ase.io
    from ase.stress import voigt_6_to_full_3x3_stress

    path = shutil.copy(real_data / "atoms" / name, tmp_path)  # ASE leaves lock files.
    for ours, atoms in zip(ff.open(path), ase.io.read(path, ":"), strict=True):
        theirs = atoms.info | atoms.arrays | (atoms.calc.results if atoms.calc else {})
        theirs |= {"atomic_numbers": theirs.pop("numbers"), "cell": atoms.cell, "pbc": atoms.pbc}
        if "stress" in theirs:
            theirs["stress"] = voigt_6_to_full_3x3_stress(theirs["stress"])
        theirs = {key: np.array(value) for key, value in theirs.items()}
        numbers = {key: value for key, value in theirs.items() if value.dtype.kind in "biuf"}
        for key, value in numbers.items():
            np.testing.assert_array_equal(ours[key], value, key)
        for mask in (key for key in ours if key.endswith("_mask")):
            assert ours[mask] == (mask[:-5] in numbers)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("SPICE-1.1.4_n2.hdf5", {"conformations": "positions", "dft_total_energy": "energy"}),
        ("ani1x_n5.hdf5", {"wb97x_dz.energy": "energy", "wb97x_dz.forces": "forces"}),
        ("ani2x_minimal.hdf5", {"species": "atomic_numbers", "energies": "energy"}),
    ],
)
def test_every_array_that_h5py_reads_is_delivered(real_data, name, keys):
    dataset = ff.open(real_data / "atoms" / name)
    keys = {"coordinates": "positions", "dft_total_gradient": "forces", **keys}
    with h5py.File(real_data / "atoms" / name) as file:
        for label, group in file.items():
            batch = load(dataset.subset(dataset.metadata("group") == label))
            for key, node in group.items():
                if key in ("smiles", "subset") or key.endswith("_indices"):
                    continue
                ours, theirs = batch[field := keys.get(key, key)], node[()]
                theirs = np.broadcast_to(-theirs if "gradient" in key else theirs, ours.shape)
                np.testing.assert_array_equal(ours, np.nan_to_num(theirs), key)
                has = ~np.isnan(theirs).reshape(len(ours), -1).all(axis=1)
                np.testing.assert_array_equal(batch.get(f"{field}_mask", True), has)


def test_md17_equals_numpy(real_data):
    batch, arrays = load(ff.open(path := real_data / "atoms/ethanol.npz")), np.load(path)
    assert_same(batch["positions"], arrays["R"])
    assert_same(batch["forces"], arrays["F"])
    assert_same(batch["energy"], arrays["E"][:, 0])
    assert (batch["atomic_numbers"].numpy() == arrays["z"]).all()


@pytest.mark.parametrize("name", ["water_training.lmdb", "alexandria.aselmdb", "HeAlO.traj"])
def test_record_formats_are_read_from_a_bucket(real_data, server, name):
    path = real_data / "atoms" / name
    (shutil.copytree if path.is_dir() else shutil.copy)(path, server.folder / name)
    remote = load(ff.open(server.s3(name), storage_options=server.options), collate="pack")
    torch.testing.assert_close(remote, load(ff.open(path), collate="pack"), rtol=0, atol=0)
