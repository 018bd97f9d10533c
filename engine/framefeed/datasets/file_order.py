"""The order of a dataset's files, which a saved state has to find again."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from framefeed.formats.numeric_order import TextOrder


class FileOrder(NamedTuple):
    """The lists of files, systems or arrays that a dataset's fields were joined from."""

    pieces: tuple[tuple[tuple[str, ...], ...], ...] = ()
    """Each of `lists`, cut into the names that each member of a `concat` has brought.

    They are joined only when asked for, so that many subsets of one dataset share its names.
    """
    text_orders: tuple[TextOrder, ...] = ()
    """The order as text of each glob or folder for which that differs from the numeric one."""

    @property
    def lists(self) -> list[tuple[str, ...]]:
        """Lists of names. The first is the first field's, or all fields' if they share files."""
        return [tuple(chain.from_iterable(pieces)) for pieces in self.pieces]

    @classmethod
    def of(cls, names: Iterable[str], text_orders: Iterable[TextOrder | None] = ()) -> "FileOrder":
        """Return the order of one list. `text_orders` may have an entry for each of its names."""
        distinct = {id(order): order for order in text_orders if order is not None}
        return cls(pieces=((tuple(names),),), text_orders=tuple(distinct.values()))

    @classmethod
    def end_to_end(cls, orders: Sequence["FileOrder"]) -> "FileOrder":
        """Return the order of datasets that are joined end to end."""
        firsts = tuple(piece for order in orders for first in order.pieces[:1] for piece in first)
        others = (pieces for order in orders for pieces in order.pieces[1:])
        return cls((firsts, *others), cls.side_by_side(orders).text_orders)

    @classmethod
    def side_by_side(cls, orders: Sequence["FileOrder"]) -> "FileOrder":
        """Return the order of fields that describe the same frames."""
        return cls(
            tuple(chain.from_iterable(order.pieces for order in orders)),
            tuple(chain.from_iterable(order.text_orders for order in orders)),
        )
