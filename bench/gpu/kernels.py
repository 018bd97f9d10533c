"""Each CUDA kernel beside a copy of its output: a measurement of `make gpu-check`."""

from unittest import mock

import numpy as np

import framefeed as ff
from bench.harness import Result, race, same
from framefeed.devices.cuda import device as hardware

SIDE = 128
FRAME_BYTES = 4 * SIDE * SIDE


def _patterns(count, dtype):
    return np.random.default_rng(0).integers(0, 1000, (count, SIDE, SIDE), np.uint16).astype(dtype)


def _atoms(folder, frames, mixed):
    rng, system = np.random.default_rng(0), folder / f"atoms-{mixed}"
    (system / "set.000").mkdir(parents=True, exist_ok=True)
    types = rng.integers(0, 2, (frames, 192))
    np.savetxt(system / "type.raw", types[0] * (not mixed), "%d")
    (system / "type_map.raw").write_text("O\nH\n")
    (system / "nopbc").touch()
    for name in ("coord", "atom_dos"):
        np.save(system / f"set.000/{name}.npy", rng.random((frames, 576), np.float32))
    if mixed:
        np.save(system / "set.000/real_atom_types.npy", types)
    labels = [ff.Label("atom_dos", 3, atomic=True), ff.Label("dos", 3, reduce="atom_dos")]
    return ff.open_deepmd(system, fields=labels if mixed else [])


def _kernel_cases(folder, nbytes):
    """Name, dataset, the field that is the kernel's output, the kernel, and its target."""

    def scan(growth, dtype, *ops):
        count = max(1, int(nbytes / FRAME_BYTES / growth))
        return ff.open_frames(_patterns(count, dtype)).transform("frames", *ops), "frames"

    pad, frames = ff.Pad((32,) * 4), max(2, nbytes // (8 * 576 * 4))
    yield "copy", *scan(1, "f4"), "rows_uint32", 0.8
    yield "cast uint16 to float32", *scan(1, "u2", ff.Cast("float32")), "rows_uint16", 0.8
    yield "pad 128 to 192", *scan(2.25, "f4", pad), "image", 0.8
    yield "enlarge 2x", *scan(4, "f4", ff.Resample(2)), "image", 0.8
    yield "pad and enlarge 2x", *scan(9, "f4", pad, ff.Resample(2)), "image", 0.8
    yield "transpose", *scan(1, "f4", ff.Orient(transpose=True)), "image", None
    yield "bin 2x2", *scan(0.5, "u2", ff.Bin(2)), "bins", None
    yield "sort atoms", _atoms(folder, frames, False), "coord", "rows_float32", None
    mixed = _atoms(folder, frames, True)
    yield "translate and count types", mixed, "atype", "types", None
    yield "sum over atoms", mixed, "dos", "sums", None
    random = ff.synthetic(max(1, nbytes // FRAME_BYTES), {"x": (SIDE, SIDE)})
    yield "random fill", random, "x", "random", None
    volume = _patterns(max(2, 2 * nbytes // FRAME_BYTES), "i2")
    yield (
        "gather boxes",
        ff.open_patches(volume, (2, 48, 48), step=(8, 20, 20)),
        "frames",
        "box_copy",
        None,
    )


def repeated(device, stream, work, repeats, frames):
    def contender():
        for _ in range(repeats):
            work()
        device.wait(stream)
        return repeats * frames

    return contender


def kernels(folder, nbytes=256 << 20, rounds=5, repeats=20):
    """Each kernel against a device-to-device copy of its output."""
    for case in _kernel_cases(folder, nbytes):
        yield _kernel(*case, rounds, repeats)


def _kernel(name, dataset, field, prefix, target, rounds, repeats):
    """The launches of a real chunk are caught and run again; its buffers stay as they are."""
    variants, launches = {}, []
    load, launch = hardware.Device.load, hardware.Device.launch

    def noting_load(device, variant):
        kernel = load(device, variant)
        variants[id(kernel)] = str(variant)
        return kernel

    def noting_launch(device, kernel, *arguments):
        if variants.get(id(kernel), "").startswith(prefix):
            launches.append((device, kernel, *arguments))
        launch(device, kernel, *arguments)

    with mock.patch.multiple(hardware.Device, load=noting_load, launch=noting_launch):
        resident = prefix == "box_copy"  # Only resident boxes are gathered on the device.
        feed = ff.Feed(dataset, device="cuda", backend="native", io="pread", resident=resident)
        feed.load_batches([[0]])
        launches.clear()  # Those of the checks on first use, whose buffers are gone.
        (batch,) = feed.load_batches([np.arange(len(dataset))])
    device, *_, stream = launches[0]
    with feed, device.using(stream):
        output = batch[field]
        twin = device.empty(output.shape, output.dtype)
        work = {
            "kernel": lambda: [launch(*arguments) for arguments in launches],
            "copy": lambda: device.copy(twin, output),
        }
        timed = {k: repeated(device, stream, w, repeats, len(dataset)) for k, w in work.items()}
        times = race(timed, rounds)
        same(twin[-1], dataset[len(dataset) - 1][field], 1e-5)
    return Result(name, "device-to-device copy", times["kernel"], times["copy"], target)
