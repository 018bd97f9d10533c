"""Flat values with offsets."""

from typing import Any


def Ragged(*arguments: Any, **options: Any) -> Any:
    raise NotImplementedError
