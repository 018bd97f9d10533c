"""Stand-ins for nvalchemi's datasets. They yield its own `Batch` objects, so they need it."""

try:
    import nvalchemi.data  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"framefeed.compat.nvalchemi needs nvalchemi, which cannot be imported ({error}): "
        "pip install nvalchemi-toolkit.",
        name="nvalchemi",
    ) from error

from framefeed.compat.nvalchemi.memory import InMemoryDataset
from framefeed.compat.nvalchemi.streamed import Dataset

__all__ = ["Dataset", "InMemoryDataset"]
