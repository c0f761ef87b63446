"""A recipe's command line: options from its settings, values as people type them, mistakes in one line."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import torch
import tyro

from rlrs.data import DamagedTableError
from rlrs.recipes import _folder
from rlrs.recipes._divergence import DivergedError
from rlrs.recipes._run import Result
from rlrs.recipes._settings import RunSettings, SettingsError, kinds_of

_NOTHING = ("none", "null")
_POWERS = {"k": "e3", "m": "e6"}
# Turning more digits into an int would take long.
_MOST_DIGITS = 100


def _number(word: str) -> float:
    with contextlib.suppress(ValueError):
        return float(word.replace("−", "-"))
    raise ValueError(f"a number, such as 0.99 or 3e-4, but got {word!r}")


def whole_number(word: str) -> int:
    """A count, however it is written.

    >>> {whole_number(word) for word in ("1500000", "1,500,000", "1_500_000", "1.5e6", "1500k", "1.5M")}
    {1500000}
    """
    text = word.strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise ValueError(f"{text[:-4]} or {text[:-4]}000, but got {word!r}, which could be either")
    elif text[-1:] in _POWERS:
        text = text[:-1] + _POWERS[text[-1]]
    with contextlib.suppress(ArithmeticError, ValueError):
        number = Decimal(text)
        if number.adjusted() < _MOST_DIGITS and number == int(number):
            return int(number)
    raise ValueError(f"a whole number, such as 64, 1e6 or 500k, but got {word!r}")


def _sizes(words: list[str]) -> list[int]:
    text = " ".join(words)
    if re.search(r"\d,0\d\d", text):
        raise ValueError(f"sizes such as 1024,64, with commas only between them, but got {text!r}")
    sizes = text.strip().strip("[]()").replace(",", " ").split()
    return [] if text.lower() in _NOTHING else list(map(whole_number, sizes))


def _option(flag: str, kind: str, words: list[str]) -> list[str]:
    if kind == "tuple[int, ...]":
        return [flag, *map(str, _sizes(words))]
    if len(words) != 1:
        return [flag, *words]
    word = words[0]
    if kind == "int":
        return [f"{flag}={whole_number(word)}"]
    if kind.startswith(("float", "Literal")) and kind.endswith("| None") and word.lower() in _NOTHING:
        return [f"{flag}=None"]
    if kind.startswith("float"):
        return [f"{flag}={_number(word)}"]
    return [f"{flag}={word.lower() if kind.startswith('Literal') or flag == '--device' else word}"]


def _groups(arguments: list[str]) -> Iterator[list[str]]:
    """Each option with the words that follow it."""
    starts = [i for i, word in enumerate(arguments) if i == 0 or word.startswith("--") or word == "-h"]
    return (arguments[start:end] for start, end in itertools.pairwise([*starts, len(arguments)]))


def _respelled(arguments: list[str], kinds: dict[str, str]) -> list[str]:
    """The arguments as tyro reads them. ``kinds`` has each setting's annotation."""
    result = []
    for group in _groups(arguments):
        flag, equals, value = group[0].partition("=")
        kind = kinds.get(flag[2:].lower().replace("-", "_")) if flag.startswith("--") else None
        if kind is None:
            result += group
            continue
        try:
            result += _option(flag.lower(), kind, [value] * bool(equals) + group[1:])
        except ValueError as error:
            raise SettingsError(f"{flag} must be {error}.") from None
    return result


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
    arguments = _respelled(arguments, kinds_of(kind))
    parse = functools.partial(tyro.cli, Unchecked, prog=prog, args=arguments)
    if not arguments or arguments[0].startswith("-"):
        if {"-h", "--help"} & set(arguments):
            parse()
        raise SettingsError(f"Name the environment first, as in: {prog} ENV [OPTIONS]")
    given = parse(default=Unchecked.for_env(arguments[0]))
    if given.resume and not _folder.is_unused(folder := _folder.find(given)):
        saved = _folder.read_settings(folder)
        if saved["algorithm"] == kind.algorithm:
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
