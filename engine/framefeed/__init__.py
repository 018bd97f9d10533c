"""Stream scientific data files into torch batches, on the GPU or on a tuned CPU path.

The public interface is the names below, `framefeed.dali` and `framefeed.compat`. Every other
module is private, and may change in any release.
"""

from framefeed.base.collector import paused_collector

with paused_collector():
    from framefeed.analysis.atom_statistics import atom_statistics
    from framefeed.analysis.statistics import statistics
    from framefeed.base.errors import DataError
    from framefeed.datasets.atoms.dataset import open_atoms
    from framefeed.datasets.atoms.neighbors import Neighbors
    from framefeed.datasets.atoms.pad_graphs import PadGraphs
    from framefeed.datasets.concat import concat
    from framefeed.datasets.dataset import Dataset
    from framefeed.datasets.deepmd.dataset import open_deepmd
    from framefeed.datasets.deepmd.labels import Label
    from framefeed.datasets.folder import open_folder
    from framefeed.datasets.frames import open_frames
    from framefeed.datasets.open import open
    from framefeed.datasets.patches.opener import open_patches
    from framefeed.datasets.ragged import Ragged
    from framefeed.datasets.reader import from_reader
    from framefeed.datasets.synthetic import synthetic
    from framefeed.formats.raw import Raw
    from framefeed.loading.feed import Feed
    from framefeed.loading.loader import Loader
    from framefeed.ops import Bin, Cast, Clip, Crop, Mask, Orient, Pad, Resample, Scale
    from framefeed.order.budget import Budget
    from framefeed.order.shuffle import Blocks

__version__ = "0.1.0"

__all__ = [
    "Bin",
    "Blocks",
    "Budget",
    "Cast",
    "Clip",
    "Crop",
    "DataError",
    "Dataset",
    "Feed",
    "Label",
    "Loader",
    "Mask",
    "Neighbors",
    "Orient",
    "Pad",
    "PadGraphs",
    "Ragged",
    "Raw",
    "Resample",
    "Scale",
    "atom_statistics",
    "concat",
    "from_reader",
    "open",
    "open_atoms",
    "open_deepmd",
    "open_folder",
    "open_frames",
    "open_patches",
    "statistics",
    "synthetic",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
