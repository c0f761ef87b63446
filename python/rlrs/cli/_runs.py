"""``rlrs train`` and ``rlrs eval``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Any

import tyro

from rlrs._core import DamagedTableError
from rlrs.cli._main import ALGORITHMS
from rlrs.recipes import SettingsError, _folder, evaluate, make_env

__all__ = ["play", "train"]


def _with_short_errors(command: Callable[..., None]) -> Callable[..., int]:
    """A user's mistake, or the file system's refusal, is one line. Any other fault keeps its traceback."""

    @functools.wraps(command)
    def run(*args: Any) -> int:
        try:
            command(*args)
        except (SettingsError, DamagedTableError, OSError) as error:
            print(f"rlrs: {error}", file=sys.stderr)
            return 2 if isinstance(error, SettingsError) else 1
        return 0

    return run


def _saved(folder: Path, /, **changes: Any) -> tuple[Any, Any]:
    """The recipe and the settings of the run in ``folder``."""
    algorithm, saved = _folder.read_settings(folder)
    if algorithm not in ALGORITHMS:
        raise SettingsError(f"The run in {str(folder)!r} is of {algorithm!r}, not one of {ALGORITHMS}.")
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    try:
        return recipe, recipe.Settings(**saved | changes)
    except TypeError as error:
        raise SettingsError(f"The settings.json in {str(folder)!r} is damaged: {error}.") from error


@_with_short_errors
def train(algorithm: str, arguments: list[str]) -> None:
    """Train, and print the final evaluation. ``arguments`` are the environment's name, then options."""
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    parse = functools.partial(tyro.cli, recipe.Settings, prog=f"rlrs train {algorithm}", args=arguments)
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parse()
        raise SettingsError(f"Name the environment first, as in: rlrs train {algorithm} ENV [OPTIONS]")
    settings = parse(default=recipe.Settings.for_env(arguments[0]))
    if settings.resume:
        folder = _folder.find(settings)
        if _folder.read_settings(folder)[0] == algorithm:
            # The options that are not given again are the run's own.
            settings = parse(default=_saved(folder, folder=folder)[1])
    result = recipe.train(settings)
    verdict = ""
    if settings.target is not None:
        met = result.mean_return >= settings.target
        verdict = f", target {settings.target:g} {'met' if met else 'missed'}"
    print(f"Trained on {result.frames:,} frames with {result.updates:,} updates in {result.seconds:.0f} s.")
    print(f"Saved in {result.folder}")
    print(_summary(result.mean_return, result.std_return, result.episodes) + verdict)


def _summary(mean: float, std: float, episodes: int) -> str:
    return f"Evaluation return: {mean:.1f} (standard deviation {std:.1f} over {episodes} episodes)"


@_with_short_errors
def play(folder: Path, episodes: int | None, seed: int, device: str, json: bool) -> None:
    """Play the policy that a run saved, and print its return."""
    recipe, settings = _saved(folder, device=device, seed=seed)
    if episodes is not None:
        if episodes < 1:
            raise SettingsError(f"episodes must be 1 or more, but got {episodes}.")
        settings = dataclasses.replace(settings, final_episodes=episodes)
    if not (folder / "policy.pt").exists():
        raise SettingsError(f"The run in {str(folder)!r} has saved no policy yet. Continue it with --resume.")
    with contextlib.closing(make_env(settings.env)) as env:
        policy = recipe.make_policy(settings, env)
    try:
        policy.load_state_dict(_folder.load(folder / "policy.pt"))
    except (RuntimeError, TypeError) as error:
        raise SettingsError(f"The policy.pt in {str(folder)!r} does not fit the run's settings.") from error
    returns = evaluate(policy, settings.env, settings.final_episodes, seed, settings.eval_steps)
    mean, std = returns.mean().item(), returns.std().item() if len(returns) > 1 else 0.0
    found = {"mean_return": mean, "std_return": std, "returns": returns.tolist()}
    print(dumps(found) if json else _summary(mean, std, len(returns)))
