"""Sources whose frames lie in blocks, in groups that are decoded together.

A scan may have hundreds of files, and a shuffled chunk only a few frames from each.
"""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from framefeed.base.dtypes import Ints
from framefeed.base.threads import Workers
from framefeed.jit.records import Records
from framefeed.read.sources import BlockLayout


class BlockReaders:
    """A reader for each layout among the sources with these `ids`, made on first use."""

    def __init__(self, sources: Sequence[Any], ids: Ints, io: str) -> None:
        groups: dict[BlockLayout, list[int]] = {}
        for source in ids.tolist():
            groups.setdefault(sources[source].layout, []).append(source)
        self._groups, self._members = np.zeros((2, ids.max(initial=0) + 1), np.int64)
        for group, members in enumerate(groups.values()):
            self._groups[members], self._members[members] = group, range(len(members))
        listed = [(layout, [sources[i] for i in members]) for layout, members in groups.items()]
        self._reader = cache(lambda group: listed[group][0].reader(listed[group][1], io))
        self._making = threading.Lock()

    def read(
        self, extents: Records, targets: Ints, routes: dict[str, int], workers: Workers
    ) -> None:
        """Write each frame to its address, and add the stored bytes to `routes`."""
        groups, members = self._groups[extents["source"]], self._members[extents["source"]]
        for group in np.unique(groups).tolist():
            own = groups == group
            with self._making:
                reader = self._reader(group)
            read = reader.read(members[own], extents["offset"][own], targets[own], workers)
            for route, nbytes in read.items():
                routes[route] = routes.get(route, 0) + nbytes
