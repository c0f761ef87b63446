"""``rlrs train`` and ``rlrs eval``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro

from rlrs._core import DamagedTableError
from rlrs.cli._main import ALGORITHMS
from rlrs.cli._words import respelled
from rlrs.recipes import DivergedError, SettingsError, _folder, make_env
from rlrs.recipes._divergence import has_diverged
from rlrs.recipes._evaluation import Player, check_episodes, mean_and_std

__all__ = ["play", "train"]


def _one_line(error: BaseException | None) -> str | None:
    """What to say of a user's mistake, of divergence, or of the system's refusal; else None."""
    if isinstance(error, OSError) and error.strerror and error.filename is None:
        return error.strerror
    if isinstance(error, SettingsError) and (named := re.match(r"([a-z]+(_[a-z]+)+) must ", str(error))):
        return f"{error} The option is --{named[1].replace('_', '-')}."
    if isinstance(error, (SettingsError, DivergedError, DamagedTableError, OSError)):
        return str(error)
    # torch's allocator for the CPU has no exception of its own.
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "DefaultCPUAllocator" in str(error):
        return "Out of memory. Lower --hidden, --batch-size, --frames-per-batch or --capacity."
    return None


def _with_short_errors(command: Callable[..., None]) -> Callable[..., int]:
    """Makes a command return its exit status. A fault that has no short form keeps its traceback."""

    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> int:
        try:
            command(*args, **options)
        except Exception as error:
            if (line := _one_line(error)) is None:
                raise
            print(f"rlrs: {' '.join(line.splitlines())}", file=sys.stderr)
            if options.get("json"):
                print(_folder.as_json({"error": line}))
            return 2 if isinstance(error, SettingsError) else 1
        return 0

    return run


def _saved(folder: Path) -> tuple[Any, Any]:
    """The recipe and the settings of the run in ``folder``, on the CPU: this machine may lack its device."""
    algorithm, saved = _folder.read_settings(folder)
    if algorithm not in ALGORITHMS:
        raise SettingsError(
            f"The settings.json in {str(folder)!r} is of {algorithm!r}, not one of {ALGORITHMS}."
        )
    recipe = importlib.import_module(f"rlrs.recipes.{algorithm}")
    try:
        return recipe, recipe.Settings(**saved | {"folder": folder, "device": "cpu"})
    except (SettingsError, TypeError) as error:
        reason = str(error).removeprefix("Settings.__init__() ").rstrip(".")
        raise SettingsError(f"The settings.json in {str(folder)!r} is damaged: {reason}.") from error


def _settings(kind: Any, arguments: list[str]) -> Any:
    """The options that are given, over the environment's defaults or, in a resumed run, over its own."""

    class Unchecked(kind):
        """Options need only make sense together with the settings that they end up beside."""

        def __post_init__(self) -> None:
            pass

    Unchecked.__doc__ = kind.__doc__
    try:
        arguments = respelled(arguments, {each.name: str(each.type) for each in dataclasses.fields(kind)})
    except ValueError as error:
        raise SettingsError(str(error)) from None
    parse = functools.partial(tyro.cli, Unchecked, prog=f"rlrs train {kind.algorithm}", args=arguments)
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parse()
        raise SettingsError(f"Name the environment first, as in: rlrs train {kind.algorithm} ENV [OPTIONS]")
    given = parse(default=Unchecked.for_env(arguments[0]))
    if given.resume and not _folder.is_unused(folder := _folder.find(given)):
        algorithm, saved = _folder.read_settings(folder)
        if algorithm == kind.algorithm:
            # The saved device is checked only if no option replaces it.
            own = vars(_saved(folder)[1])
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


def _returns(folder: Path, episodes: int | None, seed: int, device: str, capture: bool) -> torch.Tensor:
    recipe, settings = _saved(folder)
    settings, path = dataclasses.replace(settings, device=device, seed=seed), folder / "policy.pt"
    episodes = settings.final_episodes if episodes is None else episodes
    check_episodes(episodes, seed, settings.eval_steps)
    if not path.exists():
        raise SettingsError(f"The run in {str(folder)!r} has saved no policy yet. Continue it with --resume.")
    with contextlib.closing(make_env(settings.env)) as env:
        policy = recipe.make_policy(settings, env)
    with _folder.loaded(path) as weights:
        policy.load_state_dict(weights)
    try:
        if has_diverged([policy]):
            raise DivergedError(f"{str(path)!r} has diverged: it holds NaN or infinity.")
        return Player(policy, capture, finite=True).play(settings.env, episodes, seed, settings.eval_steps)
    except DivergedError as error:
        print(f"rlrs: There is no return. {error}", file=sys.stderr)
        return torch.full((episodes,), math.nan)


@_with_short_errors
def play(folder: Path, episodes: int | None, seed: int, device: str, capture: bool, *, json: bool) -> None:
    """Play the policy that a run saved, and print its return."""
    # What a simulator prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr if json else sys.stdout):
        returns = _returns(folder, episodes, seed, device, capture)
    mean, std = mean_and_std(returns)
    found = {"mean_return": mean, "std_return": std, "returns": returns.tolist()}
    print(_folder.as_json(found) if json else _summary(mean, std, len(returns)))
