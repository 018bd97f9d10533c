"""XYZ files give what ASE reads from them."""

import json

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import framefeed as ff
from framefeed.datasets.atoms.elements import SYMBOLS
from tests.datasets.atoms.xyz_support import frames_of, plainly
from tests.support import load

pytestmark = pytest.mark.extras

FLOATS = st.floats(allow_nan=False)
NUMBERS = st.one_of(FLOATS, st.integers(-(2**63), 2**63 - 1), st.booleans())
TYPES = st.sampled_from([np.float64, np.int32, np.bool_])
# ASE cannot read back a backslash or a last =, and takes 1_0 for a number.
TEXTS = st.text("abeTF1.-+é =,:\"'[]{}", min_size=1).filter(
    lambda text: text.strip(" ,") and text[-1] != "="
)
INFO = st.dictionaries(
    st.sampled_from(["a", "REF_stress", "config_type", "two words", "dipole-x", "Ω", "uid"]),
    st.one_of(NUMBERS, TEXTS, arrays(TYPES, st.sampled_from([1, 2, 9, (1, 1), (2, 3)]))),
)


def as_ase_reads(path):
    import ase.io
    from ase.stress import voigt_6_to_full_3x3_stress

    for atoms in ase.io.iread(path, format="extxyz", do_not_split_by_at_sign=True):
        frame = atoms.info | atoms.arrays | (atoms.calc.results if atoms.calc else {})
        frame |= {"atomic_numbers": frame.pop("numbers"), "cell": atoms.cell[:], "pbc": atoms.pbc}
        if "stress" in frame:
            frame["stress"] = voigt_6_to_full_3x3_stress(frame["stress"])
        yield frame


@st.composite
def structures(draw):
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator

    def floats(*shape):
        return arrays(np.float64, shape, elements=st.floats(-1e6, 1e6))

    numbers = draw(st.lists(st.integers(0, 118), min_size=1, max_size=5))
    count = len(numbers)
    cell, pbc = draw(st.none() | floats(3, 3)), draw(arrays(bool, 3))
    atoms = Atoms(numbers, draw(floats(count, 3)), cell=cell, pbc=pbc, info=draw(INFO))
    atoms.info |= draw(st.fixed_dictionaries({}, optional={"virial": floats(3, 3)}))
    for name in draw(st.lists(st.sampled_from(["q", "REF_forces"]), unique=True)):
        atoms.arrays[name] = draw(arrays(TYPES, st.sampled_from([count, (count, 3)])))
    labels = {"energy": FLOATS, "forces": floats(count, 3), "stress": floats(6)}
    atoms.calc = SinglePointCalculator(atoms, **draw(st.fixed_dictionaries({}, optional=labels)))
    return atoms


@pytest.mark.slow
@settings(max_examples=60, phases=[Phase.generate])
@given(st.lists(structures(), min_size=1, max_size=4), st.integers(1, 2000))
def test_what_ase_writes_is_read_as_ase_reads_it(tmp_path_factory, images, piece_bytes):
    import ase.io

    path = tmp_path_factory.mktemp("ase") / "the.extxyz"
    ase.io.write(path, images)
    assert plainly(frames_of(path, piece_bytes=piece_bytes)) == plainly(as_ase_reads(path))


def test_cells_written_as_vectors_and_every_element_are_read_as_ase_reads_them(tmp_path):
    import ase.io

    cell = np.tril(np.arange(1.0, 10).reshape(3, 3))
    images = [
        ase.Atoms(range(119), np.ones((119, 3)), cell=cell, pbc=np.arange(3) < periodic)
        for periodic in (1, 2, 3)
    ]
    ase.io.write(path := tmp_path / "the.xyz", images, vec_cell=True)
    expected = [frame for frame in as_ase_reads(path) if frame.pop("comment") == ""]
    assert plainly(frames_of(path)) == plainly(expected)
    assert tuple(images[0].symbols) == SYMBOLS


@pytest.mark.parametrize(
    "name",
    [
        *("3bpa_train_300K.xyz", "SPICE_small_with_charges.xyz", "mptrj_small.extxyz"),
        *("au_alloys_ref_keys.xyz", "janus_train.xyz", "nep_vasp.xyz"),
        *("nep_lower_case_lattice.xyz", "plain_crlf.xyz"),
    ],
)
def test_real_files_are_read_as_ase_reads_them(real_data, name):
    path = real_data / "atoms" / name
    found, expected = frames_of(path, piece_bytes=30_000), list(as_ase_reads(path))
    for frame in found:
        if "warnings" in frame:
            frame["warnings"] = json.loads(frame["warnings"].removeprefix("_JSON "))
    if name == "plain_crlf.xyz":  # ASE makes keys of its SMILES strings.
        structure = "positions", "atomic_numbers", "cell", "pbc"
        expected = [{key: frame[key] for key in structure} for frame in expected]
    if name == "nep_lower_case_lattice.xyz":  # ASE misses the cell, and keeps a column of words.
        (frame,) = expected
        frame["cell"] = frame.pop("lattice").reshape(3, 3)
        del frame["mass"]
    assert plainly(found) == plainly(expected)
    assert_opens_as(path, expected)


def assert_opens_as(path, frames):
    """Every field holds what the frames hold under its name, in any letter case."""
    dataset = ff.open_atoms(path)
    batch = load(dataset, collate="pack")
    frames = [{key.lower(): value for key, value in frame.items()} for frame in frames]
    numeric = {key for f in frames for key in f if np.asarray(f[key]).dtype.kind in "ifb"}
    fields = {key.lower(): value.numpy() for key, value in batch.items()}
    assert numeric <= fields.keys()
    for key in numeric:
        rows = fields[key]
        if len(rows) != len(frames):
            rows = np.split(rows, batch["atom_ptr"][1:-1].tolist())
        for frame, row in zip(frames, rows, strict=True):
            assert np.array_equal(row.ravel(), np.ravel(frame.get(key, 0 * row))), key
        present = fields.get(f"{key}_mask", np.ones(len(frames), bool))
        assert present.tolist() == [key in frame for frame in frames]


def test_a_real_file_that_lacks_counts_is_refused(real_data):
    with pytest.raises(ff.DataError, match="line 11: expected the number of atoms"):
        ff.open_atoms(real_data / "atoms/nep_broken_counts.xyz")
