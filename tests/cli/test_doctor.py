"""`framefeed doctor`, with no GPU, with a sound one and with a faulty one."""

import ctypes
import json
import os
from contextlib import redirect_stdout

import pytest

from framefeed.cli.doctor import doctor
from framefeed.devices.cuda import compiler
from tests.simulation import kernels
from tests.support import noise, run_python, saved


def report_of(capsys, path, code=0):
    assert doctor(path, as_json=True) == code
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_it_works_with_no_nvidia_package(tmp_path):
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["cupy", "kvikio", "nvidia.dali"]))
        from framefeed.cli.doctor import doctor
        code = doctor(None, False)
        assert "framefeed.analysis.gpu_checks" not in sys.modules
        sys.exit(code)
    """
    text = run_python(script, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    for expected in ("cpu", "native", "reads: POSIX", "pip install kvikio-cu12", "no GPU"):
        assert expected in text


def test_paths_are_printed_as_plain_text(simulated, tmp_path, capsys):
    simulated.count = 0
    (path := tmp_path / "[red]\x1b[2J").mkdir()
    assert doctor(path, as_json=False) == 0
    assert r"[red]\x1b[2J" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError):
        doctor(tmp_path / "absent", as_json=False)


@pytest.mark.slow
def test_every_kernel_and_route_is_checked(simulated, tmp_path, capsys):
    saved(tmp_path / "scan.npy", noise((9, 1000)))
    report = report_of(capsys, tmp_path)
    released = "versions device backend route path file_system gds findings checks ok"
    assert set(released.split()) <= report.keys()
    assert report["device"] == "cuda:0 (simulated GPU, compute capability 9.0)"
    assert {"route native mmap", "route native direct"} < {c["name"] for c in report["checks"]}
    shipped = {path.stem for path in compiler.KERNELS.glob("*.cu")}
    assert {variant.kernel for variant, _ in simulated.launches} == shipped
    assert simulated.kvikio.reads


def test_each_check_is_printed_as_it_ends(simulated, tmp_path, monkeypatch):
    """The screen is a file, which shows only what was flushed before the image kernel is built."""
    screen, seen, build = tmp_path / "screen", [], kernels.build

    def looking_build(variant):
        if variant.kernel == "image":
            seen.append(screen.read_text())
        return build(variant)

    monkeypatch.setattr(kernels, "build", looking_build)
    with open(screen, "w") as file, redirect_stdout(file):
        assert doctor(tmp_path, as_json=False) == 0
    assert seen[0].startswith("Versions")
    assert seen[0].splitlines()[-1].split() == ["kernel", "cast", "ok"]
    assert screen.read_text().count("kernel cast") == 1


def test_the_direct_read_is_of_the_users_own_file_and_nothing_is_written(
    simulated, tmp_path, capsys
):
    saved(tmp_path / "small.npy", noise((9, 1000)))
    scan = saved(tmp_path / "deep" / "scan.npy", noise((90, 1000)))
    os.mkfifo(tmp_path / "pipe")
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}
    assert report_of(capsys, tmp_path)["file_read"] == str(scan)
    assert {read[0] for read in simulated.kvikio.reads} == {str(scan)}
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]} == before


def test_a_direct_read_that_differs_fails_the_run_and_proves_no_gds(simulated, tmp_path, capsys):
    simulated.mount({"/": "xfs"})
    vars(simulated.kvikio).update(posix=False, module=True, forced=True, may_fall_back=False)
    assert "No direct read was tried" in str((report := report_of(capsys, tmp_path))["findings"])
    assert report["gds"] == "cuFile (unverified)"
    simulated.kvikio.after_read = lambda address, count: ctypes.memset(address, 7, 5) and count
    report = report_of(capsys, saved(tmp_path / "scan.npy", noise((9, 1000))), 1)
    (failed,) = [check["failure"] for check in report["checks"] if check["failure"]]
    assert "5 of 36,128 bytes from" in failed
    assert (report["gds"], report["route"][:4]) == ("POSIX", "mmap")


@pytest.mark.extras
def test_it_says_how_dali_uploads(simulated, tmp_path, capsys):
    report = report_of(capsys, tmp_path)
    assert report["backend"] == "dali"
    assert "order of the lane's stream" in report["upload"]


def test_a_wrong_kernel_fails_the_run(simulated, tmp_path, capsys, monkeypatch):
    build = kernels.build
    monkeypatch.setattr(
        kernels, "build", lambda v: (lambda *_: None) if v.kernel == "image" else build(v)
    )
    failed = [c["name"] for c in report_of(capsys, tmp_path, 1)["checks"] if c["failure"]]
    assert failed == ["kernel pad", "kernel resample"]


def test_it_says_where_blocks_are_decoded(simulated, tmp_path, capsys, monkeypatch):
    assert report_of(capsys, tmp_path)["decoding"].startswith("bitshuffle with LZ4 on the GPU")
    build = kernels.build
    monkeypatch.setattr(
        kernels, "build", lambda v: (lambda *_: None) if v.kernel == "tiles" else build(v)
    )
    assert report_of(capsys, tmp_path, 1)["decoding"].startswith("on the host, as the GPU's")


@pytest.mark.slow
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
        ("start", "POSIX", "cufile.log"),
        (None, "GDS (verified)", None),
    ],
)
def test_each_obstacle_to_gds_comes_with_its_fix(
    simulated, tmp_path, capsys, monkeypatch, obstacle, label, fix
):
    kvikio = simulated.kvikio
    kvikio.posix = obstacle in ("udev", "library", "variable")
    kvikio.forced = obstacle != "kvikio fallback"
    kvikio.module, kvikio.may_fall_back = obstacle != "module", obstacle == "cufile fallback"
    if obstacle == "start":
        kvikio.start_error, kvikio.forced = "NVFS driver initialization error", False
    monkeypatch.setenv("KVIKIO_COMPAT_MODE", "ON" if obstacle == "variable" else "AUTO")
    is_dir = os.path.isdir
    monkeypatch.setattr(
        os.path, "isdir", lambda p: obstacle != "udev" if p == "/run/udev" else is_dir(p)
    )
    simulated.mount({"/": "tmpfs" if obstacle == "file system" else "xfs"})
    report = report_of(capsys, saved(tmp_path / "scan.npy", noise((9, 1000))))
    assert report["gds"] == label
    assert report["route"].startswith("direct") == (label != "POSIX")
    fixes = [finding["fix"] for finding in report["findings"] if "cupy" not in finding["fix"]]
    assert [fix in found for found in fixes] == [True] * bool(fix)
