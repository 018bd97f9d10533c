"""One field for fixed atoms, however a file marks them."""

import numpy as np
import pytest
import torch

import framefeed as ff
from tests.datasets.atoms.test_labels import packed
from tests.datasets.atoms.test_records import written_by_ase


def xyz(path, *frames):
    """Each frame is a further column's declaration, and its words for each atom."""
    with path.open("w") as file:
        for column, words in frames:
            print(len(words), f"Properties=species:S:1:pos:R:3{column}", sep="\n", file=file)
            file.writelines(f"H 0 0 0 {word}\n" for word in words)
    return path


def fixed_of(batch):
    assert batch["fixed"].dtype == torch.bool and "fixed_mask" not in batch
    return batch["fixed"].tolist()


FREE = "", ["", ""]
MARKED = [
    (":move_mask:L:1", ["F", "T", "T"]),
    (":move_mask:L:3", ["F F F", "F T F", "T T T"]),
    (":fixed:I:1", ["1", "0", "0"]),
    (":fixed:R:1", ["1.0", "0.0", "0.0"]),
    (":fixed:L:3", ["T T T", "T F T", "F F F"]),
    (" fixed='T F F'", ["", "", ""]),
]


@pytest.mark.parametrize("frame", MARKED)
def test_frames_and_files_that_mark_no_atoms_have_none_fixed(tmp_path, frame):
    marked, free = xyz(tmp_path / "a.xyz", FREE, frame), xyz(tmp_path / "b.xyz", FREE)
    wanted = [False, False, True, False, False, False, False]
    assert fixed_of(packed([marked, free])) == wanted
    joined = ff.concat([ff.open_atoms(marked), ff.open_atoms(free)])
    assert joined.read("fixed").tolist() == wanted and "fixed_mask" not in joined.fields
    assert packed(marked, rename={"fixed": "frozen"})["frozen"].tolist() == wanted[:5]


def test_one_file_may_mark_them_in_several_ways(tmp_path):
    both = ":fixed:L:1:move_mask:L:1", ["T T", "F F", "F T"]
    batch = packed(xyz(tmp_path / "a.xyz", *MARKED[:5], both))
    assert fixed_of(batch) == [True, False, False] * 5 + [True, True, False]


def test_the_field_can_be_asked_for_or_left_out(tmp_path):
    free = xyz(tmp_path / "a.xyz", FREE)
    assert "fixed" not in packed(free)
    assert fixed_of(packed(free, fields=["fixed"])) == [False, False]
    assert "fixed" not in packed(xyz(tmp_path / "b.xyz", MARKED[0]), fields=[])


def test_another_key_of_that_name_gives_way_only_to_fixed_atoms(tmp_path):
    flag = xyz(tmp_path / "a.xyz", (' fixed=T constraints="[{none"', ["", ""]))
    assert packed(flag)["fixed"].tolist() == [True]
    batch = packed([flag, xyz(tmp_path / "b.xyz", MARKED[0])])
    assert fixed_of(batch) == [False, False, True, False, False] and batch["file_fixed"][0]


@pytest.mark.extras
@pytest.mark.parametrize("suffix", [None, ".traj", ".db", ".aselmdb", ".extxyz"])
def test_ases_constraints_fix_the_atoms_that_they_hold_in_every_direction(tmp_path, suffix):
    import ase.io
    from ase.constraints import FixAtoms, FixCartesian, FixedPlane, FixScaled

    cases = [
        ([FixAtoms([-1]), FixAtoms([0])], [1, 0, 1]),
        ([], [0, 0, 0]),
        ([FixAtoms([]), FixedPlane(0, [0, 0, 1])], [0, 0, 0]),
        ([FixCartesian([0, 1], [1, 1, 0]), FixCartesian(1, [0, 0, 1]), FixCartesian(2)], [0, 1, 1]),
        ([FixCartesian(0, [1, 1, 0]), FixScaled(0, [0, 0, 1])], [0, 0, 0]),
        ([FixScaled(1)], [0, suffix != ".extxyz", 0]),  # ASE does not write this one to XYZ.
    ]
    source = frames = [ase.Atoms("H3", cell=[3, 3, 3], constraint=given) for given, _ in cases]
    if suffix == ".extxyz":
        ase.io.write(source := tmp_path / "a.extxyz", frames)
    elif suffix:
        source = written_by_ase(tmp_path / f"a{suffix}", frames)
    assert fixed_of(packed(source)) == [flag for _, flags in cases for flag in flags]


@pytest.mark.extras
def test_a_constraint_on_an_atom_that_is_not_there_is_refused():
    import ase
    from ase.constraints import FixAtoms

    with pytest.raises(ff.DataError, match="the constraints of frame 1"):
        ff.open_atoms([ase.Atoms("H"), ase.Atoms("H", constraint=FixAtoms([1]))])


@pytest.mark.extras
@pytest.mark.parametrize("name", ["neb.traj", "oxides.db"])
def test_real_files_fix_the_atoms_that_ase_does(real_data, name):
    import ase.io

    path, wanted = real_data / "more-atoms" / name, []
    for atoms in ase.io.read(path, ":"):
        held = [index for constraint in atoms.constraints for index in constraint.index]
        wanted += np.isin(range(len(atoms)), held).tolist()
    assert fixed_of(packed(path, fields=["fixed"])) == wanted
