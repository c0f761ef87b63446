"""Playing a policy without exploration."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.envs._policies import device_of, prepare
from rlrs.envs._steppers import make_stepper
from rlrs.recipes._environments import make_env
from rlrs.recipes._settings import MOST_EPISODES, EnvSettings, SettingsError

_SIDE_BY_SIDE = 100
# The steps between two looks at whether every episode has ended.
_STRETCH = 16


def check_episodes(episodes: int, seed: int, max_steps: int) -> None:
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0), ("max_steps", max_steps, 1)):
        if value < least:
            raise SettingsError(f"{name} must be {least} or more, but got {value}.")
    if episodes > MOST_EPISODES:
        raise SettingsError(f"episodes must be at most {MOST_EPISODES}, but got {episodes}.")


class Player:
    """Plays ``policy`` as it is at each call. With ``capture``, all calls share their recordings.

    ``finite`` goes to ``make_env``.
    """

    def __init__(self, policy: nn.Module, capture: bool | None, finite: bool = False) -> None:
        self.policy, self._capture, self._finite = policy, capture, finite
        self._act: Any = None

    @torch.no_grad()
    def _play(self, name: str | EnvSettings, episodes: int, seed: int, max_steps: int) -> Tensor:
        returns, running = np.zeros(episodes), np.ones(episodes, bool)
        with contextlib.closing(make_env(name, episodes, finite=self._finite)) as env:
            if self._act is None:
                device = device_of(self.policy)
                self._act = prepare(self.policy, env, trusted=True, device=device, capture=self._capture)
            env.set_seed(seed)
            stepper = make_stepper(env, env.reset())
            for start in range(0, max_steps, _STRETCH):
                after = stepper.run(self._act, min(_STRETCH, max_steps - start))["next"]
                rewards, ends = (after[key].reshape(episodes, -1).numpy().T for key in ("reward", "done"))
                for reward, done in zip(rewards, ends, strict=True):
                    returns += np.where(running, reward, 0)
                    running &= ~done
                if not running.any():
                    break
        return torch.from_numpy(returns)

    def play(self, env: str | EnvSettings, episodes: int, seed: int, max_steps: int) -> Tensor:
        check_episodes(episodes, seed, max_steps)
        groups = [(min(_SIDE_BY_SIDE, episodes - i), seed + i) for i in range(0, episodes, _SIDE_BY_SIDE)]
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return torch.cat([self._play(env, size, first_seed, max_steps) for size, first_seed in groups])


def evaluate(
    policy: nn.Module,
    env: str | EnvSettings,
    episodes: int,
    seed: int,
    max_steps: int = 10_000,
    *,
    capture: bool | None = None,
) -> Tensor:
    """The return of each of ``episodes`` episodes, played side by side in new environments named ``env``.

    ``capture`` is a collector's ``capture_policy``.
    """
    return Player(policy, capture).play(env, episodes, seed, max_steps)


def mean_and_std(returns: Tensor) -> tuple[float, float]:
    return returns.mean().item(), returns.std().item() if len(returns) > 1 else 0.0
