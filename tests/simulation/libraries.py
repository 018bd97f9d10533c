"""kvikio and DALI as the simulated GPU sees them."""

import ctypes
import os
import types
import weakref
from importlib.machinery import ModuleSpec

from framefeed.devices.transport import Transport
from tests.simulation.gpu import Block


class Kvikio:
    """Modules that stand in for kvikio's. A read ignores streams, and lands at a random moment."""

    def __init__(self):
        self.reads, self.open_handles, self.unfinished = [], 0, 0
        self.posix, self.forced, self.threshold = True, False, 16 << 10
        self.properties = types.SimpleNamespace(is_gds_available=False, allow_compat_mode=True)

    def modules(self):
        modes = types.SimpleNamespace(OFF="off", AUTO="auto")
        members = {
            "kvikio": {"CuFile": lambda path, flags: _Handle(self, path), "CompatMode": modes},
            "kvikio.defaults": {
                "is_compat_mode_preferred": lambda: self.posix,
                "get": lambda name: {
                    "compat_mode": modes.OFF if self.forced else modes.AUTO,
                    "gds_threshold": self.threshold,
                    "num_threads": 1,
                }[name],
            },
            "kvikio.cufile_driver": {"properties": self.properties},
        }
        modules = {name: types.ModuleType(name) for name in members}
        for name, module in modules.items():
            vars(module).update(members[name], __spec__=ModuleSpec(name, None))
        return modules


class _Handle:
    def __init__(self, kvikio, path):
        self._kvikio, self._path, self._descriptor = kvikio, path, os.open(path, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        kvikio.open_handles += 1

    def pread(self, buffer, size, file_offset, task_size):
        address, kvikio = buffer.__cuda_array_interface__["data"][0], self._kvikio
        assert size <= buffer.__cuda_array_interface__["shape"][0]
        kvikio.reads.append((self._path, file_offset, size, address))
        kvikio.unfinished += 1
        count = []

        def land():
            assert self._close.alive, "the file was closed under a pending read"
            data = os.pread(self._descriptor, size, file_offset)
            ctypes.memmove(address, data, len(data))
            count.append(len(data))

        def get():
            kvikio.unfinished -= 1
            if not count:
                land()
            return count[0]

        if hash((len(kvikio.reads), 1)) % 2:
            land()
        return types.SimpleNamespace(get=get)

    def close(self):
        self._kvikio.open_handles -= 1
        self._close()


class PoisoningTransport(Transport):
    """Real DALI on the CPU, whose output is poisoned the moment that its owner is dropped."""

    def deliver(self, data, stream=None):
        if stream is not None:
            stream.synchronize()  # DALI copies in the order of this stream; `run` waits for that.
        _delivered, address = super().deliver(data.numpy())
        block, owner = Block(len(data)), set()
        ctypes.memmove(block.address, address, len(data))
        weakref.finalize(owner, self._retire, block).atexit = False
        return owner, block.address

    def _retire(self, block):
        block.poison()
        self.retired = block
