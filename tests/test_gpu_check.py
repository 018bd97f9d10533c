"""`make gpu-check`, as far as it runs without a card. Times on the simulated device mean nothing,
so only what is compared is checked."""

import sys

from bench import gpu_check, gpu_measure
from bench.gpu_check import Section
from bench.harness import Result
from framefeed.devices.cuda.compiler import KERNELS


def test_without_a_gpu_it_reports_that_and_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report, run = tmp_path / "report.md", gpu_check.run
    monkeypatch.setattr(gpu_check, "run", lambda section: run(section._replace(seconds=500)))
    assert gpu_check.main(["--folder", str(tmp_path), "--report", str(report)]) == 1
    assert "## Doctor\n\nfinished" in report.read_text()
    assert report.read_text().count("not run: there is no GPU") == 5
    assert list(tmp_path.iterdir()) == [report]


def test_the_limits_add_up_to_under_eight_minutes(tmp_path):
    assert sum(section.seconds for section in gpu_check.sections(tmp_path, True)) <= 460


def test_missing_packages_cost_only_their_sections(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "installed", lambda name: name in ("pytest", "hypothesis"))
    monkeypatch.setattr(gpu_check.shutil, "which", lambda name: name)
    obstacles = [s.obstacle for s in gpu_check.sections(tmp_path, True) if s.obstacle]
    assert obstacles == ["kvikio must be installed"]


def test_a_hang_or_a_crash_costs_only_its_section(tmp_path):
    planned = [
        Section("hang", ["sleep", "600"], 1),
        Section("crash", [sys.executable, "-c", "raise SystemExit('broken')"], 100),
        Section("sound", ["echo", "fine"], 100),
    ]
    assert not gpu_check.check(planned, tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    for expected in ("FAILED to finish", "exit code 1", "broken", "sound\n\nfinished", "fine"):
        assert expected in text


def test_every_kernel_is_measured(simulated, tmp_path):
    results = list(gpu_measure.kernels(tmp_path, 1 << 16, rounds=1, repeats=1))
    assert [result.target for result in results] == [0.8] * 5 + [None] * 5
    launched = {variant.kernel for variant, _ in simulated.launches}
    assert launched == {path.stem for path in KERNELS.glob("*.cu")}


def test_streaming_is_set_against_the_limits_and_the_peer(simulated, tmp_path):
    lines = gpu_measure.streaming(tmp_path, 1 << 20, rounds=1, workers=0)
    native = [r for r in lines if isinstance(r, Result) and r.workload.startswith("native")]
    assert [(result.workload, result.target) for result in native] == [
        ("native, cold", 0.9),
        ("native, warm", 0.9),
        ("native, warm", None),
    ]


def test_the_crossover_reads_directly_at_each_size(simulated, tmp_path):
    *results, summary = gpu_measure.crossover(tmp_path, 1 << 20, 1, sizes=(1 << 14, 1 << 16))
    assert [r.workload for r in results] == ["16 KiB, direct by POSIX", "64 KiB, direct by POSIX"]
    assert {size for _, _, size, _ in simulated.kvikio.reads} == {20 << 10, 68 << 10}
    assert summary.startswith("Direct reads win")
