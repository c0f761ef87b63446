"""Checks of arguments that every package needs."""

from __future__ import annotations

import operator
from typing import Any


def require_defaults(owner: str, **arguments: tuple[Any, Any]) -> None:
    """Raise for the first ``name=(value, default)`` whose value is not its default."""
    for name, (value, default) in arguments.items():
        if value is default or (isinstance(value, (bool, int, float, str, tuple)) and value == default):
            continue
        raise NotImplementedError(
            f"{owner} does not implement {name}={value!r}. Leave it at its default, {default!r}."
        )


def positive(name: str, value: Any, most: int = 2**63 - 1) -> int:
    """``value`` as an int from 1 to ``most``. A float such as ``1e6`` is accepted if it is whole."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but got {value!r}.") from None
    if number <= 0 or isinstance(value, bool):
        raise ValueError(f"{name} must be a positive number, but got {value!r}.")
    if number > most:
        raise ValueError(f"{name} is {number}, which is over the limit of {most}.")
    return number
