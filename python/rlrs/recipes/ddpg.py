"""Deep deterministic policy gradient."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlrs.envs import EnvBase
from rlrs.objectives import DDPGLoss, SoftUpdate
from rlrs.recipes._environments import action_bounds
from rlrs.recipes._experience import open_table, replay
from rlrs.recipes._networks import critic, deterministic_actor, with_noise
from rlrs.recipes._run import Result, Run
from rlrs.recipes._settings import ReplaySettings
from rlrs.recipes._sizes import sized_env

__all__ = ["Settings", "make_policy", "train"]


@dataclass(frozen=True, kw_only=True)
class Settings(ReplaySettings):
    """Train DDPG: continuous actions."""

    algorithm = "ddpg"

    frames: int = 30_000
    lr: float = 2e-3
    gamma: float = 0.98
    eval_every: int = 500
    tau: float = 0.02
    """The share of a target network that each update replaces."""
    noise: float = 0.1
    """The actors' noise, as a share of half the action's range."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, 1, "tau", "noise")


def make_policy(settings: Settings, env: EnvBase) -> nn.Module:
    """One action for each observation."""
    return deterministic_actor(settings, env)


def train(settings: Settings) -> Result:
    """Train a policy, and save it in the run's folder."""
    torch.manual_seed(settings.seed)
    with sized_env(settings) as env:
        policy, spec = make_policy(settings, env), action_bounds(env).to(settings.device)
        loss = DDPGLoss(policy, critic(settings, env), delay_actor=True)
    loss.make_value_estimator(gamma=settings.gamma)
    updater = SoftUpdate(loss, tau=settings.tau)
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)

    def update(batch: TensorDictBase) -> dict[str, Tensor]:
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_value"] + terms["loss_actor"]).backward()
        optimizer.step()
        updater.step()
        return {"loss": terms["loss_value"].detach(), "loss_actor": terms["loss_actor"].detach()}

    with Run(settings, policy, loss=loss, optimizer=optimizer) as run:
        step = run.captured(update)
        for batch in replay(run, with_noise(policy, spec, settings.noise), open_table(run)):
            run.updated(**step(batch))
        return run.finish()
