"""The frames that a chunk is asked for."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from framefeed.base.dtypes import Ints


class Request(NamedTuple):
    """The frames of several batches: batch `b` is `frames[bounds[b]:bounds[b + 1]]`."""

    frames: Ints
    bounds: Ints

    @classmethod
    def of(cls, batches: Sequence[Ints]) -> "Request":
        """From index arrays that are in range and not empty."""
        return cls(np.concatenate(batches), np.array([0, *accumulate(map(len, batches))]))
