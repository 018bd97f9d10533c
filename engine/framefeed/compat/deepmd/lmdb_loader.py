"""The loader that DeePMD's PyTorch trainer draws from when its data is an LMDB.

The file is read where it lies: such a set may take hours to copy into a cache, while ranks wait.
The order, and the making up of batches, stay DeePMD's.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from deepmd.dpmodel.utils.lmdb_data import LmdbBatchIterator, decode_lmdb_batch
from deepmd.env import get_lmdb_num_workers
from deepmd.pt.utils.lmdb_dataset import LmdbBatchDataLoader

from framefeed.compat.deepmd.lmdb_batches import IrregularError, decoded

_log = logging.getLogger("deepmd.framefeed")  # DeePMD's handlers print it.
_LEAST_SHARE = 16  # The frames that are worth a thread of their own when storage is slow.


class LmdbLoader(LmdbBatchDataLoader):  # type: ignore[misc]
    _batch_iterator: Any

    def __init__(
        self, dataset: Any, sampler: Any, *, pin_memory: bool, num_workers: int | None = None
    ) -> None:
        super().__init__(dataset, sampler, pin_memory=pin_memory, num_workers=0)
        threads = get_lmdb_num_workers() if num_workers is None else num_workers
        self._batch_iterator = _Batches(dataset._reader, self._batch_iterator, max(threads, 1))
        _log.info("framefeed reads %s", dataset.lmdb_path)


class _Batches:
    """Loads each batch on threads, while the one before it is used."""

    def __init__(self, reader: Any, order: LmdbBatchIterator, threads: int) -> None:
        self._reader, self._next_indices, self._threads = reader, order._next_indices, threads
        self._pool = ThreadPoolExecutor(threads, "framefeed")
        self._coming: Future[dict[str, Any]] | None = None

    def __next__(self) -> dict[str, Any]:
        batch = (self._coming or self._start()).result()
        self._coming = self._start()
        return batch

    def close(self) -> None:
        if self._coming is not None:
            self._coming.exception()  # It may still hand out shares, so it ends first.
        self._pool.shutdown()

    def _start(self) -> Future[dict[str, Any]]:
        reader, indices = self._reader, self._next_indices()
        plan = reader.worker_decode_config(), reader.batch_layout(indices)
        return self._pool.submit(self._load, reader.original_keys(indices), *plan)

    def _load(self, keys: list[int], config: Any, layout: Any) -> dict[str, Any]:
        style = self._reader.frame_format
        names = [format(key, style).encode() for key in keys]
        step = max(_LEAST_SHARE, -(-len(names) // self._threads))
        shares = [names[start : start + step] for start in range(0, len(names), step)]
        others = self._pool.map(self._fetch, shares[1:])
        found = self._fetch(shares[0])
        for share in others:
            found |= share
        stored = [found[name] for name in names]
        if all(stored):
            with suppress(IrregularError):
                return decoded(stored, keys, config, layout)
        # The dict stands in for a transaction. What is wrong with a frame, DeePMD says.
        batch: dict[str, Any] = decode_lmdb_batch(found, keys, style, config, layout)
        return batch

    def _fetch(self, names: list[bytes]) -> dict[bytes, Any]:
        with self._reader._env.begin() as transaction:
            return {name: transaction.get(name) for name in names}
