"""What users install: a wheel, or a git URL."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.packaging


def output_of(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def demo_from(requirement, folder):
    """Install into a new environment that borrows only the dependencies, and run the demo there."""
    environment = folder / "environment"
    output_of(sys.executable, "-m", "venv", "--without-pip", environment)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    python = environment / "bin/python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    found = output_of(
        python,
        "-c",
        "import importlib.util as u; print(u.find_spec('framefeed').origin)",
        cwd=folder,
    )
    assert Path(found.strip()).is_relative_to(environment)
    return json.loads(output_of(environment / "bin/framefeed", "demo", "--json", cwd=folder))


def test_a_wheel_has_the_kernels_and_runs_the_demo(tmp_path):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("framefeed-*.whl")
    shipped = {str(path.relative_to(ROOT / "engine")) for path in (ROOT / "engine").rglob("*.cu*")}
    assert {"framefeed/py.typed", "framefeed/devices/cuda/kernels/rows.cu"} | shipped <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    assert len(demo_from(wheel, tmp_path)) == 2


def test_an_install_from_a_git_url_runs_the_demo(tmp_path):
    assert len(demo_from(f"git+file://{ROOT}", tmp_path)) == 2
