"""Run `on_stand_in_driver.py` through each branch of the real kvikio, in a process of its own."""

import subprocess

import pytest

from framefeed.base.optional import installed
from tests.support import ROOT, run_python


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not installed("kvikio"):
        pytest.skip("kvikio is not installed")
    folder = tmp_path_factory.mktemp("driver")
    for source, name in (("driver.c", "libcuda.so.1"), ("cufile.c", "libcufile.so.0")):
        command = ["g++", "-xc", ROOT / "tests/simulation" / source, "-shared", "-fPIC"]
        subprocess.run([*command, f"-Wl,-soname,{name}", "-o", folder / name], check=True)
    return folder


@pytest.mark.parametrize("compat_mode", ["ON", "OFF"], ids=["posix", "cufile"])
def test_the_direct_route_on_the_real_kvikio(libraries, compat_mode):
    script = """
        import ctypes, sys
        for name in ("libcuda.so.1", "libcufile.so.0"):
            ctypes.CDLL(f"{sys.argv[1]}/{name}", ctypes.RTLD_GLOBAL)
        import pytest
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/read/on_stand_in_driver.py"]))
    """
    environment = {"KVIKIO_COMPAT_MODE": compat_mode, "KVIKIO_NTHREADS": "4"}
    summary = run_python(script, libraries, env=environment).stdout.splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary
