"""A recipe's options, with values as people type them. tyro writes the help, and reads the rarer types."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import importlib
import itertools
import pkgutil
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

import tyro

from rlrs.recipes._settings import SettingsError

_NOTHING = ("none", "null")
_POWERS = {"k": "e3", "m": "e6"}
# Turning more digits into an int would take long.
_MOST_DIGITS = 100
_SWITCHES = (bool, bool | None)
# The options that are no settings, with their types and their help.
_OTHERS: dict[str, tuple[Any, str]] = {
    "preset": (
        str | None,
        "Stands for the options of a published setup, {presets}. Those that you give beat it.",
    ),
    "seeds": (tuple[int, ...], "In place of --seed: trains each seed in turn, in a folder of its own."),
}


class _Unread(list[str]):
    """The words of an option whose type only tyro knows."""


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


def _whole_numbers(words: list[str]) -> tuple[int, ...]:
    text = " ".join(words)
    if re.search(r"\d,0\d\d", text):
        raise ValueError(f"numbers such as 1024,64, with commas only between them, but got {text!r}")
    numbers = text.strip().strip("[]()").replace(",", " ").split()
    return () if text.lower() in _NOTHING else tuple(map(whole_number, numbers))


def _keys(words: list[str]) -> tuple[str, ...]:
    keys = [key.strip(" '\"") for key in ",".join(words).strip("[]()").split(",")]
    return () if " ".join(words).lower() in _NOTHING else tuple(filter(None, keys))


def _value(name: str, hint: Any, words: list[str]) -> Any:
    """The value of a setting whose type is ``hint``. A ``ValueError`` says what the words must be."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kind, *others = (each for each in kinds if each is not NoneType)
    is_name = kind in (str, Path) and name != "device"
    text = " ".join(words)
    if NoneType in kinds and (text == "None" if is_name and name != "preset" else text.lower() in _NOTHING):
        return None
    if name == "env_kwargs":
        return text  # The settings check it. Without quotes, a shell splits it.
    if kind == tuple[int, ...]:
        return _whole_numbers(words)
    if name == "log_info":
        return _keys(words)
    if others or not (kind in (int, float, str, Path) or get_origin(kind) is Literal):
        return _Unread(words)
    if len(words) != 1:
        several = ". For several, use --seeds" if name == "seed" and words else ""
        raise ValueError(f"followed by one value, but got {repr(text) if words else 'none'}{several}")
    if kind in (int, float):
        return whole_number(text) if kind is int else _number(text)
    if kind in (str, Path):
        return kind(text if is_name else text.lower())
    choices = {str(choice): choice for choice in get_args(kind)}
    for spelled, choice in choices.items():
        if text == spelled or (text not in choices and text.lower() == spelled.lower()):
            return choice
    raise ValueError(f"{' or '.join([*choices, *['none'] * (NoneType in kinds)])}, but got {text!r}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _flags(kind: Any) -> dict[str, tuple[str, Any]]:
    """Each flag in lower case, with the name and the type of its setting."""
    # A recipe that runpy has loaded leaves no module to look these names up in.
    hints = get_type_hints(kind, localns={"Any": Any, "ClassVar": ClassVar, "Literal": Literal})
    names = [each.name for each in dataclasses.fields(kind) if each.init and each.name != "env"]
    flags = {_flag(f"no_{name}").lower(): (name, bool) for name in names if hints[name] in _SWITCHES}
    flags |= {_flag(name): (name, hint) for name, (hint, _) in _OTHERS.items()}
    return flags | {_flag(name).lower(): (name, hints[name]) for name in names}


def _unknown(flag: str, kind: Any, prog: str) -> SettingsError:
    modules = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    recipes = (importlib.import_module(f"{__package__}.{name}") for name in modules if name[0] != "_")
    if owners := [recipe.Settings.algorithm for recipe in recipes if flag in _flags(recipe.Settings)]:
        way_out = f"It is one of rlrs train {', '.join(owners)}."
    elif close := difflib.get_close_matches(flag, _flags(kind), 1, 0.75):
        way_out = f"Did you mean {close[0]}?"
    else:
        way_out = "--help lists those that it has."
    return SettingsError(f"{prog} has no option {flag}. {way_out}")


def _groups(arguments: list[str]) -> Iterator[list[str]]:
    """Each option with the words that follow it."""
    starts = [i for i, word in enumerate(arguments) if word.startswith("--")]
    return (arguments[start:end] for start, end in itertools.pairwise([*starts, len(arguments)]))


def _read_by_tyro(kind: Any, env: str, name: str, words: list[str]) -> Any:
    arguments = [env, _flag(name), *words]
    try:
        return getattr(tyro.cli(kind, args=arguments, default=kind.for_env(env), console_outputs=False), name)
    except SystemExit:
        raise ValueError(f"of the type that --help shows, but got {' '.join(words)!r}") from None


def _given(kind: Any, env: str, arguments: list[str], prog: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    flags = _flags(kind)
    for group in _groups(arguments):
        flag, equals, first = group[0].partition("=")
        flag, words = flag.lower().replace("_", "-"), [first] * bool(equals) + group[1:]
        if flag not in flags:
            raise _unknown(flag, kind, prog)
        name, hint = flags[flag]
        is_plain = flag == _flag(name).lower()
        # tyro spells a `bool | None` with a value.
        has_value = hint is not bool and is_plain and words in (["True"], ["False"], ["None"])
        is_switch = hint in _SWITCHES and not has_value
        try:
            if is_switch and words:
                both = f"{_flag(name)} or {_flag(f'no_{name}')}"
                raise ValueError(f"without a value, as {both}, but got {' '.join(words)!r}")
            value = is_plain if is_switch else _value(name, hint, words)
            if isinstance(value, _Unread):
                value = _read_by_tyro(kind, env, name, value)
        except ValueError as error:
            raise SettingsError(f"{flag} must be {error}.") from None
        options[name] = options[name] + value if name in ("seeds", "log_info") and name in options else value
    return options


def _help(kind: Any, env: str, preset: str | None, prog: str) -> None:
    """Prints the options, with the defaults of this environment and preset, and exits."""
    presets, others = " or ".join(kind.presets), []
    for name, (hint, text) in _OTHERS.items():
        if not hasattr(kind, name) and (presets or name != "preset"):
            shown: Any = Annotated[hint, tyro.conf.arg(help=text.format(presets=presets))]
            others.append((name, shown, () if name == "seeds" else preset))
    whole: Any = dataclasses.make_dataclass(kind.__name__, others, bases=(kind,), frozen=True, kw_only=True)
    defaults = whole(**vars(kind.for_env(env, preset=None if hasattr(kind, "preset") else preset)))
    tyro.cli(whole, prog=prog, description=kind.__doc__, args=["--help"], default=defaults)


def read(kind: Any, arguments: list[str], prog: str) -> tuple[str, dict[str, Any]]:
    """The environment's name, and the options that are given. With ``--help``, it prints that and exits."""
    words = [word for word in arguments if word not in ("-h", "--help")]
    names = list(itertools.takewhile(lambda word: not word.startswith("--"), words))
    env = names[0] if names and not names[0].startswith("-") else None
    if words != arguments:
        _help(kind, env or "ENV", _given(kind, env or "ENV", words, prog).get("preset"), prog)
    if env is None:
        raise SettingsError(f"Name the environment first, as in: {prog} ENV [OPTIONS]")
    if len(names) > 1:
        raise SettingsError(
            f"Expected one environment, then options that start with --, but got {names[1]!r}."
        )
    return env, _given(kind, env, words, prog)
