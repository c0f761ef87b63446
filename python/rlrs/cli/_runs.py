"""``rlrs train`` and ``rlrs eval``."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import math
import sys
from argparse import Namespace

import torch

from rlrs.recipes import DivergedError, RunSettings, SettingsError, _folder, command, make_env
from rlrs.recipes._command import exit_status, summary
from rlrs.recipes._divergence import has_diverged
from rlrs.recipes._evaluation import Player, check_episodes, mean_and_std
from rlrs.recipes._operations import Operations
from rlrs.recipes._settings import kinds_of

_IN_PYTHON = "In Python, load policy.pt into the recipe's make_policy, and call rlrs.recipes.evaluate."


def train(algorithm: str, arguments: list[str]) -> int:
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    return command(recipe.Settings, recipe.train, arguments, prog=f"rlrs train {algorithm}")


def _trained(given: Namespace, ours: tuple[str, ...]) -> tuple[RunSettings, torch.nn.Module]:
    """A run's settings and its policy. No code is run that the folder holds."""
    folder, path = given.run, given.run / "network.pt"
    algorithm, saved = _folder.read_settings(folder)
    if not (folder / "policy.pt").exists():
        raise SettingsError(f"The run in {str(folder)!r} has saved no policy yet. Continue it with --resume.")
    if path.exists():
        with _folder.loaded(path) as network:
            if "obstacle" in network:
                raise SettingsError(
                    f"The policy is not saved as data, since {network['obstacle']}. {_IN_PYTHON}"
                )
            own = set(network["settings"]) - kinds_of(RunSettings).keys()
        recipe, saved = None, {name: value for name, value in saved.items() if name not in own}
    elif _folder.is_first_format(folder) and algorithm in ours:
        recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    else:
        raise SettingsError(f"{str(path)!r} is missing. The recipe's --resume writes it again. {_IN_PYTHON}")
    settings = _folder.as_settings(recipe.Settings if recipe else RunSettings, saved, folder)
    env = given.env or settings.env
    settings = dataclasses.replace(settings, env=env, device=given.device, seed=given.seed)
    if recipe:
        with contextlib.closing(make_env(env)) as example:
            policy = recipe.make_policy(settings, example)
    with _folder.loaded(folder / "policy.pt") as weights:
        if not recipe:
            return settings, Operations(network, weights, settings.device)
        policy.load_state_dict(weights)
    return settings, policy


def _returns(given: Namespace, ours: tuple[str, ...]) -> torch.Tensor:
    (settings, policy), path = _trained(given, ours), given.run / "policy.pt"
    episodes = settings.final_episodes if given.episodes is None else given.episodes
    check_episodes(episodes, given.seed, settings.eval_steps)
    try:
        if has_diverged([policy]):
            raise DivergedError(f"{str(path)!r} has diverged: it holds NaN or infinity.")
        player = Player(policy, given.capture, finite=True)
        return player.play(settings.env, episodes, given.seed, settings.eval_steps)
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
