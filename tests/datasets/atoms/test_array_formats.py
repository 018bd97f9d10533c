"""MD17, SPICE, ANI, MACE, nvalchemi and DeePMD, against NumPy, h5py and their owners' readers."""

import shutil

import h5py
import numpy as np
import pytest
import torch

import framefeed as ff
from tests.support import assert_same, load, noise, saved, write_system


def packed(paths, **options):
    return load(ff.open_atoms(paths, **options), collate="pack")


def rows(*arrays):
    """Arrays of shape (frames, atoms, ...) as a packed float64 field."""
    return np.concatenate([np.reshape(a, (-1, *np.shape(a)[2:])) for a in arrays], dtype="f8")


def md17(frames=4):
    arrays = {"R": noise((frames, 3, 3), "f8"), "F": noise((frames, 3, 3), ">f4", 1)}
    return arrays | {"E": noise((frames, 1), "f8", 2), "z": np.uint8([8, 1, 1]), "name": "water"}


def hdf5(path, groups):
    with h5py.File(path, "w") as file:
        for name, arrays in groups.items():
            for key, values in arrays.items():
                file[f"{name}/{key}"] = values
    return path


def spice():
    groups = {}
    for name, frames, atoms in (("a", 2, 3), ("b", 0, 2), ("c", 3, 2)):
        groups[name] = {
            "atomic_numbers": np.arange(1, atoms + 1, dtype="i2"),
            "conformations": noise((frames, atoms, 3)) if frames else np.zeros(0),
            "dft_total_energy": noise(frames, "f8"),
            "formation_energy": noise(frames, "f8", 1),
            "dft_total_gradient": noise((frames, atoms, 3), seed=1),
            "mayer_indices": noise((frames, atoms, atoms)),
            "smiles": [f"[{name}]"],
        }
    groups["c"]["mbis_charges"] = noise((3, 2, 1))
    return groups


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_md17_is_read_in_place_unless_it_is_compressed(tmp_path, save):
    save(tmp_path / "a.npz", **(arrays := md17()))
    batch = load(ff.open(tmp_path / "a.npz", cache=tmp_path / "cache"), collate="pack")
    assert_same(batch["positions"], rows(arrays["R"]))
    assert_same(batch["forces"], rows(arrays["F"]))
    assert_same(batch["energy"], arrays["E"][:, 0])
    assert_same(batch["atomic_numbers"], np.tile([8, 1, 1], 4))
    assert (tmp_path / "cache").exists() == (save is np.savez_compressed)
    assert list(ff.open(f"{tmp_path}/a.npz#R").fields) == ["frames"]


def test_rmd17_keeps_its_old_values_and_masks_nan(tmp_path):
    old, arrays = noise((4, 3, 3), "f8", 5), md17()
    arrays["F"][1] = np.nan
    keys = {"R": "coords", "F": "forces", "E": "energies", "z": "nuclear_charges"}
    stored = {new: arrays[key] for key, new in keys.items()}
    np.savez(tmp_path / "a.npz", **stored, old_forces=np.asfortranarray(old), old_indices=range(4))
    batch = packed(tmp_path / "a.npz")
    assert_same(batch["forces"], rows(np.nan_to_num(arrays["F"])))
    assert_same(batch["old_forces"], rows(old))
    assert_same(batch["energy"], arrays["E"][:, 0])
    assert batch["forces_mask"].tolist() == [True, False, True, True]
    assert batch["old_indices"].tolist() == [0, 1, 2, 3]


def test_md17_never_unpickles_and_keeps_a_cell(tmp_path):
    objects = np.array([{}] * 4, object)
    np.savez(tmp_path / "a.npz", **md17(), notes=objects, lattice=np.diag([1.0, 2, 3]))
    batch = packed(tmp_path / "a.npz")
    assert "notes" not in batch and batch["pbc"].all()
    assert_same(batch["cell"][3], np.diag([1.0, 2, 3]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": [8, 1]}, r"positions of shape \(4, 3, 3\) and species of shape \(2,\)"),
        ({"z": [8, 1, 200]}, "kind 200, which is not an element"),
        ({"E": np.zeros(3)}, r"has 4 frames, but its E is float64 of shape \(3,\)"),
        ({"E": np.array(list("abcd"))}, "its E is <U1 of shape"),
        ({"F": np.zeros((4, 3, 3), complex)}, "its F is complex128 of shape"),
        ({"cell": np.ones(6)}, r"its cell is float64 of shape \(6,\)"),
        ({"lattice": np.tri(3)}, "could be rows or columns"),
    ],
)
def test_an_md17_file_that_does_not_add_up_is_refused(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **md17() | change)
    with pytest.raises(ff.DataError, match=f"a.npz.*{message}"):
        ff.open_atoms(tmp_path / "a.npz")


def test_spice_gives_the_negated_gradient_as_forces(tmp_path):
    a, _, c = (groups := spice()).values()
    dataset = ff.open(hdf5(tmp_path / "spice.hdf5", groups))
    batch = load(dataset, collate="pack")
    assert_same(batch["positions"], rows(a["conformations"], c["conformations"]))
    assert_same(batch["forces"], -rows(a["dft_total_gradient"], c["dft_total_gradient"]))
    assert_same(batch["energy"], np.append(a["dft_total_energy"], c["dft_total_energy"]))
    assert batch["mbis_charges_mask"].tolist() == [False] * 2 + [True] * 3
    assert dataset.metadata("smiles").tolist() == ["[a]"] * 2 + ["[c]"] * 3
    assert "mayer_indices" not in batch


def test_spice_gives_another_energy_and_bond_indices_on_request(tmp_path):
    path = hdf5(tmp_path / "spice.hdf5", groups := spice())
    options = {"fields": ["energy", "mayer_indices"], "rename": {"formation_energy": "energy"}}
    frame = ff.open_atoms(path, **options)[3]
    assert_same(frame["mayer_indices"], groups["c"]["mayer_indices"][1].astype("f8"))
    assert frame["energy"] == groups["c"]["formation_energy"][1]


def spice_in(path, *units_by_group):
    """SPICE's layout, with the units of positions, energy and gradient of its first groups."""
    with h5py.File(hdf5(path, spice()), "a") as file:
        for group, units in zip("ac", units_by_group, strict=False):
            keys = ["conformations", "dft_total_energy", "dft_total_gradient"]
            for key, unit in zip(keys, units, strict=True):
                file[group][key].attrs["units"] = unit
    return ff.open_atoms(path, fields=["energy", "forces"])


def test_spice_is_in_the_units_that_its_attributes_state(tmp_path):
    usual = spice_in(tmp_path / "a.h5", ["bohr", "hartree", "hartree/bohr"])
    other = spice_in(tmp_path / "b.h5", *[["Angstrom", np.bytes_("Ha"), "hartree/bohr"]] * 2)
    with pytest.raises(
        ff.DataError, match=r"has it in Å.* dataset.transform\('positions', \S+\(1.8897\d+\)\)\. If"
    ):
        ff.concat([usual, other])
    with pytest.raises(ff.DataError, match="c.h5#/a is in Å, eV, but .*#/c is in bohr, hartree"):
        spice_in(tmp_path / "c.h5", ["angstrom", "eV", "eV/angstrom"])


@pytest.mark.parametrize("dtype", ["S3", h5py.string_dtype()])
def test_a_group_may_have_a_text_for_each_frame(tmp_path, dtype):
    groups = spice()
    groups["a"]["name"], groups["c"]["name"] = "x", np.array([b"007", b"F", b""], dtype)
    atoms = ff.open_atoms(hdf5(tmp_path / "a.h5", groups))
    assert atoms.metadata("name").tolist() == ["x", "x", "007", "F", ""]


def test_a_letter_for_each_frame_is_its_text_unless_they_spell_a_smiles(tmp_path):
    group = {"coordinates": noise((3, 1, 3)), "species": [1]}
    group |= {"fold": np.array(list("abb"), "S1"), "smiles": np.array(list("[H]"), "S1")}
    atoms = ff.open_atoms(hdf5(tmp_path / "a.h5", {"H": group}))
    assert atoms.metadata("fold").tolist() == ["a", "b", "b"]
    assert atoms.metadata("smiles").tolist() == ["[H]"] * 3


@pytest.mark.parametrize(("last", "dtype"), [(2**63 - 1, torch.int64), (2**63, torch.uint64)])
def test_integers_are_int64_unless_that_cannot_hold_them(tmp_path, last, dtype):
    group = {"coordinates": noise((2, 1, 3)), "species": [1], "hash": np.array([5, last], "u8")}
    hashes = ff.open_atoms(hdf5(tmp_path / "a.h5", {"H": group})).read("hash")
    assert (hashes.tolist(), hashes.dtype) == ([5, last], dtype)


@pytest.mark.parametrize("value", [1, 2**63])
def test_uint64_matrices_may_differ_in_size_or_be_absent(tmp_path, value):
    groups = {f"H{n}": {"coordinates": noise((2, n, 3)), "species": [1] * n} for n in (2, 4, 5)}
    groups["H2"]["bonds"] = np.ones((2, 2, 2), "u8")
    groups["H4"]["bonds"] = np.full((2, 4, 4), value, "u8")
    path = hdf5(tmp_path / "a.h5", groups)
    assert len(ff.open_atoms(path)) == 6
    assert ff.open_atoms(path, fields=["bonds"])[2]["bonds"].tolist() == [[value] * 4] * 4


def test_large_integers_beside_signed_ones_are_refused_only_as_a_field(tmp_path):
    paths = [
        hdf5(tmp_path / name, {"H": {"coordinates": noise((1, 1, 3)), "species": [1], "id": ids}})
        for name, ids in {"a.h5": np.array([2**63], "u8"), "b.h5": np.array([-1])}.items()
    ]
    with pytest.raises(ff.DataError, match="'id' hold int64 and uint64"):
        ff.open_atoms(paths)
    assert len(ff.open_atoms(paths, fields=["positions"])) == 2


def test_ani1_has_nested_groups_and_symbols(tmp_path):
    molecule = {"coordinates": noise((2, 2, 3)), "energies": [1.0, 2.0], "species": [b"Cl", b"H"]}
    molecule |= {"smiles": np.array(list("[H]Cl"), "S1"), "coordinatesHE": noise((5, 2, 3))}
    dataset = ff.open(hdf5(tmp_path / "ani.h5", {"s01/m0": molecule, "s01/m1": molecule}))
    batch = load(dataset, collate="pack")
    assert (batch["atomic_numbers"].tolist(), batch["energy"].tolist()) == ([17, 1] * 4, [1, 2] * 2)
    assert dataset.metadata("group").tolist() == ["s01/m0"] * 2 + ["s01/m1"] * 2
    assert dataset.metadata("smiles")[0] == "[H]Cl"


def test_ani2x_has_species_for_each_frame(tmp_path):
    group = {
        "coordinates": noise((2, 2, 3)),
        "species": [[1, 6], [7, 8]],
        "forces": noise((2, 2, 3)),
    }
    batch = packed(hdf5(tmp_path / "ani.h5", {"002": group}))
    assert batch["atomic_numbers"].tolist() == [1, 6, 7, 8]
    assert_same(batch["forces"], rows(group["forces"]))


@pytest.mark.parametrize("frames", [1, 2, 3, 9])
@pytest.mark.parametrize("shape", [(3, 3), (9,)])
def test_one_cell_serves_every_frame_of_its_group(tmp_path, frames, shape):
    cell, own = noise((3, 3), "f8"), noise((3, 3, 3), "f8", 1)
    molecule = {"species": [1], "pbc": [True, False, True], "charge": -1}
    groups = {
        "a": molecule | {"coordinates": noise((frames, 1, 3)), "cell": cell.reshape(shape)},
        "b": molecule | {"coordinates": noise((3, 1, 3)), "cell": own},
    }
    batch = packed(hdf5(tmp_path / "ani.h5", groups))
    assert_same(batch["cell"], np.concatenate([[cell] * frames, own]))
    assert batch["pbc"].tolist() == [[True, False, True]] * (frames + 3)
    assert batch["charge"].tolist() == [-1] * (frames + 3)


@pytest.mark.parametrize(("key", "frames"), [("pbc", 3), ("cell", 9)])
def test_a_column_with_a_value_for_each_frame_is_not_shared_by_all(tmp_path, key, frames):
    box = {"cell": np.eye(3), "pbc": [True] * 3, key: noise((frames, 1)) > 0.5}
    box["cell"] = box["cell"] * 5.0
    np.savez(tmp_path / "a.npz", **md17(frames), **box)
    group = box | {"species": [1], "coordinates": noise((frames, 1, 3))}
    for path in tmp_path / "a.npz", hdf5(tmp_path / "ani.h5", {"a": group}):
        with pytest.raises(ff.DataError, match=rf"has the shape \(1,\), but {key} needs {frames}"):
            ff.open_atoms(path)


def test_what_an_npz_file_holds_as_none_is_absent(tmp_path):
    np.savez(tmp_path / "a.npz", **(arrays := md17()), cell=None, pbc=None, stress=None)
    batch = packed(tmp_path / "a.npz")
    assert_same(batch["energy"], arrays["E"][:, 0])
    assert_same(batch["cell"], np.zeros((4, 3, 3)))
    assert_same(batch["pbc"], np.zeros((4, 3), bool))
    assert "stress" not in batch


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("formation_energy", np.zeros(7), r"c has 3 frames, but its formation_energy .* \(7,\)"),
        ("energy", 1.0, r"c has 3 frames, but its energy is float64 of shape \(\)"),
        ("forces", np.zeros((3, 2, 3), complex), "c has 3 frames, but its forces is complex128"),
        ("conformations", None, "c needs both conformations and atomic_numbers"),
        (
            "atomic_numbers",
            [1],
            r"c has positions of shape \(3, 2, 3\) and species of shape \(1,\)",
        ),
    ],
)
def test_a_group_that_does_not_add_up_is_refused(tmp_path, key, values, message):
    groups = spice()
    groups["c"] = {k: v for k, v in (groups["c"] | {key: values}).items() if v is not None}
    with pytest.raises(ff.DataError, match=f"spice.hdf5#/{message}"):
        ff.open_atoms(hdf5(tmp_path / "spice.hdf5", groups))


@pytest.mark.parametrize("letters", [False, True])
def test_text_in_a_group_is_utf_8_or_refused(tmp_path, letters):
    def written(name, text):
        smiles = np.frombuffer(text, "S1") if letters else np.bytes_(text)
        group = {"coordinates": np.zeros((1, 1, 3)), "species": [1], "smiles": smiles}
        return hdf5(tmp_path / name, {"H": group})

    assert ff.open_atoms(written("a.h5", "1 Å".encode())).metadata("smiles").tolist() == ["1 Å"]
    atoms = ff.open_atoms(written("b.h5", "1 Å".encode("latin-1")))
    with pytest.raises(ff.DataError, match="'smiles' in .*b.h5 has text that is not UTF-8"):
        atoms.metadata("smiles")


@pytest.mark.parametrize("name", [b"H/\xc5", b"\xc5/gap"], ids=["dataset", "group"])
def test_a_name_in_hdf5_that_is_not_utf_8_is_refused(tmp_path, name):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key in (*"12345678", name.partition(b"/")[0]):  # Past those that tell the format.
            file.create_group(key).update(coordinates=np.zeros((1, 1, 3)), species=[1])
        file[name] = [1.0]
    with pytest.raises(ff.DataError, match="a.h5"):
        ff.open_atoms(tmp_path / "a.h5")


def test_md17s_units_may_be_any_bytes(tmp_path):
    arrays = {"R": np.zeros((2, 1, 3)), "z": [1], "e_unit": "kcal/mol"}
    for name, unit in ("a", "Ang"), ("b", "Å".encode()), ("c", "Å".encode("latin-1")):
        np.savez(tmp_path / f"{name}.npz", r_unit=unit, **arrays)
    assert len(ff.open_atoms([tmp_path / "a.npz", tmp_path / "b.npz"])) == 4
    assert len(ff.open_atoms(tmp_path / "c.npz")) == 2


def test_a_link_back_adds_no_frames_and_a_broken_link_is_an_error(tmp_path):
    with h5py.File(path := hdf5(tmp_path / "spice.hdf5", spice()), "a") as file:
        file["d/back"] = file
    assert len(ff.open_atoms(path)) == 5
    with h5py.File(path, "a") as file:
        file["e"] = h5py.ExternalLink("absent.h5", "/")
    with pytest.raises(FileNotFoundError, match="absent.h5"):
        ff.open_atoms(path)


def test_a_damaged_container_in_a_directory_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", **md17())
    (tmp_path / "b.h5").write_bytes(hdf5(tmp_path / "b.h5", spice()).read_bytes()[:3000])
    with pytest.raises(ff.DataError, match="b.h5 is a truncated"):
        ff.open_atoms(tmp_path)


def test_a_store_that_has_lost_a_file_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", **md17())
    (tmp_path / "store/meta/atoms_ptr/c").mkdir(parents=True)
    (tmp_path / "store/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    with pytest.raises(ff.DataError, match="store"):
        ff.open_atoms(tmp_path)


def test_an_lmdb_that_has_only_its_lock_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", **md17())
    (tmp_path / "train").mkdir()
    (tmp_path / "train/lock.mdb").write_bytes(bytes(8192))
    with pytest.raises(ff.DataError, match="train has no data.mdb"):
        ff.open_atoms(tmp_path)


def test_files_whose_units_are_known_to_differ_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **md17())
    np.savez(tmp_path / "ev.npz", **md17(), r_unit="Ang", e_unit="eV")
    write_system(tmp_path / "system", [0], type_map=["H"])
    assert len(ff.open_atoms([tmp_path / "ev.npz", tmp_path / "system"])) == 7
    with pytest.raises(
        ff.DataError, match="a.npz is in Å, kcal/mol, but .*b.h5 is in bohr, hartree"
    ):
        ff.open_atoms([tmp_path / "a.npz", hdf5(tmp_path / "b.h5", spice())])


def test_mace_frames_come_in_the_order_of_their_numbers(tmp_path):
    groups = {
        f"config_batch_0/config_{number}": {
            "atomic_numbers": [1] * (1 + number % 2),
            "positions": np.full((1 + number % 2, 3), float(number)),
            "cell": "None",
            "config_type": f"t{number}",
            "properties/energy": float(number),
            "properties/virials": np.eye(3) if number else "None",
            "property_weights/energy": 0.5,
        }
        for number in range(12)
    }
    dataset = ff.open(hdf5(tmp_path / "train.h5", groups))
    batch = load(dataset, collate="pack")
    assert batch["energy"].tolist() == list(range(12)) and not batch["cell"].any()
    assert batch["virial_mask"].tolist() == [False] + [True] * 11
    assert batch["energy_weight"].tolist() == [0.5] * 12
    assert dataset.metadata("config_type")[10] == "t10"


@pytest.mark.extras
@pytest.mark.slow
def test_mace_files_are_read_as_mace_wrote_them(tmp_path):
    from mace.data.utils import Configuration, save_configurations_as_HDF5

    frames = [
        Configuration(
            np.arange(1, n + 1),
            noise((n, 3), "f8"),
            {"energy": 1.0 * n, "forces": noise((n, 3), "f8", 1), "stress": None, "head": "a"},
            {"energy": 1.0},
            cell=noise((3, 3), "f8"),
            pbc=(True, False, True),
        )
        for n in (3, 2)
    ]
    with h5py.File(tmp_path / "train.h5", "w") as file:
        save_configurations_as_HDF5(frames, 0, file)
    dataset = ff.open(tmp_path / "train.h5")
    for ours, theirs in zip(dataset, frames, strict=True):
        for key in ("atomic_numbers", "positions", "cell", "pbc"):
            assert_same(ours[key], np.array(getattr(theirs, key)))
        assert_same(ours["forces"], theirs.properties["forces"])
    assert "stress" not in dataset.fields and dataset.metadata("head").tolist() == ["a", "a"]


@pytest.mark.extras
@pytest.mark.slow
def test_nvalchemi_stores_are_read_as_by_nvalchemi_also_after_a_deletion(server):
    from nvalchemi.data import AtomicData
    from nvalchemi.data.datapipes.backends.zarr import AtomicDataZarrReader, AtomicDataZarrWriter

    def graph(n):
        shapes = {"positions": (n, 3), "forces": (n, 3), "energy": (1, 1), "cell": (1, 3, 3)}
        values = {key: torch.from_numpy(noise(s, seed=n)) for key, s in shapes.items()}
        edges = torch.arange(2 * n + 2).reshape(-1, 2) % n
        pbc = torch.tensor([[True, n > 2, False]])
        return AtomicData(
            atomic_numbers=torch.arange(n) + 1, neighbor_list=edges, pbc=pbc, **values
        )

    writer = AtomicDataZarrWriter(path := server.folder / "store.zarr")
    writer.write([graph(n) for n in (2, 5, 3, 4)])
    assert len(ff.open(path)) == 4
    writer.delete([1])
    dataset = ff.open(path, fields=["energy", "forces", "neighbor_list"])
    remote = packed(server.s3("store.zarr"), storage_options=server.options, fields=["forces"])
    assert_same(remote["forces"], load(dataset, collate="pack")["forces"])
    reader = AtomicDataZarrReader(path)
    assert len(dataset) == len(reader) == 3
    for number, ours in enumerate(dataset):
        theirs, _ = reader[number]
        for key in ours.keys() - {"frame_index"}:
            assert_same(ours[key], theirs[key].to(ours[key].dtype).reshape(ours[key].shape))


def test_deepmd_systems_keep_their_order_of_atoms_and_are_read_in_place(tmp_path, target):
    a = write_system(tmp_path / "d/a", [1, 0, 1], (2, 1), ["O", "H"], energy=1, force=9, virial=9)
    b = write_system(tmp_path / "d/b", [0, 0], (2,), ["SI"], periodic=False, energy=1)
    dataset = ff.open_atoms(tmp_path / "d", cache=tmp_path / "cache")
    batch = load(dataset, collate="pack", **target)
    assert batch["atomic_numbers"].tolist() == [1, 8, 1] * 3 + [14] * 4
    assert_same(batch["positions"], np.append(a["coord"], b["coord"]).reshape(-1, 3).astype("f8"))
    assert_same(batch["forces"], np.append(a["force"], np.zeros(12)).reshape(-1, 3))
    assert_same(batch["energy"], np.append(a["energy"], b["energy"]).astype("f8"))
    for ours, theirs in (("cell", "box"), ("virial", "virial")):
        assert_same(batch[ours], np.append(a[theirs], np.zeros(18)).reshape(5, 3, 3))
    assert batch["pbc"].T.tolist() == [batch["forces_mask"].tolist()] * 3 == [[1, 1, 1, 0, 0]] * 3
    assert [part.stop for part in dataset.parts] == [3, 5] and not (tmp_path / "cache").exists()
    assert "coord" in ff.open(tmp_path / "d").fields


def test_deepmd_labels_that_are_all_nan_are_zero_and_masked(tmp_path, executor):
    write_system(tmp_path / "a", [0, 0], (3,), ["H"])
    write_system(tmp_path / "b", [0], (1,), ["H"], energy=1)
    forces = np.array([[1] * 6, [np.nan] * 6, [np.nan, *[2] * 5]])
    saved(tmp_path / "a/set.000/force.npy", forces)
    saved(tmp_path / "a/set.000/energy.npy", [np.nan, 1, 2])
    batch = load(ff.open_atoms(tmp_path), collate="pack", **executor)
    forces[1] = 0
    assert_same(batch["forces"], np.append(forces, np.zeros(3)).reshape(-1, 3))
    assert batch["forces_mask"].tolist() == [True, False, True, False]
    assert batch["energy"][:3].tolist() == [0, 1, 2]
    assert batch["energy_mask"].tolist() == [False, True, True, True]


def test_deepmd_labels_that_are_all_nan_are_masked_in_a_bucket_too(server):
    write_system(server.folder / "a", [0], (3,), ["H"])
    saved(server.folder / "a/set.000/force.npy", np.outer([1, np.nan, 2], np.ones(3)))
    batch = packed(server.s3("a"), storage_options=server.options)
    assert_same(batch["forces"], np.outer([1, 0, 2], np.ones(3)))
    assert batch["forces_mask"].tolist() == [True, False, True]


def test_deepmd_systems_of_text_and_of_mixed_type(tmp_path, executor):
    write_system(tmp_path / "mixed", [0, 0], (2,), ["O", "H"])
    saved(tmp_path / "mixed/set.000/real_atom_types.npy", [[1, 0], [0, -1]])
    write_system(tmp_path / "text", [0], (1,), ["C"], periodic=False)
    shutil.rmtree(tmp_path / "text/set.000")
    (tmp_path / "text/coord.raw").write_text("1 2 3\n")
    batch = load(ff.open_atoms(tmp_path), collate="pack", **executor)
    assert batch["atomic_numbers"].tolist() == [1, 8, 8, 0, 6]
    assert batch["positions"][-1].tolist() == [1, 2, 3]


def test_a_deepmd_label_of_varying_shape_is_empty_where_a_system_lacks_it(tmp_path):
    hessian = write_system(tmp_path / "a", [0], (1,), ["H"], hessian=9)["hessian"]
    write_system(tmp_path / "b", [0, 0], (1,), ["H"])
    batch = packed(tmp_path, fields=["hessian"])
    assert_same(batch["hessian"], hessian[0].astype("f8"))
    assert batch["hessian_ptr"].tolist() == [0, 9, 9]


@pytest.mark.parametrize(("names", "message"), [(None, "no type_map.raw"), (["OW"], "type 'OW'")])
def test_deepmd_types_must_be_elements(tmp_path, names, message):
    write_system(tmp_path / "a", [0], type_map=names)
    with pytest.raises(ff.DataError, match=f"{message}.*use ff.open_deepmd"):
        ff.open_atoms(tmp_path / "a")


@pytest.mark.parametrize("name", ["a.xyz", "a.db", "a.traj"])
def test_an_array_file_stays_one_whatever_its_name(tmp_path, name):
    path = saved(tmp_path / "a.npy", noise((2, 3))).rename(tmp_path / name)
    assert_same(load(ff.open(path))["frames"], noise((2, 3)))


def test_containers_are_read_from_a_bucket(server):
    np.savez(server.folder / "a.npz", **md17())
    hdf5(server.folder / "b.h5", spice())
    write_system(server.folder / "c", [0], type_map=["H"], energy=1)
    for name in ("a.npz", "b.h5", "c"):
        remote = packed(server.s3(name), storage_options=server.options)
        torch.testing.assert_close(remote, packed(server.folder / name), rtol=0, atol=0)
