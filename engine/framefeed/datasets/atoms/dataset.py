"""Opening atomistic files."""

from typing import Any


def open_atoms(*arguments: Any, **options: Any) -> Any:
    raise NotImplementedError
