"""Every name in MACE and ASE that the stand-in relies on, but that they do not promise to keep.

Where one is missing, MACE's own loader is used. This module imports neither by itself.

One more thing cannot be checked: `loader` draws from torch's generators whenever torch's
`DataLoader` would. A change to that would alter the order of frames, but not their contents.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from framefeed.compat.peers import missing_names

TESTED_VERSION = "0.3.17"
_NAMES = (
    "ase.io.extxyz:per_config_properties",
    "mace.cli.run_train:get_dataset_from_xyz",
    "mace.cli.run_train:load_dataset_for_path",
    "mace.cli.run_train:run",
    "mace.data:AtomicData.from_config",
    "mace.data:compute_average_E0s",
    "mace.data:estimate_e0s_from_foundation",
    "mace.data:random_train_valid_split",
    "mace.modules:compute_avg_num_neighbors",
    "mace.modules:scaling_classes",
    "mace.tools:build_default_arg_parser",
    "mace.tools:train",
    "mace.tools.multihead_tools:get_dataset_from_xyz",
    "mace.tools.torch_geometric.dataloader:DataLoader",
)


class NotCovered(BaseException):
    """Ends the set-up of a run that needs MACE's own loader. Its text is the reason.

    It is no `Exception`, because MACE would report one of those as a failure of its own.
    """


def warn_of_own_loader(reason: object) -> None:
    """Warn that framefeed stands aside, and say why."""
    warnings.warn(f"{reason}, so MACE's own loader is used.", stacklevel=2)


def missing_hooks() -> list[str]:
    """Return those of the names that the installed MACE and ASE lack."""
    return missing_names(_NAMES)


@contextmanager
def replaced(values: Mapping[tuple[object, str], object]) -> Iterator[None]:
    """Give attributes other values for a while. Each key is an object, and a name in it."""
    with ExitStack() as stack:
        for (owner, name), value in values.items():
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)
        yield
