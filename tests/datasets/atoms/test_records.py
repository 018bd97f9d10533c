"""The readers of ASE's databases and trajectories and of DeePMD's LMDB, at the seam of tables."""

import base64
import json
import os
import pickle
import shutil
import sqlite3
import struct
import zlib
from contextlib import closing

import numpy as np
import pytest

import framefeed as ff
from framefeed.datasets.atoms.registry import FORMATS, detect_format
from support.lmdb_files import aselmdb, deepmd, written_lmdb

ASE_FILES = ["10_mptraj_systems.db", "schnetpack_qm9.db", "HeAlO.traj", "alexandria.aselmdb"]


def frames_of(path):
    """Return a dict of values for each frame in the tables of a file's reader."""
    frames, done = [], 0
    for table in FORMATS[detect_format(str(path))].tables(str(path), path.name, 2):
        assert done < table.progress <= 1
        done, found = table.progress, [{} for _ in table.counts]
        for key, members, data, per_atom in table.values:
            assert data.dtype in (np.float64, np.int64, np.bool_)
            rows = np.split(data, np.cumsum(table.counts[members])[:-1]) if per_atom else data
            key = "free_energy" if key == "data.free_energy" else key  # QM9's, with no rival.
            for frame, row in zip(members, rows, strict=True):
                assert key not in found[frame]
                found[frame][key] = row
        for key, texts in table.texts.items():
            for frame, text in texts.items():
                found[frame][key] = text
        frames += found
    return frames


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            assert np.shape(ours[key]) == np.shape(value), key
            np.testing.assert_array_equal(ours[key], value, err_msg=key)


def read_by_ase(path):
    """Return a dict of values for each frame, as ASE reads them."""
    import ase.db
    import ase.io

    if path.suffix == ".traj":
        pairs = [(atoms, atoms.info) for atoms in ase.io.read(path, ":")]
    else:
        options = {"readonly": True} if path.suffix == ".aselmdb" else {}
        database = ase.db.connect(path, use_lock_file=False, **options)
        pairs = [(row.toatoms(), row.key_value_pairs | row.data) for row in database.select()]
    return [values_of(atoms) | info for atoms, info in pairs]


def values_of(atoms):
    values = {"cell": atoms.cell.array, "pbc": atoms.pbc, **atoms.arrays}
    values["atomic_numbers"] = values.pop("numbers")
    return values | (atoms.calc.results if atoms.calc else {})


def structures(count):
    """Frames that differ in size, periodicity, labels and the types of their values."""
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator

    random = np.random.default_rng(0)
    for i in range(count):
        n = 3 if i < 3 else int(random.integers(1, 40))
        atoms = Atoms([8, 1, 1] if i < 3 else random.integers(1, 119, n), random.random((n, 3)))
        if i % 4 == 3:
            atoms.cell, atoms.pbc = random.normal(size=(3, 3)), random.random(3) < 0.5
            atoms.set_tags(random.integers(-3, 3, n))
            atoms.set_momenta(random.random((n, 3)))
            atoms.set_masses(random.random(n))
            atoms.set_initial_charges(random.random(n))
            atoms.set_initial_magnetic_moments(random.random(n))
        labels = {"energy": random.normal() * 1e5, "forces": random.normal(size=(n, 3)) * 1e-7}
        labels |= {"stress": random.random(6), "magmoms": random.random(n), "magmom": 0.5}
        labels |= {"charges": random.random(n), "dipole": random.random(3)}
        kept = {key: value for key, value in labels.items() if random.random() < 0.7}
        atoms.calc = SinglePointCalculator(atoms, **kept) if i % 7 else None
        atoms.info = {"step": i if i % 2 else i / 2, "origin": f"café {i}", "good": i % 3 == 0}
        atoms.info |= {"gap": np.inf if i % 5 else np.nan, "bonds": random.integers(9, size=(n, 2))}
        atoms.info["single"] = random.random(2).astype(np.float32)
        yield atoms


def written_by_ase(path, frames):
    import ase.db
    import ase.io

    if path.suffix == ".traj":
        ase.io.write(path, list(frames))
        return path
    with ase.db.connect(path) as database:
        for atoms in frames:
            pairs = {k: v for k, v in atoms.info.items() if k in ("step", "origin", "good")}
            database.write(atoms, pairs, data={k: atoms.info[k] for k in atoms.info.keys() - pairs})
    return path


def copy_of(real_data, name, folder):
    """Copy a real file or folder, and return its path and that of the file with its bytes."""
    source = real_data / "atoms" / name
    copy = shutil.copytree if source.is_dir() else shutil.copyfile
    copy(source, folder / name)
    stored = folder / name / "data.mdb" if source.is_dir() else folder / name
    stored.chmod(0o644)
    return folder / name, stored


@pytest.mark.extras
@pytest.mark.parametrize("name", ASE_FILES)
def test_real_files_equal_ases_reading(name, real_data, tmp_path):
    path, _ = copy_of(real_data, name, tmp_path)
    assert_same(frames_of(path), read_by_ase(path))


@pytest.mark.extras
@pytest.mark.parametrize("suffix", [".db", ".traj", ".aselmdb"])
def test_generated_files_equal_ases_reading(suffix, tmp_path):
    path = written_by_ase(tmp_path / f"odd ?#% name{suffix}", structures(60))
    assert_same(frames_of(path), read_by_ase(path))


@pytest.mark.extras
@pytest.mark.parametrize("suffix", [".db", ".traj", ".aselmdb"])
def test_nested_repeated_and_irregular_values_are_kept(suffix, tmp_path):
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator
    from ase.constraints import FixAtoms

    atoms, spins = Atoms("H2", constraint=FixAtoms([0])), np.arange(6.0).reshape(2, 3)
    atoms.calc = SinglePointCalculator(atoms, energy=1.0, forces=np.ones((2, 3)), magmoms=spins)
    atoms.info = {"energy": 2.0, "cell": "big", "dft": {"gap": 3, "none": None}, "z": 1 + 2j}
    atoms.info |= {"rings": [[1], [2, 3]], "huge": 2**70, "wave": np.array([1j, 2])}
    frame, empty = frames_of(written_by_ase(tmp_path / f"a{suffix}", [atoms, Atoms()]))
    part = "info" if suffix == ".traj" else "data"
    assert "FixAtoms" in frame.pop("constraints")
    expected = values_of(atoms) | {f"{part}.energy": 2.0, f"{part}.cell": "big", "dft.gap": 3}
    expected |= {"z": [1, 2], "rings": "[[1], [2, 3]]", "huge": str(2**70)}
    assert_same([frame, empty], [expected | {"wave": [[0, 1], [2, 0]]}, values_of(Atoms())])


@pytest.mark.extras
def test_deleted_rows_are_left_out(tmp_path):
    import ase.db

    path = written_by_ase(tmp_path / "a.db", structures(9))
    ase.db.connect(path).delete([1, 4, 9])
    assert [frame["origin"][-1] for frame in frames_of(path)] == list("124567")


@pytest.mark.extras
def test_deepmds_lmdb_equals_deepmds_reading_while_that_has_it_open(real_data):
    from deepmd.dpmodel.utils.lmdb_data import LmdbDataReader

    path = real_data / "atoms/water_training.lmdb"
    reader = LmdbDataReader(str(path), ["O", "H"])
    expected = [
        {"positions": frame["coord"], "forces": frame["force"], "energy": frame["energy"][0]}
        | {"cell": frame["box"].reshape(3, 3), "pbc": [True] * 3}
        | {"atomic_numbers": np.array([8, 1])[frame["atype"]]}
        for frame in map(reader.__getitem__, range(len(reader)))
    ]
    assert_same(frames_of(path), expected)


def test_deepmds_virtual_atoms_open_cells_and_fillers(tmp_path):
    flat = np.arange(9, dtype=np.float32)
    base = {"atom_types": np.array([1, -1, 0], np.int32), "coords": flat, "atom_numbs": [1, 1]}
    frames = [
        base | {"cells": 0 * flat, "energies": 1.5, "virials": flat, "fparam": flat[:2]},
        base | {"cells": flat, "forces": flat, "find_force": 0.0, "energies": flat[4:5]},
        base | {"forces": flat.astype(">f8"), "find_force": np.array(1.0)},
    ]
    square = flat.reshape(3, 3)
    atoms = {"atomic_numbers": [1, 0, 8], "positions": square, "cell": 0 * square, "pbc": [0] * 3}
    atoms["is_virtual"] = [False, True, False]
    expected = [
        atoms | {"energy": 1.5, "virial": square, "fparam": [0, 1]},
        atoms | {"energy": 4, "cell": square, "pbc": [1] * 3},
        atoms | {"forces": square},
    ]
    assert_same(frames_of(deepmd(tmp_path / "a.lmdb", frames)), expected)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"type_map": ["O"]}, "frame 0: an atom has type 1"),
        ({"type_map": ["O", "HW"]}, "has HW in its type_map"),
        ({"type_map": None}, "has no type_map"),
        ({"nframes": 2}, "frame 1: the key '000000000001' is missing"),
        ({"frame_idx_fmt": "99999999999d"}, "its metadata"),
    ],
)
def test_deepmd_metadata_that_does_not_fit_is_refused(metadata, message, tmp_path):
    frame = {"atom_types": np.array([1]), "coords": np.zeros(3)}
    with pytest.raises(ff.DataError, match=f"a.lmdb.*{message}"):
        frames_of(deepmd(tmp_path / "a.lmdb", [frame], **metadata))


@pytest.mark.parametrize("options", [{}, {"lib_version": 1}], ids=["0.9", "1.0"])
def test_rows_come_in_the_order_of_their_numbers_across_pages_and_tables(options, tmp_path):
    """Nested lists are how fairchem 1 wrote arrays. Long rows lie on pages of their own."""
    sizes = [900 if i % 500 == 7 else 1 for i in range(2500)]
    rows = [
        {"numbers": [6] * n, "positions": [[i, 0, 0]] * n, "data": {"pad": "x" * 500}}
        for i, n in enumerate(sizes)
    ]
    frames = frames_of(aselmdb(tmp_path / "a.aselmdb", rows, **options))
    assert [len(frame["positions"]) for frame in frames] == sizes
    assert [frame["positions"][-1, 0] for frame in frames] == list(range(2500))


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":"), (" ,  ", " : ")])
def test_arrays_hold_what_pythons_json_reads_from_them(separators, tmp_path):
    bits = np.random.default_rng(0).integers(0, 2**64, 300, np.uint64)
    arrays = {
        "floats": np.append(bits.view(np.float64), [np.nan, np.inf, -np.inf, 5e-324, 0.1]),
        "integers": np.append(bits.view(np.int64), [-(2**63), 2**63 - 1, 0]),
        "zeros": np.zeros((9000, 2)),
        "none": np.zeros((0, 3)),
        "single": np.float32([0.1]),
        "scalar": np.array(2.5),
    }
    data = {
        key: {"__ndarray__": [array.shape, str(array.dtype), array.ravel().tolist()]}
        for key, array in arrays.items()
    }
    texts = {"quoted": json.dumps(data["scalar"]), "listed": json.dumps([[1], "float64", [2.0]])}
    data |= {"quoted": texts["quoted"], "listed": [[1], "float64", [2.0]]}
    rows = [{"numbers": [1], "positions": [[0, 0, 0]], "data": data}] * 2
    atom = {"atomic_numbers": [1], "positions": [[0] * 3], "cell": [[0] * 3] * 3, "pbc": [0] * 3}
    found = frames_of(aselmdb(tmp_path / "a.aselmdb", rows, level=9, separators=separators))
    assert_same(found, [atom | arrays | texts] * 2)


def test_a_row_that_is_not_utf_8_is_refused(tmp_path):
    row = '{"numbers": [1], "positions": [[0, 0, 0]], "unit": "Å"}'.encode("latin-1")
    items = {"1": zlib.compress(row), "nextid": zlib.compress(b"2")}
    with pytest.raises(ff.DataError, match="a.aselmdb .* in row 1: 'utf-8' codec"):
        frames_of(written_lmdb(tmp_path / "a.aselmdb", items, subdir=False))


@pytest.mark.parametrize("transactions", [1, 2])
def test_the_last_transaction_counts(transactions, tmp_path):
    for number in range(1, transactions + 2):
        path = aselmdb(tmp_path / "a.aselmdb", [{"numbers": [number], "positions": [[0, 0, 0]]}])
    assert frames_of(path)[0]["atomic_numbers"] == [number]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": [[0, 0, 0]] * 2}, "row 2: positions has 6 values, for 1 atoms"),
        ({"forces": [[0, 0, 0]] * 2}, "row 2: forces"),
        ({"charges": [0, 0]}, "row 2: charges has 2 values"),
        ({"forces": {"__ndarray__": [[1, 3], "float64", [0, 0]]}}, "row 2: forces has 2 values"),
        ({"x": {"__ndarray__": [[3], "float64", [0, 0]]}}, "row 2: cannot reshape"),
        ({"positions": None}, "row 2: it has no 'positions'"),
        ({"cell": [1, 2]}, "row 2: the cell"),
        ({"numbers": [1.5]}, "row 2: no element has the atomic number 1.5"),
        ({"numbers": ["H"]}, "row 2: the atomic numbers"),
        ({"pbc": [True, None, False]}, "row 2: the pbc"),
        ({"pbc": [1, None, 0]}, "row 2: the pbc"),
        ({"data": {"e": "?", "_shape_e": [1], "_dtype_e": "float32"}}, "row 2"),
        ({"numbers": [119]}, "row 2: no element has the atomic number 119"),
    ],
)
def test_a_row_at_odds_with_itself_is_refused(change, message, tmp_path):
    row = {"numbers": [1], "positions": [[0, 0, 0]]}
    with pytest.raises(ff.DataError, match=f"a.aselmdb.*{message}"):
        frames_of(aselmdb(tmp_path / "a.aselmdb", [row, row | change]))


HYDROGEN = {"numbers": [1], "positions": [[0, 0, 0]]}


def test_null_among_numbers_is_nan(tmp_path):
    rows = [
        {"forces": [[None, 1, 2.5]], "stress": [1] * 6, "data": {"dipole": [None, 0.5, 1]}},
        {"forces": [[None] * 3], "stress": [None] * 6, "data": {"dipole": [None] * 3}},
    ]
    partly, lacking = ff.open_atoms(aselmdb(tmp_path / "a.aselmdb", [HYDROGEN | r for r in rows]))
    np.testing.assert_array_equal(partly["forces"], [[np.nan, 1, 2.5]])
    np.testing.assert_array_equal(partly["dipole"], [np.nan, 0.5, 1])
    for label in ("forces", "stress", "dipole"):
        assert partly[f"{label}_mask"] and not lacking[f"{label}_mask"]


def test_a_record_may_have_real_atomic_numbers_and_a_cell_without_pbc(tmp_path):
    row = HYDROGEN | {"numbers": [14.0], "cell": np.diag([3, 3, 0]).tolist()}
    (frame,) = ff.open_atoms(aselmdb(tmp_path / "a.aselmdb", [row]))
    assert (frame["atomic_numbers"].tolist(), frame["pbc"].tolist()) == ([14], [True, True, False])


@pytest.mark.extras
@pytest.mark.parametrize("suffix", [".traj", ".aselmdb"])
def test_an_array_of_objects_is_read_as_the_lists_that_it_holds(suffix, tmp_path):
    from ase import Atoms

    info = {"names": np.array([["Å1"], [None]], object), "q": np.array([0.5, 2], object)}
    atoms = ff.open_atoms(written_by_ase(tmp_path / f"a{suffix}", [Atoms("H", info=info)]))
    assert atoms.metadata("names").tolist() == ['[["Å1"], [null]]']
    assert atoms[0]["q"].tolist() == [0.5, 2]


@pytest.mark.extras
def test_old_schnetpack_labels_are_decoded_from_base64(tmp_path):
    from ase import Atoms

    labels = [
        {"energy": np.float32([n]), "forces": np.arange(3.0 * n).reshape(n, 3), "k": np.array(n)}
        for n in (2, 4)
    ]
    frames = [Atoms("H2"), Atoms("H4")]
    for atoms, arrays in zip(frames, labels, strict=True):
        for key, array in arrays.items():
            atoms.info[key] = base64.b64encode(array.tobytes()).decode()
            atoms.info |= {f"_shape_{key}": array.shape, f"_dtype_{key}": str(array.dtype)}
    dataset = ff.open_atoms(written_by_ase(tmp_path / "a.db", frames))
    assert list(dataset.fields)[4:] == ["energy", "forces", "k"]
    for ours, arrays in zip(dataset, labels, strict=True):
        for key, array in arrays.items():
            np.testing.assert_array_equal(ours[key], array.squeeze())


@pytest.mark.extras
@pytest.mark.parametrize("number", [119, -1, 1.5])
def test_an_nvalchemi_store_with_a_number_that_is_no_element_is_refused(number, tmp_path):
    import zarr

    levels = {"core": {"positions": "atom", "atomic_numbers": "atom"}}
    root = zarr.create_group(tmp_path / "a.zarr", attributes={"fields": levels})
    arrays = {"core/positions": [[0.0] * 3], "core/atomic_numbers": [number]}
    for key, values in (arrays | {"meta/atoms_ptr": [0, 1], "meta/samples_mask": [True]}).items():
        root.create_array(key, data=np.array(values))
    with pytest.raises(ff.DataError, match=f"a.zarr.*no element has the atomic number {number}"):
        ff.open_atoms(tmp_path / "a.zarr")


def test_a_big_endian_trajectory_is_read(tmp_path):
    positions = np.array([[1.5, 2, 3]])
    frame = {"_little_endian": False, "pbc": [False] * 3, "cell": np.eye(3).tolist()}
    frame["numbers."] = {"ndarray": [[1], "int32", 56]}
    frame["positions."] = {"ndarray": [[1, 3], "float64", 60]}
    text = json.dumps(frame).encode()
    (tmp_path / "a.traj").write_bytes(
        b"AFFormatASE-Trajectory  "
        + struct.pack("<4q", 3, 1, 48, 84)
        + struct.pack(">i3d", 79, *positions[0])
        + struct.pack("<q", len(text))
        + text
    )
    expected = {"atomic_numbers": [79], "positions": positions, "cell": np.eye(3), "pbc": [0] * 3}
    assert_same(frames_of(tmp_path / "a.traj"), [expected])


def test_a_trajectory_of_pickles_is_refused(tmp_path):
    (tmp_path / "a.traj").write_bytes(b"PickleTrajectory" + bytes(99))
    with pytest.raises(ff.DataError, match="a.traj is a trajectory of pickles"):
        frames_of(tmp_path / "a.traj")


@pytest.mark.parametrize("name", [*ASE_FILES, "water_training.lmdb"])
def test_nothing_is_written_beside_the_data(name, real_data, tmp_path):
    path, stored = copy_of(real_data, name, tmp_path)
    os.utime(stored.parent, ns=(0, 0))
    assert frames_of(path)
    assert stored.parent.stat().st_mtime_ns == 0


def test_a_database_is_refused_until_its_log_is_written_back(real_data, tmp_path):
    path, _ = copy_of(real_data, ASE_FILES[0], tmp_path)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript("PRAGMA journal_mode=WAL; DELETE FROM systems WHERE id > 4")
        with pytest.raises(ff.DataError, match="unfinished changes in its -wal file"):
            frames_of(path)
    assert len(frames_of(path)) == 4
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("name", [*ASE_FILES, "water_training.lmdb"])
def test_a_cut_file_is_refused(name, real_data, tmp_path):
    path, stored = copy_of(real_data, name, tmp_path)
    size = stored.stat().st_size
    for kept in (size - 4096, size // 2 + 1, 4096, 100, 9, 0):
        os.truncate(stored, kept)
        with pytest.raises(ff.DataError, match=f"{name} is cut short"):
            frames_of(path)


@pytest.mark.parametrize("name", [*ASE_FILES, "water_training.lmdb"])
def test_damage_raises_nothing_but_an_error_that_names_the_file(name, real_data, tmp_path):
    path, stored = copy_of(real_data, name, tmp_path)
    whole, random, refused = np.fromfile(stored, np.uint8), np.random.default_rng(1), 0
    for _ in range(40):
        damaged = whole.copy()
        pages = random.integers(0, len(whole) // 4096, 4) * 4096
        damaged[pages + random.integers(0, [24, 160, 4096, 4096])] = random.integers(0, 256, 4)
        damaged.tofile(stored)
        try:
            frames_of(path)
        except ff.DataError as error:
            assert name in str(error)
            refused += 1
    assert refused


@pytest.mark.extras
@pytest.mark.parametrize("suffix", [".db", ".traj", ".aselmdb"])
def test_open_atoms_gives_ases_values_and_masks_the_absent(suffix, tmp_path):
    from ase.stress import voigt_6_to_full_3x3_stress

    path = written_by_ase(tmp_path / f"a{suffix}", structures(40))
    atoms = ff.open_atoms(path, cache=tmp_path / "cache")
    expected = read_by_ase(path)
    assert list(atoms.metadata("origin")) == [frame.pop("origin") for frame in expected]
    for ours, theirs in zip(atoms, expected, strict=True):
        if "stress" in theirs:
            theirs["stress"] = voigt_6_to_full_3x3_stress(theirs["stress"])
        if np.isnan(theirs["gap"]):
            del theirs["gap"]
        for key, value in theirs.items():
            np.testing.assert_array_equal(ours[key], value, err_msg=key)
        for key in ("energy", "forces", "stress", "magmoms", "tags", "gap"):
            assert ours[f"{key}_mask"] == (key in theirs)


@pytest.mark.parametrize("name", [*ASE_FILES, "water_training.lmdb"])
def test_open_atoms_opens_each_real_file(name, real_data, tmp_path):
    path = real_data / "atoms" / name
    for ours, read in zip(ff.open_atoms(path, cache=tmp_path), frames_of(path), strict=True):
        for key in read.keys() - {"stress", "source", "alexandria_id"}:
            np.testing.assert_array_equal(ours[key], read[key], err_msg=key)


def test_a_file_called_lmdb_is_read_as_aselmdb_unless_it_holds_pickles(tmp_path):
    row = {"numbers": [8], "positions": [[1, 2, 3]], "energy": -1.5}
    assert ff.open(aselmdb(tmp_path / "a.lmdb", [row]))[0]["energy"] == -1.5
    path = written_lmdb(tmp_path / "b.lmdb", {"0": pickle.dumps(row)}, subdir=False)
    with pytest.raises(ff.DataError, match="b.lmdb is an LMDB of pickles"):
        ff.open(path)
