"""Playing a policy without exploration."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from rlrs.envs import ExplorationType, set_exploration_type
from rlrs.recipes._environments import make_env
from rlrs.recipes._settings import SettingsError

__all__ = ["evaluate", "mean_and_std"]

_SIDE_BY_SIDE = 100


@torch.no_grad()
def _play(policy: Any, name: str, episodes: int, seed: int, max_steps: int) -> Tensor:
    device = next(policy.parameters()).device
    returns, running = torch.zeros(episodes, dtype=torch.float64), torch.ones(episodes, dtype=torch.bool)
    with contextlib.closing(make_env(name, episodes)) as env:
        env.set_seed(seed)
        now = env.reset()
        for _ in range(max_steps):
            now["action"] = policy(now.select(*policy.in_keys).to(device))["action"].cpu()
            step, now = env.step_and_maybe_reset(now)
            returns += step["next", "reward"].view(-1) * running
            running &= ~step["next", "done"].view(-1)
            if not running.any():
                break
    return returns


def evaluate(policy: nn.Module, env: str, episodes: int, seed: int, max_steps: int = 10_000) -> Tensor:
    """The return of each of ``episodes`` episodes, played side by side in new environments named ``env``."""
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0), ("max_steps", max_steps, 1)):
        if value < least:
            raise SettingsError(f"{name} must be {least} or more, but got {value}.")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        starts = range(0, episodes, _SIDE_BY_SIDE)
        return torch.cat(
            [_play(policy, env, min(_SIDE_BY_SIDE, episodes - i), seed + i, max_steps) for i in starts]
        )


def mean_and_std(returns: Tensor) -> tuple[float, float]:
    return returns.mean().item(), returns.std().item() if len(returns) > 1 else 0.0
