"""A recipe's command line: options from its settings, and mistakes in one line."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tyro

from rlrs.data import DamagedTableError
from rlrs.recipes import _folder
from rlrs.recipes._divergence import DivergedError
from rlrs.recipes._run import Result
from rlrs.recipes._settings import RunSettings, SettingsError, kinds_of
from rlrs.recipes._words import respelled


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


def _settings(kind: Any, arguments: list[str], prog: str) -> Any:
    """The options that are given, over the environment's defaults or, in a resumed run, over its own."""

    class Unchecked(kind):
        """Options need only make sense together with the settings that they end up beside."""

        def __post_init__(self) -> None:
            pass

    Unchecked.__doc__ = kind.__doc__
    try:
        arguments = respelled(arguments, kinds_of(kind))
    except ValueError as error:
        raise SettingsError(str(error)) from None
    parse = functools.partial(tyro.cli, Unchecked, prog=prog, args=arguments)
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parse()
        raise SettingsError(f"Name the environment first, as in: {prog} ENV [OPTIONS]")
    given = parse(default=Unchecked.for_env(arguments[0]))
    if given.resume and not _folder.is_unused(folder := _folder.find(given)):
        algorithm, saved = _folder.read_settings(folder)
        if algorithm == kind.algorithm:
            # The saved device is checked only if no option replaces it.
            own = vars(_folder.as_settings(kind, saved, folder))
            given = parse(default=Unchecked(**own | {"device": str(saved.get("device", "cpu"))}))
    return kind(**vars(given))


def summary(mean: float, std: float, episodes: int) -> str:
    return f"Evaluation return: {mean:.1f} (standard deviation {std:.1f} over {episodes} episodes)"


def _report(result: Result, target: float | None) -> None:
    verdict = ""
    if target is not None:
        verdict = f", target {target:g} {'met' if result.mean_return >= target else 'missed'}"
    print(f"Trained on {result.frames:,} frames with {result.updates:,} updates in {result.seconds:.0f} s.")
    print(f"Saved in {result.folder}")
    print(summary(result.mean_return, result.std_return, result.episodes) + verdict)


def command(
    settings_class: type[RunSettings],
    train: Callable[[Any], Result],
    arguments: Sequence[str] | None = None,
    *,
    prog: str | None = None,
) -> int:
    """Train as ``rlrs train`` does, with an option for each setting, and return the exit status.

    ``arguments`` are the environment's name and then options; by default those in ``sys.argv``. ``prog`` is
    the command's name in its help.
    """

    def run() -> None:
        words = sys.argv[1:] if arguments is None else list(arguments)
        settings = _settings(settings_class, words, prog or sys.argv[0])
        _report(train(settings), settings.target)

    try:
        return exit_status(run)
    except KeyboardInterrupt:
        print("rlrs: Interrupted. The same command with --resume goes on.", file=sys.stderr)
        return 130
