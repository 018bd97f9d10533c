"""The panels that `framefeed inspect --plot` draws for frames that are images."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from framefeed import Dataset, statistics
from framefeed.analysis.statistics import host_batches
from framefeed.base.dtypes import Array, Shape
from framefeed.cli.plot_colours import colour_scale, draw_image

Panel: TypeAlias = Callable[[Any], None]
"""Draws on a Matplotlib `Axes`."""

LEAST_SIDE = 4
"""A plane with a shorter side is no image."""
_MOST_AVERAGED = 10_000
_MOST_SCAN_VALUES = 1 << 32  # A 256 x 256 scan of 256 x 256 patterns.


def spread_frames(length: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced frames of a dataset of this length, and at least one."""
    count = max(1, min(length, most))
    frames: list[int] = np.linspace(0, length - 1, count).round().astype(int).tolist()
    return frames


def as_real(tensor: torch.Tensor) -> Array:
    """Return the values as float64. Complex ones give their magnitudes."""
    return (tensor.abs() if tensor.is_complex() else tensor).double().numpy()


def plane_shape(shape: Shape) -> Shape | None:
    """Return a frame's shape without its axes of length 1, if it then is that of an image."""
    sides = tuple(side for side in shape if side != 1)
    return sides if len(sides) == 2 and min(sides) >= LEAST_SIDE else None


def image_panels(dataset: Dataset, shape: Shape) -> tuple[list[Panel], str]:
    """Return panels for sample frames, their mean and a scan's bright field, and a title.

    `shape` is the `plane_shape` of the frames.
    """
    field = dataset.fields["frames"]
    scan = [side for side in dataset.scan_shape or () if side > 1]
    is_scan = len(scan) == 2 and len(field.shape) == 2
    shown = spread_frames(len(dataset), 4 if is_scan else 5)  # So that there are six panels.
    images = {f"Frame {frame:,}": dataset[frame]["frames"] for frame in shown}
    averaged = dataset.subset(spread_frames(len(dataset), _MOST_AVERAGED))
    mean = statistics(averaged, "frames", skip_nan=True).mean
    images[f"Mean of {len(averaged):,} frames"] = mean
    planes = np.stack([as_real(image).reshape(shape) for image in images.values()])
    # Dectris detectors mark bad pixels with the type's maximum, and there may be many.
    if field.dtype in (torch.uint16, torch.uint32):
        planes[:, planes[-1] > torch.iinfo(field.dtype).max - 0.5] = np.nan
    # The mean of sparse counts is far below one count, so it has a scale of its own.
    scales = [colour_scale(planes[:-1])] * len(shown) + [colour_scale(planes[-1:])]
    panels: list[Panel] = [
        partial(draw_image, plane, name, scale)
        for plane, name, scale in zip(planes, images, scales, strict=True)
    ]
    if is_scan:
        disc = _bright_disc(planes[-1])
        panels[-1] = partial(_draw_with_outline, disc, panels[-1])
        panels.append(_bright_field_panel(dataset, scan, disc))
    title = f"{len(dataset):,} frames of {field.shape}"
    if scales[0].linear_up_to is not None:
        title += ", logarithmic colours"
    return panels, title


def _bright_disc(mean: Array) -> Array:
    """Return where the mean pattern is above half its height. A median keeps hot pixels out."""
    usable = np.isfinite(mean)
    padded = np.pad(np.where(usable, mean, mean[usable].min(initial=0)), 1, "edge")
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, (3, 3)), axis=(2, 3))
    disc: Array = usable & (smooth >= (smooth.min() + smooth.max()) / 2)
    return disc


def _bright_field_panel(dataset: Dataset, scan: list[int], disc: Array) -> Panel:
    """Return a panel of each position's sum in the disc, on a coarser grid for a huge scan."""
    step = math.ceil(math.sqrt(len(dataset) * disc.size / _MOST_SCAN_VALUES))
    positions = np.arange(len(dataset)).reshape(scan)[::step, ::step]
    batches = host_batches(dataset.subset(positions.ravel()), "frames", "Bright field", None)
    inside = (torch.from_numpy(patterns[:, disc]) for patterns in batches)
    sums = np.concatenate([as_real(pixels).sum(axis=1) for pixels in inside])
    title = "Virtual bright field"
    if step > 1:
        title += f", in steps of {step}"
    image = sums.reshape(positions.shape)
    return partial(draw_image, image, title, colour_scale(image[None]), colours="gray")


def _draw_with_outline(region: Array, panel: Panel, axes: Any) -> None:
    """Draw a panel, and on it the outline of the bright field."""
    panel(axes)
    if region.any() and not region.all():
        axes.contour(region, [0.5], colors="cyan", linewidths=0.8)
        axes.set_title(f"{axes.get_title()}; bright field outlined", fontsize=10)
