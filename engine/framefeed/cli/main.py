"""The `framefeed` command. Exit codes: 0 success, 1 problems found, 2 bad usage or input."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

import framefeed
from framefeed.cli import cache
from framefeed.cli.arguments import Json
from framefeed.cli.bench import bench
from framefeed.cli.check import check
from framefeed.cli.demo import demo
from framefeed.cli.doctor import doctor
from framefeed.cli.inspect import inspect
from framefeed.cli.output import complain, harmless, say, say_json
from framefeed.storage import paths
from framefeed.storage.urls import restore_slash, without_secrets


class _Commands(TyperGroup):
    """The commands, with usage errors that repeat no secret and no terminal code."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _harmless_usage_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        with _harmless_usage_errors():
            return super().invoke(*args, **kwargs)


@contextmanager
def _harmless_usage_errors() -> Iterator[None]:
    """Clean the message of an error of Click's, whose class depends on Typer's version."""
    try:
        yield
    except Exception as error:
        if isinstance(message := vars(error).get("message"), str):
            vars(error)["message"] = harmless(message)
        raise


app = typer.Typer(
    cls=_Commands,
    help="Stream scientific data files into torch batches.",
    epilog="Exit codes: 0 success, 1 problems found, 2 bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache_app = typer.Typer(rich_markup_mode=None)


def _reporting(command: Callable[..., int]) -> Callable[..., NoReturn]:
    """Wrap a command so that it exits with its code, and warnings and bad input get one line."""

    @wraps(command)
    def run(**given: Any) -> NoReturn:
        with warnings.catch_warnings(), paths.storage_session():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            try:
                code = command(**{name: _without_secrets(value) for name, value in given.items()})
                sys.stdout.flush()
            except BrokenPipeError:
                # The reader has gone, as with `| head`. Python would fail again flushing at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                code = 141  # As after SIGPIPE.
            except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
                message, code = str(error), 2
                if isinstance(error, OSError) and error.filename:
                    message = f"{error.filename}: {error.strerror}"
                if given["as_json"]:
                    say_json({"error": without_secrets(message)})
                complain("error", message)
        raise typer.Exit(code)

    return run


def _without_secrets(argument: Any) -> Any:
    """Return an argument with any URL's secrets removed, since reports show their arguments.

    The storage session remembers them for the requests.
    """
    if isinstance(argument, list):
        return list(map(_without_secrets, argument))
    if isinstance(argument, str) and paths.is_remote(argument):
        return paths.normalize(argument)
    if isinstance(argument, Path) and not os.path.lexists(argument):
        text = restore_slash(str(argument))
        if paths.is_remote(text) or without_secrets(text) != text:
            raise ValueError(f"{without_secrets(text)} is an address, but a local path is needed.")
    return argument


def _show_version(asked: bool) -> None:
    """Print the version and exit, if `--version` was given."""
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


@cache_app.callback(invoke_without_command=True)
def _cache(context: typer.Context, folder: cache.Folder = None, as_json: Json = False) -> None:
    """List, clear or build the cache of parsed atomistic files."""
    if context.invoked_subcommand is None:
        _reporting(cache.list_entries)(cache=folder, as_json=as_json)
    elif folder is not None or as_json:
        raise typer.BadParameter(f"options come after {context.invoked_subcommand}.")


for _command in demo, inspect, check, bench, doctor:
    app.command()(_reporting(_command))
app.add_typer(cache_app, name="cache")
cache_app.command("list")(_reporting(cache.list_entries))
cache_app.command("clear")(_reporting(cache.clear))
cache_app.command("build")(_reporting(cache.build))


_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
"""The settings of a command whose arguments are all another program's."""


@app.command(context_settings=_PASSED_ON)
def dp(context: typer.Context) -> None:
    """Run DeePMD-kit on this reader: framefeed dp --pt train input.json"""
    from framefeed.compat.deepmd import main

    _run_trainer(main, context.args)


@app.command(context_settings=_PASSED_ON)
def mace(context: typer.Context) -> None:
    """Run mace_run_train on this loader: framefeed mace --config run.yaml"""
    from framefeed.compat.mace_train import main

    _run_trainer(main, context.args)


def _run_trainer(trainer: Callable[[list[str]], None], arguments: list[str]) -> None:
    """Run a trainer's command line. Bad data, or a trainer that is not installed, gets one line."""
    try:
        trainer(arguments)
    except (framefeed.DataError, ModuleNotFoundError) as error:
        complain("error", error)
        raise typer.Exit(2) from None


def main() -> None:
    """Run the command that `sys.argv` names, and exit."""
    try:
        app(prog_name="framefeed")
    except Exception:  # Python's own report would print the messages as they are.
        say(*harmless(traceback.format_exc().rstrip()).split("\n"), error=True)
        sys.exit(1)
