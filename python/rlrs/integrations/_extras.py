"""The error for an optional package that is not installed."""

from __future__ import annotations

import importlib.util


def require(package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"rlrs.integrations.{extra} needs {package}. Install rlrs with its {extra!r} extra.", name=package
        )
