"""The DALI transport: an `external_source` that delivers a chunk's bytes on the device."""

from typing import Any

from framefeed.base.optional import require


def external_pipeline(batch_size: int, device_id: int | None, threads: int, **options: Any) -> Any:
    """An empty DALI pipeline that runs one iteration for each `feed_input`, with no look-ahead."""
    dali = require("nvidia.dali")
    return dali.Pipeline(
        batch_size=batch_size,
        num_threads=threads,
        device_id=device_id,
        prefetch_queue_depth=1,
        # Only the dynamic executor's outputs outlive the next iteration.
        **{"exec_dynamic": True, **options},
    )


class Transport:
    """Carries bytes as one packed uint8 sample, which DALI can neither refuse nor misread.

    One thread at a time may use it. `device_id` is None for the CPU.
    """

    def __init__(self, device_id: int | None) -> None:
        on_cpu = device_id is None
        # On the CPU the dynamic executor takes new pages for every chunk, which costs five copies'
        # time. On a GPU `no_copy` would record no event.
        plain = dict.fromkeys(["exec_dynamic", "exec_async", "exec_pipelined"] * on_cpu, False)
        self._pipeline = external_pipeline(1, device_id, threads=1, **plain)
        with self._pipeline:
            device = "cpu" if on_cpu else "gpu"
            source = require("nvidia.dali").fn.external_source
            self._pipeline.set_outputs(source(name="chunk", device=device, no_copy=on_cpu))
        self._pipeline.build()

    def deliver(self, data: Any, stream: int | None = None) -> tuple[object, int]:
        """Pass a 1-D uint8 array through DALI, and give the owner and address of the result.

        That is complete on return, and valid until the next call while it and `data` are kept.
        """
        self._pipeline.feed_input("chunk", [data], cuda_stream=stream)
        (delivered,) = self._pipeline.run()
        return delivered, int(delivered[0].data_ptr())
