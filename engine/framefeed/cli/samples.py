"""Small made-up data for the demo and the examples."""

from pathlib import Path

import numpy as np


def write_scan(path: Path, side: int = 24, pixels: int = 64) -> Path:
    """A `(side, side, pixels, pixels)` uint16 scan: a disc probe stepped over a phase object."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(pixels)] * 2))
    probe = np.fft.fftshift(np.fft.ifft2((frequency < 0.2) * np.exp(-150j * frequency**2)))
    y, x = np.mgrid[: pixels + 2 * side, : pixels + 2 * side]
    sample = np.exp(0.7j * np.cos(x / 3) * np.cos(y / 4))
    patches = np.lib.stride_tricks.sliding_window_view(sample, probe.shape)[
        : 2 * side : 2, : 2 * side : 2
    ]
    intensity = np.abs(np.fft.fftshift(np.fft.fft2(patches * probe), axes=(-2, -1))) ** 2
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, rng.poisson(intensity * 200).astype(np.uint16))
    return path


def write_molecules(folder: Path, frames: int = 1000) -> Path:
    """Two periodic DeePMD systems of water, with the energy and forces of harmonic O-H bonds."""
    rng = np.random.default_rng(0)
    for molecules in (4, 8):
        oxygen = rng.uniform(0, 10, (frames, molecules, 1, 3))
        bonds = np.array([[0.76, 0.59, 0], [-0.76, 0.59, 0]]) + rng.normal(
            0, 0.06, (frames, molecules, 2, 3)
        )
        length = np.linalg.norm(bonds, axis=-1, keepdims=True)
        pull = -40 * (length - 0.96) * bonds / length
        arrays = {
            "coord": np.concatenate([oxygen, oxygen + bonds], axis=2),
            "force": np.concatenate([-pull.sum(axis=2, keepdims=True), pull], axis=2),
            "energy": (20 * (length - 0.96) ** 2).sum(axis=(1, 2, 3)),
            "box": np.tile(10 * np.eye(3), (frames, 1, 1)),
        }
        system = folder / f"water{molecules}"
        (system / "set.000").mkdir(parents=True, exist_ok=True)
        (system / "type.raw").write_text("0\n1\n1\n" * molecules)
        (system / "type_map.raw").write_text("O\nH\n")
        for key, array in arrays.items():
            np.save(system / f"set.000/{key}.npy", array.reshape(frames, -1).astype(np.float32))
    return folder
