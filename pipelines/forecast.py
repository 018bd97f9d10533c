"""Train a next-step model on time windows of an array (time, channel, y, x) or (time, y, x).

python pipelines/forecast.py ["era5/*.nc#t2m"]
"""

import argparse

import numpy as np
import torch
from torch import nn

import framefeed as ff


def waves(steps=200):
    """Return two channels of unlike units, in which waves drift."""
    t, c, y, x = np.ogrid[:steps, :2, :16, :32]
    return (280 * c + (1 + 9 * c) * np.sin((x + y - t) * np.pi / 8) * np.cos(t / 7)).astype("f4")


def error(model, batch):
    """Return the mean squared error of the step after each window's first, where it is known."""
    windows = batch["frames"]
    now, later = windows.reshape(len(windows), 2, -1, *windows.shape[-2:]).unbind(1)
    change = model.to(now.device)(now.nan_to_num())
    return (now + change - later)[(later - now).isfinite()].square().mean()


def train(source, device="auto", epochs=4, held_out=24):
    """Yield each epoch's loss on the last steps of each file, which it does not train on."""
    torch.manual_seed(0)
    past, future = np.s_[:-held_out], np.s_[-held_out:]
    steps = ff.open_patches(source, (1,), select=past)
    stats = ff.statistics(steps, "frames", axes=(0, -2, -1), skip_nan=True)
    training, testing = (ff.open_patches(source, (2,), select=times) for times in (past, future))
    gain = torch.ones(training.fields["frames"].shape) / stats.std.clamp(1e-12).view(-1, 1, 1)
    ops = ff.Scale(gain, -gain * stats.mean.view(-1, 1, 1)), ff.Cast(torch.float32)
    batches = ff.Loader(training.transform("frames", *ops), 8, shuffle=True, device=device)
    tests = ff.Loader(testing.transform("frames", *ops), 8, device=device)
    n = stats.mean.numel()
    model = nn.Sequential(nn.Conv2d(n, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, n, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            error(model, batch).backward()
            optimizer.step()
        yield sum(error(model, batch).item() for batch in tests) / len(tests)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="left out, small data is made")
    parser.add_argument("--device", default="auto", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=4, help="default: %(default)s")
    options = parser.parse_args()
    for epoch, loss in enumerate(train(options.path or waves(), options.device, options.epochs)):
        print(f"epoch {epoch}: held-out loss {loss:.5g}", flush=True)
