"""The calls in `cuda.device` and `read.transport`, against the installed torch, CuPy and DALI.

torch's functions are replaced by ones that take the same arguments and track the current device.
"""

import ctypes
import inspect
import re
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from framefeed.devices.cuda import device as hardware
from framefeed.devices.transport import Transport
from tests.support import run_python

cupy = pytest.importorskip("cupy")

HANDLE = 0x1234


@pytest.fixture
def cuda(monkeypatch):
    """`calls` has each call's name and arguments; `contexts` each device that was given one."""
    state = SimpleNamespace(calls=[], current=0, contexts=set())

    def checked(name, real, effect, *receiver):
        def call(*arguments, **options):
            bound = inspect.signature(real).bind(*receiver, *arguments, **options)
            state.calls.append((name, bound.arguments))
            return effect(*arguments, **options)

        return call

    def methods(owner, *names):
        return {n: checked(n, getattr(owner, n), lambda *_: None, None) for n in names}

    @contextmanager
    def guard(index, lazy=True):
        """torch goes back to a device lazily. CuPy sets it, which makes a context."""
        previous, state.current = state.current, index
        state.contexts.add(index)
        yield
        state.current = previous
        if not lazy:
            state.contexts.add(previous)

    stream = SimpleNamespace(cuda_stream=HANDLE, **methods(torch.cuda.Stream, "query"))
    if hasattr(torch.cuda.Stream, "__cuda_stream__"):
        stream.__cuda_stream__ = lambda: (0, HANDLE)
    event = SimpleNamespace(**methods(torch.cuda.Event, "record", "synchronize"))
    effects = {
        "Stream": lambda *_, **__: stream,
        "Event": lambda **_: event,
        "device": guard,
        "stream": lambda _: guard(state.current),
        "current_stream": lambda _: stream,
        "get_device_properties": lambda _: SimpleNamespace(name="card", major=9, minor=0),
        "mem_get_info": lambda _: (100, 1000),
        "memory_reserved": lambda _: 30,
        "memory_allocated": lambda _: 10,
    }
    for name, effect in effects.items():
        monkeypatch.setattr(torch.cuda, name, checked(name, getattr(torch.cuda, name), effect))
    assert hasattr(cupy.cuda.Device, "__enter__")
    monkeypatch.setattr(cupy.cuda, "Device", lambda index: guard(index, lazy=False))
    return state


def test_a_second_device_never_touches_the_first(cuda):
    device = hardware.Device(1)
    stream = device.new_stream()
    with device.using(stream):
        assert cuda.current == 1
    device.current_stream()
    assert (device.free_bytes(), device.architecture, device.dali_id) == (120, 90, 1)
    assert (cuda.current, cuda.contexts) == (0, {1})
    named = [arguments["device"] for _, arguments in cuda.calls if "device" in arguments]
    assert len(named) >= 7
    assert set(named) == {1, torch.device("cuda", 1)}


def test_every_library_is_given_the_same_stream(cuda):
    stream = hardware.Device(1).new_stream()
    assert stream.in_cupy.ptr == stream.handle == HANDLE


def test_a_context_is_bound_before_the_work_and_the_wait_is_on_a_sleeping_event(cuda):
    device = hardware.Device(0)
    stream = device.new_stream()
    with device.using(stream):
        assert cuda.calls[-1][0] == "query"
        device.wait(stream)
    made, recorded, waited = cuda.calls[-3:]
    assert made == ("Event", {"blocking": True})
    assert (recorded[1]["stream"], waited[0]) == (stream.in_torch, "synchronize")


def test_cupy_takes_the_module_and_launch_arguments_as_far_as_the_driver():
    """A wrong name or type would fail sooner, and with another error."""
    script = """
        import cupy, pytest, types
        from framefeed.devices.cuda import device
        from framefeed.devices.cuda.launch import launch_of
        from framefeed.ops.stages import Random

        no_driver = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        with pytest.raises(no_driver):
            device._kernel(Random(0).variant, 1, 90)
        kernel = cupy.cuda.Function.__new__(cupy.cuda.Function)
        stream = device.Stream(None, cupy.cuda.Stream.null, 0)
        launch = launch_of(Random(0), 2**47, 2**47, 1, 9, 2**47)
        with pytest.raises(no_driver):
            device.Device.launch(None, kernel, launch, stream)
        with pytest.raises(TypeError):
            device.Device.launch(None, kernel, launch._replace(arguments=("text",)), stream)
        print(callable(cupy.cuda.Module.get_function))
    """
    assert run_python(script, env={"CUDA_VISIBLE_DEVICES": ""}).stdout.strip() == "True"


def test_dali_has_the_gpu_calls_that_are_made():
    dali = pytest.importorskip("nvidia.dali")
    assert "cuda_stream" in inspect.signature(dali.Pipeline.feed_input).parameters
    signature = dali.tensors.TensorListGPU.copy_to_external.__doc__.splitlines()[0]
    assert re.search(r"ptr: \w+, cuda_stream: \w+ = None, non_blocking: bool = False", signature)
    assert callable(dali.tensors.TensorGPU.data_ptr)
    assert dali.types._raw_cuda_stream(HANDLE) == HANDLE


def test_a_transport_delivers_chunks_of_any_size_one_after_another():
    pytest.importorskip("nvidia.dali")
    transport = Transport(None)
    for size in (5000, 16, 90_000, 5000):
        data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
        _owner, address = transport.deliver(data)
        assert ctypes.string_at(address, size) == data.tobytes()
