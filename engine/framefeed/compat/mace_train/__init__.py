"""MACE's training command, reading through framefeed.

`main` has `hooks` replace some of MACE's names. `files` then opens each file as MACE would read it,
if `ase_text` agrees. `sets` divides the frames, `statistics` sets the model up, and `loader` gives
the batches. This module and `internals` can be imported without MACE.
"""

import gc
import importlib.util
import sys

from framefeed.base.collector import paused_collector
from framefeed.compat.mace_train.internals import (
    TESTED_VERSION,
    missing_hooks,
    replaced,
    warn_of_own_loader,
)

__all__ = ["main"]


def main(arguments: list[str]) -> None:
    """Run MACE's `mace_run_train` command, reading through framefeed.

    This is what `framefeed mace` calls. It needs MACE 0.3.17. With another release, or an option or
    file that it does not cover, MACE's own loader is used, after a warning. See docs/mace.md.

    Args:
        arguments: What would follow `mace_run_train`, such as `["--config", "water.yaml"]`. One
            more option is known, `--edges_per_batch`.

    Raises:
        ModuleNotFoundError: MACE is not installed.
        ff.DataError: A frame has an element that the model lacks, or `--edges_per_batch` cannot be
            kept to.

    Example:
        >>> import contextlib, io
        >>> from framefeed.compat.mace_train import main
        >>> with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
        ...     main(["--help"])
        >>> "--edges_per_batch" in said.getvalue()
        True
    """
    if importlib.util.find_spec("mace") is None:
        raise ModuleNotFoundError(
            f"This needs MACE, which is not installed: pip install mace-torch=={TESTED_VERSION}.",
            name="mace",
        )
    with paused_collector():
        import mace
        from mace.cli import run_train

        gc.freeze()  # These imports make very many objects that last, and need no searching.

    # MACE takes its arguments only from here.
    with replaced({(sys, "argv"): ["framefeed mace", *arguments]}):
        if reason := _why_not_hooked(mace.__version__):
            warn_of_own_loader(reason)
            run_train.main()
        else:
            from framefeed.compat.mace_train.hooks import run_command

            run_command()


def _why_not_hooked(version: str) -> str | None:
    """Return why this release of MACE cannot read through framefeed, if it cannot."""
    # Another release may read its data otherwise, and no check of its names would show that.
    if version.partition("+")[0] != TESTED_VERSION:
        return f"framefeed is tested with MACE {TESTED_VERSION}, but this is {version}"
    if missing := missing_hooks():
        return f"MACE or ASE lacks something that framefeed relies on ({', '.join(missing)})"
    return None
