"""NequIP's batches of 32, shuffled, with atom types and neighbours within 6 Å.

The frames are 50,000 made-up crystals of 15 atoms on average. Both loaders come from NequIP's data
module, with configurations that differ in their `_target_` lines. Its own has read the file into
memory beforehand, and has the number of persistent workers and the neighbour list, matscipy's or
vesin's, that suit it best. It is timed on a part of the frames.
"""

import gc
import os

import numpy as np
import torch
from hydra.utils import instantiate
from nequip.utils.global_state import set_global_state

from bench.atoms.lattices import ELEMENTS, write_crystals
from bench.atoms.padded import CUTOFF, DENSITIES, FRAMES, SIZES
from bench.harness import CORES, Result, Rival, afresh, drained, main, race, same

BATCH, PEER_FRAMES = 32, 2048
OURS = "framefeed.compat.nequip.data_module", "framefeed.compat.nequip.loader"
THEIRS = "nequip.data.datamodule.ASEDataModule", "torch.utils.data.DataLoader"


def loader_of(targets, path, backend="matscipy", **options):
    """Return the loader that a data module makes for one file."""
    steps = {
        "ChemicalSpeciesToAtomTypeMapper": {"model_type_names": ELEMENTS},
        "NeighborListTransform": {"r_max": CUTOFF, "backend": backend},
    }
    config = {
        "_target_": targets[0],
        "seed": 0,
        "test_file_path": str(path),
        "transforms": [{"_target_": f"nequip.data.transforms.{k}", **v} for k, v in steps.items()],
        "test_dataloader": {"_target_": targets[1], "batch_size": BATCH, **options},
    }
    module = instantiate(config, _recursive_=False)
    module.setup("test")
    return module.test_dataloader()[0]


def in_order(batch):
    """Return a batch with its edges sorted."""
    index, shifts = batch["edge_index"], batch["edge_cell_shift"]
    order = np.lexsort([*shifts.T, *index])
    return batch | {"edge_index": index[:, order], "edge_cell_shift": shifts[order]}


def run(folder):
    """Check that both give the same batches, and time them."""
    set_global_state()
    torch.set_num_threads(1)
    os.environ["FRAMEFEED_CACHE"] = str(folder / "cache")
    path = write_crystals(folder / "crystals.xyz", FRAMES, *SIZES, densities=DENSITIES)
    some = f"{path}@:{PEER_FRAMES}"
    for ours, theirs in zip(loader_of(OURS, some), loader_of(THEIRS, some), strict=True):
        ours, theirs = in_order(ours), in_order(theirs)
        assert ours.keys() == theirs.keys()
        for key, tensor in theirs.items():
            same(ours[key], tensor)
    contenders = {"ours": drained(afresh(loader_of(OURS, path, shuffle=True)), FRAMES)}
    for backend in ("matscipy", "vesin"):
        for workers in (0, CORES):
            options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
            peer = loader_of(THEIRS, some, backend, **options)
            contenders[backend, workers] = drained(peer.__iter__, PEER_FRAMES)
    gc.freeze()  # Collecting among its frames before each run would take longer than the run.
    times = race(contenders, 5)
    gc.unfreeze()
    ours = times.pop("ours")
    name = "NequIP's batches, with neighbours"
    yield Result(
        name, "its ASEDataset and DataLoader", ours, min(times.values()), 15, rival=Rival.PEER
    )


if __name__ == "__main__":
    main(run)
