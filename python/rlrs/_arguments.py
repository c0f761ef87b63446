"""Refusal of TorchRL arguments that rlrs does not implement."""

from __future__ import annotations

from typing import Any


def require_defaults(owner: str, **arguments: tuple[Any, Any]) -> None:
    """Raise for the first ``name=(value, default)`` whose value is not its default."""
    for name, (value, default) in arguments.items():
        if value is default or (isinstance(value, (bool, int, float, str, tuple)) and value == default):
            continue
        raise NotImplementedError(
            f"{owner} does not implement {name}={value!r}. Leave it at its default, {default!r}."
        )
