"""The public interface, which has to last, and the direction of imports."""

import ast
import inspect
import json
from pathlib import Path

import framefeed as ff
import framefeed.dali
from tests.support import ROOT

PACKAGE = ROOT / "engine/framefeed"
# Each part imports only from those on its own line or above.
LAYERS = [
    "errors tables optional progress workers",
    "elements",
    "jit buffers indices formats ops stages",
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


def interface():
    """Every public name, with its parameters."""
    found = {}
    for prefix, module in (("ff", ff), ("dali", framefeed.dali)):
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{prefix}.{name}"] = (
                "" if name in ("DataError", "Dataset") else _parameters(thing)
            )
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                if not member.startswith("_"):
                    found[f"{prefix}.{name}.{member}"] = (
                        _parameters(value) if inspect.isfunction(value) else ""
                    )
    return found


def test_the_public_interface_is_the_pinned_one():
    """Names and optional parameters may be added to the file. None may leave it or change."""
    assert interface() == json.loads(
        (Path(__file__).parent / "fixtures/interface.json").read_text()
    )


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
