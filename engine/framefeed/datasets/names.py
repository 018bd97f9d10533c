"""The names of samples: a list that is the caller's own, yet is not copied for each look-up."""

import sys
from collections.abc import Callable
from typing import Any

_EDITS = (
    "__setitem__ __delitem__ __iadd__ __imul__ append extend insert pop remove clear reverse sort"
)


class _Watched(list[str]):
    edited = False

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _noting(edit: Callable[..., Any]) -> Callable[..., Any]:
    def noted(names: _Watched, *arguments: Any, **options: Any) -> Any:
        names.edited = True
        return edit(names, *arguments, **options)

    return noted


for _edit in _EDITS.split():
    setattr(_Watched, _edit, _noting(getattr(list, _edit)))


class Names:
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names, self._lent = names, _Watched(names)

    def lend(self) -> list[str]:
        """The same list as last time, unless someone has edited it or still holds it."""
        edited = self._lent.edited or len(self._lent) != len(self._names)  # heapq goes unnoted.
        if edited or sys.getrefcount(self._lent) > 2:  # Ours, and the argument.
            self._lent = _Watched(self._names)
        return self._lent
