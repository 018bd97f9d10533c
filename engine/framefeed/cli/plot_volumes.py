"""The panels that `framefeed inspect --plot` draws for frames of three or more axes.

No file says whether an axis counts channels, so a short one is taken to, and each panel's title
gives the index of what it shows. Further axes are cut at their middle.
"""

import math
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from framefeed import DataError, Dataset
from framefeed.base.dtypes import Array, Shape
from framefeed.cli.plot_colours import colour_scale, draw_image
from framefeed.cli.plot_images import LEAST_SIDE, Panel, as_real, spread_frames

_MOST_CHANNELS = 32
_MOST_FRAMES = 3
_PANELS = 9  # Fewer frames are drawn where they would need more.
_MOST_FRAME_VALUES = 1 << 30

_Index: TypeAlias = tuple[int | slice, ...]


class Cuts(NamedTuple):
    """The planes of a frame that are drawn."""

    indices: list[_Index]
    description: str


def choose_cuts(shape: Shape) -> Cuts | None:
    """Return each channel of a frame, or three slices of a volume; None if it has neither."""
    axes = [axis for axis, side in enumerate(shape) if side > 1]
    if len(axes) < 3:
        return None

    def index(plane: list[int]) -> _Index:
        entries: list[int | slice] = [side // 2 for side in shape]
        for axis in plane:
            entries[axis] = slice(None)
        return tuple(entries)

    shortest_leading = min(axes[:-2], key=shape.__getitem__)
    for channel, plane in (axes[-1], axes[-3:-1]), (shortest_leading, axes[-2:]):
        narrowest = min(shape[axis] for axis in plane)
        if shape[channel] <= _MOST_CHANNELS and max(shape[channel] + 1, LEAST_SIDE) <= narrowest:
            middle = index(plane)
            indices = [
                (*middle[:channel], n, *middle[channel + 1 :]) for n in range(shape[channel])
            ]
            return Cuts(indices, f"each channel or slice along axis {channel}")
    z, y, x = axes[-3:]
    if min(shape[z], shape[y], shape[x]) < LEAST_SIDE:
        return None
    return Cuts([index([y, x]), index([z, x]), index([z, y])], "slices through the middle")


def volume_panels(dataset: Dataset, cuts: Cuts) -> tuple[list[Panel], str, int]:
    """Return a panel for each cut of sample frames, a title, and the panels in a row.

    Each cut has a colour scale of its own, since channels have units of their own.
    """
    shape = dataset.fields["frames"].shape
    if math.prod(side or 1 for side in shape) > _MOST_FRAME_VALUES:
        raise DataError(
            f"A frame of {dataset.parts[0].name} has the shape {shape}, which is too large to read "
            "for a picture. To draw some of its planes, add --frame-ndim 2."
        )
    count = min(_PANELS // len(cuts.indices), _MOST_FRAMES)
    # A simulation often starts blank, so a lone frame is taken from the middle.
    frames = spread_frames(len(dataset), count) if count > 1 else [len(dataset) // 2]
    planes = [_read_cuts(dataset, frame, cuts) for frame in frames]
    scales = [colour_scale(np.stack(of_cut)) for of_cut in zip(*planes, strict=True)]
    panels: list[Panel] = [
        partial(draw_image, plane, f"Frame {frame:,} {_format_index(index)}", scale)
        for frame, of_frame in zip(frames, planes, strict=True)
        for plane, index, scale in zip(of_frame, cuts.indices, scales, strict=True)
    ]
    columns = len(scales) if len(scales) <= 4 else math.ceil(math.sqrt(len(scales)))
    return panels, f"{len(dataset):,} frames of {shape}, {cuts.description}", columns


def _read_cuts(dataset: Dataset, frame: int, cuts: Cuts) -> list[Array]:
    """Return copies of one frame's planes, so that the frame need not be kept."""
    values = dataset[frame]["frames"]
    return [as_real(values[index]).copy() for index in cuts.indices]


def _format_index(index: _Index) -> str:
    """Return an index as one would type it: `[3, :, :]`."""
    return f"[{', '.join(':' if isinstance(entry, slice) else str(entry) for entry in index)}]"
