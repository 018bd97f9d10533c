"""The error for bad data, and the checks on arguments that several parts share."""

import operator
from collections.abc import Collection
from typing import Any


class DataError(ValueError):
    """Bad data. The message names the file, what was expected and what was found."""


def whole_number(name: str, value: Any, minimum: int | None = None, most: int = 2**62 - 1) -> int:
    """Return the argument `name` as an int, refusing other types. With a `minimum`, it has to lie
    between that and `most`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    if minimum is not None and number > most:
        raise ValueError(f"{name} is too large: {number}. The limit is {most:,}.")
    return number


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return the argument `name`, refusing anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def did_you_mean(name: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    import difflib

    close = difflib.get_close_matches(str(name), list(known), n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The choices are: {', '.join(sorted(known)) or 'none'}."
