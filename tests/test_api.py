"""`help()` is enough to use each public name, and docs/api.md says the same."""

import doctest
import inspect
import json
import re

import numpy as np
import pytest
import torch

import framefeed as ff
from docs import make_api
from tests.support import ROOT

NAMES = [name for chapter in make_api.CHAPTERS.values() for name in chapter.split()]
NEEDS_A_PEER = re.compile("dali|mace|pyg|nvalchemi|ptyrad|deepmd.main")
CASES = [
    pytest.param(name, marks=[pytest.mark.extras] if NEEDS_A_PEER.search(name) else [])
    for name in NAMES
]


def with_members(name):
    thing = make_api.find(name)
    return {name: thing} | {f"{name}.{m}": value for m, value in make_api.members(thing).items()}


def test_the_reference_has_every_public_name():
    interface = json.loads((ROOT / "tests/fixtures/interface.json").read_text())
    del interface["commands"]
    public = [f"{module}.{name}" for module in interface for name in interface[module]]
    assert {f"framefeed.{name}" for name in NAMES} == {
        name for name in public if name.rpartition(".")[0] in interface
    }


@pytest.mark.parametrize("name", CASES)
def test_a_public_name_says_what_it_does_and_what_each_argument_means(name):
    for title, thing in with_members(name).items():
        sections = make_api.sections(thing)
        assert sections[""].partition("\n\n")[0].endswith("."), f"{title} has no summary"
        documented = re.findall(r"\w+", " ".join(make_api.entries(sections.get("Args", ""))))
        assert documented == [each.name for each in make_api.parameters(thing) or ()], title


@pytest.mark.parametrize("name", CASES)
def test_a_public_name_has_an_example_that_calls_each_method(name):
    own = make_api.sections(make_api.find(name)).get("Example", "")
    assert name.rpartition(".")[2] in own
    for member, value in make_api.members(make_api.find(name)).items():
        if inspect.isfunction(value):
            assert f".{member}(" in own + make_api.sections(value).get("Example", ""), member


# NequIP is installed only for tests/hosts, which runs its examples.
@pytest.mark.parametrize("name", [case for case in CASES if "nequip" not in case.values[0]])
def test_the_examples_of_a_public_name_give_what_they_show(name, tmp_path, monkeypatch):
    run_examples(name, tmp_path, monkeypatch)


def run_examples(name, tmp_path, monkeypatch):
    for title, thing in with_members(name).items():
        (tmp_path / title).mkdir()
        monkeypatch.chdir(tmp_path / title)
        names = {"ff": ff, "np": np, "torch": torch}
        example = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), names, title, None, 0)
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        assert runner.run(example).failed == 0, title


@pytest.mark.extras
def test_the_reference_is_what_the_docstrings_give():
    assert make_api.PAGE.read_text() == make_api.page(), "Run `make api`."
