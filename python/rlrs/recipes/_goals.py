"""Goal environments: what hindsight needs of one, and its reward for goals that it did not set."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rlrs.recipes._environments import simulator
from rlrs.recipes._observations import GOALS
from rlrs.recipes._settings import EnvSettings, SettingsError


class GoalRewards(contextlib.AbstractContextManager):
    """A ``reward_fn`` that asks ``compute_reward`` of a simulator of its own. An actor's copy makes none."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings

    def __reduce__(self) -> Any:
        return type(self), (self._settings,)

    def __enter__(self) -> GoalRewards:
        self._env: Any = simulator(self._settings)
        self._compute = self._env.get_wrapper_attr("compute_reward")
        seen = [self._env.reset(seed=seed)[0] for seed in range(5)]
        achieved, desired = (np.stack([each[key] for each in seen]) for key in GOALS)
        desired[1::2] = achieved[1::2]
        try:
            expected = self._one_by_one(achieved, desired)
        except Exception as error:
            self._env.close()
            raise SettingsError(
                f"--hindsight calls compute_reward(achieved, desired, {{}}), which raised {error!r}."
            ) from error
        # One that was written for a single goal may fail on a batch, or reduce over it.
        self._rewards = self._one_by_one
        with contextlib.suppress(Exception):
            if np.allclose(self._at_once(achieved, desired), expected):
                self._rewards = self._at_once
        return self

    def __exit__(self, *_: Any) -> None:
        self._env.close()

    def _one_by_one(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        rewards = list(map(self._compute, achieved, desired, [{}] * len(achieved)))
        return np.array(rewards, np.float32).reshape(len(achieved))

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        rewards = self._compute(achieved, desired, np.full(len(achieved), {}))
        return np.array(rewards, np.float32).reshape(len(achieved))

    def __call__(self, steps: TensorDictBase) -> np.ndarray:
        spaces = self._env.observation_space
        achieved, desired = (
            steps["next", key].numpy(force=True).astype(spaces[key].dtype).reshape(-1, *spaces[key].shape)
            for key in GOALS
        )
        rewards = self._rewards(achieved, desired)
        return rewards.clip(-1, 1) if self._settings.clip_rewards else rewards
