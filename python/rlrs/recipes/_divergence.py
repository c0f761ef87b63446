"""Finding numbers that are not finite: as they leave a simulator, in a learner, and in a stored table."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

_LARGEST_REWARD = float(np.finfo(np.float32).max)
_LEARNED_FROM = ("observation", "action", ("next", "observation"), ("next", "reward"))
_NUMBERS_AT_ONCE = 2**22


class DivergedError(ValueError):
    """A reward, an observation, a loss or a weight is NaN or infinite. The message is one line."""


def _is_finite(observation: Any) -> bool:
    numbers = np.asarray(observation, np.float32).ravel()
    # Python adds a few numbers sooner than NumPy starts, and their sum as doubles cannot overflow.
    return math.isfinite(sum(numbers.tolist())) if len(numbers) < 64 else bool(np.isfinite(numbers).all())


class FiniteSteps(gymnasium.Wrapper):
    """Raises ``DivergedError`` for a reward or an observation that is not finite, before anything uses it."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        super().__init__(env)
        entries = getattr(env.observation_space, "spaces", {})
        self._name, self._keys = name, [key for key, space in entries.items() if space.dtype == np.float32]
        self._is_dict = bool(entries)

    def _floats(self, entries: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(1, np.float32), *(entries[key] for key in self._keys)])

    def _refusal(self, observation: Any, reward: Any = 0.0, action: Any = 0.0) -> DivergedError:
        if not np.isfinite(action).all():
            return DivergedError("The policy's action is not finite. Start anew with a lower --lr.")
        bad = np.extract(~np.isfinite(np.asarray(observation, np.float32)), observation)
        got = f"an observation with {bad[0]}" if len(bad) else f"a reward of {reward}"
        return DivergedError(f"{self._name!r} gave {got}, where a finite float32 is needed. Correct it.")

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        observation = self._floats(result[0]) if self._is_dict else result[0]
        if not _is_finite(observation):
            raise self._refusal(observation)
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        observation, reward = self._floats(result[0]) if self._is_dict else result[0], result[1]
        if not (_is_finite(observation) and abs(reward) <= _LARGEST_REWARD):
            raise self._refusal(observation, reward, action)
        return result


def _learned(part: Any) -> Iterator[Tensor]:
    if isinstance(part, nn.Module):
        # A weight whose square overflows is as lost as an infinite one.
        yield from (weight.detach().square() for weight in part.parameters())
    elif isinstance(part, torch.optim.Optimizer):
        yield from (each for state in part.state.values() for each in state.values() if torch.is_tensor(each))


def has_diverged(parts: Iterable[Any]) -> bool:
    """Whether a module's weights or an optimizer's moments are not finite. Other parts are passed over."""
    verdicts: dict[torch.device, list[Tensor]] = {}
    for each in (each for part in parts for each in _learned(part)):
        verdicts.setdefault(each.device, []).append(each.isfinite().all())
    return not all(torch.stack(found).all() for found in verdicts.values())


def _finite_rows(entries: Iterable[Tensor]) -> Tensor:
    return torch.stack([each.isfinite().reshape(len(each), -1).all(1) for each in entries]).all(0)


def bad_rows(table: Any) -> int:
    """How many of the table's rows hold a reward, an observation or an action that is not finite."""
    if not len(table):
        return 0
    views = []
    for key in _LEARNED_FROM:
        with contextlib.suppress(KeyError):  # Pixels take the place of observations.
            views.append(table.storage.view(key))
    rows = max(1, _NUMBERS_AT_ONCE // max(view[0].numel() for view in views))
    chunks = zip(*(view.split(rows) for view in views), strict=True)
    return sum(int((~_finite_rows(chunk)).sum()) for chunk in chunks)


def without_bad_rows(batches: Iterable[TensorDictBase]) -> Iterator[TensorDictBase]:
    """The batches, in which good rows repeat in place of bad ones, so that their size stays."""
    for batch in batches:
        entries = (entry for key in _LEARNED_FROM if (entry := batch.get(key, None)) is not None)
        good = _finite_rows(entries).nonzero()[:, 0]
        if len(good):
            yield batch[good[torch.arange(len(batch)) % len(good)]]
