"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    label: str, frames: int, shown: bool | None = None, counted: bool = True
) -> Iterator[Callable[[float], None]]:
    """Gives a function that advances the bar. By default it is shown on terminals and in
    notebooks. Unless it is `counted`, it shows only the share that is done."""
    from rich import console, markup, progress  # Not at the top: most runs never draw one.

    screen = console.Console(stderr=True)
    shown = screen.is_terminal or screen.is_jupyter if shown is None else shown
    columns = *progress.Progress.get_default_columns(), *[progress.MofNCompleteColumn()] * counted
    with progress.Progress(
        *columns, console=screen, disable=not shown, redirect_stdout=False
    ) as bar:
        task = bar.add_task(markup.escape(label), total=frames)
        yield lambda count: bar.advance(task, count)
