"""Atari games as they are played in papers (Mnih et al., 2015; Machado et al., 2018)."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from rlrs.recipes._settings import EnvSettings

#: What every recipe's ``--preset atari`` holds: how the games are played, for how long, and how judged.
ATARI: dict[str, Any] = {"sticky_actions": 0.0, "noops": 30, "max_pool": True, "life_loss": True}
ATARI |= {"clip_rewards": True, "frames": 10_000_000}
ATARI |= {"eval_every": 100_000, "eval_episodes": 3, "final_episodes": 10, "eval_steps": 27_000}

_REPEATS = 4


class _Noops(gymnasium.Wrapper):
    """Starts a game with from 1 to ``most`` steps of doing nothing."""

    def __init__(self, env: gymnasium.Env, most: int) -> None:
        super().__init__(env)
        self._most = most

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        space = self.action_space
        nothing = np.zeros(space.shape, space.dtype) if space.shape else 0
        for _ in range(self.np_random.integers(1, self._most + 1)):
            observation, _, terminated, truncated, info = self.env.step(nothing)
            if terminated or truncated:
                observation, info = self.env.reset()
        return observation, info


class _MaxOfLastTwo(gymnasium.Wrapper):
    """Repeats an action, and observes the brighter of the last two frames, since sprites flicker."""

    def __init__(self, env: gymnasium.Env, repeats: int) -> None:
        super().__init__(env)
        self._repeats = repeats

    def step(self, action: Any) -> Any:
        total, frames = 0.0, []
        for _ in range(self._repeats):
            frame, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            frames.append(frame)
            if terminated or truncated:
                break
        return np.maximum(frames[-2:][0], frame), total, terminated, truncated, info


class EndsAtLifeLoss(gymnasium.Wrapper):
    """Terminates when a life is lost. The reset after that goes on with the same game."""

    _lives, _paused = 0, None

    def reset(self, **options: Any) -> Any:
        paused, self._paused = self._paused, None
        result = self.env.reset(**options) if paused is None or options.get("seed") is not None else paused
        self._lives = result[1]["lives"]
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Some games go on for a few frames without a life, which are no episode.
        is_lost, self._lives = 0 < info["lives"] < self._lives, info["lives"]
        self._paused = (observation, info) if is_lost and not (terminated or truncated) else None
        return observation, reward, terminated or is_lost, truncated, info


def game(settings: EnvSettings) -> gymnasium.Env:
    """The game, with the settings that training and evaluation share."""
    keywords = settings.keywords()
    if settings.env.startswith("ALE/"):
        keywords.setdefault("frameskip", _REPEATS)
    if settings.sticky_actions is not None:
        if "repeat_action_probability" in keywords:
            raise ValueError("--sticky-actions sets repeat_action_probability too. Give one of them.")
        keywords["repeat_action_probability"] = settings.sticky_actions
    repeats = keywords.get("frameskip", _REPEATS)
    if settings.max_pool and not (type(repeats) is int and repeats > 0):
        raise ValueError("--max-pool needs a frameskip that is one whole number, 1 or more.")
    if settings.max_pool and keywords.get("obs_type") == "ram":
        raise ValueError("The maximum of two states of its RAM means nothing. Add --no-max-pool.")
    if settings.max_pool:
        keywords["frameskip"] = 1
    env = gymnasium.make(settings.env, **keywords)
    if settings.noops:
        env = _Noops(env, settings.noops)
    return _MaxOfLastTwo(env, repeats) if settings.max_pool else env
