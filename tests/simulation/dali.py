"""DALI as the simulated GPU sees it: the real one on the CPU, with the GPU's ordering around it.

Outputs arrive as late as their stream allows, and are poisoned the moment that they are dropped.
"""

import ctypes
import types
import weakref
from functools import cached_property

from tests.simulation.gpu import Block


class Dali:
    def __init__(self, gpu, monkeypatch):
        self._gpu, self._monkeypatch = gpu, monkeypatch
        self.old = False
        """Whether it is a release with neither the dynamic executor nor `run(stream)`."""
        self.uploads, self.device_copies = [], []
        """The bytes of each."""
        self.host_copies = self.host_waits = 0
        self.after_upload = lambda address: None

    @cached_property
    def module(self):
        from nvidia import dali

        stand_in, source, gpu = self, dali.fn.external_source, self._gpu
        self._monkeypatch.setattr(dali.pipeline.DataNode, "gpu", lambda node: node)

        def external_source(device, **options):
            dali.Pipeline.current().on_device[options["name"]] = device == "gpu"
            return source(device="cpu", **options)

        class Old(dali.Pipeline):
            def __init__(self, *, device_id, **options):
                assert not (stand_in.old and "exec_dynamic" in options)
                super().__init__(device_id=None, **options)
                self.on_device, self.for_gpu, self.upload = {}, device_id is not None, None

            def feed_input(self, name, data, layout=None, cuda_stream=None):
                assert gpu.in_use() or not self.for_gpu, "DALI would make a context on GPU 0"
                if self.on_device[name]:
                    if data[0].dtype.name in ("uint16", "uint32", "uint64"):
                        raise KeyError("torch 2.4 has no __cuda_array_interface__ for this type")
                    stand_in.device_copies.append(sum(part.nbytes for part in data))
                    stand_in.host_waits += cuda_stream is None
                elif isinstance(data[0], _HostTensor):
                    self.upload, data = data[0].array, [data[0].array]
                    stand_in.uploads += [self.upload.nbytes] * self.for_gpu
                super().feed_input(name, data, layout)

            def run(self):
                return self.outputs_on(None)

            def outputs_on(self, handle):
                outputs = dali.Pipeline.run(self)
                if not self.for_gpu:
                    return outputs
                stand_in.host_waits += handle is None
                return [_Output(stand_in, gpu, out, self.upload, handle) for out in outputs]

        class New(Old):
            def __init__(self, *, exec_dynamic=None, **options):
                super().__init__(**options, exec_dynamic=exec_dynamic)

            def run(self, cuda_stream=None, /):
                return self.outputs_on(cuda_stream)

        def host_tensor(array, layout, is_pinned=False):
            address = array.ctypes.data
            pinned = any(0 <= address - block.address < block.nbytes for block in set(gpu.pinned))
            assert pinned or not is_pinned
            self.host_copies += pinned and not is_pinned
            return _HostTensor(array)

        functions = types.SimpleNamespace(**vars(dali.fn) | {"external_source": external_source})
        replaced = {"Pipeline": Old if self.old else New, "fn": functions}
        replaced["tensors"] = types.SimpleNamespace(TensorCPU=host_tensor)
        return types.SimpleNamespace(**vars(dali) | replaced)


class _HostTensor:
    def __init__(self, array):
        self.array = array


class _Output:
    """A TensorListGPU. An upload reads the pinned bytes only when its stream gets to it."""

    def __init__(self, dali, gpu, real, upload, handle):
        self._dali, self._gpu, self.shape, self.dtype = dali, gpu, real.shape, real.dtype
        content = (
            upload
            if upload is not None
            else b"".join(real.at(i).tobytes() for i in range(len(real)))
        )
        self._samples, self._block = len(real), (block := Block(len(content)))

        def arrive():
            ctypes.memmove(block.address, bytes(content), block.nbytes)
            if upload is not None:
                dali.after_upload(block.address)
            if dropped and upload is not None:
                block.poison()

        dropped = []
        weakref.finalize(self, _retire, dali, block, dropped, upload is not None).atexit = False
        arrive() if handle is None else gpu.streams[handle].enqueue(arrive)

    def __len__(self):
        return self._samples

    def __getitem__(self, sample):
        assert sample == 0
        return types.SimpleNamespace(data_ptr=lambda address=self._block.address: address)

    def copy_to_external(self, ptr, cuda_stream=None, non_blocking=False):
        """DALI keeps its output until this copy is done."""
        block, to = self._block, ptr.value
        stream = self._gpu.stream() if cuda_stream is None else self._gpu.streams[cuda_stream.value]
        stream.enqueue(lambda: ctypes.memmove(to, block.address, block.nbytes))
        if not non_blocking:
            self._dali.host_waits += 1
            stream.synchronize()


def _retire(dali, block, dropped, poison):
    dropped.append(True)
    dali.retired = block  # Kernels may still read it.
    if poison:
        block.poison()
