"""The command line of the scripts in pipelines/. It is here so that each can be copied alone."""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path


def main(
    description: str,
    train: Callable[..., Iterable[float]],
    write: Callable[[Path], Path] | None = None,
    **counts: int,
) -> None:
    """Call `train` with the arguments, by name, and print each epoch's loss.

    With `write` there is a path, and where that is left out `write` makes data in a folder.
    `counts` are further options, with their defaults.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if write:
        parser.add_argument("path", nargs="?", help="left out, small data is made")
    for name, default in {"device": "auto", "backend": "dali", "epochs": 4, **counts}.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help="default: %(default)s")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if write and not arguments.path:
            arguments.path = write(Path(folder))
        for epoch, loss in enumerate(train(**vars(arguments))):
            print(f"epoch {epoch}: loss {loss:.5g}", flush=True)
