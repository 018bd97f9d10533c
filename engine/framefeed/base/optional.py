"""Optional packages, which are imported only when something needs them."""

import importlib
import importlib.util
from typing import Any

_PACKAGES = {
    "nvidia.dali": ("DALI", "nvidia-dali-cuda120", "nvidia-dali-cuda130"),
    "kvikio": ("kvikio", "kvikio-cu12", "kvikio-cu13"),
    "cupy": ("CuPy", "cupy-cuda12x", "cupy-cuda13x"),
}
_EXTRAS = dict.fromkeys(["imagecodecs", "mrcfile", "msgpack", "tifffile"], "formats")
_EXTRAS["obstore"] = "remote"


def _package(module: str) -> tuple[str, str]:
    """What a module's package is called, and how to install it."""
    if module in _EXTRAS:
        return module, f"pip install {module}, or framefeed's extra [{_EXTRAS[module]}]"
    name, for_12, for_13 = next(v for root, v in _PACKAGES.items() if module.startswith(root))
    return name, f"pip install {for_12} (CUDA 12) or {for_13} (CUDA 13)"


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def install_hint(module: str) -> str:
    return _package(module)[1]


def require(module: str) -> Any:
    """Import `module`, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        state = f"fails to import ({error})" if installed(module) else "is not installed"
        raise ImportError(
            f"This needs {_package(module)[0]}, which {state}: {install_hint(module)}.", name=module
        ) from error
