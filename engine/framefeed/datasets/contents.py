"""What a dataset holds: columns, and what is known of the frames as a whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Element, Ints, Shape
from framefeed.base.errors import did_you_mean
from framefeed.base.locks import cached_property
from framefeed.base.redaction import quoted
from framefeed.datasets.atoms.schema import AtomSchema
from framefeed.datasets.counting_axes import CountingAxes
from framefeed.datasets.file_order import FileOrder
from framefeed.datasets.member_pairs import ArrayMatch
from framefeed.datasets.patches.files import FilePatches
from framefeed.datasets.texts import TextValues
from framefeed.ops.stages import Rows
from framefeed.order.run_labels import RunLabels
from framefeed.plan.column import Column, Run, column_from_runs, index_type
from framefeed.plan.selection import select, sliced_starts
from framefeed.plan.spec import FRAME_INDEX
from framefeed.routes.sources import FrameNumbers

ATOM = "atom"
"""The `Column.axis` of the fields that have a row for each atom."""


class Numbering(NamedTuple):
    """The number that each frame had before any subset."""

    column: Column
    """Its offsets are those numbers, so it is sliced, picked and joined as the fields are."""
    total: int
    """The frames that there were."""

    @classmethod
    def identity(cls, total: int) -> "Numbering":
        """Return the numbering of `total` frames of which no subset has been taken."""
        run = Run(total, FrameNumbers("numbers"), (), (Rows(Element("int64"), "int64"),), stride=1)
        return cls(column_from_runs([run]), total)


@dataclass(frozen=True, eq=False)
class Contents:
    """What a `Dataset` holds. The rest of the package gets it from `contents` in dataset.py."""

    given_columns: Mapping[str, Column] | Callable[[], Mapping[str, Column]]
    """The columns, or a picklable function that works them out when they are first needed."""
    part_names: tuple[str, ...]
    frame_parts: RunLabels
    """Each frame's part, as a position in `part_names`."""
    type_map: tuple[str, ...] | None = None
    """The name of each atom type, in DeePMD data."""
    names: tuple[str, ...] | None = None
    """The name of each frame, in a feature folder."""
    numbering: Numbering | None = None
    """None unless a subset has been taken."""
    scan_shape: Shape | None = None
    """The axes that counted the frames before any subset, if there were several."""
    texts: tuple[TextValues, ...] = ()
    """The text values. A subset leaves them as they are, since `numbering` finds its frames."""
    units: str | None = None
    """The physical units in words, where the format fixes them."""
    field_units: Mapping[str, str] = field(default_factory=dict)
    """The unit of each field, where it is known for some frames. `ff.Scale` makes it unknown."""
    schema: AtomSchema | None = None
    """What the keys of atomistic data mean. Only `open_atoms` and `open_deepmd` set it."""
    file_order: FileOrder = FileOrder()  # noqa: RUF009 (It is immutable.)
    """The files that it was joined from, if its opener can take several."""
    counting_axes: CountingAxes = CountingAxes()  # noqa: RUF009 (It is immutable.)
    """What masks and further fields have to agree with. A subset has none."""
    matches: Mapping[str, tuple[ArrayMatch, ...]] = field(default_factory=dict)
    """What each field's wildcards matched, as further fields' have to. A subset has none."""
    patches: tuple[FilePatches, ...] = ()
    """Where the patches of each file lie. As for `texts`, `numbering` finds a subset's."""

    def __post_init__(self) -> None:
        if not callable(self.given_columns):
            _require_unreserved(self.given_columns)

    def __len__(self) -> int:
        return int(self.frame_parts.starts[-1])

    @cached_property
    def columns(self) -> Mapping[str, Column]:
        """The column of each field. The first use may read every file's header."""
        if not callable(self.given_columns):
            return self.given_columns
        columns = self.given_columns()
        _require_unreserved(columns)
        return columns

    @property
    def description(self) -> str:
        """What a message calls it."""
        first, *others = self.part_names
        return f"{first} and {len(others):,} more" if others else first

    @property
    def text_keys(self) -> list[str]:
        """The keys of the text values, each once, but for those that only spell numbers."""
        return list(dict.fromkeys(text.key for text in self.texts if not text.only_numbers))

    def column(self, field: str) -> Column:
        """Return the column of a field that the user has named, or raise a `ValueError`."""
        if field not in self.columns:
            raise ValueError(
                f"The dataset has no field {quoted(field)}. {did_you_mean(field, self.columns)}"
            )
        return self.columns[field]

    def subset(self, frames: range | Ints) -> "Contents":
        """Return the contents of these frames, which must be in range."""
        numbering = self.numbering or Numbering.identity(len(self))
        if not isinstance(frames, range):
            frames = frames.astype(index_type(len(self)), copy=False)
        # No field has this name, so the numbering can go along under it, and share their index.
        columns = select({**self.columns, FRAME_INDEX: numbering.column}, frames)
        frame_parts = _select_labels(self.frame_parts, frames)
        names = self.names and tuple(map(self.names.__getitem__, frames))
        numbering = numbering._replace(column=columns.pop(FRAME_INDEX))
        return replace(
            self,
            given_columns=columns,
            frame_parts=frame_parts,
            names=names,
            numbering=numbering,
            counting_axes=CountingAxes(),
            matches={},
        )

    def sized_field(self) -> str | None:
        """Return the field whose first axis is a frame's size, or None if all are scalars.

        Fields with a row for each atom come first, and then those whose first axis varies.
        """

        def precedence(name: str) -> tuple[bool, bool]:
            column = self.columns[name]
            return column.axis != ATOM, column.shape[0] is not None

        with_axes = (name for name, column in self.columns.items() if column.shape)
        return min(with_axes, key=precedence, default=None)

    def sizes(self, frames: Ints, field: str | None) -> Ints:
        """Return the rows that each of these frames has in `field`, or ones if that is None."""
        return np.ones(len(frames), np.int64) if field is None else self.column(field).rows(frames)


def _select_labels(labels: RunLabels, frames: range | Ints) -> RunLabels:
    """Return the labels of these frames.

    Where the frames are in order, only the ends of the runs have to be found among them.
    """
    starts, ids = labels
    if isinstance(frames, range):
        starts = sliced_starts(starts, frames)
        ids = ids if frames.step > 0 else ids[::-1]
    elif len(frames) > len(ids) and (frames[1:] >= frames[:-1]).all():
        starts = np.searchsorted(frames, starts.astype(frames.dtype))
    else:
        return RunLabels.from_frames(labels.at(frames))
    # Drop the runs that are now empty, and join neighbours that then have the same label.
    filled = np.flatnonzero(np.diff(starts))
    firsts, ids = RunLabels.from_frames(ids[filled])
    return RunLabels(np.append(starts[filled], len(frames))[firsts], ids)


def is_atomistic(columns: Mapping[str, Column]) -> bool:
    """Return whether any field has a row for each atom."""
    return any(column.axis == ATOM for column in columns.values())


def _require_unreserved(columns: Mapping[str, Column]) -> None:
    """Refuse a field whose name every batch uses for something else."""
    if FRAME_INDEX in columns:
        raise ValueError(f"No field may be called {FRAME_INDEX!r}: every batch has that key.")
