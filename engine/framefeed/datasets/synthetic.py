"""Frames that are made on the device, for measuring a model with no I/O at all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from framefeed.base.errors import whole_number
from framefeed.datasets.contents import Contents
from framefeed.datasets.dataset import Dataset
from framefeed.formats.arrays import require_frame, require_length
from framefeed.ops.stages import Random
from framefeed.order.membership import Membership
from framefeed.order.shuffle import key_of
from framefeed.plan.column import Run, column_of
from framefeed.read.sources import Resident


def synthetic(length: int, fields: Mapping[str, Any], *, seed: int = 0) -> Dataset:
    """Uniform float32 values on [0, 1). `fields` maps a name to a frame shape.

    A value is a pure function of seed, field name and position, the same on CPU and GPU.
    """
    require_length("The synthetic dataset", whole_number("length", length))
    length, seed = whole_number("length", length, 0), whole_number("seed", seed)
    if (
        not isinstance(fields, Mapping)
        or not fields
        or not all(isinstance(name, str) for name in fields)
    ):
        raise TypeError(
            f"fields must map names to frame shapes, as in {{'image': (3, 9, 9)}}, not {fields!r}."
        )
    # With this base and a stride of one, a frame's address is its number.
    numbers = Resident("synthetic", None, 0)
    columns = {}
    for name, given in fields.items():
        sides = given if np.ndim(given) else [given]
        what = f"Each side of {name!r}"
        require_frame(f"field {name!r}", tuple(max(whole_number(what, n), 0) for n in sides))
        shape = tuple(whole_number(what, side, 0) for side in sides)
        key = int(key_of("synthetic", seed, name).view(np.int64)[0])
        columns[name] = column_of([Run(length, numbers, shape, (Random(key),), stride=1)])
    return Dataset(Contents(columns, ("synthetic",), Membership.from_lengths([length])))
