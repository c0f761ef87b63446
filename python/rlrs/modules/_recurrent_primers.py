"""The transforms that a recurrent policy needs in its environment."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

INIT = "is_init"


def transforms() -> Any:
    """Environments are built on modules, so the transforms that a module offers are found when asked for."""
    return importlib.import_module("rlrs.envs.transforms")


def primers_of(module: Any, strict: bool = True) -> Iterator[Any]:
    """The primer of each submodule that has a ``make_tensordict_primer``."""
    for part in module.modules():
        if hasattr(part, "make_tensordict_primer"):
            try:
                yield part.make_tensordict_primer()
            except Exception as error:
                if strict:
                    raise
                warnings.warn(f"{type(part).__name__} gave no primer: {error}", stacklevel=3)


def get_primers_from_module(module: nn.Module, warn: bool = True, strict: bool = True) -> Any:
    """The primers of the recurrent modules in ``module``: one, a ``Compose`` of several, or None.

    Args:
        module: A policy. Any submodule that has a ``make_tensordict_primer`` counts.
        warn: Warn if there is none.
        strict: Raise if one cannot be made. Otherwise it is left out, with a warning.
    """
    primers = list(primers_of(module, strict))
    if not primers and warn:
        warnings.warn(f"Nothing in this {type(module).__name__} has a make_tensordict_primer.", stacklevel=2)
    return transforms().Compose(*primers) if len(primers) > 1 else next(iter(primers), None)


def get_env_transforms_from_module(module: nn.Module, init_key: str = INIT) -> Any:
    """An ``InitTracker``, in a ``Compose`` with the primers of ``module`` if it has any."""
    tracker, primers = transforms().InitTracker(init_key), list(primers_of(module))
    return transforms().Compose(tracker, *primers) if primers else tracker
