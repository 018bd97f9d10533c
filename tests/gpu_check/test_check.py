"""`make gpu-check`, as far as it runs without a card. Times on the simulated device mean nothing,
so only what is compared is checked."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from bench.gpu import check, kernels, neighbors, streaming, training
from bench.gpu.machine import Machine, survey
from bench.gpu.measure import MEASUREMENTS, QUICK_OPTIONS
from bench.harness import Result
from framefeed.devices.cuda.compiler import KERNELS
from tests.support import ROOT, noise, saved

CARD = Machine("NVIDIA H100")


@pytest.fixture
def users_file(tmp_path):
    """A file that has to be left as it is, with nothing put beside it."""
    path = saved(tmp_path / "data/scan.npy", noise((16, 128, 128)))
    before = [(each.stat().st_mtime_ns, each.stat().st_size) for each in (path, path.parent)]
    yield path
    assert [
        (each.stat().st_mtime_ns, each.stat().st_size) for each in (path, path.parent)
    ] == before


def planned(folder, machine=CARD):
    return check.sections(machine, folder, folder / "data", folder / "data/large")


def make_gpu_check(folder, python=sys.executable, data="", **variables):
    """Run the command, which is expected to fail. Returns the screen's text and the report's."""
    report = folder / "report.md"
    settings = [f"PYTHON={python}", f"DATA={data}"]
    settings.append(f"GPU_CHECK_FLAGS=--folder {folder} --report {report}")
    command, environment = ["make", "-s", "gpu-check", *settings], os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "Error 1" in done.stderr and "Traceback" not in done.stdout + done.stderr
    return done.stdout, report.read_text()


def targets(lines):
    """Those of the native backend, which is there in every environment."""
    results = (line for line in lines if isinstance(line, Result) and "native" in line.workload)
    return [(result.workload, result.against, result.target) for result in results]


@pytest.mark.slow
def test_without_a_gpu_it_reports_that_and_fails(tmp_path, users_file):
    _, report = make_gpu_check(tmp_path, data=users_file, CUDA_VISIBLE_DEVICES="")
    assert "| Doctor | finished" in report
    assert report.count("not run: there is no GPU") == len(planned(tmp_path)) - 1
    assert set(tmp_path.iterdir()) == {tmp_path / "report.md", users_file.parent}


def test_missing_requirements_are_named_with_what_to_install(tmp_path):
    """With -S, Python sees no installed package."""
    for text in make_gpu_check(tmp_path, f"{sys.executable} -S"):
        assert "cannot be checked: cachetools, h5py" in text
        assert re.search(r"pip install 'cachetools>=\d.* 'platformdirs>=\d", text)


def test_a_requirement_that_fails_to_import_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9:\\nno such file')")
    for text in make_gpu_check(tmp_path, PYTHONPATH=str(tmp_path)):
        assert "framefeed does not start: OSError: libcudnn.so.9: no such file" in text


def test_a_start_that_hangs_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert survey(1).obstacle() == "framefeed and CUDA did not start in 1 s"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent"], "absent does not exist"),
        (["--folder", __file__], "is not a folder that can be written to; change --folder"),
        (["--seconds", "0"], "must be positive"),
    ],
)
def test_bad_options_are_refused_at_once(capsys, arguments, message):
    with pytest.raises(SystemExit):
        check.main(arguments)
    assert message in capsys.readouterr().err


def test_every_measurement_and_the_doctor_get_their_path(tmp_path):
    paths = {section.command[-2]: section.command[-1] for section in planned(tmp_path)}
    assert paths["doctor"] == str(tmp_path / "data")
    writers = {"decoding", "kernels", "neighbors"}
    assert {name: paths[name] for name in MEASUREMENTS} == {
        name: str(tmp_path if name in writers else tmp_path / "data/large") for name in MEASUREMENTS
    }


def test_reads_are_timed_on_the_users_largest_file_unless_it_is_small(tmp_path):
    data = saved(tmp_path / "data/small.npy", noise(9)).parent
    for given in (None, data):
        made = check.file_to_read(given, tmp_path, 1000)
        assert (made.parent, made.stat().st_size) == (tmp_path, 1000)
    os.truncate(large := saved(data / "inner/large.npy", noise(9)), check.LEAST_BYTES)
    assert check.file_to_read(data, tmp_path) == large
    assert check.file_to_read(large, tmp_path) == large


@pytest.mark.parametrize(
    ("module", "titles"),
    [
        ("kvikio", ["Direct against pinned reads"]),
        ("imagecodecs", ["Decoding"]),
        ("pytest", ["Device tests", "Other GPU tests"]),
        ("cupy", [section.title for section in planned(ROOT)[1:]]),
    ],
)
def test_a_missing_package_costs_only_its_sections(tmp_path, monkeypatch, module, titles):
    monkeypatch.setattr(check.shutil, "which", lambda name: name)
    sections = planned(tmp_path, CARD._replace(missing=[(module, "install it")]))
    obstacles = {section.title: section.obstacle for section in sections if section.obstacle}
    assert obstacles == dict.fromkeys(titles, "install it")


@pytest.mark.slow
def test_every_kernel_but_those_of_decoding_is_set_against_a_copy(simulated, tmp_path):
    results = list(kernels.kernels(tmp_path, 1 << 16, rounds=1, repeats=1))
    assert [result.target for result in results] == [0.8] * 5 + [None] * 7
    lists = neighbors.neighbors(tmp_path, [(2, 20, 0.07)], rounds=1, repeats=1)
    assert [result.against for result in lists] == ["device-to-device copy", "the full list"]
    launched = {variant.kernel for variant, _ in simulated.launches}
    assert launched == {path.stem for path in KERNELS.glob("*.cu")} - {"bitshuffle", "tiles"}


@pytest.mark.slow
def test_decoding_on_the_gpu_is_set_against_the_host_and_the_target(simulated, tmp_path):
    decoding = MEASUREMENTS["decoding"]
    assert targets(decoding(tmp_path, **QUICK_OPTIONS[decoding])) == [
        (f"{frames}, native", against, target)
        for frames in ("192² uint16", "1024² uint32")
        for against, target in (("decoded on the host", None), ("at 30 GB/s", 1))
    ]
    assert "bitshuffle" in {variant.kernel for variant, _ in simulated.launches}


@pytest.mark.slow
def test_warm_epochs_are_set_against_the_bus_and_the_peer(simulated, users_file):
    assert targets(streaming.warm(users_file, rounds=1, workers=0)) == [
        ("native, warm", "a pinned copy", 0.9),
        ("native, warm", "pinned DataLoader, 0 workers", None),
    ]


@pytest.mark.slow
def test_cold_epochs_are_set_against_the_best_parallel_read(simulated, users_file):
    lines = list(streaming.cold(users_file))
    assert targets(lines) == [("native, cold", "the best parallel read", 0.9)]
    rates = [float(line.split()[-2]) for line in map(str, lines) if line.endswith("GB/s")]
    best = next(line.theirs for line in lines if isinstance(line, Result))
    assert max(rates) == pytest.approx(kernels.FRAME_BYTES / best / 1000, rel=0.01)


@pytest.mark.slow
def test_the_crossover_reads_directly_at_each_size(simulated, users_file):
    *results, summary = streaming.crossover(users_file, 1, sizes=(1 << 14, 1 << 16))
    assert [r.workload for r in results] == ["16 KiB, direct by POSIX", "64 KiB, direct by POSIX"]
    assert {size for _, _, size, _ in simulated.kvikio.reads} >= {20 << 10, 68 << 10}
    assert summary.startswith("Direct reads win")


@pytest.mark.slow
def test_fed_steps_are_set_against_steps_alone_on_each_route(simulated, users_file):
    assert targets(training.training(users_file, rounds=1, side=64)) == [
        (f'backend="native", io="{io}"', "the steps alone", 0.9) for io in ("pread", "direct")
    ]


@pytest.fixture
def captures(simulated, monkeypatch):
    """torch's graph calls, with their signatures. The capture numbered `spoiled` fails."""
    state = mock.Mock(spoiled=None, launches=[])

    @contextmanager
    def graph(*_, **__):
        before = len(simulated.launches)
        yield
        state.launches.append(len(simulated.launches) - before)
        if len(state.launches) == state.spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error\nand so on")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.create_autospec(torch.cuda.CUDAGraph))
    stand_in = mock.create_autospec(torch.cuda.graph, side_effect=graph)
    monkeypatch.setattr(torch.cuda, "graph", stand_in)
    return state


def test_a_chunk_loads_during_each_capture(captures, users_file):
    lines = list(training.capture(users_file))
    for io in ("pread", "direct"):
        for mode in ("global", "thread_local"):
            assert f'backend="native", io="{io}", {mode} mode: captured and replayed' in lines
    assert len(captures.launches) == len(lines) and all(captures.launches)


def test_only_a_librarys_threads_may_spoil_a_capture(captures, users_file):
    captures.spoiled = len(streaming.backends()) + 2
    with pytest.raises(RuntimeError, match="previous error"):
        list(training.capture(users_file))
    captures.launches, captures.spoiled = [], captures.spoiled + 1
    *_, verdict, advice = training.capture(users_file)
    assert "global mode: spoiled" in verdict and "thread_local" in advice
