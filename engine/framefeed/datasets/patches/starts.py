"""The field `patch_start`, whose values are worked out from the patches' numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framefeed.base.dtypes import Array, Element, Ints
from framefeed.base.threads import Workers
from framefeed.datasets.runs import conversion_recipe, decoded_run
from framefeed.formats.boxes import Corners, CornerTable
from framefeed.plan.column import NO_AXIS, Column, column_from_runs
from framefeed.routes.remote import RemoteReader
from framefeed.routes.sources import BlockDecoder

PATCH_START = "patch_start"
PATCH_PART = "patch_part"


def start_column(parts: Sequence[Corners]) -> Column:
    """Return the column of each patch's corner, given the corners of each part."""
    recipe = conversion_recipe(Element("int64"), "int64")
    sources = {corners: CornerSource(corners) for corners in set(parts)}
    runs = (
        decoded_run(len(corners), sources[corners], (corners.rank,), recipe, 8 * corners.rank)
        for corners in parts
    )
    return column_from_runs(runs, axis=NO_AXIS)


@dataclass(frozen=True, eq=False)
class CornerSource(BlockDecoder):
    """A source whose frames are corners. One reader serves all such sources in a single call."""

    corners: Corners
    access = "gathered"
    is_versioned = True  # A patch's corner never changes.

    @property
    def name(self) -> str:
        return PATCH_START

    @property
    def layout(self) -> "_CornerReaderFactory":
        return _CornerReaderFactory()

    def decode(self, frames: Ints) -> tuple[Array, Ints]:
        corners = self.corners.at(frames)
        return corners, np.arange(len(frames)) * corners[0].nbytes


@dataclass(frozen=True)
class _CornerReaderFactory:
    """The `BlockLayout` of every `CornerSource`."""

    bitshuffled_bytes: int = 0

    def reader(
        self, sources: Sequence[CornerSource], io: str, remote: RemoteReader
    ) -> "_CornerReader":
        return _CornerReader(CornerTable([source.corners for source in sources]))


class _CornerReader(NamedTuple):
    """The `BlockReader` of corners, which reads nothing."""

    table: CornerTable

    def read(self, members: Ints, frames: Ints, targets: Ints, workers: Workers) -> dict[str, int]:
        self.table.write(members, frames, targets)
        return {}

    def stored_waves(self, members: Ints, frames: Ints, targets: Ints, **options: Any) -> None:
        """Return None, since there is nothing for a GPU to decode."""
