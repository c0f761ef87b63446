"""The ``rlrs`` command."""

from rlrs.cli._main import main

__all__ = ["main"]
