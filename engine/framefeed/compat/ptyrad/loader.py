"""The stand-in for `ptyrad.io.dataloader.MeasDataLoader`."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Subset

from framefeed import Cast, DataError, Dataset, Feed, Pad, Resample, open_frames
from framefeed.base.dtypes import Array, to_numpy
from framefeed.base.indices import as_array, selected_frames
from framefeed.base.locks import cached_property
from framefeed.datasets.columns import dataset_columns, from_columns
from framefeed.datasets.dataset import as_dataset
from framefeed.loading.options import choose_device
from framefeed.routes.sources import Memory, real_sources

FIELD = "frames"


class StreamedScan:
    """What PtyRAD gets in place of its array of patterns. Indexing it reads them.

    Args:
        dataset: One with a single field, or with a field called `frames`.
        resident: If given, it overrules the loader's `preload_data`.

    Attributes:
        dataset: The patterns alone, as the field `frames`.
        shape, size, dtype, ndim: Those that the NumPy array would have.
    """

    ndim = 3

    def __init__(self, dataset: Dataset, resident: bool | None = None) -> None:
        field = next(iter(dataset.fields)) if len(dataset.fields) == 1 else FIELD
        column = dataset_columns(dataset.transform(field))[field]  # Raises if there is none.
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
        """Reads the patterns to the CPU, in their own type."""
        dtype = self.dataset.fields[FIELD].dtype
        return MeasDataLoader(self.dataset, preload_data=False, device="cpu", dtype=dtype)


class MeasDataLoader:
    """Read diffraction patterns by index, as PtyRAD's `MeasDataLoader` does, but from their file.

    Indexing gives patterns on `device`, which are cast, set in the `meas_padded` template, and
    resampled. An index is an integer, a slice, a mask, or integers in a list, array or tensor of
    any shape. In a tuple, what follows the first index picks pixels of the result. It needs no
    PtyRAD. See docs/ptyrad.md#the-loader-alone.

    Args:
        meas_arr: An array, as for PtyRAD, or any other source of `ff.open_frames`, whose last two
            axes are a pattern. Or a dataset with one field, or with a field called `frames`.
        preload_data: Whether to keep the scan on the device, in its stored type. With None, arrays
            in memory are preloaded, and all else is streamed.
        device: Where the patterns go. "auto" is a GPU if there is one, and None is the CPU.
        dtype: The type of the patterns that are returned.
        meas_padded: An image in which each pattern is set.
        meas_padded_idx: The pattern's half-open window in that image: top, bottom, left, right.
        meas_scale_factors: Two factors by which the rows and columns are resampled, with the
            intensity conserved.

    Attributes:
        N_scans: The number of patterns.
        meas_arr: The NumPy array that was given, or else an object with its `shape`, `size` and
            `dtype`, which reads patterns when it is indexed.
        preload_data, device, dtype, meas_scale_factors: The settings that are in use.
        meas_padded, meas_padded_idx: Those arguments as CPU tensors, or None.

    Raises:
        MemoryError: The scan is to be preloaded, and does not fit.

    Example:
        >>> from framefeed.compat.ptyrad import MeasDataLoader
        >>> np.save("scan.npy", np.ones((4, 4, 8, 8), np.uint16))
        >>> loader = MeasDataLoader("scan.npy", device="cpu", meas_scale_factors=(2, 2))
        >>> len(loader), loader[[5, 0, 15]].shape
        (16, torch.Size([3, 16, 16]))
        >>> loader.close()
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
            scan = StreamedScan(as_dataset(scan))
        elif not isinstance(scan, StreamedScan):
            scan = StreamedScan(open_frames(scan, frame_ndim=2))
        if scan.resident is not None:
            preload_data = scan.resident
        elif preload_data is None:
            preload_data = type(meas_arr) in (np.ndarray, torch.Tensor)
        self.meas_arr = meas_arr if isinstance(meas_arr, np.ndarray) else scan
        self.N_scans = len(scan)
        self.preload_data = preload_data
        self.dtype = dtype
        if str(device).startswith(("mps", "xpu")):  # A Feed cannot load to these.
            self._feed_device = choose_device("cpu")
            self.device = torch.device(str(device))
        else:
            self._feed_device = choose_device("cpu" if device is None else device)
            self.device = self._feed_device
        self.meas_scale_factors = meas_scale_factors
        self.meas_padded = self.meas_padded_idx = None

        ops: list[Cast | Pad | Resample] = [Cast(dtype)]
        if meas_padded is not None:
            self.meas_padded = torch.asarray(meas_padded, device="cpu", copy=True).float()
            ops.append(_padding_op(self.meas_padded, meas_padded_idx, scan.shape[1:]))
            self.meas_padded_idx = torch.asarray(meas_padded_idx, dtype=torch.int32, device="cpu")
        if meas_scale_factors is not None and any(factor != 1 for factor in meas_scale_factors):
            ops.append(Resample(meas_scale_factors, conserve_intensity=True))
        dataset = scan.dataset.transform(FIELD, *ops)
        self._field = dataset.fields[FIELD]
        on_cpu = self._feed_device.type == "cpu"
        resident = bool(preload_data) and not (on_cpu and _is_in_memory(dataset))
        try:
            self._feed = Feed(dataset, device=self._feed_device, resident=resident)
        except MemoryError as error:
            raise MemoryError(f"{error} Here, that is preload_data=False.") from None

    def __len__(self) -> int:
        return self.N_scans

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Return the patterns that NumPy would for this index."""
        if isinstance(index, tuple):
            if not index or index[0] is ...:
                patterns, pixels = self[:], index
            else:
                patterns, pixels = self[index[0]], index[1:]
            whole_axes = [slice(None)] * (patterns.ndim - 2)
            return patterns[(*whole_axes, *pixels)]
        if index is ...:
            index = slice(None)
        if isinstance(index, slice):
            return self._load(selected_frames(index, self.N_scans))
        numbers = as_array(index)
        if numbers.dtype.kind == "b":
            return self._load(selected_frames(numbers, self.N_scans))
        if numbers.ndim == 1:
            return self._load(numbers)
        patterns = self._load(numbers.reshape(-1))
        return patterns.view(*numbers.shape, *patterns.shape[1:])

    def _load(self, frames: Array) -> torch.Tensor:
        """Return these patterns on the device. `frames` has one axis, and may be empty."""
        if not len(frames):
            shape = [side or 0 for side in self._field.shape]
            return torch.empty(0, *shape, dtype=self._field.dtype, device=self.device)
        patterns = self._feed.load_batches((frames,))[0][FIELD]
        return patterns if self.device is self._feed_device else patterns.to(self.device)

    def close(self) -> None:
        """Release threads, files and preloaded data now, rather than when this is dropped."""
        self._feed.close()


def _padding_op(template: torch.Tensor, window: Any, pattern: tuple[int, ...]) -> Pad:
    """Return the op that sets patterns of the shape `pattern` in a window of the template."""
    if window is None or len(window) != 4 or template.ndim < 2:
        raise ValueError(
            "meas_padded must be an image, and meas_padded_idx the pattern's window in it: (top, "
            "bottom, left, right)."
        )
    window = tuple(map(int, window))
    top, bottom, left, right = window
    height, width = template.shape[-2:]
    margins = top, height - bottom, left, width - right
    if (bottom - top, right - left) != pattern or min(margins) < 0:
        raise ValueError(
            f"meas_padded_idx is {window}, but it must be a half-open window of the pattern's "
            f"shape, {pattern}, inside meas_padded's {(height, width)}."
        )
    return Pad(margins, template)


def _is_in_memory(dataset: Dataset) -> bool:
    """Return whether preloading on the CPU would only make a second copy."""
    return all(
        source.access == "memory" and not isinstance(cast(Memory, source).array, np.memmap)
        for source in real_sources(dataset_columns(dataset)[FIELD].sources)
    )
