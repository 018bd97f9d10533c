"""`framefeed mace` has the statistics and batches of `mace_run_train`, or it stands aside."""

import gzip
import importlib
import json
import re

import pytest

import framefeed as ff
from framefeed.compat.mace_train import internals, main
from tests.hosts.mace_runs import (
    assert_same_set_up,
    log_of,
    made_up,
    ours,
    set_up,
    stock,
    write,
    write_hdf5,
)

pytestmark = pytest.mark.hosts

PLAIN_KEYS = "--energy_key=energy", "--forces_key=forces"
DFT_KEYS = "--energy_key=dft_energy", "--forces_key=dft_forces", "--stress_key=dft_stress"
AVERAGE = "--E0s=average"
MOLECULE = "2\nREF_energy=-1\nH 0 0 0\nO 0 0 1\n"


def compare(folder, *arguments):
    mine = set_up(ours, folder / "ours", *arguments)
    assert_same_set_up(mine, set_up(stock, folder / "stock", *arguments))
    assert "framefeed reads" in log_of(folder / "ours")
    return mine


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("au_alloys_ref_keys.xyz", [AVERAGE, "--valid_fraction=0.25", "--seed=123"]),
        ("janus_train.xyz", DFT_KEYS),
        ("janus_train.xyz", [*DFT_KEYS, "--keep_isolated_atoms=True", "--scaling=std_scaling"]),
        ("mptrj_small.extxyz", [*PLAIN_KEYS, "--stress_key=stress", AVERAGE, "--lbfgs"]),
        ("mptrj_small.extxyz", [*PLAIN_KEYS, AVERAGE, "--default_dtype=float32"]),
        ("nep_vasp.xyz", ["--energy_key=Energy", "--virials_key=Virial", AVERAGE]),
        ("3bpa_train_300K.xyz", [*PLAIN_KEYS, AVERAGE, "--batch_size=64", "--valid_batch_size=64"]),
    ],
)
def test_real_files_give_maces_statistics_batches_and_split(tmp_path, real_data, name, arguments):
    compare(tmp_path, "--train_file", real_data / "atoms" / name, *arguments)
    mine, theirs = (
        [(path.name, path.read_text()) for path in (tmp_path / side).glob("*indices*")]
        for side in ("ours", "stock")
    )
    assert mine == theirs and len(mine) == name.startswith(("au", "3bpa"))


@pytest.mark.parametrize(
    "arguments",
    [
        [AVERAGE, "--config_type_weights={'bulk': 3, 'Default': 0.5, 'unused': 9}"],
        ["--E0s={1: -1.5, 8: -2}", "--dipole_key=mu", "--polarizability_key=alpha"],
        [AVERAGE, "--charges_key=q", "--atomic_numbers=[1, 6, 8]", "--scaling=no_scaling"],
        [AVERAGE, "--compute_avg_num_neighbors=False", "--mean=1", "--std=2", "--num_workers=1"],
        [AVERAGE, "--embedding_specs={'total_spin': {'per': 'graph', 'key': 'elec_temp'}}"],
    ],
)
def test_weights_keys_and_absent_labels_are_as_in_mace(tmp_path, arguments):
    compare(tmp_path, "--train_file", write(tmp_path / "a.xyz", made_up(30)), *arguments)


def test_a_statistics_file_and_a_file_of_energies_are_followed(tmp_path):
    path = write(tmp_path / "a.xyz", made_up(8))
    given = {"atomic_numbers": "[1, 8]", "atomic_energies": "{1: -1, 8: -2}", "mean": 0.5}
    (tmp_path / "all.json").write_text(json.dumps(given | {"std": 2.0, "avg_num_neighbors": 7.0}))
    (tmp_path / "e0s.json").write_text('{"1": -3, "8": -4}')
    for option in "--statistics_file=../all.json", "--E0s=../e0s.json":
        compare(tmp_path, "--train_file", path, option)


def test_the_last_of_two_equal_keys_counts_as_in_mace(tmp_path):
    (tmp_path / "a.xyz").write_text(frames_text("REF_energy=5"))
    compare(tmp_path, "--train_file", tmp_path / "a.xyz", AVERAGE)


def test_a_compressed_file_may_end_in_blank_lines(tmp_path):
    (tmp_path / "a.xyz.gz").write_bytes(gzip.compress(f"{frames_text()}\n \n".encode()))
    compare(tmp_path, "--train_file", tmp_path / "a.xyz.gz", AVERAGE)


@pytest.mark.parametrize("scaling", ["std_scaling", "rms_forces_scaling"])
def test_heads_have_their_own_files_keys_energies_and_scales(tmp_path, scaling):
    lacking = made_up(9, 4, (1, 6))
    del lacking[2].info["REF_energy"], lacking[5].info["REF_energy"]
    files = {
        "a": made_up(11, 1, H=-1.0, O=-2.0),
        "b": made_up(1, 0, H=-9.0)[:1] + made_up(6, 2, H=-1.5),
        "c": made_up(5, 3),
        "d": lacking,
    }
    a, b, c, d = (str(write(tmp_path / f"{name}.xyz", each)) for name, each in files.items())
    heads = {
        "first": {"train_file": [a, b], "valid_file": [c, a], "config_type_weights": "{'bulk': 2}"},
        "second": {"train_file": d, "E0s": "{1: -1, 6: -4}", "info_keys": {"dipole": "mu"}},
        "third": {"train_file": c, "energy_key": "Energy", "E0s": "average"},
    }
    mine = compare(tmp_path, f"--heads={heads}", f"--scaling={scaling}", "--valid_fraction=0.3")
    assert mine.atomic_energies[0].tolist() == [-1.25, 0, -2]


HDF5_OPTIONS = "--E0s={1: -1, 8: -2}", "--atomic_numbers=[1, 8]"


def test_it_stands_aside_where_a_label_in_hdf5_has_a_weight_and_no_value(tmp_path):
    frames = made_up(6)
    for atoms in frames:
        atoms.info = {"REF_energy": -1.0, "REF_stress": None}
    path = write_hdf5(tmp_path / "a.h5", frames)
    with pytest.warns(
        UserWarning, match="6 frames .* a weight for stress but no value.* own loader"
    ):
        run = set_up(main, tmp_path, "--train_file", path, "--valid_file", path, *HDF5_OPTIONS)
    assert type(run.train_loader).__module__.startswith("mace.")


def test_maces_hdf5_files_and_folders_give_its_batches(tmp_path):
    (tmp_path / "train").mkdir()
    for number, count in enumerate([12, 0, 3]):
        write_hdf5(tmp_path / f"train/train_{number}.h5", made_up(count, number))
    valid = write_hdf5(tmp_path / "valid.h5", made_up(4, 5))
    compare(tmp_path, "--train_file", tmp_path / "train", "--valid_file", valid, *HDF5_OPTIONS)


def frames_text(comment="", between="", columns="", values=""):
    return between.join(
        f"2\nProperties=species:S:1:pos:R:3:forces:R:3{columns} {comment} REF_energy={-n}\n"
        f"H 0 0 0 1 1 1 {values}\nO 0 0 1.{n} 1 1 1 {values}\n"
        for n in range(8)
    )


def isolated(symbol, comment):
    return f"1\nconfig_type=IsolatedAtom {comment}\n{symbol} 0 0 0\n"


@pytest.mark.parametrize(
    ("text", "arguments", "reason"),
    [
        (frames_text() + "\n" + frames_text(), [], "blank lines"),
        (frames_text('lattice="3 0 0 0 3 0 0 0 3"'), [], "letter case"),
        (frames_text('Lattice="3 0 0 0 3 0 0 0 3" PBC="T T F"'), [], "letter case"),
        (frames_text('Lattice="3 0 0 0 3 0 0 0 3" pbc=T T F'), [], "pbc with no quotes"),
        (frames_text("total_spin=3") + frames_text("total_spin"), [], "'total_spin' with no"),
        (frames_text(columns=":REF_charges:R:1", values="nan"), [], "'REF_charges' with no"),
        (frames_text('note="" config_weight=2'), [], "empty value"),
        (frames_text('Lattice="0 0 0 0 0 0 0 0 0"'), [], "Lattice of zeros"),
        (frames_text('pbc="T T T"'), [], "periodic along a zero vector"),
        (frames_text("config_type=7"), [], "config_type that is no text"),
        (frames_text("config_type=Si[111]"), [], "ASE spells otherwise"),
        (frames_text("total_spin"), [], "bool of shape"),
        (frames_text("charge=0 1"), [], "framefeed cannot read"),
        (frames_text(columns=":move_mask:L:1", values="F"), PLAIN_KEYS[1:], "fixed atoms"),
        (frames_text() + "2\n\nH 0 0 0\nO 0 0 1\n", ["--valid_file=../a.xyz"], "gives NaN"),
        (frames_text(), ["--stress_key=stress"], "no stress, and under --stress_key=stress"),
        (frames_text() + MOLECULE, PLAIN_KEYS[1:], "1 frames of ../a.xyz have no forces"),
        (frames_text() + isolated("H", "REF_energy=-3") + isolated("O", ""), [], "of number 8"),
        (
            frames_text("energy=1") + isolated("H", "energy=-3") + isolated("O", "energy=-4"),
            PLAIN_KEYS[:1],
            "no energy under 'energy' for the isolated atom of number 1",
        ),
        (frames_text("t=1"), ["--embedding_specs={'t': {'per': 'graph'}}"], "none of MACE's"),
        (frames_text(), ["--data_aug_magmom=True"], "--data_aug_magmom"),
        (frames_text(), ["--valid_file=../a.traj"], "but ASE trajectory"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_it_stands_aside_with_the_reason_where_it_might_differ(tmp_path, text, arguments, reason):
    (tmp_path / "a.xyz").write_text(text)
    write(tmp_path / "a.traj", made_up(3))
    with pytest.warns(UserWarning, match=f"{re.escape(reason)}.*MACE's own loader is used"):
        run = set_up(main, tmp_path / "ours", "--train_file=../a.xyz", AVERAGE, *arguments)
    assert type(run.train_loader).__module__.startswith("mace.")
    assert log_of(tmp_path / "ours").count("MODEL DETAILS") == 1


def test_it_stands_aside_where_mace_gives_hdf5_frames_to_another_head(tmp_path):
    path = str(write_hdf5(tmp_path / "a.h5", made_up(6)))
    heads = {name: {"train_file": path, "valid_file": path} for name in "ab"}
    with pytest.warns(UserWarning, match="of the head a to the head b"):
        run = set_up(main, tmp_path, f"--heads={heads}", *HDF5_OPTIONS)
    assert {head for batch in run.train_loader for head in batch.head.tolist()} == {1}


def test_it_stands_aside_for_another_release_and_for_a_missing_name(tmp_path, monkeypatch):
    import mace

    arguments = "--train_file", write(tmp_path / "a.xyz", made_up(6)), AVERAGE
    assert internals.missing_hooks() == []
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="but this is 0.3.18"):
        patch.setattr(mace, "__version__", "0.3.18")
        set_up(main, tmp_path / "newer", *arguments)
    monkeypatch.delattr(importlib.import_module("mace.data"), "estimate_e0s_from_foundation")
    with pytest.warns(UserWarning, match="lacks .*estimate_e0s_from_foundation"):
        set_up(main, tmp_path / "lacking", *arguments)
    assert "framefeed" not in log_of(tmp_path / "newer") + log_of(tmp_path / "lacking")


def test_edges_per_batch_is_refused_where_maces_loader_is_needed(tmp_path):
    path = write(tmp_path / "a.traj", made_up(6))
    with pytest.raises(ff.DataError, match=r"a\.traj .* Leave out --edges_per_batch"):
        set_up(main, tmp_path, "--train_file", path, AVERAGE, "--edges_per_batch=500")


def test_an_element_that_the_model_lacks_is_refused_before_training(tmp_path):
    path = write(tmp_path / "a.xyz", made_up(6))
    with pytest.raises(ff.DataError, match=r"a\.xyz has O, but the model's elements are \[1\]"):
        set_up(ours, tmp_path, "--train_file", path, "--E0s={1: 0}", "--atomic_numbers=[1]")
