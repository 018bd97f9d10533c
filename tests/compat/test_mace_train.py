"""`framefeed mace` where MACE is not installed. The tests with MACE are in tests/hosts."""

import sys

import pytest

from framefeed.cli.main import app


def test_without_mace_the_command_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mace", None)
    with pytest.raises(SystemExit, match="2"):
        app(["mace", "--name=run", "--help"])
    assert "pip install mace-torch==0.3.17" in capsys.readouterr().err
