"""NVIDIA's packages, which are imported only when something needs them."""

import importlib
import importlib.util
from typing import Any

_PACKAGES = {
    "nvidia.dali": ("DALI", "nvidia-dali-cuda120", "nvidia-dali-cuda130"),
    "kvikio": ("kvikio", "kvikio-cu12", "kvikio-cu13"),
    "cupy": ("CuPy", "cupy-cuda12x", "cupy-cuda13x"),
}


def _package(module: str) -> tuple[str, str, str]:
    return next(names for root, names in _PACKAGES.items() if module.startswith(root))


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def install_hint(module: str) -> str:
    _, for_12, for_13 = _package(module)
    return f"pip install {for_12} (CUDA 12) or {for_13} (CUDA 13)"


def require(module: str) -> Any:
    """Import `module`, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        state = f"fails to import ({error})" if installed(module) else "is not installed"
        raise ImportError(
            f"This needs {_package(module)[0]}, which {state}: {install_hint(module)}.", name=module
        ) from error
