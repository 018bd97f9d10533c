"""Systems for the tests, and the comparison with DeePMD's two readers."""

import dataclasses

import h5py
import numpy as np
import torch

import framefeed as ff
from tests.support import assert_same, load, saved, write_system


def write_molecules(root, frames=(5, 4), **per_atom):
    """Three systems that can be trained on: periodic, not periodic, and with its own type order."""
    rng = np.random.default_rng(0)
    for name, atoms, type_map in (("a", 7, "CHO"), ("b", 9, "CHO"), ("c", 8, "OCH")):
        widths = {key: ndof * atoms for key, ndof in {"force": 3, **per_atom}.items()}
        types = rng.permutation(np.arange(atoms) % 3)
        write_system(
            root / name, types, frames, type_map, name != "b", energy=1, virial=9, **widths
        )
        for number, count in enumerate(frames):
            folder = root / name / f"set.{number:03}"
            saved(folder / "coord.npy", 4 * rng.random((count, 3 * atoms)))
            if name != "b":
                saved(folder / "box.npy", np.tile(9 * np.eye(3).ravel(), (count, 1)))
    return root


def to_hdf5(root, path, **options):
    """The same tree in one file. `options` are h5py's, for the arrays."""
    with h5py.File(path, "w") as file:
        for source in root.rglob("*"):
            name = str(source.relative_to(root))
            if source.suffix == ".npy":
                array = np.load(source)
                file.create_dataset(
                    name, data=array, **(options if array.ndim and array.size else {})
                )
            elif source.name == "type.raw":
                file[name] = np.loadtxt(source, int, ndmin=1)
            elif source.name == "type_map.raw":
                file[name] = np.array(source.read_text().split(), "S")
            elif source.name == "nopbc":
                file[name] = True
    return path


def peer(path, labels, **options):
    from deepmd.utils.data import DeepmdData

    data = DeepmdData(str(path), shuffle_test=False, **options)
    for label in labels:
        arguments = dataclasses.asdict(label)
        name, source = arguments.pop("name"), arguments.pop("reduce")
        data.reduce(name, source) if source else data.add(name, **arguments)
    return data


def assert_equals_peer(path, labels, executor=None, reader="frame", **options):
    """Every frame of one system equals what DeePMD's `frame` or `set` reader gives."""
    data = peer(path, labels, **options)
    fields = [*labels, "numb_copy", *["real_natoms_vec"] * data.mixed_type]
    batch = load(ff.open_deepmd(path, fields=fields, **options), **(executor or {}))
    assert batch.pop("frame_index").tolist() == list(range(data.nframes))
    assert batch.pop("pbc").tolist() == [data.pbc] * data.nframes
    assert ("box" in batch) == data.pbc
    if reader == "frame":
        parts = [data.get_single_frame(frame, 1) for frame in range(data.nframes)]
    else:
        parts = [
            {key: value if np.ndim(value) == 0 else value[frame] for key, value in items.items()}
            for items in map(data._load_set, data.dirs)
            for frame in range(len(items["coord"]))
        ]
    data._create_memmap.cache_clear()  # It holds a descriptor for each file.
    ignored = {"fid", "find_coord", "find_box", "type", "box", "atype"}
    assert batch.keys() - ignored == parts[0].keys() - ignored
    sums = {label.name for label in labels if label.reduce}
    for key, ours in batch.items():
        theirs = np.stack([part["type" if key == "atype" else key] for part in parts])
        if key in sums:  # NumPy adds in pairs.
            torch.testing.assert_close(ours, torch.from_numpy(theirs), rtol=1e-14, atol=0)
        else:
            assert_same(ours, theirs if reader == "frame" else theirs.reshape(ours.shape))
    return batch
