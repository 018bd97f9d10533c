"""The output of VASP, LAMMPS and Quantum ESPRESSO: right, or refused."""

import bz2
import gzip
import lzma
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from framefeed.datasets.atoms.parse_cache import list_entries
from tests.datasets.atoms import outputs
from tests.datasets.atoms.outputs import CELL, FIXED, dump, espresso, outcar, poscar, vasprun
from tests.datasets.atoms.test_labels import packed
from tests.storage.distant import installed
from tests.support import write_system

pytestmark = pytest.mark.extras
TEXTS = {
    "OUTCAR": outcar(),
    "vasprun.xml": vasprun(),
    "md.lammpstrj": dump(element="O H H"),
    "relax.pwo": espresso(),
}
KILOBAR, BOHR, RYDBERG = 1 / 1602.176634, 0.5291772, 13.605692


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def assert_steps(batch, length=1, **units):
    """The batch has the first two steps of `outputs`, with each label in its unit."""
    assert batch["atomic_numbers"].tolist() == [8, 1, 1] * 2
    for key, unit in {"positions": length, **units}.items():
        wanted = np.array([getattr(outputs, key)(step) * unit for step in (0, 1)])
        np.testing.assert_allclose(batch[key].reshape(2, 3, 3), wanted, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(batch["cell"][0], CELL * length, rtol=1e-6)


@pytest.mark.parametrize("name", ["OUTCAR", "vasprun.xml"])
def test_vasp_gives_both_energies_whole_forces_and_ases_stress(tmp_path, name):
    written(tmp_path / "POSCAR", poscar())
    batch = packed(written(tmp_path / name, TEXTS[name]))
    assert_steps(batch, forces=1, stress=-KILOBAR)
    assert (batch["energy"].tolist(), batch["free_energy"].tolist()) == ([-9.5, -10.5], [-10, -11])
    assert batch["fixed"].tolist() == FIXED * 2 and batch["pbc"].all()


@pytest.mark.parametrize("name", ["OUTCAR_example_1", "vasprun_pstress.xml", "vasprun_dfpt.xml"])
def test_vasps_own_files_equal_ases_reading(name):
    import ase.io

    path = Path(ase.__file__).parent / "test/testdata/vasp" / name
    atoms, frame = ase.io.read(path), ff.open(path)[0]
    wanted = atoms.calc.results | {"positions": atoms.positions, "cell": atoms.cell.array}
    wanted |= {"stress": atoms.get_stress(voigt=False), "atomic_numbers": atoms.numbers}
    for key, value in wanted.items():
        np.testing.assert_array_equal(frame[key], value, key)


def test_an_outcars_entry_follows_the_file_that_fixes_its_atoms(tmp_path):
    path = written(tmp_path / "OUTCAR", outcar(1))
    assert "fixed" not in packed(path)
    written(tmp_path / "POSCAR", poscar())
    written(tmp_path / "CONTCAR", "")
    assert packed(path)["fixed"].tolist() == FIXED
    written(tmp_path / "CONTCAR", poscar(["T T T", "f f f", "T T T"]))
    assert packed(path)["fixed"].tolist() == [False, True, False]
    entries = [entry for entry in list_entries() if entry.source == str(path)]
    assert sorted(entry.is_stale() for entry in entries) == [False, True, True]
    (tmp_path / "OUTCAR.first.gz").write_bytes(gzip.compress(outcar(1).encode()))
    (tmp_path / "POSCAR.first.gz").write_bytes(gzip.compress(poscar().encode()))
    assert packed(tmp_path / "OUTCAR.first.gz")["fixed"].tolist() == FIXED
    for text, message in (poscar(["F F F"] * 4), "has 4 atoms"), (poscar()[:-5], "three of T or F"):
        written(tmp_path / "CONTCAR", text)
        with pytest.raises(ff.DataError, match=f"CONTCAR beside .*OUTCAR.*{message}"):
            ff.open_atoms(path)


def test_joined_outcars_each_have_their_own_elements(tmp_path):
    path = written(tmp_path / "OUTCAR", outcar(1) + outcar(1, ("S", "Li_sv")))
    assert packed(path)["atomic_numbers"].tolist() == [8, 1, 1, 16, 3, 3]


def test_joined_vaspruns_each_have_their_own_elements(tmp_path):
    first, second = TEXTS["vasprun.xml"], TEXTS["vasprun.xml"].replace("<c>O </c>", "<c>S </c>")
    path = written(tmp_path / "all.xml", first + second)
    assert packed(path)["atomic_numbers"].tolist() == [8, 1, 1] * 2 + [16, 1, 1] * 2
    with pytest.raises(ff.DataError, match="cut short"):
        ff.open_atoms(written(path, first[: first.rindex("</calculation>")] + second))


@pytest.mark.parametrize("name", ["dump.xyz", "md.traj", "dump.xyz.gz"])
def test_a_dump_may_have_the_suffix_of_another_format(tmp_path, name):
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "wt") as file:
        file.write(dump())
    assert_steps(packed(tmp_path / name, lammps_elements=["O", "H"]))
    assert len(ff.open(tmp_path, lammps_elements=["O", "H"])) == 2


def test_a_dumps_types_may_be_labels_which_name_no_element(tmp_path):
    assert_steps(packed(written(tmp_path / "a.dump", dump(type="OW HW HW", element="O H H"))))
    for columns in {}, {"element": "C C C"}:
        with pytest.raises(ff.DataError, match="element, or type as numbers"):
            ff.open_atoms(written(tmp_path / "b.dump", dump(type="OW HW HW", **columns)))


def test_a_search_finds_outputs_by_their_content_and_takes_each_run_once(tmp_path):
    for folder in "a", "b":
        written(tmp_path / folder / "OUTCAR", outcar())
        written(tmp_path / folder / "POSCAR", poscar())
    written(tmp_path / "a/vasprun.xml", vasprun())
    written(tmp_path / "a/OUTCAR.old", outcar())
    written(tmp_path / "c/job.log", f"a launcher's warning\n{espresso()}")
    written(tmp_path / "c/dump.0", TEXTS["md.lammpstrj"])
    written(tmp_path / "c/bonds.dump", "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ENTRIES\n0\n")
    written(tmp_path / "c/data.xml", "<notes/>")
    written(tmp_path / "c/notes", "BZ is no bzip2")
    wanted = ["a/OUTCAR.old", "a/vasprun.xml", "b/OUTCAR", "c/dump.0", "c/job.log"]
    assert [part.name for part in ff.open(tmp_path).parts] == [f"{tmp_path}/{n}" for n in wanted]
    assert len(ff.open(tmp_path / "*/OUTCAR")) == len(ff.open_atoms(tmp_path / "a/[Ov]*")) == 4


@pytest.mark.parametrize("name", TEXTS)
def test_compressed_output_gives_the_same_frames(tmp_path, name):
    for suffix, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        path = tmp_path / f"any@1{suffix}"
        path.write_bytes(module.compress(TEXTS[name].replace("\n", "\r\n").encode("utf-8-sig")))
        assert_steps(packed(path), BOHR if name == "relax.pwo" else 1)
        path.write_bytes(path.read_bytes()[:-5])
        with pytest.raises(ff.DataError, match=f"1{suffix} is cut short"):
            ff.open(tmp_path)
        path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXTS)
def test_output_that_is_cut_anywhere_gives_right_values_or_is_refused(tmp_path, name):
    text = TEXTS[name]
    whole = ff.open_atoms(written(tmp_path / name, text))
    for end in range(0, len(text), 23):
        try:
            cut = ff.open_atoms(written(tmp_path / str(end) / name, text[:end]))
        except ff.DataError as error:
            assert name in str(error)
            continue
        for frame in range(len(cut)):
            assert all((value == whole[frame][key]).all() for key, value in cut[frame].items())


@pytest.mark.parametrize("name", ["OUTCAR", "md.lammpstrj", "relax.pwo"])
def test_a_run_that_stops_inside_a_step_is_refused_with_the_lines_to_delete(tmp_path, name):
    text = TEXTS[name][: TEXTS[name].rindex(f"{outputs.forces(1)[1, 0]:.8f}") + 4]
    with pytest.raises(ff.DataError, match=f"{name} is cut short.*sed") as caught:
        ff.open_atoms(written(tmp_path / name, text))
    first = int(re.search(r"sed (\d+)", str(caught.value))[1])
    kept = "".join(text.splitlines(keepends=True)[: first - 1])
    assert len(ff.open_atoms(written(tmp_path / name, kept))) == 1


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("OUTCAR", "in kB     2.00000", "in kB ***********", r"stress '\*+ .* in step 2"),
        ("OUTCAR", "  FREE ENERGIE", "  ML FREE ENERGIE", "machine-learned"),
        ("OUTCAR", "POSITION  ", "", "no positions and forces in step 1.*vasprun.xml"),
        ("OUTCAR", "-0.87500000", "***********", "damaged in step 2"),
        ("vasprun.xml", "</calculation>\n</modeling>", "", "cut short or damaged"),
        ("vasprun.xml", "<v> -0.87500000  -0.75000000  -0.62500000</v>", "", "2 rows of forces"),
        ("vasprun.xml", "<c>O </c>", "<c>X </c>", "element X"),
        ("md.lammpstrj", " pp pp ff", "", "which axes are periodic"),
        ("md.lammpstrj", " -0.87500000", "", "need 27 values, but there are 26"),
        ("md.lammpstrj", "ATOMS\n3", "ATOMS\n2", "in line 12, where the ITEM: TIMESTEP"),
        ("relax.pwo", "  -0.87500000", "*************", r"damaged in lines \d+"),
    ],
)
def test_damage_that_ase_would_pass_over_is_refused(tmp_path, name, old, new, message):
    with pytest.raises(ff.DataError, match=f"{name}.*{message}"):
        ff.open_atoms(written(tmp_path / name, TEXTS[name].replace(old, new)))


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("content", [b"", b"\x80\x04cos\nsystem\n."])
def test_a_search_refuses_other_content_under_a_usual_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ff.DataError, match=name):
        ff.open_atoms(tmp_path)


def test_a_dump_is_sorted_by_id_keeps_its_units_and_has_no_energy(tmp_path):
    columns = {"element": "O H H", "vx": "1 2 3", "vy": "0 0 0", "vz": "0 0 0", "c_pe": "4 5 6"}
    columns["typelabel"] = "OW HW HW"
    path = written(tmp_path / "real.dump", dump(units="real", **columns))
    batch = packed(path)
    assert_steps(batch, forces=1)
    assert batch["pbc"][0].tolist() == [True, True, False] and "energy" not in batch
    assert (batch["c_pe"].tolist(), batch["timestep"].tolist()) == ([4, 5, 6] * 2, [0, 10])
    np.testing.assert_allclose(batch["velocities"][:3, 0], [1, 2, 3])
    with pytest.raises(ff.DataError, match="is in Å, kcal/mol, but .*OUTCAR is in Å, eV"):
        ff.open_atoms([path, written(tmp_path / "OUTCAR", outcar())])
    with pytest.raises(ff.DataError, match="from the units real to metal"):
        ff.open_atoms(written(path, path.read_text() + dump(units="metal", **columns)))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "names no elements"),
        ({"element": "C C C"}, "names every type C"),
        ({"element": "OW HW HW"}, "names its atoms HW, OW"),
        ({"mass": "14.027 1.008 1.008"}, "the mass 14.027 tells none"),
    ],
)
def test_a_dumps_elements_are_never_guessed(tmp_path, columns, message):
    path = written(tmp_path / "md.dump", dump(**columns))
    with pytest.raises(ff.DataError, match=f"{message}.*lammps_elements="):
        ff.open_atoms(path)
    assert_steps(packed(path, lammps_elements=["O", "H"]))
    assert ff.open(path, lammps_elements=["S", "F"])[0]["atomic_numbers"].tolist() == [16, 9, 9]
    assert not any(entry.is_stale() for entry in list_entries() if entry.source == str(path))
    with pytest.raises(ff.DataError, match="type 2, but lammps_elements names only"):
        ff.open_atoms(path, lammps_elements=["O"])


def test_a_dumps_standard_masses_name_its_elements(tmp_path):
    assert_steps(packed(written(tmp_path / "md.dump", dump(mass="15.9994 1.00794 1.008"))))
    for elements, error in ("OH", TypeError), (["O", "Hx"], ValueError):
        with pytest.raises(error, match="lammps_elements"):
            ff.open_atoms(tmp_path / "md.dump", lammps_elements=elements)


@pytest.mark.parametrize("hybrid", [False, True])
def test_espresso_gives_converged_results_and_fixed_atoms_in_every_step(tmp_path, hybrid):
    batch = packed(written(tmp_path / "a.out", espresso(hybrid=hybrid)))
    assert_steps(batch, BOHR, forces=RYDBERG / BOHR, stress=-RYDBERG / BOHR**3)
    np.testing.assert_allclose(batch["energy"], np.array([-10, -11]) * RYDBERG, rtol=1e-6)
    np.testing.assert_allclose(batch["cell"][1], 1.1 * CELL * BOHR, rtol=1e-6)
    assert (batch["magmoms"].tolist(), batch["fixed"].tolist()) == ([0] * 3 + [1] * 3, FIXED * 2)


def test_espressos_unconverged_results_are_no_labels(tmp_path):
    failed = re.sub(r"(?s)! +total energy += +-11.*", "JOB DONE.\n", espresso())
    batch = packed(written(tmp_path / "a.out", failed))
    assert batch["energy_mask"].tolist() == batch["magmoms_mask"].tolist() == [True, False]
    stopped = re.sub(r"(?s)!!.*", "JOB DONE.\n", espresso(hybrid=True))
    with pytest.raises(ff.DataError, match="does not end"):
        ff.open_atoms(written(tmp_path / "b.out", stopped))


def test_a_restarts_first_results_do_not_get_the_inputs_structure(tmp_path):
    note = "     Atomic positions from file used, from input discarded\n     Self-consistent"
    path = written(
        tmp_path / "a.out", espresso(1) + espresso().replace("     Self-consistent", note, 1)
    )
    for _ in "parsed", "cached":
        with pytest.warns(UserWarning, match="a.out restarts in line .* is left out"):
            assert_steps(packed(path), BOHR, forces=RYDBERG / BOHR)


def test_an_outcar_in_a_bucket_is_fetched_with_its_poscar(monkeypatch):
    store = installed(monkeypatch.setitem)
    store.update({"far://bucket/run/OUTCAR.gz": gzip.compress(outcar().encode())})
    store.update({"far://bucket/run/POSCAR": poscar().encode()})
    assert packed("far://bucket/run")["fixed"].tolist() == FIXED * 2


def test_output_beside_deepmds_systems_is_left_to_open_atoms(tmp_path):
    write_system(tmp_path / "water", [0, 1, 1], type_map=["O", "H"])
    written(tmp_path / "OUTCAR", outcar())
    assert (len(ff.open(tmp_path)), len(ff.open_atoms(tmp_path))) == (3, 5)


def test_a_dump_may_lack_its_last_line_end_only_if_its_decimals_are_fixed(tmp_path):
    assert_steps(packed(written(tmp_path / "a.dump", TEXTS["md.lammpstrj"][:-1])), forces=1)
    with pytest.raises(ff.DataError, match="cut short"):
        ff.open_atoms(written(tmp_path / "b.dump", TEXTS["md.lammpstrj"][:-2]))


def test_only_parsing_needs_ase(tmp_path, monkeypatch):
    ff.open_atoms(written(tmp_path / "a/OUTCAR", outcar()))
    monkeypatch.setitem(sys.modules, "ase.io", None)
    assert len(ff.open_atoms(tmp_path / "a/OUTCAR")) == 2
    with pytest.raises(ImportError, match="needs ase, .*pip install ase"):
        ff.open_atoms(written(tmp_path / "b/OUTCAR", outcar()))
