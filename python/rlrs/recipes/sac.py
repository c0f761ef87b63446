"""Soft actor-critic, with a learned temperature."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs import recipes
from rlrs.envs import EnvBase
from rlrs.objectives import SACLoss, SoftUpdate

__all__ = ["Settings", "make_policy", "train"]


@dataclass(frozen=True, kw_only=True)
class Settings(recipes.ReplaySettings):
    """Train SAC: continuous actions."""

    algorithm = "sac"
    kept_on_resume = (*recipes.ReplaySettings.kept_on_resume, "alpha_init")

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
        self.require(0, 1, "tau")
        self.require(1e-6, math.inf, "alpha_init")


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """A squashed normal distribution of actions."""
    return recipes.gaussian_actor(settings, env)


def train(settings: Settings) -> recipes.Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with recipes.sized_env(settings) as env:
        policy, critics = make_policy(settings, env), [recipes.critic(settings, env) for _ in range(2)]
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

    with recipes.Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step = run.captured(update)
        for batch in recipes.replay(run, policy, recipes.open_table(run)):
            run.updated(**step(batch))
        return run.finish()


if __name__ == "__main__":
    raise SystemExit(recipes.command(Settings, train))
