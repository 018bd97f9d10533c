"""The kernel tests again, with the .cu files built under AddressSanitizer and UBSan."""

import subprocess

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sanitized():
    """Return the environment in which the simulated kernels run under ASan and UBSan."""
    asked = ["g++", "-print-file-name=libasan.so"]
    runtime = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    # The runtime looks for C++'s `throw` as it starts, before Python has loaded any C++.
    preload = f"{runtime} libstdc++.so.6"
    return {"FRAMEFEED_SANITIZE": "1", "LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}


@pytest.mark.parametrize(
    ("tests", "cases"),
    [
        ("devices/test_kernels.py", "simulated-native"),
        ("devices/test_binning.py", "simulated-native"),
        ("datasets/atoms/test_neighbors.py", "simulated-native"),
        ("devices/test_shared_searches.py", "simulated"),
        ("devices/cuda/test_decoding.py", "simulated-native-auto"),
        ("devices/cuda/test_decoding_damage.py", "simulated and not dali"),
    ],
)
def test_the_kernels_give_the_expected_values_and_no_report(sanitized, tests, cases):
    script = """
        import sys, pytest
        options = ["-qx", "--capture=sys", "-p", "no:cacheprovider"]
        sys.exit(pytest.main([*options, f"tests/{sys.argv[1]}", "-k", sys.argv[2]]))
    """
    assert " passed" in run_python(script, tests, cases, env=sanitized, timeout=580).stdout


def test_a_read_past_the_end_is_caught(sanitized):
    script = """
        from framefeed.devices.cuda.launch import THREADS, stage_launch
        from framefeed.base.dtypes import Element
        from framefeed.jit.records import JOB, make_record
        from framefeed.ops.stages import Rows
        from tests.simulation import gpu, kernels

        stage, source, target = Rows(Element("uint8"), "uint8"), gpu.Block(99), gpu.Block(100)
        params = stage.params(None)
        job = make_record(JOB, source=source.address, target=target.address, count=100, room=100)
        launch = stage_launch(stage, params.ctypes.data, job.ctypes.data, 1, 100, 0)
        kernels.build(stage.variant)(launch.blocks, THREADS, launch.arguments)
    """
    assert "heap-buffer-overflow" in run_python(script, env=sanitized, check=False).stderr


def test_lanes_give_no_report(sanitized):
    script = """
        import sys, pytest
        options = ["-qx", "--capture=sys", "-p", "no:cacheprovider"]
        sys.exit(pytest.main([*options, "tests/devices/cuda/test_warps.py"]))
    """
    assert " passed" in run_python(script, env=sanitized).stdout


def test_a_write_past_the_end_of_shared_memory_is_caught(sanitized):
    script = """
        from tests.devices.cuda.test_warps import ROTATE, rotated

        rotated(ROTATE.replace("row[lane] =", "row[lane + 1] ="))
    """
    assert "global-buffer-overflow" in run_python(script, env=sanitized, check=False).stderr
