"""Do the work of PtyRAD's `Initializer.init_measurements` without loading the scan.

Each of its steps becomes an op on a dataset. What a step has to know about the whole scan comes
from a pass over the file.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from framefeed import Cast, Clip, Crop, DataError, Dataset, Orient, Pad, Scale
from framefeed.analysis.moments import Moments
from framefeed.analysis.statistics import host_batches
from framefeed.base.dtypes import Array, Ints
from framefeed.base.errors import check_choice
from framefeed.compat.ptyrad.files import NotStreamableError
from framefeed.compat.ptyrad.internals import normalize_patterns, pad_patterns, record_resampling
from framefeed.compat.ptyrad.loader import FIELD, StreamedScan
from framefeed.compat.ptyrad.opening import open_scan
from framefeed.datasets.columns import decoded_column, from_columns
from framefeed.routes.sources import Decoder
from framefeed.storage import paths

_WHOLE_SCAN_OPTIONS = ("meas_add_source_size", "meas_add_detector_blur", "meas_add_poisson_noise")
_NEGATIVE_MODES = ("clip_neg", "clip_value", "subtract_min", "subtract_value")


class _Survey(NamedTuple):
    """What one pass over a scan finds."""

    mean: Array
    """The mean pattern, in float64."""
    least: float
    """The smallest value."""
    totals: Array
    """The sum of each pattern."""


def prepare_measurements(initializer: Any, resident: bool) -> None:
    """Set the initializer's measurements, statistics and sizes.

    If this raises `NotStreamableError`, it has changed nothing, so PtyRAD can take over.
    """
    params, variables = initializer.init_params, initializer.init_variables
    _require_streamable(params)
    dataset = open_scan(initializer.init_params_original | _file_options(params))
    dataset = dataset.transform(FIELD, Cast(torch.float32), _orientation(params.get("meas_flipT")))
    survey = _survey(dataset, "Averaging the scan")
    variables["meas_raw_avg"] = survey.mean.astype(np.float32)

    cropped = _crop(dataset, params)
    if cropped is not dataset:
        dataset = cropped
        survey = _survey(dataset, "Averaging the cropped scan")
    removal = params.get("meas_remove_neg_values") or {}
    if survey.least < 0 or removal.get("force"):
        dataset = _remove_negatives(dataset, removal, survey.least)
        survey = _survey(dataset, "Averaging without negative values")
    if not np.isfinite(survey.mean).all():
        frame = dataset.source_index(np.argmin(np.isfinite(survey.totals)))
        raise DataError(f"Pattern {frame} of {dataset.parts[0].name} holds NaN or infinity.")

    # These steps look only at the mean, so PtyRAD can take them on a scan of that one pattern.
    mean = normalize_patterns(initializer, survey.mean[None].astype(np.float32))
    gain = mean.sum(dtype=np.float64) / survey.mean.sum()
    dataset = dataset.transform(FIELD, Scale(gain))
    totals = survey.totals * gain
    padded = pad_patterns(initializer, mean)
    record_resampling(initializer, padded)
    if variables["on_the_fly_meas_padded"] is not None:
        totals += variables["on_the_fly_meas_padded"].sum()
    elif padded.shape != mean.shape:  # Asked to precompute; padding each batch gives the same.
        rows, columns = np.subtract(padded.shape, mean.shape)[1:].tolist()
        margins = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
        dataset = dataset.transform(FIELD, Pad(margins, padded))
        totals += padded.sum() - mean.sum(dtype=np.float64)
    variables["meas_avg_pattern"] = padded[0].astype(np.float32)
    variables["meas_total_ints"] = totals.astype(np.float32)
    variables["measurements"] = StreamedScan(dataset, resident)


def _file_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that say which array to load, and how its axes lie.

    Users may edit these between calls. The counts that go with them stay as first given.
    """
    names = "meas_source", "meas_params", "meas_permute", "meas_reshape"
    return {name: params.get(name) for name in names}


def _orientation(flags: Any) -> Orient:
    """Return the op for `meas_flipT`: a flag each for up-down, left-right and transposing."""
    up_down, left_right, transpose = (bool(int(flag)) for flag in flags or (0, 0, 0))
    return Orient(flip_rows=up_down, flip_cols=left_right, transpose=transpose)


def _require_streamable(params: Mapping[str, Any]) -> None:
    """Raise `NotStreamableError` for an option that needs the whole scan in memory."""
    for option in _WHOLE_SCAN_OPTIONS:
        if params.get(option):
            raise NotStreamableError(option)
    if params.get("meas_export") not in (None, False):
        raise NotStreamableError("meas_export")
    pad_mode = (params.get("meas_pad") or {}).get("mode")
    resample_mode = (params.get("meas_resample") or {}).get("mode")
    # After padding on the fly, PtyRAD resamples on the fly too, whatever was asked for.
    if resample_mode == "precompute" and pad_mode != "on_the_fly":
        raise NotStreamableError("meas_resample with mode 'precompute'")


def _survey(dataset: Dataset, label: str) -> _Survey:
    """Read the whole scan once, under a progress bar with this label."""
    moments = Moments(StreamedScan(dataset).shape[1:])
    totals = np.empty(len(dataset))
    for patterns in host_batches(dataset, FIELD, label, None):
        totals[moments.count : moments.count + len(patterns)] = patterns.sum(axis=(1, 2))
        moments.add(patterns)
    result = moments.result()
    return _Survey(result.mean.numpy(), result.min, totals)


def _crop(dataset: Dataset, params: dict[str, Any]) -> Dataset:
    """Apply `meas_crop`, and write the new counts to `params`.

    If it cuts nothing off, the very same dataset is returned.
    """
    ranges = params.get("meas_crop")
    if ranges is None:
        return dataset
    scan = params["pos_N_scan_slow"], params["pos_N_scan_fast"]
    sides = (*scan, *StreamedScan(dataset).shape[1:])
    spans = [
        range(side)[slice(*ends)] if ends else range(side)
        for side, ends in zip(sides, ranges, strict=False)
    ]
    if len(ranges) != 4 or not all(spans):
        raise ValueError(f"meas_crop must keep a part of each of the axes {sides}, not {ranges}.")
    if tuple(map(len, spans)) == sides:
        return dataset
    slow, fast, rows, columns = spans
    frames = np.arange(len(dataset)).reshape(scan)[np.ix_(slow, fast)].ravel()
    params["pos_N_scan_slow"], params["pos_N_scan_fast"] = len(slow), len(fast)
    params["pos_N_scans"], params["meas_Npix"] = len(frames), len(columns)
    window = Crop((rows.start, rows.stop, columns.start, columns.stop))
    return dataset.subset(frames).transform(FIELD, window)


def _remove_negatives(dataset: Dataset, removal: Mapping[str, Any], least: float) -> Dataset:
    """Apply `meas_remove_neg_values` to a scan whose smallest value is `least`."""
    mode = check_choice(
        "meas_remove_neg_values' mode", removal.get("mode", "clip_neg"), _NEGATIVE_MODES
    )
    value = {"clip_neg": 0, "subtract_min": least}.get(mode, removal.get("value"))
    if value is None:
        raise ValueError(f"meas_remove_neg_values needs a value with the mode {mode!r}.")
    if mode.startswith("subtract"):
        return dataset.transform(FIELD, Scale(offset=-value), Clip(min=0))
    if value <= 0:
        return dataset.transform(FIELD, Clip(min=0))
    scan = StreamedScan(dataset)
    column = decoded_column(_Thresholded(scan, value), len(scan), scan.shape[1:], "float32")
    return from_columns({FIELD: column}, dataset)


class _Thresholded(Decoder):
    """A decoder that zeroes values under a threshold, which no op does."""

    def __init__(self, scan: StreamedScan, threshold: float) -> None:
        self._scan, self._threshold = scan, threshold

    @property
    def name(self) -> str:
        """The name of the scan's file."""
        return str(self._scan.dataset.parts[0].name)

    @property
    def is_remote(self) -> bool:
        """Whether the scan is in a bucket."""
        return paths.is_remote(self.name)

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        """Return the patterns, and the offset of each in bytes."""
        patterns = self._scan[frames]
        np.putmask(patterns, patterns < self._threshold, 0)
        return patterns, np.arange(len(frames)) * patterns[0].nbytes
