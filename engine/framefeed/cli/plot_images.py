"""The panels that `framefeed inspect --plot` draws for frames that are images."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from framefeed import Dataset, statistics
from framefeed.loading.internal import Array, host_batches

Panel: TypeAlias = Callable[[Any], None]
"""Draws on a Matplotlib `Axes`."""

_MOST_AVERAGED = 10_000
_MOST_SCAN_VALUES = 1 << 32  # A 256 x 256 scan of 256 x 256 patterns.


def spread(length: int, most: int) -> list[int]:
    picks: list[int] = (
        np.linspace(0, length - 1, max(1, min(length, most))).round().astype(int).tolist()
    )
    return picks


def real(tensor: torch.Tensor) -> Array:
    return (tensor.abs() if tensor.is_complex() else tensor).double().numpy()


def image_panels(dataset: Dataset) -> tuple[list[Panel], str]:
    """Sample frames, their mean, a scan's bright-field image, and a title for them all."""
    field = dataset.fields["frames"]
    scan = [side for side in dataset.scan_shape or () if side > 1]
    is_scan = len(scan) == 2 and len(field.shape) == 2
    sample = dataset.subset(spread(len(dataset), _MOST_AVERAGED))
    images = {f"Frame {i:,}": dataset[i]["frames"] for i in spread(len(dataset), 5 - is_scan)}
    images[f"Mean of {len(sample):,} frames"] = statistics(sample, "frames").mean
    stack = np.stack([real(image) for image in images.values()])
    planes = stack.reshape(len(images), -1, *stack.shape[-2:]).mean(axis=1)
    # Dectris detectors mark bad pixels with the type's maximum, which would drown all the others.
    if field.dtype in (torch.uint16, torch.uint32):
        planes[:, planes[-1] > torch.iinfo(field.dtype).max - 0.5] = np.nan
    norm, logarithmic = _colour_scale(planes)
    panels: list[Panel] = [
        partial(_image, *pair, norm) for pair in zip(planes, images, strict=True)
    ]
    if is_scan:
        disc = _bright_disc(planes[-1])
        panels[-1] = partial(_outlined, disc, panels[-1])
        panels.append(_bright_field(dataset, scan, disc))
    notes = ", planes averaged" * (stack.ndim > 3) + ", logarithmic colours" * logarithmic
    return panels, f"{len(dataset):,} frames of {field.shape}{notes}"


def _colour_scale(planes: Array) -> tuple[Any, bool]:
    """A Matplotlib norm, and whether it is logarithmic."""
    from matplotlib import colors

    finite = np.append(planes[np.isfinite(planes)], [] if np.isfinite(planes).any() else [0])
    low, high = float(finite.min()), float(finite.max())
    # Diffraction patterns span many decades, and a linear scale would show only their centre.
    typical = float(np.median(finite[finite > 0])) if high > 0 else 0
    if high > 50 * typical > 0 and low > -10 * typical:
        return colors.SymLogNorm(typical, 0.3, max(low, 0), high), True
    return colors.Normalize(low, high), False


def _bright_disc(mean: Array) -> Array:
    """Where the mean pattern is above half its height. A median keeps hot pixels from counting."""
    usable = np.isfinite(mean)
    padded = np.pad(np.where(usable, mean, mean[usable].min(initial=0)), 1, "edge")
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, (3, 3)), axis=(2, 3))
    disc: Array = usable & (smooth >= (smooth.min() + smooth.max()) / 2)
    return disc


def _bright_field(dataset: Dataset, scan: list[int], disc: Array) -> Panel:
    """The sum within the disc at each position, or on a coarser grid for a very large scan."""
    step = math.ceil(math.sqrt(len(dataset) * disc.size / _MOST_SCAN_VALUES))
    positions = np.arange(len(dataset)).reshape(scan)[::step, ::step]
    batches = host_batches(dataset.subset(positions.ravel()), "frames", "Bright field", None)
    inside = (torch.from_numpy(patterns[:, disc]) for patterns in batches)
    sums = np.concatenate([real(pixels).sum(axis=1) for pixels in inside])
    title = "Virtual bright field" + f", in steps of {step}" * (step > 1)
    return partial(_image, sums.reshape(positions.shape), title, None, colours="gray")


def _image(values: Array, title: str, norm: Any, axes: Any, colours: str = "magma") -> None:
    shown = axes.imshow(values, norm=norm, cmap=colours, interpolation="nearest")
    axes.figure.colorbar(shown, ax=axes, shrink=0.85, format="%g")
    axes.set_title(title, fontsize=10)
    axes.locator_params(integer=True)


def _outlined(region: Array, panel: Panel, axes: Any) -> None:
    panel(axes)
    if region.any() and not region.all():
        axes.contour(region, [0.5], colors="cyan", linewidths=0.8)
        axes.set_title(f"{axes.get_title()}; bright field outlined", fontsize=10)
