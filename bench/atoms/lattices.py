"""Made-up structures for neighbour lists: atoms on a jittered lattice, in skewed cells."""

import numpy as np

WATER, CRYSTAL = 0.1, 0.073
"""Atoms in a cubic ångström."""
ELEMENTS = ["Mg", "Si", "O"]


def made_up(frames, atoms, density, skew):
    """Return the positions and the cells of frames that have equally many atoms."""
    rng, side = np.random.default_rng(0), int(np.ceil(atoms ** (1 / 3)))
    sites = np.indices((side,) * 3).reshape(3, -1).T
    chosen = np.sort(rng.random((frames, len(sites))).argsort()[:, :atoms])
    cells = (atoms / density) ** (1 / 3) * (np.eye(3) + rng.normal(0, skew, (frames, 3, 3)))
    return (sites[chosen] + rng.uniform(0.2, 0.8, (frames, atoms, 3))) / side @ cells, cells


def of_mixed_sizes(frames, least, most):
    """Return the positions and the cells of crystals of `least` to `most` atoms, in any order."""
    sizes = np.random.default_rng(0).integers(least, most + 1, frames)
    by_size = {n: made_up((sizes == n).sum(), n, CRYSTAL, 0.08) for n in set(sizes.tolist())}
    unused = {n: zip(*made, strict=True) for n, made in by_size.items()}
    positions, cells = zip(*(next(unused[n]) for n in sizes.tolist()), strict=True)
    return positions, np.array(cells)


def write_crystals(path, frames, least, most, *, densities=(CRYSTAL, CRYSTAL), prefix=""):
    """Write crystals of mixed sizes as extended XYZ, and return the path.

    Each has a density between the two `densities`. The labels' keys start with `prefix`.
    """
    rng, texts = np.random.default_rng(1), []
    head = f'%d\nLattice="{" ".join(["%.8f"] * 9)}" {prefix}energy=%.8f pbc="T T T" '
    head += f"Properties=species:S:1:pos:R:3:{prefix}forces:R:3\n"
    lines = [f"{ELEMENTS[min(atom % 5, 2)]}{' %.8f' * 6}\n" for atom in range(most)]
    for positions, cell in zip(*of_mixed_sizes(frames, least, most), strict=True):
        atoms, scale = len(positions), (CRYSTAL / rng.uniform(*densities)) ** (1 / 3)
        rows = np.hstack([scale * positions, rng.normal(size=(atoms, 3))])
        values = atoms, *(scale * cell).flat, rng.normal(-5 * atoms), *rows.ravel().tolist()
        texts.append((head + "".join(lines[:atoms])) % values)
    path.write_text("".join(texts))
    return path
