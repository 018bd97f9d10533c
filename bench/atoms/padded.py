"""Graphs within 6 Å under three limits, padded to those limits, beside the same batches unpadded.

There are 50,000 made-up crystals of 2 to 28 atoms, whose densities differ threefold. The limits
are 30,000 edges, 1,000 atoms and 80 frames. A time is that of whole shuffled epochs, with the load
and the neighbour list.
"""

import numpy as np

import framefeed as ff
from bench.harness import Result, afresh, drained, main, race, same

FRAMES, CUTOFF = 50_000, 6.0
ATOM_LIMIT, EDGE_LIMIT, FRAME_LIMIT = 1000, 30_000, 80
ELEMENTS = ["Mg", "Si", "O"]


def write_crystals(path, frames):
    """Write jittered lattices in skewed cells, of 15 atoms on average, as extended XYZ."""
    rng, texts = np.random.default_rng(0), []
    head = '%d\nLattice="' + "%.8f " * 9 + '" energy=%.8f '
    head += "Properties=species:S:1:pos:R:3:forces:R:3\n"
    lines = [f"{ELEMENTS[min(atom % 5, 2)]}{' %.8f' * 6}\n" for atom in range(28)]
    for atoms in rng.integers(2, 29, frames).tolist():
        side = int(np.ceil(atoms ** (1 / 3)))
        sites = np.transpose(np.unravel_index(rng.permutation(side**3)[:atoms], (side,) * 3))
        volume = atoms / rng.uniform(0.03, 0.09)
        cell = volume ** (1 / 3) * (np.eye(3) + rng.normal(0, 0.08, (3, 3)))
        positions = (sites + rng.uniform(0.2, 0.8, (atoms, 3))) / side @ cell
        rows = np.hstack([positions, rng.normal(size=(atoms, 3))])
        values = atoms, *cell.ravel().tolist(), rng.normal(), *rows.ravel().tolist()
        texts.append((head + "".join(lines[:atoms])) % values)
    path.write_text("".join(texts))
    return path


def run(folder):
    """Yield the share of the edges that is real, and the time."""
    atoms = ff.open_atoms(write_crystals(folder / "a.xyz", FRAMES), cache=folder / "cache")
    atoms = atoms.with_fields({"edges": ff.atom_statistics(atoms, cutoff=CUTOFF).edges})
    limits = [ff.Budget(ATOM_LIMIT), ff.Budget(EDGE_LIMIT, "edges"), FRAME_LIMIT]
    neighbors, pad = ff.Neighbors(CUTOFF), ff.PadGraphs(ATOM_LIMIT + 1, EDGE_LIMIT, FRAME_LIMIT + 1)
    plain, padded = (
        ff.Loader(atoms, limits, shuffle=True, device="cpu", collate="pack", batch_transforms=steps)
        for steps in ([neighbors], [neighbors, pad])
    )
    real, shapes = 0, set()
    for expected, batch in zip(plain, padded, strict=True):
        real += int(batch["edge_mask"].sum())
        shapes.add(tuple(tensor.shape for tensor in batch.values()))
        for key, tensor in expected.items():
            assert batch[key][tuple(map(slice, tensor.shape))].equal(tensor), key
    assert len(shapes) == 1
    same(atoms.read("edges").sum(), expected["edge_ptr"].new_tensor(real))
    yield Result(
        "Three limits, padded: all edges", "the real ones", EDGE_LIMIT, real / len(padded), 0.9,
        "edges/batch",
    )  # fmt: skip
    times = race({each: drained(afresh(each), FRAMES) for each in (plain, padded)})
    yield Result("Three limits, padded", "unpadded", times[padded], times[plain], 1 / 1.15)


if __name__ == "__main__":
    main(run)
