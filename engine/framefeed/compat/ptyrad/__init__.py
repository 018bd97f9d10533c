"""PtyRAD on scans that stay in their files: a stand-in for its loader, and a hook for whole
runs."""

from framefeed.compat.ptyrad.hook import install, uninstall
from framefeed.compat.ptyrad.loader import MeasDataLoader

__all__ = ["MeasDataLoader", "install", "uninstall"]
