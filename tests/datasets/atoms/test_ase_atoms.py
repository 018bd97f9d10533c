"""A list of `ase.Atoms` in place of a file."""

import pickle
import stat

import numpy as np
import pytest

import framefeed as ff
from framefeed.datasets.atoms.parse_cache import list_entries
from tests.datasets.atoms.test_ase_labels import atom, firsts, labels
from tests.datasets.atoms.test_labels import packed
from tests.datasets.atoms.test_records import structures, written_by_ase
from tests.support import assert_same, load

pytestmark = pytest.mark.extras


def assert_same_batch(batch, wanted):
    assert list(batch) == list(wanted)
    for key, tensor in wanted.items():
        assert_same(batch[key], tensor)


def test_a_list_gives_what_its_trajectory_does(tmp_path):
    frames = list(structures(40))
    frames[1].info |= {"pair": (1, 2), "deep": {1: np.float32(0.5)}, "name": np.str_("x")}
    path = written_by_ase(tmp_path / "a.traj", frames)
    dataset = pickle.loads(pickle.dumps(ff.open_atoms(frames)))
    assert_same_batch(load(dataset, collate="pack"), packed(path))
    for key in "origin", "name":
        assert dataset.metadata(key).tolist() == ff.open_atoms(path).metadata(key).tolist()


@pytest.mark.parametrize("name", ["neb.traj", "boron_ref_keys.xyz", "water_two_forces.xyz"])
def test_what_ase_reads_of_a_real_file_gives_the_files_fields(real_data, name):
    import ase.io

    path = real_data / "more-atoms" / name
    assert_same_batch(packed(ase.io.read(path, ":")), packed(path))


def test_atoms_may_come_alone_in_any_iterable_or_among_paths(tmp_path):
    path = written_by_ase(tmp_path / "a.traj", [atom(3)])
    for given in atom(1), (atom(1),), iter([atom(1)]), [[atom(1)]]:
        assert ff.open_atoms(given).read("energy").tolist() == [1]
    mixed = ff.open([atom(1), atom(2), path, atom(4)], fields=["energy"])
    assert mixed.read("energy").tolist() == [1, 2, 3, 4] and len(mixed.parts) == 3
    with pytest.raises(TypeError, match="takes paths and ase.Atoms, not None"):
        ff.open_atoms([atom(1), None])


def test_an_edited_list_gets_another_entry_which_only_its_owner_can_read(tmp_path):
    frames = [atom(1, name="a"), atom(2)]
    first = ff.open_atoms(frames, cache=tmp_path)
    ff.open_atoms([atom(1, name="a"), atom(2)], cache=tmp_path)
    (entry,) = list_entries(tmp_path)
    assert stat.S_IMODE(entry.folder.stat().st_mode) == 0o700 and not entry.is_stale()
    frames[1].calc.results["forces"][0, 0] = 7
    assert firsts(packed(frames, cache=tmp_path), "forces") == [1, 7]
    frames[0].info["name"] = "b"
    assert ff.open_atoms(frames, cache=tmp_path).metadata("name")[0] == "b"
    assert first.read("forces")[:, 0, 0].tolist() == [1, 2]


def test_a_calculator_is_never_run_and_its_results_go_only_to_their_own_atoms():
    from ase import Atoms
    from ase.calculators.emt import EMT

    shared = EMT()
    frames = [Atoms("H2", [[0, 0, 0], [0, 0, z]], calculator=shared) for z in (0.7, 0.8, 0.9)]
    assert "energy" not in packed(frames) and not shared.results
    energy = frames[1].get_potential_energy()
    batch = packed(frames)
    assert batch["energy"].tolist() == [0, energy, 0] and shared.results["energy"] == energy
    assert batch["energy_mask"].tolist() == [False, True, False]


def test_a_result_in_info_is_a_text_value_under_its_own_name():
    assert ff.open_atoms(atom(magmom=2)).metadata("magmom").tolist() == ["2"]


def test_arrays_are_per_atom_and_rivals_of_a_calculators():
    frames = [atom(1), atom(other=object())]
    for atoms in frames:
        atoms.arrays |= {
            "forces": labels(8)["forces"],
            "energy": np.ones(1),
            "tag": np.array(["a"]),
        }
    batch = packed(frames)
    assert (firsts(batch, "forces"), firsts(batch, "arrays.forces")) == ([1, 0], [8, 8])
    assert batch["atom_energy"].tolist() == [1, 1] and not {"tag", "other"} & batch.keys()
    assert firsts(packed(frames[1:]), "forces") == [8]
    frames[1].arrays["forces"] = np.ones((2, 3))
    with pytest.raises(ff.DataError, match="ase.Atoms .* in frame 1: .*6 values, for 1 atoms"):
        ff.open_atoms(frames)


@pytest.mark.parametrize("suffix", [None, ".db", ".traj"])
@pytest.mark.parametrize(("key", "shape"), [("dipole", 3), ("free_energy", ()), ("magmom", ())])
def test_all_of_a_calculators_results_have_one_rule_for_rivals(tmp_path, suffix, key, shape):
    def opened(*frames, **options):
        path = suffix and written_by_ase(
            tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}", frames
        )
        return packed(path or frames, **options)

    both, own, calculated = (atom(1, **{key: np.full(shape, x)[()]}) for x in (9.0, 8.0, 0.0))
    both.calc.results[key] = calculated.calc.results[key] = np.full(shape, 2.0)[()]
    calculated.info = {}
    batch = opened(both, own)
    assert firsts(batch, key) == [2, 0] and batch[f"{key}_mask"].tolist() == [True, False]
    assert firsts(batch, f"{'data' if suffix == '.db' else 'info'}.{key}") == [9, 8]
    assert firsts(opened(calculated, own), key) == [2, 8]
    assert firsts(opened(calculated, own, rename={key: "y"}), "y") == [2, 8]
