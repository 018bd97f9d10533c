"""Neighbour lists, shuffled and with the load included, beside vesin, matscipy and MACE.

The cutoff is 6 Å unless a row says otherwise. The peers' lists are timed alone, on atoms in memory,
with a thread on every core or with one, whichever is quicker. MACE's loader collates graphs that it
has built beforehand, with the number of workers that suits it best. Frames are made up: jittered
lattices of the density of water, or of crystals in skewed cells. Our first batch includes parsing
the file and finding its elements.
"""

import gc
import itertools
import time
from functools import partial

import numpy as np
import torch
import vesin
from matscipy.neighbours import neighbour_list

import framefeed as ff
from bench.atoms.lattices import CRYSTAL, WATER, made_up, of_mixed_sizes, write_crystals
from bench.harness import CORES, Result, Rival, afresh, drained, main, on_every_core, race, same
from framefeed.compat.mace import ToMace

CUTOFF, BATCH = 6.0, 32
MACE_FRAMES = 20_000
PEER_ATOMS = 1 << 14  # A peer is timed on the first frames, with about this many atoms.


def saved(folder, positions, cells):
    offsets = np.cumsum([0, *map(len, positions)])
    is_ragged = not isinstance(positions, np.ndarray)
    rows = np.concatenate(positions) if is_ragged else positions
    arrays = {"positions": rows, "cell": cells, "pbc": np.ones((len(cells), 3), bool)}
    paths = {key: folder / f"{key}{len(cells)}-{offsets[-1]}.npy" for key in arrays}
    for key, array in arrays.items():
        np.save(paths[key], array)
    if is_ragged:
        paths["positions"] = ff.Ragged(paths["positions"], offsets)
    return ff.open_frames(paths)


def loader_of(dataset, batch, *transforms):
    options = {"shuffle": True, "collate": "pack", "device": "cpu"}
    return ff.Loader(dataset, batch, batch_transforms=transforms, **options)


def in_order(i, j, shifts):
    rows = np.column_stack([i, j, shifts]).astype(np.int64)
    return torch.from_numpy(rows[np.lexsort(rows.T[::-1])])


def with_vesin(cutoff):
    calculator = vesin.NeighborList(cutoff=cutoff, full_list=True, n_threads=1)
    return lambda positions, cell: calculator.compute(positions, cell, True, "ijS", copy=False)


def with_matscipy(cutoff):
    options = {"cutoff": cutoff, "pbc": (True,) * 3}
    return lambda positions, cell: neighbour_list("ijS", positions=positions, cell=cell, **options)


def check(loader, peer, positions, cells):
    batch = next(iter(loader))
    bounds = itertools.pairwise(batch["edge_ptr"].tolist())
    for number, (frame, (first, stop)) in enumerate(zip(batch["frame_index"], bounds, strict=True)):
        index = batch["edge_index"][:, first:stop] - batch["positions_ptr"][number]
        ours = in_order(*index, batch["unit_shifts"][first:stop])
        same(ours, in_order(*peer(positions[frame], cells[frame])))


def lists(folder, name, frames, batch, targets, cutoff=CUTOFF):
    positions, cells = frames
    loader = loader_of(saved(folder, positions, cells), batch, ff.Neighbors(cutoff))
    contenders = {"ours": drained(afresh(loader), len(cells))}
    peers = {"vesin": with_vesin, "matscipy": with_matscipy}
    count = PEER_ATOMS * len(cells) // sum(map(len, positions)) // CORES

    def work(lists, core):
        for frame in range(core * count, (core + 1) * count):
            lists[core](positions[frame], cells[frame])
        return count

    for peer in targets:
        own = [peers[peer](cutoff) for _ in range(CORES)]
        check(loader, own[0], positions, cells)
        contenders[peer, "one"] = partial(work, own, 0)
        contenders[peer, "all"] = on_every_core(partial(work, own))
    times = race(contenders, 5)
    for peer, target in targets.items():
        best = min(times[peer, "one"], times[peer, "all"])
        yield Result(name, f"{peer}'s list alone", times["ours"], best, target, rival=Rival.PEER)


def growth(folder):
    contenders = {}
    for frames, atoms in (40, 10_000), (4, 100_000):
        positions, cells = made_up(frames, atoms, WATER, 0)
        loader = loader_of(saved(folder, positions, cells), 1, ff.Neighbors(CUTOFF))
        if atoms == 10_000:
            check(loader, with_vesin(CUTOFF), positions, cells)
        contenders[atoms] = drained(afresh(loader), frames * atoms)
    times = race(contenders)  # Memory is still being touched for the first time in early rounds.
    name = "Neighbours of 100,000 atoms in a frame"
    return Result(name, "10,000 atoms", times[100_000], times[10_000], 1 / 1.3, "µs/atom")


def nothing():
    """What the transform adds to an epoch, or its own time in `stats` if that is more."""
    dataset, batches = ff.open_frames(np.zeros((1 << 17, 8), "f4")), 1 << 14
    plain, passed = (
        ff.Loader(dataset, 8, shuffle=True, device="cpu", batch_transforms=transforms)
        for transforms in ([], [lambda batch: batch])
    )
    times = race({each: drained(each.__iter__, batches) for each in (plain, passed)})
    own = passed.stats.transform_seconds / (passed.stats.frames / 8) * 1e6
    added = max(times[passed] - times[plain], own)
    return Result("A transform that does nothing", "the limit", added, 5, 1, "µs/batch")


def our_graphs(path):
    renamed = {"REF_energy": "energy", "REF_forces": "forces"}
    atoms = ff.open_atoms(path, rename=renamed, cache=path.parent / "cache")
    return loader_of(atoms, BATCH, ff.Neighbors(CUTOFF), ToMace(ff.atom_statistics(atoms).elements))


def to_mace(folder):
    from mace import data, tools
    from mace.tools.torch_geometric.dataloader import DataLoader

    def their_graphs(path):
        _, configs = data.load_from_xyz(str(path), data.KeySpecification.from_defaults())
        table = tools.get_atomic_number_table_from_zs(z for c in configs for z in c.atomic_numbers)
        graphs = [data.AtomicData.from_config(config, table, CUTOFF) for config in configs]
        return DataLoader(graphs, BATCH, shuffle=True)

    small = write_crystals(folder / "small.xyz", 2 * BATCH, 20, 20, prefix="REF_")
    path = write_crystals(folder / "crystals.xyz", MACE_FRAMES, 20, 20, prefix="REF_")
    starts, loaders = [], []
    for make in (our_graphs, their_graphs):
        next(iter(make(small)))  # So that neither imports nor loading compiled code are timed.
        began = time.perf_counter()
        loaders.append(make(path))
        next(iter(loaders[-1]))
        starts.append(time.perf_counter() - began)
    ours, graphs = loaders[0], loaders[1].dataset
    batch = next(iter(ours))
    theirs = next(iter(DataLoader([graphs[frame] for frame in batch.frame_index], BATCH)))
    same(*(in_order(*each.edge_index, each.unit_shifts) for each in (batch, theirs)))
    for key in ("positions", "node_attrs", "cell", "energy", "forces", "batch", "ptr"):
        same(batch[key], theirs[key])
    gc.freeze()  # Collecting among the graphs before each run would take longer than the run.
    contenders, some = {"ours": drained(afresh(ours), MACE_FRAMES)}, graphs[: 64 * BATCH]
    for workers in (0, CORES):
        options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
        contenders[workers] = drained(DataLoader(some, BATCH, **options).__iter__, len(some))
    times = race(contenders, 3)
    gc.unfreeze()
    name, best = "MACE's input, 20-atom crystals", min(times[0], times[CORES])
    yield Result(name, "MACE's preloaded graphs", times["ours"], best, 5, rival=Rival.PEER)
    name = f"First batch for MACE, of {MACE_FRAMES:,} frames"
    yield Result(name, "MACE's loader", *starts, 20, "s", Rival.PEER)


def run(folder):
    water, crystals = made_up(2048, 192, WATER, 0), made_up(16384, 20, CRYSTAL, 0.08)
    yield from lists(folder, "Neighbours, 192-atom water", water, 8, {"vesin": 4, "matscipy": 15})
    yield from lists(folder, "Neighbours, 20-atom crystals", crystals, BATCH, {"vesin": 8})
    name, mixed = "Neighbours within 5.5 Å, 8 to 36 atoms, batch 16", of_mixed_sizes(16384, 8, 36)
    yield from lists(folder, name, mixed, 16, {"vesin": 8}, cutoff=5.5)
    yield growth(folder)
    yield nothing()
    yield from to_mace(folder)


if __name__ == "__main__":
    main(run)
