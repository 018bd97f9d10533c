"""Graphs within 6 Å under three limits, padded to those limits, beside the same batches unpadded.

There are 50,000 made-up crystals of 2 to 28 atoms, whose densities differ threefold. The limits
are 30,000 edges, 1,000 atoms and 80 frames. A time is that of whole shuffled epochs, with the load
and the neighbour list.
"""

import framefeed as ff
from bench.atoms.lattices import write_crystals
from bench.harness import Result, afresh, drained, main, race, same

FRAMES, CUTOFF = 50_000, 6.0
ATOM_LIMIT, EDGE_LIMIT, FRAME_LIMIT = 1000, 30_000, 80
SIZES, DENSITIES = (2, 28), (0.03, 0.09)


def run(folder):
    """Yield the share of the edges that is real, and the time."""
    path = write_crystals(folder / "a.xyz", FRAMES, *SIZES, densities=DENSITIES)
    atoms = ff.open_atoms(path, cache=folder / "cache")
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
