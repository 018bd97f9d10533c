"""The calls in `cuda.device` and `transport`, against the installed torch, CuPy and DALI.

torch's functions are replaced by ones that take the same arguments and track the current device,
and the driver by a model of contexts, streams and graph capture.
"""

import ctypes
import inspect
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from framefeed.devices.cuda import device as hardware
from framefeed.devices.transport import Transport, orders_on_streams
from framefeed.read import gds
from tests.simulation.driver import GLOBAL, NON_BLOCKING, RELAXED, Driver
from tests.support import run_python

pytestmark = pytest.mark.extras


@pytest.fixture
def cuda(monkeypatch):
    """`calls` has each call's name and arguments; `contexts` each device that was given one."""
    state = SimpleNamespace(calls=[], current=0, contexts=set(), driver=Driver())
    monkeypatch.setattr(hardware, "libcuda", lambda: state.driver)

    def checked(name, real, effect, *receiver):
        def call(*arguments, **options):
            bound = inspect.signature(real).bind(*receiver, *arguments, **options)
            state.calls.append((name, bound.arguments))
            return effect(*arguments, **options)

        return call

    def methods(owner, *names):
        return {n: checked(n, getattr(owner, n), lambda *_: None, None) for n in names}

    @contextmanager
    def guard(index):
        """torch goes back to a device lazily, making no context there."""
        previous, state.current = state.current, index
        state.contexts.add(index)
        yield
        state.current = previous

    class Stream(SimpleNamespace):
        def __init__(self, handle, device=None):
            super().__init__(cuda_stream=handle, **methods(real_stream, "wait_stream"))
            if hasattr(real_stream, "__cuda_stream__"):
                self.__cuda_stream__ = lambda: (0, handle)

    def synchronize():
        state.driver.unsafe_call()

    real_stream, pool = torch.cuda.Stream, itertools.cycle(range(1, 33))
    event = SimpleNamespace(**methods(torch.cuda.Event, "record"))
    event.synchronize = checked("synchronize", torch.cuda.Event.synchronize, synchronize, None)
    effects = {
        "Stream": lambda *_, **__: Stream(next(pool)),
        "ExternalStream": Stream,
        "Event": lambda **_: event,
        "device": guard,
        "stream": lambda _: guard(state.current),
        "current_stream": lambda _: Stream(0),
        "get_device_properties": lambda _: SimpleNamespace(name="card", major=9, minor=0),
        "mem_get_info": lambda _: (100, 1000),
        "memory_reserved": lambda _: 30,
        "memory_allocated": lambda _: 10,
    }
    for name, effect in effects.items():
        monkeypatch.setattr(torch.cuda, name, checked(name, getattr(torch.cuda, name), effect))
    return state


def test_a_second_device_never_touches_the_first(cuda):
    device = hardware.Device(1)
    stream = device.new_stream()
    with device.using(stream):
        assert (cuda.current, cuda.driver.thread.devices) == (1, [1])
    device.lead(stream)
    device.follow(stream)
    assert (device.free_bytes(), device.architecture) == (120, 90)
    assert (cuda.current, cuda.contexts, cuda.driver.thread.devices) == (0, {1}, [])
    named = [arguments["device"] for _, arguments in cuda.calls if "device" in arguments]
    assert len(named) >= 7
    assert set(named) == {1}


def test_a_stream_is_our_own_is_the_same_in_every_library_and_is_used_again(cuda):
    device = hardware.Device(2)
    ours = [device.new_stream() for _ in range(40)]
    handles = {stream.handle for stream in ours}
    assert len(handles) == 40
    assert not handles & {torch.cuda.Stream(priority=-1).cuda_stream for _ in range(40)}
    assert all(s.in_cupy.ptr == s.in_torch.cuda_stream == s.handle for s in ours)
    assert set(cuda.driver.streams.values()) == {(2, "non-blocking", -1)}
    ours.clear()
    assert device.new_stream().handle in handles
    assert hardware.Device(3).new_stream().handle not in handles


def test_the_wait_is_on_a_sleeping_event(cuda):
    device = hardware.Device(0)
    stream = device.new_stream()
    with device.using(stream):
        device.wait(stream)
    made, recorded, waited = cuda.calls[-3:]
    assert made == ("Event", {"blocking": True})
    assert (recorded[1]["stream"], waited[0]) == (stream.in_torch, "synchronize")


def test_no_thread_spoils_a_capture_and_each_gets_its_mode_back(cuda):
    def work():
        stream = device.new_stream()
        with pytest.raises(ZeroDivisionError), device.using(stream):
            with device.using(stream):
                device.wait(stream)
            device.wait(stream)
            raise ZeroDivisionError
        return cuda.driver.thread.mode

    device = hardware.Device(0)
    with ThreadPoolExecutor(1) as pool:
        assert [pool.submit(work).result(), work()] == [GLOBAL] * 2
    assert not cuda.driver.spoiled
    torch.cuda.Event().synchronize()
    assert cuda.driver.spoiled


def test_the_driver_has_the_functions_and_constants_that_are_used():
    from cuda.bindings import cufile, driver

    names = re.findall(r'_driver\(\s*"(cu[A-Za-z]+)', inspect.getsource(hardware))
    assert len(set(names)) == 7
    assert all(callable(getattr(driver, name)) for name in names)
    assert driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED == RELAXED
    assert driver.CUstream_flags.CU_STREAM_NON_BLOCKING == NON_BLOCKING
    assert cufile.DriverStatusFlags.NVME_SUPPORTED == gds.NVME


@pytest.mark.slow
def test_cupy_takes_the_module_and_launch_arguments_as_far_as_the_driver():
    """A wrong name or type would fail sooner, and with another error."""
    script = """
        import cupy, numpy, pytest, types
        from framefeed.devices.cuda import device
        from framefeed.devices.cuda.launch import launch_of
        from framefeed.jit.records import SEARCH
        from framefeed.ops.stages import Random

        no_driver = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        with pytest.raises(no_driver):
            device._kernel(Random(0).variant, 1, 90)
        kernel = cupy.cuda.Function.__new__(cupy.cuda.Function)
        stream = types.SimpleNamespace(in_cupy=cupy.cuda.Stream.null)
        launch = launch_of(Random(0), 2**47, 2**47, 1, 9, 2**47)
        with pytest.raises(no_driver):
            device.Device.launch(None, kernel, launch, stream)
        by_value = numpy.zeros(1, SEARCH), numpy.int64(0), numpy.int64(1)  # A neighbour list's.
        with pytest.raises(no_driver):
            device.Device.launch(None, kernel, launch._replace(arguments=by_value), stream)
        with pytest.raises(TypeError):
            device.Device.launch(None, kernel, launch._replace(arguments=("text",)), stream)
        print(callable(cupy.cuda.Module.get_function))
    """
    assert run_python(script, env={"CUDA_VISIBLE_DEVICES": ""}).stdout.strip() == "True"


def test_dali_has_the_gpu_calls_that_are_made():
    from nvidia import dali

    assert orders_on_streams()
    assert "is_pinned: bool" in dali.tensors.TensorCPU.__init__.__doc__
    assert "cuda_stream" in inspect.signature(dali.Pipeline.feed_input).parameters
    signature = dali.tensors.TensorListGPU.copy_to_external.__doc__.splitlines()[0]
    assert re.search(r"ptr: \w+, cuda_stream: \w+ = None, non_blocking: bool = False", signature)
    assert callable(dali.tensors.TensorGPU.data_ptr)
    assert dali.types._raw_cuda_stream(0x1234) == 0x1234


def test_a_transport_delivers_chunks_of_any_size_one_after_another():
    transport = Transport(None)
    for size in (5000, 16, 90_000, 5000):
        data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
        _owner, address = transport.deliver(data)
        assert ctypes.string_at(address, size) == data.tobytes()
