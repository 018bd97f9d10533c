"""Resident graphs of about 27 atoms with edges, shuffled, batch 64, inside nvalchemi's DataLoader.

Both datasets are built from equal batches of eight fields, and both loaders have the default
settings; torch has the number of threads that is best for nvalchemi. A time is that of whole
epochs, the sampler included. Memory is the growth of anonymous memory in a new process that builds
the dataset, lets go of the batch and runs an epoch; a small dataset is run first, so that imported
and compiled code is not counted.
"""

import ctypes
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from nvalchemi.data import Batch
from nvalchemi.data.datapipes import DataLoader, InMemoryDataset

from bench.harness import CORES, Result, Rival, anonymous_bytes, drained, main, race, same
from framefeed.compat import nvalchemi as compat

GRAPHS, BATCH = 9600, 64
KINDS = {"ours": compat.InMemoryDataset, "theirs": InMemoryDataset}


def graphs(count, edges_per_atom):
    """Return one `Batch` of random graphs with 10 to 44 atoms."""
    random = torch.Generator().manual_seed(0)

    def values(*shape):
        return torch.rand(shape, generator=random)

    def graph(atoms):
        edges = atoms * edges_per_atom
        return {
            "atomic_numbers": torch.randint(1, 10, (atoms,), generator=random),
            "positions": values(atoms, 3),
            "forces": values(atoms, 3),
            "neighbor_list": torch.randint(atoms, (edges, 2), generator=random),
            "shifts": values(edges, 3),
            "energy": values(1, 1),
            "cell": values(1, 3, 3),
            "pbc": values(1, 3) > 0.5,
        }

    sizes = torch.randint(10, 45, (count,), generator=random).tolist()
    return Batch.from_raw_dicts([graph(atoms) for atoms in sizes])


def settled_bytes():
    """Return the anonymous memory in use, once all that is free has been given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return anonymous_bytes()


def megabytes(kind, edges_per_atom):
    """Return the memory that one of `KINDS` holds after an epoch. Run it in a new process."""
    torch.set_num_threads(1)

    def after_an_epoch(count):
        dataset = KINDS[kind](graphs(count, edges_per_atom))
        drained(lambda: DataLoader(dataset, batch_size=BATCH, shuffle=True), count)()
        return dataset

    after_an_epoch(4 * BATCH)
    before = settled_bytes()
    dataset = after_an_epoch(GRAPHS)
    grown = settled_bytes() - before
    dataset.close()
    return grown / 1e6


def best_threads(batch):
    """Return the number of torch threads that suits nvalchemi's gathering best."""

    def with_threads(count):
        torch.set_num_threads(count)
        return sum(len(batch[indices]) for indices in torch.randint(GRAPHS, (20, BATCH)))

    times = race({count: partial(with_threads, count) for count in {1, CORES}}, 3)
    return min(times, key=times.get)


def compare(edges_per_atom):
    """Check that both datasets give the same epoch, and time it."""
    torch.set_num_threads(1)
    batch = graphs(GRAPHS, edges_per_atom)
    torch.set_num_threads(best_threads(batch))
    loaders = {
        name: DataLoader(kind(batch), batch_size=BATCH, shuffle=True)
        for name, kind in KINDS.items()
    }
    epochs = []
    for loader in loaders.values():
        torch.manual_seed(0)
        epochs.append(list(loader))
    for ours, theirs in zip(*epochs, strict=True):
        assert ours.keys == theirs.keys
        for name, tensor in theirs:
            same(ours[name], tensor)
        for level in ("atoms", "edges"):
            same(ours.level_ptr(level), theirs.level_ptr(level))
    del epochs, ours, theirs
    gc.freeze()  # Collecting nvalchemi's imports before each run would take longer than the run.
    times = race({name: drained(each.__iter__, GRAPHS) for name, each in loaders.items()}, 11)
    gc.unfreeze()
    label = f"Resident graphs, {edges_per_atom} edges per atom, batch {BATCH}"
    return Result(
        label,
        "nvalchemi's InMemoryDataset",
        times["ours"],
        times["theirs"],
        8,
        "µs/graph",
        rival=Rival.PEER,
    )


def run(folder):
    """Yield the times for two densities of edges, and then the memory."""
    threads = torch.get_num_threads()
    results = [compare(4), compare(16)]
    torch.set_num_threads(threads)
    yield from results
    with ProcessPoolExecutor(
        len(KINDS), multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        ours, theirs = pool.map(megabytes, KINDS, [16] * len(KINDS))
    label = f"Memory of {GRAPHS:,} resident graphs, 16 edges per atom"
    yield Result(label, "nvalchemi's InMemoryDataset", ours, theirs, 1, "MB")


if __name__ == "__main__":
    main(run)
