"""A recipe's command line: a run for each seed, and mistakes in one line."""

from __future__ import annotations

import dataclasses
import functools
import gc
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rlrs.data import DamagedTableError
from rlrs.recipes import _folder, _options
from rlrs.recipes._divergence import DivergedError
from rlrs.recipes._environments import with_every_image
from rlrs.recipes._run import Result
from rlrs.recipes._settings import RunSettings, SettingsError, kinds_of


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


def exit_status(action: Callable[[], None], json: bool = False) -> int:
    """Runs ``action`` as a command. A fault that has no short form keeps its traceback."""
    try:
        action()
    except Exception as error:
        if (line := _one_line(error)) is None:
            raise
        print(f"rlrs: {' '.join(line.splitlines())}", file=sys.stderr)
        if json:
            print(_folder.as_json({"error": line}))
        return 2 if isinstance(error, SettingsError) else 1
    return 0


def _unchecked(kind: Any) -> Any:
    """Options need only make sense together with the settings that they end up beside."""
    return type(kind.__name__, (kind,), {"__post_init__": lambda self: None, "__doc__": kind.__doc__})


def _saved(kind: Any, given: RunSettings) -> dict[str, Any] | None:
    """The settings of the run that ``given`` resume, if it has any and is this recipe's."""
    if not given.resume or _folder.is_unused(folder := _folder.find(given)):
        return None
    saved = _folder.read_settings(folder)
    if saved["algorithm"] != kind.algorithm:
        return None
    # The saved device is checked only if no option replaces it.
    return vars(_folder.as_settings(kind, saved, folder)) | {"device": str(saved.get("device", "cpu"))}


def _asked(kind: Any, env: str, options: dict[str, Any]) -> Any:
    """The options over the environment's defaults, unchecked. A recipe may have a setting ``preset``."""
    own = {name: value for name, value in options.items() if name in kinds_of(kind)}
    passed = {name: value for name, value in options.items() if name != "preset" or name not in own}
    return dataclasses.replace(_unchecked(kind).for_env(env, **passed), **own)


def _settings(kind: Any, env: str, options: dict[str, Any]) -> Any:
    """The options that are given, over the environment's defaults or, in a resumed run, over its own."""
    asked = _asked(kind, env, options)
    if (saved := _saved(kind, asked)) is None:
        return with_every_image(kind(**vars(asked)))
    named = {"env", *options, *kind.preset_for(None if "preset" in saved else options.get("preset"))}
    return kind(**saved | {name: value for name, value in vars(asked).items() if name in named})


def _has_folder(settings: RunSettings) -> bool:
    try:
        return _folder.find(settings).exists()
    except SettingsError:
        return False


def _for_each_seed(kind: Any, env: str, seeds: tuple[int, ...], options: dict[str, Any]) -> list[Any]:
    """Settings that differ only in seed and folder. All are checked before any is trained."""
    if "seed" in options:
        raise SettingsError("Give either --seed or --seeds, but not both.")
    if not seeds or len(set(seeds)) < len(seeds):
        raise SettingsError(f"--seeds must be different seeds, as in --seeds 1 2 3, but got {list(seeds)}.")
    root = _asked(kind, env, options).folder
    if root is not None and Path(root, "settings.json").exists():
        raise SettingsError(f"{str(root)!r} is one run's folder. With --seeds, choose another --folder.")
    own = {seed: options | {"seed": seed, "folder": root and Path(root, f"seed{seed}")} for seed in seeds}
    started = {}
    for seed in seeds:
        given = _asked(kind, env, own[seed])
        if (given.resume or root is not None) and _has_folder(given):
            settings = _settings(kind, env, own[seed] | {"folder": _folder.find(given)})
            _folder.check_usable(settings.folder, settings)
            if _saved(kind, given) is not None:
                started[seed] = settings
    # An option that is not given again has its saved value, also for the seeds that have not started.
    first = next(iter(started.values()), None) or _settings(kind, env, own[seeds[0]] | {"resume": False})
    for settings in started.values():
        if name := _difference(vars(first), vars(settings), "seed"):
            raise SettingsError(
                f"The runs in {str(first.folder)!r} and {str(settings.folder)!r} differ in {name}, so they "
                "are not seeds of one experiment. Resume each with --seed."
            )
    new = functools.partial(dataclasses.replace, first, resume=False)
    return [started.get(seed) or new(seed=seed, folder=own[seed]["folder"]) for seed in seeds]


def _difference(one: dict[str, Any], other: dict[str, Any], *but: str) -> str | None:
    """The first setting that differs, among those that are saved."""
    names = (name for name in one if name not in (*_folder.NOT_SAVED, *but))
    return next((name for name in names if one[name] != other[name]), None)


def _is_finished(settings: RunSettings) -> bool:
    """Whether the run has ended, and no option asks for more of it."""
    saved = _saved(type(settings), settings)
    if saved is None or not (saved["folder"] / "result.json").exists():
        return False
    return _difference(saved, vars(settings)) is None


def summary(mean: float, std: float, episodes: int) -> str:
    return f"Evaluation return: {mean:.1f} (standard deviation {std:.1f} over {episodes} episodes)"


def _report(result: Result, target: float | None) -> None:
    verdict = ""
    if target is not None:
        verdict = f", target {target:g} {'met' if result.mean_return >= target else 'missed'}"
    print(f"Trained on {result.frames:,} frames with {result.updates:,} updates in {result.seconds:.0f} s.")
    print(f"Saved in {result.folder}")
    if result.last_mean_return is not None:
        spread = f"standard deviation {result.last_std_return:.1f}"
        print(
            f"The last policy's return is {result.last_mean_return:.1f} ({spread}). The best one's follows."
        )
    print(summary(result.mean_return, result.std_return, result.episodes) + verdict)


def _train_each(train: Callable[[Any], Result], runs: list[Any]) -> None:
    """One seed's divergence does not keep the others from being trained."""
    diverged = []
    for settings in runs:
        print(f"Seed {settings.seed}", flush=True)
        if _is_finished(settings):
            print(f"Already finished in {settings.folder}")
            continue
        try:
            _report(train(settings), settings.target)
        except DivergedError as error:
            diverged.append(f"Seed {settings.seed}: {error}")
            print(error, flush=True)
        gc.collect()  # A run's table and simulators must not outlast it.
    if diverged:
        raise DivergedError(f"{len(diverged)} of {len(runs)} seeds diverged. {diverged[0]}")


def command(
    settings_class: type[RunSettings],
    train: Callable[[Any], Result],
    arguments: Sequence[str] | None = None,
    *,
    prog: str | None = None,
) -> int:
    """Train as ``rlrs train`` does, with an option for each setting, and return the exit status.

    ``arguments`` are the environment's name and then options; by default those in ``sys.argv``. ``prog`` is
    the command's name in its help. With ``--seeds``, ``train`` is called for each seed in turn.
    """

    def run() -> None:
        words = sys.argv[1:] if arguments is None else list(arguments)
        env, options = _options.read(_unchecked(settings_class), words, prog or sys.argv[0])
        if "seeds" in options.keys() - kinds_of(settings_class).keys():
            _train_each(train, _for_each_seed(settings_class, env, options.pop("seeds"), options))
        else:
            settings = _settings(settings_class, env, options)
            _report(train(settings), settings.target)

    try:
        return exit_status(run)
    except KeyboardInterrupt:
        print("rlrs: Interrupted. The same command with --resume goes on.", file=sys.stderr)
        return 130
