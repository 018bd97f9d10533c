"""The DALI transport: an `external_source` that takes a chunk's bytes and delivers them."""

import inspect
from typing import Any

from framefeed.base.dtypes import Array
from framefeed.base.optional import require


def orders_on_streams() -> bool:
    """Whether this DALI can give its outputs on a stream. In an older one the caller waits."""
    pipeline = require("nvidia.dali").Pipeline
    return "cuda_stream" in inspect.signature(pipeline.run).parameters and (
        "exec_dynamic" in inspect.signature(pipeline.__init__).parameters
    )


def external_pipeline(batch_size: int, device_id: int | None, threads: int, **options: Any) -> Any:
    """An empty DALI pipeline that runs one iteration for each `feed_input`, with no look-ahead."""
    return require("nvidia.dali").Pipeline(
        batch_size=batch_size,
        num_threads=threads,
        device_id=device_id,
        prefetch_queue_depth=1,
        # Only the dynamic executor gives outputs on a stream.
        **({"exec_dynamic": True} if orders_on_streams() else {}) | options,
    )


class Transport:
    """Carries bytes as one packed uint8 sample, which DALI can neither refuse nor misread.

    One thread at a time may use it. `device_id` is None for the CPU.
    """

    def __init__(self, device_id: int | None) -> None:
        self._dali = dali = require("nvidia.dali")
        self._on_gpu = device_id is not None
        self._on_stream = self._on_gpu and orders_on_streams()
        options = {}
        # On the CPU the dynamic executor passes our buffer on as it is. From 2.3 it copies it to
        # new pages for every chunk, which takes five times as long as the plain executor's copy.
        if not self._on_gpu and tuple(map(int, dali.__version__.split(".")[:2])) >= (2, 3):
            options = dict.fromkeys(["exec_dynamic", "exec_async", "exec_pipelined"], False)
        self._pipeline = external_pipeline(1, device_id, threads=1, **options)
        with self._pipeline:
            # A source on the GPU would hold the GIL for as long as the bytes take to cross the bus.
            chunk = dali.fn.external_source(name="chunk", device="cpu", no_copy=True)
            self._pipeline.set_outputs(chunk.gpu() if self._on_gpu else chunk)
        self._pipeline.build()

    def deliver(self, data: Array, stream: int | None = None) -> tuple[object, int]:
        """Pass a 1-D uint8 array through DALI, and give the owner and address of the result.

        For a GPU `data` is pinned, the device is current, and both `data` and the result are in use
        until `stream` has caught up. The result lasts until the next call, while both are kept.
        """
        # Unless it is told that they are pinned, DALI first copies the bytes on the host.
        sample = self._dali.tensors.TensorCPU(data, "", is_pinned=self._on_gpu)
        self._pipeline.feed_input("chunk", [sample])
        (delivered,) = self._pipeline.run(stream) if self._on_stream else self._pipeline.run()
        return delivered, int(delivered[0].data_ptr())
