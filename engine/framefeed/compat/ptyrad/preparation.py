"""What `Initializer.init_measurements` leaves behind, from passes over the file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from framefeed import Cast, Clip, Crop, DataError, Dataset, Orient, Pad, Scale
from framefeed.compat.ptyrad.files import NotStreamableError
from framefeed.compat.ptyrad.loader import FIELD, Scan
from framefeed.compat.ptyrad.opening import open_scan
from framefeed.loading.internal import (
    Array,
    Ints,
    Moments,
    decoded_column,
    from_columns,
    host_batches,
    one_of,
)

_WHOLE_SCAN_OPTIONS = ("meas_add_source_size", "meas_add_detector_blur", "meas_add_poisson_noise")
_NEGATIVE_MODES = ("clip_neg", "clip_value", "subtract_min", "subtract_value")


class _Survey(NamedTuple):
    mean: Array
    least: float
    totals: Array
    """Of each pattern."""


def prepare(initializer: Any, resident: bool) -> None:
    """Set the initializer's measurements, statistics and sizes. Nothing is changed before a
    `NotStreamableError`."""
    params, variables = initializer.init_params, initializer.init_variables
    _require_streamable(params)
    dataset = open_scan(initializer.init_params_original | _file_options(params))
    flips = Orient(*(bool(int(flag)) for flag in params.get("meas_flipT") or ()))
    dataset = dataset.transform(FIELD, Cast(torch.float32), flips)
    survey = _survey(dataset, "Averaging the scan")
    variables["meas_raw_avg"] = survey.mean.astype(np.float32)

    if (cropped := _cropped(dataset, params)) is not dataset:
        dataset, survey = cropped, _survey(cropped, "Averaging the cropped scan")
    removal = params.get("meas_remove_neg_values") or {}
    if survey.least < 0 or removal.get("force"):
        dataset = _without_negatives(dataset, removal, survey.least)
        survey = _survey(dataset, "Averaging without negative values")
    if not np.isfinite(survey.mean).all():
        frame = dataset.source_index(np.argmin(np.isfinite(survey.totals)))
        raise DataError(f"Pattern {frame} of {dataset.parts[0].name} holds NaN or infinity.")

    # These steps look only at the mean, so PtyRAD can take them on a scan of that one pattern.
    mean = initializer._meas_normalization(
        survey.mean[None].astype(np.float32), params.get("meas_normalization")
    )
    gain = mean.sum(dtype=np.float64) / survey.mean.sum()
    dataset, totals = dataset.transform(FIELD, Scale(gain)), survey.totals * gain
    padded = initializer._meas_pad(mean, params.get("meas_pad"))
    initializer._meas_resample(padded, params.get("meas_resample"))
    if variables["on_the_fly_meas_padded"] is not None:
        totals += variables["on_the_fly_meas_padded"].sum()
    elif padded.shape != mean.shape:  # Asked to precompute; padding each batch gives the same.
        rows, columns = np.subtract(padded.shape, mean.shape)[1:].tolist()
        margins = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
        dataset = dataset.transform(FIELD, Pad(margins, padded))
        totals += padded.sum() - mean.sum(dtype=np.float64)
    variables["meas_avg_pattern"] = padded[0].astype(np.float32)
    variables["meas_total_ints"] = totals.astype(np.float32)
    variables["measurements"] = Scan(dataset, resident)


def _file_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """Users may edit these between calls. The counts that go with them stay as first given."""
    names = "meas_source", "meas_params", "meas_permute", "meas_reshape"
    return {name: params.get(name) for name in names}


def _require_streamable(params: Mapping[str, Any]) -> None:
    for option in _WHOLE_SCAN_OPTIONS:
        if params.get(option):
            raise NotStreamableError(option)
    if params.get("meas_export") not in (None, False):
        raise NotStreamableError("meas_export")
    pad, resample = ((params.get(name) or {}).get("mode") for name in ("meas_pad", "meas_resample"))
    if resample == "precompute" and pad != "on_the_fly":
        raise NotStreamableError("meas_resample with mode 'precompute'")


def _survey(dataset: Dataset, label: str) -> _Survey:
    moments, totals = Moments(Scan(dataset).shape[1:]), np.empty(len(dataset))
    for patterns in host_batches(dataset, FIELD, label, None):
        totals[moments.count : moments.count + len(patterns)] = patterns.sum(axis=(1, 2))
        moments.add(patterns)
    result = moments.result()
    return _Survey(result.mean.numpy(), result.min, totals)


def _cropped(dataset: Dataset, params: dict[str, Any]) -> Dataset:
    """Apply `meas_crop`, and write the new counts to `params`."""
    ranges = params.get("meas_crop")
    if ranges is None:
        return dataset
    scan = params["pos_N_scan_slow"], params["pos_N_scan_fast"]
    sides = (*scan, *Scan(dataset).shape[1:])
    spans = [range(n)[slice(*span or [None])] for n, span in zip(sides, ranges, strict=False)]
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


def _without_negatives(dataset: Dataset, removal: Mapping[str, Any], least: float) -> Dataset:
    mode = one_of("meas_remove_neg_values' mode", removal.get("mode", "clip_neg"), _NEGATIVE_MODES)
    value = {"clip_neg": 0, "subtract_min": least}.get(mode, removal.get("value"))
    if value is None:
        raise ValueError(f"meas_remove_neg_values needs a value with the mode {mode!r}.")
    if mode.startswith("subtract"):
        return dataset.transform(FIELD, Scale(offset=-value), Clip(min=0))
    if value <= 0:
        return dataset.transform(FIELD, Clip(min=0))
    scan = Scan(dataset)
    column = decoded_column(_Thresholded(scan, value), len(scan), scan.shape[1:], "float32")
    return from_columns({FIELD: column}, dataset)


class _Thresholded:
    """A decoder that zeroes values under a threshold, which no op does."""

    def __init__(self, scan: Scan, threshold: float) -> None:
        self.name = scan.dataset.parts[0].name
        self._scan, self._threshold = scan, threshold

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        patterns = self._scan[frames]
        np.putmask(patterns, patterns < self._threshold, 0)
        return patterns, np.arange(len(frames)) * patterns[0].nbytes
