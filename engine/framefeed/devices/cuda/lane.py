"""A lane: a side stream and the staging memory that only its work uses."""

import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from framefeed.base.buffers import roomy
from framefeed.base.dtypes import Array
from framefeed.base.threads import Workers
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda.routing import Routing
from framefeed.devices.transport import Transport
from framefeed.read.direct import BLOCK, DirectReader, usable_here
from framefeed.read.extents import Reads
from framefeed.read.files import Files


def uploaded(device: hardware.Device, array: Array) -> torch.Tensor:
    """Queue a copy of an array's bytes to memory of their own, in the current stream."""
    pinned = device.pinned(max(array.nbytes, 1))
    pinned.numpy()[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    device.copy(memory := device.empty((len(pinned),), torch.uint8), pinned)
    return memory


class Lane:
    """Carries one chunk at a time, and is idle on the device between chunks.

    So its buffers can be overwritten or replaced with no further ordering. Overlap comes from
    running several lanes, each on its own thread.
    """

    def __init__(self, device: hardware.Device, files: Files, routing: Routing) -> None:
        self._device, self._registers = device, routing.state.used
        self.stream = device.new_stream()
        self.direct = DirectReader(files, routing.open, partial(device.using, self.stream))
        self._pinned: dict[str, tuple[Array, int]] = {}
        self._on_device: dict[str, torch.Tensor] = {}
        self._transport: Transport | None = None
        self._landing: torch.Tensor | None = None
        self._deregister: Callable[[], object] = lambda: None
        self.held: list[object] = []
        """What the queued work reads, to be dropped once it is done."""

    def pinned(self, purpose: str, nbytes: int) -> tuple[Array, int]:
        """Host memory for `upload`, and its address."""
        if purpose not in self._pinned or len(self._pinned[purpose][0]) < nbytes:
            self._pinned.pop(purpose, None)
            buffer = self._device.pinned(roomy(nbytes))
            self._pinned[purpose] = buffer.numpy(), buffer.data_ptr()
        array, address = self._pinned[purpose]
        return array[:nbytes], address

    def on_device(self, purpose: str, nbytes: int) -> int:
        """The address of device memory for this lane's stream."""
        if purpose not in self._on_device or self._on_device[purpose].nbytes < nbytes:
            self._on_device.pop(purpose, None)
            self._on_device[purpose] = self._device.empty((roomy(nbytes),), torch.uint8)
        return self._on_device[purpose].data_ptr()

    def upload(self, purpose: str, nbytes: int) -> int:
        """Queue a copy of the pinned buffer to the device, and return its address there."""
        target = self.on_device(purpose, nbytes)
        self._device.copy_bytes(target, self._pinned[purpose][1], nbytes, self.stream)
        return target

    def download(self, purpose: str, nbytes: int) -> None:
        """Queue a copy of the first bytes of the device buffer back to the pinned one."""
        source = self.on_device(purpose, nbytes)
        self._device.copy_bytes(self._pinned[purpose][1], source, nbytes, self.stream)

    def upload_with_dali(self, pinned: Array) -> int:
        """As `upload`, for bytes from `pinned`."""
        # An error kills a DALI pipeline, so it is kept only after a success.
        transport, self._transport = self._transport or Transport(self._device.index), None
        owner, address = transport.deliver(pinned, self.stream.handle)
        self._transport = transport
        # DALI's pool knows nothing of the kernels that will read this.
        self.held.append(owner)
        return address

    def read_directly(self, reads: Reads, workers: Workers) -> int:
        """The address of a device buffer that holds the reads."""
        if self._landing is None or self._landing.nbytes < reads.nbytes:
            self._drop_landing()
            memory = self._device.empty((roomy(reads.nbytes) + BLOCK,), torch.uint8)
            # The allocator vouches for new memory only in stream order. Storage writes outside it.
            self._device.wait(self.stream)
            self._landing = memory[-memory.data_ptr() % BLOCK :][: roomy(reads.nbytes)]
            if self._registers:
                undo = hardware.register(self._landing)
                self._deregister = weakref.finalize(self, lambda: usable_here() and undo())
        self.direct.read(reads, self._landing.data_ptr(), workers)
        return self._landing.data_ptr()

    def _drop_landing(self) -> None:
        self._deregister()
        self._landing = None

    def close(self) -> None:
        with self._device.using(self.stream):
            self.direct.close()
            self._drop_landing()
