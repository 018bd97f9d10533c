"""What a model's set-up needs."""

from typing import Any


def atom_statistics(*arguments: Any, **options: Any) -> Any:
    raise NotImplementedError
