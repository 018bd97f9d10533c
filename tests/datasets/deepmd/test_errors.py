"""Inconsistent data is refused, with the file, both numbers and the likely cause."""

import h5py
import numpy as np
import pytest

import framefeed as ff
from tests.datasets.deepmd.systems import to_hdf5
from tests.support import load, saved, write_system


@pytest.fixture
def system(tmp_path):
    """Four frames of five atoms."""
    write_system(tmp_path / "s", [0, 1, 1, 0, 1], (4,), "OH")
    return tmp_path / "s"


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        (
            "force",
            (4, 12),
            r"12 values per frame, but type.raw lists 5 atoms \(15 expected\). Check",
        ),
        ("force", (4, 10), r"10 values per frame.*15 expected"),
        ("force", (4, 3), "looks like a label per frame"),
        ("force", (5, 15), "5 frames, but coord.npy beside it has 4. Were they written"),
        ("force", (8, 15), "8 frames, but coord.npy beside it has 4"),
        ("force", (0, 15), "0 frames, but coord.npy beside it has 4"),
        ("force", (5, 12), r"shape \(5, 12\), but \(4, 15\) was expected"),
        ("force", (15, 4), "axes swapped"),
        ("force", (4, 3, 5), "axes swapped"),
        ("energy", (3,), "3 frames, but coord.npy beside it has 4"),
        ("energy", (), "1 frames, but coord.npy beside it has 4"),
        ("energy", (4, 5), "5 values per frame, but 1 were expected.*per atom"),
        ("atom_ener", (4, 2), r"2 values per frame.*5 atoms"),
        ("atomic_dipole", (4, 12), r"12 values per frame.*15 expected"),
        ("virial", (4, 6), "6 values per frame, but 9 were expected"),
        ("box", (1, 9), "1 frames, but coord.npy beside it has 4"),
        ("hessian", (4, 15), "15 values per frame.*225 expected"),
        ("fparam", (8, 2), "8 frames, but coord.npy beside it has 4"),
        ("gap", (8,), "8 frames, but coord.npy beside it has 4"),
        ("coord", (4, 12), r"12 values per frame, but type.raw lists 5 atoms \(15 expected\)"),
        ("real_atom_types", (4, 4), "4 values per frame, but type.raw lists 5 atoms"),
    ],
)
def test_a_wrong_shape_is_refused_at_open(system, key, shape, message):
    saved(system / f"set.000/{key}.npy", np.zeros(shape))
    with pytest.raises(ff.DataError, match=f"s/set.000/{key}.npy has .*{message}"):
        ff.open_deepmd(system)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("type.raw", "", "is empty"),
        ("type.raw", "0 1 1 0 2", "type 2, but type_map.raw names only 2.*start at 1"),
        ("type.raw", "0 1 1 0 -1", "type -1, but types are whole numbers"),
        ("type.raw", "0 1 1 0 1.9", "type 1.9, but types are whole numbers"),
        ("type.raw", "0 1 1 0 nan", "type nan"),
        ("type.raw", "O H H O H", "Names belong in type_map.raw"),
        ("type.raw", "0,0\n1,0\n1,0\n", "decimal comma"),
        ("type_map.raw", "# none", "is empty"),
        ("type_map.raw", "O\1H", "is not text"),
        ("set.000/coord.npy", "", "is empty"),
        ("set.000/box.npy", "1 2 3", "is not an .npy file"),
    ],
)
def test_a_bad_file_is_named(system, name, content, message):
    (system / name).write_text(content)
    with pytest.raises(ff.DataError, match=f"s/{name} .*{message}"):
        ff.open_deepmd(system)


@pytest.mark.parametrize("text", ["1 O\n2 H", "O 15.999\nH 1.008", "2\nO\nH", "id name\n0 O\n1 H"])
def test_a_map_with_numbers_that_are_not_types(system, text):
    (system / "type_map.raw").write_text(text)
    with pytest.raises(
        ff.DataError, match="s/type_map.raw mixes names and numbers.*only the names"
    ):
        ff.open_deepmd(system)


@pytest.mark.parametrize(
    "options", [{"ndof": 2**40}, {"ndof": 2, "repeat": 2**40, "default": [1, 2]}]
)
def test_an_absurd_label(system, options):
    with pytest.raises(ff.DataError, match=r"label 'x' .*the limit is 2\*\*36"):
        ff.open_deepmd(system, fields=[ff.Label("x", **options)])


@pytest.mark.parametrize("address", ["other", "s/set.001", "s/set.000/force.npy"])
def test_a_broken_link_in_hdf5_is_not_passed_over(system, tmp_path, address):
    with h5py.File(path := to_hdf5(tmp_path, tmp_path / "data.h5"), "a") as file:
        file[address] = h5py.ExternalLink("gone.h5", "/")
    with pytest.raises(FileNotFoundError, match=f"data.h5#/{address} links .*gone.h5"):
        ff.open_deepmd(path)


def test_an_unknown_element(system):
    with pytest.raises(
        ff.DataError, match=r"s/type_map.raw names H, which the type map \['O', 'C'\]"
    ):
        ff.open_deepmd(system, type_map=["O", "C"])


def test_unnamed_types_must_fit_the_given_map(system):
    (system / "type_map.raw").unlink()
    with pytest.raises(
        ff.DataError, match="type.raw has the type 1, but the type map names only 1"
    ):
        ff.open_deepmd(system, type_map=["O"])


@pytest.mark.slow
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("bad", [2, -2])
def test_a_mixed_type_outside_the_map(executor, system, tmp_path, bad, compressed):
    types = np.zeros((4, 5), ">i2")
    types[3, 1:3] = -1, bad
    saved(system / "set.000/real_atom_types.npy", types)
    path = to_hdf5(system, tmp_path / "s.h5", compression="gzip") if compressed else system
    dataset = ff.open_deepmd(path, type_map=["C", "H", "N", "O"])
    message = rf"frame 3 .*real_atom_types.npy\) has the atom type {bad}, .* 2 names.*start at 1"
    with pytest.raises(ff.DataError, match=message):
        load(dataset, **executor)
    with pytest.raises(ff.DataError, match="frame 3 .* 2 names"):
        load(dataset, resident=True, **executor)


@pytest.mark.parametrize(
    ("key", "message"), [("coord", "every set needs"), ("box", "add an empty file called nopbc")]
)
def test_a_missing_structure_file(system, key, message):
    (system / f"set.000/{key}.npy").unlink()
    with pytest.raises(ff.DataError, match=f"set.000 has no {key}.npy.*{message}"):
        ff.open_deepmd(system)


def test_a_missing_mandatory_label(system):
    with pytest.raises(ff.DataError, match="set.000 has no fparam.npy, which is mandatory. Check"):
        ff.open_deepmd(system, fields=[ff.Label("fparam", 2, must=True)])


def test_a_misspelt_label(system):
    with pytest.raises(ff.DataError, match="forces.npy.*Did you mean 'force'"):
        ff.open_deepmd(system, fields=["forces"])


def test_a_selection_that_two_types_explain(tmp_path):
    write_system(tmp_path / "s", [0, 1], atomic_dipole=3)
    with pytest.raises(ff.DataError, match=r"could be the types \[0\] or \[1\]"):
        ff.open_deepmd(tmp_path)


def test_what_mixed_systems_cannot_do(tmp_path):
    write_system(tmp_path / "s", [0, 0], (1, 1), d=2)
    saved(tmp_path / "s/set.001/real_atom_types.npy", np.array([[0, 1]]))
    with pytest.raises(
        ff.DataError, match="set.001 has real_atom_types.npy, but .*set.000 does not"
    ):
        ff.open_deepmd(tmp_path)
    saved(tmp_path / "s/set.000/real_atom_types.npy", np.array([[0, 1]]))
    with pytest.raises(ff.DataError, match="of mixed type but has no type_map.raw"):
        ff.open_deepmd(tmp_path)
    label = ff.Label("d", 1, atomic=True, type_sel=[0])
    with pytest.raises(ff.DataError, match="d.npy is of mixed type.*output_natoms_for_type_sel"):
        ff.open_deepmd(tmp_path, type_map=["O", "H"], fields=[label])


def test_paths_without_systems(system, tmp_path):
    with pytest.raises(FileNotFoundError):
        ff.open_deepmd(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="has no group /t. It has: s"):
        ff.open_deepmd(f"{to_hdf5(tmp_path, tmp_path / 'data.h5')}#t")
    with pytest.raises(ff.DataError, match="set.000 holds no DeePMD system"):
        ff.open_deepmd([system, system / "set.000"])
    (system / "set.000/data.mdb").touch()
    with pytest.raises(ff.DataError, match="It is an LMDB database"):
        ff.open_deepmd(system / "set.000")
    (system / "set.000").rename(system / "other")
    with pytest.raises(ff.DataError, match=r"has type.raw but no set.\* directory"):
        ff.open_deepmd(system)
