"""The public interface, which has to last, and the direction of imports."""

import ast
import importlib
import inspect
import json

import pytest
from typer.main import get_command

import framefeed as ff
from framefeed.cli.main import app
from tests.support import ROOT

PACKAGE = ROOT / "engine/framefeed"
PINNED = ROOT / "tests/fixtures/interface.json"
MODULES = ["framefeed", "framefeed.dali"]
MODULES += [f"framefeed.compat.{peer}" for peer in ("deepmd", "nvalchemi", "omniloader", "ptyrad")]
# Each part imports only from those on its own line or above.
LAYERS = [
    "errors tables optional progress workers",
    "elements",
    "jit copying buffers indices formats ops stages",
    "fuse column",
    "layout planner plan executor",
    "order read",
    "cpu cuda",
    "datasets resident settings",
    "engine",
    "schedule pacing checkpoint feed",
    "loader",
    "moments dali __init__",
    "compat",
    "cli __main__",
]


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


@pytest.mark.parametrize("name", MODULES)
def test_the_public_interface_is_the_pinned_one(name):
    """Names and optional parameters may be added to the file. None may leave it or change."""
    if name.endswith("nvalchemi"):
        pytest.importorskip("nvalchemi")
    assert interface(importlib.import_module(name)) == json.loads(PINNED.read_text())[name]


def test_the_commands_are_the_pinned_ones():
    assert commands() == json.loads(PINNED.read_text())["commands"]


def test_imports_point_one_way():
    layer = {part: number for number, line in enumerate(LAYERS) for part in line.split()}
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("framefeed"):
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".split(".")[1]
                    if layer.get(imported, layer["__init__"]) > layer[importer]:
                        wrong.append(f"{path.relative_to(PACKAGE)} imports {imported}")
    assert not wrong
