"""What a potential's set-up needs, against NumPy. tests/compat/test_mace.py compares with MACE."""

import numpy as np
import pytest

import framefeed as ff
from tests.datasets.atoms.structures import Frame, crystal, every_pair
from tests.support import assert_same, saved, write_system

SIZES = np.tile([3, 1, 40, 7, 12, 0], 180)  # Enough atoms for two batches.


def made_up(sizes=SIZES):
    """Gold turns up only in the last batch."""
    rng, frames = np.random.default_rng(0), len(sizes)
    numbers = rng.choice([1, 6, 8], sizes.sum())
    numbers[-9:] = 79
    owners = np.arange(frames).repeat(sizes)
    return {
        "atomic_numbers": numbers,
        "positions": rng.random((len(numbers), 3)) * 9,
        "forces": rng.normal(size=(len(numbers), 3)),
        "energy": np.bincount(owners, -1e3 * numbers, frames) + rng.normal(size=frames),
        "energy_mask": rng.random(frames) < 0.8,
        "forces_mask": rng.random(frames) < 0.7,
    }


def opened(arrays, sizes=SIZES):
    offsets, per_atom = np.append(0, sizes.cumsum()), ("atomic_numbers", "positions", "forces")
    return ff.open_frames(
        {k: ff.Ragged(v, offsets) if k in per_atom else v for k, v in arrays.items()}
    )


def test_the_statistics_leave_out_frames_that_lack_a_label():
    arrays = made_up()
    stats = ff.atom_statistics(opened(arrays))
    elements, counts = np.unique(arrays["atomic_numbers"], return_counts=True)
    assert_same(stats.elements, elements)
    assert_same(stats.counts, counts)
    frames = np.split(arrays["atomic_numbers"], SIZES.cumsum()[:-1])
    has = arrays["energy_mask"] & (SIZES > 0)
    table = np.array([(frame[:, None] == elements).sum(0) for frame in frames])[has]
    fit = np.linalg.lstsq(table, arrays["energy"][has], rcond=None)[0]
    left = (arrays["energy"][has] - table @ fit) / SIZES[has]
    np.testing.assert_allclose(stats.reference_energies, fit, rtol=1e-11)
    assert (stats.energy_mean, stats.energy_std) == pytest.approx((left.mean(), left.std(ddof=1)))
    forces = arrays["forces"][arrays["forces_mask"].repeat(SIZES)]
    assert stats.force_rms == pytest.approx(np.sqrt(np.square(forces).mean()))
    assert stats.edges is None and stats.mean_neighbors is None


def test_one_composition_gets_the_least_reference_energies_and_no_label_gives_none():
    numbers = np.tile([8, 1, 1], (50, 1))
    energy = np.random.default_rng(0).normal(-2000, 0.01, 50)
    stats = ff.atom_statistics(ff.open_frames({"atomic_numbers": numbers, "energy": energy}))
    np.testing.assert_allclose(stats.reference_energies, energy.mean() * np.array([2, 1]) / 5)
    assert stats.energy_std == pytest.approx(energy.std(ddof=1) / 3) and stats.force_rms is None
    bare = ff.atom_statistics(ff.open_frames({"atomic_numbers": numbers}))
    assert bare.reference_energies is bare.energy_mean is bare.energy_std is None


def test_counted_edges_bound_each_batch():
    sizes = SIZES[:30]
    arrays = made_up(sizes)
    dataset = opened(arrays, sizes)
    stats = ff.atom_statistics(dataset, cutoff=3)
    lists = [every_pair(Frame(p), 3) for p in np.split(arrays["positions"], sizes.cumsum()[:-1])]
    assert stats.edges.tolist() == [len(rows) for rows in lists]
    connected = sum(len(set(rows[:, 0])) for rows in lists)
    assert connected < sizes.sum() and stats.mean_neighbors == sum(map(len, lists)) / connected
    options = {"collate": "pack", "device": "cpu", "batch_transforms": [ff.Neighbors(3)]}
    loader = ff.Loader(
        dataset.with_fields({"edges": stats.edges}), ff.Budget(400, "edges"), **options
    )
    totals = [batch["edge_index"].shape[1] for batch in loader]
    assert 200 < max(totals) <= 400 and sum(totals) == stats.edges.sum()


def test_edges_are_counted_under_max_neighbors():
    sizes = SIZES[:30]
    arrays = made_up(sizes)
    dataset = opened(arrays, sizes)
    stats = ff.atom_statistics(dataset, cutoff=3, max_neighbors=2)
    lists = [every_pair(Frame(p), 3) for p in np.split(arrays["positions"], sizes.cumsum()[:-1])]
    kept = [np.bincount(rows[:, 0].astype(int)).clip(max=2) for rows in lists]
    assert stats.edges.tolist() == [counts.sum() for counts in kept] != list(map(len, lists))
    assert stats.mean_neighbors == stats.edges.sum().item() / sum(map(np.count_nonzero, kept))
    with pytest.raises(ValueError, match="max_neighbors needs cutoff"):
        ff.atom_statistics(dataset, max_neighbors=2)


def test_deepmd_data_is_counted_by_type_without_virtual_atoms(tmp_path):
    frame, types = crystal(5, 4), np.array([[1, 0, 1, 1, -1], [0, 0, 1, -1, -1]])
    arrays = write_system(tmp_path / "a", [0] * 5, [2], ["O", "H"], force=15, energy=1)
    written = {"coord": frame.positions, "box": frame.cell}
    for key, array in {k: np.stack([v.ravel()] * 2) for k, v in written.items()}.items():
        saved(tmp_path / f"a/set.000/{key}.npy", array)
    saved(tmp_path / "a/set.000/real_atom_types.npy", types)
    stats = ff.atom_statistics(ff.open_deepmd(tmp_path / "a"), cutoff=3)
    assert (stats.elements.tolist(), stats.counts.tolist()) == ([0, 1], [3, 4])
    fit = np.linalg.solve([[1, 3], [2, 1]], arrays["energy"].ravel().astype(float))
    np.testing.assert_allclose(stats.reference_energies, fit)
    forces = arrays["force"].reshape(2, 5, 3)[types >= 0].astype(float)
    assert stats.force_rms == pytest.approx(np.sqrt(np.square(forces).mean()))
    real = [frame._replace(positions=frame.positions[:count]) for count in (4, 3)]
    assert stats.edges.tolist() == [len(every_pair(each, 3)) for each in real]


@pytest.mark.parametrize(("label", "row"), [("energy", 2), ("forces", 5)])
def test_a_label_that_is_nan_is_named(label, row):
    arrays = made_up(SIZES[:6])
    del arrays[f"{label}_mask"]
    arrays[label][row] = np.nan
    with pytest.raises(ff.DataError, match=f"Frame 2 .* NaN or infinity in its {label}"):
        ff.atom_statistics(opened(arrays, SIZES[:6]))


def test_a_reader_may_lack_forces_in_a_frame_but_not_for_an_atom():
    def with_rows(*counts):
        forces = [None if count is None else np.full((count, 3), count / 1) for count in counts]
        return ff.from_reader([{"atomic_numbers": np.ones(2, int), "forces": f} for f in forces])

    assert ff.atom_statistics(with_rows(2, None, 2)).force_rms == 2
    with pytest.raises(ff.DataError, match="Frame 2 .* 1 rows of forces, but 2 atoms"):
        ff.atom_statistics(with_rows(2, 2, 1, 3))


def test_forces_may_be_attached_as_one_array(tmp_path):
    write_system(tmp_path / "a", [0] * 5, [2], ["O"])
    dataset = ff.open_deepmd(tmp_path / "a").with_fields({"force": np.full((2, 5, 3), -3.0)})
    assert ff.atom_statistics(dataset).force_rms == 3


def test_data_without_atoms_is_refused():
    with pytest.raises(ff.DataError, match="needs frames with atomic_numbers or atype"):
        ff.atom_statistics(ff.open_frames(np.zeros((3, 2))))


def with_isolated_atoms(path, *atoms):
    """Two molecules of OH and a lone H that is not marked, after these elements and comments."""
    columns = "Properties=species:S:1:pos:R:3:forces:R:3"
    frames = [
        f"1\n{columns} config_type=IsolatedAtom {comment}\n{element} 0 0 0 0 0 0\n"
        for element, comment in atoms
    ]
    frames += [f"2\n{columns} energy={e}\nO 0 0 0 2 2 2\nH 0 0 1 2 2 2\n" for e in (-9, -13)]
    path.write_text("".join(frames) + f"1\n{columns} energy=-3\nH 0 0 0 2 2 2\n")
    return ff.open_atoms(path)


def test_isolated_atoms_give_the_reference_energies_and_count_in_no_scale(tmp_path):
    boxed = 'energy=-5 Lattice="1.5 0 0 0 1.5 0 0 0 1.5"'
    atoms = ("H", "energy=-7"), ("O", boxed), ("H", "energy=-1")
    stats = ff.atom_statistics(with_isolated_atoms(tmp_path / "a.xyz", *atoms), cutoff=2)
    assert stats.reference_energies.tolist() == [-1, -5]
    left = np.array([-1.5, -3.5, -2])
    assert (stats.energy_mean, stats.energy_std) == pytest.approx((left.mean(), left.std(ddof=1)))
    assert (stats.force_rms, stats.mean_neighbors) == (2, 1)
    assert stats.edges.tolist() == [0, 6, 0, 2, 2, 0]


@pytest.mark.parametrize("more", [[], [("O", "")]], ids=["none", "one with no energy"])
def test_an_element_without_an_isolated_atom_is_refused_beside_others(tmp_path, more):
    dataset = with_isolated_atoms(tmp_path / "a.xyz", ("H", "energy=-1"), *more)
    with pytest.raises(ff.DataError, match="none with an energy for O. .*To fit all"):
        ff.atom_statistics(dataset)
    fitted = ff.atom_statistics(dataset.subset(dataset.metadata("config_type") != "IsolatedAtom"))
    assert fitted.reference_energies.tolist() == pytest.approx([-3, -8])
