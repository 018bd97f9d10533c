"""The stored arrays that PtyRAD's `meas_params` name."""

import importlib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framefeed import DataError, Raw
from framefeed.loading.internal import (
    NoDefaultError,
    Shape,
    inspection,
    installed,
    paths,
    recognised,
    stored_arrays,
)

_SCAN_AXES = (3, 4)
_EMPAD_GAP = 1024


class NotStreamableError(Exception):
    """Only PtyRAD itself can do what its text names."""


def file_arrays(meas_params: Mapping[str, Any], expected: Shape) -> list[Any]:
    """What PtyRAD would load; or, of a file that it cannot, what framefeed does."""
    path, key = paths.name_of(meas_params["path"]), meas_params.get("key")
    if not paths.exists(path):
        raise paths.missing(path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".npy":
        return _arrays(f"{path}#0")  # As np.load, which ignores arrays that were appended.
    if suffix == ".raw":
        frame, gap = tuple((meas_params.get("shape") or expected)[1:]), meas_params.get("gap")
        header = meas_params.get("offset") or 0
        return _arrays(
            Raw(path, "float32", frame, header=header, gap=_EMPAD_GAP if gap is None else gap)
        )
    if suffix in (".tif", ".tiff"):
        try:
            return _arrays(f"{path}#0")  # As tifffile.imread.
        except (DataError, ImportError) as error:
            raise NotStreamableError(f"this TIFF file ({str(error).rstrip('.')})") from None
    if (kind := recognised(path)) is None:
        raise NotStreamableError(
            "MATLAB files older than 7.3" if suffix == ".mat" else f"{suffix} files"
        )
    if suffix == ".zarr":
        return _zarr_arrays(path, key or _only_scan(path), meas_params.get("zarr_kwargs") or {})
    if key:
        arrays = _arrays(f"{path}#{key.replace('.', '/') if kind == 'hdf5' else key}")
    else:
        arrays = _unnamed_arrays(path)
    # PtyRAD takes a dataset of these files as it is stored, whatever its group says.
    as_stored = suffix in (".h5", ".hdf5") and arrays[0].frame_ndim is None
    return [array._replace(frames_last=False) for array in arrays] if as_stored else arrays


def _zarr_arrays(path: str, key: str, options: Mapping[str, Any]) -> list[Any]:
    """zarr itself serves for its own options, and for codecs that only it has."""

    def own() -> list[Any]:
        return [a._replace(frames_last=False) for a in _arrays(f"{path}#{key}" if key else path)]

    if not paths.is_local(path):  # zarr would look for credentials in its own way.
        if options:
            raise ValueError(f"zarr_kwargs work only on local files, and {path} is none.")
        return own()
    if not options and installed("imagecodecs"):
        with suppress(DataError):
            return own()
    zarr = importlib.import_module("zarr")
    return _arrays(zarr.open(path, mode="r", path=key.lstrip("/") or None, **options))


def _unnamed_arrays(path: str) -> list[Any]:
    """The only array that could be a scan, as for PtyRAD, or else the file's default."""
    scans = _scans_in(path)
    try:
        default = _arrays(path)
        if len(scans) != 1 or len(default) > 1:
            return default
    except DataError as error:
        if not (len(scans) == 1 or (scans and isinstance(error, NoDefaultError))):
            raise
    return _arrays(f"{path}#{_only_scan(path)}")


def _scans_in(path: str) -> list[str]:
    shapes = inspection.members_at(path)
    return [name for name, shape in shapes.items() if len(shape) in _SCAN_AXES]


def _only_scan(path: str) -> str:
    """Its selector, which is empty if there is none."""
    if len(names := _scans_in(path)) > 1:
        raise DataError(
            f"{path} holds several arrays that could be the scan: {', '.join(names[:30])}. Name "
            "one as the key in meas_params."
        )
    return names[0] if names else ""


def _arrays(source: Any) -> list[Any]:
    return stored_arrays(source, "meas_params")
