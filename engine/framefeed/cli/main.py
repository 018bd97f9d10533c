"""The `framefeed` command. Exit codes: 0 success, 1 problems found, 2 bad usage or input."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import framefeed
from framefeed.cli.output import say, say_json
from framefeed.loading.internal import paths

app = typer.Typer(
    help="Stream scientific data files into torch batches.",
    epilog="Exit codes: 0 success, 1 problems found, 2 bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_Data = Annotated[
    str,
    typer.Argument(
        metavar="PATH", help="A file, file#member, a glob in quotes, a directory, or an address."
    ),
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
_FrameNdim = Annotated[
    int | None,
    typer.Option(min=0, help="The axes of one frame in an array file: 2 for a 4-D scan."),
]


_Cache = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Left out: FRAMEFEED_CACHE, or the user's cache directory."),
]


def _finish(command: Callable[..., int], *arguments: Any, as_json: bool) -> NoReturn:
    """Run a command, giving warnings and bad input one line each."""
    with warnings.catch_warnings(), paths.opening():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", error=True)
        try:
            code = command(*map(_without_secrets, arguments), as_json)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            code = 141
        except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
            named = isinstance(error, OSError) and error.filename
            message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
            if as_json:
                say_json({"error": message})
            say(f"error: {message}", error=True)
            code = 2
    raise typer.Exit(code)


def _without_secrets(argument: Any) -> Any:
    """Reports show the address, and a signed one has a key in it."""
    if isinstance(argument, list):
        return list(map(_without_secrets, argument))
    is_address = isinstance(argument, str) and not paths.is_local(argument)
    return paths.name_of(argument) if is_address else argument


def _show_version(asked: bool) -> None:
    if asked:
        say(f"framefeed {framefeed.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Options that come before a command."""


@app.command()
def demo(
    path: Annotated[
        str | None, typer.Argument(help="Data to stream. Left out, small data is made up.")
    ] = None,
    frame_ndim: _FrameNdim = None,
    device: _Device = "auto",
    backend: Annotated[str, typer.Option(help="auto, dali or native.")] = "auto",
    as_json: _Json = False,
) -> None:
    """Stream your data; print the device, backend, route and rate."""
    from framefeed.cli.demo import demo

    _finish(demo, path, frame_ndim, device, backend, as_json=as_json)


@app.command()
def inspect(
    path: _Data,
    frame_ndim: _FrameNdim = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the data to a .png, .pdf or .svg.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Show the layout, frames, fields, types and sizes."""
    from framefeed.cli.inspect import inspect

    _finish(inspect, path, frame_ndim, plot, as_json=as_json)


@app.command()
def check(path: _Data, frame_ndim: _FrameNdim = None, as_json: _Json = False) -> None:
    """Read everything; report each bad file, NaN and infinity."""
    from framefeed.cli.check import check

    _finish(check, path, frame_ndim, as_json=as_json)


@app.command()
def bench(
    path: _Data,
    frame_ndim: _FrameNdim = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Frames in a batch.")] = 32,
    device: _Device = "auto",
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to time each route.")] = 3.0,
    cold: Annotated[
        bool, typer.Option("--cold", help="Drop the files from the page cache before each run.")
    ] = False,
    as_json: _Json = False,
) -> None:
    """Time each read route on your data, and say which to use."""
    from framefeed.cli.bench import bench

    _finish(bench, path, frame_ndim, batch_size, device, seconds, cold, as_json=as_json)


@app.command()
def doctor(
    path: Annotated[
        Path | None, typer.Argument(help="Data whose GPUDirect Storage support to explain.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Show versions, device and route; on a GPU, test every kernel."""
    from framefeed.cli.doctor import doctor

    _finish(doctor, path, as_json=as_json)


cache_app = typer.Typer(rich_markup_mode=None)
app.add_typer(cache_app, name="cache")


@cache_app.callback(invoke_without_command=True)
def _cache(context: typer.Context, cache: _Cache = None, as_json: _Json = False) -> None:
    """List, clear or build the cache of parsed atomistic files."""
    if context.invoked_subcommand is None:
        cache_list(cache, as_json)
    elif cache is not None or as_json:
        raise typer.BadParameter(f"options come after {context.invoked_subcommand}.")


@cache_app.command("list")
def cache_list(cache: _Cache = None, as_json: _Json = False) -> None:
    """Show each entry's source, size and state."""
    from framefeed.cli.cache import list_entries

    _finish(list_entries, cache, as_json=as_json)


@cache_app.command("clear")
def cache_clear(
    sources: Annotated[
        list[str] | None, typer.Argument(help="Only the entries of these files or directories.")
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Only those that will not be used again.")
    ] = False,
    cache: _Cache = None,
    as_json: _Json = False,
) -> None:
    """Delete entries. A job that is reading one stops with an error."""
    from framefeed.cli.cache import clear

    _finish(clear, sources or [], stale, cache, as_json=as_json)


@cache_app.command("build")
def cache_build(
    sources: Annotated[list[str], typer.Argument(help="Files, globs, directories or addresses.")],
    cache: _Cache = None,
    as_json: _Json = False,
) -> None:
    """Parse files ahead of a job."""
    from framefeed.cli.cache import build

    _finish(build, sources, cache, as_json=as_json)


@app.command(
    context_settings={
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "help_option_names": [],
    }
)
def dp(context: typer.Context) -> None:
    """Run DeePMD-kit on this reader: framefeed dp --pt train input.json"""
    from framefeed.compat.deepmd import main

    try:
        main(context.args)
    except (framefeed.DataError, ModuleNotFoundError) as error:
        say(f"error: {error}", error=True)
        raise typer.Exit(2) from None


def main() -> None:
    app(prog_name="framefeed")
