"""``rlrs train`` and ``rlrs eval``."""

from __future__ import annotations

import contextlib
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
from rlrs.recipes._evaluation import mean_and_std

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


def _settings(kind: Any, arguments: list[str]) -> Any:
    """The options that are given, over the environment's defaults or, in a resumed run, over its own."""

    class Unchecked(kind):
        """Options need only make sense together with the settings that they end up beside."""

        def __post_init__(self) -> None:
            pass

    Unchecked.__doc__ = kind.__doc__
    parse = functools.partial(tyro.cli, Unchecked, prog=f"rlrs train {kind.algorithm}", args=arguments)
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parse()
        raise SettingsError(f"Name the environment first, as in: rlrs train {kind.algorithm} ENV [OPTIONS]")
    given = parse(default=Unchecked.for_env(arguments[0]))
    if given.resume:
        folder = _folder.find(given)
        algorithm, saved = _folder.read_settings(folder)
        if algorithm == kind.algorithm:
            # The saved device is checked only if no option replaces it: this machine may lack it.
            own = vars(_saved(folder, folder=folder, device="cpu")[1])
            given = parse(default=Unchecked(**own | {"device": str(saved.get("device", "cpu"))}))
    return kind(**vars(given))


@_with_short_errors
def train(algorithm: str, arguments: list[str]) -> None:
    """Train, and print the final evaluation. ``arguments`` are the environment's name, then options."""
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    settings = _settings(recipe.Settings, arguments)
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
def play(folder: Path, episodes: int | None, seed: int, device: str, json: bool, capture: bool) -> None:
    """Play the policy that a run saved, and print its return."""
    recipe, settings = _saved(folder, device=device, seed=seed)
    if not (folder / "policy.pt").exists():
        raise SettingsError(f"The run in {str(folder)!r} has saved no policy yet. Continue it with --resume.")
    with contextlib.closing(make_env(settings.env)) as env:
        policy = recipe.make_policy(settings, env)
    with _folder.loaded(folder / "policy.pt") as weights:
        policy.load_state_dict(weights)
    episodes = settings.final_episodes if episodes is None else episodes
    returns = evaluate(policy, settings.env, episodes, seed, settings.eval_steps, capture=capture)
    mean, std = mean_and_std(returns)
    found = {"mean_return": mean, "std_return": std, "returns": returns.tolist()}
    print(dumps(found) if json else _summary(mean, std, len(returns)))
