"""Where a Loader is: its epoch, and how far its iterators have come."""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from framefeed.base.errors import whole_number
from framefeed.loading import lightning

_Item = TypeVar("_Item")


class _Visit:
    """A stay in one epoch. Iterators of an earlier visit go on, but no longer move the place."""

    def __init__(self, epoch: int, start: int) -> None:
        self.epoch, self.start = epoch, start
        self.position = start
        self.open: dict[object, int] = {}
        """The position of each iterator that is under way."""
        self.loops = 0
        """The iterators begun since the epoch was named, apart from those inside another's loop."""

    def leave(self, iterator: object, stride: int) -> None:
        """A peek gives the position back to the loop around it. A loop that has passed some kept
        iterator does not give it back to that."""
        own, others = self.open.pop(iterator), list(self.open.values())
        if others and self.position == own:
            self.position = max(others) if own <= self.start + stride else max(own, *others)


class Place:
    """Trainers reach this as `loader.sampler`, to set the epoch."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler
        self.move(0, 0)

    def move(self, epoch: int, position: int) -> None:
        self._visit = _Visit(epoch, position)

    @property
    def epoch(self) -> int:
        return self._visit.epoch

    @property
    def start(self) -> int:
        """Where a new iterator begins."""
        return self._visit.start

    @property
    def position(self) -> int:
        """The batches of this epoch that all ranks have been handed."""
        return self._visit.position

    @property
    def is_stuck(self) -> bool:
        """Whether the next loop is at least the third over these batches. Two are a peek and a
        loop."""
        return self._visit.loops >= 2 and not self._visit.open

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        lightning.finish_resuming()
        if epoch != self.epoch:
            self.move(epoch, 0)
        self._visit.loops = 0
        for owner in (self._batch_sampler, getattr(self._batch_sampler, "sampler", None)):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def walk(
        self, steps: Iterable[tuple[_Item, bool]], stride: int
    ) -> Generator[_Item, None, None]:
        """Hand over batches, each given with whether it is the epoch's last, and follow them."""
        visit, me = self._visit, object()
        following = _Visit(visit.epoch + 1, 0)
        visit.loops += not visit.open
        visit.position = visit.open[me] = visit.start
        try:
            for batch, last in steps:
                # A batch counts when it is handed over: trainers stop without asking for another.
                visit.position = visit.open[me] = visit.open[me] + stride
                if last and self._visit is visit:
                    self._visit, following.open[me] = following, 0
                yield batch
        except GeneratorExit:
            is_peek = len(visit.open) > 1 and visit.open[me] == visit.start + stride
            if is_peek and self._visit is following:  # It has taken an epoch's only batch.
                self._visit = visit
            raise
        finally:
            following.open.pop(me, None)
            visit.leave(me, stride)
        following.position = 0  # What was taken during the last step was only a look ahead.
        if self._visit is visit:
            self._visit = following
