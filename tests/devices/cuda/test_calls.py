"""The calls in `cuda.device` and `transport`, against the installed torch, CuPy and DALI.

torch's functions are replaced by ones that take the same arguments and track the current device,
and the driver by a model of contexts, streams and graph capture.
"""

import ctypes
import inspect
import itertools
import operator
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from framefeed.devices.cuda import compiler, cupy_internals
from framefeed.devices.cuda import device as hardware
from framefeed.devices.transport import Transport
from framefeed.routes import gds
from tests.simulation.driver import GLOBAL, NON_BLOCKING, RELAXED, CupyStreams, Driver
from tests.support import run_python

pytestmark = pytest.mark.extras


@pytest.fixture
def cuda(monkeypatch):
    """`calls` has each call's name and arguments; `contexts` each device that was given one."""
    import cupy

    state = SimpleNamespace(calls=[], current=0, contexts=set(), driver=Driver())
    monkeypatch.setattr(hardware, "libcuda", lambda: state.driver)
    streams = CupyStreams(state.driver, cupy.cuda.Stream.null)
    any_stream = cupy.cuda.Stream.__base__
    monkeypatch.setattr(any_stream, "__enter__", lambda self: streams.enter(self))
    monkeypatch.setattr(any_stream, "__exit__", lambda *_: streams.leave())
    monkeypatch.setattr(any_stream, "use", lambda self: streams.use(self))
    monkeypatch.setattr(cupy.cuda, "get_current_stream", streams.current)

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

    @contextmanager
    def stream_guard(stream):
        """torch goes back to the earlier stream by setting its device, which makes a context."""
        with guard(stream.device_index):
            yield
        state.contexts.add(state.current)

    class Stream(SimpleNamespace):
        """As before torch 2.10, it has no `__cuda_stream__`."""

        def __init__(self, handle, device=None):
            super().__init__(cuda_stream=handle, **methods(real_stream, "wait_stream"))
            self.device_index = device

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
        "stream": stream_guard,
        "current_stream": lambda index: Stream(0, index),
        "is_current_stream_capturing": lambda: False,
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
    device.wait_for_current(stream)
    device.make_current_wait(stream)
    assert device.record_event(device.current_stream()) is not None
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


@pytest.mark.filterwarnings("error")
def test_making_a_stream_gives_no_warning_where_torch_lacks_the_stream_protocol(cuda):
    stream = hardware.Device(0).new_stream()
    assert not hasattr(stream.in_torch, "__cuda_stream__")
    assert stream.in_cupy.ptr == stream.handle


def test_cupy_works_on_our_stream_and_device_even_after_a_block_of_its_own(cuda):
    import cupy

    def work():
        with device.using(stream):
            before = cupy.cuda.get_current_stream().ptr
            with cupy.cuda.Stream.ptds:
                pass
            return before, cupy.cuda.get_current_stream().ptr, cuda.driver.thread.devices[-1]

    device = hardware.Device(1)
    stream = device.new_stream()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (stream.handle, stream.handle, 1)
    assert cuda.contexts == {1}


def test_a_caller_gets_its_cupy_stream_back(cuda):
    import cupy

    device = hardware.Device(0)
    cupy.cuda.Stream.ptds.use()
    with pytest.raises(ZeroDivisionError), device.using(device.new_stream()):
        raise ZeroDivisionError
    assert cupy.cuda.get_current_stream() is cupy.cuda.Stream.ptds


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


@pytest.mark.parametrize("name", cupy_internals.NAMES)
def test_cupy_has_the_undocumented_name(name):
    import cupy

    assert callable(operator.attrgetter(name)(cupy))


def test_every_function_of_nvrtc_that_is_used_is_listed():
    used = re.findall(r"(?:nvrtc|nvrtc_binding\(\))\.(\w+)", inspect.getsource(compiler))
    assert used
    assert {f"cuda.nvrtc.{name}" for name in used} <= set(cupy_internals.NAMES)


@pytest.mark.parametrize("name", ["cupy.cuda.Module", "cupy.cuda.nvrtc.getCUBIN"])
def test_without_an_undocumented_name_the_first_use_says_so(monkeypatch, name):
    monkeypatch.delattr(name)
    with pytest.raises(ImportError, match=f"has no {name}"):
        compiler.architectures()


@pytest.mark.slow
def test_cupy_takes_the_module_and_launch_arguments_as_far_as_the_driver():
    """A wrong name or type would fail sooner, and with another error."""
    script = """
        import cupy, numpy, pytest, types
        from framefeed.devices.cuda import device
        from framefeed.devices.cuda.launch import stage_launch
        from framefeed.jit.records import SEARCH
        from framefeed.ops.stages import Random

        no_driver = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        with pytest.raises(no_driver):
            device._load_kernel(Random(0).variant, 1, 90)
        kernel = cupy.cuda.Function.__new__(cupy.cuda.Function)
        stream = types.SimpleNamespace(in_cupy=cupy.cuda.Stream.null)
        launch = stage_launch(Random(0), 2**47, 2**47, 1, 9, 2**47)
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

    assert "exec_dynamic" in inspect.signature(dali.Pipeline.__init__).parameters
    assert "cuda_stream" in inspect.signature(dali.Pipeline.run).parameters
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
