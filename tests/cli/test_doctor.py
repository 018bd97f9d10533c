"""`framefeed doctor`, with no GPU, with a sound one and with a faulty one."""

import json

import pytest

from framefeed.cli import doctor as module
from framefeed.cli.doctor import doctor
from framefeed.devices.cuda import compiler, device
from framefeed.read import gds
from tests.simulation import kernels
from tests.support import run_python


def report_of(capsys, path, code=0):
    assert doctor(path, as_json=True) == code
    return json.loads(capsys.readouterr().out)


def test_it_works_with_no_nvidia_package(tmp_path):
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["cupy", "kvikio", "nvidia.dali"]))
        from framefeed.cli.doctor import doctor
        sys.exit(doctor(None, False))
    """
    text = run_python(script, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    for expected in ("cpu", "native", "reads: POSIX", "pip install kvikio-cu12", "no GPU"):
        assert expected in text


def test_paths_are_printed_as_plain_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(device, "device_count", lambda: 0)
    (path := tmp_path / "[red]\x1b[2J").mkdir()
    assert doctor(path, as_json=False) == 0
    assert r"[red]\x1b[2J" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError):
        doctor(tmp_path / "absent", as_json=False)


def test_every_kernel_and_route_is_checked(simulated, tmp_path, capsys):
    report = report_of(capsys, tmp_path)
    assert report["device"] == "cuda:0 (simulated GPU, compute capability 9.0)"
    assert {"route native mmap", "route native direct"} < {c["name"] for c in report["checks"]}
    shipped = {path.stem for path in compiler.KERNELS.glob("*.cu")}
    assert {variant.kernel for variant, _ in simulated.launches} == shipped
    assert simulated.kvikio.reads


def test_a_wrong_kernel_fails_the_run(simulated, tmp_path, capsys, monkeypatch):
    build = kernels.build
    monkeypatch.setattr(
        kernels, "build", lambda v: (lambda *_: None) if v.kernel == "image" else build(v)
    )
    failed = [c["name"] for c in report_of(capsys, tmp_path, 1)["checks"] if c["failure"]]
    assert failed == ["kernel pad", "kernel resample"]


@pytest.mark.parametrize(
    ("obstacle", "label", "fix"),
    [
        ("udev", "POSIX", "-v /run/udev"),
        ("library", "POSIX", "nvidia-gds"),
        ("variable", "POSIX", "Unset it"),
        ("module", "POSIX", "modprobe nvidia-fs"),
        ("file system", "POSIX", "ext4 or XFS"),
        ("kvikio fallback", "cuFile (unverified)", "KVIKIO_COMPAT_MODE=OFF"),
        ("cufile fallback", "cuFile (unverified)", "allow_compat_mode"),
        (None, "GDS (verified)", "KVIKIO_NTHREADS"),
    ],
)
def test_each_obstacle_to_gds_comes_with_its_fix(
    simulated, tmp_path, capsys, monkeypatch, obstacle, label, fix
):
    kvikio = simulated.kvikio
    kvikio.posix = obstacle in ("udev", "library", "variable")
    kvikio.forced = obstacle != "kvikio fallback"
    kvikio.properties.is_gds_available = obstacle != "module"
    kvikio.properties.allow_compat_mode = obstacle == "cufile fallback"
    monkeypatch.setenv("KVIKIO_COMPAT_MODE", "ON" if obstacle == "variable" else "AUTO")
    monkeypatch.setattr(module, "_UDEV", tmp_path / "absent" if obstacle == "udev" else tmp_path)
    monkeypatch.setattr(module, "_checks", lambda device: [])
    kind = "tmpfs" if obstacle == "file system" else "xfs"
    monkeypatch.setattr(gds, "mounts", lambda: {"/": kind})
    report = report_of(capsys, tmp_path)
    assert report["gds"] == label
    assert report["route"].startswith("direct") == (label != "POSIX")
    assert any(fix in finding["fix"] for finding in report["findings"])
