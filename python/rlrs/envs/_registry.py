"""Gymnasium's registered ids, as a worker process inherits them."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec


def _refuse(name: str, reason: str, **kwargs: Any) -> Any:
    raise RuntimeError(
        f"{name!r} is registered in the parent process, but could not be sent to this worker: {reason}. "
        "Register it in the function that makes the environment."
    )


def registered_ids(dumps: Callable[[Any], bytes]) -> dict[str, bytes | str]:
    """Each id's pickled spec, or the reason why it has none. Such an id only fails where it is used."""
    specs: dict[str, bytes | str] = {}
    for name, spec in list(gymnasium.registry.items()):
        try:
            specs[name] = dumps(spec)
        except Exception as error:
            specs[name] = repr(error)
    return specs


def register_ids(specs: dict[str, bytes | str]) -> None:
    """Make this process know the ids of ``registered_ids`` as their sender does."""
    # A package that is imported later registers its own ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for name, spec in specs.items():
        if isinstance(spec, bytes):
            try:
                gymnasium.registry[name] = pickle.loads(spec)
                continue
            except Exception as error:
                spec = repr(error)
        gymnasium.registry.setdefault(name, EnvSpec(name, functools.partial(_refuse, name, spec)))
