"""The warning that a shuffle makes a bucket's requests too small, and how to avoid it."""

import math

from framefeed.base.warn import warn
from framefeed.loading.engine import Engine
from framefeed.order.shuffle import Blocks
from framefeed.read.sources import is_remote

_ENOUGH_REQUESTS = 256
_SMALL_BYTES = 128 << 10
_GOOD_BYTES = 1 << 20
_LEAST_GAIN = 4
_MOST_WINDOW = 32


class SmallRequests:
    """Goes by the requests that were made, so that small files and cache hits raise no alarm."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._is_settled = engine, False

    def check(self, shuffle: bool | Blocks, ranks: int) -> None:
        """Give at most one warning, however often this is called."""
        if self._is_settled or not shuffle:
            return
        requests, nbytes = self._engine.requested
        if requests < _ENOUGH_REQUESTS or nbytes / requests >= _SMALL_BYTES:
            return
        self._is_settled = True
        size, window = self._best()
        if size < _LEAST_GAIN * self._frames_together(shuffle, ranks):
            return
        setting = f"ff.Blocks({size}, {window}{', per_rank=True' * (ranks > 1)})"
        warn(
            f"This shuffle's requests average {nbytes / requests / 1000:,.1f} kB, so their number "
            f"limits the speed. Pass shuffle={setting} to fetch {size:,} neighbouring frames with "
            "each. To keep a full shuffle, use cache= or resident=True if the data fits."
        )

    def _best(self) -> tuple[int, int]:
        """Runs that make good requests but stay within a file, and a window that fits a chunk."""
        engine, stats = self._engine, self._engine.stats
        columns = [c for c in engine.spec.columns.values() if any(map(is_remote, c.sources))]
        stored = sum(stats.bytes_by_route.get(route, 0) for route in ("remote", "cache"))
        wanted = _GOOD_BYTES * len(columns) * max(stats.frames, 1) / max(stored, 1)
        in_file = min(len(column) / sum(map(is_remote, column.sources)) for column in columns)
        in_chunk = engine.settings.buffer_bytes / 4 / engine.footprint.mean
        size = 1 << int(math.log2(max(min(2 * wanted, in_file, in_chunk / 2), 1)))
        return size, min(max(int(in_chunk / size), 1), _MOST_WINDOW)

    def _frames_together(self, shuffle: bool | Blocks, ranks: int) -> int:
        if not isinstance(shuffle, Blocks) or (ranks > 1 and not shuffle.per_rank):
            return 1
        return shuffle.size if self._engine.holds_window(shuffle.size * shuffle.window) else 1
