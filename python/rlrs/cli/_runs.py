"""``rlrs train`` and ``rlrs eval``."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import math
import sys
from argparse import Namespace
from typing import Any

import torch
from torch import nn

from rlrs.recipes import DivergedError, RunSettings, SettingsError, _folder, command, make_env
from rlrs.recipes._command import exit_status, summary
from rlrs.recipes._divergence import has_diverged
from rlrs.recipes._environments import interface
from rlrs.recipes._evaluation import Player, check_episodes, mean_and_std
from rlrs.recipes._operations import Operations
from rlrs.recipes._settings import kinds_of

_IN_PYTHON = "In Python, load policy.pt into the recipe's make_policy, and call rlrs.recipes.evaluate."


def train(algorithm: str, arguments: list[str]) -> int:
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    return command(recipe.Settings, recipe.train, arguments, prog=f"rlrs train {algorithm}")


def _settings(kind: type[RunSettings], saved: dict[str, Any], given: Namespace) -> RunSettings:
    settings = _folder.as_settings(kind, saved, given.run)
    return dataclasses.replace(settings, env=given.env or settings.env, device=given.device, seed=given.seed)


def _rebuilt(given: Namespace, saved: dict[str, Any]) -> tuple[RunSettings, nn.Module]:
    """A run of the first release has no network.pt: only its algorithm's name says what its policy is."""
    recipe = importlib.import_module(f"rlrs.recipes.{saved['algorithm']}")
    settings = _settings(recipe.Settings, saved, given)
    with contextlib.closing(make_env(settings)) as env:
        policy = recipe.make_policy(settings, env)
    with _folder.loaded(given.run / "policy.pt") as weights:
        policy.load_state_dict(weights)
    return settings, policy


def _trained(given: Namespace, ours: tuple[str, ...]) -> tuple[RunSettings, nn.Module]:
    """A run's settings and its policy. No code is run that the folder holds."""
    folder, path = given.run, given.run / "network.pt"
    saved = _folder.read_settings(folder)
    if not (folder / "policy.pt").exists():
        raise SettingsError(f"The run in {str(folder)!r} has saved no policy yet. Continue it with --resume.")
    if not path.exists():
        if "run_format" not in saved and saved["algorithm"] in ours:
            return _rebuilt(given, saved)
        raise SettingsError(f"{str(path)!r} is missing. The recipe's --resume writes it again. {_IN_PYTHON}")
    with _folder.loaded(path) as network:
        if "obstacle" in network:
            raise SettingsError(f"The policy is not saved as data, since {network['obstacle']}. {_IN_PYTHON}")
        own, made_for = set(network["settings"]) - kinds_of(RunSettings).keys(), network["interface"]
    settings = _settings(RunSettings, {name: v for name, v in saved.items() if name not in own}, given)
    with contextlib.closing(make_env(settings)) as env:
        if (found := interface(env)) != made_for:
            raise SettingsError(f"The policy was made for {made_for}, but {settings.env!r} has {found}.")
    with _folder.loaded(folder / "policy.pt") as weights:
        return settings, Operations(network, weights, settings.device)


def _returns(given: Namespace, ours: tuple[str, ...]) -> torch.Tensor:
    (settings, policy), path = _trained(given, ours), given.run / "policy.pt"
    episodes = settings.final_episodes if given.episodes is None else given.episodes
    check_episodes(episodes, given.seed, settings.eval_steps)
    try:
        if has_diverged([policy]):
            raise DivergedError(f"{str(path)!r} has diverged: it holds NaN or infinity.")
        player = Player(policy, given.capture, finite=True)
        return player.play(settings, episodes, given.seed, settings.eval_steps)
    except DivergedError as error:
        print(f"rlrs: There is no return. {error}", file=sys.stderr)
        return torch.full((episodes,), math.nan)


def play(given: Namespace, ours: tuple[str, ...]) -> int:
    """Play the policy that a run saved, and print its return. ``ours`` are the recipes of the package."""

    def run() -> None:
        # What a simulator prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr if given.json else sys.stdout):
            returns = _returns(given, ours)
        mean, std = mean_and_std(returns)
        found = {"mean_return": mean, "std_return": std, "returns": returns.tolist()}
        print(_folder.as_json(found) if given.json else summary(mean, std, len(returns)))

    return exit_status(run, given.json)
