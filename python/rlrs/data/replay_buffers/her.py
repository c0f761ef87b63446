"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlrs._torch import tree_map
from rlrs.data.replay_buffers._assembly import Parts
from rlrs.data.replay_buffers._backend import Feature, Options, require
from rlrs.data.replay_buffers._goals import Hindsight
from rlrs.data.replay_buffers._indexing import Key, as_key, as_path, stack_lazily
from rlrs.data.replay_buffers._presets import TensorDictReplayBuffer
from rlrs.data.replay_buffers._storage import Storage, deliver
from rlrs.data.replay_buffers.samplers import Sampler, SliceSampler
from rlrs.data.replay_buffers.samplers._base import is_native

__all__ = ["HERReplayBuffer", "HindsightStrategy"]

#: The arguments that ``rlrs.open`` takes from a table's notes.
SAVED = ("her_ratio", "strategy", "goal_key", "achieved_goal_key", "reward_key", "end_key")
_DONE = ("next", "done")


class HindsightStrategy(str, enum.Enum):
    """Whose achieved goal becomes a drawn row's goal. Each candidate is as likely as the others."""

    #: Its own, or that of a later step of its episode.
    FUTURE = "future"
    #: That of its episode's last stored step.
    FINAL = "final"
    #: That of any stored step of its episode.
    EPISODE = "episode"
    #: That of any stored row.
    RANDOM = "random"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> HindsightStrategy:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"strategy must be one of {[each.value for each in cls]}, but got {value!r}.")


def _function(reward_fn: Any) -> Callable[[Any], Any]:
    if not callable(reward_fn):
        raise TypeError(f"reward_fn must be a function from a batch to its rewards, but got {reward_fn!r}.")
    return reward_fn


def _ratio(her_ratio: Any) -> float:
    if isinstance(her_ratio, str) or not hasattr(her_ratio, "__float__"):
        raise TypeError(f"her_ratio must be a number, but got {her_ratio!r}.")
    if not 0 <= float(her_ratio) <= 1:
        raise ValueError(f"her_ratio must be from 0 to 1, but got {her_ratio!r}.")
    return float(her_ratio)


def _rewards(reward_fn: Callable[[Any], Any], storage: Storage, steps: Any) -> Any:
    if type(steps := stack_lazily(steps)) is list:
        # Rows that make no one batch come as batches of one.
        arrays: Any = torch.Tensor, np.ndarray, np.generic
        ones = (tree_map(lambda leaf: leaf[None] if isinstance(leaf, arrays) else leaf, row) for row in steps)
        return torch.cat([torch.as_tensor(_rewards(reward_fn, storage, one)).reshape(1, -1) for one in ones])
    with torch.no_grad():
        rewards = reward_fn(deliver(storage, steps))
    if not isinstance(rewards, (torch.Tensor, np.ndarray, np.generic, list, tuple)):
        raise TypeError(f"reward_fn must return a tensor of rewards, but returned {type(rewards).__name__}.")
    return np.asarray(rewards) if isinstance(rewards, (list, tuple)) else rewards


class _Setting:
    """An argument that can be read back, and changed for the batches to come."""

    def __init__(self, check: Callable[[Any], Any]) -> None:
        self.check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: HERReplayBuffer | None, owner: type | None = None) -> Any:
        return self if buffer is None else buffer._relabelling[self._name]

    def __set__(self, buffer: HERReplayBuffer, value: Any) -> None:
        buffer._relabel_with(**{self._name: self.check(value)})


class HERReplayBuffer(TensorDictReplayBuffer):
    """Gives some rows of each batch a goal that was really achieved, and the reward that goes with it.

    The goal under ``"next"`` is replaced too. Stored rows never change, and transforms see the relabelled
    batch. A slice has one goal, and an n-step return is summed again for the new one.

    Args:
        reward_fn: takes a batch ``[n]`` of single steps with their new goals, and returns ``n`` rewards.
        her_ratio: the share of each batch that is relabelled, at random positions.
        strategy: whose achieved goal a row gets: ``"future"``, ``"final"``, ``"episode"`` or ``"random"``.
        goal_key: the desired goal.
        achieved_goal_key: what is copied from the chosen row. ``("next", "achieved_goal")``, which that
            step arrived at, is the paper's choice.
        reward_key: the reward.
        end_key: the flag that ends an episode, as does the ``"terminated"`` beside it.
        sampler, **kwargs: as in ``TensorDictReplayBuffer``.
    """

    _kind = "HERReplayBuffer"

    reward_fn = _Setting(_function)
    her_ratio = _Setting(_ratio)
    strategy = _Setting(HindsightStrategy)
    goal_key = _Setting(as_key)
    achieved_goal_key = _Setting(as_key)
    reward_key = _Setting(as_key)

    def __init__(
        self,
        reward_fn: Callable[[Any], Any],
        *,
        her_ratio: float = 0.8,
        strategy: HindsightStrategy | str = "future",
        goal_key: Key = "desired_goal",
        achieved_goal_key: Key = "achieved_goal",
        reward_key: Key = ("next", "reward"),
        end_key: Key = _DONE,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        **kwargs: Any,
    ) -> None:
        self._end_key = as_key(end_key)
        self._relabelling: dict[str, Any] = {
            "reward_fn": _function(reward_fn),
            "her_ratio": _ratio(her_ratio),
            "strategy": HindsightStrategy(strategy),
            "goal_key": as_key(goal_key),
            "achieved_goal_key": as_key(achieved_goal_key),
            "reward_key": as_key(reward_key),
        }
        super().__init__(sampler=sampler, **kwargs)

    @property
    def end_key(self) -> Key:
        return self._end_key

    def _relabel_with(self, **changes: Any) -> None:
        self._check_keys(self._relabelling | changes)
        self._drawer.discard()
        self._relabelling = self._relabelling | changes
        self._connect()

    def _check_keys(self, given: dict[str, Any]) -> None:
        goal, achieved, reward = (
            as_path(given[f"{name}_key"]) for name in ("goal", "achieved_goal", "reward")
        )
        if achieved in (goal, goal[1:] if goal[0] == "next" else ("next", *goal)):
            raise ValueError(f"goal_key and achieved_goal_key must name two entries, but both are {goal}.")
        if self._steps.n_step and not (reward[0] == "next" and "reward" in reward):
            raise ValueError(f"n_step sums only rewards like ('next', 'reward'), but reward_key is {reward}.")

    def _assemble(self, parts: Parts, moves: bool = False) -> None:
        self._check_keys(self._relabelling)
        if isinstance(parts.sampler, SliceSampler) and not is_native(parts.sampler):
            way_out = "gives a slice one goal, so it needs a slice sampler whose sample is not overridden."
            require([Feature.HINDSIGHT], {Feature.HINDSIGHT: way_out})
        super()._assemble(parts, moves)

    def _options(self) -> Options:
        goal, achieved, reward = map(as_path, (self.goal_key, self.achieved_goal_key, self.reward_key))
        end_key = None if self._end_key == _DONE else as_path(self._end_key)
        # There is no storage yet while the parts are being agreed on, and nothing is drawn then.
        storage: Any = vars(self).get("_storage")
        rewards = functools.partial(_rewards, self.reward_fn, storage)
        hindsight = Hindsight(self.her_ratio, self.strategy.value, goal, achieved, reward, end_key, rewards)
        return dataclasses.replace(super()._options(), hindsight=hindsight)

    def _arguments(self) -> dict[str, Any]:
        plain = {name: value for name, value in self._relabelling.items() if name != "reward_fn"}
        return super()._arguments() | plain | {"strategy": self.strategy.value, "end_key": self._end_key}
