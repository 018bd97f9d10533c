"""Neighbour lists."""

from typing import Any


def Neighbors(*arguments: Any, **options: Any) -> Any:
    raise NotImplementedError
