"""A feature folder, with sequences of unequal length and missing labels, into a small regressor.

    python pipelines/features.py [FOLDER]

Each sample is a directory with `features.npy`, of shape (steps, channels), and perhaps `label.npy`,
a number. framefeed pads the sequences and makes the masks, and DALI adds noise.
"""

import numpy as np
import torch
from nvidia.dali import fn

import framefeed as ff
from framefeed.cli.examples import main
from framefeed.dali import Pipeline


def write_clips(root, count=400):
    """The label is a linear function of the mean features. Every tenth sample lacks it."""
    rng = np.random.default_rng(0)
    direction = rng.normal(size=12)
    for number in range(count):
        sample = root / f"clip_{number:04}"
        sample.mkdir(parents=True)
        features = rng.normal(rng.normal(size=12), 0.5, (rng.integers(5, 40), 12))
        np.save(sample / "features.npy", features.astype(np.float16))
        if number % 10:
            np.save(sample / "label.npy", features.mean(0) @ direction)
    return root


def noisy(nodes):
    return {"features": fn.noise.gaussian(nodes["features"], stddev=0.05)}


def pipeline(clips, device="auto", backend="dali"):
    for name in clips.fields:
        clips = clips.transform(name, ff.Cast(torch.float32))
    loader = ff.Loader(clips, 32, shuffle=True, collate="pad", device=device, backend=backend)
    return Pipeline(loader, noisy)


def train(path, device="auto", epochs=4, backend="dali"):
    """Yield each epoch's mean loss."""
    torch.manual_seed(0)
    clips = ff.open_folder(path, keys=["features", "label"])
    model = torch.nn.Linear(clips.fields["features"].shape[-1], 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with pipeline(clips, device, backend) as batches:
        for _ in range(epochs):
            total = 0.0
            for batch in batches:
                real = batch["features_mask"][..., None]
                means = (batch["features"] * real).sum(1) / real.sum(1).clamp(min=1)
                errors = (model.to(means.device)(means)[:, 0] - batch["label"]).square()
                # The label has a mask only if some sample of the folder lacks it.
                loss = (errors * batch.get("label_mask", 1)).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            yield float(total) / len(batches)


if __name__ == "__main__":
    main(__doc__, train, write_clips)
