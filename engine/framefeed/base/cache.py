"""Where derived data is kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(kind: str, root: str | os.PathLike[str] | None = None) -> Path:
    """The folder for one kind of entry. It may not exist yet, and may be deleted at any time."""
    root = root or os.environ.get("FRAMEFEED_CACHE") or user_cache_path("framefeed")
    return Path(root).expanduser() / kind
