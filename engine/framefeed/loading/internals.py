"""A Loader's inner parts, for the wrappers in this package."""

from typing import TYPE_CHECKING

from framefeed.loading.loader import Loader
from framefeed.loading.options import Settings
from framefeed.loading.ordering import BatchSize
from framefeed.plan.spec import BatchSpec

if TYPE_CHECKING:
    from framefeed.loading.throttle import Throttle


class LoaderInternals:
    """What a wrapper, such as `dali.Pipeline`, may know of a loader beyond its public members.

    It is a class apart because a member of `Loader` would be public, and would have to last.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def spec(self) -> BatchSpec:
        """The fields of the loader's batches, and how they are collated."""
        return self._loader._placement.spec

    @property
    def batch_size(self) -> BatchSize:
        """The argument of that name, which is 1 with a `batch_sampler`."""
        return self._loader._ordering.batch_size

    @property
    def seed(self) -> int:
        """The argument of that name."""
        return self._loader._ordering.seed

    @property
    def rank(self) -> int:
        """This process's rank at present. Starting torch.distributed may change it."""
        return self._loader._shard().rank

    @property
    def position(self) -> float:
        """The batches of this epoch that all ranks have been handed."""
        return self._loader._cursor.done[1]

    @property
    def settings(self) -> Settings | None:
        """The present device and threads, or None while the loader waits to learn its GPU."""
        placement = self._loader._placement
        return placement.engine.settings if placement.has_started else None

    @property
    def throttle(self) -> "Throttle | None":
        """What bounds the memory that waits for the consumer's streams. None on the CPU."""
        return self._loader._placement.engine.throttle

    def follow_program(self) -> Settings:
        """Move the loader to the program's GPU as a new epoch would, and return its settings."""
        return self._loader._follow_program().engine.settings
