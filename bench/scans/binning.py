"""ff.Bin and ff.Mask through ff.Loader, beside reading the input once; shuffled, warm cache."""

import numpy as np
import torch
from torch.nn.functional import avg_pool2d

import framefeed as ff
from bench.harness import CORES, Result, Rival, afresh, drained, main, on_every_core, race, same

BATCH = 32
SCAN_BYTES = 512 << 20  # Far more than a processor's cache.
TARGET = 1 / 1.5


def reading(scan):
    """Every byte once, in order, by NumPy's quickest reduction."""
    shares = np.array_split(scan.reshape(len(scan), -1).view(np.uint32), CORES)

    def work(core):
        shares[core].max()
        return len(shares[core])

    return on_every_core(work)


def in_numpy(frames, factors, bad, mean):
    down, across = factors
    height, width = frames.shape[1] // down, frames.shape[2] // across
    frames = frames if bad is None else np.where(bad, 0, frames)
    windows = frames[:, : height * down, : width * across].reshape(-1, height, down, width, across)
    return torch.from_numpy((np.mean if mean else np.sum)(windows, (2, 4), np.float64))


def pooled(frames, factors, bad, mean):
    """Do as `in_numpy` by torch's pooling, which is several times quicker."""
    frames = torch.from_numpy(frames).float()
    if bad is not None:
        frames.masked_fill_(torch.from_numpy(bad), 0)
    return avg_pool2d(frames, factors, divisor_override=None if mean else 1)


def in_torch(scan, factors, bad, mean):
    """A contender that pools a share of the batches on each core."""
    batches = torch.randperm(len(scan)).split(BATCH)

    def work(core):
        for indices in batches[core::CORES]:
            pooled(scan[indices.numpy()], factors, bad, mean)
        return sum(map(len, batches[core::CORES]))

    return on_every_core(work)


def binned(path, factors, masked=False, mean=False, target=None):
    scan = np.asarray(np.load(path, mmap_mode="r"))
    bad = np.random.default_rng(0).random(scan.shape[1:]) < 0.01 if masked else None
    ops = [*([ff.Mask(bad)] if masked else []), ff.Bin(factors, mean)]
    dataset = ff.open_frames(path).transform("frames", *ops)
    with ff.Loader(dataset, BATCH, shuffle=True, device="cpu") as loader:
        for _, batch in zip(range(4), loader, strict=False):
            for peer in in_numpy, pooled:
                expected = peer(scan[batch["frame_index"].numpy()], factors, bad, mean)
                same(batch["frames"].double(), expected.double())
        times = race({"ours": drained(afresh(loader), len(scan)), "floor": reading(scan)})
    times |= race({"torch": in_torch(scan, factors, bad, mean)}, rounds=1)
    label = f"{'Mask, ' * masked}Bin({factors}{', mean=True' * mean})"
    label += f" of {scan.shape[1]}² {scan.dtype}"
    ours = times["ours"]
    yield Result(label, "floor: reading the input", ours, times["floor"], target, rival=Rival.FLOOR)
    yield Result(label, "memmap and torch's avg_pool2d", ours, times["torch"], rival=Rival.GENERAL)


def saved_scan(folder, side, dtype):
    shape = SCAN_BYTES // (side * side * np.dtype(dtype).itemsize), side, side
    counts = np.random.default_rng(0).integers(0, 250, shape, np.uint8)
    np.save(path := folder / "scan.npy", counts.astype(dtype))
    return path


def run(folder):
    torch.set_num_threads(1)  # The peer has a thread for each core already.
    path = saved_scan(folder, 256, "uint16")
    yield from binned(path, (4, 4), target=TARGET)
    yield from binned(path, (4, 4), masked=True)
    yield from binned(path, (4, 4), mean=True)
    for factors in ((2, 2), (3, 3), (8, 8)):
        yield from binned(path, factors)
    yield from binned(saved_scan(folder, 514, "uint8"), (5, 5))
    yield from binned(saved_scan(folder, 192, "uint32"), (2, 2), masked=True)
    yield from binned(saved_scan(folder, 128, "float32"), (4, 4))


if __name__ == "__main__":
    main(run)
