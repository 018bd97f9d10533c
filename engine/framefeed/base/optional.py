"""Optional packages, which are imported only when something needs them."""

import importlib
import importlib.util
from typing import Any

# For each module, its package's name and what pip calls the builds for CUDA 12 and 13.
_CUDA_PACKAGES = {
    "nvidia.dali": ("DALI", "nvidia-dali-cuda120", "nvidia-dali-cuda130"),
    "kvikio": ("kvikio", "kvikio-cu12", "kvikio-cu13"),
    "cupy": ("CuPy", "cupy-cuda12x", "cupy-cuda13x"),
}
# For each module, the extra of framefeed's that brings it.
_EXTRAS = dict.fromkeys(["imagecodecs", "mrcfile", "msgpack", "tifffile"], "formats")
_EXTRAS |= dict.fromkeys(["botocore", "obstore"], "remote")
_EXTRAS["ase"] = "ase"


def _package(module: str) -> tuple[str, str]:
    """Return what a module's package is called, and how to install it."""
    if (top := module.partition(".")[0]) in _EXTRAS:
        return top, f"pip install {top}, or framefeed's extra [{_EXTRAS[top]}]"
    root = next(root for root in _CUDA_PACKAGES if module.startswith(root))
    name, for_12, for_13 = _CUDA_PACKAGES[root]
    return name, f"pip install {for_12} (CUDA 12) or {for_13} (CUDA 13)"


def is_installed(module: str) -> bool:
    """Return whether a module can be found. Only the packages above it are imported."""
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def install_hint(module: str) -> str:
    """Return the advice on installing one of the optional modules, for a message."""
    return _package(module)[1]


def require(module: str) -> Any:
    """Import and return an optional module, or raise an ImportError that says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        state = f"fails to import ({error})" if is_installed(module) else "is not installed"
        raise ImportError(
            f"This needs {_package(module)[0]}, which {state}: {install_hint(module)}.", name=module
        ) from error
