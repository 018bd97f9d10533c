"""The measurements of `make gpu-check`: `python -m bench.gpu_measure NAME FOLDER`."""

import sys
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import framefeed as ff
from bench.harness import CORES, Result, drained, evict, figure, race, same
from framefeed.base.optional import installed
from framefeed.devices.cuda import device as hardware
from framefeed.read import direct

SIDE, BATCH = 128, 64
FRAME_BYTES = 4 * SIDE * SIDE
_PIECE, _WORKERS = 16 << 20, min(CORES, 8)


def _patterns(count, dtype):
    return np.random.default_rng(0).integers(0, 1000, (count, SIDE, SIDE), np.uint16).astype(dtype)


def _scan(folder, nbytes):
    """A float32 scan of this size, written once."""
    path = folder / f"scan-{nbytes}.npy"
    if not path.exists():
        count = nbytes // FRAME_BYTES
        np.save(path, np.resize(_patterns(min(count, 251), np.float32), (count, SIDE, SIDE)))
    return path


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
    yield "sort atoms", _atoms(folder, frames, False), "coord", "rows_float32", None
    mixed = _atoms(folder, frames, True)
    yield "translate and count types", mixed, "atype", "types", None
    yield "sum over atoms", mixed, "dos", "sums", None
    random = ff.synthetic(max(1, nbytes // FRAME_BYTES), {"x": (SIDE, SIDE)})
    yield "random fill", random, "x", "random", None


def _repeated(device, stream, work, repeats, frames):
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
        if variants[id(kernel)].startswith(prefix):
            launches.append((device, kernel, *arguments))
        launch(device, kernel, *arguments)

    with mock.patch.multiple(hardware.Device, load=noting_load, launch=noting_launch):
        feed = ff.Feed(dataset, device="cuda", backend="native", io="pread")
        (batch,) = feed.load_batches([np.arange(len(dataset))])
    device, *_, stream = launches[0]
    with feed, device.using(stream):
        output = batch[field]
        twin = device.empty(output.shape, output.dtype)
        work = {
            "kernel": lambda: [launch(*arguments) for arguments in launches],
            "copy": lambda: device.copy(twin, output),
        }
        timed = {k: _repeated(device, stream, w, repeats, len(dataset)) for k, w in work.items()}
        times = race(timed, rounds)
        same(twin[-1], dataset[len(dataset) - 1][field], 1e-5)
    return Result(name, "device-to-device copy", times["kernel"], times["copy"], target)


def _bus_time(frames, rounds):
    """Microseconds a frame for a pinned host-to-device copy."""
    device = hardware.Device(0)
    stream, frames = device.new_stream(), min(frames, 1024)
    with device.using(stream):
        source = device.pinned(frames * FRAME_BYTES)
        target = device.empty(source.shape, torch.uint8)
        copy = _repeated(device, stream, lambda: device.copy(target, source), 8, frames)
        return race({"bus": copy}, rounds)["bus"]


class _Mapped(torch.utils.data.Dataset):
    def __init__(self, path):
        self._array = np.load(path, mmap_mode="r")

    def __len__(self):
        return len(self._array)

    def __getitem__(self, index):
        return torch.from_numpy(np.array(self._array[index]))


def streaming(folder, nbytes=1 << 30, rounds=3, workers=_WORKERS):
    """Shuffled epochs against the slower of the bus and a plain read, and against DataLoader."""
    path, frames, piece = _scan(folder, nbytes), nbytes // FRAME_BYTES, bytearray(_PIECE)
    dataset, bus = ff.open_frames(path), _bus_time(frames, rounds)
    backends = ["native", *["dali"] * installed("nvidia.dali")]

    def plain_read():
        with open(path, "rb", buffering=0) as file:
            deque(iter(lambda: file.readinto(piece), 0), maxlen=0)
        return frames

    with ExitStack() as stack:
        loaders = {
            name: stack.enter_context(
                ff.Loader(dataset, BATCH, shuffle=True, device=0, backend=name)
            )
            for name in backends
        }
        contenders = {name: drained(loader.__iter__, frames) for name, loader in loaders.items()}
        contenders["read"] = plain_read
        # Cold comes first: pages that a warm run has mapped cannot be evicted.
        for cache, before, count in (("cold", lambda: evict(path), 1), ("warm", None, rounds)):
            times = race(contenders, count, before)
            read = times["read"]
            yield f"{cache}: pinned copy {figure(bus)}, plain read {figure(read)} µs/frame"
            for name, loader in loaders.items():
                yield Result(f"{name}, {cache}", "the slower", times[name], max(bus, read), 0.9)
                yield f"  so far {loader.stats.bytes_by_route}, {loader.stats.gds}"
        batch = next(iter(loaders["native"]))
    mapped, where = _Mapped(path), batch["frames"].device
    same(batch["frames"], torch.stack([mapped[i] for i in batch["frame_index"].tolist()]))
    on_gpu = where.type == "cuda"
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": on_gpu}
    peer = torch.utils.data.DataLoader(mapped, BATCH, shuffle=True, **options)

    def peer_epoch():
        (last,) = deque((tensor.to(where, non_blocking=True) for tensor in peer), maxlen=1)
        last[0, 0, 0].item()  # Waits for the copies.
        return frames

    theirs = race({"peer": peer_epoch}, rounds)["peer"]
    for name in backends:
        yield Result(f"{name}, warm", f"pinned DataLoader, {workers} workers", times[name], theirs)


def crossover(folder, nbytes=1 << 30, rounds=2, sizes=tuple(1 << n for n in range(14, 25, 2))):
    """Cold reads of scattered frames of each size, directly and through pinned memory."""
    raw, least = _scan(folder, nbytes), None
    for size in sizes:
        header = 128 + (raw.stat().st_size - 128) % size  # Unaligned, as an npy payload is.
        whole = ff.open_frames(ff.Raw(raw, "uint8", (size,), header=header))
        dataset = whole.subset(np.arange(0, len(whole), 8)[:2048])
        options = {"shuffle": True, "device": 0, "backend": "native"}
        batch = max(1, (4 << 20) // size)
        with (
            ff.Loader(dataset, batch, io="direct", **options) as straight,
            ff.Loader(dataset, batch, io="pread", **options) as pinned,
        ):
            loaders = {"direct": straight, "pinned": pinned}
            contenders = {k: drained(v.__iter__, len(dataset)) for k, v in loaders.items()}
            times = race(contenders, rounds, lambda: evict(raw))
        name = f"{size >> 10:,} KiB, direct by {straight.stats.gds}"
        yield Result(name, "pinned", times["direct"], times["pinned"])
        least = (least or size) if times["direct"] < times["pinned"] else None
    wins = f"from {least >> 10:,} KiB" if least else "at none of the largest sizes"
    yield f"Direct reads win {wins}; auto takes them from {direct.AUTO_BYTES >> 10:,} KiB."


if __name__ == "__main__":
    measurement = {"kernels": kernels, "streaming": streaming, "crossover": crossover}[sys.argv[1]]
    for line in measurement(Path(sys.argv[2])):
        print(line, flush=True)
