"""The public interface, which has to last."""

import importlib
import inspect
import json

import pytest
from typer.main import get_command

import framefeed as ff
from framefeed.cli.main import app
from tests.support import ROOT

PINNED = ROOT / "tests/fixtures/interface.json"
PEERS = "deepmd", "mace", "nequip", "nvalchemi", "omniloader", "ptyrad", "pyg"
MODULES = ["framefeed", "framefeed.dali"]
MODULES += [f"framefeed.compat.{peer}" for peer in PEERS]


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def interface(module):
    """Every public name of a module, with its parameters."""
    found = {}
    for name in module.__all__:
        thing = getattr(module, name)
        found[name] = "" if thing in (ff.DataError, ff.Dataset) else _parameters(thing)
        bases = [base for base in getattr(thing, "__mro__", ()) if "framefeed" in base.__module__]
        for member, value in (item for base in bases[::-1] for item in vars(base).items()):
            if not member.startswith("_"):
                found[f"{name}.{member}"] = _parameters(value) if inspect.isfunction(value) else ""
    return found


def commands():
    return {
        name: " ".join(option for parameter in command.params for option in parameter.opts)
        for name, command in get_command(app).commands.items()
    }


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(m, marks=[pytest.mark.extras] * m.endswith(("nvalchemi", "pyg")))
        for m in MODULES
    ],
)
def test_the_public_interface_is_the_pinned_one(name):
    """Names and optional parameters may be added to the file. None may leave it or change."""
    assert interface(importlib.import_module(name)) == json.loads(PINNED.read_text())[name]


def test_the_commands_are_the_pinned_ones():
    assert commands() == json.loads(PINNED.read_text())["commands"]


def test_dir_lists_only_the_public_names():
    assert dir(ff) == sorted([*ff.__all__, "__version__"])
