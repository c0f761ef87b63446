"""Soft actor-critic, with a learned temperature."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs.envs import EnvBase
from rlrs.objectives import SACLoss, SoftUpdate
from rlrs.recipes._experience import open_table, replay
from rlrs.recipes._networks import critic, gaussian_actor
from rlrs.recipes._run import Result, Run
from rlrs.recipes._settings import ReplaySettings
from rlrs.recipes._sizes import sized_env

__all__ = ["Settings", "make_policy", "train"]


@dataclass(frozen=True, kw_only=True)
class Settings(ReplaySettings):
    """Train SAC: continuous actions."""

    algorithm = "sac"
    _kept = (*ReplaySettings._kept, "alpha_init")

    frames: int = 30_000
    lr: float = 2e-3
    gamma: float = 0.98
    eval_every: int = 500
    tau: float = 0.02
    """The share of a target network that each update replaces."""
    alpha_init: float = 0.2
    """The first weight of the entropy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, 1, "tau")
        self._require(1e-6, math.inf, "alpha_init")


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """A squashed normal distribution of actions."""
    return gaussian_actor(settings, env)


def train(settings: Settings) -> Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with sized_env(settings) as env:
        policy, critics = make_policy(settings, env), [critic(settings, env), critic(settings, env)]
    loss = SACLoss(policy, critics, loss_function="l2", alpha_init=settings.alpha_init)
    loss.make_value_estimator(gamma=settings.gamma)
    updater = SoftUpdate(loss, tau=settings.tau)
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)

    def update(batch: TensorDictBase) -> dict[str, Tensor]:
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_qvalue"] + terms["loss_actor"] + terms["loss_alpha"]).backward()
        optimizer.step()
        updater.step()
        terms = terms.detach()
        return {"loss": terms["loss_qvalue"], "loss_actor": terms["loss_actor"], "alpha": terms["alpha"]}

    with Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step = run.captured(update)
        for batch in replay(run, policy, open_table(run)):
            run.updated(**step(batch))
        return run.finish()
