"""What a dataset holds: columns, and what is known of the frames as a whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Element, Ints, Shape
from framefeed.base.errors import did_you_mean
from framefeed.datasets.texts import Text
from framefeed.ops.stages import Rows
from framefeed.order.membership import Membership
from framefeed.plan.column import Column, Run, column_of, index_type
from framefeed.plan.selection import select, sliced_starts
from framefeed.plan.spec import FRAME_INDEX
from framefeed.read.sources import Resident

ATOM = "atom"


class Numbering(NamedTuple):
    """The number that each frame had before any subset."""

    column: Column
    """Its offsets are those numbers, so it is sliced, picked and joined as the fields are."""
    total: int

    @classmethod
    def of(cls, total: int) -> "Numbering":
        run = Run(
            total, Resident("numbers", None, 0), (), (Rows(Element("int64"), "int64"),), stride=1
        )
        return cls(column_of([run]), total)


@dataclass(frozen=True, eq=False)
class Contents:
    """What a Dataset holds. The rest of the package reaches it through `contents`."""

    source: Mapping[str, Column] | Callable[[], Mapping[str, Column]]
    """The columns, or a picklable function that works them out when they are first needed."""
    part_names: tuple[str, ...]
    membership: Membership
    type_map: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = None
    numbering: Numbering | None = None
    """None unless a subset has been taken."""
    scan_shape: Shape | None = None
    """The axes that counted the frames before any subset, if there were several."""
    texts: tuple[Text, ...] = ()
    """A subset leaves them as they are, since `numbering` finds its frames in them."""
    units: str | None = None
    """In words, where the format fixes them."""

    def __post_init__(self) -> None:
        if not callable(self.source):
            _unreserved(self.source)

    def __len__(self) -> int:
        return int(self.membership.starts[-1])

    @cached_property
    def columns(self) -> Mapping[str, Column]:
        return _unreserved(self.source()) if callable(self.source) else self.source

    @property
    def label(self) -> str:
        """What a message calls it."""
        first, *others = self.part_names
        return f"{first} and {len(others):,} more" if others else first

    @property
    def text_keys(self) -> list[str]:
        return list(dict.fromkeys(text.key for text in self.texts))

    def column(self, field: str) -> Column:
        if field not in self.columns:
            raise ValueError(
                f"The dataset has no field {field!r}. {did_you_mean(field, self.columns)}"
            )
        return self.columns[field]

    def subset(self, frames: range | Ints) -> "Contents":
        numbering = self.numbering or Numbering.of(len(self))
        if not isinstance(frames, range):
            frames = frames.astype(index_type(len(self)), copy=False)
        columns = select({**self.columns, FRAME_INDEX: numbering.column}, frames)
        membership = _membership_of(self.membership, frames)
        names = self.names and tuple(map(self.names.__getitem__, frames))
        numbering = numbering._replace(column=columns.pop(FRAME_INDEX))
        return replace(
            self, source=columns, membership=membership, names=names, numbering=numbering
        )

    def sized_field(self) -> str | None:
        """The field whose first axis is a frame's size: atoms, else the first that varies."""
        columns = {name: column for name, column in self.columns.items() if column.shape}
        ranked = sorted(
            columns, key=lambda n: (columns[n].axis != ATOM, columns[n].shape[0] is not None)
        )
        return ranked[0] if ranked else None

    def sizes(self, frames: Ints, field: str | None) -> Ints:
        return np.ones(len(frames), np.int64) if field is None else self.column(field).rows(frames)


def _membership_of(membership: Membership, frames: range | Ints) -> Membership:
    """Where the frames are in order, only the ends of the parts have to be found among them."""
    starts, ids = membership
    if isinstance(frames, range):
        starts, ids = sliced_starts(starts, frames), ids[:: 1 if frames.step > 0 else -1]
    elif len(frames) > len(ids) and (frames[1:] >= frames[:-1]).all():
        starts = np.searchsorted(frames, starts.astype(frames.dtype))
    else:
        return Membership.from_frames(membership.of(frames))
    filled = np.flatnonzero(np.diff(starts))
    firsts, ids = Membership.from_frames(ids[filled])
    return Membership(np.append(starts[filled], len(frames))[firsts], ids)


def is_atomistic(columns: Mapping[str, Column]) -> bool:
    return any(column.axis == ATOM for column in columns.values())


def _unreserved(columns: Mapping[str, Column]) -> Mapping[str, Column]:
    if FRAME_INDEX in columns:
        raise ValueError(f"No field may be called {FRAME_INDEX!r}: every batch has that key.")
    return columns
