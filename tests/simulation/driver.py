"""The CUDA driver's contexts, streams and capture modes, while another thread captures a graph."""

import itertools
import threading

GLOBAL, RELAXED = 0, 2
NON_BLOCKING = 1
_NO_CONTEXT, _CONTEXTS = 201, 1 << 40
_handles = itertools.count(1 << 41)  # Streams last as long as the process.


class _Thread(threading.local):
    def __init__(self):
        self.mode, self.devices = GLOBAL, []


class Driver:
    """Takes the arguments that ctypes would, and returns error codes."""

    def __init__(self):
        self.thread, self.streams, self.spoiled = _Thread(), {}, False

    def unsafe_call(self):
        """Such as an allocation or a wait."""
        self.spoiled |= self.thread.mode != RELAXED

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.mode, mode._obj.value = mode._obj.value, self.thread.mode

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        self.unsafe_call()
        context._obj.value = _CONTEXTS + device.value

    def cuCtxPushCurrent_v2(self, context):
        self.thread.devices.append(context.value - _CONTEXTS)

    def cuCtxPopCurrent_v2(self, context):
        context._obj.value = _CONTEXTS + self.thread.devices.pop()

    def cuStreamCreateWithPriority(self, stream, flags, priority):
        if not self.thread.devices:
            return _NO_CONTEXT
        stream._obj.value = next(_handles)
        kind = "non-blocking" if flags == NON_BLOCKING else "blocking"
        self.streams[stream._obj.value] = self.thread.devices[-1], kind, priority
        return 0
