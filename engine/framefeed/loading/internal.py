"""All that `compat` and `cli` may use beside the public interface. It may change in any release."""

from collections.abc import Sequence

from framefeed.base.dtypes import Array, Ints, Shape, to_numpy
from framefeed.base.errors import did_you_mean, one_of, whole_number
from framefeed.base.indices import as_array, selection
from framefeed.base.optional import installed
from framefeed.base.progress import progress_bar
from framefeed.datasets import folder as folders
from framefeed.datasets import inspection
from framefeed.datasets.atoms import cache as atom_cache
from framefeed.datasets.atoms import registry as atom_files
from framefeed.datasets.columns import columns_of, decoded_column, from_columns, ragged_columns
from framefeed.datasets.contents import ATOM, is_atomistic
from framefeed.datasets.dataset import as_dataset
from framefeed.datasets.deepmd.dataset import dataset_of, wanted_keys
from framefeed.datasets.deepmd.labels import Label
from framefeed.datasets.deepmd.systems import System, find_systems, key_of
from framefeed.datasets.detect import layout_of
from framefeed.datasets.inspection import files_of
from framefeed.devices.executor import Batch
from framefeed.formats.address import stored_arrays
from framefeed.formats.arrays import NoDefaultError, StoredArray
from framefeed.formats.registry import recognised
from framefeed.loading.diagnosis import diagnose
from framefeed.loading.engine import Engine, Stats
from framefeed.loading.feed import Feed
from framefeed.loading.gathering import GatheringFeed
from framefeed.loading.loader import Loader
from framefeed.loading.options import choose_device
from framefeed.loading.statistics import Moments, host_batches
from framefeed.plan.column import Column
from framefeed.read import paths
from framefeed.read.sources import Memory
from framefeed.read.stores import File

__all__ = [  # noqa: RUF022
    # Types, and checks on arguments.
    "Array", "Batch", "Ints", "Shape", "Stats", "as_array", "did_you_mean", "one_of", "selection",
    "to_numpy", "whole_number",
    # Datasets as columns.
    "ATOM", "Column", "as_dataset", "columns_of", "decoded_column", "from_columns",
    "is_atomistic", "ragged_columns",
    # Files as a peer's options name them.
    "File", "atom_files", "dataset_of", "folders", "is_plain", "key_of",
    "recognised", "stored_arrays", "systems_at",
    # Loading.
    "GatheringFeed", "Moments", "choose_device", "engine_of", "host_batches",
    # What the commands show.
    "NoDefaultError", "diagnose", "files_of", "inspection", "installed", "layout_of",
    "atom_cache", "paths", "progress_bar",
]  # fmt: skip


def engine_of(owner: Feed | Loader) -> Engine:
    return owner._engine


def systems_at(
    addresses: Sequence[str], requests: Sequence[str | Label], nested: bool = False
) -> list[System]:
    """The DeePMD systems at these very addresses, or below them too, with the arrays that the
    requests need."""
    return find_systems(addresses, wanted_keys(requests).__contains__, nested=nested)


def is_plain(array: StoredArray) -> bool:
    """Whether its bytes lie in C order with no gaps, so that it can be given any other shape."""
    return isinstance(array.holder, File | Memory) and not array.fortran and not array.gap
