"""DeePMD's command line, with its PyTorch trainer reading through framefeed."""

import importlib.util
import warnings

__all__ = ["main"]

_TESTED_VERSION = "3.2.0"
_READING_COMMANDS = ("train", "change-bias")


def main(arguments: list[str]) -> None:
    """Run `dp` with these arguments. What framefeed cannot read is left to DeePMD, with a
    warning."""
    if importlib.util.find_spec("deepmd") is None:
        raise ModuleNotFoundError(
            "This needs DeePMD, which is not installed: pip install "
            f"deepmd-kit=={_TESTED_VERSION}.",
            name="deepmd",
        )
    import deepmd.main

    parsed = deepmd.main.parse_args(arguments)
    if parsed.command is None:  # The help has been printed.
        return
    if parsed.command in _READING_COMMANDS:
        if parsed.backend in ("pytorch", "pt"):
            _stand_in(deepmd.__version__)
        else:
            _warn(f"framefeed stands in only for `dp --pt`, not for the {parsed.backend} backend")
    deepmd.main.main(arguments)


def _stand_in(version: str) -> None:
    if version != _TESTED_VERSION:
        warnings.warn(
            f"framefeed is tested with DeePMD {_TESTED_VERSION}, but this is {version}. Compare "
            "the start of lcurve.out with a run of `dp` itself.",
            stacklevel=3,
        )
    # Imported first, so that a broken DeePMD is reported as such.
    importlib.import_module("deepmd.pt.entrypoints.main")
    try:
        from framefeed.compat.deepmd.hooks import install

        install()
    except (ImportError, AttributeError) as error:
        _warn(f"DeePMD {version} lacks something that framefeed relies on ({error})")


def _warn(reason: str) -> None:
    warnings.warn(f"{reason}, so DeePMD's own loader is used.", stacklevel=2)
