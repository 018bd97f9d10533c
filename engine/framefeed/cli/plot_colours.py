"""The colour scales of `framefeed inspect --plot`, and drawing one image with its scale."""

import math
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array

_LEAST_OUTLIERS = 6  # Each frame that is drawn may have been hit at a place of its own.
_OUTLIERS_ARE_ONE_IN = 500
_SPARSE_FRACTION = 0.01
_MOST_SPARSE_SIDE = 128  # With more pixels than this, one alone is too small to see.
_MOST_ASPECT = 6  # A longer image is stretched to fill its panel.
_ARROWS = {
    (False, False): "neither",
    (False, True): "max",
    (True, False): "min",
    (True, True): "both",
}
"""Matplotlib's `extend`, by whether there are values below a scale and above it."""


class ColourScale(NamedTuple):
    """The values that an image's colours span."""

    low: float
    high: float
    linear_up_to: float | None = None
    """If the scale is logarithmic, the value from which it is so."""

    def norm(self) -> Any:
        """Return the scale as Matplotlib takes it."""
        from matplotlib import colors

        if self.linear_up_to is None:
            return colors.Normalize(self.low, self.high)
        return colors.SymLogNorm(self.linear_up_to, 0.3, max(self.low, 0), self.high)


def colour_scale(planes: Array) -> ColourScale:
    """Return one scale for a stack of planes, which a few hot or dead pixels do not set."""
    planes = np.where(np.isfinite(planes), planes, np.nan)
    finite = planes[~np.isnan(planes)]
    if not len(finite):
        return ColourScale(0.0, 0.0)
    middle = float(np.median(finite))
    low, high = -_top_without_outliers(-planes, -middle), _top_without_outliers(planes, middle)
    # An extreme that lies near the rest is no outlier, so ordinary data keeps its whole range.
    margin = (high - low) / 2
    least, greatest = float(finite.min()), float(finite.max())
    low = least if least >= low - margin else low
    high = greatest if greatest <= high + margin else high
    # Diffraction patterns span many decades, and a linear scale would show only their centre.
    if high > 0:
        typical = float(np.median(finite[finite > 0]))
        if high > 50 * typical and low > -10 * typical:
            return ColourScale(low, high, typical)
    return ColourScale(low, high)


def _top_without_outliers(planes: Array, middle: float) -> float:
    """Return the greatest value but for the brightest few pixels, given the median.

    Only pixels above the median count, or sparse counts would all be taken for outliers.
    """
    peaks = np.fmax.reduce(planes)
    bright = np.sort(peaks[peaks > middle])
    if len(bright) == 0:
        return middle
    if len(bright) == 1:  # It shows against a flat background, on any scale.
        return min(float(bright[0]), middle + max(abs(middle), 1))
    outliers = min(_LEAST_OUTLIERS + len(bright) // _OUTLIERS_ARE_ONE_IN, len(bright) // 2)
    return float(bright[-1 - outliers])


def _visible_counts(values: Array, scale: ColourScale) -> Array:
    """Return a large image of sparse counts as the maxima of squares, and any other as it is."""
    step = math.ceil(max(values.shape) / _MOST_SPARSE_SIDE)
    if np.mean(values > scale.low) > _SPARSE_FRACTION:
        return values
    for axis, side in enumerate(values.shape):
        values = np.fmax.reduceat(values, np.arange(0, side, step), axis)
    return values


def draw_image(
    values: Array, title: str, scale: ColourScale, axes: Any, colours: str = "magma"
) -> None:
    """Draw an image with its colour bar, which has an arrow where values lie beyond it."""
    from matplotlib import colormaps

    norm = scale.norm()
    shown = axes.imshow(
        _visible_counts(values, scale),
        extent=(-0.5, values.shape[1] - 0.5, values.shape[0] - 0.5, -0.5),
        norm=norm,
        cmap=colormaps[colours].with_extremes(bad="lightsteelblue"),
        interpolation="nearest",
        aspect="auto" if max(values.shape) > _MOST_ASPECT * min(values.shape) else "equal",
    )
    is_below, is_above = (values < norm.vmin).any(), (values > norm.vmax).any()
    arrows = _ARROWS[bool(is_below), bool(is_above)]
    axes.figure.colorbar(shown, ax=axes, shrink=0.85, format="%g", extend=arrows)
    axes.set_title(title, fontsize=10)
    axes.locator_params(integer=True)
