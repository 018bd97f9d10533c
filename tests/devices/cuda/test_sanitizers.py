"""The kernel tests again, with the .cu files built under AddressSanitizer and UBSan."""

import subprocess

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sanitized():
    asked = ["g++", "-print-file-name=libasan.so"]
    runtime = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    # The runtime looks for C++'s `throw` as it starts, before Python has loaded any C++.
    preload = f"{runtime} libstdc++.so.6"
    return {"FRAMEFEED_SANITIZE": "1", "LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}


@pytest.mark.parametrize(
    "tests",
    ["devices/test_kernels.py", "devices/test_binning.py", "datasets/atoms/test_neighbors.py"],
)
def test_the_kernels_give_the_expected_values_and_no_report(sanitized, tests):
    script = """
        import sys, pytest
        options = ["-qx", "--capture=sys", "-p", "no:cacheprovider"]
        sys.exit(pytest.main([*options, f"tests/{sys.argv[1]}", "-k", "simulated-native"]))
    """
    assert " passed" in run_python(script, tests, env=sanitized, timeout=580).stdout


def test_a_read_past_the_end_is_caught(sanitized):
    script = """
        from framefeed.devices.cuda.launch import THREADS, launch_of
        from framefeed.base.dtypes import Element
        from framefeed.jit.records import JOB, filled
        from framefeed.ops.stages import Rows
        from tests.simulation import gpu, kernels

        stage, source, target = Rows(Element("uint8"), "uint8"), gpu.Block(99), gpu.Block(100)
        params = stage.params(None)
        job = filled(JOB, source=source.address, target=target.address, count=100, room=100)
        launch = launch_of(stage, params.ctypes.data, job.ctypes.data, 1, 100, 0)
        kernels.build(stage.variant)(launch.blocks, THREADS, launch.arguments)
    """
    assert "heap-buffer-overflow" in run_python(script, env=sanitized, check=False).stderr
