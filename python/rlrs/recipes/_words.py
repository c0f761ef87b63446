"""Numbers, lists and names as people type them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal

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


def respelled(arguments: list[str], kinds: Mapping[str, str]) -> list[str]:
    """The arguments as tyro reads them. ``kinds`` has each setting's annotation.

    Raises ``ValueError``, with the option's name, for a value that is none of its kind.
    """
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
            raise ValueError(f"{flag} must be {error}.") from None
    return result
