"""A lane: a side stream and the staging memory that only its work uses."""

import torch

from framefeed.base.buffers import roomy
from framefeed.base.dtypes import Array
from framefeed.devices.cuda import device as hardware
from framefeed.devices.transport import Transport
from framefeed.read.direct import BLOCK, DirectReader
from framefeed.read.files import Files


class Lane:
    """Carries one chunk at a time, and is idle on the device between chunks.

    So its buffers can be overwritten or replaced with no further ordering. Overlap comes from
    running several lanes, each on its own thread.
    """

    def __init__(self, device: hardware.Device, files: Files) -> None:
        self._device = device
        self.stream = device.new_stream()
        self.direct = DirectReader(files, hardware.open_direct)
        self._pinned: dict[str, torch.Tensor] = {}
        self._on_device: dict[str, torch.Tensor] = {}
        self._transports: dict[str, Transport] = {}
        self.held: list[object] = []
        """What the queued work reads, to be dropped once it is done."""

    def pinned(self, purpose: str, nbytes: int) -> tuple[Array, int]:
        """Host memory for `upload`, and its address."""
        if purpose not in self._pinned or len(self._pinned[purpose]) < nbytes:
            self._pinned.pop(purpose, None)
            self._pinned[purpose] = self._device.pinned(roomy(nbytes))
        buffer = self._pinned[purpose]
        return buffer.numpy()[:nbytes], buffer.data_ptr()

    def on_device(self, purpose: str, nbytes: int) -> torch.Tensor:
        """Device memory that starts at a multiple of BLOCK."""
        if purpose not in self._on_device or len(self._on_device[purpose]) < nbytes:
            self._on_device.pop(purpose, None)
            memory = self._device.empty((roomy(nbytes) + BLOCK,), torch.uint8)
            self._on_device[purpose] = memory[-memory.data_ptr() % BLOCK :]
            # The allocator vouches for new memory only in stream order. kvikio writes outside it.
            self._device.wait(self.stream)
        return self._on_device[purpose][:nbytes]

    def upload(self, purpose: str, nbytes: int) -> torch.Tensor:
        """Queue a copy of the pinned buffer to the device, and return its target."""
        target = self.on_device(purpose, nbytes)
        self._device.copy(target, self._pinned[purpose][:nbytes])
        return target

    def download(self, purpose: str, nbytes: int) -> None:
        """Queue a copy of the first bytes of the device buffer back to the pinned one."""
        self._device.copy(self._pinned[purpose][:nbytes], self._on_device[purpose][:nbytes])

    def through_dali(self, purpose: str, data: torch.Tensor) -> int:
        """Have DALI deliver device bytes, and return their new address.

        Given host bytes, DALI would hold the GIL for as long as they take to cross the bus.
        """
        if purpose not in self._transports:
            self._transports[purpose] = Transport(self._device.dali_id)
        owner, address = self._transports[purpose].deliver(data, self.stream.handle)
        # DALI's pool knows nothing of the kernels that will read this.
        self.held.append(owner)
        return address
