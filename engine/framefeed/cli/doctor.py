"""`framefeed doctor`: what is installed, what "auto" picks, and whether the GPU gets it right."""

import os
import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

import framefeed as ff
from framefeed.base.optional import install_hint, installed
from framefeed.cli.output import amount, say, say_json, table
from framefeed.devices.cuda import device as hardware
from framefeed.devices.cuda.routing import cufile_state
from framefeed.loading.options import choose_device
from framefeed.read import direct, gds

_UDEV = Path("/run/udev")
_DISTRIBUTIONS = {
    "NumPy": "numpy",
    "Numba": "numba",
    "h5py": "h5py",
    "CuPy": "cupy",
    "DALI": "nvidia-dali",
    "kvikio": "kvikio",
}


def doctor(path: Path | None, as_json: bool) -> int:
    """Print the report for `path`, or the current folder. The exit code is 1 if a check failed."""
    path = Path.cwd() if path is None else path
    os.stat(path)
    device = choose_device("auto")
    on_gpu = device.type == "cuda"
    file_system = gds.file_system(str(path), gds.mounts())
    state = cufile_state() if on_gpu else gds.CuFileState(used=False)
    direct_reads = state.driver and gds.is_capable(file_system)
    report: dict[str, Any] = {
        "versions": _versions(),
        "device": f"{device} ({_name(device)})" if on_gpu else "cpu",
        "backend": "dali" if on_gpu and installed("nvidia.dali") else "native",
        "route": "mmap when cached, else pread" + (", through pinned memory" if on_gpu else ""),
        "path": str(path),
        "file_system": file_system,
        "gds": state.label if direct_reads else gds.POSIX,
        "findings": [
            {"cause": cause, "fix": fix} for cause, fix in _findings(on_gpu, state, file_system)
        ],
        "checks": _checks(device) if on_gpu else [],
    }
    if direct_reads:
        report["route"] = f"direct from {amount(direct.AUTO_BYTES)} a read; else {report['route']}"
    report["ok"] = not any(check["failure"] for check in report["checks"])
    if as_json:
        say_json(report)
    else:
        say(*_lines(report))
    return 0 if report["ok"] else 1


def _name(device: torch.device) -> str:
    try:
        gpu = hardware.Device(device.index)
    except ImportError:
        return "unusable without CuPy"
    return f"{gpu.name}, compute capability {gpu.architecture / 10}"


def _versions() -> dict[str, str | None]:
    """From package metadata, so that a package that fails to import is still listed."""
    found = {str(d.metadata["Name"]).replace("_", "-").lower(): d for d in metadata.distributions()}
    versions: dict[str, str | None] = {
        "framefeed": ff.__version__,
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
    }
    for label, stem in _DISTRIBUTIONS.items():
        builds = [n for n in sorted(found) if n.startswith(f"{stem}-cu") and stem != "numba"]
        described = [found[stem].version] if stem in found else []
        described += [f"{found[name].version} ({name})" for name in builds]
        versions[label] = ", ".join(described) or None
    return versions


def _findings(on_gpu: bool, state: gds.CuFileState, file_system: str) -> Iterator[tuple[str, str]]:
    """Each thing that keeps GDS from being used, or from being proved, and its fix."""
    if not on_gpu and not torch.version.cuda:
        yield "This torch was built without CUDA.", "Install a CUDA build of torch."
    elif not on_gpu:
        yield (
            "torch finds no GPU.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES; give a container --gpus all.",
        )
    if not installed("cupy"):
        yield "CuPy, which launches the kernels, is not installed.", install_hint("cupy")
    if not installed("kvikio"):
        yield "kvikio is not installed.", install_hint("kvikio")
    elif on_gpu:
        yield from _cufile_findings(state)
    if not gds.is_capable(file_system):
        yield (
            f"The path is on {file_system}, which is not known to support GDS.",
            "Keep the data on ext4 or XFS over NVMe, or on a GDS-enabled network file system. In "
            "a container, mount it with -v.",
        )


def _cufile_findings(state: gds.CuFileState) -> Iterator[tuple[str, str]]:
    if state.error:
        yield f"kvikio cannot start cuFile: {state.error}", "See cufile.log, and run gdscheck -p."
    elif not state.used:
        if os.environ.get("KVIKIO_COMPAT_MODE", "").lower() in ("on", "true", "yes", "1"):
            yield "KVIKIO_COMPAT_MODE asks for POSIX reads.", "Unset it, or set it to OFF."
        elif not _UDEV.is_dir():
            yield (
                "/run/udev is missing, so kvikio uses POSIX reads.",
                "Start the container with -v /run/udev:/run/udev:ro.",
            )
        else:
            yield (
                "kvikio uses POSIX reads: it cannot load libcufile, or this is WSL.",
                "Install GPUDirect Storage (the nvidia-gds package).",
            )
    elif not state.driver:
        yield (
            "cuFile does not find the nvidia-fs kernel module.",
            "Run modprobe nvidia-fs; give a container each /dev/nvidia-fs* with --device.",
        )
    else:
        if not state.forced:
            yield "kvikio may fall back to POSIX reads unseen.", "Set KVIKIO_COMPAT_MODE=OFF."
        if state.may_fall_back:
            yield (
                "cuFile may fall back to POSIX reads unseen.",
                'Set "allow_compat_mode": false in /etc/cufile.json.',
            )
        if state.threads == 1:
            yield "kvikio reads on one thread, which limits its rate.", "Set KVIKIO_NTHREADS=8."


def _samples(folder: Path) -> dict[str, ff.Dataset]:
    """Small datasets that between them need every kernel."""
    rng = np.random.default_rng(0)
    np.save(folder / "scan.npy", rng.integers(0, 60_000, (24, 96, 100)).astype(">u2"))
    arrays = folder / "system" / "set.000"
    arrays.mkdir(parents=True)
    (arrays.parent / "type.raw").write_text("0\n" * 7)
    (arrays.parent / "type_map.raw").write_text("H\nO\n")
    for name, width in {"coord": 21, "box": 9, "atom_dos": 14}.items():
        np.save(arrays / f"{name}.npy", rng.random((24, width), np.float32))
    np.save(arrays / "real_atom_types.npy", rng.integers(0, 2, (24, 7)))
    scan = ff.open_frames(folder / "scan.npy")
    cast = scan.transform("frames", ff.Cast(torch.float32))
    labels = [ff.Label("atom_dos", 2, atomic=True), ff.Label("dos", 2, reduce="atom_dos")]
    return {
        "copy": scan,
        "cast": cast,
        "pad": cast.transform(
            "frames", ff.Orient(transpose=True), ff.Scale(0.5, 1), ff.Clip(9), ff.Pad((1, 2, 3, 4))
        ),
        "resample": cast.transform("frames", ff.Pad((8, 8, 8, 8)), ff.Resample((2, 1.5))),
        "atoms": ff.open_deepmd(arrays.parent, type_map=["O", "H"], fields=labels),
        "random": ff.synthetic(24, {"x": (5, 33)}),
    }


def _checks(device: torch.device) -> list[dict[str, Any]]:
    """Every kernel once, and one of them over every backend and route, against the CPU."""
    backends = ["native", *["dali"] * installed("nvidia.dali")]
    routes = ["mmap", "pread", *["direct"] * installed("kvikio")]
    with tempfile.TemporaryDirectory() as folder:
        samples = _samples(Path(folder))
        cases = [(f"kernel {name}", data, "native", "pread") for name, data in samples.items()]
        cases += [(f"route {b} {io}", samples["cast"], b, io) for b in backends for io in routes]
        return [
            {"name": name, "failure": _failure(data, device, backend, io)}
            for name, data, backend, io in cases
        ]


def _failure(dataset: ff.Dataset, device: torch.device, backend: str, io: str) -> str | None:
    index_lists = [[23, 0, 7], list(range(8, 20))]
    try:
        with ff.Feed(dataset, device="cpu") as feed:
            expected = feed.load_batches(index_lists)
        with ff.Feed(dataset, device=device, backend=backend, io=io) as feed:
            feed.prefetch_fused_batches(index_lists)  # On a new thread, as a Loader's chunks are.
            found = list(feed.get_fused_batches())
        for ours, theirs in zip(found, expected, strict=True):
            for name, tensor in theirs.items():
                limit = 1e-5 * float(tensor.abs().max()) if tensor.dtype == torch.float32 else 0
                if not (ours[name].cpu().double() - tensor.double()).abs().max() <= limit:
                    return f"{name} differs from the CPU's result"
    except Exception as error:  # Whatever went wrong is the finding.
        return f"{type(error).__name__}: {error}"
    return None


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield "Versions"
    yield from table((name, found or "not installed") for name, found in report["versions"].items())
    yield "Chosen"
    yield from table((key, report[key]) for key in ("device", "backend", "route"))
    yield f"GPUDirect Storage for {report['path']} ({report['file_system']})"
    yield f"  reads: {report['gds']}"
    for finding in report["findings"]:
        yield f"  {finding['cause']}"
        yield f"    Fix: {finding['fix']}"
    yield "Checks against the CPU"
    rows = [
        (check["name"], f"FAILED: {check['failure']}" if check["failure"] else "ok")
        for check in report["checks"]
    ]
    yield from table(rows) if rows else ["  none, as there is no GPU"]
