"""The stand-in for `ptyrad.io.dataloader.MeasDataLoader`."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from framefeed import Cast, DataError, Dataset, Feed, Pad, Resample, open_frames
from framefeed.compat.ptyrad.lookahead import Lookahead
from framefeed.loading.internal import (
    Array,
    as_array,
    as_dataset,
    choose_device,
    columns_of,
    from_columns,
    selection,
    to_numpy,
)

FIELD = "frames"


class Scan:
    """What PtyRAD gets in place of its array of patterns. Indexing it reads them."""

    ndim = 3

    def __init__(self, dataset: Dataset, resident: bool | None = None) -> None:
        """`resident`, if given, overrules the loader's `preload_data`."""
        field = next(iter(dataset.fields)) if len(dataset.fields) == 1 else FIELD
        column = columns_of(dataset.transform(field))[field]  # This names an unknown field.
        match column.shape:
            case (int(height), int(width)):
                self.shape = len(dataset), height, width
            case _:
                raise DataError(
                    "Patterns have two axes of fixed length, but the frames of "
                    f"{dataset.parts[0].name} have shape {column.shape}. Open a 4-D scan with "
                    "frame_ndim=2."
                )
        self.dataset = from_columns({FIELD: column}, like=dataset)
        self.size = math.prod(self.shape)
        self.dtype = to_numpy(torch.empty(0, dtype=dataset.fields[field].dtype, device="cpu")).dtype
        self.resident = resident

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Scan({self.shape}, {self.dtype}, streamed by framefeed)"

    def __getitem__(self, index: Any) -> Array:
        return to_numpy(self._loader[index])

    @cached_property
    def _loader(self) -> "MeasDataLoader":
        return MeasDataLoader(self.dataset, False, "cpu", self.dataset.fields[FIELD].dtype)


class MeasDataLoader:
    """Indexing gives patterns on `device`: cast, set in the `meas_padded` template, and resampled.

    `meas_arr` is an array as for PtyRAD, a dataset, or any other source of `ff.open_frames`, whose
    last two axes are a pattern. `preload_data` keeps the stored type on the device; by default
    arrays in memory are preloaded, and all else is streamed.
    """

    def __init__(
        self,
        meas_arr: Any,
        preload_data: bool | None = None,
        device: str | torch.device | None = "auto",
        dtype: torch.dtype = torch.float32,
        meas_padded: Any = None,
        meas_padded_idx: Any = None,
        meas_scale_factors: Any = None,
    ) -> None:
        scan = meas_arr
        if isinstance(scan, Dataset | Subset):
            scan = Scan(as_dataset(scan))
        elif not isinstance(scan, Scan):
            scan = Scan(open_frames(scan, frame_ndim=2))
        if scan.resident is not None:
            preload_data = scan.resident
        elif preload_data is None:
            preload_data = type(meas_arr) in (np.ndarray, torch.Tensor)
        self.meas_arr = meas_arr if isinstance(meas_arr, np.ndarray) else scan
        self.N_scans, self.preload_data, self.dtype = len(scan), preload_data, dtype
        elsewhere = str(device).startswith(("mps", "xpu"))
        self._source_device = choose_device("cpu" if elsewhere or device is None else device)
        self.device = torch.device(str(device)) if elsewhere else self._source_device
        self.meas_scale_factors = meas_scale_factors
        self.meas_padded = self.meas_padded_idx = None

        ops: list[Cast | Pad | Resample] = [Cast(dtype)]
        if meas_padded is not None:
            self.meas_padded = torch.asarray(meas_padded, device="cpu", copy=True).float()
            ops.append(_pad(self.meas_padded, meas_padded_idx, scan.shape[1:]))
            self.meas_padded_idx = torch.asarray(meas_padded_idx, dtype=torch.int32, device="cpu")
        if meas_scale_factors is not None and any(factor != 1 for factor in meas_scale_factors):
            ops.append(Resample(meas_scale_factors, conserve_intensity=True))
        dataset = scan.dataset.transform(FIELD, *ops)
        self._field = dataset.fields[FIELD]
        resident = preload_data and not (self._source_device.type == "cpu" and _in_memory(dataset))
        try:
            self._feed = Feed(dataset, device=self._source_device, resident=resident)
        except MemoryError as error:
            raise MemoryError(f"{error} Here, that is preload_data=False.") from None
        self._lookahead = Lookahead(self._feed)

    def __len__(self) -> int:
        return self.N_scans

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Takes an integer, a slice, a mask, or integers in a list, array or tensor of any shape.

        In a tuple, what follows the first index picks pixels of the result.
        """
        if isinstance(index, tuple):
            patterns = self[index[0] if index and index[0] is not ... else slice(None)]
            rest = index if index and index[0] is ... else index[1:]
            return patterns[(*[slice(None)] * (patterns.ndim - 2), *rest)]
        if index is ... or isinstance(index, slice):
            return self._load(selection(slice(None) if index is ... else index, self.N_scans))
        if _is_batch_on_gpu(index):
            return self._moved(self._lookahead.load(index)[FIELD])
        numbers = as_array(index)
        if numbers.dtype.kind == "b":
            return self._load(selection(numbers, self.N_scans))
        if numbers.ndim == 1:
            return self._load(numbers)
        patterns = self._load(numbers.reshape(-1))
        return patterns.view(*numbers.shape, *patterns.shape[1:])

    def _load(self, frames: Array) -> torch.Tensor:
        if not len(frames):
            shape = [side or 0 for side in self._field.shape]
            return torch.empty(0, *shape, dtype=self._field.dtype, device=self.device)
        return self._moved(self._feed.load_batches((frames,))[0][FIELD])

    def _moved(self, patterns: torch.Tensor) -> torch.Tensor:
        return patterns if self.device is self._source_device else patterns.to(self.device)

    def close(self) -> None:
        """Release threads, files and preloaded data now, rather than when this is dropped."""
        self._feed.close()


def _is_batch_on_gpu(index: Any) -> bool:
    """As PtyRAD's solver passes them. An inference tensor does not count its edits."""
    if not (isinstance(index, torch.Tensor) and index.is_cuda) or index.is_inference():
        return False
    return index.ndim == 1 and len(index) > 0 and index.dtype != torch.bool


def _pad(template: torch.Tensor, window: Any, pattern: tuple[int, ...]) -> Pad:
    if window is None or len(window) != 4 or template.ndim < 2:
        raise ValueError(
            "meas_padded must be an image, and meas_padded_idx the pattern's window in it: (top, "
            "bottom, left, right)."
        )
    top, bottom, left, right = window = tuple(map(int, window))
    height, width = template.shape[-2:]
    margins = top, height - bottom, left, width - right
    if (bottom - top, right - left) != pattern or min(margins) < 0:
        raise ValueError(
            f"meas_padded_idx is {window}, but it must be a half-open window of the pattern's "
            f"shape, {pattern}, inside meas_padded's {(height, width)}."
        )
    return Pad(margins, template)


def _in_memory(dataset: Dataset) -> bool:
    """Whether preloading on the CPU would only make a second copy."""
    arrays = (getattr(source, "array", None) for source in columns_of(dataset)[FIELD].sources[1:])
    return all(isinstance(a, np.ndarray) and not isinstance(a, np.memmap) for a in arrays)
