"""The peers stay optional."""

import importlib
import sys

import pytest


def test_without_nvalchemi_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvalchemi", None)
    monkeypatch.setitem(sys.modules, "nvalchemi.data", None)
    monkeypatch.delitem(sys.modules, "framefeed.compat.nvalchemi", raising=False)
    with pytest.raises(ImportError, match="pip install nvalchemi-toolkit"):
        importlib.import_module("framefeed.compat.nvalchemi")
