"""The policy that a run has saved. No code is run that its folder holds."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torch import nn

from rlrs.recipes import _folder, _operations
from rlrs.recipes._divergence import DivergedError, has_diverged
from rlrs.recipes._environments import interface, make_env
from rlrs.recipes._settings import RunSettings, SettingsError, kinds_of

_IN_PYTHON = "In Python, load policy.pt into the recipe's make_policy, and call rlrs.recipes.evaluate."
# The first release's recipes, and where each one's loss has the policy.
_IN_LOSS = {"dqn": "value_network"} | dict.fromkeys(("sac", "td3", "ddpg", "ppo"), "actor_network")


@dataclasses.dataclass(frozen=True)
class Saved:
    """A run's settings and policy, the ``interface`` that it was made for, and the file of its weights."""

    settings: RunSettings
    policy: _operations.Operations
    interface: dict[str, Any]
    path: Path

    def require_finite(self) -> None:
        if has_diverged([self.policy]):
            raise DivergedError(f"{str(self.path)!r} has diverged: it holds NaN or infinity.")


def _weights(folder: Path, algorithm: str, last: bool) -> tuple[Path, Any]:
    """A file, and the policy's ``state_dict`` in it. A run that has no last.pt has that in its checkpoint."""
    path, checkpoint = folder / ("last.pt" if last else "policy.pt"), folder / "checkpoint.pt"
    if path.exists():
        return path, _folder.read(path)
    if last and algorithm in _IN_LOSS and checkpoint.exists():
        with _folder.loaded(checkpoint) as state:
            start, loss = f"{_IN_LOSS[algorithm]}.", state["parts"].get("loss", {})
            if weights := {name.removeprefix(start): loss[name] for name in loss if name.startswith(start)}:
                return checkpoint, weights
    missing = "no last policy" if (folder / "policy.pt").exists() else "no policy yet"
    raise SettingsError(f"The run in {str(folder)!r} has saved {missing}. Continue it with --resume.")


def _recorded(recipe: Any, settings: RunSettings, path: Path, weights: Any) -> dict[str, Any]:
    """What network.pt would hold. In the first release, the algorithm's name says what the policy is."""
    made_for, observations = _operations.example(settings)
    with _operations.aside(), contextlib.closing(make_env(settings)) as env:
        policy: nn.Module = recipe.make_policy(settings, env)
    with _folder.fitting(path):
        policy.load_state_dict(weights)
    return _operations.record(policy, observations) | {"interface": made_for}


def _refuse_module_in(folder: Path, env: str) -> None:
    """A saved name such as ``run.code:Name-v0`` would import a file of the folder. This imports nothing.

    A user who has put the folder itself on Python's path means its modules to be found.
    """
    places = [each for each in sys.path if not Path(each).resolve().is_relative_to(folder.resolve())]
    for part in env.rpartition(":")[0].split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return
        places = list(spec.submodule_search_locations or [])
        found = (Path(each).resolve() for each in (spec.origin, *places) if each)
        if any(each.is_relative_to(folder.resolve()) for each in found):
            raise SettingsError(
                f"The environment {env!r} would run code in {str(folder)!r}. If you trust it, give that name "
                "as --env, or as env= in Python."
            )


def read(folder: Path, last: bool = False, env: str | None = None, device: str = "cpu") -> Saved:
    """The best policy or the ``last``, on ``device``. ``env`` replaces the run's environment."""
    saved, file = _folder.read_settings(folder), folder / "network.pt"
    path, weights = _weights(folder, saved["algorithm"], last)

    def settings_of(kind: type[RunSettings], values: dict[str, Any]) -> RunSettings:
        settings = _folder.as_settings(kind, values, folder)
        if not env:
            _refuse_module_in(folder, settings.env)
        return dataclasses.replace(settings, env=env or settings.env)

    if file.exists():
        with _folder.loaded(file) as network:
            own = set(network["settings"]) - kinds_of(RunSettings).keys()
        settings = settings_of(RunSettings, {name: v for name, v in saved.items() if name not in own})
    elif "run_format" not in saved and saved["algorithm"] in _IN_LOSS:
        recipe = importlib.import_module(f"rlrs.recipes.{saved['algorithm']}")
        settings = settings_of(recipe.Settings, saved)
        network = _recorded(recipe, settings, path, weights)
    else:
        raise SettingsError(f"{str(file)!r} is missing. The recipe's --resume writes it again. {_IN_PYTHON}")
    with _folder.fitting(file):
        if "obstacle" in network:
            raise SettingsError(f"The policy is not saved as data, since {network['obstacle']}. {_IN_PYTHON}")
        made_for = network["interface"]
    settings = dataclasses.replace(settings, device=device)
    with contextlib.closing(make_env(settings)) as made:
        if (found := interface(made)) != made_for:
            raise SettingsError(f"The policy was made for {made_for}, but {settings.env!r} has {found}.")
    with _folder.fitting(path):
        return Saved(settings, _operations.Operations(network, weights, device), made_for, path)
