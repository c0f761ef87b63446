"""``rlrs train``, ``rlrs eval`` and ``rlrs export``."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import math
import sys
from argparse import Namespace

import torch

from rlrs.cli import _video
from rlrs.recipes import DivergedError, _deployment, _folder, _saved, command
from rlrs.recipes._command import exit_status, summary
from rlrs.recipes._evaluation import Player, check_episodes, mean_and_std


def train(algorithm: str, arguments: list[str]) -> int:
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    return command(recipe.Settings, recipe.train, arguments, prog=f"rlrs train {algorithm}")


def _returns(given: Namespace) -> torch.Tensor:
    if given.video is not None:
        _video.check(given.video)
    saved = _saved.read(given.run, given.last, given.env, given.device)
    settings = dataclasses.replace(saved.settings, seed=given.seed)
    episodes = settings.final_episodes if given.episodes is None else given.episodes
    check_episodes(episodes, given.seed, settings.eval_steps)
    try:
        saved.require_finite()
        if given.video is not None:
            _video.write(saved, given.seed, given.video)
        player = Player(saved.policy, given.capture, finite=True)
        return player.play(settings, episodes, given.seed, settings.eval_steps)
    except DivergedError as error:
        print(f"rlrs: There is no return. {error}", file=sys.stderr)
        return torch.full((episodes,), math.nan)


def play(given: Namespace) -> int:
    """Play the policy that a run saved, and print its return."""

    def run() -> None:
        # What a simulator prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr if given.json else sys.stdout):
            returns = _returns(given)
        mean, std = mean_and_std(returns)
        found = {"mean_return": mean, "std_return": std, "returns": returns.tolist()}
        print(_folder.as_json(found) if given.json else summary(mean, std, len(returns)))

    return exit_status(run, given.json)


def export(given: Namespace) -> int:
    """Write the policy that a run saved with ``torch.export``."""

    def run() -> None:
        call = _deployment.export(given.run, given.output, given.last, given.env)
        print(f"Wrote {given.output}. With policy = torch.export.load(file).module(), on batches:\n{call}")

    return exit_status(run)
