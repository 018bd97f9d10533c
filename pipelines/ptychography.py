"""Diffraction patterns, padded and resampled, into a small autoencoder.

    python pipelines/ptychography.py [scan.npy | scan.npz#data | scan.h5#/data]

framefeed pads each pattern by a quarter on every side and doubles its resolution, as PtyRAD does on
the fly. DALI turns intensities into amplitudes of unit variance.
"""

import torch
from nvidia.dali import fn, math

import framefeed as ff
from framefeed.cli.examples import main
from framefeed.cli.samples import write_scan
from framefeed.dali import Pipeline

SIDE = 32  # The model works on a coarse copy of each pattern.


def amplitudes(nodes):
    amplitude = math.sqrt(math.max(nodes["frames"], 0.0))
    return {"frames": fn.normalize(amplitude, epsilon=1e-12)}


def pipeline(path, device="auto", backend="dali"):
    scan = ff.open_frames(path, frame_ndim=2)
    rows, columns = (side // 4 for side in scan.fields["frames"].shape)
    scan = scan.transform(
        "frames",
        ff.Cast(torch.float32),
        ff.Pad((rows, rows, columns, columns)),
        ff.Resample((2, 2), conserve_intensity=True),
    )
    loader = ff.Loader(scan, 32, shuffle=True, device=device, backend=backend)
    return Pipeline(loader, amplitudes, layouts={"frames": "HW"})


def train(path, device="auto", epochs=4, backend="dali"):
    """Yield each epoch's mean loss."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(SIDE**2, 16), torch.nn.Linear(16, SIDE**2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with pipeline(path, device, backend) as batches:
        for _ in range(epochs):
            total = 0.0
            for batch in batches:
                patterns = torch.nn.functional.adaptive_avg_pool2d(batch["frames"], SIDE).flatten(1)
                loss = (model.to(patterns.device)(patterns) - patterns).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            yield float(total) / len(batches)


if __name__ == "__main__":
    main(__doc__, train, lambda folder: write_scan(folder / "scan.npy"))
