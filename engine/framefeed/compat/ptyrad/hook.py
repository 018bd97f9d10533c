"""PtyRAD has no place for another loader, so two of its names are rebound."""

import warnings
from collections.abc import Mapping
from typing import Any

from framefeed.compat.ptyrad.files import NotStreamableError
from framefeed.compat.ptyrad.loader import MeasDataLoader
from framefeed.compat.ptyrad.preparation import prepare
from framefeed.loading.internal import paths

_originals: dict[tuple[Any, str], Any] = {}


def install(*, resident: bool = False, storage_options: Mapping[str, Any] | None = None) -> None:
    """Make PtyRAD's solver stream the scan that its parameters name, until `uninstall`.

    `resident` keeps the scan on the device, in its stored type. With options that cannot be
    streamed, PtyRAD loads the scan itself, after a warning. `storage_options` are for a scan in
    a bucket.
    """
    import ptyrad
    from ptyrad.core.models import ptycho
    from ptyrad.init.initializer import Initializer

    if not ptyrad.__version__.startswith("1.0."):
        warnings.warn(
            "framefeed prepares scans as PtyRAD 1.0 does, but this is PtyRAD "
            f"{ptyrad.__version__}. Compare a short run with and without it.",
            stacklevel=2,
        )
    uninstall()
    load_whole = Initializer.init_measurements

    def init_measurements(initializer: Any) -> None:
        try:
            with paths.opening(storage_options):
                return prepare(initializer, resident)
        except NotStreamableError as reason:
            warnings.warn(
                f"framefeed cannot stream {reason}, so PtyRAD loads the whole scan.", stacklevel=2
            )
        load_whole(initializer)

    for owner, replacement in (Initializer, init_measurements), (ptycho, MeasDataLoader):
        _originals[owner, replacement.__name__] = getattr(owner, replacement.__name__)
        setattr(owner, replacement.__name__, replacement)


def uninstall() -> None:
    """Undo `install`."""
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
