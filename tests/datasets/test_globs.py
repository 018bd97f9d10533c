"""A glob gives all the files that it means, once, or it is refused."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff

PATTERNS = ["*/scan/x.npy", "*/*/*.npy", "**/x.npy"]


@pytest.fixture
def runs():
    """Three runs of two frames. They are not in pytest's folders, which are closed to others."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        for run in "abc":
            Path(name, run, "scan").mkdir(parents=True)
            np.save(Path(name, run, "scan/x.npy"), np.zeros((2, 3)))
        assert len(ff.open(Path(name, PATTERNS[0]))) == 6  # It imports what another user may not.
        yield Path(name)


@contextmanager
def with_mode(folder, mode):
    """Give a folder these permissions, as a user whom they bind."""
    folder.chmod(mode)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("closed", ["b", "b/scan"])
def test_a_closed_folder_is_refused_by_name(runs, closed, pattern):
    with with_mode(runs / closed, 0), pytest.raises(PermissionError) as caught:
        ff.open(runs / pattern)
    assert caught.value.filename == str(runs / closed)


def test_a_folder_that_cannot_be_listed_is_refused_only_for_a_wildcard(runs):
    with with_mode(runs / "b", 0o111):
        assert len(ff.open(runs / "*/scan/x.npy")) == 6
        with pytest.raises(PermissionError, match="closed to you"):
            ff.open(runs / "*/*/x.npy")


@pytest.mark.parametrize("pattern", PATTERNS)
def test_other_files_and_lost_and_found_are_passed_over(runs, pattern):
    (runs / "notes.txt").touch()
    (runs / "lost+found").mkdir()
    with with_mode(runs / "lost+found", 0):
        assert len(ff.open(runs / pattern)) == 6


def test_a_link_to_a_run_that_is_gone_is_refused(runs):
    (runs / "d").symlink_to("unmounted")
    with pytest.raises(ff.DataError, match="/d is a link that leads nowhere"):
        ff.open(runs / "*/scan/x.npy")


def test_links_in_a_circle_are_refused_under_two_stars(runs):
    (runs / "a/scan/up").symlink_to("..")
    assert len(ff.open(runs / "*/scan/x.npy")) == 6
    with pytest.raises(ff.DataError, match="a/scan/up is a link to a folder above it"):
        ff.open(runs / "**/x.npy")
