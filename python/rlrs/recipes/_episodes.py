"""The returns of training episodes, from the simulator that played them to the learner."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rlrs._utils import logger
from rlrs.recipes._settings import SettingsError


def _number(info: Any, key: str) -> float:
    """``info[key]``, where "a/b" may stand for ``info["a"]["b"]``; NaN if it is missing."""
    try:
        value = info[key] if key in info else functools.reduce(operator.getitem, key.split("/"), info)
    except (LookupError, TypeError):
        return math.nan
    try:
        return math.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise SettingsError(f"--log-info takes single numbers, but {key!r} is {value!r:.80}.") from None


def note_episode(path: Path, total: float, info: Any, keys: tuple[str, ...]) -> None:
    """Appends a line in one write, so that those of several actors do not mix."""
    with path.open("a") as file:
        file.write(json.dumps([total, *(_number(info, key) for key in keys)]) + "\n")


class NotesEpisodes(gymnasium.Wrapper):
    """Notes each episode's return in ``path``, with the ``keys`` of its last step's info."""

    def __init__(self, env: gymnasium.Env, path: Path, keys: tuple[str, ...]) -> None:
        super().__init__(env)
        self._path, self._keys, self._total = path, keys, 0.0

    def reset(self, **options: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        reward = result[1]
        self._total += reward.item() if type(reward) is np.ndarray else float(reward)
        if result[2] or result[3]:
            note_episode(self._path, self._total, result[4], self._keys)
        return result


@contextlib.contextmanager
def episodes_in(
    path: Path, keys: tuple[str, ...], report: Callable[..., None]
) -> Iterator[Callable[[], None]]:
    """Makes ``path``, and a function that calls ``report(returns, info)`` with its new episodes."""
    rest, unseen = b"", set(keys)

    def read() -> None:
        nonlocal rest
        *lines, rest = (rest + file.read()).split(b"\n")
        if not lines:
            return
        returns, *columns = zip(*map(json.loads, lines), strict=True)
        info = dict(zip(keys, map(list, columns), strict=True))
        if missing := [key for key in keys if key in unseen and all(map(math.isnan, info[key]))]:
            logger.warning("The first episode's last info has no %s, which --log-info names.", missing)
        unseen.clear()
        report(list(returns), info)

    path.write_bytes(b"")
    try:
        with path.open("rb", buffering=0) as file:
            yield read
    finally:
        path.unlink(missing_ok=True)
